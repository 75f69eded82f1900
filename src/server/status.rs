//! The errors that callers get.

use http::StatusCode;

use crate::model::text::printable;

const MAX_MESSAGE_LENGTH: usize = 4096;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub(super) code: StatusCode,
    pub(super) message: String,
    /// The name, group and resource of the object concerned.
    pub(super) details: [String; 3],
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

    pub(super) fn reason(&self) -> &'static str {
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
}
