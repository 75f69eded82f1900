//! A member's objects as lists and watches bring them, borrowed from the reply.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::failure::Failure;
use super::labels::Labels;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata<'a> {
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub namespace: Cow<'a, str>,
    #[serde(borrow)]
    pub uid: Cow<'a, str>,
    #[serde(borrow)]
    pub resource_version: Cow<'a, str>,
    pub labels: Option<Labels>,
    #[serde(borrow)]
    pub creation_timestamp: Option<&'a RawValue>,
    #[serde(borrow)]
    pub annotations: Option<&'a RawValue>,
    #[serde(borrow)]
    pub deletion_timestamp: Option<&'a RawValue>,
    #[serde(borrow)]
    pub owner_references: Option<&'a RawValue>,
    #[serde(rename = "continue")]
    pub next_page: String,
}

/// The parts that any sink reads. Most are left unparsed until one does.
#[derive(Deserialize)]
pub struct Object<'a> {
    #[serde(borrow, default)]
    pub metadata: Metadata<'a>,
    #[serde(borrow)]
    pub spec: Option<&'a RawValue>,
    #[serde(borrow)]
    pub status: Option<&'a RawValue>,
    #[serde(borrow)]
    pub endpoints: Option<&'a RawValue>,
    /// Set when the object is the `Status` of an error event.
    pub code: Option<u16>,
}

#[derive(Deserialize)]
pub struct Page<'a> {
    #[serde(borrow)]
    pub metadata: Metadata<'a>,
    #[serde(borrow, deserialize_with = "Option::deserialize")]
    pub items: Option<Vec<Object<'a>>>,
}

#[derive(Deserialize)]
pub struct WatchEvent<'a> {
    pub r#type: &'a str,
    #[serde(borrow)]
    pub object: Object<'a>,
}

/// Reads a part that was left unparsed. One that is not there gives the default.
pub fn part<T: DeserializeOwned + Default>(raw: Option<&RawValue>) -> Result<T, Failure> {
    let parsed = raw.map(|raw| serde_json::from_str(raw.get())).transpose();
    Ok(parsed.map_err(Failure::invalid_json)?.unwrap_or_default())
}
