//! Where `top` and `clusters` get their answers: a control plane, or a fleet inside this process.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use axum::Router;
use axum::body::Body;
use http::{Request, Response, StatusCode, header};
use serde::Deserialize;
use serde_json::Value;
use tower::ServiceExt;

use super::flags::{ServeFlags, parse_timeout};
use super::kubeconfigs;
use super::naming::Names;
use super::running::{self_signed, start_fleet};
use super::terminal::remark;
use crate::client::{Client, JSON};
use crate::fleet::report::FleetReport;
use crate::inventory::kubeconfig_file::{Context, ContextFiles};
use crate::model::scope::Scope;
use crate::reload::Files;
use crate::server::auth::AccessControl;
use crate::server::{App, AppOptions};

const MAX_ANSWER_BYTES: usize = 2 << 30;
const LONGEST_ANSWER: Duration = Duration::from_secs(65);
pub const CLUSTERS: &str = "/apis/metrics.k8s.io/v1beta1/clusters";
const OTHER_WAY: &str =
    "to read your clusters directly, give --all-contexts or --member-kubeconfig FILE";

#[derive(Clone, Debug, clap::Args)]
pub struct BackendFlags {
    /// The control plane to ask [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Its context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Ask every context of the usual kubeconfig, or of --kubeconfig, directly, with no server
    #[arg(long, conflicts_with = "context")]
    all_contexts: bool,
    /// Ask this file's contexts directly, with no server; repeatable
    #[arg(long, value_name = "FILE", conflicts_with_all = ["kubeconfig", "context"])]
    member_kubeconfig: Vec<PathBuf>,
    /// The longest wait for a context that is asked directly
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_timeout)]
    member_timeout: Duration,
    /// Only these members, by their own names or their contexts'
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    cluster: Vec<String>,
}

enum Route {
    Remote(Client),
    /// The routes of a server that listens nowhere, and its token.
    Local(Router, String),
}

pub struct Backend {
    route: Route,
    pub default_namespace: String,
    pub names: Names,
    /// The members that `--cluster` picks; empty for all.
    pub picked: Vec<String>,
    /// Set if what answers `metrics.k8s.io` there is known to be something else.
    pub is_foreign: bool,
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
            self.open_remote().await
        } else {
            self.open_local(files, defaults, scope).await
        }
    }

    async fn open_remote(&self) -> anyhow::Result<Backend> {
        let (access, default_namespace) =
            kubeconfigs::load(self.kubeconfig.as_deref(), self.context.as_deref())
                .map_err(|error| anyhow!("{error:#}; {OTHER_WAY}"))?;
        let client = Client::new(Ok(&access));
        client.log_in().await;
        let route = Route::Remote(client);
        let (status, answer) = route.get(CLUSTERS).await?;
        // A caller who may not list the members can still name them.
        let names: Names = FleetReport::deserialize(&answer).map_or_else(
            |_| Names::unknown(),
            |report| Names::new(report.items.into_iter().map(|it| (it.name, it.context))),
        );
        let is_foreign: bool = status == StatusCode::NOT_FOUND;
        Ok(Backend {
            route,
            default_namespace,
            picked: names.pick(&self.cluster)?,
            names,
            is_foreign,
        })
    }

    async fn open_local(
        &self,
        files: ContextFiles,
        mut defaults: ServeFlags,
        scope: Scope,
    ) -> anyhow::Result<Backend> {
        let mut contexts: Vec<Context> = files.read(&mut Files::default())?;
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
        (defaults.members.member_timeout, defaults.members.max_age) =
            (self.member_timeout, Duration::ZERO);
        let fleet = start_fleet(&defaults, vec![files.start(scope, is_wanted)?], None)?;
        fleet.until_ready().await;
        let token: String = crate::pki::random_token()?;
        let access = AccessControl::standalone(&token, Vec::new());
        let options = AppOptions { max_in_flight: 1_000, ..AppOptions::default() };
        let app = App::new(fleet, access, self_signed(&[])?.0, options);
        Ok(Backend {
            route: Route::Local(app.router(), token),
            default_namespace: agreed.unwrap_or("default").to_owned(),
            names,
            picked,
            is_foreign: false,
        })
    }
}

pub fn no_server(detail: &str) -> anyhow::Error {
    anyhow!(
        "no fleet-metrics answers on this control plane ({detail}); see `fleet-metrics status`, or, {OTHER_WAY}"
    )
}

impl Backend {
    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        let (status, answer) = self.route.get(path).await?;
        // These are the API server's own words for a group that nothing serves.
        let is_unserved: bool =
            status == StatusCode::NOT_FOUND && !answer["details"]["name"].is_string();
        match answer["message"].as_str() {
            _ if status.is_success() && answer.is_object() => Ok(answer),
            Some(message) if !is_unserved => Err(anyhow!("{message}")),
            _ => Err(no_server(&format!("HTTP {status}"))),
        }
    }
}

impl Route {
    /// Prints the answer's warnings on standard error, as kubectl does. A body that is no JSON
    /// gives `null`.
    async fn get(&self, path: &str) -> anyhow::Result<(StatusCode, Value)> {
        let request = Request::get(path).header(header::ACCEPT, JSON);
        let response: Response<Body> = match self {
            Self::Remote(client) => {
                let sent = client.send(request.body(Default::default())?).await;
                sent.map_err(|failure| no_server(&failure.to_string()))?.map(Body::new)
            }
            Self::Local(router, token) => {
                let request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
                router.clone().oneshot(request.body(Body::empty())?).await?
            }
        };
        let (head, body) = response.into_parts();
        for warning in
            head.headers.get_all(header::WARNING).iter().filter_map(|value| value.to_str().ok())
        {
            let text: &str = warning
                .split_once('"')
                .map_or(warning, |(_, quoted)| quoted.strip_suffix('"').unwrap_or(quoted));
            remark(&format!("Warning: {}", text.replace("\\\"", "\"")));
        }
        let reading = axum::body::to_bytes(body, MAX_ANSWER_BYTES);
        let bytes =
            tokio::time::timeout(LONGEST_ANSWER, reading).await.context("the answer stalled")??;
        Ok((head.status, serde_json::from_slice(&bytes).unwrap_or_default()))
    }
}
