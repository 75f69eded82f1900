//! The set-ups in which an autoscaler cannot work, or scales wrongly on right numbers.

use serde::Serialize;

use super::observation::Observed;
use super::spec::{Autoscaler, ScaleTarget};
use super::want::{TOTAL, TargetType, Want};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    #[default]
    Ok,
    Flagged,
    Unsafe,
    Lacking,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pitfall {
    ExternalInFederated,
    MistypedTarget,
    NeedsPods,
    NoPodMatches,
    Duplicated,
    BehindAgent,
    ValueOnSum,
    ConstantObject,
    ShrinkingSum,
    OverscalesOnLoss,
    ScalesUpLate,
}

impl Pitfall {
    pub fn severity(self) -> Severity {
        match self {
            Self::ExternalInFederated
            | Self::MistypedTarget
            | Self::NeedsPods
            | Self::NoPodMatches => Severity::Lacking,
            // These are right on a healthy day, and only follow one kind of outage poorly.
            Self::OverscalesOnLoss | Self::ScalesUpLate => Severity::Ok,
            _ => Severity::Unsafe,
        }
    }

    pub fn describe(self, workload: &ScaleTarget) -> String {
        match self {
            Self::ExternalInFederated => "FederatedHPA rejects External metrics; ask for external:NAME as a Pods metric".into(),
            Self::MistypedTarget => "the target lacks the field that its type names, so the controller rejects it".into(),
            Self::NeedsPods => "it needs Pod objects, and its cluster has none of this workload; use a fleet-total: metric with an AverageValue target".into(),
            Self::NoPodMatches => format!(
                "the metric's selector matches no pod, so the total is 0 whatever the load; the workload's selector is {}",
                workload.selector
            ),
            Self::Duplicated => {
                let members: usize = workload.placement.duplicates.unwrap_or(1);
                format!(
                    "Karmada runs all {} replicas in each of {members} members, which is {} pods; set replicaSchedulingType: Divided in the PropagationPolicy",
                    workload.replicas,
                    workload.replicas * members
                )
            }
            Self::BehindAgent => "FederatedHPA cannot see the replicas in a member behind an agent, and then asks for too many; use the stock autoscaler on a total".into(),
            Self::ValueOnSum => "a Value target is held against the sum over all members, which adding pods does not lower, so the replicas run to a limit; use AverageValue".into(),
            Self::ConstantObject => "this value stays the same when a member is lost, and FederatedHPA then asks for far too many replicas; ask for it as a Pods metric".into(),
            Self::ShrinkingSum => "this sum shrinks when a member turns not Ready, which scales the workload down; a fleet-total: of the pods' own metric does not".into(),
            Self::OverscalesOnLoss => "when a member is lost and its traffic moves, FederatedHPA asks for several times the replicas that are needed; a fleet-total: as a Pods metric avoids that".into(),
            Self::ScalesUpLate => "while a member's metrics fail, FederatedHPA counts its pods as idle and scales up late; a fleet-total: as a Pods metric avoids that".into(),
        }
    }
}

pub fn pitfalls(autoscaler: &Autoscaler, want: &Want, observed: Option<&Observed>) -> Vec<Pitfall> {
    let unknown = ScaleTarget::default();
    let workload: &ScaleTarget = autoscaler.workload.as_ref().unwrap_or(&unknown);
    let (is_federated, origin) =
        (autoscaler.is_federated(), observed.and_then(|it| it.origin.as_ref()));
    let (is_object, is_total) = (want.source == "Object", want.name.starts_with(TOTAL));
    let is_value: bool = want.target.kind == TargetType::Value && !want.is_of_pods();
    // The replicas come from dividing one number by the target.
    let is_divided: bool = !want.is_of_pods() && !is_value;
    let is_on_control_plane: bool = autoscaler.member.is_none();
    let cases: [(Pitfall, bool); 11] = [
        (Pitfall::ExternalInFederated, is_federated && want.source == "External"),
        (
            Pitfall::MistypedTarget,
            want.target.text.is_empty() || is_object && want.target.is_mistyped,
        ),
        (Pitfall::NeedsPods, !is_federated && !is_divided && workload.has_pods == Some(false)),
        (
            Pitfall::NoPodMatches,
            is_total && workload.running > 0 && origin.is_some_and(|it| it.is_nowhere),
        ),
        (Pitfall::Duplicated, is_divided && workload.placement.duplicates.is_some()),
        (Pitfall::BehindAgent, is_federated && !is_value && workload.placement.is_behind_agent),
        (
            Pitfall::ValueOnSum,
            is_value && (is_total || origin.is_some_and(|it| it.is_sum && it.members > 1)),
        ),
        (Pitfall::ConstantObject, is_federated && is_object && is_divided && want.is_derived()),
        (
            Pitfall::ShrinkingSum,
            !is_federated
                && is_object
                && !want.is_derived()
                && is_on_control_plane
                && origin.is_none_or(|it| it.is_sum),
        ),
        (Pitfall::OverscalesOnLoss, is_federated && is_object && is_divided && !want.is_derived()),
        (Pitfall::ScalesUpLate, is_federated && want.is_of_pods() && !want.is_derived()),
    ];
    let mut found: Vec<Pitfall> =
        cases.into_iter().filter(|case| case.1).map(|case| case.0).collect();
    // Advice for an outage can wait until it works on a healthy day.
    if found.iter().any(|it| it.severity() > Severity::Ok) {
        found.retain(|it| it.severity() > Severity::Ok);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::Pitfall::*;
    use super::*;
    use crate::autoscaler::fixtures::{autoscaler, observed};

    #[test]
    fn the_table_of_the_guide() {
        for (text, expected) in [
            ("fhpa: Resource cpu Utilization", &[ScalesUpLate][..]),
            ("fhpa: Pods external:queue AverageValue", &[]),
            ("fhpa: Pods fleet-total:cpu AverageValue", &[]),
            ("fhpa: Object hits AverageValue", &[OverscalesOnLoss]),
            ("fhpa agent: Object hits AverageValue", &[BehindAgent]),
            ("fhpa agent: Resource cpu Utilization", &[BehindAgent]),
            ("fhpa: Object external:queue AverageValue", &[ConstantObject]),
            ("fhpa: Object fleet-total:cpu AverageValue", &[ConstantObject]),
            ("fhpa: Object hits Value", &[ValueOnSum]),
            ("fhpa: External queue AverageValue", &[ExternalInFederated]),
            ("fhpa duplicated: Pods fleet-total:cpu AverageValue", &[]),
            ("hpa: Resource cpu Utilization", &[NeedsPods]),
            ("hpa: Pods qps AverageValue", &[NeedsPods]),
            ("hpa: Object fleet-total:cpu Value", &[NeedsPods, ValueOnSum]),
            ("hpa pods: Pods qps AverageValue", &[]),
            ("hpa agent: Object fleet-total:cpu AverageValue", &[]),
            ("hpa duplicated: Object fleet-total:cpu AverageValue", &[Duplicated]),
            ("hpa: External queue AverageValue", &[]),
            ("hpa: Object hits AverageValue", &[ShrinkingSum]),
        ] {
            let it = autoscaler(text);
            assert_eq!(pitfalls(&it, &it.wants[0], Some(&observed(&[1.0]))), expected, "{text}");
        }
    }
}
