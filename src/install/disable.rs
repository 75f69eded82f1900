//! `fleet-metrics disable`.

use anyhow::ensure;
use serde_json::Value;

use super::site::{Side, Site, serves_separate_control_plane};
use super::{api_services, namespaces};
use crate::agent::replicas::{LEASE, LEASE_VERSION};
use crate::checkpoint::config_map;

/// What `enable` made, in the order in which to remove it.
pub async fn survey(site: &Site) -> anyhow::Result<Vec<(Side, Value)>> {
    let mut owned: Vec<(Side, Value)> = site.owned().await?;
    let is_split: bool = owned.iter().any(|(_, object)| serves_separate_control_plane(object));
    // Removing only the pods would leave dead APIServices on the control plane.
    ensure!(
        !is_split || site.separate.is_some(),
        "it serves a separate control plane; pass --karmada-kubeconfig"
    );
    // The server makes these. They come after the roles, so that no pod can make them again.
    for [version, kind, name] in
        [["v1", "ConfigMap", config_map::NAME], [LEASE_VERSION, "Lease", LEASE]]
    {
        let found: Option<Value> =
            site.on(Side::ControlPlane).get(&site.reference(version, kind, name)).await?;
        owned.extend(found.map(|it| (Side::ControlPlane, it)));
    }
    owned.extend(namespaces::made(site).await?);
    Ok(owned)
}

pub async fn remove(site: &Site, objects: &[(Side, Value)]) -> anyhow::Result<()> {
    for (side, object) in objects {
        if object["kind"] == "APIService" {
            api_services::release(site, object).await?;
            continue;
        }
        let described: String = site.describe(*side, object);
        if object["kind"] == "Namespace" {
            let reason: Option<String> = match namespaces::occupant(site, *side).await {
                Ok(occupant) => occupant.map(|occupant| format!("it also holds {occupant}")),
                Err(error) => Some(format!("cannot tell what else it holds: {error}")),
            };
            if let Some(reason) = reason {
                (site.report)(&format!("kept {described}: {reason}"));
                continue;
            }
        }
        site.on(*side).delete(object).await?;
        (site.report)(&format!("deleted {described}"));
    }
    Ok(())
}
