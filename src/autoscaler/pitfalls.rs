//! The set-ups that `docs/autoscaling.md` calls impossible or unsafe.

use super::spec::{Autoscaler, AutoscalerKind, Want};

#[derive(Debug, PartialEq, Eq)]
pub enum Pitfall {
    /// The autoscaler cannot use the metric, whatever its value.
    Impossible(&'static str),
    Unsafe(&'static str),
    /// It is right on a healthy day, and follows the load poorly in one kind of outage.
    Limited(&'static str),
}

/// `has_agents` says whether the fleet has members that Karmada cannot dial.
pub fn pitfall(autoscaler: &Autoscaler, want: &Want, has_agents: bool) -> Option<Pitfall> {
    let (source, is_average): (&str, bool) = (&want.source, want.target_type == "AverageValue");
    let needs_pods: bool = !matches!(source, "Object" | "External") || !is_average;
    Some(match (autoscaler.kind, source) {
        (AutoscalerKind::Federated, "External") => Pitfall::Impossible(
            "FederatedHPA rejects External metrics; ask for external:NAME as a Pods metric",
        ),
        (AutoscalerKind::Federated, "Object") if want.is_derived() => Pitfall::Unsafe(
            "this value stays the same when a member is lost, and FederatedHPA then asks for far too many replicas; use a Pods or Resource metric",
        ),
        (AutoscalerKind::Federated, "Object") if is_average && has_agents => Pitfall::Unsafe(
            "FederatedHPA cannot see the replicas of a member behind an agent, and asks for too many if it has any; use the stock autoscaler on a total",
        ),
        (AutoscalerKind::Federated, "Object") if is_average => Pitfall::Limited(
            "when a member is lost and its traffic moves, FederatedHPA asks for several times the replicas that are needed; a fleet-total: as a Pods metric avoids that",
        ),
        (AutoscalerKind::Federated, "Resource" | "ContainerResource" | "Pods")
            if !want.is_derived() =>
        {
            Pitfall::Limited(
                "while a member's metrics fail, FederatedHPA counts its pods as idle and scales up late; a fleet-total: as a Pods metric avoids that",
            )
        }
        (AutoscalerKind::Stock, _) if needs_pods && autoscaler.sees_pods == Some(false) => {
            Pitfall::Impossible(
                "it needs Pod objects, and its cluster has none of this workload; use a fleet-total: metric with an AverageValue target",
            )
        }
        (AutoscalerKind::Stock, "Object") if !want.is_derived() && autoscaler.member.is_none() => {
            Pitfall::Unsafe(
                "this sum shrinks when a member turns not Ready, which scales the workload down; a fleet-total: of the pods' own metric does not",
            )
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_of_the_guide() {
        use AutoscalerKind::{Federated, Stock};
        for (kind, sees_pods, has_agents, metric, expected) in [
            (Federated, None, false, "Resource cpu Utilization", "limited"),
            (Federated, None, false, "Pods external:queue AverageValue", "fine"),
            (Federated, None, false, "Pods fleet-total:cpu AverageValue", "fine"),
            (Federated, None, false, "Object hits AverageValue", "limited"),
            (Federated, None, true, "Object hits AverageValue", "unsafe"),
            (Federated, None, false, "Object external:queue AverageValue", "unsafe"),
            (Federated, None, false, "Object fleet-total:cpu AverageValue", "unsafe"),
            (Federated, None, false, "External queue AverageValue", "impossible"),
            (Stock, Some(false), false, "Resource cpu Utilization", "impossible"),
            (Stock, Some(false), false, "Pods qps AverageValue", "impossible"),
            (Stock, Some(false), false, "Object fleet-total:cpu Value", "impossible"),
            (Stock, Some(true), false, "Pods qps AverageValue", "fine"),
            (Stock, None, false, "Pods qps AverageValue", "fine"),
            (Stock, Some(false), true, "Object fleet-total:cpu AverageValue", "fine"),
            (Stock, Some(false), false, "External queue AverageValue", "fine"),
            (Stock, Some(false), false, "Object hits AverageValue", "unsafe"),
        ] {
            let mut words = metric.split(' ').map(str::to_owned);
            let [source, name, target_type] = [(); 3].map(|()| words.next().unwrap());
            let (text, path) = (String::new, Ok(String::new()));
            let want = Want { source, name, target_type, metric: text(), target: text(), path };
            let autoscaler = Autoscaler {
                kind,
                member: None,
                namespace: text(),
                name: text(),
                sees_pods,
                has_status: true,
                wants: Vec::new(),
            };
            let found = match pitfall(&autoscaler, &want, has_agents) {
                Some(Pitfall::Impossible(_)) => "impossible",
                Some(Pitfall::Unsafe(_)) => "unsafe",
                Some(Pitfall::Limited(_)) => "limited",
                None => "fine",
            };
            assert_eq!(found, expected, "{kind:?} {metric}");
        }
    }
}
