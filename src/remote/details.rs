//! Reads a pod's stage of life and its requests.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;

use super::objects::{Object, part};
use super::tables::Row;
use crate::model::failure::Failure;
use crate::model::pod::{Container, PodDetails, Readiness, Requests, Stage};

/// A pod that cannot be read is an error, since leaving it out would lower a total.
pub type DetailsRow = Result<Arc<PodDetails>, Failure>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    containers: Vec<ContainerSpec>,
    init_containers: Vec<ContainerSpec>,
    pub resources: Resources,
    overhead: Amounts,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerSpec {
    name: String,
    restart_policy: String,
    pub resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub requests: Amounts,
    pub limits: Amounts,
}

#[derive(Default, Deserialize)]
pub struct Amounts {
    cpu: Option<String>,
    memory: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    start_time: Option<String>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    last_transition_time: Option<String>,
}

impl Spec {
    /// The containers, with the init containers that keep running as sidecars.
    pub fn running(&self) -> impl Iterator<Item = &ContainerSpec> {
        let sidecars = self.init_containers.iter().filter(|it| it.restart_policy == "Always");
        self.containers.iter().chain(sidecars)
    }
}

impl Amounts {
    pub fn parse(&self) -> Result<Requests, Failure> {
        let parse = |text: &Option<String>| text.as_deref().map(str::parse).transpose();
        Ok([
            parse(&self.cpu).map_err(Failure::invalid)?,
            parse(&self.memory).map_err(Failure::invalid)?,
        ])
    }
}

fn seconds(time: Option<String>) -> Option<i64> {
    Some(time?.parse::<Timestamp>().ok()?.as_second())
}

impl Row for DetailsRow {
    fn read(Object { metadata, spec, status, .. }: Object<'_>) -> Self {
        let (spec, status): (Spec, Status) = (part(spec)?, part(status)?);
        let containers = spec.running().map(|container| {
            Ok(Container {
                name: container.name.clone(),
                requests: container.resources.requests.parse()?,
            })
        });
        let ready = status.conditions.into_iter().find(|condition| condition.r#type == "Ready");
        Ok(Arc::new(PodDetails {
            stage: match status.phase.as_str() {
                _ if metadata.deletion_timestamp.is_some() => Stage::Ended,
                "Succeeded" | "Failed" => Stage::Ended,
                "Pending" | "" => Stage::Pending,
                _ => Stage::Running,
            },
            name: metadata.name.into_owned(),
            uid: metadata.uid.into_owned(),
            labels: metadata.labels.unwrap_or_default(),
            started: seconds(status.start_time),
            readiness: ready.map(|condition| Readiness {
                is_ready: condition.status != "False",
                since: seconds(condition.last_transition_time).unwrap_or_default(),
            }),
            containers: containers.collect::<Result<_, Failure>>()?,
            own_requests: spec.resources.requests.parse()?,
            overhead: spec.overhead.parse()?,
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(pod: Value) -> DetailsRow {
        DetailsRow::read(serde_json::from_str(&pod.to_string()).unwrap())
    }

    #[test]
    fn a_pod_has_one_stage() {
        for (phase, deleted, expected) in [
            ("Running", Value::Null, Stage::Running),
            ("Unknown", Value::Null, Stage::Running),
            ("Pending", Value::Null, Stage::Pending),
            ("Succeeded", Value::Null, Stage::Ended),
            ("Failed", Value::Null, Stage::Ended),
            ("Running", json!("2026-01-01T00:00:00Z"), Stage::Ended),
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
}
