//! Members from Admiralty's `Target` and `ClusterTarget` objects, and the source's proxy pods.

use std::sync::Arc;

use anyhow::anyhow;
use aws_lc_rs::digest::{SHA256, digest};
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Notify;

use super::clients::Clients;
use super::listing::{Inventory, Listing, MemberSpec, ProxyPod, ProxyPods, notify_on_change};
use super::names;
use super::secrets::{Secrets, Unusable};
use crate::client::access::Access;
use crate::informer::{Informer, Selection};
use crate::model::labels::Labels;
use crate::model::scope::Scope;
use crate::model::text::hex;

const API_VERSION: &str = "multicluster.admiralty.io/v1alpha1";

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct AdmiraltyTarget {
    #[serde(rename = "self")]
    is_self: bool,
    kubeconfig_secret: Option<TargetSecret>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct TargetSecret {
    namespace: String,
    name: String,
    key: String,
    context: String,
}

fn proxy_pod(pod: DynamicObject) -> Arc<ProxyPod> {
    let (spec, labels) = (&pod.data["spec"], pod.metadata.labels.iter().flatten());
    let containers = ["containers", "initContainers"]
        .into_iter()
        .flat_map(|list| spec[list].as_array())
        .flatten();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    Arc::new(ProxyPod {
        labels: Labels::new(labels.map(|(key, value)| (key.as_str(), value.as_str())))
            .unwrap_or_default(),
        containers: containers.map(|container| text(&container["name"])).collect(),
        node: text(&spec["nodeName"]),
        uid: pod.metadata.uid.unwrap_or_default(),
    })
}

pub fn start(clients: &Clients) -> Inventory {
    let (changed, client, clients) =
        (Arc::new(Notify::new()), clients.control_plane.typed(), clients.clone());
    let targets = ["ClusterTarget", "Target"].map(|kind| {
        let reduce = |object: DynamicObject| {
            AdmiraltyTarget::deserialize(&object.data["spec"]).unwrap_or_default()
        };
        let namespace: Option<&str> = clients.namespace.as_deref().filter(|_| kind == "Target");
        Informer::start(
            Selection::all(&client, API_VERSION, kind).within(namespace),
            changed.clone(),
            reduce,
        )
    });
    let selection =
        Selection::all(&client, "v1", "Pod").with_fields("spec.schedulerName=admiralty-proxy");
    let proxies: Arc<ProxyPods> =
        Arc::new(Informer::start_quiet(selection, changed.clone(), proxy_pod));
    notify_on_change(clients.own_access.clone(), changed.clone());
    let proxy_pods = Some(proxies.clone());
    let inventory = Inventory::run("admiralty", client, changed, move |secrets| {
        let mut listing =
            Listing { members: Vec::new(), progress: proxies.read().progress.clone() };
        let mut lists_source: bool = false;
        for contents in targets.iter().map(Informer::read) {
            listing.progress = listing.progress.and(&contents.progress);
            for ((namespace, name), target) in &contents.objects {
                lists_source |= target.is_self && namespace.is_empty();
                let presence = access(target, namespace, &clients, secrets).into();
                listing.members.push(MemberSpec {
                    scope: if namespace.is_empty() {
                        Scope::default()
                    } else {
                        Scope::only(vec![namespace.clone()])
                    },
                    virtual_node: Some(virtual_node(namespace, name)),
                    ..MemberSpec::new(&names::qualified(namespace, name), presence)
                });
            }
        }
        // We take over the source's metrics APIs, so its own pods need their metrics from us too.
        if !lists_source {
            listing
                .members
                .push(MemberSpec::new("source", Ok(clients.own_access.borrow().clone()).into()));
        }
        listing
    });
    Inventory { proxy_pods, ..inventory }
}

fn access(
    target: &AdmiraltyTarget,
    namespace: &str,
    clients: &Clients,
    secrets: &mut Secrets,
) -> Result<Access, Unusable> {
    let secret: &TargetSecret = match (target.is_self, &target.kubeconfig_secret) {
        (true, None) => return Ok(clients.own_access.borrow().clone()),
        (false, Some(secret)) => secret,
        _ => return Err(anyhow!("exactly one of self and kubeconfigSecret must be set").into()),
    };
    // A tenant's Target can only name the tenant's own Secrets.
    let namespace: &str = if namespace.is_empty() { &secret.namespace } else { namespace };
    let key: &str = if secret.key.is_empty() { "config" } else { &secret.key };
    let context: Option<&str> = Some(secret.context.as_str()).filter(|context| !context.is_empty());
    clients.exec_policy.read_secret(secrets, [namespace, &secret.name, key], context)
}

/// The name that Admiralty gives a target's virtual node.
fn virtual_node(namespace: &str, name: &str) -> String {
    let parts: Vec<&str> =
        ["admiralty", namespace, name].into_iter().filter(|part| !part.is_empty()).collect();
    let joined: String = parts.join("-");
    if !namespace.contains('-') && !name.contains('-') && joined.len() <= 253 {
        return joined;
    }
    let hash: String =
        hex(&digest(&SHA256, format!("admiralty/{namespace}/{name}").as_bytes()).as_ref()[..5]);
    format!("{}-{hash}", joined.chars().take(242).collect::<String>().trim_end_matches('-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn virtual_nodes_are_named_as_admiralty_names_them() {
        assert_eq!(virtual_node("default", "c2"), "admiralty-default-c2");
        assert_eq!(
            virtual_node("default", "eu-west-3-1"),
            "admiralty-default-eu-west-3-1-8984c76b96"
        );
        assert_eq!(virtual_node("", "eu-1"), "admiralty-eu-1-9a0fcb7d53");
    }
}
