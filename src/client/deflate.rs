//! Compresses one direction of a byte stream. One dictionary serves all that passes, so that the
//! small replies and watch events on an agent's tunnel shrink as much as large ones.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use async_compression::Level;
use async_compression::tokio::bufread::DeflateDecoder;
use async_compression::tokio::write::DeflateEncoder;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};

pub fn deflating<S: AsyncWrite>(inner: S) -> DeflateEncoder<S> {
    DeflateEncoder::with_quality(inner, Level::Precise(3))
}

pub struct Inflating<S>(DeflateDecoder<BufReader<S>>);

impl<S: AsyncRead> Inflating<S> {
    pub fn new(inner: S) -> Self {
        Self(DeflateDecoder::new(BufReader::new(inner)))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Inflating<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A few bytes can expand into many reads, and other tasks need their turn meanwhile.
        let turn = ready!(tokio::task::coop::poll_proceed(context));
        Pin::new(&mut self.0).poll_read(context, buffer).map_ok(|()| turn.made_progress())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn each_flushed_message_arrives_whole_through_any_pipe() {
        let mut random = fastrand::Rng::with_seed(14);
        for _ in 0..60 {
            let (near, far) = tokio::io::duplex(random.usize(1..3_000));
            let (mut writer, mut reader) = (deflating(near), Inflating::new(far));
            for _ in 0..4 {
                let variety = random.u8(1..);
                let message: Vec<u8> =
                    (0..random.usize(1..70_000)).map(|_| random.u8(..variety)).collect();
                let (mut received, sent) = (vec![0; message.len()], message.clone());
                let sending = tokio::spawn(async move {
                    writer.write_all(&sent).await.and(writer.flush().await).map(|()| writer)
                });
                reader.read_exact(&mut received).await.unwrap();
                assert!(received == message);
                // The end of a flush is a few bytes that expand to nothing.
                writer = tokio::select! {
                    writer = sending => writer.unwrap().unwrap(),
                    more = reader.read_u8() => panic!("{more:?}"),
                };
            }
        }
    }

    #[tokio::test]
    async fn it_compresses_and_refuses_what_is_not_compressed() {
        let mut writer = deflating(Vec::new());
        writer.write_all(&b"{\"name\": \"web\"}".repeat(1_000)).await.unwrap();
        writer.flush().await.unwrap();
        assert!(writer.get_ref().len() < 200, "{}", writer.get_ref().len());
        assert!(Inflating::new(&[0xff_u8; 20][..]).read_u8().await.is_err());
    }
}
