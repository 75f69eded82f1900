//! Wires inventories, fleet and front end together, and shuts them down in order.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustls::sign::CertifiedKey;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::flags::{ServeFlags, ServingFlags};
use super::standalone;
use crate::client::access::Access;
use crate::client::tls::certified_key;
use crate::client::{Client, kubeconfig};
use crate::fleet::Fleet;
use crate::fleet::config::Config;
use crate::inventory::{Inventory, kubeconfig_file};
use crate::member::bypass::MetricsServer;
use crate::pki::{Authority, YEAR};
use crate::reload;
use crate::server::App;
use crate::server::auth::{AccessControl, Lifetimes, Reviewer, trust};
use crate::server::listener::Listener;
use crate::server::tls::{TlsOptions, server_config};

pub type Certificate = watch::Receiver<Arc<CertifiedKey>>;

pub async fn run(flags: &ServeFlags) -> anyhow::Result<()> {
    let mut signals = Signals::new()?;
    let server: Server = tokio::select! {
        started = start(flags) => started?,
        () = signals.next() => return Ok(()),
    };
    server.run_until_stopped(signals).await;
    Ok(())
}

async fn start(flags: &ServeFlags) -> anyhow::Result<Server> {
    let mut inventories: Vec<Inventory> = Vec::new();
    inventories.extend(
        flags
            .members
            .member_kubeconfig
            .clone()
            .map(|path| kubeconfig_file::start(path, Default::default()))
            .transpose()?,
    );
    if flags.kubeconfig.is_none() && !inventories.is_empty() {
        let (server, _) = standalone::start(flags, inventories)?;
        standalone::suggest_commands(&flags.serving.write_kubeconfig, &[]);
        return Ok(server);
    }
    flags.inventories.kinds()?;
    let own_access: watch::Receiver<Access> = follow_kubeconfig(flags.kubeconfig.clone())?;
    let control_plane: Client = Client::following(own_access.clone()).context("--kubeconfig")?;
    let client_for = |path: &Option<PathBuf>| match path {
        Some(_) if *path != flags.kubeconfig => {
            Client::following(follow_kubeconfig(path.clone())?).context("a kubeconfig for reviews")
        }
        _ => Ok(control_plane.clone()),
    };
    let reviews = &flags.reviews;
    let (authentication, authorization) = (
        client_for(&reviews.authentication_kubeconfig)?,
        client_for(&reviews.authorization_kubeconfig)?,
    );
    let certificate: Certificate = serving_certificate(&flags.serving)?;
    inventories.splice(..0, flags.inventories.start(&control_plane, &own_access)?);
    let metrics_server: MetricsServer =
        flags.inventories.metrics_server(&control_plane, &own_access.borrow())?;
    let fleet: Arc<Fleet> = start_fleet(flags, inventories, Some(metrics_server))?;
    let lifetimes = Lifetimes {
        token: reviews.authentication_token_webhook_cache_ttl,
        allowed: reviews.authorization_webhook_cache_authorized_ttl,
        denied: reviews.authorization_webhook_cache_unauthorized_ttl,
    };
    let trust = trust::follow(flags.trust.clone(), &authentication).await?;
    let reviewer = Reviewer::new(authentication, authorization, lifetimes);
    let access =
        AccessControl::delegated(trust, reviewer, reviews.authorization_always_allow_paths.clone());
    let socket: TcpListener = listen(
        flags.serving.bind_address,
        flags.serving.secure_port.unwrap_or(443),
        flags.serving.permit_port_sharing,
    )?;
    Server::start(&flags.serving, socket, fleet, access, certificate)
}

/// The access of a kubeconfig, or of the pod's service account, as its files change.
pub fn follow_kubeconfig(path: Option<PathBuf>) -> anyhow::Result<watch::Receiver<Access>> {
    reload::follow("control plane credentials", move |files| {
        match &path {
        Some(path) => kubeconfig::load(path, None, files),
        None => kubeconfig::in_cluster(files).context("this is not a pod: give --kubeconfig or --member-kubeconfig, or try `fleet-metrics demo`"),
    }
    })
}

pub fn start_fleet(
    flags: &ServeFlags,
    inventories: Vec<Inventory>,
    metrics_server: Option<MetricsServer>,
) -> anyhow::Result<Arc<Fleet>> {
    let path: Option<PathBuf> = flags.config.clone();
    let config = reload::follow("config", move |files| match &path {
        Some(path) => Config::parse(&files.read(path)?)
            .map(Arc::new)
            .with_context(|| path.display().to_string()),
        None => Ok(Arc::default()),
    })?;
    let current: watch::Receiver<Arc<Config>> = config.clone();
    let keeps = Arc::new(move |metric: &str| current.borrow().keeps_scraped(metric));
    Ok(Fleet::start(inventories, flags.members.settings(metrics_server, keeps), config))
}

fn serving_certificate(flags: &ServingFlags) -> anyhow::Result<Certificate> {
    let in_folder = || {
        let pair: [PathBuf; 2] =
            ["apiserver.crt", "apiserver.key"].map(|name| flags.cert_dir.join(name));
        pair.iter().all(|path| Path::exists(path)).then(|| pair.into())
    };
    let Some((chain, key)) =
        flags.tls_cert_file.clone().zip(flags.tls_private_key_file.clone()).or_else(in_folder)
    else {
        tracing::warn!(
            "no --tls-cert-file, so the certificate is self-signed and an APIService's caBundle cannot match it"
        );
        return Ok(self_signed(&["localhost"])?.0);
    };
    reload::follow("serving certificate", move |files| {
        // Both are read before either can fail, so that both are followed.
        let (chain_pem, key_pem) = (files.read(&chain), files.read(&key));
        certified_key(&chain_pem?, &key_pem?)
            .with_context(|| format!("{} and {}", chain.display(), key.display()))
    })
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
    draining: CancellationToken,
    closing: CancellationToken,
    shutdown_delay: Duration,
    task: JoinHandle<()>,
}

impl Server {
    pub fn start(
        flags: &ServingFlags,
        socket: TcpListener,
        fleet: Arc<Fleet>,
        access: AccessControl,
        certificate: Certificate,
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
        let app: Arc<App> = App::new(
            fleet.clone(),
            access,
            certificate.clone(),
            flags.max_requests_inflight as usize,
            draining.clone(),
        );
        let listener = Listener {
            router: app.router(),
            tls: Some(Arc::new(server_config(certificate, &options)?).into()),
            max_streams: Some(flags.http2_max_streams_per_connection)
                .filter(|count| *count > 0)
                .unwrap_or(1000),
            closing: closing.clone(),
        };
        if let Some(socket) = metrics_socket {
            tokio::spawn(
                Listener { router: app.metrics_router(), tls: None, ..listener.clone() }
                    .serve(socket),
            );
        }
        tracing::info!(address = %socket.local_addr()?, version = env!("CARGO_PKG_VERSION"), "serving");
        Ok(Self {
            fleet,
            draining,
            closing,
            shutdown_delay,
            task: tokio::spawn(listener.serve(socket)),
        })
    }

    /// At a signal it goes unready, serves on for the delay, and then finishes what is in flight.
    /// A second signal cuts that short.
    pub async fn run_until_stopped(self, mut signals: Signals) {
        signals.next().await;
        tracing::info!("draining");
        self.draining.cancel();
        let drain = async {
            tokio::time::sleep(self.shutdown_delay).await;
            self.closing.cancel();
            let _ = self.task.await;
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
