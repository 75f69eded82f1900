//! What every request can reach.

use std::sync::Arc;

use rustls::sign::CertifiedKey;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::auth::AccessControl;
use super::journal::Journal;
use super::replicas::Replicas;
use super::telemetry::Telemetry;
use crate::fleet::Fleet;

pub struct App {
    pub(super) fleet: Arc<Fleet>,
    pub(super) access: AccessControl,
    pub(super) journal: Journal,
    pub(super) telemetry: Telemetry,
    pub(super) in_flight: Arc<Semaphore>,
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
        let in_flight = Arc::new(Semaphore::new(max_in_flight.min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            telemetry: Telemetry::new(fleet.clone(), certificate),
            journal: Journal::new(32 << 20),
            fleet,
            access,
            in_flight,
            draining,
            replicas,
        })
    }
}
