//! A real Prometheus or VictoriaMetrics, and the pages that it scrapes every second.

use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use fleet_metrics::client::access::Access;
use fleet_metrics::server::listener::Listener;
use fleet_metrics::sim::SimMember;
use fleet_metrics::sim::world::World;
use http::{StatusCode, Uri};
use serde_json::{Value, json};

use super::http::Caller;
use super::process::{Folder, Process, free_port, tool};
use super::{eventually, shop, simulate};

pub const PROGRAMS: [&str; 2] = ["prometheus", "victoria-metrics"];

pub async fn listen(router: Router, tls: Option<Arc<rustls::ServerConfig>>) -> u16 {
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port: u16 = socket.local_addr().unwrap().port();
    let listener = Listener {
        router,
        tls: tls.map(Into::into),
        max_streams: 100,
        closing: Default::default(),
    };
    tokio::spawn(listener.serve(socket));
    port
}

pub struct Database {
    pub port: u16,
    pub process: Process,
    caller: Caller,
    _folder: Folder,
}

impl Database {
    /// A target is `CLUSTER` or `CLUSTER/MORE`. `page` is given that and the seconds since the start,
    /// and fails the scrape with `None`.
    pub async fn start(
        program: &str,
        targets: &[&str],
        page: impl Fn(&str, f64) -> Option<String> + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::start_with(program, targets, page, json!({})).await
    }

    pub async fn start_with(
        program: &str,
        targets: &[&str],
        page: impl Fn(&str, f64) -> Option<String> + Clone + Send + Sync + 'static,
        mut config: Value,
    ) -> Self {
        let began = Instant::now();
        let answer = move |uri: Uri| {
            let text: Option<String> = page(&uri.path()[1..], began.elapsed().as_secs_f64());
            std::future::ready(text.ok_or(StatusCode::SERVICE_UNAVAILABLE))
        };
        let address = format!("127.0.0.1:{}", listen(Router::new().fallback(answer), None).await);
        let group = |target: &&str| {
            let labels = json!({"cluster": target.split('/').next(), "instance": target, "__metrics_path__": format!("/{target}")});
            json!({"targets": [address], "labels": labels})
        };
        config["scrape_configs"] = json!([{"job_name": "shop", "scrape_interval": "1s", "static_configs": targets.iter().map(group).collect::<Value>()}]);
        let (folder, port) = (Folder::default(), free_port());
        folder.write("config", config.to_string());
        let flags: String = match program {
            "prometheus" => format!(
                "--config.file=config --storage.tsdb.path=data --web.listen-address=127.0.0.1:{port} --web.enable-remote-write-receiver"
            ),
            _ => format!(
                "-promscrape.config=config -storageDataPath=data -httpListenAddr=127.0.0.1:{port} -search.latencyOffset=3s -search.disableCache"
            ),
        };
        let process = Process::start(
            Command::new(tool(program)).current_dir(folder.path("")).args(flags.split(' ')),
        );
        let access = Access { server: format!("http://127.0.0.1:{port}"), ..Access::default() };
        let database = Self { port, process, caller: Caller::new(access), _folder: folder };
        database.shows(&format!("(count(up == 1) or vector(0)) == {}", targets.len())).await;
        database
    }

    pub fn url(&self) -> &str {
        &self.caller.access.server
    }

    /// Waits until the query has a result.
    pub async fn shows(&self, query: &str) {
        let encoded: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
        let path: String = format!("/api/v1/query?query={encoded}");
        eventually(query, true, async || self.caller.get(&path).await.text().contains("\"value\""))
            .await;
    }
}

/// The member [`shop`], with neither metrics-server nor an adapter.
pub fn without_apis(name: &str, load: u64) -> SimMember {
    let mut world: World = shop(name, load);
    world.apis.clear();
    simulate(name, world)
}

/// A config file with this one entry for Prometheus.
pub fn config(entry: Value) -> String {
    json!({"apiVersion": "fleet-metrics/v1", "prometheus": [entry]}).to_string()
}
