//! The parts of a query that matter to Prometheus.

use super::resources::GroupResource;
use super::view::MemberView;
use crate::model::query::{Pick, Query, Series};
use crate::model::selector::Selector;

/// One query for a custom or an external metric.
pub struct MetricQuery<'a> {
    pub view: &'a MemberView,
    pub query: &'a Query,
    pub metric: &'a str,
    /// `None` for an external metric.
    pub resource: Option<GroupResource>,
    /// Of the series.
    pub selector: Option<Selector>,
}

impl<'a> MetricQuery<'a> {
    /// `None` if there can be no such metric.
    pub fn new(view: &'a MemberView, query: &'a Query) -> Option<Self> {
        let (metric, resource, selector) = match (&query.series, &query.pick) {
            (Series::Custom { resource, metric, selector }, _) => {
                (metric, Some(GroupResource::of_path(resource)), Some(selector))
            }
            (Series::External { metric }, Pick::Matching(selector)) => {
                (metric, None, Some(selector))
            }
            (Series::External { metric }, _) => (metric, None, None),
            (Series::Usage(_), _) => return None,
        };
        let is_possible: bool =
            resource.as_ref().is_none_or(|it| it.is_namespaced == query.namespace.is_some());
        let selector: Option<Selector> = selector.map(Selector::with_slashes);
        is_possible.then_some(Self { view, query, metric, resource, selector })
    }
}
