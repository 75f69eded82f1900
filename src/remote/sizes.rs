//! Reads what pods request and are limited to, and what nodes can allocate. They are listed live,
//! since only a person's review needs them.

use std::collections::HashMap;

use serde::Deserialize;

use super::connection::{Connection, collection_path};
use super::details::{Amounts, Resources, Spec};
use super::objects::{Object, Page, part};
use crate::client::JSON;
use crate::model::failure::Failure;
use crate::model::pod::Requests;
use crate::model::quantity::Quantity;
use crate::model::query::{Kind, Pick, Query};
use crate::model::text::url_escaped;

const PAGE_SIZE: usize = 1_000;
const MAX_PAGES: usize = 500;

#[derive(Debug, Default)]
pub struct Size {
    /// Such as `Deployment/web`; empty for a node.
    pub workload: String,
    pub requests: Requests,
    /// For a node, what it can allocate.
    pub limits: Requests,
}

/// By namespace and name.
pub type Sizes = HashMap<String, HashMap<String, Size>>;

#[derive(Deserialize)]
struct Owner {
    kind: String,
    name: String,
    #[serde(default)]
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    allocatable: Amounts,
}

pub(super) async fn list(connection: &Connection, query: &Query) -> Result<Sizes, Failure> {
    let kind: Kind = query.kind().unwrap_or(Kind::Pod);
    let filter: String = match &query.pick {
        Pick::All => String::new(),
        Pick::Matching(selector) => {
            format!("&labelSelector={}", url_escaped(&selector.to_string()))
        }
        Pick::Named(name) => format!("&fieldSelector=metadata.name%3D{}", url_escaped(name)),
    };
    let collection: String =
        collection_path("/api/v1", query.namespace.as_deref(), kind.resource());
    let (mut sizes, mut next_page): (Sizes, String) = Default::default();
    for _ in 0..MAX_PAGES {
        let path: String = format!("{collection}?limit={PAGE_SIZE}{filter}{next_page}");
        let decode = move |body: &[u8]| {
            let page: Page<'_> = serde_json::from_slice(body).map_err(Failure::invalid_json)?;
            for object in page.items.into_iter().flatten() {
                let (size, metadata) = (read(kind, &object)?, object.metadata);
                sizes
                    .entry(metadata.namespace.into())
                    .or_default()
                    .insert(metadata.name.into(), size);
            }
            Ok((sizes, page.metadata.next_page))
        };
        (sizes, next_page) = connection.get(&path, JSON).await?.decode(decode).await?;
        if next_page.is_empty() {
            return Ok(sizes);
        }
        next_page = format!("&continue={}", url_escaped(&next_page));
    }
    Err(Failure::invalid("the list does not end"))
}

fn read(kind: Kind, object: &Object<'_>) -> Result<Size, Failure> {
    if kind == Kind::Node {
        let limits: Requests = part::<NodeStatus>(object.status)?.allocatable.parse()?;
        return Ok(Size { limits, ..Size::default() });
    }
    let spec: Spec = part(object.spec)?;
    let parse = |it: &Resources| Ok::<_, Failure>([it.requests.parse()?, it.limits.parse()?]);
    let (own, containers) = (parse(&spec.resources)?, spec.running());
    let containers: Vec<[Requests; 2]> =
        containers.map(|it| parse(&it.resources)).collect::<Result<_, _>>()?;
    let sum = |amounts: Vec<Quantity>| {
        amounts.into_iter().try_fold(Quantity::default(), |sum, it| sum.checked_add(it).ok())
    };
    Ok(Size {
        workload: workload(object)?,
        requests: [0, 1].map(|at| {
            own[0][at].or_else(|| sum(containers.iter().filter_map(|it| it[0][at]).collect()))
        }),
        // One container without a limit leaves the pod without one.
        limits: [0, 1].map(|at| {
            own[1][at]
                .or_else(|| sum(containers.iter().map(|it| it[1][at]).collect::<Option<_>>()?))
        }),
    })
}

fn workload(Object { metadata, .. }: &Object<'_>) -> Result<String, Failure> {
    let owners: Vec<Owner> = part(metadata.owner_references)?;
    let Some(Owner { kind, name, .. }) = owners.iter().find(|owner| owner.controller) else {
        return Ok(format!("Pod/{}", metadata.name));
    };
    // A Deployment names each ReplicaSet after itself and this label.
    let hash: Option<&str> = metadata.labels.as_ref().and_then(|it| it.get("pod-template-hash"));
    Ok(match hash.and_then(|hash| name.strip_suffix(hash)?.strip_suffix('-')) {
        Some(deployment) if kind == "ReplicaSet" => format!("Deployment/{deployment}"),
        _ => format!("{kind}/{name}"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_has_a_limit_only_if_every_container_does() {
        let container = |cpu: Option<&str>| json!({"resources": {"requests": {"cpu": cpu}, "limits": {"cpu": cpu, "memory": "1Gi"}}});
        let owner = json!([{"kind": "ReplicaSet", "name": "web-api-5d8f", "controller": true}]);
        let pod = json!({
            "metadata": {"name": "p", "labels": {"pod-template-hash": "5d8f"}, "ownerReferences": owner},
            "spec": {"containers": [container(Some("100m")), container(None)], "initContainers": [container(Some("9"))]},
        });
        let size = read(Kind::Pod, &serde_json::from_str(&pod.to_string()).unwrap()).unwrap();
        let millis = |amounts: Requests| amounts.map(|it| it.map(|it| it.nanos() / 1_000_000));
        assert_eq!(size.workload, "Deployment/web-api");
        assert_eq!(millis(size.requests), [Some(100), Some(0)]);
        assert_eq!(millis(size.limits), [None, Some(2_000 << 30)]);
    }
}
