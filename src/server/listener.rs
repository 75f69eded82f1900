//! Accepts connections within limits, and drains them at shutdown.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use futures_util::FutureExt;
use http::request::Parts;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use super::auth::Peer;
use super::connections::{Seat, Seats};
use super::request::LONGEST_REQUEST;

const MAX_HEADER_BYTES: usize = 128 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the 90 seconds after which Go's clients close an idle connection themselves.
const IDLE_TIMEOUT: Duration = Duration::from_secs(100);
/// Inside Kubernetes' default grace period of 30 seconds.
const LONGEST_DRAIN: Duration = Duration::from_secs(20);

/// Answers a request, whose body it does not read.
pub trait Handler: Clone + Send + Sync + 'static {
    fn handle(
        &self,
        request: Parts,
        peer: Arc<Peer>,
    ) -> impl Future<Output = Response> + Send + use<Self>;
}

impl Handler for Router {
    fn handle(
        &self,
        request: Parts,
        _: Arc<Peer>,
    ) -> impl Future<Output = Response> + Send + use<> {
        let answer = self.clone().oneshot(http::Request::from_parts(request, Body::empty()));
        answer.map(|Ok(response)| response)
    }
}

#[derive(Clone)]
pub struct Listener<H = Router> {
    pub router: H,
    /// `None` serves plain HTTP.
    pub tls: Option<TlsAcceptor>,
    pub max_streams: u32,
    /// When cancelled, no connection is accepted and the open ones finish their requests.
    pub closing: CancellationToken,
}

impl<H: Handler> Listener<H> {
    pub async fn serve(self, socket: TcpListener) {
        let (connections, mut seats) = (TaskTracker::new(), Seats::default());
        while let Some(accepted) = self.closing.run_until_cancelled(socket.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    let Some(seat) = seats.take() else { continue };
                    let evicted: CancellationToken = seat.evicted.clone();
                    connections.spawn(
                        evicted.run_until_cancelled_owned(self.clone().accept(stream, seat)),
                    );
                }
                Err(error) => {
                    // Most likely out of file descriptors, which trying again at once cannot mend.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
        drop(socket);
        connections.close();
        let _ = timeout(LONGEST_DRAIN, connections.wait()).await;
    }

    async fn accept(self, stream: TcpStream, seat: Arc<Seat>) {
        let _ = stream.set_nodelay(true);
        let Some(tls) = &self.tls else {
            return self.converse(stream, Peer::new(Vec::new(), seat)).await;
        };
        match self.closing.run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream))).await
        {
            Some(Ok(Ok(secured))) => {
                let peer = Peer::new(
                    secured.get_ref().1.peer_certificates().unwrap_or_default().to_vec(),
                    seat,
                );
                self.converse(secured, peer).await;
            }
            Some(Ok(Err(error))) => tracing::debug!(%error, "TLS handshake failed"),
            Some(Err(_)) | None => {}
        }
    }

    async fn converse(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: Peer,
    ) {
        let (peer, router) = (Arc::new(peer), self.router.clone());
        // A connection that has asked nothing yet gets no more time than a handshake.
        let idle_at = Arc::new(Mutex::new(Instant::now() + HANDSHAKE_TIMEOUT));
        let has_asked = || *idle_at.lock() > Instant::now() + HANDSHAKE_TIMEOUT;
        let service = hyper::service::service_fn({
            let idle_at: Arc<Mutex<Instant>> = idle_at.clone();
            move |request: http::Request<Incoming>| {
                *idle_at.lock() = Instant::now() + IDLE_TIMEOUT;
                // Boxed, since its task would otherwise copy it several times.
                Box::pin(router.handle(request.into_parts().0, peer.clone()))
                    .map(Ok::<_, Infallible>)
            }
        });
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(MAX_HEADER_BYTES);
        builder
            .http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(self.max_streams)
            .max_header_list_size(MAX_HEADER_BYTES as u32);
        let mut connection =
            std::pin::pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
        let becomes_idle = async {
            loop {
                let at: Instant = *idle_at.lock();
                if at <= Instant::now() {
                    return;
                }
                tokio::time::sleep_until(at).await;
            }
        };
        tokio::select! {
            _ = &mut connection => return,
            () = becomes_idle => {}
            () = self.closing.cancelled() => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ =
            timeout(if has_asked() { LONGEST_REQUEST } else { Duration::from_secs(1) }, connection)
                .await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_closed_a_while_after_its_last_request() {
        let listener = Listener {
            router: Router::new(),
            tls: None,
            max_streams: 1,
            closing: Default::default(),
        };
        let ((mut client, server), began) = (tokio::io::duplex(4096), Instant::now());
        tokio::spawn(async move { listener.converse(server, Peer::default()).await });
        for pause in [0, 90] {
            tokio::time::sleep(Duration::from_secs(pause)).await;
            client.write_all(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
        }
        let mut answers = String::new();
        client.read_to_string(&mut answers).await.unwrap();
        assert_eq!((answers.matches("HTTP/1.1 404").count(), began.elapsed().as_secs()), (2, 190));
    }
}
