//! Runs a kubeconfig's credential plugin, and keeps its answer until that expires.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::HeaderValue;
use jiff::Timestamp;
use rustls::sign::CertifiedKey;
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::access::{ExecPlugin, Prompting};
use super::{headers, tls};
use crate::model::failure::Failure;

const RUN_TIMEOUT: Duration = Duration::from_secs(12);
/// How long a plugin may wait for a person.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(300);
/// A plugin that fails, or whose credentials are refused, runs no more often than this.
const RERUN_PAUSE: Duration = Duration::from_secs(2);
/// Credentials are renewed this long before they expire.
const RENEWAL_MARGIN_SECONDS: i64 = 10;
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Plugins with equal settings share their runs, so that a person logs in once.
static IN_USE: LazyLock<parking_lot::Mutex<HashMap<ExecPlugin, Weak<ExecCredentials>>>> =
    LazyLock::new(Default::default);
/// Held by a plugin that is sure to read the keyboard.
static KEYBOARD: Mutex<()> = Mutex::const_new(());

pub struct Issued {
    pub authorization: Option<HeaderValue>,
    pub identity: Option<Arc<CertifiedKey>>,
    expires: Option<Timestamp>,
}

struct PluginRun {
    ended: Instant,
    outcome: Result<Arc<Issued>, Failure>,
}

pub struct ExecCredentials {
    plugin: ExecPlugin,
    /// Locked while the plugin runs, so that concurrent requests share one run.
    last_run: Mutex<Option<PluginRun>>,
    last_issued: ArcSwapOption<Issued>,
    refused: AtomicBool,
    /// Whether a person is at hand.
    is_attended: AtomicBool,
}

impl ExecCredentials {
    pub fn shared(plugin: &ExecPlugin) -> Arc<Self> {
        let mut in_use = IN_USE.lock();
        if let Some(known) = in_use.get(plugin).and_then(Weak::upgrade) {
            return known;
        }
        in_use.retain(|_, credentials| credentials.strong_count() > 0);
        let (last_run, last_issued, refused, is_attended) = Default::default();
        let credentials =
            Arc::new(Self { plugin: plugin.clone(), last_run, last_issued, refused, is_attended });
        in_use.insert(plugin.clone(), Arc::downgrade(&credentials));
        credentials
    }

    pub async fn log_in(&self) {
        self.is_attended.store(true, Ordering::Relaxed);
        let _ = self.current().await;
    }

    pub async fn current(&self) -> Result<Arc<Issued>, Failure> {
        let mut last_run = self.last_run.lock().await;
        let is_valid = |issued: &Arc<Issued>| {
            let renew_by: i64 = Timestamp::now().as_second() + RENEWAL_MARGIN_SECONDS;
            !self.refused.load(Ordering::Relaxed)
                && issued.expires.is_none_or(|expires| expires.as_second() > renew_by)
        };
        if let Some(PluginRun { ended, outcome }) = &*last_run
            && (ended.elapsed() < RERUN_PAUSE || outcome.as_ref().is_ok_and(is_valid))
        {
            return outcome.clone();
        }
        let is_attended: bool = self.is_attended.load(Ordering::Relaxed);
        let patience: Duration = if is_attended { LOGIN_TIMEOUT } else { RUN_TIMEOUT };
        let outcome = tokio::time::timeout(patience, run(&self.plugin, is_attended))
            .await
            .unwrap_or_else(|_| Err(format!("did not finish in {patience:?}")))
            .map_err(|cause| {
                Failure::settings(format!("exec plugin {:?} {cause}", self.plugin.command))
            });
        self.refused.store(false, Ordering::Relaxed);
        self.last_issued.store(outcome.as_ref().ok().cloned());
        *last_run = Some(PluginRun { ended: Instant::now(), outcome: outcome.clone() });
        outcome
    }

    pub fn mark_refused(&self) {
        self.refused.store(true, Ordering::Relaxed);
    }

    pub fn last_authorization(&self) -> Option<HeaderValue> {
        self.last_issued.load().as_ref()?.authorization.clone()
    }
}

/// Neither output stream is ever quoted: both can hold a credential. A person gets to see the
/// plugin's standard error, which is where it asks for a login.
async fn run(plugin: &ExecPlugin, is_attended: bool) -> Result<Arc<Issued>, String> {
    let prompts: bool =
        is_attended && plugin.prompting != Prompting::Never && std::io::stdin().is_terminal();
    let _turn = if prompts && plugin.prompting == Prompting::Always {
        Some(KEYBOARD.lock().await)
    } else {
        None
    };
    let inherited = |is_open: bool| if is_open { Stdio::inherit() } else { Stdio::null() };
    let mut input = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": prompts}});
    if let Some(cluster) = &plugin.cluster_info {
        input["spec"]["cluster"] = cluster.clone();
    }
    let mut child = Command::new(&plugin.command)
        .args(&plugin.args)
        .envs(plugin.env.iter().cloned())
        .env("KUBERNETES_EXEC_INFO", input.to_string())
        .stdin(inherited(prompts))
        .stdout(Stdio::piped())
        .stderr(inherited(is_attended))
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| format!("cannot be started: {error}"))?;
    let mut output: Vec<u8> = Vec::new();
    if let Some(stdout) = child.stdout.take() {
        let read = stdout.take(MAX_OUTPUT_BYTES).read_to_end(&mut output).await;
        read.map_err(|error| format!("cannot be read: {error}"))?;
    }
    let status = child.wait().await.map_err(|error| format!("was lost: {error}"))?;
    if !status.success() {
        return Err(format!("failed ({status}); run it by hand to see why"));
    }
    parse_output(&output).map(Arc::new).ok_or_else(|| "printed no usable ExecCredential".to_owned())
}

fn parse_output(output: &[u8]) -> Option<Issued> {
    #[derive(Deserialize)]
    struct Credential {
        status: CredentialStatus,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct CredentialStatus {
        token: Option<String>,
        client_certificate_data: Option<String>,
        client_key_data: Option<String>,
        expiration_timestamp: Option<String>,
    }
    let status: CredentialStatus = serde_json::from_slice::<Credential>(output).ok()?.status;
    let token = status.token.filter(|token| !token.is_empty());
    let pair = status.client_certificate_data.zip(status.client_key_data);
    let identity = pair.map(|(chain, key)| tls::certified_key(chain.as_bytes(), key.as_bytes()));
    let issued = Issued {
        authorization: token.as_deref().map(headers::bearer).transpose().ok()?,
        identity: identity.transpose().ok()?,
        expires: status.expiration_timestamp.map(|time| time.parse()).transpose().ok()?,
    };
    (issued.authorization.is_some() || issued.identity.is_some()).then_some(issued)
}
