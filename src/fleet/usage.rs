//! Merges the members' pod and node metrics into one sorted list.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::config::Namesakes;
use super::delegates::Delegation;
use super::gather::Share;
use super::warnings::Troubles;
use super::{Answer, Fleet, QueryError, Question, namesakes};
use crate::member::Usage;
use crate::model::field_selector::FieldSelector;
use crate::model::query::{Kind, Pick, Query};
use crate::model::selector::{ClusterFilter, Selector};
use crate::model::usage::{BodyWriter, Sample, UsageSet, UsageSetBuilder};

/// Lists drawn from more samples than this are put together away from the request workers.
const INLINE_MERGE_SAMPLES: usize = 5_000;

/// Conditions that are applied here and never sent to a member.
#[derive(Clone, Debug, Default)]
pub struct Refinement {
    pub fields: FieldSelector,
    pub labels: Selector,
}

/// A member's name, and samples from it.
type Source = (String, Arc<UsageSet>);

/// Samples in order of namespace, name and member. It points into the members' cached sets, so it
/// costs eight bytes a sample and holds no lock.
#[derive(Debug)]
pub struct UsageList {
    pub kind: Kind,
    pub(super) sources: Vec<Source>,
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
    pub(super) fn merge(kind: Kind, sources: Vec<Source>, rows: &[Vec<u32>]) -> Self {
        let mut runs: Vec<(&str, u32, &[u32])> = Vec::new();
        for (source, ((_, set), rows)) in sources.iter().zip(rows).enumerate() {
            let by_namespace = rows.chunk_by(|a, b| set.share_namespace(*a, *b));
            runs.extend(by_namespace.map(|run| (set.key_at(run[0]).0, source as u32, run)));
        }
        runs.sort_by_key(|(namespace, ..)| *namespace);
        let mut order: Vec<(u32, u32)> = Vec::with_capacity(rows.iter().map(Vec::len).sum());
        let mut named: Vec<(&str, u32, u32)> = Vec::new();
        for namespace in runs.chunk_by(|a, b| a.0 == b.0) {
            for (_, source, run) in namespace {
                let set: &UsageSet = &sources[*source as usize].1;
                named.extend(run.iter().map(|row| (set.key_at(*row).1, *source, *row)));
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
        let (query, mut troubles): (&Query, Troubles) = (&question.query, Troubles::default());
        let shares: Vec<Share<Usage>> = self.gather_usage(question, &mut troubles).await;
        let mut delegated: Option<(Delegation, Vec<Source>)> = None;
        if let Some(delegation) = self.delegation(query) {
            let mut proxies: Vec<Source> = Vec::new();
            if let Some(asked) = delegation.delegates_question(question) {
                let delegates: Vec<Share<Usage>> =
                    Box::pin(self.gather_usage(&asked, &mut troubles)).await;
                proxies = as_proxies(&delegation, &asked.query, &delegates);
            }
            delegated = Some((delegation, proxies));
        }
        let samples: usize = shares.iter().map(|share| share.view.readings.set.count()).sum();
        if query.namespace.is_some() || samples <= INLINE_MERGE_SAMPLES {
            return Ok((
                namesakes::apply(assemble(query, shares, delegated, &refinement), setting)?,
                troubles,
            ));
        }
        let query: Query = query.clone();
        let job = tokio::task::spawn_blocking(move || {
            namesakes::apply(assemble(&query, shares, delegated, &refinement), setting)
        });
        Ok((job.await.map_err(|error| QueryError::Unavailable(error.to_string()))??, troubles))
    }

    async fn gather_usage(
        &self,
        question: &Question,
        troubles: &mut Troubles,
    ) -> Vec<Share<Usage>> {
        let (shares, query) = (self.gather::<Usage>(question, troubles).await, &question.query);
        for Share { member, view } in &shares {
            troubles.add_gaps(member.name(), query, view.is_wider, &view.readings.gaps);
        }
        shares
    }
}

/// The positions of the samples in one share that the query asks for.
fn select(query: &Query, Share { member, view }: &Share<Usage>) -> Vec<u32> {
    let set: &UsageSet = &view.readings.set;
    // The member has applied the selector of a query that it was sent.
    let is_applied: bool = !view.is_wider && matches!(query.pick, Pick::Matching(_));
    let mut rows: Vec<u32> =
        set.select(query.namespace.as_deref(), if is_applied { &Pick::All } else { &query.pick });
    let index = member.index_of(query.kind().unwrap_or(Kind::Pod));
    index.drop_deleted(
        &mut rows,
        query.namespace.as_deref(),
        view.asked_at,
        Instant::now(),
        |row| set.key_at(*row),
    );
    rows
}

fn assemble(
    query: &Query,
    shares: Vec<Share<Usage>>,
    delegated: Option<(Delegation, Vec<Source>)>,
    refinement: &Refinement,
) -> UsageList {
    let mut rows: Vec<Vec<u32>> = shares.iter().map(|share| select(query, share)).collect();
    let mut sources: Vec<Source> = shares
        .iter()
        .map(|share| (share.member.name().to_owned(), share.view.readings.set.clone()))
        .collect();
    let keep_only =
        |sources: &[Source], rows: &mut [Vec<u32>], is_kept: &dyn Fn(Sample<'_>) -> bool| {
            sources
                .iter()
                .zip(rows)
                .for_each(|((_, set), rows)| rows.retain(|row| is_kept(set.sample(*row))));
        };
    if let Some((delegation, proxies)) = delegated {
        keep_only(&sources, &mut rows, &|sample| !delegation.hides(sample.name, sample.labels));
        rows.extend(proxies.iter().map(|(_, set)| set.select(None, &Pick::All)));
        sources.extend(proxies);
    }
    let Refinement { fields, labels } = refinement;
    if !fields.is_empty() || !labels.is_empty() {
        keep_only(&sources, &mut rows, &|sample| {
            fields.matches(sample.namespace, sample.name) && labels.matches(sample.labels)
        });
    }
    UsageList::merge(query.kind().unwrap_or(Kind::Pod), sources, &rows)
}

/// The delegates' samples under their proxies' names and labels. A sidecar that the proxy lacks is
/// left out, because its usage would be set against requests that do not include it.
fn as_proxies(delegation: &Delegation, query: &Query, delegates: &[Share<Usage>]) -> Vec<Source> {
    let candidates = delegates.iter().flat_map(|share| {
        let samples =
            select(query, share).into_iter().map(|row| share.view.readings.set.sample(row));
        samples.map(|sample| (&*share.member, sample.namespace, sample.labels.clone(), sample))
    });
    let (mut builders, mut body): (BTreeMap<&str, UsageSetBuilder>, Vec<u8>) = Default::default();
    for (proxy, member, sample) in delegation.assign(candidates) {
        let mut writer = BodyWriter::new(&mut body, sample.timestamp(), sample.window());
        for container in sample
            .parts(Kind::Pod)
            .filter(|container| proxy.pod.containers.iter().any(|own| own == container.name))
        {
            writer.part(Kind::Pod, container.name, &container.usage().collect::<Vec<_>>());
        }
        builders.entry(member.name()).or_default().push(Sample {
            name: &proxy.name,
            labels: &proxy.pod.labels,
            body: &body,
            ..sample
        });
    }
    builders
        .into_iter()
        .map(|(member, builder)| (member.to_owned(), Arc::new(builder.finish())))
        .collect()
}
