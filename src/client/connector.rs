//! Opens a connection to an API server: TCP, then a proxy if there is one, then TLS.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Uri, header};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tower::{BoxError, Service, ServiceExt};

use super::access::Access;
use super::failure::Failure;
use super::session::{basic, header_map};
use super::tls::{self, ClientIdentity};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// HTTP/1.1 has no pings, so TCP has to notice a dead peer.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

type Dialing = BoxFuture<'static, Result<TokioIo<Box<dyn Socket>>, BoxError>>;

#[derive(Clone)]
struct Secured {
    connector: TlsConnector,
    name: ServerName<'static>,
}

impl Secured {
    fn new(config: rustls::ClientConfig, host: &str) -> Result<Self, Failure> {
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .map_err(|_| Failure::settings(format!("{host:?} is not a host name")))?;
        Ok(Self { connector: Arc::new(config).into(), name })
    }
}

#[derive(Clone)]
enum Proxy {
    Tunnel { address: Uri, tls: Option<Secured>, headers: HeaderMap },
    Socks { address: Uri, login: Option<(String, String)> },
}

#[derive(Clone)]
pub struct Connector {
    proxy: Option<Proxy>,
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
        let proxy = access.proxy_url.as_deref().map(|url| Proxy::new(url, access)).transpose()?;
        Ok(Self { proxy, tls: secured })
    }

    async fn connect(self, server: Uri) -> Result<Stream, BoxError> {
        let default_port: u16 = if self.tls.is_some() { 443 } else { 80 };
        let target: Uri = with_port(&server, default_port)?;
        let socket: Box<dyn Socket> = match self.proxy {
            None => dial(target, None).await?.into_inner(),
            Some(Proxy::Tunnel { address, tls, headers }) => {
                tunnel(address, tls, headers, target).await?.into_inner()
            }
            Some(Proxy::Socks { address, login }) => {
                let mut socks = SocksV5::new(address, tcp());
                if let Some((user, password)) = login {
                    socks = socks.with_auth(user, password);
                }
                Box::new(socks.oneshot(target).await?.into_inner())
            }
        };
        let Some(Secured { connector, name }) = self.tls else {
            return Ok(Stream { socket: TokioIo::new(socket), is_http2: false });
        };
        let secured = connector.connect(name, socket).await?;
        let is_http2: bool = secured.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(Stream { socket: TokioIo::new(Box::new(secured)), is_http2 })
    }
}

impl Proxy {
    fn new(url: &str, access: &Access) -> Result<Self, Failure> {
        // The URL can hold a password, so it is never quoted.
        let unusable = || Failure::settings("the proxy must be an http, https or socks5 URL");
        let uri: Uri = url.parse().map_err(|_| unusable())?;
        let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let login: Option<(String, String)> =
            uri.authority().and_then(|all| all.as_str().rsplit_once('@')).map(|(login, _)| {
                let (user, password) = login.split_once(':').unwrap_or((login, ""));
                (decoded(user), decoded(password))
            });
        let address = |default_port: u16| with_port(&uri, default_port).map_err(|_| unusable());
        let mut headers: HeaderMap = header_map(&access.proxy_headers)?;
        if let Some((user, password)) = &login {
            headers.insert(header::PROXY_AUTHORIZATION, basic(user, password)?);
        }
        match uri.scheme_str() {
            Some("http") => Ok(Self::Tunnel { address: address(80)?, tls: None, headers }),
            Some("https") => {
                let config = tls::for_proxy(access).map_err(Failure::settings)?;
                let secured = Secured::new(config, uri.host().unwrap_or_default())?;
                Ok(Self::Tunnel { address: address(443)?, tls: Some(secured), headers })
            }
            Some("socks5") => Ok(Self::Socks { address: address(1080)?, login }),
            _ => Err(unusable()),
        }
    }
}

/// Just the host and port of `uri`, with the port spelled out.
fn with_port(uri: &Uri, default_port: u16) -> Result<Uri, http::uri::InvalidUri> {
    let (host, port) = (uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(default_port));
    format!("http://{host}:{port}").parse()
}

fn tcp() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_keepalive(Some(TCP_KEEPALIVE));
    connector.set_keepalive_interval(Some(TCP_KEEPALIVE));
    connector
}

/// Boxed outside any `async` block, where the compiler cannot prove such a future `Send`.
fn tunnel(proxy: Uri, tls: Option<Secured>, headers: HeaderMap, target: Uri) -> Dialing {
    let to_proxy = tower::service_fn(move |address: Uri| dial(address, tls.clone()));
    Box::pin(Tunnel::new(proxy, to_proxy).with_headers(headers).oneshot(target).err_into())
}

fn dial(address: Uri, tls: Option<Secured>) -> Dialing {
    Box::pin(async move {
        let socket = tcp().oneshot(address).await?.into_inner();
        let socket: Box<dyn Socket> = match tls {
            Some(Secured { connector, name }) => Box::new(connector.connect(name, socket).await?),
            None => Box::new(socket),
        };
        Ok(TokioIo::new(socket))
    })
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
