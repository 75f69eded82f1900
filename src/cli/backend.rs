//! Where the commands that read get their answers: a control plane, or a fleet inside this process.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use axum::body::{Body, Bytes};
use http::{Request, Response, StatusCode, header};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::output::naming::Names;
use crate::client::access::Access;
use crate::client::{Client, JSON};
use crate::cluster::status::{ClusterReport, FleetReport};
use crate::inventory::Inventory;
use crate::inventory::kubeconfig_file::{ContextFiles, KubeContext};
use crate::inventory::kubeconfigs;
use crate::model::scope::Scope;
use crate::model::selector::CLUSTER_KEY;
use crate::reload::Files;
use crate::server::auth::AccessControl;
use crate::server::listener::Handler;
use crate::server::startup::flags::{ServeFlags, parse_timeout};
use crate::server::startup::running::{self_signed, start_fleet};
use crate::server::{App, AppOptions};
use crate::source::api::bypass::MetricsServer;
use crate::terminal::{remark, with_progress};

const MAX_ANSWER_BYTES: usize = 2 << 30;
const LONGEST_ANSWER: Duration = Duration::from_secs(65);
pub const CLUSTERS: &str = "/apis/metrics.k8s.io/v1beta1/clusters";
const OTHER_WAY: &str =
    "to read your clusters directly, give --all-contexts or --member-kubeconfig FILE";

#[derive(Clone, Debug, clap::Args)]
pub struct BackendFlags {
    /// The kubeconfig of the control plane [default: kubectl's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use from that kubeconfig
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Read every context of the kubeconfig directly; needs no server
    #[arg(long, conflicts_with = "context")]
    all_contexts: bool,
    /// Read every context of this file directly; needs no server, and is repeatable
    #[arg(long, value_name = "FILE", conflicts_with_all = ["kubeconfig", "context"])]
    member_kubeconfig: Vec<PathBuf>,
    /// How long to wait for a context that is read directly
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_timeout)]
    member_timeout: Duration,
    /// The config file for contexts that are read directly
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Show only these members or contexts
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    cluster: Vec<String>,
}

pub enum Destination {
    Remote(Client),
    /// A server that listens nowhere, and its token.
    Local(Arc<App>, String),
}

pub struct Backend {
    pub server: Destination,
    pub default_namespace: String,
    pub names: Names,
    /// The members that `--cluster` picks; empty for all.
    pub picked: Vec<String>,
    /// Set if what answers `metrics.k8s.io` there is known to be something else.
    pub is_foreign: bool,
    /// As the control plane's server reports them; empty if the caller may not list them.
    pub clusters: Vec<ClusterReport>,
    /// The control plane, or each context with its member's name.
    pub api_servers: Vec<(Option<String>, Client)>,
}

/// An answer of any status. A body that is no JSON gives `null`.
pub struct ApiAnswer<B = Value> {
    pub status: StatusCode,
    pub body: B,
    pub warnings: Vec<String>,
}

impl ApiAnswer {
    /// Whether it has the API server's own words for a group that nothing serves.
    pub fn is_unserved(&self) -> bool {
        self.status == StatusCode::NOT_FOUND && !self.body["details"]["name"].is_string()
    }

    pub fn into_object(self) -> anyhow::Result<Value> {
        match self.body["message"].as_str() {
            _ if self.status.is_success() && self.body.is_object() => Ok(self.body),
            Some(message) if !self.is_unserved() => Err(anyhow!("{message}")),
            _ => Err(no_server(&format!("HTTP {}", self.status))),
        }
    }
}

impl ApiAnswer<Bytes> {
    fn parsed(self) -> ApiAnswer {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        ApiAnswer { status: self.status, body, warnings: self.warnings }
    }
}

impl BackendFlags {
    /// `scope` says whether members are worth indexing.
    pub async fn open(&self, defaults: ServeFlags, scope: Scope) -> anyhow::Result<Backend> {
        let merged: Vec<PathBuf> = match self.all_contexts {
            true => kubeconfigs::usual_paths(self.kubeconfig.as_deref()),
            false => Vec::new(),
        };
        let files = ContextFiles { merged, separate: self.member_kubeconfig.clone() };
        if files.is_empty() {
            ensure!(
                self.config.is_none(),
                "--config is for clusters that are asked directly; a server has its own"
            );
            self.open_remote().await
        } else {
            self.open_local(files, defaults, scope).await
        }
    }

