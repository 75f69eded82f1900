//! Autoscalers for tests, in a few words.

use serde_json::{Value, json};

use super::observation::{Observed, ValueOrigin};
use super::spec::{Autoscaler, AutoscalerKind, Placement, ScaleTarget};
use super::want::{Want, source_key};

/// `KIND [pods|agent|duplicated|stranded]: SOURCE NAME TARGET_TYPE`, with a target of 50 and 8 replicas.
pub fn autoscaler(text: &str) -> Autoscaler {
    let (head, metric) = text.split_once(": ").unwrap();
    let [source, name, kind] = metric.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let target = match kind {
        "Utilization" => json!({"type": kind, "averageUtilization": 50}),
        _ => json!({"type": kind, source_key(kind): "50"}),
    };
    let spec: Value = match source {
        "Resource" => json!({"name": name, "target": target}),
        "ContainerResource" => json!({"name": name, "container": "app", "target": target}),
        "Object" => {
            let kind = if name.contains(':') { "Namespace" } else { "Service" };
            json!({"describedObject": {"apiVersion": "v1", "kind": kind, "name": "shop"}, "metric": {"name": name}, "target": target})
        }
        _ => json!({"metric": {"name": name}, "target": target}),
    };
    let entry = json!({"type": source, source_key(source): spec});
    let placement = Placement {
        duplicates: head.contains("duplicated").then_some(2),
        stranded: Vec::from_iter(head.contains("stranded").then(|| ("b".to_owned(), 4))),
        is_behind_agent: head.contains("agent"),
    };
    let (selector, has_pods) = ("app=web".to_owned(), Some(head.contains("pods")));
    let conditions = json!([{"type": "ScalingActive", "status": "True"}]);
    Autoscaler {
        kind: AutoscalerKind::named(head.split(' ').next().unwrap()).unwrap(),
        member: None,
        object: json!({"metadata": {"namespace": "shop", "name": "web", "uid": "1"}, "spec": {"maxReplicas": 40, "metrics": [entry]}, "status": {"conditions": conditions}}),
        scaled_object: None,
        workload: Ok(ScaleTarget {
            selector,
            replicas: 8,
            running: 8,
            has_pods,
            placement,
            ..Default::default()
        }),
        wants: vec![Want::new("shop", entry, Ok("app=web"), Ok("services".to_owned()))],
    }
}

/// A sum over two members, of pods that each request 1.
pub fn observed(values: &[f64]) -> Observed {
    let origin = ValueOrigin { members: 2, items: values.len(), is_sum: true, is_nowhere: false };
    Observed {
        values: values.to_vec(),
        request: Some(1.0),
        warnings: Vec::new(),
        origin: Some(origin),
    }
}
