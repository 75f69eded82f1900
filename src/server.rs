//! The front end: TLS, access control, routes and encodings.

mod app;
pub mod auth;
mod call;
mod connections;
mod encode;
mod guard;
mod in_flight;
mod journal;
pub mod listener;
pub mod negotiate;
pub mod replicas;
pub mod request;
mod routes;
mod status;
mod telemetry;
pub mod tls;

use std::sync::Arc;

use axum::Router;
use axum::routing::get;

pub use app::{App, AppOptions};
pub use encode::usage::CLUSTER_ANNOTATION;
pub(crate) use journal::history::{Point, State};
pub(crate) use routes::explaining::Explanation;

impl App {
    pub fn router(self: &Arc<Self>) -> Router {
        routes::all(self.access.is_standalone())
            .route("/metrics", get(routes::health::own_metrics))
            .layer(axum::middleware::from_fn_with_state(self.clone(), guard::guard))
            .with_state(self.clone())
    }

    /// Our own metrics and nothing else, for anyone.
    pub fn metrics_router(self: &Arc<Self>) -> Router {
        Router::new().route("/metrics", get(routes::health::own_metrics)).with_state(self.clone())
    }
}
