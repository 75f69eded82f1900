//! Where `top` and `clusters` get their answers: a control plane, or a fleet inside this process.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use axum::Router;
use axum::body::Body;
use http::{Request, Response, header};
use serde_json::Value;
use tower::ServiceExt;

use super::flags::ServeFlags;
use super::kubeconfigs;
use super::running::start_fleet;
use crate::client::{Client, JSON};
use crate::inventory::kubeconfig_file;
use crate::model::scope::Scope;
use crate::model::text::printable;
use crate::server::auth::AccessControl;

const MAX_ANSWER_BYTES: usize = 2 << 30;
const LONGEST_ANSWER: Duration = Duration::from_secs(65);

#[derive(Clone, Debug, clap::Args)]
pub struct BackendFlags {
    /// The control plane to ask [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Its context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Ask this file's contexts directly, with no server
    #[arg(long, value_name = "FILE", conflicts_with_all = ["kubeconfig", "context"])]
    member_kubeconfig: Option<PathBuf>,
}

pub enum Backend {
    Remote(Client),
    /// The routes of a server that listens nowhere, and its token.
    Local(Router, String),
}

impl BackendFlags {
    /// Also returns the default namespace. `scope` says whether members are worth indexing.
    pub async fn open(
        &self,
        mut defaults: ServeFlags,
        scope: Scope,
    ) -> anyhow::Result<(Backend, String)> {
        let Some(path) = &self.member_kubeconfig else {
            let (access, namespace) =
                kubeconfigs::load(self.kubeconfig.as_deref(), self.context.as_deref())?;
            return Ok((Backend::Remote(Client::new(Ok(&access))), namespace));
        };
        // A person would rather wait for a slow plugin or cluster than miss it.
        (defaults.members.member_timeout, defaults.members.max_age) =
            (Duration::from_secs(10), Duration::ZERO);
        let fleet =
            start_fleet(&defaults, vec![kubeconfig_file::start(path.clone(), scope)?], None)?;
        fleet.until_ready().await;
        let token: String = crate::pki::random_token()?;
        let (certificate, _) = super::running::self_signed(&[])?;
        let app = crate::server::App::new(
            fleet,
            AccessControl::standalone(&token, Vec::new()),
            certificate,
            1,
            Default::default(),
        );
        Ok((Backend::Local(app.router(), token), "default".to_owned()))
    }
}

impl Backend {
    /// Prints the answer's warnings on standard error, as kubectl does.
    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        let request = Request::get(path).header(header::ACCEPT, JSON);
        let response: Response<Body> = match self {
            Self::Remote(client) => {
                client.send(request.body(Default::default())?).await?.map(Body::new)
            }
            Self::Local(router, token) => {
                router
                    .clone()
                    .oneshot(
                        request
                            .header(header::AUTHORIZATION, format!("Bearer {token}"))
                            .body(Body::empty())?,
                    )
                    .await?
            }
        };
        let (head, body) = response.into_parts();
        for warning in
            head.headers.get_all(header::WARNING).iter().filter_map(|value| value.to_str().ok())
        {
            let text: &str = warning
                .split_once('"')
                .map_or(warning, |(_, quoted)| quoted.strip_suffix('"').unwrap_or(quoted));
            let _ = writeln!(
                std::io::stderr(),
                "Warning: {}",
                printable(&text.replace("\\\"", "\""), 1000)
            );
        }
        let bytes =
            tokio::time::timeout(LONGEST_ANSWER, axum::body::to_bytes(body, MAX_ANSWER_BYTES))
                .await
                .context("the answer stalled")??;
        match serde_json::from_slice::<Value>(&bytes) {
            Ok(answer) if head.status.is_success() => Ok(answer),
            Ok(status) if status["details"]["name"].is_string() || head.status != 404 => {
                Err(anyhow!("{}", status["message"].as_str().unwrap_or_default()))
            }
            _ => bail!(
                "HTTP {}: fleet-metrics does not seem to be serving on this control plane; see `fleet-metrics status`",
                head.status
            ),
        }
    }
}
