//! The ways to get a byte stream to an API server. Nothing above them knows which is in use.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Uri, header};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::{BoxError, ServiceExt};

use super::access::Access;
use super::headers::{basic, header_map};
use super::proxy_variables::proxy_for;
use super::tls::{self, Secured};
use crate::model::failure::Failure;

/// HTTP/1.1 has no pings, so TCP has to notice a dead peer.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub type Opening = BoxFuture<'static, Result<Box<dyn Socket>, BoxError>>;

pub trait Transport: Send + Sync {
    /// `target` has just a host and a port.
    fn open(&self, target: Uri) -> Opening;
}

/// TCP, with TLS on top if the other end is an HTTPS proxy.
#[derive(Clone)]
struct Direct(Option<Secured>);

struct HttpProxy {
    address: Uri,
    to_proxy: Direct,
    headers: HeaderMap,
}

struct SocksProxy {
    address: Uri,
    login: Option<(String, String)>,
}

pub fn choose(access: &Access, server: &Uri) -> Result<Arc<dyn Transport>, Failure> {
    let from_variables =
        || proxy_for(server, |name| std::env::var(name).ok()).filter(|_| !access.is_direct);
    let Some(url) = access.proxy_url.clone().or_else(from_variables) else {
        return Ok(Arc::new(Direct(None)));
    };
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
    let mut headers: HeaderMap =
        header_map(if access.proxy_url.is_some() { &access.proxy_headers } else { &[] })?;
    if let Some((user, password)) = &login {
        headers.insert(header::PROXY_AUTHORIZATION, basic(user, password)?);
    }
    Ok(match uri.scheme_str() {
        Some("http") => {
            Arc::new(HttpProxy { address: address(80)?, to_proxy: Direct(None), headers })
        }
        Some("https") => {
            let config = tls::for_proxy(access).map_err(Failure::settings)?;
            let secured = Secured::new(config, uri.host().unwrap_or_default())?;
            Arc::new(HttpProxy { address: address(443)?, to_proxy: Direct(Some(secured)), headers })
        }
        Some("socks5" | "socks5h") => Arc::new(SocksProxy { address: address(1080)?, login }),
        _ => return Err(unusable()),
    })
}

/// Just the host and port of `uri`, with the port spelled out.
pub fn with_port(uri: &Uri, default_port: u16) -> Result<Uri, http::uri::InvalidUri> {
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

impl Transport for Direct {
    fn open(&self, target: Uri) -> Opening {
        let tls: Option<Secured> = self.0.clone();
        Box::pin(async move {
            let socket = tcp().oneshot(target).await?.into_inner();
            Ok(match tls {
                Some(Secured { connector, name }) => {
                    Box::new(connector.connect(name, socket).await?)
                }
                None => Box::new(socket) as Box<dyn Socket>,
            })
        })
    }
}

impl Transport for HttpProxy {
    fn open(&self, target: Uri) -> Opening {
        let direct: Direct = self.to_proxy.clone();
        let to_proxy =
            tower::service_fn(move |address: Uri| direct.open(address).map_ok(TokioIo::new));
        let tunnel = Tunnel::new(self.address.clone(), to_proxy).with_headers(self.headers.clone());
        // Outside any `async` block, where the compiler cannot prove such a future `Send`.
        Box::pin(tunnel.oneshot(target).map_ok(TokioIo::into_inner).err_into())
    }
}

impl Transport for SocksProxy {
    fn open(&self, target: Uri) -> Opening {
        let mut socks = SocksV5::new(self.address.clone(), tcp());
        if let Some((user, password)) = self.login.clone() {
            socks = socks.with_auth(user, password);
        }
        Box::pin(async {
            Ok(Box::new(socks.oneshot(target).await?.into_inner()) as Box<dyn Socket>)
        })
    }
}
