//! Chooses the form of an answer from the `Accept` header.

use http::{HeaderMap, StatusCode, header};

use super::status::ApiError;
use crate::model::protobuf;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Json,
    Yaml,
    Protobuf,
}

impl Encoding {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Yaml => "application/yaml",
            Self::Protobuf => protobuf::MEDIA_TYPE,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    Plain,
    Table,
    Metadata,
    MetadataList,
    Discovery,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Format {
    pub encoding: Encoding,
    pub shape: Form,
    /// The API version of a shape other than the plain one.
    pub api_version: &'static str,
}

/// The client's most wanted format among the plain one and `shapes`.
pub fn negotiate(headers: &HeaderMap, shapes: &[Form]) -> Result<Format, ApiError> {
    let accept: &str =
        headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if accept.trim().is_empty() {
        return Ok(Format::default());
    }
    let offers = accept.split(',').filter_map(read_clause);
    let usable =
        offers.filter(|(format, _)| format.shape == Form::Plain || shapes.contains(&format.shape));
    // `min_by_key` keeps the first of equals.
    usable.min_by_key(|(_, rank)| std::cmp::Reverse(*rank)).map(|(format, _)| format).ok_or_else(
        || {
            let offered: String =
                format!("application/json, application/yaml, {}", protobuf::MEDIA_TYPE);
            ApiError::new(
                StatusCode::NOT_ACCEPTABLE,
                format!("none of the accepted media types is offered here: {offered}"),
            )
        },
    )
}

/// A clause's format and its rank: by quality, then concrete before wildcard.
pub fn read_clause(clause: &str) -> Option<(Format, (u32, bool))> {
    let mut parts = clause.split(';').map(str::trim);
    let media_type: &str = parts.next()?;
    let encoding: Encoding = match media_type {
        "application/json" | "application/*" | "*/*" | "*" => Encoding::Json,
        "application/yaml" => Encoding::Yaml,
        protobuf::MEDIA_TYPE => Encoding::Protobuf,
        _ => return None,
    };
    let (mut kind, mut group, mut version, mut quality) = ("", "", "", 1.0_f32);
    for (key, value) in parts.filter_map(|part| part.split_once('=')) {
        match key {
            "as" => kind = value,
            "g" => group = value,
            "v" => version = value,
            "q" => quality = value.parse().ok()?,
            _ => {}
        }
    }
    let api_version: &'static str = match (group, version) {
        ("", "") => "",
        ("meta.k8s.io", "v1") => "meta.k8s.io/v1",
        ("meta.k8s.io", "v1beta1") => "meta.k8s.io/v1beta1",
        ("apidiscovery.k8s.io", "v2") => "apidiscovery.k8s.io/v2",
        ("apidiscovery.k8s.io", "v2beta1") => "apidiscovery.k8s.io/v2beta1",
        _ => return None,
    };
    let shape: Form = match (kind, group) {
        ("", "") => Form::Plain,
        ("Table", "meta.k8s.io") if encoding != Encoding::Protobuf => Form::Table,
        ("PartialObjectMetadata", "meta.k8s.io") => Form::Metadata,
        ("PartialObjectMetadataList", "meta.k8s.io") => Form::MetadataList,
        ("APIGroupDiscoveryList", "apidiscovery.k8s.io") if encoding == Encoding::Json => {
            Form::Discovery
        }
        _ => return None,
    };
    let rank: (u32, bool) = ((quality * 1000.0) as u32, !media_type.ends_with('*'));
    (quality > 0.0).then_some((Format { encoding, shape, api_version }, rank))
}

pub fn accepts_gzip(headers: &HeaderMap) -> bool {
    let accepted = headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
    accepted.is_some_and(|list| list.split(',').any(|token| token.trim() == "gzip"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_best_clause_that_can_be_honoured() {
        let table = "application/json;as=Table;v=v1;g=meta.k8s.io";
        for (accept, expected) in [
            ("application/vnd.kubernetes.protobuf, */*", Some((Encoding::Protobuf, Form::Plain))),
            ("*/*, application/yaml", Some((Encoding::Yaml, Form::Plain))),
            ("application/yaml;q=0.5, */*;charset=utf-8", Some((Encoding::Json, Form::Plain))),
            (&format!("{table},application/json"), Some((Encoding::Json, Form::Table))),
            (&table.replace("json", "vnd.kubernetes.protobuf"), None),
            (&table.replace("Table", "PartialObjectMetadata"), None),
            ("text/html", None),
        ] {
            let headers = HeaderMap::from_iter([(header::ACCEPT, accept.parse().unwrap())]);
            let chosen = negotiate(&headers, &[Form::Table]).ok();
            assert_eq!(chosen.map(|format| (format.encoding, format.shape)), expected, "{accept}");
        }
    }
}
