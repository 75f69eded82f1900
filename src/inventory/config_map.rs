//! Members from a ConfigMap in the format of F5's multi-cluster controller.

use std::sync::Arc;

use kube::api::DynamicObject;
use serde::Deserialize;
use tokio::sync::Notify;

use super::clients::Clients;
use super::listing::{Inventory, Listing, MemberSpec, Presence, Unready};
use super::secrets::Unusable;
use crate::informer::{Informer, Key, Selection};
use crate::model::failure::Failure;
use crate::model::scope::Scope;
use crate::model::text::yaml_problem;

/// The keys that only concern a load balancer are not listed, and so are ignored.
#[derive(Deserialize)]
struct ExtendedSpec {
    #[serde(rename = "externalClustersConfig")]
    external: Option<Vec<MemberEntry>>,
    #[serde(rename = "highAvailabilityCIS")]
    pair: Option<Pair>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pair {
    primary_cluster: Option<MemberEntry>,
    secondary_cluster: Option<MemberEntry>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct MemberEntry {
    cluster_name: Option<String>,
    secret: Option<String>,
    admin_state: Option<String>,
}

fn parse(config_map: DynamicObject) -> Result<Vec<MemberEntry>, String> {
    let text: &str = config_map.data["data"]["extendedSpec"]
        .as_str()
        .ok_or("the ConfigMap has no key extendedSpec")?;
    let spec: ExtendedSpec = serde_saphyr::from_str(text)
        .map_err(|error| format!("extendedSpec: {}", yaml_problem(&error)))?;
    // A misspelt key must not read as an empty fleet.
    if spec.external.is_none() && spec.pair.is_none() {
        return Err("extendedSpec: line 1: neither externalClustersConfig nor highAvailabilityCIS lists a cluster; use [] for none".to_owned());
    }
    let pair = spec
        .pair
        .into_iter()
        .flat_map(|pair| [pair.primary_cluster, pair.secondary_cluster])
        .flatten();
    Ok(pair.chain(spec.external.into_iter().flatten()).collect())
}

pub fn start(clients: &Clients, (namespace, name): &Key) -> Inventory {
    let (changed, client, policy) =
        (Arc::new(Notify::new()), clients.control_plane.typed(), clients.exec_policy.clone());
    let config_map = Informer::start(
        Selection::all(&client, "v1", "ConfigMap").named(namespace, name),
        changed.clone(),
        parse,
    );
    let missing = Failure::status(404, &format!("ConfigMap {namespace}/{name} does not exist"));
    let mut last_good: Option<Vec<MemberEntry>> = None;
    Inventory::run("config-map", client, changed, move |secrets| {
        let contents = config_map.read();
        let mut progress = contents.progress.clone();
        match contents.objects.values().next() {
            Some(Ok(entries)) => last_good = Some(entries.clone()),
            Some(Err(cause)) => progress.problem = Some(Failure::settings(cause)),
            None if progress.is_listed => {
                (last_good, progress.problem) = (None, Some(missing.clone()))
            }
            None => {}
        }
        progress.is_listed = last_good.is_some();
        let members = last_good.iter().flatten().map(|entry| {
            let secret: &str = entry.secret.as_deref().unwrap_or_default();
            let is_offline: bool = entry
                .admin_state
                .as_ref()
                .is_some_and(|state| state.eq_ignore_ascii_case("offline"));
            let presence: Presence = match (&entry.cluster_name, secret.split_once('/')) {
                _ if is_offline => {
                    Presence::NotReady(Unready::because("its adminState is offline"))
                }
                (Some(_), Some((namespace, name))) => {
                    policy.read_secret(secrets, [namespace, name, "kubeconfig"], None).into()
                }
                _ => Err(Unusable::Because(
                    "an entry needs clusterName, and secret as NAMESPACE/NAME".to_owned(),
                ))
                .into(),
            };
            let name: &str = entry.cluster_name.as_deref().unwrap_or("unnamed");
            MemberSpec {
                origin: secret.to_owned(),
                scope: Scope { is_lazy: true, ..Scope::default() },
                ..MemberSpec::new(name, presence)
            }
        });
        Listing { members: members.collect(), progress }
    })
}
