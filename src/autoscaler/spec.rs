//! An autoscaler, and the workload that it scales.

use serde_json::Value;

use super::want::Want;
use crate::client::objects::{name_of, text_at};
use crate::model::text::url_escaped;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoscalerKind {
    Stock,
    Federated,
    /// It works through a stock autoscaler, once KEDA has made one for it.
    ScaledObject,
}

impl AutoscalerKind {
    pub const ALL: [Self; 3] = [Self::Stock, Self::Federated, Self::ScaledObject];

    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().trim_end_matches('s') {
            "hpa" | "horizontalpodautoscaler" => Some(Self::Stock),
            "fhpa" | "federatedhpa" => Some(Self::Federated),
            "so" | "scaledobject" => Some(Self::ScaledObject),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        ["hpa", "fhpa", "scaledobject"][self as usize]
    }

    pub fn collection(self, namespace: Option<&str>) -> String {
        let scope: String =
            namespace.iter().map(|name| format!("namespaces/{}/", url_escaped(name))).collect();
        match self {
            Self::Stock => format!("/apis/autoscaling/v2/{scope}horizontalpodautoscalers"),
            Self::Federated => {
                format!("/apis/autoscaling.karmada.io/v1alpha1/{scope}federatedhpas")
            }
            Self::ScaledObject => format!("/apis/keda.sh/v1alpha1/{scope}scaledobjects"),
        }
    }
}

pub struct Autoscaler {
    pub kind: AutoscalerKind,
    /// The member that it lives in; `None` on the control plane.
    pub member: Option<String>,
    /// In the form of `autoscaling/v2`.
    pub object: Value,
    /// The ScaledObject that it is, or that owns it.
    pub scaled_object: Option<Value>,
    pub workload: Result<ScaleTarget, Unreadable>,
    pub wants: Vec<Want>,
}

#[derive(Clone, Debug, Default)]
pub struct ScaleTarget {
    /// Picks its pods.
    pub selector: String,
    /// `spec.replicas`.
    pub replicas: usize,
    /// `status.replicas`, which Karmada adds up over the members.
    pub running: usize,
    /// Whether the autoscaler's own cluster has pods of it, where that can be told.
    pub has_pods: Option<bool>,
    pub pod_spec: Value,
    pub placement: Placement,
}

/// Where Karmada has put a workload's replicas.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The number of members, if each runs all of `spec.replicas`, and there are several.
    pub duplicates: Option<usize>,
    /// The members that are not Ready, each with its replicas.
    pub stranded: Vec<(String, usize)>,
    /// Whether some may be in a member that Karmada cannot dial.
    pub is_behind_agent: bool,
}

#[derive(Clone, Debug)]
pub struct Unreadable {
    pub cause: String,
    /// Whether the controller fails on it too, as opposed to the person who asks.
    pub stops_controller: bool,
}

impl Autoscaler {
    pub fn namespace(&self) -> &str {
        text_at(&self.object, "/metadata/namespace")
    }

    /// Such as `hpa/web`.
    pub fn title(&self) -> String {
        format!("{}/{}", self.kind.name(), name_of(&self.object))
    }

    pub fn is_federated(&self) -> bool {
        self.kind == AutoscalerKind::Federated
    }

    /// The least and the most replicas.
    pub fn bounds(&self) -> (usize, usize) {
        let count = |field: &Value, usual: usize| field.as_u64().map_or(usual, |it| it as usize);
        let least: usize = match &self.scaled_object {
            Some(owner) => count(&owner["spec"]["minReplicaCount"], 0),
            None => count(&self.object["spec"]["minReplicas"], 1),
        };
        (least, count(&self.object["spec"]["maxReplicas"], usize::MAX).max(least))
    }
}

impl ScaleTarget {
    pub fn stranded(&self) -> usize {
        self.placement.stranded.iter().map(|(_, count)| count).sum()
    }
}
