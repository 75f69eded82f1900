//! Reads a pod's details, and a node's size, from their JSON.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;

use super::failure::Failure;
use super::objects::{Metadata, Object, part};
use super::pod::{Container, PodDetails, Readiness, Requests, Size, Stage};
use super::quantity::Quantity;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    containers: Vec<ContainerFields>,
    init_containers: Vec<ContainerFields>,
    resources: Requirements,
    overhead: ResourceList,
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    start_time: Option<String>,
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerFields>,
    init_container_statuses: Vec<ContainerFields>,
    resources: Requirements,
}

/// Of a container's spec or of its status.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerFields {
    name: String,
    restart_policy: String,
    resources: Requirements,
    ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    container_port: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirements {
    requests: ResourceList,
    limits: ResourceList,
}

#[derive(Default, Deserialize)]
struct ResourceList {
    cpu: Option<String>,
    memory: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    last_transition_time: Option<String>,
}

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
    allocatable: ResourceList,
}

impl ResourceList {
    fn parse(&self) -> Result<Requests, Failure> {
        let parse = |text: &Option<String>| text.as_deref().map(str::parse).transpose();
        Ok([
            parse(&self.cpu).map_err(Failure::invalid)?,
            parse(&self.memory).map_err(Failure::invalid)?,
        ])
    }
}

impl Requirements {
    /// The requests and the limits in force. After a resize in place the spec is only a wish, and
    /// the `status` tells what the kubelet has made of it.
    fn in_force(&self, status: Option<&Self>) -> Result<[Requests; 2], Failure> {
        let choose = |wished: &ResourceList, given: Option<&ResourceList>| {
            let (wished, given) =
                (wished.parse()?, given.map_or(Ok([None; 2]), ResourceList::parse)?);
            Ok::<Requests, Failure>([0, 1].map(|at| wished[at].and(given[at]).or(wished[at])))
        };
        Ok([
            choose(&self.requests, status.map(|it| &it.requests))?,
            choose(&self.limits, status.map(|it| &it.limits))?,
        ])
    }
}

fn seconds(time: Option<&str>) -> Option<i64> {
    Some(time?.parse::<Timestamp>().ok()?.as_second())
}

