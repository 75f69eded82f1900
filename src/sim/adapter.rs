//! How real metrics adapters turn a query down. The words are those of their source code.

use axum::response::Response;

use super::reply::{SimRequest, status};

const SCALED_OBJECT: &str = "scaledobject.keda.sh/name=";
const KEDA_PREFIX: &str = "rpc error: code = Unknown desc = error when getting metric values";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Adapter {
    #[default]
    Prometheus,
    /// prometheus-adapter from its start until its first list of series: it knows no metric.
    RestartedPrometheus,
    /// An older prometheus-adapter, whose external items have no `metricName`.
    NamelessPrometheus,
    /// Each series belongs to the ScaledObject that its `scaledobject.keda.sh/name` label names.
    Keda,
    Datadog,
    Stackdriver,
}

impl Adapter {
    /// Whether its discovery holds only a placeholder for the external metrics.
    pub(super) fn hides_names(self) -> bool {
        matches!(self, Self::Keda | Self::Datadog)
    }

    /// The error for a custom metric of `resource` that it never looks up.
    pub(super) fn refuse_custom(self, resource: &str) -> Option<Response> {
        match (self, resource) {
            (Self::RestartedPrometheus, _) => {
                Some(status(404, "the server could not find the metric"))
            }
            (Self::Stackdriver, "pods" | "nodes") => None,
            (Self::Stackdriver, _) => {
                Some(status(501, "Operation: \"Get namespaced metric by name\" is not implemented"))
            }
            _ => None,
        }
    }

    /// The error for an external metric, given whether it knows the name and has a matching series.
    pub(super) fn refuse_external(
        self,
        asked: &SimRequest,
        metric: &str,
        is_known: bool,
        has_match: bool,
    ) -> Option<Response> {
        let selector: &str = asked.parameter("labelSelector");
        let scaled_object: Option<&str> =
            selector.split(',').find_map(|term| term.strip_prefix(SCALED_OBJECT));
        let (code, message): (u16, String) = match (self, scaled_object) {
            (Self::Keda, None) => (500, "scaledObject name is not specified".to_owned()),
            (Self::Keda, Some(_)) if !is_known => {
                (500, format!("{KEDA_PREFIX} no matching metrics found for {metric}"))
            }
            (Self::Keda, Some(name)) if !has_match => (
                500,
                format!(
                    "{KEDA_PREFIX} error getting scalers ScaledObject.keda.sh {name:?} not found"
                ),
            ),
            (Self::Datadog, _) if !has_match => (
                500,
                format!(
                    "Internal error occurred: DatadogMetric not found for metric name: {metric}"
                ),
            ),
            _ if !is_known || self == Self::RestartedPrometheus => {
                (404, "the server could not find the metric".to_owned())
            }
            _ => return None,
        };
        Some(status(code, &message))
    }
}
