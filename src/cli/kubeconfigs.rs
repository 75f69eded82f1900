//! Finds a user's kubeconfig as kubectl does.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use kube::config::Kubeconfig;
use tokio::sync::watch;

use crate::client::access::Access;
use crate::client::kubeconfig;
use crate::reload::{self, Files};

/// The access of a context, and its default namespace.
pub fn load(path: Option<&Path>, context: Option<&str>) -> anyhow::Result<(Access, String)> {
    let paths: Vec<PathBuf> =
        match (path, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
            (Some(path), _) => vec![path.to_owned()],
            (None, Some(list)) => {
                std::env::split_paths(&list).filter(|path| path.exists()).collect()
            }
            (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
        };
    ensure!(!paths.is_empty(), "none of the files in KUBECONFIG exists");
    let (mut files, mut merged) = (Files::default(), Kubeconfig::default());
    for path in &paths {
        merged = merged
            .merge(kubeconfig::read(path, &mut files)?)
            .map_err(|_| anyhow!("{} cannot be merged", path.display()))?;
    }
    let name: Option<&str> = context.or(merged.current_context.as_deref());
    let chosen = merged
        .contexts
        .iter()
        .find(|entry| Some(entry.name.as_str()) == name)
        .and_then(|entry| entry.context.as_ref());
    // Relative paths belong to the file that defines the context.
    let defines_it = |path: &&PathBuf| {
        kubeconfig::read(path, &mut Files::default())
            .is_ok_and(|own| own.contexts.iter().any(|entry| Some(entry.name.as_str()) == name))
    };
    let origin: &Path = paths.iter().find(defines_it).unwrap_or(&paths[0]);
    let access: Access = kubeconfig::resolve(&merged, context, origin, &mut files)
        .with_context(|| origin.display().to_string())?;
    Ok((
        access,
        chosen
            .and_then(|context| context.namespace.clone())
            .unwrap_or_else(|| "default".to_owned()),
    ))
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
