//! Custom and external metric values, in a form that belongs to no API version.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::labels::Labels;
use super::name::Name;
use super::quantity::{Quantity, QuantityError};

/// The last second of the year 9999, beyond which RFC 3339 cannot go.
pub const LATEST_TIMESTAMP: i64 = 253_402_207_200;

/// A number with the time that it stands for.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub value: Quantity,
    /// In Unix seconds.
    pub timestamp: Option<i64>,
    pub window_seconds: Option<i64>,
}

/// A custom metric of one object.
#[derive(Clone, Debug)]
pub struct CustomValue {
    pub name: Name,
    /// The object's labels, if it is a pod or node that the member's index knows.
    pub labels: Option<Labels>,
    pub context: Arc<ValueContext>,
    pub reading: Reading,
}

/// What the items of one reply usually have in common, so that it is stored once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ValueContext {
    pub kind: String,
    pub namespace: String,
    pub uid: String,
    pub api_version: String,
    pub resource_version: String,
    pub field_path: String,
    pub metric: String,
    pub selector: Option<SeriesSelector>,
}

impl ValueContext {
    /// Roughly the bytes held.
    pub fn weight(&self) -> usize {
        let Self {
            kind, namespace, uid, api_version, resource_version, field_path, metric, ..
        } = self;
        let texts = [kind, namespace, uid, api_version, resource_version, field_path, metric];
        let selector = self.selector.as_ref().and_then(|it| serde_json::to_vec(it).ok());
        size_of_val(self)
            + texts.iter().map(|text| text.len()).sum::<usize>()
            + selector.map_or(0, |json| 8 * json.len())
    }
}

/// The selector that a member reports beside a value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SeriesSelector {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub match_labels: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub match_expressions: Option<Vec<SeriesExpression>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct SeriesExpression {
    pub key: String,
    pub operator: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Vec<String>>,
}

/// One series of an external metric.
#[derive(Clone, Debug)]
pub struct ExternalValue {
    pub metric: String,
    pub labels: Labels,
    pub reading: Reading,
}

/// What a source knows about combining its readings. By default they can be added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Nature {
    /// Set for a mean, a ratio or a quantile: how they merge unless a rule says otherwise.
    pub merge: Option<Merge>,
    /// Whether each member gives the value of the whole fleet.
    pub is_fleet_wide: bool,
}

impl Nature {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }
}

/// How several readings of one thing become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Merge {
    Sum,
    Mean,
    Max,
    Min,
}

impl Merge {
    /// As the config file spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Max => "max",
            Self::Min => "min",
        }
    }

    /// The result carries the oldest reading's time, so it never looks fresher than its parts.
    pub fn apply(
        self,
        first: Reading,
        others: impl IntoIterator<Item = Reading>,
    ) -> Result<Reading, QuantityError> {
        let (mut merged, mut count): (Reading, usize) = (first, 1);
        for other in others {
            let value: Quantity = match self {
                Self::Sum | Self::Mean => merged.value.checked_add(other.value)?,
                Self::Max => std::cmp::max_by_key(other.value, merged.value, |q| q.nanos()),
                Self::Min => std::cmp::min_by_key(merged.value, other.value, |q| q.nanos()),
            };
            let oldest = std::cmp::min_by_key(merged, other, |r| r.timestamp.unwrap_or(i64::MAX));
            merged = Reading { value, ..oldest };
            count += 1;
        }
        if self == Self::Mean {
            merged.value = merged.value.divided(count);
        }
        Ok(merged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn merges_agree_with_plain_arithmetic(pairs in prop::collection::vec(any::<(i64, i32)>(), 1..9)) {
            let readings: Vec<Reading> = pairs.iter().map(|(nanos, time)| Reading {
                value: Quantity::from_nanos((*nanos).into()),
                timestamp: Some((*time).into()),
                window_seconds: Some((*time).into()),
            }).collect();
            let merged = |rule: Merge| rule.apply(readings[0], readings[1..].iter().copied()).unwrap();
            let values = || readings.iter().map(|reading| reading.value.nanos());
            let (sum, count) = (values().sum::<i128>(), readings.len() as i128);
            prop_assert_eq!(merged(Merge::Sum).value.nanos(), sum);
            prop_assert_eq!(Some(merged(Merge::Max).value.nanos()), values().max());
            prop_assert_eq!(Some(merged(Merge::Min).value.nanos()), values().min());
            prop_assert!((merged(Merge::Mean).value.nanos() * count - sum).abs() < count);
            let oldest = readings.iter().filter_map(|reading| reading.timestamp).min();
            prop_assert_eq!((merged(Merge::Max).timestamp, merged(Merge::Max).window_seconds), (oldest, oldest));
        }
    }
}
