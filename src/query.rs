//! The fleet as one cluster. Every query goes through one pipeline: fan out, decide, merge.

mod admiralty;
pub mod catalog;
mod decide;
mod decision;
mod duplicates;
mod estimate;
pub mod explain;
mod fanout;
mod freshness;
pub mod merge;
mod numbers;
pub mod request;
mod result;
pub mod share;
pub mod steps;
mod unsampled;
pub mod warnings;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::time::Instant;

use crate::checkpoint::last_known::ValueKey;
use crate::cluster::controller::Clusters;
use crate::config::{Config, NameCollisions, Policy};
use crate::inventory::ProxyPods;
use crate::model::quantity::Quantity;
use crate::model::query::{Kind, Pick, Query};
use crate::model::selector::ClusterFilter;
use crate::model::sum::Sum;
use crate::model::value::{CustomValue, ExternalValue, Merge, Reading};
use crate::pacing::aside;
use admiralty::AdmiraltyPods;
use decide::{Shape, decide};
use decision::Decision;
use fanout::{FanOut, Wanted};
use merge::core_objects::{self, PlacedObject};
use merge::groups::{Grouping, Groups};
use merge::measure::{Measure, Total};
use merge::split::{self, Split};
use merge::usage::{self, UsageList};
use merge::{collisions, values};
use numbers::Terms;
use request::{Answer, FleetQuery, QueryError};

/// Lists of more samples than this are put together away from the request workers.
const INLINE_MERGE_SAMPLES: usize = 5_000;

pub type Answered<T> = Result<Answer<T>, QueryError>;

pub struct Fleet {
    pub clusters: Arc<Clusters>,
    proxy_pods: Option<Arc<ProxyPods>>,
    /// The answers so far that held an estimate.
    pub estimates: AtomicU64,
}

impl Fleet {
    pub fn new(clusters: Arc<Clusters>, proxy_pods: Option<Arc<ProxyPods>>) -> Arc<Self> {
        Arc::new(Self { clusters, proxy_pods, estimates: AtomicU64::new(0) })
    }

