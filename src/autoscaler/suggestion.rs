//! The equivalent of an autoscaler that does not work, or works unsafely, across clusters.

use serde_json::{Value, json};

use super::judgement::Judgement;
use super::manifest::without_nulls;
use super::observation::Observed;
use super::pitfalls::{Pitfall, Severity};
use super::spec::Autoscaler;
use super::want::{EXTERNAL, TOTAL, TargetType, Want, selector_text, source_key};
use crate::model::selector::{CONTAINER_KEY, Selector, Test};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub struct Suggestion {
    pub manifest: Value,
    /// What the operator has to check or do besides applying it.
    pub cautions: Vec<String>,
}

/// What is known of the fleet's metrics.
pub struct Surroundings<'a> {
    /// One for each metric, or none for a manifest that is not applied.
    pub answers: &'a [Result<Observed, String>],
    /// The custom metrics that pods have.
    pub pod_metrics: &'a [String],
    /// Whether `external.metrics.k8s.io` is known to be served.
    pub has_external_api: bool,
}

/// An error says why there is none.
pub fn suggest(
    autoscaler: &Autoscaler,
    judgement: &Judgement,
    surroundings: &Surroundings<'_>,
) -> Result<Suggestion, String> {
    let has = |pitfall: Pitfall| judgement.metrics.iter().any(|it| it.pitfalls.contains(&pitfall));
    if autoscaler.scaled_object.is_some() {
        return Err("KEDA owns it; change the ScaledObject, with a metrics-api trigger on a total as in examples/keda.yaml".to_owned());
    }
    if autoscaler.workload.as_ref().is_err_and(|it| it.stops_controller) {
        return Err("its workload has to be known first".to_owned());
    }
    let becomes_stock: bool = has(Pitfall::BehindAgent);
    let mut rewriter = Rewriter {
        autoscaler,
        surroundings,
        is_federated: autoscaler.is_federated() && !becomes_stock,
        cautions: Vec::new(),
    };
    let mut entries: Vec<Value> = Vec::new();
    for (position, (want, metric)) in autoscaler.wants.iter().zip(&judgement.metrics).enumerate() {
        let is_unserved: bool = want.source == "External" && !surroundings.has_external_api;
        let is_curable =
            |it: &Pitfall| it.severity() >= Severity::Unsafe && *it != Pitfall::Duplicated;
        let observed = surroundings.answers.get(position).and_then(|it| it.as_ref().ok());
        entries.push(
            match becomes_stock || is_unserved || metric.pitfalls.iter().any(is_curable) {
                true => rewriter
                    .entry(want, &metric.pitfalls, observed)
                    .map_err(|why| format!("{}: {why}", want.title()))?,
                false => want.entry.clone(),
            },
        );
    }
    if !becomes_stock && entries.iter().eq(autoscaler.wants.iter().map(|it| &it.entry)) {
        return Err("no change to the autoscaler mends this".to_owned());
    }
    let Rewriter { is_federated, mut cautions, .. } = rewriter;
    if becomes_stock {
        cautions.push("delete the FederatedHPA first, and switch on the control plane's horizontalpodautoscaling controller".to_owned());
    }
    if let Ok(workload) = &autoscaler.workload
        && workload.placement.duplicates.is_some()
        && !is_federated
    {
        cautions.push(Pitfall::Duplicated.describe(workload));
    }
    let (old, mut spec) = (&autoscaler.object["metadata"], autoscaler.object["spec"].clone());
    spec.as_object_mut().ok_or("it has no spec")?.insert("metrics".to_owned(), entries.into());
    let annotations = old["annotations"].as_object().into_iter().flatten();
    let annotations: Vec<(String, Value)> = annotations
        .filter(|(key, _)| *key != LAST_APPLIED)
        .map(|(key, it)| (key.clone(), it.clone()))
        .collect();
    let annotations: Option<Value> =
        (!annotations.is_empty()).then(|| annotations.into_iter().collect());
    let metadata = json!({"name": old["name"], "namespace": old["namespace"], "labels": old["labels"], "annotations": annotations});
    let (api_version, kind): (&str, &str) = match is_federated {
        true => ("autoscaling.karmada.io/v1alpha1", "FederatedHPA"),
        false => ("autoscaling/v2", "HorizontalPodAutoscaler"),
    };
    let manifest =
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
    Ok(Suggestion { manifest: without_nulls(manifest), cautions })
}

