//! The fan-out: picks the members that a query concerns and collects what each has.

use std::sync::Arc;

use tokio::time::Instant;

use super::warnings::{Effect, Troubles};
use super::{Fleet, Question};
use crate::member::cache::{Lookup, Outcome, Plan, View};
use crate::member::index::Coverage;
use crate::member::{Member, Readings};

/// One member's part of an answer.
pub struct Share<T> {
    pub member: Arc<Member>,
    pub view: View<T>,
}

impl Fleet {
    /// The shares come in member name order.
    pub(super) async fn gather<T: Readings>(
        &self,
        question: &Question,
    ) -> (Vec<Share<T>>, Troubles) {
        let roster = self.roster.load_full();
        let plan = Plan::new(question.query.clone(), question.deadline);
        let arrived = Instant::now();
        // Every fetch is set going before any is waited for.
        let mut lookups = Vec::new();
        for member in roster.members.iter().filter(|member| question.clusters.admits(member.name()))
        {
            let census = member.census(plan.query(), arrived);
            // An index that is out of date cannot rule a member out.
            if census.matching > 0 || census.coverage != Coverage::Live {
                lookups.push((member, census, member.look_up::<T>(&plan, census, arrived)));
            }
        }
        let mut shares: Vec<Share<T>> = Vec::with_capacity(lookups.len());
        let mut troubles = Troubles::new(&roster.unread);
        troubles.note_vouchers(roster.members.len() - lookups.len());
        for (member, mut census, mut lookup) in lookups {
            let is_concerned: bool = census.matching > 0 || census.coverage == Coverage::Unknown;
            let Outcome { view, failure } = loop {
                let outcome: Option<Outcome<T>> = match lookup {
                    Lookup::Ready(outcome) => Some(outcome),
                    Lookup::Waiting(wait) => wait.finish(&plan).await,
                };
                match outcome {
                    Some(outcome) => break outcome,
                    // Without an index the member is asked for exactly this query, so this ends.
                    None => census.coverage = Coverage::Unknown,
                }
                lookup = member.look_up::<T>(&plan, census, arrived);
            };
            if let Some(failure) = failure {
                let effect: Effect = match &view {
                    Some(view) => Effect::Stale(view.asked_at.elapsed()),
                    None if plan.query().kind().is_none() && member.may_hold_share::<T>(&plan) => {
                        Effect::ShareMissing
                    }
                    None => Effect::LeftOut,
                };
                troubles.add(member.name(), failure.summary(), effect, is_concerned);
            }
            if let Some(view) = view {
                troubles.note_answer();
                shares.push(Share { member: member.clone(), view });
            }
        }
        (shares, troubles)
    }
}
