//! The flags that choose inventories, and their start.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use http::Uri;
use tokio::sync::watch;

use crate::client::Client;
use crate::client::access::Access;
use crate::informer::Key;
use crate::inventory::kubeconfigs::follow_kubeconfig;
use crate::inventory::untrusted::ExecPolicy;
use crate::inventory::{
    Clients, Inventory, admiralty, argocd, cluster_api, cluster_profile, config_map, karmada,
    labelled_secrets, ocm, rancher,
};
use crate::model::labels::is_dns_subdomain;
use crate::model::selector::Selector;
use crate::reload::Files;
use crate::source::api::bypass::MetricsServer;
use crate::switch::Switch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum InventoryKind {
    Karmada,
    Admiralty,
    ClusterApi,
    ConfigMap,
    ClusterProfile,
    Argocd,
    Rancher,
    Ocm,
    Secrets,
    /// No inventory; members come from --member-kubeconfig
    None,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Inventories")]
pub struct InventoryFlags {
    /// Where the control plane lists the fleet [default: karmada]
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    pub inventory: Vec<InventoryKind>,
    /// Limit the inventories admiralty, cluster-api, cluster-profile, rancher and secrets to this namespace [default: all]
    #[arg(long, value_name = "NS", value_parser = parse_namespace)]
    inventory_namespace: Option<String>,
    /// The label selector of the secrets inventory
    #[arg(long, value_name = "SELECTOR", value_parser = parse_selector)]
    inventory_secret_selector: Option<String>,
    /// The ManagedServiceAccount whose token reads each member of the ocm inventory
    #[arg(long, value_name = "NAME", default_value = "fleet-metrics", value_parser = parse_name)]
    ocm_service_account: String,
    /// Reach the members of the ocm inventory through cluster-proxy's user server at this URL [default: directly]
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    ocm_cluster_proxy: Option<Uri>,
    /// The ConfigMap of the config-map inventory
    #[arg(long, value_name = "NS/NAME", value_parser = parse_key)]
    pub inventory_config_map: Option<Key>,
    /// The namespace of Argo CD's cluster Secrets
    #[arg(long, value_name = "NS", default_value = "argocd")]
    pub argocd_namespace: String,
    /// More credential plugins for the cluster-profile inventory; reread when it changes
    #[arg(long, value_name = "FILE")]
    clusterprofile_provider_file: Option<PathBuf>,
    /// The kubeconfig of Cluster API's management cluster [default: --kubeconfig]
    #[arg(long, value_name = "FILE")]
    cluster_api_kubeconfig: Option<PathBuf>,
    /// Also register Cluster API's clusters with Karmada, and unjoin them when they are deleted
    #[arg(long, switch(false))]
    pub cluster_api_join: bool,
    #[command(flatten)]
    exec_policy: ExecPolicy,
    /// The metrics-server to read when the control plane is itself a member
    #[arg(long, value_name = "NS/NAME", default_value = "kube-system/metrics-server", value_parser = parse_key)]
    pub metrics_server_service: Key,
    /// The CA of that metrics-server's certificate [default: the cluster's]
    #[arg(long, value_name = "FILE")]
    metrics_server_ca_file: Option<PathBuf>,
    /// Do not verify metrics-server's certificate, which is self-signed by default
    #[arg(long, switch(false))]
    metrics_server_insecure_tls: bool,
}

pub fn parse_key(text: &str) -> Result<Key, String> {
    let parts = text
        .split_once('/')
        .filter(|(namespace, name)| is_dns_subdomain(namespace) && is_dns_subdomain(name));
    parts
        .map(|(namespace, name)| (namespace.to_owned(), name.to_owned()))
        .ok_or_else(|| "expected NAMESPACE/NAME".to_owned())
}

pub fn parse_namespace(text: &str) -> Result<String, &'static str> {
    let is_valid: bool = is_dns_subdomain(text) && text.len() <= 63 && !text.contains('.');
    is_valid.then(|| text.to_owned()).ok_or("not a valid namespace")
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    is_dns_subdomain(text).then(|| text.to_owned()).ok_or("not a valid name")
}

fn parse_selector(text: &str) -> Result<String, String> {
    match text.parse::<Selector>().map_err(|cause| cause.to_string())? {
        all if all.is_empty() => {
            Err("an empty selector would take every Secret for a kubeconfig".to_owned())
        }
        selector => Ok(selector.to_string()),
    }
}

fn parse_url(text: &str) -> Result<Uri, &'static str> {
    text.parse()
        .ok()
        .filter(|url: &Uri| url.scheme_str() == Some("https"))
        .ok_or("expected a URL that begins with https://")
}