struct Rewriter<'a> {
    autoscaler: &'a Autoscaler,
    surroundings: &'a Surroundings<'a>,
    /// Of the result.
    is_federated: bool,
    cautions: Vec<String>,
}

impl Rewriter<'_> {
    fn entry(
        &mut self,
        want: &Want,
        pitfalls: &[Pitfall],
        observed: Option<&Observed>,
    ) -> Result<Value, String> {
        let (name, amount, own) =
            (&want.name, &want.target.text, &want.spec()["metric"]["selector"]);
        if amount.is_empty() {
            return Err("its target has no amount".to_owned());
        }
        let is_sum: bool = observed.and_then(|it| it.origin.as_ref()).is_none_or(|it| it.is_sum);
        if want.target.kind == TargetType::Value {
            if want.source == "Object" && !want.is_derived() && !is_sum {
                return Err("a latency or a ratio says nothing of the replicas without Pod objects; scale on a count or a rate, or use FederatedHPA".to_owned());
            }
            self.cautions.push(format!(
                "the target of {name} now means one replica for each {amount}; that suits a count or a rate, and not a latency or a ratio"
            ));
        }
        let of_pods: bool = want.source == "Pods"
            || self.surroundings.pod_metrics.contains(name)
                && want.source == "Object"
                && !self.is_federated;
        let (name, selector): (String, Value) = match want.source.as_str() {
            _ if want.is_usage() => {
                let suffix: &str =
                    if want.target.kind == TargetType::Utilization { "-utilization" } else { "" };
                let container = want.container().map(|it| format!("{CONTAINER_KEY}={it}"));
                (format!("{TOTAL}{name}{suffix}"), self.own_pods(container)?)
            }
            _ if name.starts_with(TOTAL) => {
                let text: String = selector_text(own);
                let ours = text
                    .split(',')
                    .filter(|it| it.starts_with("fleet-metrics/") && it.contains('='));
                let is_workloads: bool = pitfalls.contains(&Pitfall::NoPodMatches)
                    || want.source == "Pods" && own.is_null();
                (
                    name.clone(),
                    if is_workloads {
                        self.own_pods(ours.map(str::to_owned))?
                    } else {
                        own.clone()
                    },
                )
            }
            _ if name.starts_with(EXTERNAL) => (name.clone(), own.clone()),
            "External" if self.is_federated || !self.surroundings.has_external_api => {
                (format!("{EXTERNAL}{name}"), own.clone())
            }
            _ if of_pods && selector_text(own).is_empty() => {
                (format!("{TOTAL}{name}"), self.own_pods(None)?)
            }
            "Pods" => {
                return Err("a total adds all of a pod's series, so it cannot keep this selector; give the series a name of their own, with a Prometheus query or an adapter's rule".to_owned());
            }
            source => {
                if pitfalls.contains(&Pitfall::ShrinkingSum) {
                    self.cautions.push(format!("{name} still shrinks when a member turns not Ready; its pods have no such metric to add up"));
                }
                let mut spec: Value = want.spec().clone();
                spec["target"] = average(amount);
                return Ok(json!({"type": source, source_key(source): spec}));
            }
        };
        let metric: Value = json!({"name": name, "selector": selector});
        let namespace: Value =
            json!({"apiVersion": "v1", "kind": "Namespace", "name": self.autoscaler.namespace()});
        Ok(match self.is_federated {
            true => json!({"type": "Pods", "pods": {"metric": metric, "target": average(amount)}}),
            false => {
                json!({"type": "Object", "object": {"describedObject": namespace, "metric": metric, "target": average(amount)}})
            }
        })
    }

    /// The workload's selector with `more` terms, as a `LabelSelector` object.
    fn own_pods(&self, more: impl IntoIterator<Item = String>) -> Result<Value, String> {
        let workload = self.autoscaler.workload.as_ref().map_err(|it| it.cause.clone())?;
        let terms: Vec<String> = [workload.selector.clone()].into_iter().chain(more).collect();
        let selector: Selector =
            terms.join(",").parse().map_err(|cause| format!("the workload's selector: {cause}"))?;
        let (mut labels, mut expressions): (Value, Vec<Value>) = Default::default();
        for (key, test) in selector.tests() {
            let (operator, values): (&str, Option<&Vec<String>>) = match test {
                Test::In(values) if values.len() == 1 => {
                    labels[key] = values[0].as_str().into();
                    continue;
                }
                Test::In(values) => ("In", Some(values)),
                Test::NotIn(values) => ("NotIn", Some(values)),
                Test::Exists => ("Exists", None),
                Test::Absent => ("DoesNotExist", None),
                Test::Above(_) | Test::Below(_) => {
                    return Err("the workload's selector uses < or >".to_owned());
                }
            };
            expressions.push(json!({"key": key, "operator": operator, "values": values}));
        }
        Ok(
            json!({"matchLabels": labels, "matchExpressions": Some(expressions).filter(|it| !it.is_empty())}),
        )
    }
}

