//! The fleet as one cluster: the controller, the fan-out and the merge rules.

pub mod config;
mod controller;
mod core_objects;
mod delegates;
mod fan_out;
mod namesakes;
pub mod report;
mod roster;
mod shares;
#[cfg(test)]
mod simulation;
mod twins;
mod usage;
mod values;
mod verdict;
mod warnings;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;

use crate::inventory::Inventory;
use crate::inventory::ProxyPods;
use crate::member::cache::Counters;
use crate::member::context::Settings;
use crate::model::field_selector::FieldSelector;
use crate::model::query::{Api, Kind, Pick, Query};
use crate::model::selector::ClusterFilter;
use crate::model::value::{CustomValue, ExternalValue};
use crate::remote::SourceOptions;
use config::{Config, Namesakes, Policy};
use controller::Published;
pub use core_objects::CoreObject;
use delegates::Delegation;
pub use fan_out::FleetQuery;
use report::FleetReport;
use shares::Shares;
pub use shares::{Answer, QueryError};
pub use usage::{Refinement, UsageList};
pub use warnings::name_members;

/// Lists of more samples than this are put together away from the request workers.
const INLINE_MERGE_SAMPLES: usize = 5_000;

pub struct Fleet {
    published: Arc<Published>,
    config: watch::Receiver<Arc<Config>>,
    proxy_pods: Option<Arc<ProxyPods>>,
    inventories: Vec<&'static str>,
}

impl Fleet {
    pub fn start(
        inventories: Vec<Inventory>,
        settings: Settings,
        options: SourceOptions,
        config: watch::Receiver<Arc<Config>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: config.clone(),
            proxy_pods: inventories.iter().find_map(|inventory| inventory.proxy_pods.clone()),
            inventories: inventories.iter().map(|inventory| inventory.name).collect(),
            published: controller::start(inventories, settings, options, config),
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

    pub async fn list_usage(
        &self,
        asked: &FleetQuery,
        refinement: Refinement,
    ) -> Result<Answer<UsageList>, QueryError> {
        let (list, shares) = self.usage(asked, refinement, self.namesakes(asked)).await?;
        let is_empty: bool = list.count() == 0;
        shares.into_list(list, is_empty)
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

    /// The pods or nodes themselves, asked live.
    pub async fn core_objects(
        &self,
        asked: &FleetQuery,
        fields: &FieldSelector,
    ) -> Result<Answer<Vec<CoreObject>>, QueryError> {
        let roster = self.published.roster.load_full();
        core_objects::list(&roster, asked, fields, self.namesakes(asked)).await
    }

    async fn gather(&self, asked: &FleetQuery) -> Shares {
        let roster = self.published.roster.load_full();
        match self.proxy_pods.as_ref().and_then(|proxies| Delegation::of(&asked.query, proxies)) {
            Some(delegation) => Box::pin(delegation.fan_out(&roster, asked)).await,
            None => fan_out::fan_out(&roster, asked).await,
        }
    }

    /// The shares of those members that may hold the metric.
    async fn gather_holders(&self, asked: &FleetQuery, policy: Policy<'_>) -> Shares {
        if policy.has_every_member() {
            return self.gather(asked).await;
        }
        let roster = self.published.roster.load_full();
        let holders = roster.listed.iter().filter(|listed| policy.includes(listed.names()));
        let holders = ClusterFilter::only(holders.map(|listed| listed.name.as_str()));
        Box::pin(
            self.gather(&FleetQuery {
                clusters: asked.clusters.clone().and(holders),
                ..asked.clone()
            }),
        )
        .await
    }

    async fn usage(
        &self,
        asked: &FleetQuery,
        refinement: Refinement,
        setting: Namesakes,
    ) -> Result<(UsageList, Shares), QueryError> {
        let kind: Kind = asked.query.kind().unwrap_or(Kind::Pod);
        let mut shares: Shares = self.gather(asked).await;
        let samples: usize = shares.views().map(|(_, view)| view.rows.len()).sum();
        let merge = move || {
            Ok((
                namesakes::apply(usage::assemble(kind, &mut shares, &refinement), setting)?,
                shares,
            ))
        };
        if samples <= INLINE_MERGE_SAMPLES {
            return merge();
        }
        let job = tokio::task::spawn_blocking(merge);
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
                deadline: asked.deadline,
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
