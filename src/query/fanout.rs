//! Puts a query to the members that it concerns, all at once, and gets one result from each.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, OptionFuture, join_all};
use tokio::time::{Instant, timeout_at};

use super::admiralty::AdmiraltyPods;
use super::duplicates::{self, Gathered};
use super::freshness;
use super::request::{FleetQuery, Refinement};
use super::result::{Circumstances, MemberResult, Reason, Results, View};
use super::steps::Detail;
use super::warnings::{SEE_CLUSTERS, name_members};
use crate::cluster::controller::Clusters;
use crate::cluster::registry::{Lapse, Listed, Registry, Stopped};
use crate::config::Policy;
use crate::member::cache::Keys;
use crate::member::context::Settings;
use crate::member::index::{Census, Coverage};
use crate::member::outcome::{Earlier, Outcome, Samples};
use crate::member::source::SourceKind;
use crate::member::{Asked, Member};
use crate::model::failure::Failure;
use crate::model::pod::{PodDetails, Stage};
use crate::model::query::{Kind, Pick, Query};
use crate::model::rule::ReadingRule;
use crate::model::value::Merge;

/// Whole pods are large, so only this many members send theirs at once.
const CONCURRENT_LISTS: usize = 8;

/// What is to be read of each member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    Samples,
    /// With the sizes of their pods or nodes.
    SizedSamples,
    PodsAndSamples,
    RunningPods,
    CoreObjects,
}

pub struct FanOut<'a> {
    pub clusters: &'a Clusters,
    pub registry: &'a Registry,
    pub asked: &'a FleetQuery,
    pub wanted: Wanted,
    pub policy: Option<Policy<'a>>,
    pub admiralty: Option<AdmiraltyPods>,
    pub arrived: Instant,
}

