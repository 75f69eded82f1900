//! `fleet-metrics disable`.

use anyhow::ensure;
use serde_json::Value;

use super::api_services;
use super::site::{Side, Site, serves_separate_control_plane};
use crate::client::objects::describe;

/// What `enable` made, in the order in which to remove it.
pub async fn survey(site: &Site) -> anyhow::Result<Vec<(Side, Value)>> {
    let owned: Vec<(Side, Value)> = site.owned().await?;
    let is_split: bool = owned.iter().any(|(_, object)| serves_separate_control_plane(object));
    // Removing only the pods would leave dead APIServices on the control plane.
    ensure!(
        !is_split || site.separate.is_some(),
        "it serves a separate control plane; pass --karmada-kubeconfig"
    );
    Ok(owned)
}

pub async fn remove(site: &Site, objects: &[(Side, Value)]) -> anyhow::Result<()> {
    for (side, object) in objects {
        if object["kind"] == "APIService" {
            api_services::release(site, object).await?;
        } else {
            site.on(*side).delete(object).await?;
            (site.report)(&format!("deleted {}", describe(object)));
        }
    }
    Ok(())
}
