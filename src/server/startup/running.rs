//! Wires the fleet and the front end together, and shuts them down in order.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::OptionFuture;
use rustls::sign::CertifiedKey;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::flags::ServeFlags;
use crate::agent::replicas::Replicas;
use crate::checkpoint::config_map::ConfigMapStorage;
use crate::client::tls::certified_key;
use crate::cluster::checkpointer::Checkpointer;
use crate::cluster::controller::{Clusters, ConfigProblem, Controller};
use crate::config::Config;
use crate::inventory::Inventory;
use crate::member::context::Pools;
use crate::pki::{Authority, YEAR};
use crate::query::Fleet;
use crate::reload;
use crate::server::auth::AccessControl;
use crate::server::listener::{Handler, Listener};
use crate::server::tls::{TlsOptions, server_config};
use crate::server::{App, AppOptions};
use crate::source::SourceOptions;
use crate::source::api::bypass::MetricsServer;

pub type Certificate = watch::Receiver<Arc<CertifiedKey>>;

pub fn start_fleet(
    flags: &ServeFlags,
    inventories: Vec<Inventory>,
    control_plane: Option<MetricsServer>,
    storage: Option<ConfigMapStorage>,
) -> anyhow::Result<(Arc<Fleet>, Option<Checkpointer>)> {
    let (path, config_problem) = (flags.config.clone(), ConfigProblem::default());
    let problem: ConfigProblem = config_problem.clone();
    let config = reload::follow("config", move |files| {
        let loaded = path.as_ref().map_or(Ok(Config::default()), |path| Config::load(path, files));
        *problem.lock() = loaded.as_ref().err().map(|error| format!("{error:#}"));
        loaded.map(Arc::new)
    })?;
    let current: watch::Receiver<Arc<Config>> = config.clone();
    let options = SourceOptions {
        scrape: flags.members.scraping(Arc::new(move || current.borrow().scrape())),
        metrics_server: control_plane.map(Arc::new),
        prefers_prometheus: flags.members.prefers_prometheus,
    };
    let usual = || super::memory::usual(|path| std::fs::read_to_string(path).ok());
    let memory = Pools::new(flags.memory_limit.unwrap_or_else(usual));
    let clusters: Arc<Clusters> =
        Clusters::new(&inventories, flags.members.settings(), memory, (config, config_problem));
    let proxy_pods = inventories.iter().find_map(|inventory| inventory.proxy_pods.clone());
    let accepts_agents: bool = flags.members.accept_agents;
    tokio::spawn(Controller::new(&clusters, inventories, Box::new(options), accepts_agents).run());
    let checkpointer = storage.map(|storage| Checkpointer::start(&clusters, Box::new(storage)));
    let first_read = OptionFuture::from(checkpointer.as_ref().map(Checkpointer::first_read));
    let fleet: Arc<Fleet> = Fleet::new(clusters, proxy_pods);
    let is_in_pod: bool = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    let warms_up: bool =
        flags.members.scrape_kubelets && flags.members.warm_up.unwrap_or(is_in_pod);
    tokio::spawn(super::readiness::run(fleet.clone(), first_read, warms_up));
    Ok((fleet, checkpointer))
}

/// Each member and each agent takes an open file, and containers often start with room for 1,024.
pub fn allow_many_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum: Option<u64> = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// A new certificate for `hosts`, with the PEM of its authority.
pub fn self_signed(hosts: &[&str]) -> anyhow::Result<(Certificate, String)> {
    let authority = Authority::new("fleet-metrics-ca")?;
    let identity = authority.serving(hosts, 10 * YEAR)?;
    let key = certified_key(identity.certificate.as_bytes(), identity.key.as_bytes())?;
    Ok((watch::channel(key).1, authority.certificate))
}

/// Like Go, takes no address or an unspecified one to mean both IPv4 and IPv6.
pub fn listen(
    address: Option<IpAddr>,
    port: u16,
    shares_port: bool,
) -> anyhow::Result<TcpListener> {
    let listen_on = |ip: IpAddr| {
        let socket: TcpSocket =
            if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(shares_port)?;
        socket.bind(SocketAddr::new(ip, port))?;
        socket.listen(1024)
    };
    let address: IpAddr = address.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let dual_stack =
        address.is_unspecified().then(|| listen_on(Ipv6Addr::UNSPECIFIED.into()).ok()).flatten();
    dual_stack
        .map_or_else(|| listen_on(address), Ok)
        .with_context(|| format!("cannot listen on {}", SocketAddr::new(address, port)))
}

