//! Reads a reply within limits of size and time.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::{Response, StatusCode, header};
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::session::ReplyBody;
use crate::model::failure::Failure;
use crate::model::protobuf;
use crate::model::quota::{Quota, Reservation};

/// The longest `Retry-After` that is honoured, so that one header cannot silence a member.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const MAX_LOCATION_BYTES: usize = 2 << 10;
/// Replies above this size are decoded away from the request workers.
const INLINE_DECODE_BYTES: usize = 64 << 10;
/// Replies above this size do not hold up the decoding of smaller ones.
const HUGE_BYTES: usize = 8 << 20;
/// A body is read into pieces of this size, which the allocator uses again at once. Buffers that
/// double would each stay resident for a while after a refusal.
const PIECE_BYTES: usize = 256 << 10;
/// About what a decoder takes for each object in a list of metrics, however short its JSON is.
const BYTES_PER_OBJECT: usize = 128;

/// Large replies are decoded one at a time, and so are huge ones. That leaves time for queries.
static DECODES: [Semaphore; 2] = [const { Semaphore::const_new(1) }; 2];

/// What the replies of one member share.
#[derive(Debug)]
pub struct Meter {
    pub quota: Arc<Quota>,
    /// Keeps a member to one place in the line for decoding.
    turn: Semaphore,
}

impl Meter {
    pub fn new(quota: Arc<Quota>) -> Arc<Self> {
        Arc::new(Self { quota, turn: Semaphore::new(1) })
    }
}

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
    /// At least one.
    pieces: Vec<Vec<u8>>,
    is_gzipped: bool,
    is_protobuf: bool,
    is_of_many_items: bool,
    max_bytes: usize,
    meter: Option<Arc<Meter>>,
    reservation: Reservation,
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
    #[cfg(test)]
    pub fn of(json: String) -> Self {
        let pieces: Vec<Vec<u8>> = vec![json.into_bytes()];
        let (is_gzipped, is_protobuf, is_of_many_items, meter, reservation) = Default::default();
        Self {
            pieces,
            is_gzipped,
            is_protobuf,
            is_of_many_items,
            max_bytes: usize::MAX,
            meter,
            reservation,
        }
    }

    pub(super) async fn read(
        response: Response<ReplyBody>,
        limits: Limits,
        meter: Option<Arc<Meter>>,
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
        let (mut pieces, mut last, mut length): (Vec<Vec<u8>>, Vec<u8>, usize) = Default::default();
        let mut reservation: Reservation =
            meter.as_ref().map(|it| it.quota.reserve(0)).unwrap_or_default();
        while let Some(chunk) =
            next_chunk(&mut stream, end.min(Instant::now() + limits.silence)).await?
        {
            length += chunk.len();
            if length > limits.bytes {
                return Err(Failure::TooLarge(limits.bytes));
            }
            reservation.grow(chunk.len())?;
            if last.len() + chunk.len() > PIECE_BYTES {
                pieces.push(std::mem::replace(&mut last, Vec::with_capacity(PIECE_BYTES)));
            }
            last.extend_from_slice(&chunk);
            on_progress();
        }
        pieces.push(last);
        Ok(Self {
            pieces,
            is_gzipped: starts_with(header::CONTENT_ENCODING, "gzip"),
            is_protobuf: starts_with(header::CONTENT_TYPE, protobuf::MEDIA_TYPE),
            is_of_many_items: false,
            max_bytes: limits.bytes,
            meter,
            reservation,
        })
    }

    pub fn is_protobuf(&self) -> bool {
        self.is_protobuf
    }

    /// Says that decoding allocates for each JSON object, and not just for a few large ones.
    pub fn of_many_items(self) -> Self {
        Self { is_of_many_items: !self.is_protobuf, ..self }
    }

    /// After decompression. A gzip trailer states it, and is held to that.
    pub fn size(&self) -> usize {
        let trailer = self.pieces.iter().flatten().rev().take(4);
        match self.is_gzipped {
            true => trailer.fold(0, |size, byte| size << 8 | usize::from(*byte)),
            false => self.pieces.iter().map(Vec::len).sum(),
        }
    }

    fn take_body(&mut self) -> Vec<u8> {
        match &mut std::mem::take(&mut self.pieces)[..] {
            [only] => std::mem::take(only),
            several => several.concat(),
        }
    }

    fn decode_now<T>(
        mut self,
        decode: impl FnOnce(&[u8]) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let size: usize = self.size();
        if self.is_gzipped {
            self.reservation.grow(size)?;
            let mut plain: Vec<u8> = Vec::with_capacity(size + 1);
            let packed: Vec<u8> = self.take_body();
            let mut reader = flate2::bufread::GzDecoder::new(&packed[..]).take(size as u64 + 1);
            if reader.read_to_end(&mut plain).map_err(Failure::invalid)? != size {
                return Err(Failure::invalid("its gzip states a wrong size"));
            }
            self.pieces = vec![plain];
        }
        if size > INLINE_DECODE_BYTES {
            let objects = || self.pieces.iter().flatten().filter(|byte| **byte == b'{').count();
            let room: usize =
                if self.is_of_many_items { objects() * BYTES_PER_OBJECT } else { size / 2 };
            self.reservation.grow(room)?;
        }
        decode(&self.take_body())
    }

    /// Runs `decode` on the decompressed body, on a blocking thread if the body is large.
    pub async fn decode<T: Send + 'static>(
        self,
        decode: impl FnOnce(&[u8]) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        match self.size() {
            size if size > self.max_bytes => return Err(Failure::TooLarge(self.max_bytes)),
            ..=INLINE_DECODE_BYTES => return self.decode_now(decode),
            _ => {}
        }
        let meter: Option<Arc<Meter>> = self.meter.clone();
        let _turn = OptionFuture::from(meter.as_ref().map(|meter| meter.turn.acquire())).await;
        let permit = DECODES[usize::from(self.size() > HUGE_BYTES)].acquire().await;
        let job = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            self.decode_now(decode)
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
    let reply: Option<Reply> = Reply::read(response, limits, None, || ()).await.ok();
    let message: String =
        reply.filter(|it| it.size() <= limits.bytes).and_then(status_message).unwrap_or_default();
    Failure::Status { code: status.as_u16(), message }
}

fn status_message(reply: Reply) -> Option<String> {
    #[derive(Deserialize)]
    struct StatusBody {
        /// Prometheus has another word for it.
        #[serde(alias = "error")]
        message: String,
    }
    let is_protobuf: bool = reply.is_protobuf;
    let body: Vec<u8> = reply.decode_now(|body| Ok(body.to_vec())).ok()?;
    if !is_protobuf {
        // Rancher's proxy and OCM's say in one plain line why a tunnel is down.
        let line = str::from_utf8(&body).ok().filter(|it| !it.trim().contains(['\n', '<', '{']));
        let status: Option<StatusBody> = serde_json::from_slice(&body).ok();
        return status.map(|it| it.message).or(line.map(|it| it.trim().to_owned()));
    }
    let (_, status) = protobuf::open_envelope(&body).ok()?;
    let (_, message) = protobuf::Fields(status).flatten().find(|(number, _)| *number == 3)?;
    message.text().ok().map(str::to_owned)
}
