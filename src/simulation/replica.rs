//! The real controller, members and query pipeline, on a control plane in memory.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::api_server::FakeApiServer;
use crate::checkpoint::config_map::{Storage, StoredCopy};
use crate::client::access::Access;
use crate::cluster::checkpointer::Checkpointer;
use crate::cluster::controller::{Clusters, Controller};
use crate::config::Config;
use crate::informer::Progress;
use crate::inventory::{Inventory, Listing, MemberSpec, Presence, Unready};
use crate::member::Member;
use crate::member::api_client::ApiClient;
use crate::member::context::{Context, Settings};
use crate::member::source::Source;
use crate::model::failure::Failure;
use crate::model::query::Api;
use crate::model::scope::Scope;
use crate::query::Fleet;
use crate::source::{Connect, Remote};

pub const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// What replicas can reach of one member.
#[derive(Clone)]
pub struct Endpoints {
    pub server: Arc<FakeApiServer>,
    pub source: Arc<dyn Source>,
    pub is_reachable: watch::Sender<bool>,
}

pub struct ControlPlane {
    members: Vec<Endpoints>,
    listing: watch::Sender<Listing>,
    /// The checkpoint's ConfigMap, and who watches it.
    stored: Mutex<(StoredCopy, Vec<Arc<Notify>>)>,
    /// When it was written.
    pub writes: Mutex<Vec<Instant>>,
}

/// One life of the server. Dropping it is a crash.
pub struct Replica {
    pub fleet: Arc<Fleet>,
    checkpointer: Option<Checkpointer>,
    _controller: AbortOnDropHandle<()>,
}

/// Runs `story` under a paused clock.
pub fn simulate<T>(seed: u64, poll_time: Duration, story: impl Future<Output = T>) -> T {
    // The product's own jitter comes from here.
    fastrand::seed(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        crate::pacing::restart_clock();
        super::watchdog::start(poll_time);
        let outcome: T = story.await;
        super::watchdog::finish(seed);
        outcome
    })
}

impl ControlPlane {
    pub fn new(members: Vec<Endpoints>) -> Arc<Self> {
        let spec = |name: &&str| MemberSpec::new(name, Presence::Wanted(Ok(Arc::default())));
        let listed: Vec<MemberSpec> = NAMES[..members.len()].iter().map(spec).collect();
        let listing = watch::Sender::new(Listing { members: listed, progress: Progress::LISTED });
        Arc::new(Self { members, listing, stored: Mutex::default(), writes: Mutex::default() })
    }

    pub fn set_ready(&self, member: usize, is_ready: bool) {
        let unready =
            Unready { since: Some(crate::pacing::now()), ..Unready::because("not Ready") };
        let presence = if is_ready {
            Presence::Wanted(Ok(Arc::default()))
        } else {
            Presence::NotReady(unready)
        };
        self.listing.send_modify(|listing| listing.members[member].presence = presence);
    }

    /// Returns once the replica would be ready.
    pub async fn start(
        self: &Arc<Self>,
        settings: Settings,
        rules: &str,
        has_checkpoint: bool,
    ) -> Replica {
        let config =
            Config::parse(format!("apiVersion: fleet-metrics/v1\nrules: [{rules}]").as_bytes());
        let inventories = vec![Inventory::new("simulated", self.listing.subscribe())];
        let config = watch::channel(Arc::new(config.unwrap())).1;
        let clusters =
            Clusters::new(&inventories, settings, Default::default(), (config, Arc::default()));
        let controller = Controller::new(&clusters, inventories, Box::new(self.clone()), false);
        let controller =
            tokio::spawn(controller.run().instrument(tracing::error_span!("controller")));
        let checkpointer: Option<Checkpointer> = has_checkpoint.then(|| {
            let changed = Arc::new(Notify::new());
            changed.notify_one();
            self.stored.lock().1.push(changed.clone());
            Checkpointer::start(&clusters, Box::new((self.clone(), changed)))
        });
        if let Some(checkpointer) = &checkpointer {
            checkpointer.first_read().await;
        }
        let latest: Instant = Instant::now() + Duration::from_secs(30);
        clusters.shared.wait_for_status(latest, || clusters.registry.load().is_settled()).await;
        Replica {
            fleet: Fleet::new(clusters, None),
            checkpointer,
            _controller: AbortOnDropHandle::new(controller),
        }
    }
}

impl Replica {
    /// As on SIGTERM.
    pub async fn stop(mut self) {
        if let Some(checkpointer) = self.checkpointer.take() {
            checkpointer.finish().await;
        }
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.fleet.clusters.registry.load().members.iter().for_each(|member| member.context.stop());
    }
}

struct FakeRemote(Arc<Member>);

impl Remote for FakeRemote {
    fn member(&self) -> &Arc<Member> {
        &self.0
    }
}

impl Drop for FakeRemote {
    fn drop(&mut self) {
        self.0.context.stop();
    }
}

impl Connect for Arc<ControlPlane> {
    fn start(
        &self,
        context: Context,
        scope: Scope,
        _: Result<&Access, &String>,
    ) -> Arc<dyn Remote> {
        let number: usize = NAMES.iter().position(|name| **name == *context.name).unwrap();
        let Endpoints { server, source, is_reachable } = self.members[number].clone();
        let member: Arc<Member> =
            Member::new(ApiClient { context: Arc::new(context), server }, scope);
        member.start();
        // This stands in for discovery.
        let sources = member.sources.clone();
        member.context.spawn(async move {
            sources.fail(&Failure::Unreachable("refused".to_owned()));
            is_reachable.subscribe().wait_for(|is_reachable| *is_reachable).await.unwrap();
            sources.choose(Api::ALL.map(|_| Some(source.clone())));
        });
        Arc::new(FakeRemote(member))
    }
}

impl Storage for (Arc<ControlPlane>, Arc<Notify>) {
    fn changed(&self) -> &Notify {
        &self.1
    }

    fn read(&self) -> Option<Result<StoredCopy, Failure>> {
        Some(Ok(self.0.stored.lock().0.clone()))
    }

    fn write(&self, over: Option<String>, bytes: Vec<u8>) -> BoxFuture<'_, Result<(), Failure>> {
        let ((copy, watchers), mut writes) = (&mut *self.0.stored.lock(), self.0.writes.lock());
        if copy.resource_version != over {
            return Box::pin(std::future::ready(Err(Failure::status(409, ""))));
        }
        writes.push(Instant::now());
        *copy = StoredCopy {
            resource_version: Some(writes.len().to_string()),
            version: "1".to_owned(),
            bytes,
        };
        watchers.iter().for_each(|watcher| watcher.notify_one());
        Box::pin(std::future::ready(Ok(())))
    }
}
