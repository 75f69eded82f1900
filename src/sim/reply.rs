//! A request to a simulated member, and the forms of its replies.

use std::collections::HashMap;
use std::io::Write;

use axum::body::Body;
use axum::response::Response;
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use crate::model::selector::Selector;

/// Like kube-apiserver, compress only above this size.
const GZIP_THRESHOLD: usize = 128 << 10;

pub struct SimRequest {
    /// The decoded path and query.
    pub target: String,
    pub accept: String,
    pub selector: Selector,
    pub parameters: HashMap<String, String>,
    pub accepts_gzip: bool,
}

impl SimRequest {
    pub fn parameter(&self, key: &str) -> &str {
        self.parameters.get(key).map_or("", String::as_str)
    }

    pub fn reply(&self, media_type: &'static str, body: impl Into<Vec<u8>>) -> Response {
        let mut body: Vec<u8> = body.into();
        let is_gzipped: bool = self.accepts_gzip && body.len() > GZIP_THRESHOLD;
        if is_gzipped {
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            body = gzip.write_all(&body).and_then(|()| gzip.finish()).unwrap_or_default();
        }
        let mut response = Response::new(Body::from(body));
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
        response.headers_mut().extend(
            is_gzipped.then(|| (header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))),
        );
        response
    }
}

pub fn json(body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

pub fn status_json(code: u16, message: &str) -> Value {
    let reason: &str = if code == 404 { "NotFound" } else { "" };
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": message})
}

pub fn status(code: u16, message: &str) -> Response {
    let mut response: Response = json(status_json(code, message).to_string());
    *response.status_mut() =
        StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
}
