//! A simulated member's socket: TLS, the faults of the connection, and a count of bytes.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use rustls::ServerConfig;
use rustls::sign::SingleCertAndKey;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::api;
use super::fault::{Fault, Reach};
use super::shared::MemberState;
use crate::client::tls::{PROVIDER, certified_key};
use crate::pki::Identity;

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseport(true)?;
    socket.bind(address).map(|()| socket)
}

fn acceptor(identity: &Identity) -> anyhow::Result<TlsAcceptor> {
    let key = certified_key(identity.certificate.as_bytes(), identity.key.as_bytes())?;
    let mut config: ServerConfig = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

/// `identities` are a valid certificate and an expired one.
pub(super) fn start(
    shared: Arc<MemberState>,
    identities: &[Identity; 2],
    stop: CancellationToken,
) -> anyhow::Result<SocketAddr> {
    let acceptors: [TlsAcceptor; 2] = [acceptor(&identities[0])?, acceptor(&identities[1])?];
    // This socket never listens. It keeps the port ours while connections are being refused. It is
    // bound before it is shared, or the system could hand out another member's port.
    let reservation = TcpSocket::new_v4()?;
    reservation.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    reservation.set_reuseport(true)?;
    let address: SocketAddr = reservation.local_addr()?;
    let mut listener: Option<TcpListener> = Some(bind(address)?.listen(1024)?);
    let of_connection = |fault: &Option<(Fault, Reach)>| {
        fault
            .clone()
            .map(|(fault, _)| fault)
            .filter(|fault| matches!(fault, Fault::Refuse | Fault::ExpiredCertificate))
    };
    tokio::spawn(stop.run_until_cancelled_owned(async move {
        let (_reservation, mut faults) = (reservation, shared.fault.subscribe());
        loop {
            let current: Option<Fault> = of_connection(&faults.borrow_and_update());
            listener = match current {
                Some(Fault::Refuse) => None,
                _ => listener.or_else(|| bind(address).and_then(|socket| socket.listen(1024)).ok()),
            };
            let tls: &TlsAcceptor = &acceptors[usize::from(current.is_some())];
            // Dropping the set at a change of fault closes every connection.
            let mut connections = tokio::task::JoinSet::new();
            let accept = async {
                let Some(listener) = &listener else { return std::future::pending().await };
                loop {
                    if let Ok((stream, _)) = listener.accept().await {
                        connections
                            .spawn(converse(Counted::new(stream, shared.clone()), tls.clone()));
                    }
                    while connections.try_join_next().is_some() {}
                }
            };
            tokio::select! {
                () = accept => {}
                _ = faults.wait_for(|fault| of_connection(fault) != current) => {}
            }
        }
    }));
    Ok(address)
}

async fn converse(stream: Counted, tls: TlsAcceptor) {
    let shared: Arc<MemberState> = stream.shared.clone();
    let Ok(secured) = tls.accept(stream).await else { return };
    let service =
        hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let answer = api::answer(shared.clone(), request.into_parts().0);
            async { Ok::<_, Infallible>(answer.await) }
        });
    let mut builder = Builder::new(TokioExecutor::new());
    // kube-apiserver's own default.
    builder.http2().max_concurrent_streams(100);
    let _ = builder.serve_connection(TokioIo::new(secured), service).await;
}

struct Counted {
    stream: TcpStream,
    shared: Arc<MemberState>,
}

impl Counted {
    fn new(stream: TcpStream, shared: Arc<MemberState>) -> Self {
        let _ = stream.set_nodelay(true);
        shared.connections.fetch_add(1, Ordering::Relaxed);
        Self { stream, shared }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.shared.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written: usize =
            std::task::ready!(Pin::new(&mut self.stream).poll_write(context, bytes))?;
        self.shared.bytes_sent.fetch_add(written as u64, Ordering::Relaxed);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