    /// The pipeline up to the merge, which `merge` describes.
    async fn decide(
        &self,
        asked: &FleetQuery,
        (shape, wanted): (Shape<'_>, Wanted),
        policy: Option<Policy<'_>>,
        merge: impl FnOnce(&Decision) -> &'static str,
    ) -> Result<Decision, QueryError> {
        let (clusters, registry) = (&*self.clusters, &*self.clusters.registry.load_full());
        let admiralty = self.proxy_pods.as_ref().and_then(|it| AdmiraltyPods::of(&asked.query, it));
        let arrived = Instant::now();
        let results =
            FanOut { clusters, registry, asked, wanted, policy, admiralty, arrived }.run().await;
        let key: Option<ValueKey> = match shape {
            Shape::List | Shape::One => None,
            Shape::Value(_) => Some(ValueKey::new(&asked.query, &asked.clusters, "")),
            Shape::Total(_, total) => {
                Some(ValueKey::new(&asked.query, &asked.clusters, &total.key()))
            }
        };
        let last =
            key.as_ref().and_then(|key| clusters.checkpoint.last_known(key, results.ended.1));
        let mut decision: Decision = decide(shape, results, last.as_deref());
        if wanted == Wanted::RunningPods && key.is_none() {
            count_pods(&mut decision);
        }
        if let Some((key, next)) = key.zip(decision.last_known.clone()) {
            clusters.checkpoint.remember(key, next);
        }
        explain::record(asked, registry, &decision, policy, merge(&decision));
        if let Some(refusal) = decision.refusal {
            return Err(refusal);
        }
        self.estimates.fetch_add(decision.is_estimate.into(), Ordering::Relaxed);
        Ok(decision)
    }

    pub async fn list_usage(&self, asked: &FleetQuery) -> Answered<UsageList> {
        let (list, decision) = self.usage(asked, Shape::List, self.name_collisions(asked)).await?;
        let count: usize = list.count();
        decision.answer(list, count)
    }

    /// The one pod or node that the query names, as a list of one.
    pub async fn get_usage(&self, asked: &FleetQuery) -> Answered<UsageList> {
        let setting: NameCollisions = self.name_collisions(asked);
        // A plain name stays ambiguous even where lists would qualify it.
        let applied = if setting == NameCollisions::Mean { setting } else { NameCollisions::Keep };
        let (mut list, mut decision) = self.usage(asked, Shape::One, applied).await?;
        if setting == NameCollisions::Qualify
            && list.count() == 0
            && let Some(plain) = self.unqualified(asked)
        {
            (list, decision) = self.usage(&plain, Shape::One, applied).await?;
            list = collisions::qualify(&list, |_| true);
        }
        match list.count() {
            count @ (0 | 1) => decision.answer(list, count),
            _ => Err(QueryError::Ambiguous(list.iter().map(|(it, _)| it.to_owned()).collect())),
        }
    }

    async fn usage(
        &self,
        asked: &FleetQuery,
        shape: Shape<'_>,
        setting: NameCollisions,
    ) -> Result<(UsageList, Decision), QueryError> {
        let mut decision =
            self.decide(asked, (shape, Wanted::Samples), None, |_| setting.describe()).await?;
        let (kind, rows, views) = (kind_of(asked), decision.rows(), decision.take_views());
        let list =
            merge_aside(rows, move || collisions::apply(usage::assemble(kind, views), setting));
        Ok((list.await??, decision))
    }

    /// The usage of pods or nodes in groups, against what their specs say.
    pub async fn group_usage(&self, asked: &FleetQuery, grouping: Grouping) -> Answered<Groups> {
        let plan = (Shape::List, Wanted::SizedSamples);
        let mut decision = self.decide(asked, plan, None, |_| "added up in groups").await?;
        let (kind, rows, views) = (kind_of(asked), decision.rows(), decision.take_views());
        decision.answer(merge_aside(rows, move || Groups::new(kind, grouping, views)).await?, rows)
    }

    /// The pods or nodes themselves, asked live.
    pub async fn core_objects(&self, asked: &FleetQuery) -> Answered<Vec<PlacedObject>> {
        // A name may be one that only the merge gives.
        let (shape, pick): (Shape<'_>, Pick) = match &asked.query.pick {
            Pick::Named(_) => (Shape::One, Pick::All),
            other => (Shape::List, other.clone()),
        };
        let all = FleetQuery { query: Query { pick, ..asked.query.clone() }, ..asked.clone() };
        let setting: NameCollisions = self.name_collisions(asked);
        let mut decision =
            self.decide(&all, (shape, Wanted::CoreObjects), None, |_| setting.describe()).await?;
        let mut objects: Vec<PlacedObject> = core_objects::merge(&mut decision, setting);
        if let Pick::Named(name) = &asked.query.pick {
            objects.retain(|(_, object)| object.name == *name);
            if objects.len() > 1 {
                return Err(QueryError::Ambiguous(
                    objects.iter().map(|it| it.0.to_string()).collect(),
                ));
            }
        }
        let count: usize = objects.len();
        decision.answer(objects, count)
    }

    pub async fn custom_values(&self, asked: &FleetQuery) -> Answered<Vec<CustomValue>> {
        let (config, query): (Arc<Config>, &Query) = (self.clusters.config(), &asked.query);
        let policy: Policy<'_> = config.policy(query);
        let shape: Shape<'_> = match (query.kind(), &query.pick) {
            (None, _) => Shape::Value(self.terms(policy, query)),
            (_, Pick::Named(_)) => Shape::One,
            _ => Shape::List,
        };
        let merge = |decision: &Decision| policy.merge_for(decision.nature).name();
        let decision: Decision =
            self.decide(asked, (shape, Wanted::Samples), Some(policy), merge).await?;
        let items: Vec<CustomValue> = match shape {
            Shape::Value(_) => values::custom_items(query, &decision),
            _ => values::of_pods(&decision, policy)?,
        };
        match items.len() {
            // With a member out of reach, "not found" would claim too much.
            0 if decision.warnings.is_empty() => Err(QueryError::NotFound(Vec::new())),
            count => decision.answer(items, count),
        }
    }

    pub async fn external_values(&self, asked: &FleetQuery) -> Answered<Vec<ExternalValue>> {
        Ok(self.external(asked).await?.map(|(items, _)| items))
    }

