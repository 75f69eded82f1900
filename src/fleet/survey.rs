//! A fan-out that also brings the pods themselves, for answers that depend on their state.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::delegates::Delegation;
use super::fan_out::{FleetQuery, add_once, circumstances};
use super::roster::Roster;
use super::shares::{Share, Shares};
use super::twins::Judged;
use super::verdict::{Absence, Circumstances, Verdict, judge};
use crate::member::cache::Keys;
use crate::member::evidence::{Evidence, View};
use crate::member::index::{Census, Coverage};
use crate::member::{Asked, Member};
use crate::model::failure::Failure;
use crate::model::pod::{PodDetails, Stage};
use crate::model::query::{Pick, Query};
use crate::remote::Remote;

type Pods = Vec<Arc<PodDetails>>;

/// What is to be found out about the pods that a query picks.
pub struct Surveyor<'a> {
    pub roster: &'a Roster,
    pub asked: &'a FleetQuery,
    pub delegation: Option<Delegation>,
    /// Whether the query's readings are needed, or the pods alone.
    pub wants_readings: bool,
}

pub struct Survey {
    pub shares: Shares,
    /// What the members were asked.
    pub query: Query,
    /// By member, those that have not ended.
    pods: HashMap<Arc<str>, Pods>,
}

impl Survey {
    /// The share of each cluster that could be read, with its pods.
    pub fn readable(&self) -> impl Iterator<Item = (&Share, &[Arc<PodDetails>])> {
        let shares = self.shares.list.iter();
        shares.filter_map(|share| Some((share, self.pods.get(&share.member)?.as_slice())))
    }
}

impl Surveyor<'_> {
    pub async fn run(&self) -> Survey {
        let (Self { roster, asked, .. }, arrived) = (self, Instant::now());
        // Delegates have other labels than the proxies that the query picks.
        let pick: Pick =
            if self.delegation.is_some() { Pick::All } else { asked.query.pick.clone() };
        let keys = Keys::new(Query { pick, ..asked.query.clone() });
        let query: &Query = keys.query();
        let mut shares = Shares { unread: roster.unread_warnings(), ..Shares::default() };
        let mut visits = Vec::new();
        for remote in roster.listed.iter().filter_map(|listed| listed.remote.as_ref().ok()) {
            let member: &Member = &remote.member;
            if !asked.clusters.admits(member.name()) || member.scope.restrict(query).is_some() {
                continue;
            }
            match member.indexes.pods.census(query.namespace.as_deref(), &query.pick, arrived) {
                Census { matching: 0, coverage: Coverage::Live, .. } => shares.has_voucher = true,
                census => visits.push(self.visit(remote, &keys, census, arrived)),
            }
        }
        let (mut judged, mut pods): (Vec<Judged>, HashMap<Arc<str>, Pods>) = Default::default();
        for (member, verdict, found) in join_all(visits).await {
            pods.extend(found.map(|found| (member.context.name.clone(), found)));
            judged.push(Judged { member, namespace: query.namespace.clone(), verdict });
        }
        add_once(roster, asked, arrived, judged, &mut shares).await;
        if let Some(delegation) = &self.delegation {
            pods.retain(|name, _| shares.list.iter().any(|share| share.member == *name));
            delegation.drop_losers(roster, &mut pods);
        }
        Survey { shares, query: query.clone(), pods }
    }

    async fn visit(
        &self,
        remote: &Remote,
        keys: &Keys,
        census: Census,
        arrived: Instant,
    ) -> (Arc<Member>, Verdict, Option<Pods>) {
        let (member, deadline): (&Arc<Member>, Instant) = (&remote.member, self.asked.deadline);
        let namespace: &str = keys.query().namespace.as_deref().unwrap_or_default();
        let until: Instant = deadline.min(arrived + member.context.settings.member_timeout);
        let pods = timeout_at(until, remote.pod_details(namespace, |pod| self.is_wanted(pod)));
        let evidence = async {
            match self.wants_readings.then(|| member.ask(keys, arrived, deadline))? {
                Asked::Known(evidence) => Some(evidence),
                Asked::Pending(evidence) => Some(evidence.await),
            }
        };
        let (pods, evidence) = tokio::join!(pods, evidence);
        let pods: Result<Pods, Failure> = pods.unwrap_or(Err(Failure::Timeout));
        let mut circumstances = circumstances(self.roster, member, keys.query(), Instant::now());
        circumstances.has_route |= member.sources.is_reached();
        let verdict: Verdict = judge_with_pods(pods.as_deref(), evidence, census, circumstances);
        let is_readable: bool = matches!(verdict, Verdict::Absent(_)) || verdict.view().is_some();
        (member.clone(), verdict, pods.ok().filter(|_| is_readable))
    }

    fn is_wanted(&self, pod: &PodDetails) -> bool {
        let pick: &Pick = &self.asked.query.pick;
        pod.stage != Stage::Ended
            && match &self.delegation {
                Some(delegation) => delegation.works_for(pick, &pod.name, &pod.labels),
                None => pick.admits(&pod.name, &pod.labels),
            }
    }
}

/// The pods settle whether a member holds a share, which [`judge`] alone has to presume.
fn judge_with_pods(
    pods: Result<&[Arc<PodDetails>], &Failure>,
    evidence: Option<Evidence>,
    census: Census,
    circumstances: Circumstances,
) -> Verdict {
    match (pods, evidence) {
        (Err(failure), _) if !circumstances.has_route => Verdict::NoRoute(failure.for_callers()),
        (Err(failure), _) if census.rules_out() => Verdict::LeftOut(failure.for_callers()),
        (Err(failure), _) => {
            Verdict::Missing(format!("its pods cannot be listed: {}", failure.for_callers()), None)
        }
        (Ok([]), _) => Verdict::Absent(Absence::NoObjects),
        (Ok(_), None) => Verdict::Fresh(View {
            readings: Arc::default(),
            rows: Vec::new(),
            gaps: Vec::new(),
            sent_at: circumstances.now,
        }),
        (Ok(_), Some(evidence)) => match judge(evidence, circumstances) {
            Verdict::LeftOut(cause) | Verdict::NoRoute(cause) => Verdict::Missing(cause, None),
            verdict => verdict,
        },
    }
}
