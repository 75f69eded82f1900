//! Compresses one direction of a byte stream. One dictionary serves all that passes, so that the
//! small replies and watch events on an agent's tunnel shrink as much as large ones.

use std::io::{self, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use flate2::write::DeflateEncoder;
use flate2::{Compression, Decompress, FlushDecompress, Status};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, ReadBuf};

/// Writes compressed bytes to `S`.
pub struct Deflating<S> {
    inner: S,
    /// Its buffer holds what `inner` has not taken yet.
    encoder: DeflateEncoder<Vec<u8>>,
    has_unflushed: bool,
}

impl<S: AsyncWrite + Unpin> Deflating<S> {
    pub fn new(inner: S) -> Self {
        let encoder = DeflateEncoder::new(Vec::new(), Compression::new(3));
        Self { inner, encoder, has_unflushed: false }
    }

    fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let output: &mut Vec<u8> = self.encoder.get_mut();
        while !output.is_empty() {
            match ready!(Pin::new(&mut self.inner).poll_write(context, output))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(output.drain(..written)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Deflating<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_drain(context))?;
        self.has_unflushed = true;
        Poll::Ready(self.encoder.write(bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.has_unflushed) {
            self.encoder.flush()?;
        }
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}

/// Reads what a [`Deflating`] wrote, and expands no more than is asked for.
pub struct Inflating<S> {
    inner: BufReader<S>,
    decoder: Decompress,
}

impl<S: AsyncRead> Inflating<S> {
    pub fn new(inner: S) -> Self {
        Self { inner: BufReader::new(inner), decoder: Decompress::new(false) }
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
        let Self { inner, decoder } = &mut *self;
        loop {
            let (read, written): (u64, u64) = (decoder.total_in(), decoder.total_out());
            let output: &mut [u8] = buffer.initialize_unfilled_to(buffer.remaining().min(16 << 10));
            let has_room: bool = !output.is_empty();
            let status: Status =
                decoder.decompress(inner.buffer(), output, FlushDecompress::None)?;
            Pin::new(&mut *inner).consume((decoder.total_in() - read) as usize);
            buffer.advance((decoder.total_out() - written) as usize);
            let is_done: bool =
                decoder.total_out() > written || !has_room || status == Status::StreamEnd;
            if is_done || ready!(Pin::new(&mut *inner).poll_fill_buf(context))?.is_empty() {
                turn.made_progress();
                return Poll::Ready(Ok(()));
            }
        }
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
            let (mut writer, mut reader) = (Deflating::new(near), Inflating::new(far));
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
        let mut writer = Deflating::new(Vec::new());
        writer.write_all(&b"{\"name\": \"web\"}".repeat(1_000)).await.unwrap();
        writer.flush().await.unwrap();
        assert!(writer.inner.len() < 200, "{}", writer.inner.len());
        assert!(Inflating::new(&[0xff_u8; 20][..]).read_u8().await.is_err());
    }
}
