//! The fleet as one cluster: the controller, the fan-out and the merge rules.

mod agents;
pub mod catalog;
pub mod config;
mod controller;
mod core_objects;
mod delegates;
mod directory;
mod fan_out;
pub mod groups;
mod namesakes;
mod portions;
pub mod report;
mod roster;
mod shares;
#[cfg(test)]
mod simulation;
mod survey;
mod totals;
pub mod trace;
mod twins;
mod usage;
mod values;
mod verdict;
mod warm_up;
mod warnings;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::watch;

use crate::inventory::Inventory;
use crate::inventory::ProxyPods;
use crate::member::cache::Counters;
use crate::member::context::{Allotment, Settings};
use crate::member::identity::hash;
use crate::model::field_selector::FieldSelector;
use crate::model::pod::Stage;
use crate::model::quantity::Quantity;
use crate::model::query::{Api, Kind, Pick, Query, Series};
use crate::model::selector::ClusterFilter;
use crate::model::sum::Sum;
use crate::model::value::{CustomValue, ExternalValue, Merge, Reading};
use crate::remote::SourceOptions;
pub use agents::Agents;
use config::{Config, Namesakes, Policy};
use controller::Published;
pub use core_objects::CoreObject;
use delegates::Delegation;
pub use fan_out::FleetQuery;
pub use portions::Portions;
use report::FleetReport;
use roster::Roster;
use shares::Shares;
pub use shares::{Answer, QueryError};
use survey::{Survey, Surveyor};
use totals::{Holds, Totalling};
pub use totals::{Measure, TOTAL_PREFIX, Total};
pub use usage::{Refinement, UsageList};
pub use warnings::name_members;

/// Lists of more samples than this are put together away from the request workers.
const INLINE_MERGE_SAMPLES: usize = 5_000;

pub struct Fleet {
    published: Arc<Published>,
    config: watch::Receiver<Arc<Config>>,
    proxy_pods: Option<Arc<ProxyPods>>,
    inventories: Vec<&'static str>,
    holds: Holds,
}

