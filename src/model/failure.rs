//! Why a call to an API server gave nothing usable.

use std::error::Error;
use std::fmt::Display;
use std::time::Duration;

use super::protobuf::Malformed;
use super::text::printable;

/// The text of every variant is printable and free of credentials.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("unusable settings: {0}")]
    Settings(String),
    #[error("unreachable: {0}")]
    Unreachable(String),
    /// Its certificate is not accepted.
    #[error("unreachable: {0}")]
    Untrusted(String),
    #[error("no answer in time")]
    Timeout,
    #[error("HTTP 429, asked to wait {}s", .0.as_secs())]
    Throttled(Duration),
    /// The location is not shown, since it can hold a credential.
    #[error("HTTP {code}, a redirect, which is not followed")]
    Redirect { code: u16, location: String },
    #[error("HTTP {code}{}{message}", if message.is_empty() { "" } else { ": " })]
    Status { code: u16, message: String },
    #[error("reply larger than {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("more than {1} {0}")]
    PastLimit(&'static str, usize),
    #[error("invalid reply: {0}")]
    Invalid(String),
    /// This one query cannot be put to the source.
    #[error("cannot be asked: {0}")]
    Unaskable(String),
    /// Prometheus answers, and the member's samples do not reach it.
    #[error("{0}")]
    NoSamples(String),
    #[error("the reading is not a number")]
    NotANumber,
    #[error("too many requests to it")]
    RateLimited,
    #[error("its replies take more than its share of memory")]
    OverMemory,
    /// The caller's own doing, and no fault of the member's.
    #[error("this namespace has too many different queries")]
    Crowded,
}

impl From<Malformed> for Failure {
    fn from(error: Malformed) -> Self {
        Self::invalid(error)
    }
}

impl Failure {
    pub fn status(code: u16, message: &str) -> Self {
        Self::Status { code, message: printable(message, 300) }
    }

    pub fn settings(cause: impl Display) -> Self {
        Self::Settings(printable(&cause.to_string(), 300))
    }

    pub fn unaskable(cause: impl Display) -> Self {
        Self::Unaskable(printable(&cause.to_string(), 200))
    }

    pub fn invalid(cause: impl Display) -> Self {
        Self::Invalid(printable(&cause.to_string(), 200))
    }

    /// Keeps the position but not serde's message, which quotes the reply.
    pub fn invalid_json(error: serde_json::Error) -> Self {
        Self::Invalid(match error.classify() {
            serde_json::error::Category::Eof => "truncated JSON".to_owned(),
            serde_json::error::Category::Data => {
                format!(
                    "unexpected JSON content at line {}, column {}",
                    error.line(),
                    error.column()
                )
            }
            _ => "not JSON".to_owned(),
        })
    }

    /// Keeps the innermost cause: the outer ones only say "client error".
    pub fn unreachable(mut error: &(dyn Error + 'static)) -> Self {
        while let Some(source) = error.source() {
            error = source;
        }
        let is_closed = |cause: &std::io::Error| cause.kind() == std::io::ErrorKind::UnexpectedEof;
        let text: String = error.to_string();
        // HTTP/2 passes on only the text of rustls' error, which ends in a link to its manual.
        if error.downcast_ref().is_some_and(is_closed) || text.contains("close_notify") {
            return Self::Unreachable("the connection was closed".to_owned());
        }
        let inner =
            error.downcast_ref::<std::io::Error>().and_then(|it| it.get_ref()?.downcast_ref());
        match inner {
            Some(rustls::Error::InvalidCertificate(_)) => Self::Untrusted(printable(&text, 200)),
            _ => Self::Unreachable(printable(&text, 200)),
        }
    }

    pub fn has_code(&self, wanted: u16) -> bool {
        matches!(self, Self::Status { code, .. } if *code == wanted)
    }

    /// What to do about a member that fails like this, where the kind of failure tells.
    pub fn cure(&self) -> Option<&'static str> {
        Some(match self {
            Self::Status { code: 401, .. } => "renew its credentials",
            Self::Status { code: 403, .. } => "grant its credentials the role in manifests/member",
            Self::Status { code: 508, .. } => "fleet-metrics itself answers there, so exclude it",
            Self::Unreachable(_) => "check its address and the network",
            Self::Untrusted(_) => "check its certificate and the CA that is given for it",
            Self::NoSamples(_) => "check its scrapes, its remote write and clusterNames",
            Self::RateLimited => "raise --cluster-api-qps or --max-age",
            Self::OverMemory => "raise --memory-limit",
            Self::Crowded => "ask with fewer different selectors",
            _ => return None,
        })
    }

    /// For the operator, with the server's own words.
    pub fn with_cure(&self) -> String {
        self.cure().map_or_else(|| self.to_string(), |cure| format!("{self}; {cure}"))
    }

    /// The cause without the server's own words, which are for the operator's log alone.
    pub fn summary(&self) -> String {
        match self {
            Self::Status { code, .. } => {
                let known = http::StatusCode::from_u16(*code).ok();
                let reason: &str =
                    known.and_then(|code| code.canonical_reason()).unwrap_or("error");
                format!("HTTP {code} {reason}")
            }
            other => other.to_string(),
        }
    }
}
