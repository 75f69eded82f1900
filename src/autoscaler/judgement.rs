//! Whether an autoscaler is doing the right thing.

use serde_json::Value;

use super::observation::{Observed, needed};
use super::pitfalls::{Pitfall, Severity, pitfalls};
use super::spec::{Autoscaler, AutoscalerKind, ScaleTarget, Unreadable};
use crate::client::objects::text_at;

const BACK_OFF: &str = "its metrics answer now, but FederatedHPA pauses for up to 1,000 s after errors; any change to its spec wakes it";

pub type Note = (Severity, String);

pub struct Judgement {
    /// The replicas that the load needs, within the autoscaler's bounds.
    pub needed: Option<usize>,
    /// What concerns all its metrics.
    pub notes: Vec<Note>,
    pub metrics: Vec<MetricJudgement>,
}

pub struct MetricJudgement {
    /// In the target's unit.
    pub current: Option<String>,
    pub replicas: Option<usize>,
    pub pitfalls: Vec<Pitfall>,
    pub notes: Vec<Note>,
}

impl Judgement {
    /// The notes on the metric at that position.
    pub fn notes_on(&self, position: usize) -> impl Iterator<Item = &Note> {
        self.metrics[position].notes.iter().chain(&self.notes)
    }

    pub fn all_notes(&self) -> impl Iterator<Item = &Note> {
        self.metrics.iter().flat_map(|it| &it.notes).chain(&self.notes)
    }
}

pub fn severity<'a>(notes: impl Iterator<Item = &'a Note>) -> Severity {
    notes.map(|note| note.0).max().unwrap_or_default()
}

/// `answers` has one for each metric, or none at all for a manifest that is not applied.
pub fn judge(autoscaler: &Autoscaler, answers: &[Result<Observed, String>]) -> Judgement {
    let (workload, unknown) = (autoscaler.workload.as_ref().ok(), ScaleTarget::default());
    let mut metrics: Vec<MetricJudgement> = Vec::new();
    for (position, want) in autoscaler.wants.iter().enumerate() {
        let answer = answers.get(position).map(Result::as_ref);
        let observed: Option<&Observed> = answer.and_then(Result::ok);
        let pitfalls: Vec<Pitfall> = pitfalls(autoscaler, want, observed);
        // A workload at zero has no pods, and needs no warning of that.
        let is_at_rest = |it: &Observed| {
            workload.is_some_and(|it| it.replicas == 0)
                && it.origin.as_ref().is_some_and(|it| it.is_nowhere)
        };
        let warnings =
            observed.filter(|it| !is_at_rest(it)).into_iter().flat_map(|it| &it.warnings);
        let mut notes: Vec<Note> = warnings.map(|it| (Severity::Flagged, it.clone())).collect();
        notes.extend(answer.and_then(Result::err).map(|cause| (Severity::Lacking, cause.clone())));
        notes.extend(
            pitfalls.iter().map(|it| (it.severity(), it.describe(workload.unwrap_or(&unknown)))),
        );
        let is_meaningful: bool = !pitfalls.contains(&Pitfall::NoPodMatches);
        metrics.push(MetricJudgement {
            current: observed
                .and_then(|it| it.current(want, workload))
                .map(|it| want.target.in_unit(it)),
            replicas: observed
                .filter(|_| is_meaningful)
                .and_then(|it| it.replicas(autoscaler, want)),
            pitfalls,
            notes,
        });
    }
    let of_metrics: Vec<Option<usize>> = metrics.iter().map(|it| it.replicas).collect();
    let (needed, mut notes) = (needed(autoscaler, &of_metrics), Vec::new());
    if !answers.is_empty() {
        notes = conditions(autoscaler, needed);
        let is_stopped: bool = severity(notes.iter()) == Severity::Lacking;
        if is_stopped
            && autoscaler.is_federated()
            && needed.is_some()
            && answers.iter().all(Result::is_ok)
        {
            notes.push((Severity::Lacking, BACK_OFF.to_owned()));
        }
    }
    match &autoscaler.workload {
        Ok(workload) => {
            notes.extend(shortfalls(autoscaler, workload, of_metrics.into_iter().flatten().max()))
        }
        Err(Unreadable { cause, stops_controller }) => {
            let is_new: bool = metrics.iter().flat_map(|it| &it.notes).all(|note| note.1 != *cause);
            let severity: Severity =
                if *stops_controller { Severity::Lacking } else { Severity::Flagged };
            notes.extend(is_new.then(|| (severity, cause.clone())));
        }
    }
    Judgement { needed, notes, metrics }
}