/// Karmada's manifests write an IPv6 host without brackets, so the last colon is the separator.
fn listen_for_scrapes(address: &str) -> anyhow::Result<Option<TcpListener>> {
    if address == "0" {
        return Ok(None);
    }
    let parsed = address.rsplit_once(':').and_then(|(host, port)| {
        let host: Option<IpAddr> = match host.trim_matches(['[', ']']) {
            "" => None,
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            ip => Some(ip.parse().ok()?),
        };
        Some((host, port.parse().ok()?))
    });
    let (host, port) = parsed.with_context(|| {
        format!("--metrics-bind-address: expected IP:PORT, :PORT or 0, found {address:?}")
    })?;
    listen(host, port, false).map(Some)
}

pub struct Server {
    pub fleet: Arc<Fleet>,
    checkpointer: Option<Checkpointer>,
    replicas: Option<Arc<Replicas>>,
    draining: CancellationToken,
    closing: CancellationToken,
    shutdown_delay: Duration,
    task: JoinHandle<()>,
}

impl Server {
    /// `front` may put something before the routes.
    pub fn start<H: Handler>(
        ServeFlags { serving: flags, members, .. }: &ServeFlags,
        socket: TcpListener,
        (fleet, checkpointer): (Arc<Fleet>, Option<Checkpointer>),
        access: AccessControl,
        certificate: Certificate,
        front: impl FnOnce(Arc<App>) -> H,
    ) -> anyhow::Result<Self> {
        let (usual_delay, usual_metrics_address) =
            if access.is_standalone() { (0, "0") } else { (3, ":8080") };
        let shutdown_delay: Duration =
            flags.shutdown_delay_duration.unwrap_or(Duration::from_secs(usual_delay));
        let metrics_socket = listen_for_scrapes(
            flags.metrics_bind_address.as_deref().unwrap_or(usual_metrics_address),
        )?;
        let options = TlsOptions {
            only_tls13: flags.tls_min_version == "VersionTLS13",
            only_http1: flags.disable_http2_serving,
            cipher_suites: flags.tls_cipher_suites.clone(),
            curves: flags.tls_curve_preferences.clone(),
        };
        let (draining, closing) = (CancellationToken::new(), CancellationToken::new());
        let replicas: Option<Arc<Replicas>> = members.accept_agents.then(Arc::default);
        let app_options = AppOptions {
            max_in_flight: flags.max_requests_inflight as usize,
            draining: draining.clone(),
            replicas: replicas.clone(),
        };
        let app: Arc<App> = App::new(fleet.clone(), access, certificate.clone(), app_options);
        let listener = Listener {
            router: front(app.clone()),
            tls: Some(Arc::new(server_config(certificate, &options)?).into()),
            max_streams: Some(flags.http2_max_streams_per_connection)
                .filter(|count| *count > 0)
                .unwrap_or(1000),
            closing: closing.clone(),
        };
        if let Some(socket) = metrics_socket {
            let (max_streams, closing) = (listener.max_streams, closing.clone());
            tokio::spawn(
                Listener { router: app.metrics_router(), tls: None, max_streams, closing }
                    .serve(socket),
            );
        }
        tracing::info!(address = %socket.local_addr()?, version = env!("CARGO_PKG_VERSION"), "serving");
        Ok(Self {
            fleet,
            checkpointer,
            replicas,
            draining,
            closing,
            shutdown_delay,
            task: tokio::spawn(listener.serve(socket)),
        })
    }

    /// Where agents are accepted, makes this replica known to the others while it is ready.
    pub fn announce_replica(&self, control_plane: kube::Client, namespace: String) {
        let (Some(replicas), fleet) = (self.replicas.clone(), self.fleet.clone()) else { return };
        let draining: CancellationToken = self.draining.clone();
        tokio::spawn(async move {
            fleet.clusters.until_ready().await;
            replicas.announce(control_plane, &namespace, draining).await;
        });
    }

    /// At a signal it goes unready, serves on for the delay, and then finishes what is in flight.
    /// A second signal cuts that short.
    pub async fn run_until_stopped(self, mut signals: Signals) {
        signals.next().await;
        tracing::info!("draining");
        self.draining.cancel();
        // Its successor is asked from now on. What it learns while it drains is written at the end.
        self.fleet.clusters.checkpoint.is_urgent.notify_one();
        let drain = async {
            tokio::time::sleep(self.shutdown_delay).await;
            self.closing.cancel();
            let _ = tokio::join!(
                self.task,
                OptionFuture::from(self.checkpointer.map(Checkpointer::finish))
            );
        };
        tokio::select! {
            () = drain => {}
            () = signals.next() => {}
        }
    }
}

/// SIGTERM and SIGINT.
pub struct Signals(Signal, Signal);

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?))
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
