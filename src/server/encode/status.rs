//! An error as a Kubernetes `Status` object.

use axum::response::Response;
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use super::document::Document;
use crate::model::protobuf::Append;
use crate::server::negotiate::Encoding;
use crate::server::status::ApiError;

pub fn render(error: &ApiError, encoding: Encoding) -> Response {
    // Only 429 invites a retry: client-go would repeat a 503 ten times and stall its caller.
    let is_throttled: bool = error.code == StatusCode::TOO_MANY_REQUESTS;
    let mut json: Value = json!({
        "metadata": {}, "status": "Failure", "message": error.message, "reason": error.reason(), "code": error.code.as_u16(),
    });
    for (key, value) in
        ["name", "group", "kind"].into_iter().zip(&error.details).filter(|(_, v)| !v.is_empty())
    {
        json["details"][key] = value.as_str().into();
    }
    if is_throttled {
        json["details"]["retryAfterSeconds"] = 1.into();
    }
    let mut message: Vec<u8> = Vec::new();
    for (number, text) in (1..).zip(["", "Failure", &error.message, error.reason()]) {
        message.bytes_field(number, text);
    }
    message.message_field(5, |details| {
        (1..).zip(&error.details).for_each(|(number, text)| details.bytes_field(number, text));
        details.number_field(5, is_throttled.into());
    });
    message.number_field(6, error.code.as_u16().into());
    let mut response: Response =
        Document::new("v1", "Status", json).with_protobuf(message).render(encoding);
    *response.status_mut() = error.code;
    if is_throttled {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
