//! The fan-out: picks the members that a query concerns and collects what each has.

use std::sync::Arc;

use tokio::time::Instant;

use super::warnings::{Effect, Troubles};
use super::{Fleet, Question};
use crate::member::cache::{Lookup, Outcome, Plan, View};
use crate::member::index::{Census, Coverage};
use crate::member::{Member, Readings};

/// One member's part of an answer.
pub struct Share<T> {
    pub member: Arc<Member>,
    pub view: View<T>,
}

/// One query put to one member. A member limited to some namespaces gets one for each.
struct Ask<'a> {
    member: &'a Arc<Member>,
    plan: Arc<Plan>,
    census: Census,
}

impl Fleet {
    /// The shares come in member name order.
    pub(super) async fn gather<T: Readings>(
        &self,
        question: &Question,
        troubles: &mut Troubles,
    ) -> Vec<Share<T>> {
        let roster = self.roster.load_full();
        let whole = Arc::new(Plan::new(question.query.clone(), question.deadline));
        let arrived = Instant::now();
        // Every fetch is set going before any is waited for.
        let mut lookups: Vec<(Ask<'_>, Lookup<T>)> = Vec::new();
        for member in roster.members.iter().filter(|member| question.clusters.admits(member.name()))
        {
            let mut begin = |plan: &Arc<Plan>| {
                let census: Census = member.census(plan.query(), arrived);
                // An index that is out of date cannot rule a member out.
                if census.matching == 0 && census.coverage == Coverage::Live {
                    return troubles.note_voucher();
                }
                lookups.push((
                    Ask { member, plan: plan.clone(), census },
                    member.look_up::<T>(plan, census, arrived),
                ));
            };
            match member.scope().restrict(&question.query) {
                None => begin(&whole),
                Some(queries) => queries
                    .into_iter()
                    .for_each(|query| begin(&Arc::new(Plan::new(query, question.deadline)))),
            }
        }
        let mut outcomes: Vec<(Ask<'_>, Outcome<T>)> = Vec::with_capacity(lookups.len());
        for (ask, lookup) in lookups {
            let outcome: Outcome<T> = ask.finish(lookup, arrived).await;
            outcomes.push((ask, outcome));
        }
        drop_twins(&mut outcomes);
        troubles.note_unread(&roster.unread);
        let mut shares: Vec<Share<T>> = Vec::with_capacity(outcomes.len());
        for (Ask { member, plan, census }, Outcome { view, failure }) in outcomes {
            if let Some(failure) = failure {
                let effect: Effect = match &view {
                    Some(view) => Effect::Stale(view.asked_at.elapsed()),
                    None if plan.query().kind().is_none() && member.may_hold_share::<T>(&plan) => {
                        Effect::ShareMissing
                    }
                    None => Effect::LeftOut,
                };
                let is_concerned: bool =
                    census.matching > 0 || census.coverage == Coverage::Unknown;
                troubles.add(member.name(), crate::member::explain(&failure), effect, is_concerned);
            }
            if let Some(view) = view {
                troubles.note_answer();
                shares.push(Share { member: member.clone(), view });
            }
        }
        shares
    }
}

impl Ask<'_> {
    async fn finish<T: Readings>(&self, mut lookup: Lookup<T>, arrived: Instant) -> Outcome<T> {
        loop {
            let outcome: Option<Outcome<T>> = match lookup {
                Lookup::Ready(outcome) => Some(outcome),
                Lookup::Waiting(wait) => Box::pin(wait.finish(&self.plan)).await,
            };
            if let Some(outcome) = outcome {
                return outcome;
            }
            // Without an index the member is asked for exactly this query, so the loop ends.
            lookup = self.member.look_up::<T>(
                &self.plan,
                Census { coverage: Coverage::Unknown, ..self.census },
                arrived,
            );
        }
    }

    /// Whether this ask's answer contains all of the other's.
    fn covers(&self, other: &Self) -> bool {
        let namespace: &Option<String> = &self.plan.query().namespace;
        !Arc::ptr_eq(self.member, other.member)
            && self.member.identity().is_same(other.member.identity())
            && (namespace.is_none() || *namespace == other.plan.query().namespace)
    }
}

/// Counts a cluster that is listed twice only once. Both entries are asked, so that either can
/// stand in for the other, and because a new member's identity arrives with its first answer.
fn drop_twins<T>(outcomes: &mut Vec<(Ask<'_>, Outcome<T>)>) {
    let marks = outcomes
        .iter()
        .map(|(ask, _)| ask.member.identity())
        .flat_map(|identity| [identity.uid, identity.address]);
    let mut marks: Vec<u64> = marks.flatten().collect();
    marks.sort_unstable();
    if marks.windows(2).all(|pair| pair[0] != pair[1]) {
        return;
    }
    outcomes.sort_by_key(|(ask, outcome)| {
        (outcome.view.is_none(), ask.plan.query().namespace.is_some(), outcome.failure.is_some())
    });
    for candidate in std::mem::take(outcomes) {
        if !outcomes.iter().any(|(kept, _)| kept.covers(&candidate.0)) {
            outcomes.push(candidate);
        }
    }
    outcomes.sort_by_key(|(ask, _)| ask.member.name());
}
