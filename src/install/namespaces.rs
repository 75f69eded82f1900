//! The installation's own namespaces, which are removed only if we made them and they hold nothing else.

use serde_json::Value;

use super::site::{Side, Site};
use crate::client::objects::{FIELD_MANAGER, name_of, reference, text_at};

/// Kubernetes itself puts these into a namespace. With no name, all of that kind are meant.
const INCIDENTAL: [&str; 5] = [
    "ConfigMap/fleet-metrics-checkpoint",
    "ServiceAccount/default",
    "ConfigMap/kube-root-ca.crt",
    "Event/",
    "Endpoints/",
];

/// Whether `enable` made it. The first release left no other mark than its name as a field manager.
pub fn is_ours(site: &Site, namespace: &Value) -> bool {
    let mut managers = namespace["metadata"]["managedFields"].as_array().into_iter().flatten();
    name_of(namespace) == site.namespace && managers.any(|entry| entry["manager"] == FIELD_MANAGER)
}

pub fn is_terminating(namespace: &Value) -> bool {
    namespace["metadata"]["deletionTimestamp"].is_string()
}

pub async fn made(site: &Site) -> anyhow::Result<Vec<(Side, Value)>> {
    let mut made: Vec<(Side, Value)> = Vec::new();
    for side in
        [Side::Host].into_iter().chain(site.separate.is_some().then_some(Side::ControlPlane))
    {
        let found = site.on(side).get(&reference("v1", "Namespace", "", &site.namespace)).await?;
        let found = found.filter(|it| is_ours(site, it) && !is_terminating(it));
        made.extend(found.map(|namespace| (side, namespace)));
    }
    Ok(made)
}

/// Such as `Secret/key`, if the namespace holds anything that would not go by itself.
pub async fn occupant(site: &Site, side: Side) -> anyhow::Result<Option<String>> {
    let client: &kube::Client = &site.on(side).0;
    let groups = client.list_api_groups().await?.groups.into_iter();
    // The metrics APIs store nothing, and ours have just been withdrawn.
    let stored = groups.filter(|group| !group.name.ends_with("metrics.k8s.io"));
    let mut lists = vec![client.list_core_api_resources("v1").await?];
    for version in stored.flat_map(|group| group.versions) {
        lists.push(client.list_api_group_resources(&version.group_version).await?);
    }
    for list in &lists {
        let listable = list
            .resources
            .iter()
            .filter(|it| it.namespaced && it.verbs.iter().any(|verb| verb == "list"));
        for resource in listable {
            let root: &str = if list.group_version == "v1" { "api" } else { "apis" };
            let path: String = format!(
                "/{root}/{}/namespaces/{}/{}",
                list.group_version, site.namespace, resource.name
            );
            let found: Value = client.request(http::Request::get(path).body(Vec::new())?).await?;
            let stays = |item: &Value| {
                let described: String = format!("{}/{}", resource.kind, name_of(item));
                let is_incidental =
                    |it: &&str| *it == described || it.strip_suffix('/') == Some(&resource.kind);
                let is_dependent: bool =
                    !text_at(item, "/metadata/ownerReferences/0/uid").is_empty();
                (!is_dependent && !is_terminating(item) && !INCIDENTAL.iter().any(is_incidental))
                    .then_some(described)
            };
            if let Some(described) = found["items"].as_array().into_iter().flatten().find_map(stays)
            {
                return Ok(Some(described));
            }
        }
    }
    Ok(None)
}
