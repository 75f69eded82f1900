//! Keeps a member from reading a fleet's merged answers, which would loop or count pods twice.
//!
//! Each request to a member carries a header that any fleet-metrics server answers with 508. If
//! that member is our own control plane, its metrics-server is then read directly.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::client::access::Access;
use crate::client::{Client, JSON};
use crate::member::identity::{KUBE_SYSTEM, uid_in};
use crate::model::failure::Failure;
use crate::model::text::url_escaped;
use crate::source::connection::Connection;

/// After this long the usual route is tried again, and the Service is looked up anew.
const LIFETIME: Duration = Duration::from_secs(60);

/// How to find the control plane's own metrics-server.
pub struct MetricsServer {
    pub control_plane: Client,
    pub control_plane_address: String,
    pub service: (String, String),
    /// By default the cluster's CA.
    pub ca_bundle: Option<Vec<u8>>,
    pub skip_verification: bool,
}

/// The way around our own APIService.
pub struct Bypass {
    connection: Arc<Connection>,
    server: Option<Arc<MetricsServer>>,
    /// Without a client, there is no metrics-server.
    found: Mutex<Option<(Option<Client>, Instant)>>,
}

impl Bypass {
    pub fn new(connection: Arc<Connection>, server: Option<Arc<MetricsServer>>) -> Self {
        Self { connection, server, found: Mutex::default() }
    }

    pub fn current(&self) -> Option<Option<Client>> {
        let found = self.found.lock().clone();
        found.filter(|(_, found_at)| found_at.elapsed() < LIFETIME).map(|(client, _)| client)
    }

    pub fn is_used(&self) -> bool {
        self.found.lock().is_some()
    }

    pub fn forget(&self) {
        self.found.lock().take();
    }

    pub async fn open(&self) -> Result<Option<Client>, Failure> {
        let client: Option<Client> = locate(&self.connection, self.server.as_deref()).await?;
        *self.found.lock() = Some((client.clone(), Instant::now()));
        Ok(client)
    }
}

async fn locate(
    connection: &Arc<Connection>,
    server: Option<&MetricsServer>,
) -> Result<Option<Client>, Failure> {
    let elsewhere = || {
        Failure::settings(
            "its metrics API is another fleet-metrics, whose merged answers are never read",
        )
    };
    let own: Access = connection.access().filter(|it| it.tunnel.is_none()).ok_or_else(elsewhere)?;
    let server: &MetricsServer = server.ok_or_else(elsewhere)?;
    // A Service's address means something only inside its own cluster.
    if own.server != server.control_plane_address {
        let read_uid = async |client: &Client| {
            uid_in(client.get(KUBE_SYSTEM, JSON, connection.limits()).await).await
        };
        let uid: Option<u64> = read_uid(&connection.client).await?;
        if uid.is_none() || uid != read_uid(&server.control_plane).await? {
            return Err(elsewhere());
        }
    }
    let (namespace, name) = &server.service;
    let path: String =
        format!("/api/v1/namespaces/{}/services/{}", url_escaped(namespace), url_escaped(name));
    let spec = match connection.api().get(&path, JSON, None).await {
        Err(failure) if failure.has_code(404) => return Ok(None),
        other => other?.json::<Service>().await?.spec.unwrap_or_default(),
    };
    let dns_name: String = format!("{name}.{namespace}.svc");
    let host: String = match spec.external_name.or(spec.cluster_ip.filter(|ip| ip != "None")) {
        Some(ip) if ip.contains(':') => format!("[{ip}]"),
        other => other.unwrap_or_else(|| dns_name.clone()),
    };
    let port: i32 = spec.ports.iter().flatten().next().map_or(443, |port| port.port);
    let access = Access {
        server: format!("https://{host}:{port}"),
        server_name: Some(dns_name),
        ca_bundle: server.ca_bundle.clone().or(own.ca_bundle.clone()),
        skip_verification: server.skip_verification,
        proxy_url: None,
        is_direct: true,
        ..own
    };
    Ok(Some(Client::new(Ok(&access)).metered(connection.client.meter.clone())))
}

/// Adds the cure to a failure of the direct connection.
pub fn explain(failure: Failure) -> Failure {
    match failure {
        Failure::Untrusted(cause) => Failure::Untrusted(format!(
            "metrics-server needs --metrics-server-ca-file or --metrics-server-insecure-tls: {cause}"
        )),
        other => other,
    }
}
