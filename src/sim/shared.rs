//! What a simulated member's tasks share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::fault::{Fault, Reach};
use super::world::World;

pub struct MemberState {
    pub world: RwLock<World>,
    pub fault: watch::Sender<Option<(Fault, Reach)>>,
    /// The paths of the latest requests.
    pub log: Mutex<std::collections::VecDeque<String>>,
    pub metrics_requests: AtomicU64,
    pub requests: AtomicU64,
    pub bytes_sent: AtomicU64,
    pub connections: AtomicU64,
    /// The other clusters behind this address, by `Authorization` header.
    pub routes: Mutex<HashMap<String, Arc<MemberState>>>,
    pub round_trip: Duration,
    /// How often the world has been opened for changes.
    pub edits: AtomicU64,
    /// The last list of all pods' metrics, with the count of edits at which it was made.
    pub whole_list: Mutex<Option<(u64, http::Response<bytes::Bytes>)>>,
}
