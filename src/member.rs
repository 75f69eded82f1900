//! Everything about one cluster. A member knows no other member, and no inventory.

mod budget;
pub mod bypass;
pub mod cache;
pub mod decode;
pub mod discovery;
mod fetch;
mod gate;
mod health;
mod identity;
pub mod index;
mod indexing;
pub mod scrape;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::client::access::Access;
use crate::client::failure::Failure;
use crate::client::reply::{Limits, Reply};
use crate::model::query::{Kind, Query};
use crate::model::scope::Scope;
use budget::{Budget, Priority};
use bypass::{Bypass, MEMBER_READ_HEADER, MetricsServer};
use cache::{Cache, Lookup, Plan};
use discovery::{Catalog, Discovery};
pub use fetch::{CustomValues, ExternalValues, Gap, Readings, Usage};
use health::{Health, HealthReport};
pub use identity::Identity;
use index::{Census, Index};
use scrape::{ScrapeSettings, Scraper};

/// Asks for names and labels alone, from servers that can leave out the rest.
pub const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// What all members have in common.
pub struct Settings {
    pub max_age: Duration,
    pub max_stale: Duration,
    pub member_timeout: Duration,
    /// Requests a second to one member; zero or less lifts the limit.
    pub qps: f64,
    pub burst: u32,
    /// The cache entries of the whole fleet, which share one bound.
    pub cache_entries: AtomicUsize,
    pub cache_hits: AtomicU64,
    pub cache_misses: AtomicU64,
    pub scrape: ScrapeSettings,
    /// `None` without a control plane.
    pub metrics_server: Option<MetricsServer>,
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
    scope: Scope,
    /// The last usable one.
    access: Mutex<Option<Access>>,
    identity: Mutex<Identity>,
    client: Client,
    bypass: Bypass,
    scraper: Scraper,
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

    fn set_access(&self, access: Result<&Access, &String>) {
        let marked: Result<Access, &String> = access.cloned().map(|mut marked| {
            self.identity.lock().address = Some(identity::address_of(&marked));
            *self.access.lock() = Some(marked.clone());
            marked.headers.push((MEMBER_READ_HEADER.to_owned(), "1".to_owned()));
            marked
        });
        self.bypass.forget();
        self.client.replace(marked.as_ref().map_err(|reason| *reason));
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
        let sent_at = Instant::now();
        let reply: Reply = self.client.get(path, accept, self.settings.reply_limits()).await?;
        self.health.answered(sent_at, false);
        Ok(reply)
    }
}

impl Member {
    pub fn start(
        name: &str,
        access: Result<&Access, &String>,
        scope: Scope,
        settings: Arc<Settings>,
    ) -> Self {
        let link = Arc::new(Link {
            name: name.to_owned(),
            scope,
            access: Mutex::default(),
            identity: Mutex::default(),
            client: Client::new(Err(&String::new())),
            bypass: Bypass::default(),
            scraper: Scraper::default(),
            budget: Budget::new(settings.qps, settings.burst),
            settings,
            health: Health::new(name),
            discovery: Discovery::default(),
            pods: Index::default(),
            nodes: Index::default(),
            stop: CancellationToken::new(),
        });
        let caches = Arc::new(Caches::default());
        link.set_access(access);
        link.spawn(discovery::follow(link.clone()));
        for kind in [Kind::Pod, Kind::Node] {
            if link.scope.is_lazy {
                link.index(kind).watch_by_namespace();
            } else {
                link.spawn(indexing::follow_cluster(link.clone(), kind));
            }
        }
        link.spawn(sweep(link.clone(), caches.clone()));
        Self { link, caches }
    }

    pub fn name(&self) -> &str {
        &self.link.name
    }

    pub fn scope(&self) -> &Scope {
        &self.link.scope
    }

    /// The metric names that have been seen on its scraped pods.
    pub fn scraped_names(&self) -> Vec<String> {
        self.link.scraper.names()
    }

    pub fn health(&self) -> HealthReport {
        self.link.health.report()
    }

    pub fn identity(&self) -> Identity {
        *self.link.identity.lock()
    }

    pub fn is_at(&self, access: &Access) -> bool {
        self.link.access.lock().as_ref().is_some_and(|own| own.server == access.server)
    }

    /// Takes on new credentials for the same cluster, and keeps the index and the caches.
    pub fn replace_access(&self, access: Result<&Access, &String>) {
        self.link.set_access(access);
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
        let count = |kind: Kind, namespace: Option<&str>| {
            let census: Census = self.index_of(kind).census(namespace, &query.pick, now);
            if let Some(namespace) = namespace.filter(|_| census.needs_watch) {
                indexing::start_namespace(&self.link, namespace, now);
            }
            census
        };
        if let Some(kind) = query.kind() {
            return count(kind, query.namespace.as_deref());
        }
        // The watch tells later whether this member may hold a share of the value.
        if self.link.scope.is_lazy && query.home_namespace().is_some() {
            count(Kind::Pod, query.home_namespace());
        }
        Census::default()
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

/// A member's failure in words for any caller.
pub fn explain(failure: &Failure) -> String {
    format!("{}{}", failure.summary(), cure(failure))
}

fn cure(failure: &Failure) -> &'static str {
    match failure {
        Failure::Status { code: 401, .. } => "; its credentials are wrong or have expired",
        Failure::Status { code: 403, .. } => "; its credentials lack the role in manifests/member",
        _ => "",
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
