//! `custom.metrics.k8s.io` and `external.metrics.k8s.io`.

use std::sync::Arc;

use super::asking::{Handled, fleet_query, refusal, require_read};
use super::{derived, explaining};
use crate::model::field_selector::{FieldSelector, MetadataField};
use crate::model::query::Series;
use crate::model::selector::Selector;
use crate::query::request::Answer;
use crate::server::app::App;
use crate::server::call::Call;
use crate::server::encode::values::{CustomItems, ExternalItems};
use crate::server::encode::{self, with_warnings};
use crate::server::negotiate::negotiate;
use crate::server::request::Target;
use crate::server::status::ApiError;

pub async fn custom(app: &App, call: &Arc<Call>, target: &Target) -> Handled {
    let Target { namespace, resource, name, subresource, .. } = target;
    let is_about_namespace: bool =
        resource == "metrics" && subresource.is_empty() && !namespace.is_empty();
    if call.info.verb == "list" && !namespace.is_empty() {
        return Err(ApiError::bad_request("the path names no object and no metric"));
    }
    // `namespaces/N/status` and `…/finalize` read as subresources, and describe no metric.
    if subresource.is_empty() && !is_about_namespace || resource == "namespaces" {
        return Err(ApiError::no_such_path());
    }
    require_read(call)?;
    let encoding = negotiate(&call.headers, &[])?.encoding;
    let (namespace, resource, name, metric): (&str, &str, &str, &str) = if is_about_namespace {
        ("", "namespaces", namespace, name)
    } else {
        (namespace, resource, name, subresource)
    };
    let fields: FieldSelector = call.info.selector("fieldSelector")?;
    if !fields.is_empty() && fields.pinned(MetadataField::Name) != Some(name) {
        return Err(ApiError::bad_request("fieldSelector can only repeat the name in the path"));
    }
    let mut selector: Selector = call.info.selector("metricLabelSelector")?;
    // An autoscaler's Object metric has no other selector in which to pick members.
    let clusters = selector.take_cluster_filter();
    let series =
        Series::Custom { resource: resource.to_owned(), metric: metric.to_owned(), selector };
    let explainer = explaining::explainer(app, call).await;
    let mut asked =
        fleet_query(call, series, namespace, Some(name).filter(|name| *name != "*"), explainer)?;
    asked.clusters = asked.clusters.and(clusters);
    let outcome =
        match derived::custom(app, call, &asked).await.transpose() {
            Some(derived) => derived,
            None => app.fleet.custom_values(&asked).await.map_err(|error| {
                refusal(error, &format!("metric {metric:?} of {resource} {name:?}"))
            }),
        };
    if let Some(explanation) = explaining::conclude(app, call, &asked, &outcome)? {
        return Ok(explanation);
    }
    let Answer { value: values, warnings } = outcome?;
    let items = CustomItems::new(values, target.version == "v1beta1");
    Ok(with_warnings(encode::list(items, encoding, call.clone()), &warnings))
}

pub async fn external(app: &App, call: &Arc<Call>, target: &Target) -> Handled {
    if target.namespace.is_empty() || call.info.verb == "get" {
        return Err(ApiError::no_such_path());
    }
    require_read(call)?;
    call.info.check_list_options()?;
    call.info.selector::<FieldSelector>("fieldSelector")?;
    if !target.name.is_empty() {
        // The list was authorized for one name, and series have none to filter by.
        app.access
            .authorize(&call.user, "list", &Target { name: String::new(), ..target.clone() })
            .await?;
    }
    let encoding = negotiate(&call.headers, &[])?.encoding;
    let asked = fleet_query(
        call,
        Series::External { metric: target.resource.clone() },
        &target.namespace,
        None,
        explaining::explainer(app, call).await,
    )?;
    let outcome = match derived::external(app, call, &asked).await.transpose() {
        Some(derived) => derived,
        None => app
            .fleet
            .external_values(&asked)
            .await
            .map_err(|error| refusal(error, &format!("external metric {:?}", target.resource))),
    };
    if let Some(explanation) = explaining::conclude(app, call, &asked, &outcome)? {
        return Ok(explanation);
    }
    let Answer { value, warnings } = outcome?;
    Ok(with_warnings(encode::list(ExternalItems(value), encoding, call.clone()), &warnings))
}
