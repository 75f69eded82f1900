//! Reads members' replies. Anything doubtful fails the whole reply: half an answer would pass for
//! a complete one.

mod fields;
pub mod usage;
pub mod values;

use std::sync::Arc;

use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::query::{Pick, Query, Series};
use crate::model::readings::{MissingSample, Readings};
use crate::model::value::{CustomValue, ExternalValue};
use usage::UsageDecoder;

/// An adapter's NaN costs a pod or node its own reading, and fails any other value.
pub fn readings(query: &Query, body: &[u8], is_protobuf: bool) -> Result<Readings, Failure> {
    match query.series {
        Series::Usage(kind) => {
            let (set, missing) = UsageDecoder::new(kind).decode(body, is_protobuf)?;
            Ok(Readings { usage: Arc::new(set), missing, ..Readings::default() })
        }
        Series::Custom { .. } => {
            let mut custom: Vec<CustomValue> =
                if is_protobuf { values::custom_protobuf(body) } else { values::custom(body) }?;
            if let (Pick::Named(name), [only]) = (&query.pick, &mut custom[..]) {
                // Every field of `describedObject` is optional, and values merge by name.
                only.name = name.as_str().into();
            }
            let namespace: &str = query.namespace.as_deref().unwrap_or_default();
            let missing: Vec<MissingSample> = custom
                .extract_if(.., |value| value.reading.value.is_adapter_nan())
                .map(|value| {
                    MissingSample::missing(Failure::NotANumber.summary()).at(
                        namespace,
                        &value.name,
                        &Labels::default(),
                    )
                })
                .collect();
            if query.kind().is_none() && !missing.is_empty() {
                return Err(Failure::NotANumber);
            }
            Ok(Readings { custom, missing, ..Readings::default() })
        }
        Series::External { .. } => {
            let external: Vec<ExternalValue> = values::external(body)?;
            if external.iter().any(|value| value.reading.value.is_adapter_nan()) {
                return Err(Failure::NotANumber);
            }
            Ok(Readings { external, ..Readings::default() })
        }
    }
}
