//! An autoscaler, and the metrics that it asks for.

use crate::model::text::url_escaped;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoscalerKind {
    Stock,
    Federated,
}

impl AutoscalerKind {
    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().trim_end_matches('s') {
            "hpa" | "horizontalpodautoscaler" => Some(Self::Stock),
            "fhpa" | "federatedhpa" => Some(Self::Federated),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Stock { "hpa" } else { "fhpa" }
    }

    pub fn collection(self, namespace: Option<&str>) -> String {
        let scope: String =
            namespace.iter().map(|name| format!("namespaces/{}/", url_escaped(name))).collect();
        match self {
            Self::Stock => format!("/apis/autoscaling/v2/{scope}horizontalpodautoscalers"),
            Self::Federated => {
                format!("/apis/autoscaling.karmada.io/v1alpha1/{scope}federatedhpas")
            }
        }
    }
}

pub struct Autoscaler {
    pub kind: AutoscalerKind,
    /// The member that it lives in; `None` on the control plane.
    pub member: Option<String>,
    pub namespace: String,
    pub name: String,
    /// Whether its own cluster has pods of its workload, where that can be told.
    pub sees_pods: Option<bool>,
    /// Whether a controller has ever looked at it.
    pub has_status: bool,
    pub wants: Vec<Want>,
}

/// One of an autoscaler's metrics.
pub struct Want {
    /// `Resource`, `ContainerResource`, `Pods`, `Object` or `External`.
    pub source: String,
    pub name: String,
    /// For people, such as `Object Service/web hits`.
    pub metric: String,
    /// `Utilization`, `AverageValue` or `Value`.
    pub target_type: String,
    pub target: String,
    /// An error says why nothing can be asked.
    pub path: Result<String, String>,
}

impl Want {
    /// Whether it is one of the metrics that only fleet-metrics has.
    pub fn is_derived(&self) -> bool {
        self.name.starts_with("fleet-total:") || self.name.starts_with("external:")
    }
}
