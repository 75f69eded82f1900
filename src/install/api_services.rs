//! Registers APIServices, and gives back those that were taken over.

use serde_json::{Value, json};

use super::site::{OWNER_LABEL, Side, Site};
use crate::client::objects::{describe, text_at};

/// Holds the spec of the server that had the APIService before.
const PREVIOUS_SPEC: &str = "fleet-metrics/replaced-spec";

/// Sets the whole spec, so that nothing of another server's is left in it.
pub async fn register(site: &Site, wanted: &Value) -> anyhow::Result<()> {
    let cluster = site.on(Side::ControlPlane);
    let Some(current) = cluster.get(wanted).await? else {
        cluster.create(wanted).await?;
        return Ok(());
    };
    let mut next: Value = current.clone();
    if !site.owns(&current) {
        next["metadata"]["annotations"][PREVIOUS_SPEC] = current["spec"].to_string().into();
        next["metadata"]["labels"][OWNER_LABEL] = site.namespace.as_str().into();
        (site.report)(&format!(
            "taking over {} from {}",
            site.describe(Side::ControlPlane, wanted),
            target(&current)
        ));
    }
    next["spec"] = wanted["spec"].clone();
    Ok(cluster.replace(&current, next).await?)
}

/// Deletes one of ours, or points it back at the server that had it.
pub async fn release(site: &Site, current: &Value) -> anyhow::Result<()> {
    let cluster = site.on(Side::ControlPlane);
    let Some(previous) = current["metadata"]["annotations"][PREVIOUS_SPEC].as_str() else {
        cluster.delete(current).await?;
        (site.report)(&format!("deleted {}", site.describe(Side::ControlPlane, current)));
        return Ok(());
    };
    let mut next: Value = current.clone();
    next["spec"] = serde_json::from_str(previous)?;
    for (map, key) in [("annotations", PREVIOUS_SPEC), ("labels", OWNER_LABEL)] {
        next["metadata"][map].as_object_mut().map(|entries| entries.remove(key));
    }
    let report: String =
        format!("gave {} back to {}", site.describe(Side::ControlPlane, current), target(&next));
    cluster.replace(current, next).await?;
    (site.report)(&report);
    Ok(())
}

pub fn target(api_service: &Value) -> String {
    format!(
        "Service {}/{}",
        text_at(api_service, "/spec/service/namespace"),
        text_at(api_service, "/spec/service/name")
    )
}

/// Why it is not Available, if it is not.
pub fn unavailability(api_service: &Value) -> Option<String> {
    let unchecked: Value = json!({"message": "the aggregator has not checked it yet"});
    let conditions = api_service["status"]["conditions"].as_array().into_iter().flatten();
    let condition: &Value = conditions
        .into_iter()
        .find(|condition| condition["type"] == "Available")
        .unwrap_or(&unchecked);
    (condition["status"] != "True").then(|| {
        format!("{} is unavailable: {}", describe(api_service), text_at(condition, "/message"))
    })
}
