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

use super::app::App;
use super::call::Call;
use super::encode::Document;
use super::negotiate::negotiate;
use super::request::Target;
use super::status::ApiError;
use crate::cluster::status;
use crate::model::query::Api;
use crate::query::catalog;
use asking::{Handled, require_read};

/// Routes by the attributes that were authorized, so that no path is read in two ways.
pub async fn serve(app: &Arc<App>, call: Arc<Call>) -> Handled {
    let Some(target) = &call.info.target else { return serve_path(app, &call) };
    let served: Option<Api> = Api::of_group(&target.group)
        .filter(|api| api.versions().contains(&target.version.as_str()));
    match served {
        _ if target.is_odd => Err(ApiError::no_such_path()),
        Some(Api::Resource)
            if matches!(&*target.resource, "agents" | "replicas")
                && target.subresource == "proxy" =>
        {
            Box::pin(agents::serve(app, &call, target)).await
        }
        Some(Api::Resource) if target.resource == "clusters" => {
            Box::pin(clusters(app, &call, target)).await
        }
        Some(Api::Resource) => usage::serve(app, &call, target).await,
        Some(Api::Custom) => values::custom(app, &call, target).await,
        Some(Api::External) => values::external(app, &call, target).await,
        None if app.access.is_standalone() && target.group.is_empty() && target.version == "v1" => {
            core::serve(app, &call, target).await
        }
        None => Err(ApiError::no_such_path()),
    }
}

fn serve_path(app: &App, call: &Call) -> Handled {
    match call.info.path.as_str() {
        "/healthz" | "/livez" => Ok(health::live()),
        "/readyz" => health::ready(app),
        "/version" | "/version/" => Ok(health::version()),
        "/metrics" => Ok(health::own_metrics(app)),
        "/openapi/v2" => openapi::v2(call),
        "/openapi/v3" => openapi::v3_index(call),
        // Python's client ends these with a slash.
        "/api" | "/api/" if app.access.is_standalone() => core::versions(call),
        "/api/v1" | "/api/v1/" if app.access.is_standalone() => core::resources(call),
        path => match path.strip_prefix("/openapi/v3/apis/") {
            Some(group_version) => openapi::v3(call, group_version),
            None => discovery::serve(app, call),
        },
    }
}

/// The members' states. It lives in `metrics.k8s.io` because every installation routes that group
/// to us, and stays out of discovery because it is no Kubernetes type.
async fn clusters(app: &App, call: &Call, target: &Target) -> Handled {
    if !target.namespace.is_empty() || call.info.verb == "get" {
        return Err(ApiError::no_such_path());
    }
    require_read(call)?;
    let encoding = negotiate(&call.headers, &[])?.encoding;
    if call.info.parameter("view") == Some("metrics") {
        if !target.name.is_empty() {
            return Err(ApiError::bad_request("view=metrics is about all clusters"));
        }
        let catalog = serde_json::json!(catalog::catalog(&app.fleet.clusters).await);
        return Ok(Document::new("fleet-metrics/v1", "MetricList", catalog).render(encoding));
    }
    let mut report = status::report(&app.fleet.clusters);
    // A list that was authorized for one name must show no other.
    report.items.retain(|cluster| target.name.is_empty() || cluster.name == target.name);
    let document =
        Document::new("fleet-metrics/v1", "ClusterStatusList", serde_json::json!(report));
    Ok(document.render(encoding))
}