/// What the controller and KEDA report themselves.
fn conditions(autoscaler: &Autoscaler, needed: Option<usize>) -> Vec<Note> {
    let listed =
        |object: &Value| object["status"]["conditions"].as_array().cloned().unwrap_or_default();
    let own: Vec<Value> = listed(&autoscaler.object);
    let of_keda: Vec<Value> = autoscaler.scaled_object.iter().flat_map(listed).collect();
    let mut notes: Vec<Note> = Vec::new();
    for condition in own.iter().chain(&of_keda) {
        let [kind, status, reason, message] =
            ["/type", "/status", "/reason", "/message"].map(|field| text_at(condition, field));
        let severity: Severity = match (kind, status, reason) {
            // At zero replicas it is KEDA that decides.
            ("ScalingActive", "False", "ScalingDisabled")
                if !of_keda.is_empty() && needed.is_none_or(|it| it == 0) =>
            {
                continue;
            }
            ("ScalingActive", "False", "ScalingDisabled") | ("Fallback" | "Paused", "True", _) => {
                Severity::Flagged
            }
            ("AbleToScale" | "ScalingActive" | "Ready", "False", _) => Severity::Lacking,
            _ => continue,
        };
        let since: String = condition["lastTransitionTime"]
            .as_str()
            .iter()
            .map(|at| format!(" since {at}"))
            .collect();
        notes.push((
            severity,
            format!("its controller reports {kind}={status}{since}: {reason}: {message}"),
        ));
    }
    if own.is_empty() {
        let cause: &str = match autoscaler.kind {
            AutoscalerKind::Stock => {
                "no controller has looked at it; Karmada's installers leave horizontalpodautoscaling off"
            }
            AutoscalerKind::Federated => {
                "no controller has looked at it; check karmada-controller-manager"
            }
            AutoscalerKind::ScaledObject => {
                "KEDA has made no HorizontalPodAutoscaler for it; check KEDA's operator"
            }
        };
        notes.push((Severity::Flagged, cause.to_owned()));
    }
    notes
}

