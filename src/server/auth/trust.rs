//! Which certificate authorities are trusted, from flags and from the control plane's ConfigMap.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use kube::api::DynamicObject;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use serde::Deserialize;
use tokio::sync::{Notify, watch};

use crate::client::Client;
use crate::client::tls::{PROVIDER, roots};
use crate::informer::{Informer, Selection};
use crate::reload;

const NAMESPACE: &str = "kube-system";
const CONFIG_MAP: &str = "extension-apiserver-authentication";
/// How long the start waits for a control plane that does not answer.
const LONGEST_LOOKUP: Duration = Duration::from_secs(30);

type TrustData = BTreeMap<String, String>;

#[derive(Default)]
pub struct Trust {
    pub(super) clients: Option<Arc<dyn ClientCertVerifier>>,
    pub(super) front_proxy: Option<FrontProxy>,
}

pub(super) struct FrontProxy {
    pub authority: Arc<dyn ClientCertVerifier>,
    pub names: ProxyNames,
}

/// The names that a front proxy may have, and those of the headers in which it names the user.
#[derive(Clone, Debug, Default)]
pub struct ProxyNames {
    /// Empty allows any name.
    pub allowed_names: Vec<String>,
    pub username_headers: Vec<String>,
    pub uid_headers: Vec<String>,
    pub group_headers: Vec<String>,
    pub extra_prefixes: Vec<String>,
}

/// What the flags say about trust.
#[derive(Clone, Debug, Default)]
pub struct TrustSettings {
    pub client_ca_file: Option<PathBuf>,
    /// With it, `front_proxy` replaces the control plane's settings.
    pub front_proxy_ca_file: Option<PathBuf>,
    pub front_proxy: ProxyNames,
    pub skips_lookup: bool,
    pub tolerates_lookup_failure: bool,
}

/// The authorities of `--client-ca-file` and `--requestheader-client-ca-file`.
type FromFiles = [Option<Arc<dyn ClientCertVerifier>>; 2];

/// Reads the trust settings, and follows their changes.
pub async fn follow(
    settings: TrustSettings,
    control_plane: &Client,
) -> anyhow::Result<watch::Receiver<Arc<Trust>>> {
    let paths = [settings.client_ca_file.clone(), settings.front_proxy_ca_file.clone()];
    let needs_lookup: bool = !settings.skips_lookup && paths.contains(&None);
    let mut from_files: watch::Receiver<FromFiles> =
        reload::follow("client CA files", move |files| {
            let [clients, proxy] = paths.each_ref().map(|path| {
                path.as_ref()
                    .map(|path| {
                        authority(&files.read(path)?).with_context(|| path.display().to_string())
                    })
                    .transpose()
            });
            Ok([clients?, proxy?])
        })?;
    let changed = Arc::new(Notify::new());
    let selection =
        Selection::all(&control_plane.typed(), "v1", "ConfigMap").named(NAMESPACE, CONFIG_MAP);
    let reduce =
        |object: DynamicObject| TrustData::deserialize(&object.data["data"]).unwrap_or_default();
    let config_map: Option<Informer<TrustData>> =
        needs_lookup.then(|| Informer::start(selection, changed.clone(), reduce));
    if let Some(config_map) = &config_map
        && let Err(error) = first_lookup(config_map, &changed).await
    {
        if !settings.tolerates_lookup_failure {
            return Err(error);
        }
        tracing::warn!("{error:#}");
    }
    let build = move |from_files: &FromFiles| {
        let data: Option<TrustData> =
            config_map.as_ref().and_then(|mirror| mirror.read().objects.values().next().cloned());
        Arc::new(combine(&settings, from_files.clone(), &data.unwrap_or_default()))
    };
    let (sender, receiver) = watch::channel(build(&from_files.borrow_and_update()));
    tokio::spawn(async move {
        loop {
            tokio::select! {
                Ok(()) = from_files.changed() => {}
                () = changed.notified() => {}
            }
            sender.send_replace(build(&from_files.borrow_and_update()));
        }
    });
    Ok(receiver)
}

async fn first_lookup(config_map: &Informer<TrustData>, changed: &Notify) -> anyhow::Result<()> {
    let deadline = tokio::time::Instant::now() + LONGEST_LOOKUP;
    loop {
        let is_late: bool = tokio::time::timeout_at(deadline, changed.notified()).await.is_err();
        let progress = config_map.read().progress.clone();
        match progress.problem {
            _ if progress.is_listed => return Ok(()),
            Some(cause) if cause.has_code(403) => bail!(
                "cannot read ConfigMap {NAMESPACE}/{CONFIG_MAP}: {cause}; bind the Role {CONFIG_MAP}-reader in {NAMESPACE} to this identity"
            ),
            Some(cause) if is_late || cause.has_code(401) => {
                bail!("cannot read ConfigMap {NAMESPACE}/{CONFIG_MAP}: {cause}")
            }
            None if is_late => bail!("the control plane did not answer in {LONGEST_LOOKUP:?}"),
            _ => {}
        }
    }
}

pub(super) fn authority(pem: &[u8]) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    Ok(WebPkiClientVerifier::builder_with_provider(Arc::new(roots(pem)?), PROVIDER.clone())
        .build()?)
}

/// A part of the ConfigMap that cannot be read trusts nobody.
fn combine(settings: &TrustSettings, [clients, proxy]: FromFiles, data: &TrustData) -> Trust {
    let complain =
        |error: &anyhow::Error| tracing::warn!("ConfigMap {NAMESPACE}/{CONFIG_MAP}: {error:#}");
    let published = |key: &str| data.get(key).filter(|value| !value.trim().is_empty());
    let published_authority = |key: &'static str| {
        authority(published(key)?.as_bytes()).context(key).inspect_err(complain).ok()
    };
    let is_from_flags: bool = proxy.is_some();
    let list = |key: &'static str, flag: &[String]| match published(key) {
        _ if is_from_flags => Some(flag.iter().filter(|item| !item.is_empty()).cloned().collect()),
        Some(json) => serde_json::from_str::<Option<Vec<String>>>(json)
            .context(key)
            .inspect_err(complain)
            .ok()
            .map(Option::unwrap_or_default),
        None => Some(Vec::new()),
    };
    let headers = |key: &'static str, flag: &[String]| {
        list(key, flag).map(|names: Vec<String>| {
            names.iter().map(|name| name.trim().to_ascii_lowercase()).collect()
        })
    };
    let front_proxy = || {
        let given: &ProxyNames = &settings.front_proxy;
        let authority = proxy.or_else(|| published_authority("requestheader-client-ca-file"))?;
        let names = ProxyNames {
            allowed_names: list("requestheader-allowed-names", &given.allowed_names)?,
            username_headers: headers("requestheader-username-headers", &given.username_headers)?,
            uid_headers: headers("requestheader-uid-headers", &given.uid_headers)?,
            group_headers: headers("requestheader-group-headers", &given.group_headers)?,
            extra_prefixes: headers("requestheader-extra-headers-prefix", &given.extra_prefixes)?,
        };
        Some(FrontProxy { authority, names })
    };
    Trust {
        front_proxy: front_proxy(),
        clients: clients.or_else(|| published_authority("client-ca-file")),
    }
}
