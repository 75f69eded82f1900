//! Members from the kubeconfigs in every Secret that a selector matches.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use kube::api::DynamicObject;
use tokio::sync::Notify;

use super::clients::Clients;
use super::listing::{Inventory, Listing, MemberSpec};
use super::secrets::{SecretData, Unusable, secret_data};
use crate::client::access::Access;
use crate::informer::{Informer, Selection};
use crate::model::text::decode_file;

/// Where Flux, multicluster-runtime, vCluster and Kamaji keep theirs. Kamaji's other keys lead to the same cluster.
const USUAL_KEYS: [&str; 5] = ["value", "value.yaml", "kubeconfig", "config", "admin.conf"];

/// Drops the tokens and keys that lie beside them.
fn kubeconfigs(mut data: SecretData) -> SecretData {
    match USUAL_KEYS.into_iter().find(|key| data.contains_key(*key)) {
        Some(usual) => data.retain(|key, _| key == usual),
        None => {
            data.retain(|_, bytes| decode_file(bytes).is_some_and(|text| text.contains("clusters")))
        }
    }
    data
}

pub fn start(clients: &Clients, selector: &str) -> Inventory {
    let (changed, client, policy) =
        (Arc::new(Notify::new()), clients.control_plane.typed(), clients.exec_policy.clone());
    let selection = Selection::all(&client, "v1", "Secret")
        .within(clients.namespace.as_deref())
        .labelled(selector);
    let reduce = |secret: DynamicObject| {
        (secret.metadata.creation_timestamp.clone(), kubeconfigs(secret_data(secret)))
    };
    let labelled = Informer::start(selection, changed.clone(), reduce);
    Inventory::run("secrets", client, changed, move |_| {
        let (contents, mut members) = (labelled.read(), Vec::new());
        let mut secrets: Vec<_> = contents.objects.iter().collect();
        // Of two clusters with one name, the older keeps it.
        secrets.sort_by_key(|(_, (created, _))| created);
        for ((namespace, secret), (_, data)) in secrets {
            let mut add = |key: &str, access: anyhow::Result<Access>| {
                let access = access
                    .with_context(|| format!("Secret {namespace}/{secret}"))
                    .map_err(Unusable::from);
                let name: &str = if data.len() > 1 { key } else { secret };
                members.push(MemberSpec {
                    origin: format!("{namespace}/{secret}/{key}"),
                    ..MemberSpec::new(name, access.into())
                });
            };
            data.iter().for_each(|(key, bytes)| add(key, policy.read_kubeconfig(bytes, None)));
            if data.is_empty() {
                add("", Err(anyhow!("it holds no kubeconfig")));
            }
        }
        Listing { members, progress: contents.progress.clone() }
    })
}
