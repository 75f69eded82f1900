//! Puts a query to the members that it concerns, all at once, and judges what each has.

use std::hash::Hash;
use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use tokio::time::Instant;

use super::config::Policy;
use super::roster::Roster;
use super::shares::Shares;
use super::trace::{Asking, Trace};
use super::twins::Judged;
use super::verdict::{Circumstances, judge};
use crate::member::cache::Keys;
use crate::member::evidence::{Evidence, Outcome};
use crate::member::identity::hash;
use crate::member::{Asked, Member};
use crate::model::failure::Failure;
use crate::model::query::{Kind, Query};
use crate::model::selector::ClusterFilter;

/// A query, with the members that it is put to and the time by which it must be answered.
#[derive(Clone, Debug)]
pub struct FleetQuery {
    pub query: Query,
    pub clusters: ClusterFilter,
    pub deadline: Instant,
    pub trace: Trace,
}

impl FleetQuery {
    /// Equal for two queries that ask the same, however they were spelt, and have an equal `more`.
    pub fn key(&self, more: impl Hash) -> u64 {
        hash((&self.query, &self.clusters, more))
    }

    pub(super) fn asking<'a>(
        &'a self,
        roster: &'a Roster,
        policy: Option<Policy<'a>>,
    ) -> Asking<'a> {
        Asking { roster, query: &self.query, clusters: &self.clusters, policy }
    }
}

pub async fn fan_out(roster: &Roster, asked: &FleetQuery) -> Shares {
    let FleetQuery { query, clusters, deadline, .. } = asked;
    // Most members have no pod in a given namespace, and need not even be looked at.
    let residents: Option<Arc<[Arc<Member>]>> = (query.namespace.as_deref())
        .filter(|_| query.kind() == Some(Kind::Pod) && clusters.admits_all())
        .map(|namespace| roster.directory.residents(namespace, &roster.members));
    let members: &[Arc<Member>] = residents.as_deref().unwrap_or(&roster.members);
    // A member that is limited to some namespaces is asked once for each.
    let mut restricted: Vec<(&Arc<Member>, Keys)> = Vec::new();
    let mut plain: Vec<&Arc<Member>> = Vec::with_capacity(members.len());
    for member in members.iter().filter(|member| clusters.admits(member.name())) {
        match member.scope.restrict(query) {
            Some(parts) => {
                restricted.extend(parts.into_iter().map(|part| (member, Keys::new(part))))
            }
            None => plain.push(member),
        }
    }
    let (whole, arrived) = (Keys::new(query.clone()), Instant::now());
    let targets = plain.into_iter().map(|member| (member, &whole));
    let targets = targets.chain(restricted.iter().map(|(member, keys)| (*member, keys)));
    let mut shares = Shares { unread: roster.unread_warnings(), ..Shares::default() };
    shares.has_voucher = members.len() < roster.members.len();
    let mut known: Vec<(&Arc<Member>, &Keys, Evidence)> = Vec::new();
    let mut pending: Vec<BoxFuture<'_, (&Arc<Member>, &Keys, Evidence)>> = Vec::new();
    for (member, keys) in targets.collect::<Vec<_>>() {
        match member.ask(keys, arrived, *deadline) {
            // Most members are, and need no judging.
            Asked::Known(Evidence { outcome: Outcome::RuledOut, .. }) => shares.has_voucher = true,
            Asked::Known(evidence) => known.push((member, keys, evidence)),
            Asked::Pending(wait) => {
                pending.push(Box::pin(async move { (member, keys, wait.await) }))
            }
        }
        if query.is_whole_cluster() {
            // Picking from a whole cluster takes long enough to keep other requests waiting.
            tokio::task::yield_now().await;
        }
    }
    known.extend(join_all(pending).await);
    shares.is_crowded =
        known.iter().any(|(.., it)| matches!(it.outcome, Outcome::Failed(Failure::Crowded)));
    let now = Instant::now();
    let judge_one = |(member, keys, evidence): (&Arc<Member>, &Keys, Evidence)| Judged {
        member: member.clone(),
        namespace: keys.query().namespace.clone(),
        verdict: judge(evidence, circumstances(roster, member, query, now)),
    };
    add_once(roster, asked, arrived, known.into_iter().map(judge_one).collect(), &mut shares).await;
    shares
}

pub fn circumstances(
    roster: &Roster,
    member: &Member,
    query: &Query,
    now: Instant,
) -> Circumstances {
    Circumstances {
        is_list: query.kind().is_some(),
        has_route: !roster.unrouted.contains(member.name()),
        max_stale: member.context.settings.max_stale,
        now,
    }
}

/// Adds the verdicts to `shares`, with one for a cluster that is listed twice.
pub async fn add_once(
    roster: &Roster,
    asked: &FleetQuery,
    arrived: Instant,
    mut judged: Vec<Judged>,
    shares: &mut Shares,
) {
    if let [first, _, ..] = &judged[..] {
        let until: Instant =
            asked.deadline.min(arrived + first.member.context.settings.member_timeout);
        let home: Option<&str> = asked.query.home_namespace();
        shares.notes = roster.twins.count_once(&mut judged, home, until).await;
    }
    judged.sort_by(|a, b| a.member.name().cmp(b.member.name()));
    judged.into_iter().for_each(|share| shares.add(&share.member.context.name, share.verdict));
}
