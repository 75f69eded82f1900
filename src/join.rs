//! Registers Cluster API's clusters with Karmada, and removes them again when they are deleted.
//!
//! Nothing is remembered here. What was created carries a label and an annotation that say so, so
//! any replica can carry on from any point.

mod joiner;
mod lease;
mod register;
mod retry;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::client::Client;
use crate::client::access::Access;
use crate::client::objects::{Objects, describe, name_of, reference};
use crate::informer::served_version;
use crate::inventory::{Listing, Presence, Unready, cluster_api, karmada};
use joiner::{Joiner, NAMESPACE, ORIGIN_ANNOTATION, OWNER_LABEL, cluster_id};
use retry::retry;

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// Runs for good, and writes only while this replica holds the Lease.
pub async fn run(control_plane: Client, management: Client, listings: watch::Receiver<Listing>) {
    let (control_plane, management) = (Objects(control_plane.typed()), Objects(management.typed()));
    loop {
        let lead = async {
            let management_uid: String =
                retry("identify the management cluster", || cluster_id(&management)).await;
            Joiner {
                control_plane: control_plane.clone(),
                management: management.clone(),
                management_uid,
            }
            .lead(listings.clone())
            .await;
        };
        lease::while_held(&control_plane, lead).await;
    }
}

impl Joiner {
    async fn lead(self, mut listings: watch::Receiver<Listing>) {
        let sweeping = async |listings: watch::Receiver<Listing>| loop {
            retry("unjoin deleted clusters", || self.unjoin_deleted(listings.borrow().clone()))
                .await;
            tokio::time::sleep(SWEEP_INTERVAL).await;
        };
        let sweeping = sweeping(listings.clone());
        // Each cluster has a task of its own, so that none can hold up another.
        let mut joins: HashMap<String, (Arc<Access>, AbortOnDropHandle<()>)> = HashMap::new();
        let joining = async {
            loop {
                let mut previous = std::mem::take(&mut joins);
                for member in &listings.borrow_and_update().members {
                    if let Presence::Wanted(Ok(access)) = &member.presence {
                        let running =
                            previous.remove(&member.origin).filter(|(known, _)| known == access);
                        let join = running.unwrap_or_else(|| {
                            (access.clone(), self.spawn_join(member.origin.clone(), access.clone()))
                        });
                        joins.insert(member.origin.clone(), join);
                    }
                }
                drop(previous);
                if listings.changed().await.is_err() {
                    return;
                }
            }
        };
        tokio::join!(sweeping, joining);
    }

    fn spawn_join(&self, origin: String, access: Arc<Access>) -> AbortOnDropHandle<()> {
        let joiner: Self = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            retry(&format!("join {origin}"), || register::register(&joiner, &origin, &access))
                .await;
            tracing::info!(cluster = origin, "joined");
        }))
    }

    /// The Cluster API object that we created `object` for, if we did.
    fn origin_of<'a>(&self, object: &'a Value) -> Option<&'a str> {
        let metadata: &Value = &object["metadata"];
        metadata["annotations"][ORIGIN_ANNOTATION]
            .as_str()
            .filter(|_| metadata["labels"][OWNER_LABEL] == self.management_uid)
    }

    async fn unjoin_deleted(&self, listing: Listing) -> anyhow::Result<()> {
        let ours: String = format!("{OWNER_LABEL}={}", self.management_uid);
        let clusters: Vec<Value> = self
            .control_plane
            .list(&reference(karmada::API_VERSION, "Cluster", "", ""), &ours)
            .await?;
        let mut secrets: Vec<Value> =
            self.control_plane.list(&reference("v1", "Secret", NAMESPACE, ""), &ours).await?;
        // Karmada needs a cluster's Secrets until it has finished with the Cluster.
        secrets.retain(|secret| {
            clusters.iter().all(|cluster| self.origin_of(cluster) != self.origin_of(secret))
        });
        let leaving = Presence::NotReady(Unready::leaving());
        for object in clusters
            .iter()
            .chain(&secrets)
            .filter(|object| object["metadata"]["deletionTimestamp"].is_null())
        {
            let Some(origin) = self.origin_of(object) else { continue };
            let is_listed: bool = listing
                .members
                .iter()
                .any(|member| member.origin == origin && member.presence != leaving);
            if listing.progress.is_listed && !is_listed && self.is_deleted(origin).await? {
                self.control_plane.delete(object).await?;
                tracing::info!(
                    cluster = origin,
                    name = name_of(object),
                    "unjoined: deleted {}",
                    describe(object)
                );
            }
        }
        Ok(())
    }

    /// Asks the management cluster itself, since the listing may lag.
    async fn is_deleted(&self, origin: &str) -> anyhow::Result<bool> {
        let Some((namespace, name)) = origin.split_once('/') else { return Ok(false) };
        let version: &str =
            served_version(&self.management.0, cluster_api::GROUP, &cluster_api::VERSIONS).await?;
        let cluster = self
            .management
            .get(&reference(
                &format!("{}/{version}", cluster_api::GROUP),
                "Cluster",
                namespace,
                name,
            ))
            .await?;
        Ok(cluster.is_none_or(|cluster| !cluster["metadata"]["deletionTimestamp"].is_null()))
    }
}
