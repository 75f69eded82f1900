//! Which handler answers which path.

mod agents;
mod asking;
mod core;
mod derived;
mod discovery;
pub mod explaining;
pub mod health;
mod openapi;
mod usage;
mod values;

use std::sync::Arc;

use axum::extract::State;
use axum::routing::get;
use axum::{Extension, Router};

use super::app::App;
use super::call::Call;
use super::encode::Document;
use super::negotiate::negotiate;
use super::request::Target;
use super::status::ApiError;
use crate::model::query::Api;
use asking::{Handled, require_read};

pub fn all(is_standalone: bool) -> Router<Arc<App>> {
    let router = Router::new()
        .route("/healthz", get(health::live))
        .route("/livez", get(health::live))
        .route("/readyz", get(health::ready))
        .route("/version", get(health::version))
        .route("/version/", get(health::version))
        .route("/openapi/v2", get(openapi::v2))
        .route("/openapi/v3", get(openapi::v3_index))
        .route("/openapi/v3/apis/{group}/{version}", get(openapi::v3))
        .fallback(api);
    if is_standalone {
        // Python's client ends these with a slash.
        ["", "/"].into_iter().fold(router, |router, end| {
            router
                .route(&format!("/api{end}"), get(core::versions))
                .route(&format!("/api/v1{end}"), get(core::resources))
        })
    } else {
        router
    }
}

/// Resource paths are routed by the attributes that were authorized, not matched a second time.
async fn api(State(app): State<Arc<App>>, Extension(call): Extension<Arc<Call>>) -> Handled {
    let Some(target) = &call.info.target else { return discovery::serve(&app, &call) };
    let served: Option<Api> = Api::of_group(&target.group)
        .filter(|api| api.versions().contains(&target.version.as_str()));
    match served {
        _ if target.is_odd => Err(ApiError::no_such_path()),
        Some(Api::Resource)
            if matches!(&*target.resource, "agents" | "replicas")
                && target.subresource == "proxy" =>
        {
            Box::pin(agents::serve(&app, &call, target)).await
        }
        Some(Api::Resource) if target.resource == "clusters" => clusters(&app, &call, target),
        Some(Api::Resource) => usage::serve(&app, &call, target).await,
        Some(Api::Custom) => values::custom(&app, &call, target).await,
        Some(Api::External) => values::external(&app, &call, target).await,
        None if app.access.is_standalone() && target.group.is_empty() && target.version == "v1" => {
            core::serve(&app, &call, target).await
        }
        None => Err(ApiError::no_such_path()),
    }
}

/// The members' states. It lives in `metrics.k8s.io` because every installation routes that group
/// to us, and stays out of discovery because it is no Kubernetes type.
fn clusters(app: &App, call: &Call, target: &Target) -> Handled {
    if !target.namespace.is_empty() || call.info.verb == "get" {
        return Err(ApiError::no_such_path());
    }
    require_read(call)?;
    let encoding = negotiate(&call.headers, &[])?.encoding;
    if call.info.parameter("view") == Some("metrics") {
        if !target.name.is_empty() {
            return Err(ApiError::bad_request("view=metrics is about all clusters"));
        }
        let catalog = serde_json::json!(app.fleet.catalog());
        return Ok(Document::new("fleet-metrics/v1", "MetricList", catalog).render(encoding));
    }
    let mut report = app.fleet.report();
    // A list that was authorized for one name must show no other.
    report.items.retain(|cluster| target.name.is_empty() || cluster.name == target.name);
    let document =
        Document::new("fleet-metrics/v1", "ClusterStatusList", serde_json::json!(report));
    Ok(document.render(encoding))
}