/// `wanted` is what the metrics ask for, before the bounds.
fn shortfalls(autoscaler: &Autoscaler, workload: &ScaleTarget, wanted: Option<usize>) -> Vec<Note> {
    let (replicas, limit) = (workload.replicas, autoscaler.bounds().1);
    let stranded = workload.placement.stranded.iter().map(|(member, count)| {
        format!("{count} of its replicas are stranded in {member}, which is not Ready; move them with Karmada's failover or a WorkloadRebalancer")
    });
    let behind: Option<String> =
        wanted.filter(|it| *it > replicas).map(|wanted| match wanted > limit {
            true => format!("the load needs {wanted} replicas, and maxReplicas allows {limit}"),
            false => format!("the load needs {wanted} replicas, and it has {replicas}"),
        });
    stranded.chain(behind).map(|text| (Severity::Flagged, text)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::autoscaler::fixtures::{autoscaler, observed};

    fn outcome(autoscaler: &Autoscaler, observed: Observed) -> (Severity, Option<usize>, String) {
        let judgement = judge(autoscaler, &[Ok(observed)]);
        let texts: Vec<&str> = judgement.all_notes().map(|it| &*it.1).collect();
        let shown =
            format!("{}; {}", judgement.metrics[0].current.as_deref().unwrap(), texts.join("; "));
        (severity(judgement.all_notes()), judgement.needed, shown)
    }

    #[test]
    fn it_tells_the_replicas_that_the_load_needs() {
        use Severity::*;
        for (text, values, severity, needed, part) in [
            ("hpa: Object fleet-total:cpu AverageValue", &[410.0][..], Ok, 8, "51.25 a pod"),
            ("hpa: Object fleet-total:cpu AverageValue", &[100.0], Ok, 2, "12.5 a pod"),
            (
                "hpa: Object fleet-total:cpu AverageValue",
                &[600.0],
                Flagged,
                12,
                "needs 12 replicas, and it has 8",
            ),
            (
                "hpa: Object fleet-total:cpu AverageValue",
                &[5e3],
                Flagged,
                40,
                "needs 100 replicas, and maxReplicas allows 40",
            ),
            (
                "hpa duplicated: Object fleet-total:cpu AverageValue",
                &[400.0],
                Unsafe,
                8,
                "which is 16 pods",
            ),
            ("hpa pods: Object latency Value", &[75.0], Unsafe, 12, "75; "),
            ("hpa pods: Resource cpu Utilization", &[0.83; 8], Flagged, 14, "83%"),
            ("hpa pods: Resource cpu Utilization", &[0.1; 4], Ok, 8, "10%"),
            ("fhpa agent: Resource cpu Utilization", &[0.75; 8], Unsafe, 12, "behind an agent"),
            (
                "fhpa stranded: Pods fleet-total:cpu AverageValue",
                &[100.0; 4],
                Flagged,
                16,
                "4 of its replicas are stranded in b",
            ),
            ("fhpa duplicated: Pods fleet-total:cpu AverageValue", &[25.0; 16], Ok, 4, "25 a pod"),
        ] {
            let found = outcome(&autoscaler(text), observed(values));
            assert!(
                (found.0, found.1) == (severity, Some(needed)) && found.2.contains(part),
                "{text}: {found:?}"
            );
        }
    }

    #[test]
    fn a_total_of_no_pods_says_nothing_of_the_load() {
        let mut nothing = observed(&[0.0]);
        nothing.origin.as_mut().unwrap().is_nowhere = true;
        let mut it = autoscaler("hpa: Object fleet-total:cpu AverageValue");
        let (severity, needed, text) = outcome(&it, nothing.clone());
        assert!(
            (severity, needed) == (Severity::Lacking, None) && text.contains("selector is app=web")
        );
        it.workload.as_mut().unwrap().running = 0;
        assert_eq!(outcome(&it, nothing).0, Severity::Ok);
    }

    #[test]
    fn the_controllers_conditions_are_believed_whatever_their_reason() {
        let mut it = autoscaler("fhpa: Pods fleet-total:cpu AverageValue");
        for (kind, status, reason, expected) in [
            ("ScalingActive", "False", "FailedGetPodsMetric", Severity::Lacking),
            ("AbleToScale", "False", "SomethingNew", Severity::Lacking),
            ("ScalingActive", "False", "ScalingDisabled", Severity::Flagged),
            ("ScalingLimited", "True", "TooFewReplicas", Severity::Ok),
        ] {
            it.object["status"]["conditions"] =
                json!([{"type": kind, "status": status, "reason": reason}]);
            let (severity, _, text) = outcome(&it, observed(&[50.0; 8]));
            assert_eq!(
                (severity, text.contains("1,000 s")),
                (expected, expected == Severity::Lacking),
                "{reason}"
            );
        }
    }

    #[test]
    fn keda_rests_at_zero_until_its_activation_value_is_passed() {
        let mut it = autoscaler("hpa: External queue AverageValue");
        it.object["status"]["conditions"] =
            json!([{"type": "ScalingActive", "status": "False", "reason": "ScalingDisabled"}]);
        it.scaled_object =
            Some(json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
        (it.wants[0].activation, it.workload) = (Some(5.0), Ok(ScaleTarget::default()));
        let found = [5.0, 6.0].map(|value| outcome(&it, observed(&[value]))).map(|it| (it.0, it.1));
        assert_eq!(found, [(Severity::Ok, Some(0)), (Severity::Flagged, Some(1))]);
    }
}
