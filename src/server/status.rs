//! Errors, as Kubernetes `Status` objects.

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use super::encode::Document;
use super::negotiate::Encoding;
use crate::model::protobuf::Append;
use crate::model::text::printable;

const MAX_MESSAGE_LENGTH: usize = 4096;

#[derive(Clone, Debug)]
pub struct ApiError {
    code: StatusCode,
    message: String,
    /// The name, group and resource of the object concerned.
    details: [String; 3],
}

impl ApiError {
    pub fn new(code: StatusCode, message: impl AsRef<str>) -> Self {
        Self {
            code,
            message: printable(message.as_ref(), MAX_MESSAGE_LENGTH),
            details: Default::default(),
        }
    }

    pub fn bad_request(message: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn no_such_path() -> Self {
        Self::new(StatusCode::NOT_FOUND, "the server could not find the requested resource")
    }

    pub fn not_allowed(what: &str) -> Self {
        Self::new(
            StatusCode::METHOD_NOT_ALLOWED,
            format!("{what} is not supported: metrics can only be read"),
        )
    }

    pub fn about(self, name: &str, group: &str, resource: &str) -> Self {
        Self { details: [name, group, resource].map(|text| printable(text, 512)), ..self }
    }

    fn reason(&self) -> &'static str {
        match self.code.as_u16() {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            406 => "NotAcceptable",
            409 => "Conflict",
            422 => "Invalid",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            504 => "Timeout",
            _ => "InternalError",
        }
    }

    pub fn render(&self, encoding: Encoding) -> Response {
        // Only 429 invites a retry: client-go would repeat a 503 ten times and stall its caller.
        let is_throttled: bool = self.code == StatusCode::TOO_MANY_REQUESTS;
        let mut json: Value = json!({
            "metadata": {}, "status": "Failure", "message": self.message, "reason": self.reason(), "code": self.code.as_u16(),
        });
        for (key, value) in
            ["name", "group", "kind"].into_iter().zip(&self.details).filter(|(_, v)| !v.is_empty())
        {
            json["details"][key] = value.as_str().into();
        }
        if is_throttled {
            json["details"]["retryAfterSeconds"] = 1.into();
        }
        let mut message: Vec<u8> = Vec::new();
        for (number, text) in (1..).zip(["", "Failure", &self.message, self.reason()]) {
            message.bytes_field(number, text);
        }
        message.message_field(5, |details| {
            (1..).zip(&self.details).for_each(|(number, text)| details.bytes_field(number, text));
            details.number_field(5, is_throttled.into());
        });
        message.number_field(6, self.code.as_u16().into());
        let mut response: Response =
            Document::new("v1", "Status", json).with_protobuf(message).render(encoding);
        *response.status_mut() = self.code;
        if is_throttled {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

/// The guard knows what the client accepts, and renders the error from this extension.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response: Response = self.code.into_response();
        response.extensions_mut().insert(self);
        response
    }
}
