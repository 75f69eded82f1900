//! A cluster with nothing installed.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::response::IntoResponse;
use fleet_metrics::client::tls::certified_key;
use fleet_metrics::pki::YEAR;
use fleet_metrics::server::listener::Listener;
use fleet_metrics::server::tls::{TlsOptions, server_config};

use super::cluster::Cluster;
use super::network::Network;

/// A real API server with no metrics API, whose pods and node are loopback servers.
pub struct Edge {
    pub cluster: Cluster,
    pub network: Network,
}

impl Edge {
    pub async fn start() -> Self {
        let network = Network::start();
        let cluster = Cluster::start_with(&network.flag).await;
        cluster.add_namespace("shop").await;
        Self { cluster, network }
    }

    /// Serves `page`, which is given the seconds since the start, and returns the port.
    pub async fn serve<Page: IntoResponse + Send + 'static>(
        &self,
        is_secure: bool,
        page: impl Fn(f64) -> Page + Clone + Send + Sync + 'static,
    ) -> u16 {
        let (socket, began) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Instant::now());
        let identity = self.cluster.ca.serving(&["localhost"], YEAR).unwrap();
        let key = tokio::sync::watch::channel(
            certified_key(identity.certificate.as_bytes(), identity.key.as_bytes()).unwrap(),
        )
        .1;
        let tls =
            is_secure.then(|| Arc::new(server_config(key, &TlsOptions::default()).unwrap()).into());
        let router =
            Router::new().fallback(move || std::future::ready(page(began.elapsed().as_secs_f64())));
        let port: u16 = socket.local_addr().unwrap().port();
        tokio::spawn(
            Listener { router, tls, max_streams: 100, closing: Default::default() }.serve(socket),
        );
        port
    }
}
