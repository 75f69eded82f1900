//! Who joins clusters, and the marks that it leaves on what it makes.

use anyhow::Context;
use serde_json::Value;

use crate::client::objects::{Objects, reference, text_at};

pub const NAMESPACE: &str = "karmada-cluster";
/// Its value is the UID of the management cluster's `kube-system`, so that pointing at another
/// management cluster cannot unjoin this one's clusters.
pub const OWNER_LABEL: &str = "fleet-metrics/joined-from";
/// Its value is the Cluster API object's `NAMESPACE/NAME`.
pub const ORIGIN_ANNOTATION: &str = "fleet-metrics/cluster-api-cluster";

#[derive(Clone)]
pub struct Joiner {
    pub control_plane: Objects,
    pub management: Objects,
    pub management_uid: String,
}

pub async fn cluster_id(cluster: &Objects) -> anyhow::Result<String> {
    let namespace: Value = cluster
        .get(&reference("v1", "Namespace", "", "kube-system"))
        .await?
        .context("there is no kube-system")?;
    Ok(text_at(&namespace, "/metadata/uid").to_owned())
}
