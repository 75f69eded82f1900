//! The front end: TLS, access control, routes and encodings.

mod app;
pub mod auth;
mod call;
mod connections;
mod encode;
mod guard;
mod history;
mod in_flight;
pub mod listener;
pub mod negotiate;
pub mod request;
mod routes;
pub mod startup;
mod status;
mod telemetry;
pub mod tls;

use std::sync::Arc;

use axum::Router;
use axum::response::Response;
use axum::routing::get;
use http::request::Parts;

pub use app::{App, AppOptions};
pub(crate) use encode::respond;
pub use encode::usage::CLUSTER_ANNOTATION;
pub(crate) use history::points::{AnswerState, Point};
pub(crate) use routes::explaining::Explanation;

impl listener::Handler for Arc<App> {
    fn handle(
        &self,
        request: Parts,
        peer: Arc<auth::Peer>,
    ) -> impl Future<Output = Response> + Send + use<> {
        guard::guard(self.clone(), request, peer)
    }
}

impl App {
    /// Our own metrics and nothing else, for anyone.
    pub fn metrics_router(self: &Arc<Self>) -> Router {
        let app: Arc<Self> = self.clone();
        Router::new().route("/metrics", get(async move || routes::health::own_metrics(&app)))
    }
}