    pub fn is_direct(&self) -> bool {
        self.all_contexts || !self.member_kubeconfig.is_empty()
    }

    async fn control_plane(&self) -> anyhow::Result<(Client, Access, String)> {
        let (access, default_namespace) =
            kubeconfigs::load(self.kubeconfig.as_deref(), self.context.as_deref())
                .map_err(|error| anyhow!("{error:#}; {OTHER_WAY}"))?;
        let client = Client::new(Ok(&access));
        client.log_in().await;
        Ok((client, access, default_namespace))
    }

    async fn open_remote(&self) -> anyhow::Result<Backend> {
        let (client, _, default_namespace) = self.control_plane().await?;
        self.behind(Destination::Remote(client.clone()), client, default_namespace).await
    }

    /// Reads the control plane's inventories in this process, as a server would, and writes nothing.
    pub async fn open_beside_control_plane(
        &self,
        mut flags: ServeFlags,
    ) -> anyhow::Result<Backend> {
        let (client, access, default_namespace) = self.control_plane().await?;
        flags.inventories.cluster_api_join = false;
        let metrics_server: MetricsServer = flags.inventories.metrics_server(&client, &access)?;
        let inventories =
            flags.inventories.start(&client, &tokio::sync::watch::channel(access).1)?;
        self.behind(
            self.start(flags, inventories, Some(metrics_server)).await?,
            client,
            default_namespace,
        )
        .await
    }

    async fn behind(
        &self,
        server: Destination,
        control_plane: Client,
        default_namespace: String,
    ) -> anyhow::Result<Backend> {
        let ApiAnswer { status, body, .. } =
            with_progress("Connecting", server.fetch(CLUSTERS)).await?;
        let clusters: Option<Vec<ClusterReport>> =
            FleetReport::deserialize(&body).ok().map(|it| it.items);
        // A caller who may not list the members can still name them.
        let names: Names = clusters.as_ref().map_or_else(Names::unknown, |all| {
            Names::new(all.iter().map(|it| (it.name.clone(), it.context.clone())))
        });
        Ok(Backend {
            server,
            default_namespace,
            picked: names.pick(&self.cluster)?,
            names,
            is_foreign: status == StatusCode::NOT_FOUND,
            clusters: clusters.unwrap_or_default(),
            api_servers: vec![(None, control_plane)],
        })
    }

    /// Starts a server that listens nowhere, and asks its members live.
    async fn start(
        &self,
        mut flags: ServeFlags,
        inventories: Vec<Inventory>,
        metrics_server: Option<MetricsServer>,
    ) -> anyhow::Result<Destination> {
        (flags.members.member_timeout, flags.members.max_age) =
            (self.member_timeout, Duration::ZERO);
        flags.config = self.config.clone();
        let (fleet, _) = start_fleet(&flags, inventories, metrics_server, None)?;
        with_progress("Reaching the clusters", fleet.clusters.until_ready()).await;
        let token: String = crate::pki::random_token()?;
        let access = AccessControl::standalone(&token, Vec::new());
        let options = AppOptions { max_in_flight: 1_000, ..AppOptions::default() };
        Ok(Destination::Local(App::new(fleet, access, self_signed(&[])?.0, options), token))
    }