    /// Adds the merged series into one value, as an autoscaler does with an External metric, unless
    /// they are known to be such as cannot be added.
    pub async fn external_sum(&self, asked: &FleetQuery) -> Answered<Reading> {
        let Answer { value: (series, merge), warnings } = self.external(asked).await?;
        let (first, others) = series.split_first().ok_or(QueryError::NotFound(Vec::new()))?;
        let value: Reading = merge.apply(first.reading, others.iter().map(|it| it.reading))?;
        Ok(Answer { value, warnings })
    }

    /// The merged series, and how they would become one.
    async fn external(&self, asked: &FleetQuery) -> Answered<(Vec<ExternalValue>, Merge)> {
        let config: Arc<Config> = self.clusters.config();
        let policy: Policy<'_> = config.policy(&asked.query);
        let plan = (Shape::Value(self.terms(policy, &asked.query)), Wanted::Samples);
        let merge = |decision: &Decision| policy.merge_for(decision.nature).name();
        let decision: Decision = self.decide(asked, plan, Some(policy), merge).await?;
        let items: Vec<ExternalValue> = values::external_items(&asked.query, &decision, policy);
        let (count, merge): (usize, Merge) =
            (items.len(), policy.reading.merge_within(decision.nature));
        decision.answer((items, merge), count)
    }

    /// `asked` is the query for the pod metric that is added up.
    pub async fn total(&self, asked: &FleetQuery, total: &Total) -> Answered<Reading> {
        let config: Arc<Config> = self.clusters.config();
        let policy: Policy<'_> = config.total_policy(&total.measure.metric(), &asked.query.series);
        let wanted = if total.measure == Measure::Pods {
            Wanted::RunningPods
        } else {
            Wanted::PodsAndSamples
        };
        let plan = (Shape::Total(self.terms(policy, &asked.query), total), wanted);
        let merge: &str =
            if policy.reading.is_shared_by_pods { "maximum over pods" } else { "sum over pods" };
        let Decision { numbers, warnings, .. } =
            self.decide(asked, plan, Some(policy), |_| merge).await?;
        let value: Reading =
            numbers.into_values().next().ok_or(QueryError::NotFound(Vec::new()))?;
        Ok(Answer { value, warnings })
    }

    /// Divides `whole` among the running pods that `pods` picks.
    pub async fn split(
        &self,
        whole: impl Future<Output = Answered<Reading>>,
        pods: &FleetQuery,
    ) -> Answered<Split> {
        let merge = |_: &Decision| "divided evenly among the running pods";
        let (whole, pods) = tokio::join!(biased; whole, self.decide(pods, (Shape::List, Wanted::RunningPods), None, merge));
        split::divide(whole?, pods?)
    }

    fn terms<'a>(&self, policy: Policy<'a>, query: &'a Query) -> Terms<'a> {
        let object: Option<&str> =
            if let Pick::Named(name) = &query.pick { Some(name) } else { None };
        Terms { policy, object, max_hold: self.clusters.settings.max_hold }
    }

    /// The query for `NAME` in one member, if `asked` is for `NAME.MEMBER`.
    fn unqualified(&self, asked: &FleetQuery) -> Option<FleetQuery> {
        let Pick::Named(name) = &asked.query.pick else { return None };
        self.clusters.registry.load().members.iter().find_map(|member| {
            let pick = Pick::Named(collisions::unqualified(name, member.name())?.to_owned());
            Some(FleetQuery {
                query: Query { pick, ..asked.query.clone() },
                clusters: asked.clusters.clone().and(ClusterFilter::only([member.name()])),
                ..asked.clone()
            })
        })
    }

    fn name_collisions(&self, asked: &FleetQuery) -> NameCollisions {
        self.clusters.config.borrow().name_collisions(kind_of(asked))
    }
}

fn kind_of(asked: &FleetQuery) -> Kind {
    asked.query.kind().unwrap_or(Kind::Pod)
}

/// Where only the pods were read, a member's part is their number.
fn count_pods(decision: &mut Decision) {
    for member in &mut decision.members {
        let pods = member.view.as_ref().map(|view| view.pods.iter());
        member.sum =
            pods.map(|all| Sum::of_values(all.map(|_| Quantity::from_nanos(1_000_000_000))));
    }
}

/// Runs `work` on this many samples.
async fn merge_aside<T: Send + 'static>(
    samples: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, QueryError> {
    let done = aside(samples > INLINE_MERGE_SAMPLES, work).await;
    done.map_err(|error| QueryError::Unavailable(error.to_string()))
}
