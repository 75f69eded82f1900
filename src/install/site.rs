//! Where one installation lives, and what belongs to it.

use serde_json::Value;

use crate::client::access::Access;
use crate::client::objects::{Objects, describe, reference};

pub const NAME: &str = "fleet-metrics";
/// Marks what `enable` made. Its value is the installation's namespace.
pub const OWNER_LABEL: &str = "fleet-metrics/installed-for";

/// The kinds that `enable` makes, in the order in which they are removed. Namespaces are not among
/// them, since other things may have been put there.
const KINDS: [(&str, &str, KindScope); 10] = [
    ("apiregistration.k8s.io/v1", "APIService", KindScope::Anywhere),
    ("apps/v1", "Deployment", KindScope::OwnNamespace),
    ("policy/v1", "PodDisruptionBudget", KindScope::OwnNamespace),
    ("v1", "Service", KindScope::OwnNamespace),
    ("v1", "Secret", KindScope::OwnNamespace),
    ("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", KindScope::Anywhere),
    ("rbac.authorization.k8s.io/v1", "RoleBinding", KindScope::Anywhere),
    ("rbac.authorization.k8s.io/v1", "ClusterRole", KindScope::Anywhere),
    ("rbac.authorization.k8s.io/v1", "Role", KindScope::Anywhere),
    ("v1", "ServiceAccount", KindScope::OwnNamespace),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum KindScope {
    OwnNamespace,
    Anywhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    ControlPlane,
}

pub struct Site {
    pub namespace: String,
    pub host: Objects,
    /// The control plane, if it is another cluster than the host.
    pub separate: Option<(Objects, Access)>,
    /// Tells the user of progress.
    pub report: fn(&str),
}

impl Site {
    pub(super) fn on(&self, side: Side) -> &Objects {
        match (&self.separate, side) {
            (Some((control_plane, _)), Side::ControlPlane) => control_plane,
            _ => &self.host,
        }
    }

    /// The object, and which cluster it is in if there are two.
    pub fn describe(&self, side: Side, object: &Value) -> String {
        let place: &str = match (&self.separate, side) {
            (None, _) => "",
            (_, Side::Host) => " on the host",
            (_, Side::ControlPlane) => " on the control plane",
        };
        format!("{}{place}", describe(object))
    }

    pub(super) fn reference(&self, api_version: &str, kind: &str, name: &str) -> Value {
        reference(api_version, kind, &self.namespace, name)
    }

    /// The name that the aggregator expects in the certificate, whatever host it dials.
    pub(super) fn service_name(&self) -> String {
        format!("{NAME}.{}.svc", self.namespace)
    }

    pub(super) fn owns(&self, object: &Value) -> bool {
        object["metadata"]["labels"][OWNER_LABEL] == self.namespace
    }

    /// Everything that `enable` made, APIServices first.
    pub(super) async fn owned(&self) -> anyhow::Result<Vec<(Side, Value)>> {
        let mut owned: Vec<(Side, Value)> = Vec::new();
        for (api_version, kind, place) in KINDS {
            let like: Value = reference(
                api_version,
                kind,
                if place == KindScope::Anywhere { "" } else { &self.namespace },
                "",
            );
            let sides: &[Side] = match kind {
                "Deployment" | "PodDisruptionBudget" => &[Side::Host],
                "Service" | "Secret" if self.separate.is_some() => {
                    &[Side::Host, Side::ControlPlane]
                }
                _ => &[Side::ControlPlane],
            };
            for side in sides {
                let listed: Vec<Value> = self
                    .on(*side)
                    .list(&like, &format!("{OWNER_LABEL}={}", self.namespace))
                    .await?;
                owned.extend(listed.into_iter().map(|object| (*side, object)));
            }
        }
        Ok(owned)
    }
}

/// The server's arguments in a Deployment.
pub fn arguments(deployment: &Value) -> impl Iterator<Item = &str> {
    deployment["spec"]["template"]["spec"]["containers"][0]["args"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
}

/// Whether the pods read a kubeconfig, and so serve another cluster than their own.
pub fn serves_separate_control_plane(deployment: &Value) -> bool {
    arguments(deployment).any(|argument| argument.starts_with("--kubeconfig="))
}
