//! Merges the members' pod and node metrics into one sorted list.

use std::sync::Arc;

use tokio::time::Instant;

use super::config::Namesakes;
use super::gather::Share;
use super::warnings::{Effect, Troubles};
use super::{Answer, Fleet, QueryError, Question, namesakes};
use crate::client::failure::Failure;
use crate::member::Usage;
use crate::model::field_selector::FieldSelector;
use crate::model::query::{Kind, Pick, Query};
use crate::model::selector::{ClusterFilter, Selector};
use crate::model::usage::{Sample, UsageSet};

/// Lists drawn from more samples than this are put together away from the request workers.
const INLINE_MERGE_SAMPLES: usize = 5_000;

/// Conditions that are applied here and never sent to a member.
#[derive(Clone, Debug, Default)]
pub struct Refinement {
    pub fields: FieldSelector,
    pub labels: Selector,
}

/// Samples in order of namespace, name and member. It points into the members' cached sets, so it
/// costs eight bytes a sample and holds no lock.
#[derive(Debug)]
pub struct UsageList {
    pub kind: Kind,
    pub(super) sources: Vec<(String, Arc<UsageSet>)>,
    /// A position in `sources`, and a position in that source's set.
    pub(super) order: Vec<(u32, u32)>,
}

impl UsageList {
    pub fn count(&self) -> usize {
        self.order.len()
    }

    /// A sample with the name of its member.
    pub fn get(&self, position: usize) -> (&str, Sample<'_>) {
        let (source, row) = self.order[position];
        let (cluster, set) = &self.sources[source as usize];
        (cluster, set.sample(row))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Sample<'_>)> {
        (0..self.count()).map(|position| self.get(position))
    }

    /// Sorts one namespace at a time, which keeps both the comparisons and the scratch space small.
    pub(super) fn merge(
        kind: Kind,
        sources: Vec<(String, Arc<UsageSet>)>,
        rows: &[Vec<u32>],
    ) -> Self {
        let mut runs: Vec<(&str, u32, &[u32])> = Vec::new();
        for (source, ((_, set), rows)) in sources.iter().zip(rows).enumerate() {
            let by_namespace = rows.chunk_by(|a, b| set.share_namespace(*a, *b));
            runs.extend(by_namespace.map(|run| (set.sample(run[0]).namespace, source as u32, run)));
        }
        runs.sort_by_key(|(namespace, ..)| *namespace);
        let mut order: Vec<(u32, u32)> = Vec::with_capacity(rows.iter().map(Vec::len).sum());
        let mut named: Vec<(&str, u32, u32)> = Vec::new();
        for namespace in runs.chunk_by(|a, b| a.0 == b.0) {
            for (_, source, run) in namespace {
                let set: &UsageSet = &sources[*source as usize].1;
                named.extend(run.iter().map(|row| (set.sample(*row).name, *source, *row)));
            }
            named.sort_by_key(|(name, ..)| *name);
            order.extend(named.drain(..).map(|(_, source, row)| (source, row)));
        }
        Self { kind, sources, order }
    }
}

impl Fleet {
    pub async fn list_usage(
        &self,
        question: &Question,
        refinement: Refinement,
    ) -> Result<Answer<UsageList>, QueryError> {
        let (list, troubles) =
            self.collect_usage(question, refinement, self.namesakes(question)).await?;
        let is_empty: bool = list.count() == 0;
        troubles.into_list(list, is_empty)
    }

