//! Proxies that end TLS, as Rancher's, cluster-proxy's and an ingress do.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use fleet_metrics::client::Client;
use fleet_metrics::client::access::Access;
use fleet_metrics::client::tls::certified_key;
use fleet_metrics::pki::{Authority, YEAR};
use fleet_metrics::server::listener::Listener;
use fleet_metrics::server::tls::{TlsOptions, server_config};
use http::{StatusCode, header};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

pub const TOKEN: &str = "token-of-the-gateway";

pub struct Gateway {
    /// Its address, its CA and the one token that it takes.
    pub access: Access,
    /// Its certificate, and then its CA's.
    pub chain: String,
    /// While it is set, this is the answer to everything.
    pub failure: Arc<Mutex<Option<(StatusCode, &'static str)>>>,
}

impl Gateway {
    /// Passes what lies under `prefix` to `target`, with that one's credentials. Of all upgrades it
    /// passes only WebSocket.
    pub async fn start(prefix: &'static str, target: &Access) -> Self {
        let (socket, ca) = (
            tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
            Authority::new("gateway").unwrap(),
        );
        let identity = ca.serving(&["127.0.0.1"], YEAR).unwrap();
        let key = certified_key(identity.certificate.as_bytes(), identity.key.as_bytes()).unwrap();
        let tls =
            server_config(tokio::sync::watch::channel(key).1, &TlsOptions::default()).unwrap();
        let gateway = Self {
            access: Access {
                server: format!("https://{}", socket.local_addr().unwrap()),
                ca_bundle: Some(ca.certificate.clone().into()),
                token: Some(TOKEN.to_owned()),
                ..Access::default()
            },
            chain: identity.certificate + &ca.certificate,
            failure: Arc::default(),
        };
        let (client, failure) = (Client::new(Ok(target)), gateway.failure.clone());
        let router = Router::new().fallback(move |request: Request| {
            let (client, failure) = (client.clone(), *failure.lock());
            async move {
                match failure {
                    Some(failure) => failure.into_response(),
                    None => forward(&client, prefix, request)
                        .await
                        .unwrap_or_else(|code| code.into_response()),
                }
            }
        });
        let listener = Listener {
            router,
            tls: Some(Arc::new(tls).into()),
            max_streams: 100,
            closing: Default::default(),
        };
        tokio::spawn(listener.serve(socket));
        gateway
    }
}

async fn forward(
    client: &Client,
    prefix: &str,
    mut request: Request,
) -> Result<Response, StatusCode> {
    let mut headers = request.headers().clone();
    headers
        .remove(header::AUTHORIZATION)
        .filter(|it| *it == format!("Bearer {TOKEN}"))
        .ok_or(StatusCode::UNAUTHORIZED)?;
    let path: &str = request
        .uri()
        .path_and_query()
        .unwrap()
        .as_str()
        .strip_prefix(prefix)
        .ok_or(StatusCode::NOT_FOUND)?;
    let mut onward = http::Request::builder().method(request.method()).uri(path);
    let upgrade = headers.remove(header::UPGRADE);
    [header::CONNECTION, header::HOST].iter().for_each(|name| _ = headers.remove(name));
    *onward.headers_mut().unwrap() = headers;
    match upgrade {
        None => {
            let response = client.send(onward.body(Default::default()).unwrap()).await;
            Ok(response.map_err(|_| StatusCode::BAD_GATEWAY)?.map(Body::new))
        }
        Some(protocol) if protocol == "websocket" && request.method() == "GET" => {
            let (headers, mut far) =
                client.upgrade(onward, "websocket").await.map_err(|_| StatusCode::BAD_GATEWAY)?;
            let near = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                _ = tokio::io::copy_bidirectional(&mut TokioIo::new(near.await.unwrap()), &mut far)
                    .await;
            });
            Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
        }
        Some(_) => Err(StatusCode::FORBIDDEN),
    }
}
