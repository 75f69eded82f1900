//! The fields that the replies of all three APIs have.

use std::borrow::Cow;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::model::failure::Failure;
use crate::model::protobuf::Field;
use crate::model::value::LATEST_TIMESTAMP;

/// A quantity's text. JSON may spell one as a string, a bare number or `null`.
pub struct Amount<'a>(pub Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Amount<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw: &str = <&RawValue>::deserialize(deserializer)?.get();
        Ok(Self(match raw {
            "null" => "0".into(),
            _ if raw.contains('\\') => serde_json::from_str::<String>(raw)
                .map_err(D::Error::custom)?
                .trim()
                .to_owned()
                .into(),
            _ => raw.trim_matches('"').trim().into(),
        }))
    }
}

pub fn parse_timestamp(text: Option<&str>) -> Result<Option<i64>, Failure> {
    let parsed = text.map(str::parse::<jiff::Timestamp>).transpose();
    Ok(parsed
        .map_err(|_| Failure::invalid("a timestamp is malformed"))?
        .map(|time| time.as_second()))
}

pub fn protobuf_timestamp(time: Field<'_>) -> Result<Option<i64>, Failure> {
    match time.wrapped_number()? {
        Some(seconds) if !(0..=LATEST_TIMESTAMP).contains(&seconds) => {
            Err(Failure::invalid("a timestamp is out of range"))
        }
        seconds => Ok(seconds),
    }
}

pub fn expect_kind(found: &str, wanted: &str) -> Result<(), Failure> {
    if found == wanted { Ok(()) } else { Err(Failure::invalid(format!("it is not a {wanted}"))) }
}