impl FanOut<'_> {
    pub async fn run(&self) -> Results {
        let query: &Query = &self.asked.query;
        let mut results: Results = match (&self.admiralty, self.wanted) {
            (None, _) | (_, Wanted::CoreObjects) => self.gather(query).await,
            (Some(admiralty), _) => Box::pin(self.gather_with_delegates(admiralty)).await,
        };
        let Refinement { fields, labels } = &self.asked.refinement;
        let views = results.members.iter_mut().filter_map(|(_, result)| result.view_mut());
        for View { samples, objects, .. } in
            views.filter(|_| !fields.is_empty() || !labels.is_empty())
        {
            objects.retain(|object| fields.matches(&object.namespace, &object.name));
            samples.rows.retain(|row| {
                let sample = samples.readings.usage.sample(*row);
                fields.matches(sample.namespace, sample.name) && labels.matches(sample.labels)
            });
            give_way(query).await;
        }
        if self.wanted == Wanted::SizedSamples {
            Box::pin(self.add_sizes(&mut results)).await;
        }
        results
    }

    async fn gather_with_delegates(&self, admiralty: &AdmiraltyPods) -> Results {
        let query: &Query = &self.asked.query;
        let picking = |pick: Pick| Query { pick, ..query.clone() };
        if matches!(self.wanted, Wanted::PodsAndSamples | Wanted::RunningPods) {
            // Delegates have other labels than the proxies that the query picks.
            let mut results: Results = self.gather(&picking(Pick::All)).await;
            admiralty.drop_losers(self.registry, &mut results);
            return results;
        }
        let of_delegates: Option<Query> = admiralty.selector().map(Pick::Matching).map(picking);
        let delegates = OptionFuture::from(of_delegates.as_ref().map(|it| self.gather(it)));
        let (own, delegates) = tokio::join!(self.gather(query), delegates);
        admiralty.combine(self.registry, query, own, delegates)
    }

    async fn gather(&self, query: &Query) -> Results {
        let Self { registry, asked, .. } = self;
        let is_exhaustive: bool = asked.explainer.detail == Detail::Everything;
        let (mut gathered, mut has_ruled_out): (Vec<(Arc<str>, MemberResult)>, bool) =
            Default::default();
        let mut leave_out = |name: &str, reason: Reason| {
            gathered.extend(is_exhaustive.then(|| (name.into(), MemberResult::Absent(reason))));
        };
        // Most members have no pod in a given namespace, and need not even be looked at.
        let is_open_to_all: bool =
            asked.clusters.admits_all() && self.policy.is_none_or(Policy::has_every_member);
        let residents: Option<Arc<[Arc<Member>]>> = (query.namespace.as_deref())
            .filter(|_| query.kind() == Some(Kind::Pod) && is_open_to_all && !is_exhaustive)
            .map(|namespace| registry.directory.residents(namespace, &registry.members));
        let mut members: Vec<&Arc<Member>> = residents.iter().flat_map(|all| all.iter()).collect();
        has_ruled_out |= residents.as_ref().is_some_and(|all| all.len() < registry.members.len());
        for listed in registry.listed.iter().take_while(|_| residents.is_none()) {
            match (listed.member(), self.exclusion(listed)) {
                (Some(member), None) => members.push(member),
                (Some(_), Some(reason)) => leave_out(&listed.name, reason),
                (None, _) => {}
            }
        }
        // A member that is limited to some namespaces is asked once for each.
        let mut restricted: Vec<(&Arc<Member>, Keys)> = Vec::new();
        members.retain(|member| {
            let Some(parts) = member.scope.restrict(query) else { return true };
            if parts.is_empty() {
                leave_out(member.name(), Reason::OutOfScope);
            }
            restricted
                .extend(parts.into_iter().map(|part| (*member, Keys::new(part, self.rule()))));
            false
        });
        let whole = Keys::new(query.clone(), self.rule());
        let targets = members.into_iter().map(|member| (member, &whole));
        let targets: Vec<_> =
            targets.chain(restricted.iter().map(|(member, keys)| (*member, keys))).collect();
        let (mut known, mut pending): (Vec<Gathered<'_>>, Vec<BoxFuture<'_, Gathered<'_>>>) =
            Default::default();
        for (member, keys) in targets {
            let (own, census): (&Query, Census) =
                (keys.query(), member.census(keys.query(), self.arrived));
            let gather = move |result: MemberResult| Gathered {
                member,
                namespace: own.namespace.as_deref(),
                result,
            };
            let classify = move |outcome: Outcome| {
                gather(self.circumstances(member, own, census).result_of(outcome))
            };
            // An index that is out of date cannot rule a member out.
            if census.matching == 0 && census.coverage == Coverage::Live {
                leave_out(
                    member.name(),
                    Reason::NoObjects(own.kind().unwrap_or(Kind::Pod).resource()),
                );
                has_ruled_out = true;
            } else if matches!(self.wanted, Wanted::Samples | Wanted::SizedSamples) {
                match member.ask(keys, census, self.arrived, asked.deadline) {
                    Asked::Known(outcome) => known.push(classify(outcome)),
                    Asked::Pending(wait) => {
                        pending.push(Box::pin(async move { classify(wait.await) }))
                    }
                }
            } else {
                pending.push(Box::pin(async move {
                    gather(self.read_objects(member, keys, census).await)
                }));
            }
            give_way(query).await;
        }
        known.extend(join_all(pending).await);
        let mut notes: Vec<String> =
            duplicates::count_once(self.clusters, registry, &mut known, query, self.patience())
                .await;
        gathered.extend(known.into_iter().map(|it| (it.member.context.name.clone(), it.result)));
        if is_exhaustive || self.policy.is_some() {
            let stopped = registry.stopped.iter().map(|at| &registry.listed[*at]);
            gathered.extend(
                stopped.map(|it| (it.name.as_str().into(), self.result_of_stopped(it, query))),
            );
        }
        gathered.sort_by(|a, b| a.0.cmp(&b.0));
        let ended: (Instant, i64) = (Instant::now(), crate::pacing::now().as_millisecond());
        notes.extend(self.rule().max_age.and_then(|it| freshness::warning(&gathered, it, ended)));
        Results {
            members: gathered,
            has_ruled_out,
            unread: registry.unread_warnings(),
            notes,
            ended,
        }
    }

    fn rule(&self) -> ReadingRule {
        self.policy.map(|it| it.reading).unwrap_or_default()
    }

    /// Until when a member is waited for.
    fn patience(&self) -> Instant {
        self.asked.deadline.min(self.arrived + self.clusters.settings.member_timeout)
    }

    fn exclusion(&self, listed: &Listed) -> Option<Reason> {
        if !self.asked.clusters.admits(&listed.name) {
            return Some(Reason::NotSelected);
        }
        self.policy.filter(|policy| !policy.includes(listed.names())).map(|_| Reason::NotInRule)
    }

    fn circumstances(&self, member: &Member, query: &Query, census: Census) -> Circumstances {
        let home: Option<&str> = query.home_namespace();
        let recorded =
            || self.clusters.checkpoint.had_pods_in(member.name(), home.unwrap_or_default());
        let is_reached: bool = member.sources.is_reached();
        let Settings { max_stale, max_hold, .. } = self.clusters.settings;
        Circumstances {
            is_list: query.kind().is_some(),
            has_objects: match query.kind() {
                Some(_) => (census.matching > 0).then_some(true),
                None => home.map(|it| {
                    member.indexes.pods.has_objects_in(it).or_else(recorded) != Some(false)
                }),
            },
            was_read: !is_reached && recorded().is_some(),
            has_route: is_reached || !self.registry.unrouted.contains(member.name()),
            group: query.api().group(),
            max_stale,
            max_interruption: match self.policy.is_some_and(|it| it.allows_partial) {
                true => max_stale,
                false => max_hold.map_or(Duration::MAX, |hold| hold.max(max_stale)),
            },
            skips_nan: self.policy.and_then(Policy::by_rule).is_some_and(|it| it != Merge::Sum),
            // A pod that is scraped gives the zero itself, so "no such series" means that none was.
            is_absent_zero: self.rule().is_absent_zero
                && query.kind().is_none()
                && member.sources.of(query).is_some_and(|it| it.kind() != SourceKind::Scraped),
            now: Instant::now(),
        }
    }

    /// Whether what was last known of a member shows no pod that `query` picks.
    fn had_no_pods(&self, member: &str, query: &Query, census: Census) -> bool {
        let recorded = || self.clusters.checkpoint.had_pods_in(member, query.home_namespace()?);
        census.rules_out() || census.coverage < Coverage::Stale && recorded() == Some(false)
    }

    async fn read_objects(&self, member: &Member, keys: &Keys, census: Census) -> MemberResult {
        let query: &Query = keys.query();
        if self.wanted == Wanted::CoreObjects {
            let objects = timeout_at(self.patience(), member.core_objects(query)).await;
            return match objects.unwrap_or(Err(Failure::Timeout)) {
                Ok(objects) => MemberResult::Fresh(View { objects, ..Samples::none().into() }),
                Err(failure) => self
                    .circumstances(member, query, census)
                    .result_of(Outcome::Failed(failure, Earlier::default())),
            };
        }
        let pods = member.pods(query.namespace.as_deref(), |pod| self.is_wanted(pod));
        let ask = || member.ask(keys, census, self.arrived, self.asked.deadline).outcome();
        let outcome = OptionFuture::from((self.wanted == Wanted::PodsAndSamples).then(ask));
        let (pods, outcome) = tokio::join!(timeout_at(self.patience(), pods), outcome);
        let has_objects: Option<bool> = Some(!self.had_no_pods(member.name(), query, census));
        Circumstances { has_objects, ..self.circumstances(member, query, census) }
            .result_with_pods(pods.unwrap_or(Err(Failure::Timeout)), outcome)
    }

    fn is_wanted(&self, pod: &PodDetails) -> bool {
        let pick: &Pick = &self.asked.query.pick;
        (self.wanted != Wanted::RunningPods || pod.stage == Stage::Running)
            && match &self.admiralty {
                Some(admiralty) => admiralty.works_for(pick, &pod.name, &pod.labels),
                None => pick.admits(&pod.name, &pod.labels),
            }
    }

    fn result_of_stopped(&self, listed: &Listed, query: &Query) -> MemberResult {
        let Err(Stopped::NotReady(words, lapse)) = &listed.remote else {
            return MemberResult::Absent(Reason::Excluded);
        };
        let may_have_part = |Lapse { scope, indexes, is_new, .. }: &Lapse| {
            let pods = indexes.as_ref().map(|indexes| &indexes.pods);
            let census =
                pods.map(|it| it.census(query.namespace.as_deref(), &query.pick, self.arrived));
            // One that has never been Ready has been in no answer, so it cannot make one fall.
            self.clusters.checkpoint.was_ready(&listed.name).unwrap_or(!is_new)
                && self.exclusion(listed).is_none()
                && scope.restrict(query).is_none()
                && !self.had_no_pods(&listed.name, query, census.unwrap_or_default())
        };
        let lasted: Option<Duration> = lapse.as_ref().map(|it| it.earlier + it.noticed.elapsed());
        let reason = Reason::NotReady(words.clone(), lasted.unwrap_or_default());
        match lapse.as_ref().is_some_and(may_have_part) {
            true => MemberResult::Unknown(reason),
            false => MemberResult::Absent(reason),
        }
    }

    /// Only usage counts for a member whose specs cannot be read.
    async fn add_sizes(&self, results: &mut Results) {
        // Leaves time to answer with what has come.
        let until = self.asked.deadline - self.asked.deadline.duration_since(Instant::now()) / 10;
        let mut reads = Vec::new();
        for (name, result) in &mut results.members {
            let Some((member, view)) = self.registry.member(name).zip(result.view_mut()) else {
                continue;
            };
            let Some(first) = view.samples.rows.first() else { continue };
            let (samples, mut query) =
                (view.samples.readings.usage.clone(), self.asked.query.clone());
            if member.scope.restrict(&query).is_some() {
                query.namespace = Some(samples.key_at(*first).0.to_owned());
            }
            reads.push(async move {
                let sizes = timeout_at(until, member.sizes(&query, samples)).await;
                let sizes = sizes.unwrap_or(Err(Failure::Timeout));
                sizes
                    .map(|sizes| view.sizes = Some(Box::new(sizes)))
                    .err()
                    .map(|it| (member.name(), it))
            });
        }
        let reads = futures_util::stream::iter(reads).buffered(CONCURRENT_LISTS);
        let failed = reads.collect::<Vec<_>>().await.into_iter().flatten();
        let (members, causes): (Vec<&str>, Vec<Failure>) = failed.unzip();
        results.notes.extend(causes.first().map(|cause| {
            let (members, cure) = (name_members(&members), cause.cure().unwrap_or(SEE_CLUSTERS));
            format!(
                "the specs of {members} cannot be read ({}), so only usage counts; {cure}",
                cause.summary()
            )
        }));
    }
}

/// Picking from a whole cluster takes long enough to keep other requests waiting.
async fn give_way(query: &Query) {
    if query.is_whole_cluster() {
        tokio::task::yield_now().await;
    }
}
