//! An HTTP/2 client for one Kubernetes API server, member or control plane.
//!
//! kube's own stack speaks only HTTP/1.1, has no read deadline or size cap, and runs exec plugins
//! without a timeout. This one has all four, and plugs into kube for typed calls.

pub mod access;
mod connector;
pub mod deflate;
mod exec;
mod headers;
pub mod kubeconfig;
pub mod objects;
mod proxy_variables;
pub mod reply;
mod session;
pub mod tls;
pub mod transport;
pub mod tunnel;
mod verifier;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, header};
use http_body_util::Full;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::sync::watch;

use crate::model::failure::Failure;
use access::Access;
use reply::{Limits, Meter, Reply};
pub use session::ReplyBody;
use session::Session;

pub const JSON: &str = "application/json";
/// An API server itself gives up on a request after a minute.
const LONGEST_SILENCE: Duration = Duration::from_secs(65);

/// A handle to one API server. Its address and credentials can be replaced while it is in use.
#[derive(Clone)]
pub struct Client {
    session: watch::Sender<Result<Arc<Session>, Failure>>,
    /// Without it, replies count against no memory limit.
    pub meter: Option<Arc<Meter>>,
}

impl Client {
    /// Never fails: with unusable settings, each call fails and names the cause.
    pub fn new(access: Result<&Access, &String>) -> Self {
        Self { session: watch::Sender::new(open_session(access)), meter: None }
    }

    pub fn metered(self, meter: Option<Arc<Meter>>) -> Self {
        Self { meter, ..self }
    }

    /// Fails if the settings are unusable.
    pub fn checked(access: &Access) -> Result<Self, Failure> {
        let client = Self::new(Ok(access));
        client.session().map(|_| client)
    }

    /// A client that takes on each new value of `access`.
    pub fn following(mut access: watch::Receiver<Access>) -> Result<Self, Failure> {
        let client = Self::checked(&access.borrow_and_update())?;
        let follower: Self = client.clone();
        tokio::spawn(async move {
            while access.changed().await.is_ok() {
                follower.replace(Ok(&access.borrow_and_update()));
            }
        });
        Ok(client)
    }

    pub fn replace(&self, access: Result<&Access, &String>) {
        self.session.send_modify(|session| *session = open_session(access));
    }

    /// Runs its exec plugin, if it has one, and lets that wait for a person. Clients with the same
    /// plugin share the outcome for as long as one of them lives. A failure shows at the next request.
    pub async fn log_in(&self) {
        if let Ok(session) = self.session() {
            session.log_in().await;
        }
    }

    /// Completes at the first [`Client::replace`] after this call.
    pub fn replaced(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.session.subscribe();
        async move {
            if changes.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    pub fn has_tunnel(&self) -> bool {
        self.session().is_ok_and(|session| session.tunnel.is_some())
    }

    fn session(&self) -> Result<Arc<Session>, Failure> {
        self.session.borrow().clone()
    }

    /// Sends a request whose URI is a path. Any status counts as an answer, and the caller has to
    /// bound the reading of the body.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<ReplyBody>, Failure> {
        let session: Arc<Session> = self.session()?;
        tokio::time::timeout(LONGEST_SILENCE, session.send(request.map(Full::new)))
            .await
            .map_err(|_| Failure::Timeout)?
    }

    /// Sends a GET and returns its body unread, if the status is a success.
    pub async fn open(
        &self,
        path: &str,
        accept: &str,
        limits: Limits,
    ) -> Result<ReplyBody, Failure> {
        let request = Request::get(path).header(header::ACCEPT, accept);
        Ok(self.exchange(request, Bytes::new(), limits).await?.into_body())
    }

    pub async fn get(&self, path: &str, accept: &str, limits: Limits) -> Result<Reply, Failure> {
        self.get_reporting(path, accept, limits, || ()).await
    }

    /// Calls `on_progress` whenever a part of the reply arrives.
    pub async fn get_reporting(
        &self,
        path: &str,
        accept: &str,
        limits: Limits,
        on_progress: impl Fn(),
    ) -> Result<Reply, Failure> {
        let request = Request::get(path)
            .header(header::ACCEPT, accept)
            .header(header::ACCEPT_ENCODING, "gzip");
        Reply::read(
            self.exchange(request, Bytes::new(), limits).await?,
            limits,
            self.meter.clone(),
            on_progress,
        )
        .await
    }

    /// [`Self::get`] for JSON, with headers of this one request.
    pub async fn get_with(
        &self,
        path: &str,
        headers: HeaderMap,
        limits: Limits,
    ) -> Result<Reply, Failure> {
        let mut request =
            Request::get(path).header(header::ACCEPT, JSON).header(header::ACCEPT_ENCODING, "gzip");
        request.headers_mut().into_iter().for_each(|own| own.extend(headers.clone()));
        let response = self.exchange(request, Bytes::new(), limits).await?;
        Reply::read(response, limits, self.meter.clone(), || ()).await
    }

    pub async fn post(&self, path: &str, json: Bytes, limits: Limits) -> Result<Reply, Failure> {
        let request =
            Request::post(path).header(header::ACCEPT, JSON).header(header::CONTENT_TYPE, JSON);
        Reply::read(self.exchange(request, json, limits).await?, limits, None, || ()).await
    }

    /// Asks to switch a new connection to another protocol. The access has to be one for that.
    pub async fn upgrade(
        &self,
        request: http::request::Builder,
        protocol: &str,
    ) -> Result<(HeaderMap, TokioIo<Upgraded>), Failure> {
        let request =
            request.header(header::CONNECTION, "Upgrade").header(header::UPGRADE, protocol);
        let mut response = self.exchange(request, Bytes::new(), Limits::CONTROL_PLANE).await?;
        let upgraded = hyper::upgrade::on(&mut response).await.map_err(Failure::invalid)?;
        Ok((response.into_parts().0.headers, TokioIo::new(upgraded)))
    }

    async fn exchange(
        &self,
        request: http::request::Builder,
        body: Bytes,
        limits: Limits,
    ) -> Result<Response<ReplyBody>, Failure> {
        let request = request.body(Full::new(body)).map_err(Failure::settings)?;
        let session: Arc<Session> = self.session()?;
        // Boxed, so that a task is large only while it has a request under way.
        let response = tokio::time::timeout(limits.silence, Box::pin(session.send(request)))
            .await
            .map_err(|_| Failure::Timeout)??;
        if response.status().is_success() || response.status().is_informational() {
            return Ok(response);
        }
        Err(match Box::pin(reply::refusal(response, limits)).await {
            Failure::Status { code, message } => {
                Failure::status(code, &session.without_credentials(&message))
            }
            other => other,
        })
    }

    /// The same connection behind kube's typed API and watchers.
    pub fn typed(&self) -> kube::Client {
        let client: Self = self.clone();
        let service = tower::service_fn(move |request: Request<kube::client::Body>| {
            let client: Self = client.clone();
            async move {
                let (head, body) = request.into_parts();
                let body: Bytes = body.collect_bytes().await.map_err(Failure::settings)?;
                client.send(Request::from_parts(head, body)).await
            }
        });
        kube::Client::new(service, "default")
    }
}

fn open_session(access: Result<&Access, &String>) -> Result<Arc<Session>, Failure> {
    Session::new(access.map_err(Failure::settings)?).map(Arc::new)
}