    /// The one pod or node that the question names, as a list of one.
    pub async fn get_usage(&self, question: &Question) -> Result<Answer<UsageList>, QueryError> {
        let setting: Namesakes = self.namesakes(question);
        // A plain name stays ambiguous even where lists would qualify it.
        let applied: Namesakes = if setting == Namesakes::Mean { setting } else { Namesakes::Keep };
        let (mut list, mut troubles) =
            self.collect_usage(question, Refinement::default(), applied).await?;
        if let (Pick::Named(name), Namesakes::Qualify, 0) =
            (&question.query.pick, setting, list.count())
        {
            let roster = self.roster.load_full();
            let mut splits = roster
                .members
                .iter()
                .filter_map(|m| Some((namesakes::unqualified(name, m.name())?, m.name())));
            if let Some((plain_name, member)) = splits.next() {
                let query =
                    Query { pick: Pick::Named(plain_name.to_owned()), ..question.query.clone() };
                let clusters: ClusterFilter =
                    question.clusters.clone().and(ClusterFilter::only(member));
                let narrowed = Question { query, clusters, deadline: question.deadline };
                (list, troubles) =
                    self.collect_usage(&narrowed, Refinement::default(), applied).await?;
                list = namesakes::qualify(&list, |_| true);
            }
        }
        if list.count() > 1 {
            return Err(QueryError::Ambiguous(
                list.iter().map(|(cluster, _)| cluster.to_owned()).collect(),
            ));
        }
        troubles.into_found((list.count() == 1).then_some(list))
    }

    pub(super) fn namesakes(&self, question: &Question) -> Namesakes {
        self.config().namesakes(question.query.kind().unwrap_or(Kind::Pod))
    }

    async fn collect_usage(
        &self,
        question: &Question,
        refinement: Refinement,
        setting: Namesakes,
    ) -> Result<(UsageList, Troubles), QueryError> {
        let (shares, mut troubles) = self.gather::<Usage>(question).await;
        let query: &Query = &question.query;
        let mut samples: usize = 0;
        for Share { member, view } in &shares {
            samples += view.readings.set.count();
            if view.readings.unreadable.iter().any(|(namespace, name, labels)| {
                query.namespace.as_ref().is_none_or(|wanted| wanted == namespace)
                    && (!view.is_wider || query.pick.admits(name, labels))
            }) {
                troubles.add(
                    member.name(),
                    Failure::NotANumber.summary(),
                    Effect::Incomplete,
                    true,
                );
            }
        }
        if query.namespace.is_some() || samples <= INLINE_MERGE_SAMPLES {
            return Ok((assemble(query, shares, &refinement, setting)?, troubles));
        }
        let query: Query = query.clone();
        let job =
            tokio::task::spawn_blocking(move || assemble(&query, shares, &refinement, setting));
        Ok((job.await.map_err(|error| QueryError::Unavailable(error.to_string()))??, troubles))
    }
}

fn assemble(
    query: &Query,
    shares: Vec<Share<Usage>>,
    refinement: &Refinement,
    setting: Namesakes,
) -> Result<UsageList, QueryError> {
    let (kind, now) = (query.kind().unwrap_or(Kind::Pod), Instant::now());
    let select = |Share { member, view }: &Share<Usage>| {
        let set: &UsageSet = &view.readings.set;
        // The member has applied the selector of a query that it was sent.
        let is_applied: bool = !view.is_wider && matches!(query.pick, Pick::Matching(_));
        let mut rows: Vec<u32> = set
            .select(query.namespace.as_deref(), if is_applied { &Pick::All } else { &query.pick });
        if !refinement.fields.is_empty() || !refinement.labels.is_empty() {
            rows.retain(|row| {
                let sample: Sample<'_> = set.sample(*row);
                refinement.fields.matches(sample.namespace, sample.name)
                    && refinement.labels.matches(sample.labels)
            });
        }
        member.index_of(kind).drop_deleted(&mut rows, view.asked_at, now, |row| {
            let sample: Sample<'_> = set.sample(*row);
            (sample.namespace, sample.name)
        });
        rows
    };
    let rows: Vec<Vec<u32>> = shares.iter().map(select).collect();
    let sources = shares
        .iter()
        .map(|share| (share.member.name().to_owned(), share.view.readings.set.clone()));
    namesakes::apply(UsageList::merge(kind, sources.collect(), &rows), setting)
}
