//! Sends a list: whole if it is short, and otherwise in pieces, compressed if the client likes.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::{HeaderValue, header};
use tokio::sync::mpsc;

use super::document::respond;
use super::list::{Items, ListWriter};
use crate::server::call::Call;
use crate::server::negotiate::{Encoding, accepts_gzip};

/// Kubernetes compresses bodies above this size. It is also the size of a piece.
const PIECE_BYTES: usize = 128 << 10;

/// An unfinished list keeps its samples alive after the cache has replaced them, so a reader that
/// takes nothing for this long is given up.
const LONGEST_STALL: Duration = Duration::from_secs(10);

pub fn list(items: impl Items, encoding: Encoding, call: Arc<Call>) -> Response {
    let mut writer = ListWriter::new(items, encoding);
    let media_type: &'static str = writer.encoding.media_type();
    let mut piece: Vec<u8> = Vec::with_capacity(PIECE_BYTES.min(writer.items.count() * 512) + 256);
    if writer.write_some(&mut piece, PIECE_BYTES) {
        if writer.encoding == Encoding::Json && wants_indentation(&call) {
            let document: serde_json::Value = serde_json::from_slice(&piece).unwrap_or_default();
            return respond(media_type, format!("{document:#}\n"));
        }
        return respond(media_type, piece);
    }
    let compresses: bool = accepts_gzip(&call.headers);
    // `None` marks the end. A channel that closes without it fails the body, so that an abandoned
    // answer never looks complete.
    let (sender, mut receiver) = mpsc::channel::<Option<Bytes>>(1);
    tokio::spawn(async move {
        // The deadline frees the list however slowly the client reads.
        let _ =
            tokio::time::timeout_at(call.info.deadline, produce(writer, piece, compresses, sender))
                .await;
        drop(call);
    });
    let pieces = futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|next| match next {
            Some(piece) => piece.map(Ok),
            None => Some(Err(io::Error::from(io::ErrorKind::TimedOut))),
        })
    });
    let mut response: Response = respond(media_type, Body::from_stream(pieces));
    if compresses {
        response.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        response.headers_mut().insert(header::VARY, HeaderValue::from_static("Accept-Encoding"));
    }
    response
}

async fn produce(
    mut writer: ListWriter<impl Items>,
    mut piece: Vec<u8>,
    compresses: bool,
    sender: mpsc::Sender<Option<Bytes>>,
) -> Option<()> {
    let mut gzip = compresses.then(|| GzEncoder::new(Vec::new(), Compression::fast()));
    let mut is_last: bool = false;
    loop {
        let ready: Bytes = match &mut gzip {
            Some(gzip) => {
                gzip.write_all(&piece).ok()?;
                if is_last {
                    gzip.try_finish().ok()?;
                }
                std::mem::take(gzip.get_mut()).into()
            }
            None => Bytes::copy_from_slice(&piece),
        };
        if !ready.is_empty() {
            sender.send_timeout(Some(ready), LONGEST_STALL).await.ok()?;
        }
        if is_last {
            return sender.send_timeout(None, LONGEST_STALL).await.ok();
        }
        // Other requests get their turn between pieces.
        tokio::task::yield_now().await;
        piece.clear();
        is_last = writer.write_some(&mut piece, PIECE_BYTES);
    }
}

/// Kubernetes indents for `pretty=true`, and for the tools that people use by hand.
fn wants_indentation(call: &Call) -> bool {
    let agent: &[u8] = call.headers.get(header::USER_AGENT).map_or(&[], HeaderValue::as_bytes);
    match call.info.parameter("pretty") {
        Some(value) => matches!(value, "true" | "1"),
        None => [&b"curl"[..], b"Wget", b"Mozilla/5.0"].iter().any(|tool| agent.starts_with(tool)),
    }
}
