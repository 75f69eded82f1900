//! Answers one replica's requests from the member's API server.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderName, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::Instant;

use super::allowlist::Allowlist;
use super::protocol::{REPLICAS_PATH, replicas_in};
use crate::client::access::Access;
use crate::client::deflate::deflating;
use crate::client::tunnel::{PING_INTERVAL, PING_TIMEOUT};
use crate::client::{Client, JSON};
use crate::model::query::MEMBER_READ_HEADER;
use crate::model::text::printable;

/// Above the watches of a member whose namespaces are watched one by one.
const MAX_STREAMS: u32 = 4_096;
/// What is held for a stream that the replica does not read.
const SEND_BUFFER: usize = 64 << 10;
const REFUSAL_LOG_PAUSE: Duration = Duration::from_secs(60);
const REPLY_HEADERS: [HeaderName; 3] =
    [header::CONTENT_TYPE, header::RETRY_AFTER, header::LOCATION];

struct Relay {
    /// Each tunnel has its own, so that a replica that stalls holds up no other.
    member: Client,
    allowlist: Allowlist,
    refusal_logged_at: Mutex<Option<Instant>>,
}

/// Runs until the tunnel ends. `on_replicas` gets each list of replicas that this one sends.
pub async fn serve(
    socket: impl AsyncRead + AsyncWrite + Send + 'static,
    mut member: watch::Receiver<Access>,
    allowlist: Allowlist,
    on_replicas: impl Fn(Vec<String>),
) {
    let client = Client::new(Ok(&member.borrow_and_update()));
    let relay =
        Arc::new(Relay { member: client.clone(), allowlist, refusal_logged_at: Mutex::default() });
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let is_relayed: bool = request.uri().path() != REPLICAS_PATH;
        if !is_relayed {
            on_replicas(replicas_in(request.headers()));
        }
        let relay: Arc<Relay> = relay.clone();
        async move {
            let response =
                if is_relayed { relay.answer(request).await } else { Response::default() };
            Ok::<_, Infallible>(response)
        }
    });
    let (reader, writer) = tokio::io::split(socket);
    let connection = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(SEND_BUFFER)
        // A selector of 16 KiB triples when it is escaped.
        .max_header_list_size(128 << 10)
        .serve_connection(TokioIo::new(tokio::io::join(reader, deflating(writer))), service);
    let follow_credentials = async {
        while member.changed().await.is_ok() {
            client.replace(Ok(&member.borrow_and_update()));
        }
        std::future::pending().await
    };
    tokio::select! {
        _ = connection => {}
        () = follow_credentials => {}
    }
}

impl Relay {
    async fn answer(&self, asked: Request<Incoming>) -> Response<Body> {
        if let Err(reason) = self.allowlist.check(asked.method(), asked.uri()) {
            let mut logged_at = self.refusal_logged_at.lock();
            if logged_at.is_none_or(|at| at.elapsed() > REFUSAL_LOG_PAUSE) {
                *logged_at = Some(Instant::now());
                let path: String = printable(asked.uri().path(), 200);
                tracing::warn!(path, reason, "refused a request of the server's");
            }
            return status(StatusCode::FORBIDDEN, &format!("refused by the agent: {reason}"));
        }
        // A new request, so that no header of the server's can impersonate or upgrade.
        let mut request: Request<Bytes> = Request::default();
        *request.uri_mut() =
            asked.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
        let accept = asked.headers().get(header::ACCEPT).cloned();
        request.headers_mut().extend(accept.map(|value| (header::ACCEPT, value)));
        request.headers_mut().insert(&MEMBER_READ_HEADER, 1.into());
        let (head, body) = match self.member.send(request).await {
            Ok(reply) => reply.into_parts(),
            Err(failure) => {
                let message: String = format!("the agent cannot ask its API server: {failure}");
                return status(StatusCode::BAD_GATEWAY, &message);
            }
        };
        let mut response: Response<Body> = Response::new(Body::new(body));
        *response.status_mut() = head.status;
        for name in REPLY_HEADERS {
            let value = head.headers.get(&name).cloned();
            response.headers_mut().extend(value.map(|value| (name, value)));
        }
        response
    }
}

fn status(code: StatusCode, message: &str) -> Response<Body> {
    let status = serde_json::json!({"kind": "Status", "code": code.as_u16(), "message": message});
    let response = Response::builder().status(code).header(header::CONTENT_TYPE, JSON);
    response.body(status.to_string().into()).unwrap_or_default()
}
