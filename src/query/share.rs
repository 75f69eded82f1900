//! One member's part of a value of the whole fleet, for an autoscaler that runs inside that member.

use std::sync::Arc;

use super::request::FleetQuery;
use super::steps::{Detail, MemberRow, Step, Verdict};
use super::warnings::SEE_CLUSTERS;
use crate::cluster::duplicates::{Kinship, suspects};
use crate::cluster::registry::{Listed, Registry};
use crate::config::Policy;
use crate::member::Member;
use crate::member::index::Coverage;
use crate::model::quantity::Quantity;
use crate::model::value::Reading;

pub const SHARE_PREFIX: &str = "fleet-share:";
/// The other inventories never call a member not Ready.
const WITH_HEALTH: [&str; 4] = ["karmada", "ocm", "rancher", "cluster-profile"];

pub struct Share {
    pub member: String,
    /// Its weight, that of the members before it, and that of all.
    weights: [i128; 3],
    warning: Option<String>,
    rule: Option<String>,
}

/// Whether we cannot even watch its pods, where nothing else would tell of its loss.
fn is_lost(listed: &Listed, member: &Member) -> bool {
    !WITH_HEALTH.contains(&listed.inventory)
        && member.context.health.is_failing()
        && member.indexes.pods.coverage() != Coverage::Live
}

impl Share {
    /// `None` if no inventory lists `name`.
    pub fn of(
        registry: &Registry,
        policy: Policy<'_>,
        asked: &FleetQuery,
        name: &str,
    ) -> Option<Self> {
        let own: &Listed = registry
            .find(name)
            .or_else(|| registry.listed.iter().find(|it| it.names().any(|own| own == name)))?;
        let is_allowed =
            |it: &&Listed| asked.clusters.admits(&it.name) && policy.includes(it.names());
        // A member that asks is alive, whatever we see of it.
        let counts = |it: &&Listed| {
            it.member().is_some_and(|member| it.name == own.name || !is_lost(it, member))
        };
        let mut among: Vec<&Listed> =
            registry.listed.iter().filter(is_allowed).filter(counts).collect();
        let mut counted_as: &str = &own.name;
        let members: Vec<&Arc<Member>> = among.iter().filter_map(|it| it.member()).collect();
        for mut pair in suspects(members.into_iter())
            .into_iter()
            .filter(|[a, b]| registry.duplicates.kinship(a, b, None) == Kinship::Same)
        {
            pair.sort_by_key(|it| it.name());
            among.retain(|it| it.name != pair[1].name());
            counted_as = if counted_as == pair[1].name() { pair[0].name() } else { counted_as };
        }
        // With only weightless members left, they have to take the load after all.
        let is_even: bool = among.iter().all(|it| policy.weight(it.names()) == 0);
        let weigh = |wanted: &dyn Fn(&str) -> bool| {
            let picked = among.iter().filter(|it| wanted(&it.name));
            picked
                .map(|it| if is_even { 1 } else { i128::from(policy.weight(it.names())) })
                .sum::<i128>()
        };
        let warning: Option<String> = among.iter().all(|it| it.name != counted_as).then(|| {
            let (cause, cure): (&str, &str) = match own.member() {
                Some(_) => (
                    "is left out by the rule or the selector",
                    "add it there if it should take load",
                ),
                None => ("is not Ready or is excluded", SEE_CLUSTERS),
            };
            format!("member {} {cause}, so its share is 0; {cure}", own.name)
        });
        let weights: [i128; 3] =
            [weigh(&|it| it == counted_as), weigh(&|it| it < counted_as), weigh(&|_| true)];
        Some(Self {
            member: own.name.clone(),
            weights,
            warning,
            rule: policy.rule.map(str::to_owned),
        })
    }

    pub fn apply(&self, whole: Reading, warnings: &mut Vec<String>, asked: &FleetQuery) -> Reading {
        let value = Quantity::from_nanos(part(whole.value.nanos(), self.weights));
        warnings.extend(self.warning.clone());
        if asked.explainer.detail != Detail::Trouble {
            let [own, _, all] = self.weights;
            let row = MemberRow {
                name: self.member.clone(),
                verdict: if self.warning.is_some() { Verdict::Absent } else { Verdict::Fresh },
                value: Some(value.to_string()),
                reason: Some(format!("its weight is {own} of {all}")),
                ..MemberRow::default()
            };
            asked.explainer.add(Step {
                subject: format!("share of {}", whole.value),
                rule: self.rule.clone(),
                merge: "divided among the Ready members".to_owned(),
                allows_partial: false,
                members: vec![row],
            });
        }
        Reading { value, ..whole }
    }
}

/// Each part ends where the next begins, so that rounding loses nothing.
fn part(whole: i128, [own, before, all]: [i128; 3]) -> i128 {
    let all: i128 = all.max(1);
    let up_to = |weight: i128| whole / all * weight + whole % all * weight / all;
    up_to(before + own) - up_to(before)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn the_parts_follow_the_weights_and_add_up(whole in prop_oneof![0..1_000_i128, any::<i128>()], weights in prop::collection::vec(1..=u32::MAX as i128, 1..9)) {
            let all: i128 = weights.iter().sum();
            let parts: Vec<i128> = (0..weights.len()).map(|at| part(whole, [weights[at], weights[..at].iter().sum(), all])).collect();
            prop_assert_eq!(parts.iter().sum::<i128>(), whole);
            for (part, weight) in parts.iter().zip(weights) {
                let exact = whole as f64 * weight as f64 / all as f64;
                prop_assert!((*part as f64 - exact).abs() <= 1.0 + exact.abs() * 1e-12);
            }
        }
    }
}
