//! The floor: our own TLS and HTTP stack, returning a constant body. It runs as a second copy of
//! the benchmark, so that its CPU time is counted apart.

use std::process::Command;
use std::sync::Arc;

use axum::Router;
use bytes::Bytes;
use fleet_metrics::client::tls::certified_key;
use fleet_metrics::server::listener::Listener;
use fleet_metrics::server::tls::{TlsOptions, server_config};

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

pub async fn serve(port: &str) {
    let read = |name: &str| std::fs::read(name).unwrap();
    let headers =
        [(http::header::CONTENT_TYPE, http::HeaderValue::try_from(read("content-type")).unwrap())];
    let body = Bytes::from(read("body"));
    let certificate =
        tokio::sync::watch::channel(certified_key(&read("tls.crt"), &read("tls.key")).unwrap()).1;
    let listener = Listener {
        router: Router::new().fallback(move || std::future::ready((headers.clone(), body.clone()))),
        tls: Some(Arc::new(server_config(certificate, &TlsOptions::default()).unwrap()).into()),
        max_streams: 1000,
        closing: Default::default(),
    };
    listener.serve(tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap()).await;
}
