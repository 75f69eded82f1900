//! The front end: TLS, access control, routes and encodings.

pub mod auth;
mod encode;
mod guard;
pub mod listener;
pub mod negotiate;
pub mod request;
mod routes;
mod status;
mod telemetry;
pub mod tls;

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use rustls::sign::CertifiedKey;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::fleet::Fleet;
use auth::AccessControl;
pub use encode::usage::CLUSTER_ANNOTATION;
use telemetry::Telemetry;

/// What every request can reach.
pub struct App {
    fleet: Arc<Fleet>,
    access: AccessControl,
    certificate: watch::Receiver<Arc<CertifiedKey>>,
    telemetry: Telemetry,
    in_flight: Arc<Semaphore>,
    /// Cancelled when shutdown begins, which makes `/readyz` fail.
    draining: CancellationToken,
}

impl App {
    pub fn new(
        fleet: Arc<Fleet>,
        access: AccessControl,
        certificate: watch::Receiver<Arc<CertifiedKey>>,
        max_in_flight: usize,
        draining: CancellationToken,
    ) -> Arc<Self> {
        let in_flight = Arc::new(Semaphore::new(max_in_flight.min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            fleet,
            access,
            certificate,
            in_flight,
            draining,
            telemetry: Telemetry::default(),
        })
    }

    pub fn router(self: &Arc<Self>) -> Router {
        routes::all(self.access.is_standalone())
            .route("/metrics", get(telemetry::serve))
            .layer(axum::middleware::from_fn_with_state(self.clone(), guard::guard))
            .with_state(self.clone())
    }

    /// Our own metrics and nothing else, for anyone.
    pub fn metrics_router(self: &Arc<Self>) -> Router {
        Router::new().route("/metrics", get(telemetry::serve)).with_state(self.clone())
    }
}
