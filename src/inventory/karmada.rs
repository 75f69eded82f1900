//! Members from Karmada's `Cluster` objects.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use kube::api::DynamicObject;
use serde::Deserialize;
use tokio::sync::Notify;

use super::listing::{Inventory, Listing, MemberSpec, Presence, Unready, require_condition};
use super::secrets::{Secrets, Unusable};
use crate::client::access::Access;
use crate::informer::{Informer, Selection};

pub const API_VERSION: &str = "cluster.karmada.io/v1alpha1";

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct ClusterSpec {
    sync_mode: String,
    api_endpoint: String,
    secret_ref: Option<SecretRef>,
    #[serde(rename = "insecureSkipTLSVerification")]
    skip_verification: bool,
    #[serde(rename = "proxyURL")]
    proxy_url: String,
    proxy_header: BTreeMap<String, String>,
}

#[derive(Deserialize, PartialEq)]
struct SecretRef {
    namespace: String,
    name: String,
}

#[derive(PartialEq)]
struct KarmadaCluster {
    readiness: Result<(), Unready>,
    spec: Option<ClusterSpec>,
}

fn reduce(object: DynamicObject) -> KarmadaCluster {
    KarmadaCluster {
        readiness: require_condition(&object, "Ready"),
        spec: ClusterSpec::deserialize(&object.data["spec"]).ok(),
    }
}

pub fn start(client: &kube::Client) -> Inventory {
    let changed = Arc::new(Notify::new());
    let clusters =
        Informer::start(Selection::all(client, API_VERSION, "Cluster"), changed.clone(), reduce);
    Inventory::run("karmada", client.clone(), changed, move |secrets| {
        let contents = clusters.read();
        let members = contents.objects.iter().map(|((_, name), cluster)| {
            let presence: Presence = match &cluster.readiness {
                Ok(()) => access(cluster.spec.as_ref(), secrets).into(),
                Err(unready) => Presence::NotReady(unready.clone()),
            };
            let is_pull: bool = cluster.spec.as_ref().is_some_and(|spec| spec.sync_mode == "Pull");
            MemberSpec { may_lack_route: is_pull, ..MemberSpec::new(name, presence) }
        });
        Listing { members: members.collect(), progress: contents.progress.clone() }
    })
}

fn access(spec: Option<&ClusterSpec>, secrets: &mut Secrets) -> Result<Access, Unusable> {
    let spec: &ClusterSpec = spec.context("the Cluster's spec is malformed")?;
    if spec.api_endpoint.is_empty() {
        return Err(anyhow!("the Cluster has no apiEndpoint").into());
    }
    let SecretRef { namespace, name } =
        spec.secret_ref.as_ref().context("the Cluster has no secretRef")?;
    let token: Vec<u8> = secrets.value(namespace, name, "token")?;
    // Karmada joins the values of one header with commas.
    let proxy_headers = spec.proxy_header.iter().flat_map(|(header, values)| {
        values.split(',').map(move |value| (header.clone(), value.to_owned()))
    });
    Ok(Access {
        server: spec.api_endpoint.clone(),
        token: Some(String::from_utf8(token).ok().context("the token is not text")?),
        ca_bundle: (!spec.skip_verification)
            .then(|| secrets.value_or_empty(namespace, name, "caBundle"))
            .transpose()?,
        skip_verification: spec.skip_verification,
        proxy_url: Some(spec.proxy_url.clone()).filter(|url| !url.is_empty()),
        proxy_headers: proxy_headers.collect(),
        ..Access::default()
    })
}
