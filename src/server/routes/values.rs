//! `custom.metrics.k8s.io` and `external.metrics.k8s.io`.

use std::sync::Arc;

use super::asking::{Handled, explain, fleet_query, require_read};
use crate::fleet::{Answer, FleetQuery, QueryError};
use crate::model::field_selector::{Field, FieldSelector};
use crate::model::query::{Api, Pick, Query, Series};
use crate::model::selector::Selector;
use crate::model::text::is_path_segment;
use crate::model::value::{CustomValue, Merge, ValueContext};
use crate::server::app::App;
use crate::server::call::Call;
use crate::server::encode::values::{CustomItems, ExternalItems};
use crate::server::encode::{self, with_warnings};
use crate::server::negotiate::negotiate;
use crate::server::request::Target;
use crate::server::status::ApiError;

/// Marks a Namespace's metric as standing for an external one.
const EXTERNAL_PREFIX: &str = "external:";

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
    if !fields.is_empty() && fields.pinned(Field::Name) != Some(name) {
        return Err(ApiError::bad_request("fieldSelector can only repeat the name in the path"));
    }
    let mut selector: Selector = call.info.selector("metricLabelSelector")?;
    // An autoscaler's Object metric has no other selector in which to pick members.
    let clusters = selector.take_cluster_filter();
    let series =
        Series::Custom { resource: resource.to_owned(), metric: metric.to_owned(), selector };
    let (mut asked, _) =
        fleet_query(call, series, namespace, Some(name).filter(|name| *name != "*"))?;
    asked.clusters = asked.clusters.and(clusters);
    let answer = match metric.strip_prefix(EXTERNAL_PREFIX).filter(|_| is_about_namespace) {
        Some(external) if name == "*" || !is_path_segment(external) => {
            return Err(ApiError::bad_request("an external metric needs a name and one namespace"));
        }
        Some(external) => {
            let (group, version) =
                (Api::External.group().to_owned(), Api::External.versions()[0].to_owned());
            let original = Target {
                group,
                version,
                namespace: name.to_owned(),
                resource: external.to_ascii_lowercase(),
                ..Target::default()
            };
            app.access.authorize(&call.user, "list", &original).await?;
            external_as_object(app, asked, name, external).await
        }
        None => app.fleet.custom_values(&asked).await,
    };
    let Answer { value: values, warnings } = answer
        .map_err(|error| explain(error, &format!("metric {metric:?} of {resource} {name:?}")))?;
    let items = CustomItems { values, is_v1beta1: target.version == "v1beta1" };
    Ok(with_warnings(encode::list(items, encoding, call.clone()), &warnings))
}

/// Adds the merged series into one value, as an autoscaler would with an External metric.
async fn external_as_object(
    app: &App,
    asked: FleetQuery,
    namespace: &str,
    metric: &str,
) -> Result<Answer<Vec<CustomValue>>, QueryError> {
    let Series::Custom { selector, .. } = asked.query.series else {
        return Err(QueryError::NotFound(Vec::new()));
    };
    // An autoscaler lower-cases the name of an External metric, and this stands in for one.
    let series = Series::External { metric: metric.to_ascii_lowercase() };
    let query =
        Query { series, namespace: Some(namespace.to_owned()), pick: Pick::matching(selector) };
    let Answer { value: series, warnings } =
        app.fleet.external_values(&FleetQuery { query, ..asked }).await?;
    let (first, others) = series.split_first().ok_or(QueryError::NotFound(Vec::new()))?;
    let context = ValueContext {
        kind: "Namespace".to_owned(),
        api_version: "v1".to_owned(),
        metric: format!("{EXTERNAL_PREFIX}{metric}"),
        ..ValueContext::default()
    };
    let reading = Merge::Sum.apply(first.reading, others.iter().map(|value| value.reading))?;
    Ok(Answer {
        value: vec![CustomValue {
            name: namespace.into(),
            labels: None,
            context: Arc::new(context),
            reading,
        }],
        warnings,
    })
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
    let (asked, _) = fleet_query(
        call,
        Series::External { metric: target.resource.clone() },
        &target.namespace,
        None,
    )?;
    let answer = app.fleet.external_values(&asked).await;
    let Answer { value, warnings } = answer
        .map_err(|error| explain(error, &format!("external metric {:?}", target.resource)))?;
    Ok(with_warnings(encode::list(ExternalItems(value), encoding, call.clone()), &warnings))
}
