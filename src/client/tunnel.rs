//! A connection that a member's agent opened to us. On it we are the HTTP/2 client, and the agent
//! stands for the member's API server.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use super::deflate::Inflating;
use crate::model::failure::Failure;

/// Together these notice a dead tunnel within 20 seconds, at either end.
pub const PING_INTERVAL: Duration = Duration::from_secs(10);
pub const PING_TIMEOUT: Duration = Duration::from_secs(10);
pub const STREAM_WINDOW: u32 = 1 << 20;
/// So large that streams which nobody reads cannot use it up, and hold up the others.
pub const CONNECTION_WINDOW: u32 = 1 << 30;

#[derive(Clone)]
pub struct Tunnel(Arc<SendRequest<Full<Bytes>>>);

impl PartialEq for Tunnel {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Tunnel {
    /// The tunnel works while the returned future is polled, and that ends when the tunnel does.
    pub async fn open(
        socket: impl AsyncRead + AsyncWrite + Send + 'static,
    ) -> Result<(Self, impl Future<Output = ()>), Failure> {
        // hyper drives a connection in a task of its own, which would outlive a revoked agent.
        let (near, mut far) = tokio::io::duplex(16 << 10);
        let (reader, writer) = tokio::io::split(socket);
        let mut socket = tokio::io::join(Inflating::new(reader), writer);
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(near))
            .await
            .map_err(|error| Failure::unreachable(&error))?;
        let run = async move {
            tokio::select! {
                _ = connection => {}
                _ = tokio::io::copy_bidirectional(&mut socket, &mut far) => {}
            }
        };
        Ok((Self(Arc::new(sender)), run))
    }

    pub async fn send(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, Failure> {
        let mut sender: SendRequest<Full<Bytes>> = (*self.0).clone();
        let lost = |_| Failure::Unreachable("its agent is not connected".to_owned());
        sender.send_request(request).await.map_err(lost)
    }
}
