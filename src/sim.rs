//! Simulated member clusters that speak the real protocol over TLS on loopback, for the demo, the
//! fault tests and the benchmark. They share only `model` and `pki` with the code that they test.

mod adapter;
mod api;
mod core;
mod exporters;
mod fault;
mod listener;
mod metrics;
mod prometheus;
mod reply;
mod shared;
pub mod world;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::client::access::Access;
use crate::pki::{Authority, YEAR, random_token};
pub use adapter::Adapter;
pub use fault::{Fault, Reach};
use shared::MemberState;
use world::World;

/// What a member has served since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Requests for metric values; discovery is not among them.
    pub metrics_requests: u64,
    pub requests: u64,
    /// On the wire, TLS included.
    pub bytes_sent: u64,
    pub open_connections: u64,
}

/// One running member. Dropping it stops it.
pub struct SimMember {
    pub name: String,
    pub address: SocketAddr,
    pub ca: String,
    shared: Arc<MemberState>,
    _stop: DropGuard,
}

impl SimMember {
    /// Every answer is held back for `round_trip`.
    pub fn start(name: &str, mut world: World, round_trip: Duration) -> anyhow::Result<Self> {
        let authority = Authority::new(name)?;
        let hosts: [&str; 2] = ["127.0.0.1", "localhost"];
        let identities =
            [authority.serving(&hosts, YEAR)?, authority.serving(&hosts, Duration::ZERO)?];
        world.token.get_or_insert(random_token()?);
        world.uid.get_or_insert(random_token()?);
        let shared = Arc::new(MemberState {
            world: RwLock::new(world),
            fault: watch::Sender::new(None),
            log: Mutex::default(),
            metrics_requests: 0.into(),
            requests: 0.into(),
            bytes_sent: 0.into(),
            connections: 0.into(),
            edits: 0.into(),
            whole_list: Mutex::default(),
            routes: Mutex::default(),
            round_trip,
        });
        let stop = CancellationToken::new();
        let address: SocketAddr = listener::start(shared.clone(), &identities, stop.clone())?;
        Ok(Self {
            name: name.to_owned(),
            address,
            ca: authority.certificate,
            shared,
            _stop: stop.drop_guard(),
        })
    }

    pub fn access(&self) -> Access {
        Access {
            server: format!("https://{}", self.address),
            ca_bundle: Some(self.ca.clone().into_bytes()),
            token: self.shared.world.read().token.clone(),
            ..Access::default()
        }
    }

    pub fn world(&self) -> RwLockWriteGuard<'_, World> {
        let world = self.shared.world.write();
        self.shared.edits.fetch_add(1, Ordering::SeqCst);
        world
    }

    pub fn fail(&self, fault: Fault, reach: Reach) {
        self.shared.fault.send_replace(Some((fault, reach)));
    }

    /// Hands the requests that bear `token` to another cluster, as a gateway like Teleport does.
    pub fn route_token(&self, token: &str, other: &Self) {
        self.shared.routes.lock().insert(format!("Bearer {token}"), other.shared.clone());
    }

    pub fn recover(&self) {
        self.shared.fault.send_replace(None);
    }

    pub fn traffic(&self) -> Traffic {
        let read = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        Traffic {
            metrics_requests: read(&self.shared.metrics_requests),
            requests: read(&self.shared.requests),
            bytes_sent: read(&self.shared.bytes_sent),
            open_connections: read(&self.shared.connections),
        }
    }

    /// The decoded paths and queries of the latest requests since the last call.
    pub fn take_log(&self) -> Vec<String> {
        self.shared.log.lock().drain(..).collect()
    }
}

/// A kubeconfig with one context for each member.
pub fn kubeconfig<'a>(members: impl IntoIterator<Item = &'a SimMember>) -> String {
    let accesses: Vec<(&str, Access)> =
        members.into_iter().map(|member| (member.name.as_str(), member.access())).collect();
    crate::client::kubeconfig::render(accesses.iter().map(|(name, access)| (*name, access)))
}
