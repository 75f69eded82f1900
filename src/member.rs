//! What is known about one cluster: its index, its caches and its health. A member knows no other
//! member, no inventory and no network. Whatever reaches its cluster feeds its indexes and hands
//! it sources.

pub mod budget;
pub mod cache;
pub mod context;
pub mod evidence;
pub mod health;
pub mod identity;
pub mod index;
pub mod source;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::model::failure::Failure;
use crate::model::query::{Api, Pick, Query};
use crate::model::scope::Scope;
use crate::pacing::jittered;
use cache::{Cache, Counters, Keys};
use context::{Context, Settings};
use evidence::{Evidence, Memory, Outcome};
use identity::Identity;
use index::{Census, Coverage, Indexes};
use source::Sources;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long an adapter may go on reporting a deleted pod.
const ADAPTER_LAG: Duration = Duration::from_secs(600);

/// Its tasks run until its context is stopped.
pub struct Member {
    pub context: Arc<Context>,
    pub scope: Scope,
    pub indexes: Arc<Indexes>,
    pub sources: Arc<Sources>,
    pub identity: Mutex<Identity>,
    /// In the order of [`Api::ALL`].
    caches: [Cache; 3],
}

pub enum Asked<'a> {
    Known(Evidence),
    /// A fetch is needed. It is sent when this is first polled.
    Pending(BoxFuture<'a, Evidence>),
}

impl Member {
    pub fn start(
        name: &str,
        scope: Scope,
        settings: Settings,
        counters: &Arc<Counters>,
    ) -> Arc<Self> {
        let context = Arc::new(Context::new(name, settings, &counters.memory));
        let (indexes, sources): (Arc<Indexes>, Arc<Sources>) = Default::default();
        let caches: [Cache; 3] = Api::ALL.map(|api| {
            Cache::new(api, context.clone(), indexes.clone(), sources.clone(), counters.clone())
        });
        let member =
            Arc::new(Self { context, scope, indexes, sources, identity: Mutex::default(), caches });
        member.context.spawn(member.clone().sweep());
        member
    }

    pub fn name(&self) -> &str {
        &self.context.name
    }

    /// Whether its first contact has either succeeded or failed.
    pub fn is_settled(&self) -> bool {
        let Indexes { pods, nodes, .. } = &*self.indexes;
        self.sources.failure().is_some()
            || self.sources.is_reached() && pods.is_settled() && nodes.is_settled()
    }

    /// Has the pods of a namespace, or of all, indexed. Returns whether their first list is still to come.
    pub fn expect_index(&self, namespace: Option<&str>) -> bool {
        let can_be_listed: bool = namespace.is_some() || self.scope.namespaces.is_none();
        if namespace.is_none() && can_be_listed {
            self.indexes.is_wanted_whole.notify_one();
        }
        let census: Census = self.indexes.pods.census(namespace, &Pick::All, Instant::now());
        can_be_listed && self.sources.is_reached() && census.coverage == Coverage::Unknown
    }

    /// Forgets past failures, because the credentials have changed.
    pub fn retry_now(&self) {
        self.caches.iter().for_each(Cache::retry_now);
    }

    /// Puts a query that `arrived` then, and whose caller waits until `deadline`.
    pub fn ask<'a>(&'a self, keys: &'a Keys, arrived: Instant, deadline: Instant) -> Asked<'a> {
        let query: &Query = keys.query();
        let census: Census = self.census(query, arrived);
        let evidence = move |(outcome, memory): (Outcome, Memory)| {
            let runs_pods = |namespace: &str| self.indexes.pods.may_have_objects_in(namespace);
            let has_objects: Option<bool> = match query.kind() {
                Some(_) => (census.matching > 0).then_some(true),
                None => query.home_namespace().map(runs_pods),
            };
            Evidence { outcome, memory, has_objects }
        };
        let plainly = move |outcome: Outcome| evidence((outcome, Memory::default()));
        // An index that is out of date cannot rule a member out.
        if census.matching == 0 && census.coverage == Coverage::Live {
            return Asked::Known(plainly(Outcome::RuledOut));
        }
        let cache: &Cache = &self.caches[query.api() as usize];
        match self.sources.get(query.api()) {
            None => Asked::Pending(Box::pin(async move {
                let until: Instant = deadline.min(arrived + self.context.settings.member_timeout);
                if timeout_at(until, self.sources.first_contact()).await.is_err() {
                    return plainly(Outcome::Unreached(Failure::Timeout));
                }
                match self.ask(keys, arrived, deadline) {
                    Asked::Known(evidence) => evidence,
                    Asked::Pending(evidence) => evidence.await,
                }
            })),
            Some(Err(failure)) => Asked::Known(plainly(Outcome::Unreached(failure))),
            Some(Ok(None)) => {
                self.sources.doubted.notify_one();
                Asked::Known(evidence((Outcome::Unserved, cache.recall(keys, arrived))))
            }
            Some(Ok(Some(source))) => {
                match cache.look_up(keys, census, source.can_widen(), arrived) {
                    Ok(found) => Asked::Known(evidence(found)),
                    Err(miss) => {
                        Asked::Pending(Box::pin(async move { evidence(miss.wait(deadline).await) }))
                    }
                }
            }
        }
    }

    /// What the index knows of the objects that `query` is about.
    fn census(&self, query: &Query, now: Instant) -> Census {
        if let Some(kind) = query.kind() {
            return self.indexes.of(kind).census(query.namespace.as_deref(), &query.pick, now);
        }
        // This starts the watch that tells later whether the member runs pods there.
        if query.home_namespace().is_some() {
            self.indexes.pods.census(query.home_namespace(), &Pick::All, now);
        }
        Census::default()
    }

    async fn sweep(self: Arc<Self>) {
        let Settings { max_age, max_stale, .. } = self.context.settings;
        loop {
            tokio::time::sleep(jittered(SWEEP_INTERVAL, 0.8, 1.0)).await;
            self.caches.iter().for_each(Cache::sweep);
            for index in [&self.indexes.pods, &self.indexes.nodes] {
                index.forget_deletions(max_age.max(max_stale) + ADAPTER_LAG);
            }
            self.context.health.announce_recovery();
        }
    }
}
