//! What is known about one cluster: its informers, its index, its caches and its health. A member
//! knows no other member and no inventory, and the network only through two interfaces: its API
//! server and its sources.

pub mod api_client;
pub mod cache;
pub mod context;
pub mod details;
pub mod discovery;
pub mod health;
pub mod identity;
pub mod index;
mod indexing;
pub mod outcome;
pub mod pager;
pub mod rate_limiter;
mod reflector;
pub mod source;
pub mod store;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::model::failure::Failure;
use crate::model::pod::PodDetails;
use crate::model::query::{Api, Pick, Query};
use crate::model::quota::Reservation;
use crate::model::scope::Scope;
use crate::pacing::jittered;
use api_client::ApiClient;
use cache::{Cache, Keys};
use context::{Context, Settings};
use identity::ClusterIdentity;
use index::{Census, Coverage, Indexes};
use outcome::Outcome;
use source::Sources;
use store::Stores;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long an adapter may go on reporting a deleted pod.
const ADAPTER_LAG: Duration = Duration::from_secs(600);

/// Its tasks run until its context is stopped.
pub struct Member {
    pub context: Arc<Context>,
    pub scope: Scope,
    pub indexes: Arc<Indexes>,
    pub sources: Arc<Sources>,
    pub identity: Mutex<ClusterIdentity>,
    pub api: ApiClient,
    pub pod_stores: Arc<Stores<Arc<PodDetails>>>,
    /// In the order of [`Api::ALL`].
    caches: [Cache; 3],
}

pub enum Asked<'a> {
    Known(Outcome),
    /// A fetch is needed. It is sent when this is first polled.
    Pending(BoxFuture<'a, Outcome>),
}

impl Asked<'_> {
    pub async fn outcome(self) -> Outcome {
        match self {
            Self::Known(outcome) => outcome,
            Self::Pending(wait) => wait.await,
        }
    }
}

impl Member {
    pub fn new(api: ApiClient, scope: Scope) -> Arc<Self> {
        let (context, indexes): (Arc<Context>, Arc<Indexes>) =
            (api.context.clone(), Arc::default());
        let sources = Arc::new(Sources::new(context.shared.status_changed.clone()));
        let caches: [Cache; 3] =
            Api::ALL.map(|it| Cache::new(it, context.clone(), indexes.clone(), sources.clone()));
        let (pod_stores, identity) = (Stores::new(&api, ["/api/v1", "pods"]), Mutex::default());
        Arc::new(Self { context, scope, indexes, sources, identity, api, pod_stores, caches })
    }

    pub fn start(self: &Arc<Self>) {
        indexing::start(&self.api, &self.indexes, self.scope.is_lazy);
        self.context.spawn(self.clone().sweep());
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

    /// Whether it answers, and its first lists are still being read.
    pub fn is_listing(&self) -> bool {
        self.sources.is_reached() && !self.is_settled()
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
    pub fn ask<'a>(
        &'a self,
        keys: &'a Keys,
        census: Census,
        arrived: Instant,
        deadline: Instant,
    ) -> Asked<'a> {
        let api: Api = keys.query().api();
        let cache: &Cache = &self.caches[api as usize];
        match self.sources.get(api) {
            None => Asked::Pending(Box::pin(async move {
                let until: Instant = deadline.min(arrived + self.context.settings.member_timeout);
                match timeout_at(until, self.sources.first_contact()).await {
                    Ok(()) => {
                        let census: Census = self.census(keys.query(), arrived);
                        self.ask(keys, census, arrived, deadline).outcome().await
                    }
                    Err(_) => Outcome::Unreached(Failure::Timeout),
                }
            })),
            Some(Err(failure)) => Asked::Known(Outcome::Unreached(failure)),
            Some(Ok(None)) => {
                self.sources.doubted.notify_one();
                Asked::Known(Outcome::Unserved(cache.recall(keys, arrived)))
            }
            Some(Ok(Some(source))) => {
                match cache.look_up(keys, census, source.can_batch(keys.query()), arrived) {
                    Ok(outcome) => Asked::Known(outcome),
                    Err(miss) => Asked::Pending(Box::pin(miss.wait(deadline))),
                }
            }
        }
    }

    /// What the index knows of the objects that `query` is about.
    pub fn census(&self, query: &Query, now: Instant) -> Census {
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
        let mut deletions: Reservation = self.context.quota.reserve(0);
        loop {
            tokio::time::sleep(jittered(SWEEP_INTERVAL, 0.8, 1.0)).await;
            self.caches.iter().for_each(Cache::sweep);
            let Indexes { pods, nodes, .. } = &*self.indexes;
            let keep = |age: Duration| pods.forget_deletions(age) + nodes.forget_deletions(age);
            if deletions.resize(keep(max_age.max(max_stale) + ADAPTER_LAG)).is_err() {
                let _ = deletions.resize(keep(Duration::ZERO));
            }
            self.context.health.announce_recovery();
        }
    }
}
