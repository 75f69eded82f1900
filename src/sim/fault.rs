//! The ways in which a simulated member can misbehave.

use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{iter, pending, repeat};
use http::{HeaderValue, StatusCode, header};

use super::reply::{json, status};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Closes its connections and stops listening.
    Refuse,
    /// Closes its connections and presents an expired certificate.
    ExpiredCertificate,
    /// Never answers, and open watches fall silent.
    Hang,
    /// Sends the headers and the start of a body, and no more.
    Stall,
    Status(u16),
    /// 429 with this `Retry-After`.
    Throttle(u64),
    Truncated,
    InvalidJson,
    Endless,
    Redirect(String),
    /// 200, with a list that has no items.
    NoItems,
    /// 200, with this JSON, which may be compressed.
    Body {
        json: Bytes,
        is_gzipped: bool,
    },
    /// Answers as usual, after waiting in a queue for this long.
    Queued(Duration),
}

/// Which requests a fault affects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    Everything,
    /// Requests for metric values.
    Metrics,
    /// Lists and watches of pods and nodes.
    Index,
    /// Requests whose path or query holds this text.
    Containing(&'static str),
    /// Requests for the metrics of all pods, of a namespace or of the cluster.
    Wide,
}

impl Reach {
    pub(super) fn covers(&self, target: &str) -> bool {
        match self {
            Self::Everything => true,
            Self::Metrics => is_metrics_request(target),
            Self::Index => {
                target.starts_with("/api/v1/")
                    && (target.contains("/pods?") || target.contains("/nodes?"))
            }
            Self::Containing(text) => target.contains(text),
            Self::Wide => {
                is_metrics_request(target)
                    && (target.ends_with("/pods?")
                        || target.contains("/pods/*/") && target.ends_with('?'))
            }
        }
    }
}

pub(super) fn is_metrics_request(target: &str) -> bool {
    target.starts_with("/apis/")
        && target.split('?').next().unwrap_or_default().split('/').count() > 4
        || target.contains("/proxy/api/v1/query")
}

const OPENING: &str = r#"{"kind":"List","metadata":{},"items":["#;

impl Fault {
    /// `None` if the request is to be answered as usual.
    pub(super) async fn response(&self, target: &str) -> Option<Response> {
        let with_header = |code: u16, name: header::HeaderName, value: &str| {
            let mut response: Response = status(code, "simulated");
            response.headers_mut().extend(HeaderValue::from_str(value).map(|value| (name, value)));
            response
        };
        let opening = || iter([Bytes::from_static(OPENING.as_bytes())]);
        Some(match self {
            Self::Queued(wait) => {
                tokio::time::sleep(*wait).await;
                return None;
            }
            Self::NoItems => {
                let kind: &str =
                    if target.contains("custom.") { "MetricValue" } else { "PodMetrics" };
                json(format!(r#"{{"kind":"{kind}List","metadata":{{}},"items":[]}}"#))
            }
            Self::Refuse | Self::ExpiredCertificate | Self::Hang => std::future::pending().await,
            Self::Stall => {
                json(Body::from_stream(opening().chain(pending()).map(Ok::<_, std::io::Error>)))
            }
            Self::Status(code) => status(*code, "simulated"),
            Self::Throttle(seconds) => with_header(429, header::RETRY_AFTER, &seconds.to_string()),
            Self::Body { json: body, is_gzipped } => {
                let (mut response, gzip) = (json(body.clone()), HeaderValue::from_static("gzip"));
                response
                    .headers_mut()
                    .extend(is_gzipped.then_some((header::CONTENT_ENCODING, gzip)));
                response
            }
            Self::Truncated => json(OPENING),
            Self::InvalidJson => json("<html>a login page</html>\n"),
            Self::Endless => {
                // Paced, so that a fault test stays a small load.
                let blanks = repeat(Bytes::from(vec![b' '; 1 << 20])).then(async |chunk| {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                    chunk
                });
                json(Body::from_stream(opening().chain(blanks).map(Ok::<_, std::io::Error>)))
            }
            Self::Redirect(url) => {
                with_header(StatusCode::TEMPORARY_REDIRECT.as_u16(), header::LOCATION, url)
            }
        })
    }
}
