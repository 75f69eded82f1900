//! Finds a user's kubeconfig as kubectl does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use futures_util::future::join_all;
use kube::config::Kubeconfig;
use tokio::sync::watch;

use super::kubeconfig_file::KubeContext;
use crate::client::access::Access;
use crate::client::{Client, kubeconfig};
use crate::pacing::if_slow;
use crate::reload::{self, Files};
use crate::terminal::remark;

/// A plugin that takes longer is probably waiting for a person.
const QUIET_LOGIN: Duration = Duration::from_secs(5);

/// The given file, or else those that kubectl reads.
pub fn usual_paths(given: Option<&Path>) -> Vec<PathBuf> {
    match (given, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => vec![path.to_owned()],
        (None, Some(list)) => {
            std::env::split_paths(&list).filter(|it| !it.as_os_str().is_empty()).collect()
        }
        (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
    }
}

/// The access of a context, and its default namespace.
pub fn load(path: Option<&Path>, context: Option<&str>) -> anyhow::Result<(Access, String)> {
    let mut files = Files::default();
    let parts: Vec<(PathBuf, Kubeconfig)> =
        kubeconfig::read_existing(&usual_paths(path), &mut files)?;
    let merged: Kubeconfig = kubeconfig::merge(&parts)?;
    let access: Access = kubeconfig::resolve(&merged, context, &mut files).with_context(|| {
        parts.iter().map(|(path, _)| path.display().to_string()).collect::<Vec<String>>().join(":")
    })?;
    let name: Option<&str> = context.or(merged.current_context.as_deref());
    let chosen = merged.contexts.iter().find(|entry| Some(entry.name.as_str()) == name);
    let namespace: Option<String> =
        chosen.and_then(|entry| entry.context.as_ref()?.namespace.clone());
    Ok((access, namespace.unwrap_or_else(|| "default".to_owned())))
}

/// Runs the contexts' exec plugins, which may wait for a person. Their credentials last for as long
/// as the returned clients, or others with the same plugins.
pub async fn log_in(contexts: &[KubeContext]) -> Vec<Client> {
    let accesses = contexts.iter().filter_map(|context| context.access.as_ref().ok());
    let clients: Vec<Client> =
        accesses.filter(|it| it.exec.is_some()).map(|it| Client::new(Ok(it))).collect();
    let tell = || remark("Waiting for a credential plugin; press Ctrl-C to give up.");
    if_slow(join_all(clients.iter().map(Client::log_in)), QUIET_LOGIN, tell).await;
    clients
}

/// The access of a kubeconfig, or of the pod's service account, as its files change.
pub fn follow_kubeconfig(path: Option<PathBuf>) -> anyhow::Result<watch::Receiver<Access>> {
    reload::follow("control plane credentials", move |files| {
        match &path {
        Some(path) => kubeconfig::load(path, None, files),
        None => kubeconfig::in_cluster(files).context("this is not a pod: to serve your own clusters give --all-contexts or --member-kubeconfig FILE, for a control plane give --kubeconfig FILE, or try `fleet-metrics demo`"),
    }
    })
}
