//! The front end: TLS, access control, routes and encodings.

pub mod auth;
mod encode;
mod guard;
pub mod listener;
pub mod negotiate;
pub mod request;
mod routes;
mod status;
pub mod tls;

use std::sync::Arc;

use axum::Router;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::fleet::Fleet;
use auth::AccessControl;

/// What every request can reach.
pub struct App {
    fleet: Arc<Fleet>,
    access: AccessControl,
    in_flight: Arc<Semaphore>,
    /// Cancelled when shutdown begins, which makes `/readyz` fail.
    draining: CancellationToken,
}

pub fn router(
    fleet: Arc<Fleet>,
    access: AccessControl,
    max_in_flight: usize,
    draining: CancellationToken,
) -> Router {
    let in_flight = Arc::new(Semaphore::new(max_in_flight.min(Semaphore::MAX_PERMITS)));
    let app = Arc::new(App { fleet, access, in_flight, draining });
    routes::all(app.access.is_standalone())
        .layer(axum::middleware::from_fn_with_state(app.clone(), guard::guard))
        .with_state(app)
}
