//! Autoscalers as people write them, brought into the form of `autoscaling/v2`.

use serde_json::{Value, json};

use super::want::source_key;
use crate::client::objects::text_at;
use crate::model::text::{decode_file, yaml_problem_unquoted};

/// The objects in a file of manifests, with the items of lists among them.
pub fn objects(bytes: &[u8]) -> Result<Vec<Value>, String> {
    let text: String = decode_file(bytes).ok_or("not UTF-8 or UTF-16 text")?;
    // The file may hold Secrets too.
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(&text).map_err(|error| yaml_problem_unquoted(&error))?;
    let unpacked = |it: Value| it["items"].as_array().cloned().unwrap_or_else(|| vec![it]);
    Ok(documents.into_iter().flat_map(unpacked).filter(Value::is_object).collect())
}

/// A HorizontalPodAutoscaler of `autoscaling/v1` or `v2beta1`. Any other stays as it is.
pub fn upgraded(mut autoscaler: Value) -> Value {
    let is_beta: bool = autoscaler["apiVersion"] == "autoscaling/v2beta1";
    let Some(spec) = autoscaler["spec"].as_object_mut() else { return autoscaler };
    if let Some(percent) = spec.remove("targetCPUUtilizationPercentage") {
        let target: Value = json!({"type": "Utilization", "averageUtilization": percent});
        spec.insert(
            "metrics".to_owned(),
            json!([{"type": "Resource", "resource": {"name": "cpu", "target": target}}]),
        );
    }
    let entries = spec.get_mut("metrics").filter(|_| is_beta).and_then(Value::as_array_mut);
    entries.into_iter().flatten().for_each(|entry| *entry = upgraded_entry(entry));
    autoscaler
}

fn upgraded_entry(entry: &Value) -> Value {
    let source: &str = text_at(entry, "/type");
    let old: &Value = &entry[source_key(source)];
    let target = [
        ("targetAverageUtilization", "Utilization", "averageUtilization"),
        ("targetAverageValue", "AverageValue", "averageValue"),
        ("averageValue", "AverageValue", "averageValue"),
        ("targetValue", "Value", "value"),
    ]
    .into_iter()
    .find_map(|(field, kind, key)| Some(json!({"type": kind, key: old.get(field)?})));
    let metric = old.get("metricName").map(
        |name| json!({"name": name, "selector": old.get("selector").or(old.get("metricSelector"))}),
    );
    let new: Value = json!({
        "name": old["name"], "container": old["container"], "describedObject": old["target"], "metric": metric, "target": target,
    });
    without_nulls(json!({"type": source, source_key(source): new}))
}

pub fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.into_iter().filter(|(_, it)| !it.is_null());
            set.map(|(key, it)| (key, without_nulls(it))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

/// The HorizontalPodAutoscaler that KEDA would make, as far as its triggers tell their targets.
pub fn of_scaled_object(object: &Value) -> Value {
    let (spec, workload) = (&object["spec"], &object["spec"]["scaleTargetRef"]);
    let or = |given: &Value, usual: Value| if given.is_null() { usual } else { given.clone() };
    let entry = |(position, trigger): (usize, &Value)| {
        let (kind, metadata) = (text_at(trigger, "/type"), &trigger["metadata"]);
        let target_type: &str = trigger["metricType"].as_str().unwrap_or("AverageValue");
        let field: String = source_key(target_type).replace("utilization", "averageUtilization");
        let target = json!({"type": target_type, field: or(&metadata["targetValue"], metadata["value"].clone())});
        match kind {
            "cpu" | "memory" => {
                Some(json!({"type": "Resource", "resource": {"name": kind, "target": target}}))
            }
            "metrics-api" => Some(
                json!({"type": "External", "external": {"metric": {"name": format!("s{position}-metric-api")}, "target": target}}),
            ),
            _ => None,
        }
    };
    let triggers = spec["triggers"].as_array().into_iter().flatten().enumerate();
    let mut entries: Vec<Value> = triggers.filter_map(entry).collect();
    // An empty list would stand for CPU.
    entries.extend(entries.is_empty().then(|| json!({"type": "Trigger"})));
    let reference: Value = json!({
        "apiVersion": or(&workload["apiVersion"], "apps/v1".into()), "kind": or(&workload["kind"], "Deployment".into()), "name": workload["name"],
    });
    json!({"metadata": object["metadata"], "spec": {"scaleTargetRef": reference, "maxReplicas": or(&spec["maxReplicaCount"], 100.into()), "metrics": entries}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn older_versions_are_upgraded() {
        let file = "\u{feff}---\r\nkind: List\r\nitems:\r\n- {apiVersion: autoscaling/v1, spec: {targetCPUUtilizationPercentage: 70}}\r\n---\r\n\r\n---
apiVersion: autoscaling/v2beta1
spec:
  metrics:
    - {type: Pods, pods: {metricName: qps, targetAverageValue: 500m}}
    - {type: Object, object: {target: {kind: Service, name: web}, metricName: hits, targetValue: 9}}";
        let metrics: Vec<Value> = objects(file.as_bytes())
            .unwrap()
            .into_iter()
            .map(|it| upgraded(it)["spec"]["metrics"].take())
            .collect();
        let expected = json!([
            [{"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 70}}}],
            [
                {"type": "Pods", "pods": {"metric": {"name": "qps"}, "target": {"type": "AverageValue", "averageValue": "500m"}}},
                {"type": "Object", "object": {"describedObject": {"kind": "Service", "name": "web"}, "metric": {"name": "hits"}, "target": {"type": "Value", "value": 9}}},
            ],
        ]);
        assert_eq!(json!(metrics), expected);
    }
}