impl PodDetails {
    pub fn read(Object { metadata, spec, status, .. }: Object<'_>) -> Result<Self, Failure> {
        let (spec, status): (PodSpec, PodStatus) = (part(spec)?, part(status)?);
        let (mut containers, mut limits): (Vec<Container>, Vec<Requests>) = Default::default();
        let sidecars = spec.init_containers.iter().filter(|it| it.restart_policy == "Always");
        for ContainerFields { name, resources, .. } in spec.containers.iter().chain(sidecars) {
            let mut statuses =
                status.container_statuses.iter().chain(&status.init_container_statuses);
            let given = statuses.find(|it| it.name == *name).map(|it| &it.resources);
            let [requests, own_limits] = resources.in_force(given)?;
            containers.push(Container { name: name.clone(), requests });
            limits.push(own_limits);
        }
        let [own_requests, own_limits] = spec.resources.in_force(Some(&status.resources))?;
        let sum = |mut amounts: &mut dyn Iterator<Item = Option<Quantity>>| {
            (&mut amounts)
                .try_fold(0, |sum: i128, amount| sum.checked_add(amount?.nanos()))
                .unwrap_or(0)
        };
        let size = Size {
            workload: workload(&metadata)?,
            requests: [0, 1].map(|at| {
                let mut each = containers.iter().map(|it| it.requests[at]).filter(Option::is_some);
                own_requests[at].map_or_else(|| sum(&mut each), Quantity::nanos)
            }),
            // One container without a limit leaves the pod without one.
            limits: [0, 1].map(|at| {
                own_limits[at]
                    .map_or_else(|| sum(&mut limits.iter().map(|it| it[at])), Quantity::nanos)
            }),
        };
        let mut annotations: BTreeMap<String, String> = part(metadata.annotations)?;
        annotations.retain(|key, _| key.starts_with("prometheus.io/"));
        let ready = status.conditions.iter().find(|condition| condition.r#type == "Ready");
        Ok(Self {
            stage: match (status.phase.as_str(), metadata.deletion_timestamp) {
                ("Running", Some(_)) => Stage::Terminating,
                ("Succeeded" | "Failed", _) | (_, Some(_)) => Stage::Ended,
                ("Pending" | "", _) => Stage::Pending,
                _ => Stage::Running,
            },
            name: metadata.name.into_owned(),
            uid: metadata.uid.into_owned(),
            labels: metadata.labels.unwrap_or_default(),
            started: seconds(status.start_time.as_deref()),
            readiness: ready.map(|condition| Readiness {
                is_ready: condition.status != "False",
                since: seconds(condition.last_transition_time.as_deref()).unwrap_or_default(),
            }),
            containers,
            own_requests,
            overhead: spec.overhead.parse()?,
            first_port: spec
                .containers
                .iter()
                .find_map(|it| Some(it.ports.first()?.container_port)),
            node: spec.node_name,
            annotations: annotations.into_iter().collect(),
            size,
        })
    }
}

impl Size {
    pub fn of_node(node: &Object<'_>) -> Result<Self, Failure> {
        let allocatable: Requests = part::<NodeStatus>(node.status)?.allocatable.parse()?;
        Ok(Self { limits: allocatable.map(|it| it.map_or(0, Quantity::nanos)), ..Self::default() })
    }
}

fn workload(metadata: &Metadata<'_>) -> Result<Option<String>, Failure> {
    let owners: Vec<Owner> = part(metadata.owner_references)?;
    // A Deployment names each ReplicaSet after itself and this label.
    let hash: Option<&str> = metadata.labels.as_ref().and_then(|it| it.get("pod-template-hash"));
    Ok(owners.iter().find(|owner| owner.controller).map(|Owner { kind, name, .. }| {
        match hash.and_then(|hash| name.strip_suffix(hash)?.strip_suffix('-')) {
            Some(deployment) if kind == "ReplicaSet" => format!("Deployment/{deployment}"),
            _ => format!("{kind}/{name}"),
        }
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(pod: Value) -> Result<PodDetails, Failure> {
        PodDetails::read(serde_json::from_str(&pod.to_string()).unwrap())
    }

    #[test]
    fn a_pod_has_one_stage() {
        for (phase, deleted, expected) in [
            ("Running", Value::Null, Stage::Running),
            ("Unknown", Value::Null, Stage::Running),
            ("Pending", Value::Null, Stage::Pending),
            ("Succeeded", Value::Null, Stage::Ended),
            ("Failed", Value::Null, Stage::Ended),
            ("Running", json!("2026-01-01T00:00:00Z"), Stage::Terminating),
        ] {
            let pod =
                json!({"metadata": {"deletionTimestamp": deleted}, "status": {"phase": phase}});
            assert_eq!(read(pod).unwrap().stage, expected, "{phase} {deleted}");
        }
    }

    #[test]
    fn sidecars_count_and_other_init_containers_do_not() {
        let spec = json!({
            "containers": [{"name": "app", "resources": {"requests": {"cpu": "1", "x/gpu": "1"}}}],
            "initContainers": [{"name": "setup"}, {"name": "proxy", "restartPolicy": "Always"}],
        });
        let pod = read(json!({"spec": spec})).unwrap();
        assert_eq!(pod.containers.iter().map(|it| &it.name).collect::<Vec<_>>(), ["app", "proxy"]);
        assert_eq!(pod.containers[0].requests.map(|it| it.is_some()), [true, false]);
    }

    #[test]
    fn a_damaged_pod_is_an_error() {
        assert!(read(json!({"status": {"phase": 7}})).is_err());
        assert!(read(json!({"spec": {"resources": {"requests": {"cpu": "much"}}}})).is_err());
    }

    #[test]
    fn a_pod_has_a_limit_only_if_every_container_does() {
        let container = |cpu: Option<&str>| json!({"resources": {"requests": {"cpu": cpu}, "limits": {"cpu": cpu, "memory": "1Gi"}}});
        let owner = json!([{"kind": "ReplicaSet", "name": "web-api-5d8f", "controller": true}]);
        let Size { workload, requests, limits } = read(json!({
            "metadata": {"name": "p", "labels": {"pod-template-hash": "5d8f"}, "ownerReferences": owner},
            "spec": {"containers": [container(Some("100m")), container(None)], "initContainers": [container(Some("9"))]},
        })).unwrap().size;
        assert_eq!(workload.unwrap(), "Deployment/web-api");
        assert_eq!([requests, limits], [[100_000_000, 0], [0, 2_000_000_000 << 30]]);
    }

    #[test]
    fn a_resize_counts_once_the_kubelet_has_made_it() {
        let container = |name: &str, cpu: &str| json!({"name": name, "restartPolicy": "Always", "resources": {"requests": {"cpu": cpu}}});
        let pod = read(json!({
            "spec": {"containers": [container("app", "4"), container("new", "3")], "initContainers": [container("proxy", "2")]},
            "status": {"containerStatuses": [{"name": "new"}, container("app", "1")], "initContainerStatuses": [container("proxy", "500m")]},
        }));
        let requests =
            pod.unwrap().containers.into_iter().map(|it| it.requests[0].unwrap().to_string());
        assert_eq!(requests.collect::<Vec<_>>(), ["1", "3", "500m"]);
    }
}