impl Fleet {
    pub fn start(
        inventories: Vec<Inventory>,
        settings: Settings,
        memory: Allotment,
        options: SourceOptions,
        config: watch::Receiver<Arc<Config>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: config.clone(),
            holds: Holds::new(settings.max_hold),
            proxy_pods: inventories.iter().find_map(|inventory| inventory.proxy_pods.clone()),
            inventories: inventories.iter().map(|inventory| inventory.name).collect(),
            published: controller::start(inventories, settings, memory, options, config),
        })
    }

    pub fn is_ready(&self) -> bool {
        *self.published.is_ready.borrow()
    }

    pub async fn until_ready(&self) {
        let _ = self.published.is_ready.subscribe().wait_for(|is_ready| *is_ready).await;
    }

    pub fn counters(&self) -> &Counters {
        &self.published.counters
    }

    pub fn agents(&self) -> &Agents {
        &self.published.agents
    }

    /// The member that an agent means by `name`, and whether that is the name of its Karmada `Cluster`.
    pub fn claimed_as(&self, name: &str) -> Option<(String, bool)> {
        let roster = self.published.roster.load();
        let listed = roster.claimed_as(name)?;
        Some((listed.name.clone(), listed.karmada_name.as_deref() == Some(name)))
    }

    pub fn report(&self) -> FleetReport {
        report::report(&self.published.roster.load(), &self.inventories)
    }

    /// The metric names that any member advertises, each once, with whether it is namespaced.
    pub fn advertised(&self, api: Api) -> BTreeMap<String, bool> {
        let (mut names, roster) = (BTreeMap::<String, bool>::new(), self.published.roster.load());
        for source in roster.members.iter().filter_map(|member| member.sources.current(api)) {
            source.visit_metrics(&mut |name, namespaced| {
                if !names.contains_key(name) {
                    names.insert(name.to_owned(), namespaced);
                }
            });
        }
        names
    }

    /// Changes whenever [`Self::advertised`] does, and is far cheaper.
    pub fn advertised_digest(&self, api: Api) -> u64 {
        let roster = self.published.roster.load();
        let sources = roster.members.iter().filter_map(|member| member.sources.current(api));
        hash(sources.map(|source| source.metrics_digest()).collect::<Vec<u64>>())
    }

    /// A custom pod metric's name as members spell it. Clients lower-case what they ask for as an
    /// external metric.
    pub fn spell_pod_metric(&self, name: &str) -> String {
        let mut spellings = BTreeSet::<String>::new();
        if Measure::named(name).series() != Series::Usage(Kind::Pod) {
            let roster = self.published.roster.load();
            for source in roster.members.iter().filter_map(|it| it.sources.current(Api::Custom)) {
                source.visit_metrics(&mut |entry, _| {
                    let own =
                        entry.strip_prefix("pods/").filter(|it| it.eq_ignore_ascii_case(name));
                    spellings.extend(own.map(str::to_owned));
                });
            }
        }
        spellings.take(name).or_else(|| spellings.pop_first()).unwrap_or_else(|| name.to_owned())
    }

    pub async fn list_usage(
        &self,
        asked: &FleetQuery,
        refinement: Refinement,
    ) -> Result<Answer<UsageList>, QueryError> {
        let (list, shares) = self.usage(asked, refinement, self.namesakes(asked)).await?;
        let is_empty: bool = list.count() == 0;
        shares.into_list(list, is_empty)
    }

    /// The usage of pods or nodes in groups, against what their specs say.
    pub async fn group_usage(
        &self,
        asked: &FleetQuery,
        refinement: Refinement,
        grouping: groups::Grouping,
    ) -> Result<Answer<Vec<groups::Group>>, QueryError> {
        let (list, mut shares) = self.usage(asked, refinement, Namesakes::Keep).await?;
        let roster = self.published.roster.load_full();
        let groups = groups::group(&roster, asked, &list, grouping, &mut shares.notes).await;
        shares.into_list(groups, list.count() == 0)
    }

    pub async fn catalog(&self) -> catalog::Catalog {
        catalog::catalog(&self.published.roster.load_full(), &self.config()).await
    }

    /// The one pod or node that the query names, as a list of one.
    pub async fn get_usage(&self, asked: &FleetQuery) -> Result<Answer<UsageList>, QueryError> {
        let setting: Namesakes = self.namesakes(asked);
        // A plain name stays ambiguous even where lists would qualify it.
        let applied: Namesakes = if setting == Namesakes::Mean { setting } else { Namesakes::Keep };
        let (mut list, mut shares) = self.usage(asked, Refinement::default(), applied).await?;
        if setting == Namesakes::Qualify
            && list.count() == 0
            && let Some(plain) = self.unqualified(asked)
        {
            (list, shares) = self.usage(&plain, Refinement::default(), applied).await?;
            list = namesakes::qualify(&list, |_| true);
        }
        if list.count() > 1 {
            let members = list.iter().map(|(cluster, _)| cluster.to_owned());
            return Err(QueryError::Ambiguous(members.collect()));
        }
        shares.into_found((list.count() == 1).then_some(list))
    }

    pub async fn custom_values(
        &self,
        asked: &FleetQuery,
    ) -> Result<Answer<Vec<CustomValue>>, QueryError> {
        let config: Arc<Config> = self.config();
        let policy: Policy<'_> = config.policy(&asked.query);
        values::merge_custom(&asked.query, self.gather_holders(asked, policy).await, policy)
    }

    pub async fn external_values(
        &self,
        asked: &FleetQuery,
    ) -> Result<Answer<Vec<ExternalValue>>, QueryError> {
        let config: Arc<Config> = self.config();
        let policy: Policy<'_> = config.policy(&asked.query);
        values::merge_external(&asked.query, self.gather_holders(asked, policy).await, policy)
    }

    /// Adds the merged series into one value, as an autoscaler does with an External metric.
    pub async fn external_sum(&self, asked: &FleetQuery) -> Result<Answer<Reading>, QueryError> {
        let Answer { value: series, warnings } = self.external_values(asked).await?;
        let (first, others) = series.split_first().ok_or(QueryError::NotFound(Vec::new()))?;
        let value: Reading = Merge::Sum.apply(first.reading, others.iter().map(|it| it.reading))?;
        Ok(Answer { value, warnings })
    }

    /// That sum, divided among the running pods that `pods` picks.
    pub async fn external_portions(
        &self,
        external: &FleetQuery,
        pods: &FleetQuery,
    ) -> Result<Answer<Portions>, QueryError> {
        let roster = self.published.roster.load_full();
        let (whole, survey) =
            tokio::join!(self.external_sum(external), self.survey(&roster, pods, false));
        let count = |share: &shares::Share| {
            let (_, pods) = survey.readable().find(|(it, _)| it.member == share.member)?;
            let running = pods.iter().filter(|pod| pod.stage == Stage::Running);
            Some(Sum::of_values(running.map(|_| Quantity::from_nanos(1_000_000_000))))
        };
        let merge: &str = "divided evenly among the running pods";
        pods.trace.record_with(pods.asking(&roster, None), &survey.shares, merge, count);
        portions::divide(whole?, survey)
    }

    /// `asked` is the query for the pod metric that is added up.
    pub async fn total(
        &self,
        asked: &FleetQuery,
        total: &Total,
    ) -> Result<Answer<Reading>, QueryError> {
        let (config, roster) = (self.config(), self.published.roster.load_full());
        let policy: Policy<'_> = config.total_policy(&total.measure.metric(), &asked.query.series);
        let key: u64 = asked.key(total);
        let asking = asked.asking(&roster, Some(policy));
        let asked: &FleetQuery = &for_holders(&roster, asked, policy);
        let survey: Survey = self.survey(&roster, asked, total.measure != Measure::Pods).await;
        Totalling { total, asked, asking, holds: &self.holds }.answer(key, survey)
    }

    /// The pods or nodes themselves, asked live.
    pub async fn core_objects(
        &self,
        asked: &FleetQuery,
        fields: &FieldSelector,
    ) -> Result<Answer<Vec<CoreObject>>, QueryError> {
        let roster = self.published.roster.load_full();
        core_objects::list(&roster, asked, fields, self.namesakes(asked)).await
    }

    async fn gather(&self, roster: &Roster, asked: &FleetQuery) -> Shares {
        match self.delegation(asked) {
            Some(delegation) => Box::pin(delegation.fan_out(roster, asked)).await,
            None => fan_out::fan_out(roster, asked).await,
        }
    }

    /// The shares of those members that may hold the metric.
    async fn gather_holders(&self, asked: &FleetQuery, policy: Policy<'_>) -> Shares {
        let roster = self.published.roster.load_full();
        let shares: Shares = self.gather(&roster, &for_holders(&roster, asked, policy)).await;
        let first = shares.views().find_map(|(_, view)| view.readings.custom.first());
        let merge: Merge = first.map_or(policy.merge, |value| policy.merge_for(&value.context));
        asked.trace.record(asked.asking(&roster, Some(policy)), &shares, merge.name());
        shares
    }

    async fn survey(&self, roster: &Roster, asked: &FleetQuery, wants_readings: bool) -> Survey {
        Surveyor { roster, asked, delegation: self.delegation(asked), wants_readings }.run().await
    }

    fn delegation(&self, asked: &FleetQuery) -> Option<Delegation> {
        Delegation::of(&asked.query, self.proxy_pods.as_ref()?)
    }

    async fn usage(
        &self,
        asked: &FleetQuery,
        refinement: Refinement,
        setting: Namesakes,
    ) -> Result<(UsageList, Shares), QueryError> {
        let kind: Kind = asked.query.kind().unwrap_or(Kind::Pod);
        let roster = self.published.roster.load_full();
        let mut shares: Shares = self.gather(&roster, asked).await;
        let samples: usize = shares.views().map(|(_, view)| view.rows.len()).sum();
        let merge = move |asked: &FleetQuery| {
            refinement.apply(&mut shares);
            asked.trace.record(asked.asking(&roster, None), &shares, setting.describe());
            Ok((namesakes::apply(usage::assemble(kind, &mut shares), setting)?, shares))
        };
        if samples <= INLINE_MERGE_SAMPLES {
            return merge(asked);
        }
        let asked: FleetQuery = asked.clone();
        let job = tokio::task::spawn_blocking(move || merge(&asked));
        job.await.map_err(|error| QueryError::Unavailable(error.to_string()))?
    }

    /// The query for `NAME` in one member, if `asked` is for `NAME.MEMBER`.
    fn unqualified(&self, asked: &FleetQuery) -> Option<FleetQuery> {
        let Pick::Named(name) = &asked.query.pick else { return None };
        self.published.roster.load().members.iter().find_map(|member| {
            let pick = Pick::Named(namesakes::unqualified(name, member.name())?.to_owned());
            Some(FleetQuery {
                query: Query { pick, ..asked.query.clone() },
                clusters: asked.clusters.clone().and(ClusterFilter::only([member.name()])),
                ..asked.clone()
            })
        })
    }

    fn namesakes(&self, asked: &FleetQuery) -> Namesakes {
        self.config().namesakes(asked.query.kind().unwrap_or(Kind::Pod))
    }

    fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }
}

/// Leaves out the members that a rule says do not hold the metric.
fn for_holders<'a>(
    roster: &Roster,
    asked: &'a FleetQuery,
    policy: Policy<'_>,
) -> Cow<'a, FleetQuery> {
    if policy.has_every_member() {
        return Cow::Borrowed(asked);
    }
    let holders = roster.listed.iter().filter(|listed| policy.includes(listed.names()));
    let holders = ClusterFilter::only(holders.map(|listed| listed.name.as_str()));
    Cow::Owned(FleetQuery { clusters: asked.clusters.clone().and(holders), ..asked.clone() })
}