impl InventoryFlags {
    /// Each chosen kind once, in the order given.
    pub fn kinds(&self) -> anyhow::Result<Vec<InventoryKind>> {
        let mut kinds: Vec<InventoryKind> = Vec::new();
        for kind in self
            .inventory
            .iter()
            .chain(self.inventory.is_empty().then_some(&InventoryKind::Karmada))
        {
            kinds.extend((!kinds.contains(kind) && *kind != InventoryKind::None).then_some(*kind));
        }
        for (kind, name, flag, is_given, is_required) in [
            (
                InventoryKind::ConfigMap,
                "config-map",
                "inventory-config-map",
                self.inventory_config_map.is_some(),
                true,
            ),
            (
                InventoryKind::ClusterProfile,
                "cluster-profile",
                "clusterprofile-provider-file",
                self.clusterprofile_provider_file.is_some(),
                false,
            ),
            (
                InventoryKind::Secrets,
                "secrets",
                "inventory-secret-selector",
                self.inventory_secret_selector.is_some(),
                true,
            ),
            (
                InventoryKind::Ocm,
                "ocm",
                "ocm-cluster-proxy",
                self.ocm_cluster_proxy.is_some(),
                false,
            ),
            (
                InventoryKind::ClusterApi,
                "cluster-api",
                "cluster-api-kubeconfig",
                self.cluster_api_kubeconfig.is_some(),
                false,
            ),
            (
                InventoryKind::ClusterApi,
                "cluster-api",
                "cluster-api-join",
                self.cluster_api_join,
                false,
            ),
        ] {
            ensure!(!is_given || kinds.contains(&kind), "--{flag} needs {name} in --inventory");
            ensure!(
                is_given || !is_required || !kinds.contains(&kind),
                "the {name} inventory needs --{flag}"
            );
        }
        use InventoryKind::{Admiralty, ClusterApi, ClusterProfile, Rancher, Secrets};
        let spans_namespaces = |kind: &InventoryKind| {
            [Admiralty, ClusterApi, ClusterProfile, Rancher, Secrets].contains(kind)
        };
        ensure!(
            self.inventory_namespace.is_none() || kinds.iter().any(spans_namespaces),
            "--inventory-namespace needs admiralty, cluster-api, cluster-profile, rancher or secrets in --inventory"
        );
        Ok(kinds)
    }

    pub fn start(
        &self,
        control_plane: &Client,
        own_access: &watch::Receiver<Access>,
    ) -> anyhow::Result<Vec<Inventory>> {
        let management: Client = match &self.cluster_api_kubeconfig {
            Some(path) => Client::following(follow_kubeconfig(Some(path.clone()))?)
                .context("--cluster-api-kubeconfig")?,
            None => control_plane.clone(),
        };
        let clients = Clients {
            control_plane: control_plane.clone(),
            management,
            own_access: own_access.clone(),
            exec_policy: self.exec_policy.clone(),
            namespace: self.inventory_namespace.clone(),
        };
        let mut inventories: Vec<Inventory> = Vec::new();
        for kind in self.kinds()? {
            let mut inventory: Inventory = match kind {
                InventoryKind::Karmada => karmada::start(&control_plane.typed()),
                InventoryKind::Admiralty => admiralty::start(&clients),
                InventoryKind::ClusterApi => cluster_api::start(&clients),
                InventoryKind::ConfigMap => config_map::start(
                    &clients,
                    &self.inventory_config_map.clone().unwrap_or_default(),
                ),
                InventoryKind::ClusterProfile => {
                    cluster_profile::start(&clients, self.clusterprofile_provider_file.clone())?
                }
                InventoryKind::Argocd => argocd::start(&clients, &self.argocd_namespace),
                InventoryKind::Rancher => rancher::start(&clients),
                InventoryKind::Ocm => ocm::start(
                    &clients,
                    self.ocm_service_account.clone(),
                    self.ocm_cluster_proxy.clone(),
                ),
                InventoryKind::Secrets => labelled_secrets::start(
                    &clients,
                    self.inventory_secret_selector.as_deref().unwrap_or_default(),
                ),
                InventoryKind::None => continue,
            };
            if kind == InventoryKind::ClusterApi && self.cluster_api_join {
                tokio::spawn(crate::join::run(
                    control_plane.clone(),
                    clients.management.clone(),
                    inventory.listings.clone(),
                ));
            }
            inventory.qualifies_names = !inventories.is_empty();
            inventories.push(inventory);
        }
        Ok(inventories)
    }

    pub fn metrics_server(
        &self,
        control_plane: &Client,
        own_access: &Access,
    ) -> anyhow::Result<MetricsServer> {
        Ok(MetricsServer {
            control_plane: control_plane.clone(),
            control_plane_address: own_access.server.clone(),
            service: self.metrics_server_service.clone(),
            ca_bundle: self
                .metrics_server_ca_file
                .as_ref()
                .map(|path| Files::default().read(path))
                .transpose()?,
            skip_verification: self.metrics_server_insecure_tls,
        })
    }
}
