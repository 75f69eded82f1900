//! Everything about one cluster. A member knows no other member, and no inventory.

mod budget;
pub mod cache;
mod decode;
pub mod discovery;
mod fetch;
mod gate;
mod health;
pub mod index;
mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::client::access::Access;
use crate::client::failure::Failure;
use crate::client::reply::{Limits, Reply};
use crate::model::query::{Kind, Query};
use budget::{Budget, Priority};
use cache::{Cache, Lookup, Plan};
use discovery::{Catalog, Discovery};
pub use fetch::{CustomValues, ExternalValues, Readings, Usage};
use health::Health;
use index::{Census, Index};

/// Asks for names and labels alone, from servers that can leave out the rest.
pub const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// What all members have in common.
#[derive(Debug)]
pub struct Settings {
    pub max_age: Duration,
    pub max_stale: Duration,
    pub member_timeout: Duration,
    /// Requests a second to one member; zero or less lifts the limit.
    pub qps: f64,
    pub burst: u32,
    /// The cache entries of the whole fleet, which share one bound.
    pub cache_entries: AtomicUsize,
}

impl Settings {
    fn reply_limits(&self) -> Limits {
        let silence: Duration = self.member_timeout.max(Duration::from_secs(15));
        Limits { silence, total: silence.max(Duration::from_secs(60)), bytes: 128 << 20 }
    }
}

/// One running member. Dropping it ends its tasks and closes its connections.
pub struct Member {
    link: Arc<Link>,
    caches: Arc<Caches>,
}

/// What a member's background tasks share.
pub struct Link {
    name: String,
    settings: Arc<Settings>,
    client: Client,
    budget: Budget,
    health: Health,
    discovery: Discovery,
    pods: Index,
    nodes: Index,
    stop: CancellationToken,
}

#[derive(Default)]
pub struct Caches {
    usage: Cache<Usage>,
    custom: Cache<CustomValues>,
    external: Cache<ExternalValues>,
}

impl Link {
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    fn index(&self, kind: Kind) -> &Index {
        match kind {
            Kind::Pod => &self.pods,
            Kind::Node => &self.nodes,
        }
    }

    /// A GET that everything else depends on, so it does not queue behind refreshes.
    async fn get(&self, path: &str, accept: &str) -> Result<Reply, Failure> {
        self.budget.take(Priority::Urgent).await;
        self.client.get(path, accept, self.settings.reply_limits()).await
    }
}

impl Member {
    pub fn start(name: &str, access: Result<&Access, &String>, settings: Arc<Settings>) -> Self {
        let link = Arc::new(Link {
            name: name.to_owned(),
            client: Client::new(access),
            budget: Budget::new(settings.qps, settings.burst),
            settings,
            health: Health::new(name),
            discovery: Discovery::default(),
            pods: Index::default(),
            nodes: Index::default(),
            stop: CancellationToken::new(),
        });
        let caches = Arc::new(Caches::default());
        link.spawn(discovery::follow(link.clone()));
        link.spawn(watch::follow_cluster(link.clone(), Kind::Pod));
        link.spawn(watch::follow_cluster(link.clone(), Kind::Node));
        link.spawn(sweep(link.clone(), caches.clone()));
        Self { link, caches }
    }

    pub fn name(&self) -> &str {
        &self.link.name
    }

    /// Takes on new credentials for the same cluster, and keeps the index and the caches.
    pub fn replace_access(&self, access: Result<&Access, &String>) {
        self.link.client.replace(access);
        self.caches.usage.retry_now();
        self.caches.custom.retry_now();
        self.caches.external.retry_now();
    }

    /// Whether its first contact has either succeeded or failed.
    pub fn is_settled(&self) -> bool {
        let link: &Link = &self.link;
        match link.discovery.catalog() {
            None => false,
            Some(Err(_)) => true,
            Some(Ok(_)) => link.pods.is_settled() && link.nodes.is_settled(),
        }
    }

    /// The metrics APIs that it served when last asked; `None` if it was never reached.
    pub fn catalog(&self) -> Option<Arc<Catalog>> {
        self.link.discovery.catalog()?.ok()
    }

    pub fn index_of(&self, kind: Kind) -> &Index {
        self.link.index(kind)
    }

    /// What the index knows of the objects that `query` is about.
    pub fn census(&self, query: &Query, now: Instant) -> Census {
        let Some(kind) = query.kind() else { return Census::default() };
        let census: Census =
            self.index_of(kind).census(query.namespace.as_deref(), &query.pick, now);
        if let Some(namespace) = query.namespace.as_deref().filter(|_| census.needs_watch) {
            watch::start_namespace(&self.link, namespace, now);
        }
        census
    }

    /// Answers from memory, or starts the fetch that the answer has to wait for.
    pub fn look_up<T: Readings>(&self, plan: &Plan, census: Census, now: Instant) -> Lookup<T> {
        T::cache(&self.caches).look_up(&self.link, plan, census, now)
    }

    /// Whether leaving this member out could make a merged value wrong.
    pub fn may_hold_share<T: Readings>(&self, plan: &Plan) -> bool {
        let runs_pods = |namespace: &str| self.link.pods.may_have_objects_in(namespace);
        T::cache(&self.caches).gave_before(plan)
            || self.catalog().is_some() && plan.query().home_namespace().is_some_and(runs_pods)
    }

    /// Asks the member now, past the cache.
    pub async fn get_live(&self, path: &str, accept: &str) -> Result<Reply, Failure> {
        if let Some(Err(failure)) = self.link.discovery.catalog() {
            return Err(failure);
        }
        let reply =
            tokio::time::timeout(self.link.settings.member_timeout, self.link.get(path, accept));
        reply.await.unwrap_or(Err(Failure::Timeout))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.link.stop.cancel();
    }
}

async fn sweep(link: Arc<Link>, caches: Arc<Caches>) {
    loop {
        tokio::time::sleep(crate::pacing::jittered(SWEEP_INTERVAL, 0.8, 1.0)).await;
        caches.usage.sweep(&link);
        caches.custom.sweep(&link);
        caches.external.sweep(&link);
        link.health.announce_recovery();
    }
}