    async fn open_local(
        &self,
        files: ContextFiles,
        defaults: ServeFlags,
        scope: Scope,
    ) -> anyhow::Result<Backend> {
        let mut contexts: Vec<KubeContext> = files.read(&mut Files::default())?;
        let names =
            Names::new(contexts.iter().map(|it| (it.member.clone(), Some(it.name.clone()))));
        let picked: Vec<String> = names.pick(&self.cluster)?;
        let wanted: Vec<String> = picked.clone();
        let is_wanted =
            move |member: &str| wanted.is_empty() || wanted.iter().any(|it| it == member);
        contexts.retain(|context| is_wanted(&context.member));
        let namespaces: BTreeSet<&str> =
            contexts.iter().map(|it| it.namespace.as_deref().unwrap_or("default")).collect();
        let agreed: Option<&str> = namespaces.first().copied().filter(|_| namespaces.len() == 1);
        let _logins: Vec<Client> = kubeconfigs::log_in(&contexts).await;
        Ok(Backend {
            server: self.start(defaults, vec![files.start(scope, is_wanted)?], None).await?,
            default_namespace: agreed.unwrap_or("default").to_owned(),
            names,
            picked,
            is_foreign: false,
            clusters: Vec::new(),
            api_servers: contexts
                .iter()
                .map(|it| {
                    (
                        Some(it.member.clone()),
                        Client::new(
                            it.access.as_ref().map_err(|error| format!("{error:#}")).as_deref(),
                        ),
                    )
                })
                .collect(),
        })
    }
}

pub fn no_server(detail: &str) -> anyhow::Error {
    anyhow!(
        "no fleet-metrics answers on this control plane ({detail}); see `fleet-metrics status`, or, {OTHER_WAY}"
    )
}

impl Backend {
    /// Prints the answer's warnings on standard error, as kubectl does.
    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        let fetched: ApiAnswer =
            with_progress("Waiting for the answer", self.server.fetch(path)).await?;
        fetched.warnings.iter().for_each(|warning| remark(&format!("Warning: {warning}")));
        fetched.into_object()
    }

    /// For an answer that is too large to be held as a [`Value`] too.
    pub async fn fetch_as<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        let answer: ApiAnswer<Bytes> = self.server.get(path).await?;
        let read = serde_json::from_slice(&answer.body).context("the answer is malformed");
        read.or_else(|malformed| answer.parsed().into_object().and(Err(malformed)))
    }

    pub fn is_direct(&self) -> bool {
        matches!(self.server, Destination::Local(..))
    }
}

/// `path`, with its `labelSelector` limited to these members; all, if there are none.
pub fn in_members(path: &str, members: &[String]) -> String {
    if members.is_empty() {
        return path.to_owned();
    }
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    let (labels, others): (Vec<_>, Vec<_>) =
        form_urlencoded::parse(query.as_bytes()).partition(|(key, _)| key == "labelSelector");
    let own = labels.first().map(|(_, terms)| terms.to_string()).filter(|it| !it.is_empty());
    let terms: Vec<String> =
        own.into_iter().chain([format!("{CLUSTER_KEY} in ({})", members.join(","))]).collect();
    let mut query = form_urlencoded::Serializer::new(String::new());
    format!(
        "{path}?{}",
        query.extend_pairs(others).append_pair("labelSelector", &terms.join(",")).finish()
    )
}

impl Destination {
    pub async fn fetch(&self, path: &str) -> anyhow::Result<ApiAnswer> {
        Ok(self.get(path).await?.parsed())
    }

    async fn get(&self, path: &str) -> anyhow::Result<ApiAnswer<Bytes>> {
        let request = Request::get(path).header(header::ACCEPT, JSON);
        let response: Response<Body> = match self {
            Self::Remote(client) => {
                let sent = client.send(request.body(Default::default())?).await;
                sent.map_err(|failure| no_server(&failure.to_string()))?.map(Body::new)
            }
            Self::Local(app, token) => {
                let request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
                app.handle(request.body(())?.into_parts().0, Arc::default()).await
            }
        };
        let (head, body) = response.into_parts();
        let mut warnings: Vec<String> = Vec::new();
        for warning in
            head.headers.get_all(header::WARNING).iter().filter_map(|value| value.to_str().ok())
        {
            let text: &str = warning
                .split_once('"')
                .map_or(warning, |(_, quoted)| quoted.strip_suffix('"').unwrap_or(quoted));
            warnings.push(text.replace("\\\"", "\""));
        }
        let reading = axum::body::to_bytes(body, MAX_ANSWER_BYTES);
        let bytes =
            tokio::time::timeout(LONGEST_ANSWER, reading).await.context("the answer stalled")??;
        Ok(ApiAnswer { status: head.status, body: bytes, warnings })
    }
}
