//! Carries a tunnel's bytes in WebSocket messages, which is the only upgrade that many gateways pass.

use std::io;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt, future};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};
use tokio_websockets::{ClientBuilder, Limits, Message, ServerBuilder, WebSocketStream};

use crate::client::transport::Socket;

/// Far more than either end writes at once.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// A connection that has left HTTP.
pub type Upgraded = Box<dyn Socket>;

pub fn new_key() -> String {
    BASE64_STANDARD.encode(fastrand::u128(..).to_le_bytes())
}

/// The value of `Sec-WebSocket-Accept`, by RFC 6455.
pub fn accept_key(key: &[u8]) -> String {
    BASE64_STANDARD.encode(digest(
        &SHA1_FOR_LEGACY_USE_ONLY,
        &[key, b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat(),
    ))
}

pub fn as_client(upgraded: Upgraded) -> Upgraded {
    as_bytes(ClientBuilder::new().limits(limits()).take_over(upgraded))
}

pub fn as_server(upgraded: Upgraded) -> Upgraded {
    as_bytes(ServerBuilder::new().limits(limits()).serve(upgraded))
}

fn limits() -> Limits {
    Limits::default().max_payload_len(Some(MAX_MESSAGE_BYTES))
}

fn as_bytes(messages: WebSocketStream<Upgraded>) -> Upgraded {
    let (sink, stream) = messages.split();
    let payload = |message: Message| {
        future::ok(message.is_binary().then(|| Bytes::from(message.into_payload())))
    };
    let reader = StreamReader::new(stream.map_err(io::Error::other).try_filter_map(payload));
    let sink = sink
        .sink_map_err(io::Error::other)
        .with(|bytes: Bytes| future::ok::<_, io::Error>(Message::binary(bytes)));
    Box::new(tokio::io::join(reader, SinkWriter::new(CopyToBytes::new(sink))))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_key_is_answered_as_in_the_standards_example() {
        assert_eq!(super::accept_key(b"dGhlIHNhbXBsZSBub25jZQ=="), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    }
}