fn average(amount: &str) -> Value {
    json!({"type": "AverageValue", "averageValue": amount})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::autoscaler::fixtures::autoscaler;
    use crate::autoscaler::judgement::judge;
    use crate::autoscaler::pitfalls::pitfalls;
    use crate::autoscaler::spec::AutoscalerKind;

    fn suggested(it: &Autoscaler) -> Result<Suggestion, String> {
        let pod_metrics = &["qps".to_owned()];
        suggest(
            it,
            &judge(it, &[]),
            &Surroundings { answers: &[], pod_metrics, has_external_api: false },
        )
    }

    #[test]
    fn each_suggestion_is_free_of_pitfalls() {
        for (text, expected) in [
            (
                "hpa: Resource cpu Utilization",
                "Object Namespace/shop fleet-total:cpu-utilization app=web",
            ),
            (
                "hpa: Resource memory AverageValue",
                "Object Namespace/shop fleet-total:memory app=web",
            ),
            (
                "hpa: ContainerResource cpu AverageValue",
                "Object Namespace/shop fleet-total:cpu app=web,fleet-metrics/container=app",
            ),
            ("hpa: Pods other AverageValue", "Object Namespace/shop fleet-total:other app=web"),
            ("hpa: Object qps Value", "Object Namespace/shop fleet-total:qps app=web"),
            ("hpa: External queue Value", "Object Namespace/shop external:queue "),
            ("fhpa: External queue AverageValue", "Pods external:queue "),
            ("fhpa: Object fleet-total:cpu AverageValue", "Pods fleet-total:cpu "),
            (
                "fhpa agent: Pods fleet-total:cpu AverageValue",
                "Object Namespace/shop fleet-total:cpu app=web",
            ),
        ] {
            let mut it = autoscaler(text);
            let manifest = suggested(&it).unwrap().manifest;
            assert_eq!(manifest["metadata"], json!({"name": "web", "namespace": "shop"}));
            let want = Want::new(
                "shop",
                manifest["spec"]["metrics"][0].clone(),
                Ok(""),
                Ok(String::new()),
            );
            assert_eq!(
                format!("{} {}", want.title(), selector_text(&want.spec()["metric"]["selector"])),
                expected
            );
            it.kind = AutoscalerKind::named(manifest["kind"].as_str().unwrap()).unwrap();
            assert_eq!(
                (pitfalls(&it, &want, None), want.target.shown()),
                (
                    vec![],
                    if expected.contains("utilization") { "50%" } else { "50 a pod" }.to_owned()
                ),
                "{text}"
            );
        }
    }

    #[test]
    fn where_there_is_none_it_says_why() {
        let mut selective = autoscaler("hpa: Pods qps AverageValue");
        selective.wants[0].entry["pods"]["metric"]["selector"] =
            json!({"matchLabels": {"verb": "get"}});
        for (it, why) in [
            (selective, "cannot keep this selector"),
            (autoscaler("hpa duplicated: Object fleet-total:cpu AverageValue"), "no change"),
            (autoscaler("hpa: Object hits AverageValue"), "no change"),
        ] {
            assert!(suggested(&it).err().unwrap().contains(why), "{why}");
        }
    }
}
