//! Finds out which other replicas run, so that agents can be told to dial those too.
//!
//! Each replica keeps an annotation of its own on one Lease, and watches the others'.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::api::DynamicObject;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::protocol::{MAX_REPLICAS, is_replica_name};
use crate::client::objects::{Objects, reference};
use crate::informer::{Informer, Selection};

pub const LEASE: &str = "fleet-metrics-replicas";
pub const LEASE_VERSION: &str = "coordination.k8s.io/v1";
const PREFIX: &str = "replica.fleet-metrics/";
const RENEWAL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(10);
/// A replica that has not been heard of for this long has crashed. It is timed on our own clock.
const MEMORY: Duration = Duration::from_secs(130);

/// By replica: a text that changes with each renewal.
type Signatures = BTreeMap<String, String>;

pub struct Replicas {
    pub own_name: String,
    /// When each other one was last heard of. It counts as changed only when the names do.
    pub met: watch::Sender<BTreeMap<String, Instant>>,
}

impl Default for Replicas {
    fn default() -> Self {
        Self { own_name: format!("{:016x}", fastrand::u64(..)), met: watch::Sender::default() }
    }
}

fn signatures(lease: DynamicObject) -> Signatures {
    let all = lease.metadata.annotations.into_iter().flatten();
    all.filter_map(|(key, text)| {
        Some((key.strip_prefix(PREFIX).filter(|it| is_replica_name(it))?.to_owned(), text))
    })
    .collect()
}

impl Replicas {
    pub fn meet(&self, name: &str) {
        self.met.send_if_modified(|met| {
            let has_room: bool = met.len() < MAX_REPLICAS - 1 || met.contains_key(name);
            name != self.own_name && has_room && met.insert(name.into(), Instant::now()).is_none()
        });
    }

    /// Separated by commas, with its own.
    pub fn names(&self) -> String {
        let met = self.met.borrow();
        [&self.own_name].into_iter().chain(met.keys()).cloned().collect::<Vec<String>>().join(",")
    }

    /// Takes in a new state of the Lease, and returns the replicas whose signatures are left over.
    fn follow(&self, before: &Signatures, now: &Signatures) -> Vec<String> {
        now.iter()
            .filter(|(name, text)| before.get(*name) != Some(text))
            .for_each(|(name, _)| self.meet(name));
        let has_left = |name: &String| before.contains_key(name) && !now.contains_key(name);
        self.met.send_if_modified(|met| {
            met.extract_if(.., |name, at| at.elapsed() > MEMORY || has_left(name)).count() > 0
        });
        now.keys()
            .filter(|name| **name != self.own_name && !self.met.borrow().contains_key(*name))
            .cloned()
            .collect()
    }

    /// It is to run while the replica is ready, since only then can agents reach it.
    pub async fn announce(
        &self,
        control_plane: kube::Client,
        namespace: &str,
        draining: CancellationToken,
    ) {
        let (lease, changed) =
            (reference(LEASE_VERSION, "Lease", namespace, LEASE), Arc::new(Notify::new()));
        let selection =
            Selection::all(&control_plane, LEASE_VERSION, "Lease").named(namespace, LEASE);
        let (informer, objects) =
            (Informer::start(selection, changed.clone(), signatures), Objects(control_plane));
        let signed = |names: &[String]| {
            let (mut lease, time) = (lease.clone(), crate::pacing::now().to_string());
            lease["metadata"]["annotations"] = names
                .iter()
                .map(|name| (format!("{PREFIX}{name}"), json!(time)))
                .collect::<Value>();
            lease
        };
        let own: &[String] = std::slice::from_ref(&self.own_name);
        let keep_signing = async {
            let (mut before, mut due, mut has_warned) = (Signatures::new(), Instant::now(), false);
            loop {
                let now: Signatures =
                    informer.read().objects.values().next().cloned().unwrap_or_default();
                let crashed: Vec<String> =
                    self.follow(&std::mem::replace(&mut before, now.clone()), &now);
                if Instant::now() >= due {
                    let renewed = objects.apply_as(&self.own_name, &signed(own)).await;
                    due = Instant::now() + if renewed.is_ok() { RENEWAL } else { RETRY };
                    match renewed {
                        Ok(()) if !crashed.is_empty() => {
                            _ = objects.replace(&signed(&crashed), signed(&[])).await
                        }
                        Err(cause) if !std::mem::replace(&mut has_warned, true) => {
                            tracing::warn!(%cause, "agents will take a minute to find new replicas; apply manifests/optional/agents.yaml");
                        }
                        _ => {}
                    }
                }
                tokio::select! {
                    () = changed.notified() => {}
                    () = sleep_until(due) => {}
                }
            }
        };
        draining.run_until_cancelled(keep_signing).await;
        let _ = timeout(RETRY, objects.replace(&signed(own), signed(&[]))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_replica_is_forgotten_when_it_leaves_or_stops_renewing() {
        let replicas = Replicas::default();
        let lease = |pairs: &[(&str, &str)]| {
            pairs
                .iter()
                .map(|(name, text)| (name.to_string(), text.to_string()))
                .collect::<Signatures>()
        };
        let others = || replicas.met.borrow().keys().cloned().collect::<String>();
        let states = [
            lease(&[]),
            lease(&[("a", "1"), ("b", "1"), ("c", "1")]),
            lease(&[("a", "2"), ("b", "1")]),
        ];
        assert!(replicas.follow(&states[0], &states[1]).is_empty() && others() == "abc");
        tokio::time::sleep(RENEWAL * 2).await;
        assert!(replicas.follow(&states[1], &states[2]).is_empty() && others() == "ab");
        tokio::time::sleep(RENEWAL).await;
        assert_eq!(
            (replicas.follow(&states[2], &states[2]), others()),
            (vec!["b".to_owned()], "a".to_owned())
        );
    }
}
