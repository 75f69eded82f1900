//! Totals: one number for all matching pods of the fleet, for an autoscaler that sees no pods.

mod hold;
mod measure;
mod tally;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::fan_out::FleetQuery;
use super::roster::Lapse;
use super::shares::{Answer, QueryError};
use super::survey::Survey;
use super::trace::Asking;
use super::verdict::Verdict;
use crate::member::identity::hash;
use crate::model::query::Query;
use crate::model::value::Reading;
pub use hold::Holds;
use hold::{Doubt, Refusal};
pub use measure::{Measure, TOTAL_PREFIX, Total};

/// One total that is being answered.
pub struct Totalling<'a> {
    pub total: &'a Total,
    /// Limited to the members that the policy includes.
    pub asked: &'a FleetQuery,
    /// As the caller put it.
    pub asking: Asking<'a>,
    pub holds: &'a Holds,
}

impl Totalling<'_> {
    /// `key` stands for the total as its caller wrote it.
    pub fn answer(&self, key: u64, mut survey: Survey) -> Result<Answer<Reading>, QueryError> {
        let tally::Tallied { mut tally, warning, parts } =
            tally::tally(self.total, &survey, jiff::Timestamp::now().as_second())?;
        survey.shares.notes.extend(warning);
        for (name, lapse) in &self.asking.roster.lapses {
            let length: Duration = lapse.earlier + lapse.noticed.elapsed();
            if length < self.holds.max_hold
                && self.asked.clusters.admits(name)
                && may_hold_share(lapse, &survey.query)
            {
                let member: Arc<str> = name.as_str().into();
                tally.doubts.push((
                    hash(&member),
                    Doubt::NotReady { has_been_member: lapse.indexes.is_some() },
                ));
                survey.shares.add(&member, Verdict::Missing("it is not Ready".to_owned(), None));
            }
        }
        self.asked.trace.record_with(self.asking, &survey.shares, "sum over pods", |share| {
            parts.iter().find(|(member, _)| *member == share.member).map(|(_, part)| *part)
        });
        let allows_partial: bool = self.asking.policy.is_some_and(|policy| policy.allows_partial);
        let value: Reading = match self.holds.settle(key, &tally, Instant::now()) {
            Ok(value) => value,
            Err(refusal) if allows_partial && refusal != Refusal::NoSamples => tally.sum,
            Err(refusal) => return Err(explain(refusal, survey.shares.warnings())),
        };
        if value.value.nanos() != tally.sum.value.nanos() {
            let note = format!(
                "the total is kept from falling; the pods that count give {}",
                tally.sum.value
            );
            survey.shares.notes.push(note);
        }
        Ok(Answer { value, warnings: survey.shares.warnings() })
    }
}

fn may_hold_share(lapse: &Lapse, query: &Query) -> bool {
    let census = lapse.indexes.as_ref().map(|indexes| {
        indexes.pods.census(query.namespace.as_deref(), &query.pick, Instant::now())
    });
    lapse.scope.restrict(query).is_none() && !census.is_some_and(|census| census.rules_out())
}

fn explain(refusal: Refusal, warnings: Vec<String>) -> QueryError {
    let (problem, cure): (&str, &str) = match refusal {
        Refusal::UnknownShare => (
            "a member's share of the total is unknown",
            "mend it, or leave it out with fleet-metrics/cluster, a rule's `members` or `members.exclude`; one that is not Ready is left out after --max-hold",
        ),
        Refusal::HeldTooLong => (
            "the total has been held for longer than --max-hold",
            "mend that member, mark it not Ready, or accept a smaller value with a rule's `allowPartial`",
        ),
        Refusal::NoSamples => (
            "no matching pod has a usable sample",
            "wait until one is Ready and sampled, or check the metric's name and the members' adapters",
        ),
    };
    let causes: String = warnings.iter().map(|warning| format!("; {warning}")).collect();
    QueryError::Unavailable(format!("{problem}{causes}; {cure}"))
}
