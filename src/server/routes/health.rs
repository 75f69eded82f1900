//! Probes, the version and our own metrics. None of them waits on a member.

use axum::response::Response;
use http::StatusCode;
use serde_json::json;

use super::asking::Handled;
use crate::server::app::App;
use crate::server::encode::respond;
use crate::server::status::ApiError;

pub fn live() -> Response {
    respond("text/plain; charset=utf-8", "ok")
}

pub fn ready(app: &App) -> Handled {
    let not_ready = |reason: &str| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason));
    if app.draining.is_cancelled() {
        return not_ready("shutting down");
    }
    if !*app.fleet.clusters.is_ready.borrow() {
        return not_ready("waiting for the inventory and for the first contact with each member");
    }
    Ok(live())
}

/// `major` and `minor` name the Kubernetes release whose protocol is spoken, since clients compare
/// them with their own.
pub fn version() -> Response {
    let version = json!({
        "major": "1",
        "minor": "34",
        "gitVersion": concat!("v1.34.0+fleet-metrics-", env!("CARGO_PKG_VERSION")),
        "compiler": "rustc",
        "platform": format!("{}/{}", std::env::consts::OS, std::env::consts::ARCH),
    });
    respond("application/json", format!("{version:#}\n"))
}

pub fn own_metrics(app: &App) -> Response {
    respond("text/plain; version=0.0.4; charset=utf-8", app.telemetry.render())
}
