//! The URL at which a member's metrics API answers a query.

use std::fmt::Write;

use crate::model::query::{Pick, Query, Series};
use crate::model::selector::Selector;
use crate::model::text::url_escaped;

/// `metric` is the name in the member's own spelling.
pub fn request_path(query: &Query, version: &str, metric: &str) -> String {
    let name: Option<&str> = if let Pick::Named(name) = &query.pick { Some(name) } else { None };
    let mut segments: Vec<&str> =
        query.namespace.iter().flat_map(|namespace| ["namespaces", namespace]).collect();
    let mut parameters: Vec<(&str, &Selector)> = Vec::new();
    if let Pick::Matching(selector) = &query.pick {
        parameters.push(("labelSelector", selector));
    }
    match &query.series {
        Series::Usage(kind) => segments.extend([kind.resource()].into_iter().chain(name)),
        Series::External { .. } => segments.push(metric),
        Series::Custom { resource, selector, .. } => {
            segments.extend([resource, name.unwrap_or("*")]);
            if resource == "namespaces" && query.namespace.is_none() {
                segments.push("metrics");
            }
            segments.push(metric);
            parameters.extend((!selector.is_empty()).then_some(("metricLabelSelector", selector)));
        }
    }
    let mut path = String::with_capacity(192);
    path.extend(["/apis/", query.api().group(), "/", version]);
    // Writing to a `String` cannot fail.
    for segment in segments {
        let _ = write!(path, "/{}", url_escaped(segment));
    }
    for ((key, selector), separator) in parameters.into_iter().zip(['?', '&']) {
        let _ = write!(path, "{separator}{key}={}", url_escaped(&selector.to_string()));
    }
    path
}
