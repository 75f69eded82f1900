//! Opens a connection to an API server: a byte stream from its transport, and then TLS.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tower::{BoxError, Service};

use super::access::Access;
use super::tls::{self, ClientIdentity, Secured};
use super::transport::{self, Socket, Transport, with_port};
use crate::model::failure::Failure;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connector {
    transport: Arc<dyn Transport>,
    tls: Option<Secured>,
}

impl Connector {
    pub fn new(
        access: &Access,
        server: &Uri,
        identity: Arc<ClientIdentity>,
    ) -> Result<Self, Failure> {
        let mut secured: Option<Secured> = None;
        if server.scheme_str() == Some("https") {
            let config = tls::for_server(access, identity).map_err(Failure::settings)?;
            let host: &str = access.server_name.as_deref().or(server.host()).unwrap_or_default();
            secured = Some(Secured::new(config, host)?);
        }
        Ok(Self { transport: transport::choose(access, server)?, tls: secured })
    }

    async fn connect(self, server: Uri) -> Result<Stream, BoxError> {
        let default_port: u16 = if self.tls.is_some() { 443 } else { 80 };
        let socket: Box<dyn Socket> =
            self.transport.open(with_port(&server, default_port)?).await?;
        let Some(Secured { connector, name }) = self.tls else {
            return Ok(Stream { socket: TokioIo::new(socket), is_http2: false });
        };
        let secured = connector.connect(name, socket).await?;
        let is_http2: bool = secured.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(Stream { socket: TokioIo::new(Box::new(secured)), is_http2 })
    }
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Stream, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, self.clone().connect(server));
        Box::pin(async { connecting.await.unwrap_or_else(|_| Err("no connection in time".into())) })
    }
}

pub struct Stream {
    socket: TokioIo<Box<dyn Socket>>,
    is_http2: bool,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        if self.is_http2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
