//! What every request can reach.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::auth::AccessControl;
use super::encode::Rendered;
use super::history::History;
use super::in_flight::InFlight;
use super::telemetry::Telemetry;
use crate::agent::replicas::Replicas;
use crate::query::Fleet;

/// The discovery documents that list metrics, by path and form, each with a digest of the names.
type Documents = HashMap<(String, &'static str), (u64, Rendered)>;

pub struct App {
    pub(super) fleet: Arc<Fleet>,
    pub(super) access: AccessControl,
    pub(super) history: History,
    pub(super) discovery: Mutex<Documents>,
    pub(super) telemetry: Telemetry,
    pub(super) in_flight: Arc<InFlight>,
    /// Cancelled when shutdown begins, which makes `/readyz` fail.
    pub(super) draining: CancellationToken,
    pub(super) replicas: Option<Arc<Replicas>>,
}

#[derive(Default)]
pub struct AppOptions {
    pub max_in_flight: usize,
    pub draining: CancellationToken,
    /// `None` unless agents are accepted.
    pub replicas: Option<Arc<Replicas>>,
}

impl App {
    pub fn new(
        fleet: Arc<Fleet>,
        access: AccessControl,
        certificate: watch::Receiver<Arc<CertifiedKey>>,
        AppOptions { max_in_flight, draining, replicas }: AppOptions,
    ) -> Arc<Self> {
        Arc::new(Self {
            telemetry: Telemetry::new(fleet.clone(), certificate),
            history: History::new(fleet.clusters.shared.memory.history.clone()),
            fleet,
            access,
            in_flight: InFlight::new(max_in_flight),
            discovery: Default::default(),
            draining,
            replicas,
        })
    }
}
