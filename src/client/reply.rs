//! Reads a reply within limits of size and time.

use std::borrow::Cow;
use std::io::Read;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode, header};
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::session::ReplyBody;
use crate::model::failure::Failure;
use crate::model::protobuf;

/// The longest `Retry-After` that is honoured, so that one header cannot silence a member.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const MAX_LOCATION_BYTES: usize = 2 << 10;
/// Replies above this size are decoded away from the request workers.
const INLINE_DECODE_BYTES: usize = 64 << 10;
/// Large replies are decoded one at a time, which bounds memory and leaves a core for queries.
static LARGE_DECODES: Semaphore = Semaphore::const_new(1);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest wait for the headers, and for each piece of the body.
    pub silence: Duration,
    /// The longest time for the whole body.
    pub total: Duration,
    /// The largest body, before and after decompression.
    pub bytes: usize,
}

impl Limits {
    pub const CONTROL_PLANE: Self =
        Self { silence: Duration::from_secs(30), total: Duration::from_secs(30), bytes: 16 << 20 };
}

#[derive(Debug)]
pub struct Reply {
    body: Vec<u8>,
    is_gzipped: bool,
    is_protobuf: bool,
    max_bytes: usize,
}

/// The next piece of a body, or `None` at its end.
pub async fn next_chunk(body: &mut ReplyBody, deadline: Instant) -> Result<Option<Bytes>, Failure> {
    match tokio::time::timeout_at(deadline, body.frame()).await.map_err(|_| Failure::Timeout)? {
        None => Ok(None),
        Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
        Some(Err(error)) => Err(Failure::unreachable(&error)),
    }
}

impl Reply {
    pub(super) async fn read(
        response: Response<ReplyBody>,
        limits: Limits,
        on_progress: impl Fn(),
    ) -> Result<Self, Failure> {
        on_progress();
        let (head, mut stream) = response.into_parts();
        let starts_with = |name: header::HeaderName, prefix: &str| {
            head.headers
                .get(name)
                .is_some_and(|value| value.as_bytes().starts_with(prefix.as_bytes()))
        };
        let end: Instant = Instant::now() + limits.total;
        let mut body: Vec<u8> = Vec::new();
        while let Some(chunk) =
            next_chunk(&mut stream, end.min(Instant::now() + limits.silence)).await?
        {
            if body.len() + chunk.len() > limits.bytes {
                return Err(Failure::TooLarge(limits.bytes));
            }
            body.extend_from_slice(&chunk);
            on_progress();
        }
        Ok(Self {
            body,
            is_gzipped: starts_with(header::CONTENT_ENCODING, "gzip"),
            is_protobuf: starts_with(header::CONTENT_TYPE, protobuf::MEDIA_TYPE),
            max_bytes: limits.bytes,
        })
    }

    pub fn is_protobuf(&self) -> bool {
        self.is_protobuf
    }

    fn plain(&self) -> Result<Cow<'_, [u8]>, Failure> {
        if !self.is_gzipped {
            return Ok(Cow::Borrowed(&self.body));
        }
        // The trailer states the size, which saves regrowing; it is not trusted beyond that.
        let stated: u32 = self.body.last_chunk().copied().map_or(0, u32::from_le_bytes);
        let mut plain: Vec<u8> = Vec::with_capacity((stated as usize).min(self.max_bytes));
        flate2::bufread::GzDecoder::new(self.body.as_slice())
            .take(self.max_bytes as u64 + 1)
            .read_to_end(&mut plain)
            .map_err(Failure::invalid)?;
        if plain.len() > self.max_bytes {
            return Err(Failure::TooLarge(self.max_bytes));
        }
        Ok(Cow::Owned(plain))
    }

    /// Runs `decode` on the decompressed body, on a blocking thread if the body is large.
    pub async fn decode<T: Send + 'static>(
        self,
        decode: impl FnOnce(&[u8]) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        if !self.is_gzipped && self.body.len() <= INLINE_DECODE_BYTES {
            return decode(&self.body);
        }
        let permit = LARGE_DECODES.acquire().await;
        let job = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            decode(&self.plain()?)
        });
        job.await.map_err(Failure::invalid)?
    }

    pub async fn json<T: DeserializeOwned + Send + 'static>(self) -> Result<T, Failure> {
        self.decode(|body| serde_json::from_slice(body).map_err(Failure::invalid_json)).await
    }
}

/// The failure that a response with an error status stands for.
pub(super) async fn refusal(response: Response<ReplyBody>, limits: Limits) -> Failure {
    let status: StatusCode = response.status();
    if status.is_redirection() {
        let location = response.headers().get(header::LOCATION).and_then(|it| it.to_str().ok());
        let location: String =
            location.filter(|it| it.len() <= MAX_LOCATION_BYTES).unwrap_or_default().to_owned();
        return Failure::Redirect { code: status.as_u16(), location };
    }
    if status == StatusCode::TOO_MANY_REQUESTS {
        let seconds: Option<u64> =
            response.headers().get(header::RETRY_AFTER).and_then(|v| v.to_str().ok()?.parse().ok());
        return Failure::Throttled(Duration::from_secs(seconds.unwrap_or(1)).min(MAX_RETRY_AFTER));
    }
    let limits = Limits { total: Duration::from_secs(1), bytes: 16 << 10, ..limits };
    let reply: Option<Reply> = Reply::read(response, limits, || ()).await.ok();
    let message: String = reply.as_ref().and_then(status_message).unwrap_or_default();
    Failure::Status { code: status.as_u16(), message }
}

fn status_message(reply: &Reply) -> Option<String> {
    #[derive(Deserialize)]
    struct Status {
        /// Prometheus has another word for it.
        #[serde(alias = "error")]
        message: String,
    }
    if !reply.is_protobuf {
        return serde_json::from_slice(&reply.body).ok().map(|status: Status| status.message);
    }
    let (_, status) = protobuf::open_envelope(&reply.body).ok()?;
    let (_, message) = protobuf::Fields(status).flatten().find(|(number, _)| *number == 3)?;
    message.text().ok().map(str::to_owned)
}
