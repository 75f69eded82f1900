//! The floor: our own TLS and HTTP stack, returning a constant body. It runs as a second copy of
//! the benchmark, so that its CPU time is counted apart.

use std::process::Command;
use std::sync::Arc;

use axum::response::Response;
use bytes::Bytes;
use fleet_metrics::client::tls::certified_key;
use fleet_metrics::server::auth::Peer;
use fleet_metrics::server::listener::{Handler, Listener};
use fleet_metrics::server::tls::{TlsOptions, server_config};
use http::request::Parts;
use http::{HeaderValue, header};

use crate::harness::http::Caller;
use crate::harness::process::{Folder, Process, free_port};
use crate::harness::server::Server;
use crate::layout::{Fleet, Probe};
use crate::subject::Subject;

/// Holds the port when this program is to be the floor.
pub const VARIABLE: &str = "FLEET_METRICS_BENCH_FLOOR";

/// A server that answers every request as `ours` answers `probe`.
pub async fn start(fleet: &Fleet, ours: &Subject, probe: &Probe) -> Subject {
    let (folder, port, answer) = (Folder::default(), free_port(), ours.ask(probe).await);
    folder.write("body", &answer.body);
    folder.write("content-type", answer.header("content-type"));
    for name in ["tls.crt", "tls.key"] {
        std::fs::copy(ours.server.folder.path(name), folder.path(name)).unwrap();
    }
    let process = Process::start(
        Command::new(std::env::current_exe().unwrap())
            .env(VARIABLE, port.to_string())
            .current_dir(folder.path("")),
    );
    let caller: Caller = Caller::anonymous(port, &fleet.control_plane.ca.certificate)
        .with_certificate(&fleet.control_plane.front_proxy);
    let server = Server { process, folder, caller: caller.clone(), port, metrics_port: 0 };
    Subject { server: server.when_ready().await, aggregator: caller, is_ours: true }
}

/// A media type and a body.
#[derive(Clone)]
struct Constant(HeaderValue, Bytes);

impl Handler for Constant {
    fn handle(&self, _: Parts, _: Arc<Peer>) -> impl Future<Output = Response> + Send + use<> {
        let response = Response::builder().header(header::CONTENT_TYPE, &self.0);
        std::future::ready(response.body(self.1.clone().into()).unwrap())
    }
}

pub async fn serve(port: &str) {
    let read = |name: &str| std::fs::read(name).unwrap();
    let answer = Constant(read("content-type").try_into().unwrap(), read("body").into());
    let certificate =
        tokio::sync::watch::channel(certified_key(&read("tls.crt"), &read("tls.key")).unwrap()).1;
    let listener = Listener {
        router: answer,
        tls: Some(Arc::new(server_config(certificate, &TlsOptions::default()).unwrap()).into()),
        max_streams: 1000,
        closing: Default::default(),
    };
    listener.serve(tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap()).await;
}
