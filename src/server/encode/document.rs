//! Small answers that are built whole, and what every answer has.

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::{HeaderValue, header};
use serde_json::Value;

use crate::model::protobuf::Append;
use crate::server::negotiate::Encoding;

pub struct Document {
    json: Value,
    protobuf: Option<Vec<u8>>,
}

impl Document {
    pub fn new(api_version: &str, kind: &str, mut json: Value) -> Self {
        json["apiVersion"] = api_version.into();
        json["kind"] = kind.into();
        Self { json, protobuf: None }
    }

    pub fn with_protobuf(self, message: Vec<u8>) -> Self {
        let mut body: Vec<u8> = Vec::new();
        let text = |key: &str| self.json[key].as_str().unwrap_or_default();
        body.envelope_head(text("apiVersion"), text("kind"), message.len());
        body.extend(message);
        Self { protobuf: Some(body), ..self }
    }

    /// Falls back to JSON where there is no protobuf form; clients go by the content type.
    pub fn encode(self, encoding: Encoding) -> Rendered {
        let (encoding, body): (Encoding, Bytes) = match (encoding, self.protobuf) {
            (Encoding::Protobuf, Some(body)) => (encoding, body.into()),
            (Encoding::Yaml, _) => (encoding, to_yaml(&self.json).into()),
            _ => (Encoding::Json, format!("{}\n", self.json).into()),
        };
        Rendered { media_type: encoding.media_type(), body, tag: None }
    }

    pub fn render(self, encoding: Encoding) -> Response {
        let Rendered { media_type, body, .. } = self.encode(encoding);
        respond(media_type, body)
    }
}

#[derive(Clone)]
pub struct Rendered {
    pub media_type: &'static str,
    pub body: Bytes,
    /// Its ETag, if clients may keep it.
    pub tag: Option<String>,
}

pub fn respond(media_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

/// Adds one `Warning` header for each line, which must be printable ASCII.
pub fn with_warnings(mut response: Response, warnings: &[String]) -> Response {
    for warning in warnings {
        let quoted: String = warning.replace('\\', "\\\\").replace('"', "\\\"");
        if let Ok(value) = HeaderValue::try_from(format!("299 - \"{quoted}\"")) {
            response.headers_mut().append(header::WARNING, value);
        }
    }
    response
}

fn to_yaml(value: &Value) -> String {
    // JSON is YAML too, so even a value that the YAML writer refuses is not lost.
    serde_saphyr::to_string(value).unwrap_or_else(|_| format!("{value}\n"))
}

pub fn json_to_yaml(json: &[u8]) -> String {
    to_yaml(&serde_json::from_slice(json).unwrap_or_default())
}
