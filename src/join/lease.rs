//! Picks the one replica that writes.
//!
//! kube-lease-manager would not do: it compares the machines' clocks, and its holder goes on when it
//! cannot renew.

use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use crate::client::objects::{ObjectError, Objects, reference, text_at};

const NAMESPACE: &str = "kube-system";
const NAME: &str = "fleet-metrics-cluster-api-join";
/// Others take over after the Lease has stood still for this long. They time that on their own
/// clocks, so skew between machines does not matter.
const DURATION: Duration = Duration::from_secs(15);
/// The holder stops well before that if it cannot renew.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_secs(2);

struct Candidate<'a> {
    cluster: &'a Objects,
    identity: String,
    /// The Lease's spec as last seen, and since when.
    observed: Mutex<(Value, Instant)>,
}

/// Waits for the Lease, and runs `work` until it is lost.
pub async fn while_held(cluster: &Objects, work: impl Future<Output = ()>) {
    let identity: String =
        format!("{}-{:016x}", std::env::var("HOSTNAME").unwrap_or_default(), fastrand::u64(..));
    let candidate =
        Candidate { cluster, identity, observed: Mutex::new((Value::Null, Instant::now())) };
    let mut renewed_at: Instant =
        super::retry::retry("take the Lease", || candidate.acquire()).await;
    tracing::info!("this replica now joins clusters");
    let keep = async {
        loop {
            sleep(POLL_INTERVAL).await;
            let began = Instant::now();
            match timeout_at(renewed_at + RENEW_DEADLINE, candidate.claim()).await {
                Ok(Ok(true)) => renewed_at = began,
                Ok(Err(_)) if began + POLL_INTERVAL < renewed_at + RENEW_DEADLINE => {}
                _ => return,
            }
        }
    };
    tokio::select! {
        () = work => {}
        () = keep => tracing::warn!("lost the Lease; this replica no longer joins clusters"),
    }
}

impl Candidate<'_> {
    async fn acquire(&self) -> anyhow::Result<Instant> {
        loop {
            let began = Instant::now();
            if self.claim().await? {
                return Ok(began);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Takes or renews the Lease, and returns whether it is ours.
    async fn claim(&self) -> Result<bool, ObjectError> {
        let mut lease: Value = reference("coordination.k8s.io/v1", "Lease", NAMESPACE, NAME);
        let now: String = format!("{:.6}", jiff::Timestamp::now());
        lease["spec"] = json!({"holderIdentity": self.identity, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": now});
        let Some(current) = self.cluster.get(&lease).await? else {
            return Ok(self.cluster.create(&lease).await?.is_some());
        };
        let unchanged_for: Duration = {
            let (spec, since) = &mut *self.observed.lock();
            if current["spec"] != *spec {
                (*spec, *since) = (current["spec"].clone(), Instant::now());
            }
            since.elapsed()
        };
        let holder: &str = text_at(&current, "/spec/holderIdentity");
        if !holder.is_empty() && holder != self.identity && unchanged_for < DURATION {
            return Ok(false);
        }
        match self.cluster.amend(&current, json!({"spec": lease["spec"]})).await {
            Err(error) if error.failure.has_code(409) => Ok(false),
            other => other.map(|_| true),
        }
    }
}
