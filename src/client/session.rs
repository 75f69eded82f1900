//! The connections and credentials that belong to one [`Access`].

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::Full;
use hyper::body::{Body, Frame, Incoming};
use hyper_util::client::legacy::Client as HttpClient;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use super::access::Access;
use super::connector::Connector;
use super::exec::ExecCredentials;
use super::headers::{basic, bearer, header_map};
use super::tls::{self, ClientIdentity};
use super::tunnel::{CONNECTION_WINDOW, STREAM_WINDOW, Tunnel};
use crate::model::failure::Failure;

/// API servers allow as few as 100 streams on a connection, and watches hold theirs for good.
const STREAMS_PER_CONNECTION: usize = 90;
/// Together these notice a dead connection within 25 seconds.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const USER_AGENT: &str = concat!("fleet-metrics/", env!("CARGO_PKG_VERSION"));

/// A pool that holds one HTTP/2 connection. Its reference count is its number of open streams.
type Lane = Arc<HttpClient<Connector, Full<Bytes>>>;

pub struct Session {
    base_url: String,
    headers: HeaderMap,
    exec: Option<Arc<ExecCredentials>>,
    identity: Arc<ClientIdentity>,
    connector: Connector,
    lanes: Mutex<Vec<Lane>>,
    pub tunnel: Option<Tunnel>,
}

impl Session {
    pub fn new(access: &Access) -> Result<Self, Failure> {
        let server: Uri = parse_server(&access.server)?;
        let identity = Arc::new(ClientIdentity::default());
        if let Some((chain, key)) = &access.identity {
            identity.set(tls::certified_key(chain, key).map_err(Failure::settings)?);
        }
        let mut headers: HeaderMap = header_map(&access.headers)?;
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        if let Some(token) = &access.token {
            headers.insert(header::AUTHORIZATION, bearer(token)?);
        } else if let Some((user, password)) = &access.basic {
            headers.insert(header::AUTHORIZATION, basic(user, password)?);
        }
        Ok(Self {
            base_url: server.to_string().trim_end_matches('/').to_owned(),
            headers,
            exec: access.exec.as_ref().map(ExecCredentials::shared),
            connector: Connector::new(access, &server, identity.clone())?,
            identity,
            lanes: Mutex::default(),
            tunnel: access.tunnel.clone(),
        })
    }

    /// Sends a request whose URI is a path. Any status counts as an answer.
    pub async fn send(
        &self,
        mut request: Request<Full<Bytes>>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let path: &str = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() =
            format!("{}{path}", self.base_url).parse().map_err(Failure::settings)?;
        request.headers_mut().extend(self.headers.clone());
        if let Some(tunnel) = &self.tunnel {
            return Ok(tunnel.send(request).await?.map(|body| ReplyBody { body, _lane: None }));
        }
        if let Some(exec) = &self.exec {
            let issued = exec.current().await?;
            if let Some(authorization) = &issued.authorization {
                request.headers_mut().insert(header::AUTHORIZATION, authorization.clone());
            }
            if issued.identity.as_ref().is_some_and(|key| self.identity.set(key.clone())) {
                // Open connections would go on presenting the old certificate.
                self.lanes.lock().clear();
            }
        }
        let lane: Lane = self.free_lane();
        let response = lane.request(request).await.map_err(|error| Failure::unreachable(&error))?;
        if let (Some(exec), StatusCode::UNAUTHORIZED) = (&self.exec, response.status()) {
            exec.mark_refused();
        }
        Ok(response.map(|body| ReplyBody { body, _lane: Some(lane) }))
    }

    pub async fn log_in(&self) {
        if let Some(exec) = &self.exec {
            exec.log_in().await;
        }
    }

    /// Removes our own credentials from a server's message, in case it echoes them.
    pub fn without_credentials(&self, message: &str) -> String {
        let issued = self.exec.as_deref().and_then(ExecCredentials::last_authorization);
        let values = self.headers.get(header::AUTHORIZATION).into_iter().chain(&issued);
        let secrets = values.filter_map(|value| Some(value.to_str().ok()?.split_once(' ')?.1));
        secrets.fold(message.to_owned(), |text, secret| text.replace(secret, "[hidden]"))
    }

    fn free_lane(&self) -> Lane {
        let mut lanes = self.lanes.lock();
        if let Some(lane) =
            lanes.iter().find(|lane| Arc::strong_count(lane) <= STREAMS_PER_CONNECTION)
        {
            return lane.clone();
        }
        let lane: Lane = Arc::new(
            HttpClient::builder(TokioExecutor::new())
                .timer(TokioTimer::new())
                .pool_timer(TokioTimer::new())
                .http2_keep_alive_interval(PING_INTERVAL)
                .http2_keep_alive_timeout(PING_TIMEOUT)
                .http2_keep_alive_while_idle(true)
                .http2_initial_stream_window_size(STREAM_WINDOW)
                .http2_initial_connection_window_size(CONNECTION_WINDOW)
                .build(self.connector.clone()),
        );
        lanes.push(lane.clone());
        lane
    }
}

/// Like kubectl, takes an address without a scheme to mean HTTPS.
fn parse_server(server: &str) -> Result<Uri, Failure> {
    let url: String =
        if server.contains("://") { server.to_owned() } else { format!("https://{server}") };
    let is_usable = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.query().is_none()
            && uri.authority().is_some_and(|host| !host.as_str().contains('@'))
    };
    url.parse().ok().filter(is_usable).ok_or_else(|| {
        Failure::settings("the server's address must be an http or https URL with no user or query")
    })
}

/// A response body that counts against its connection until it is dropped.
pub struct ReplyBody {
    body: Incoming,
    _lane: Option<Lane>,
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }
}
