//! Finds out which other replicas run, so that agents can be told to dial those too.
//!
//! Each replica calls the aggregator every few seconds, and so meets whichever one answers. Only
//! names pass between them.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::protocol::{MAX_REPLICAS, dial, dialler};
use crate::client::Client;
use crate::client::access::Access;
use crate::pacing::jittered;

const CALL_INTERVAL: Duration = Duration::from_secs(3);
/// A replica that has not been met for this long is no longer looked for.
const MEMORY: Duration = Duration::from_secs(15);

pub struct Replicas {
    pub own_name: String,
    /// When each other one was last met. It counts as changed only when the names do.
    pub met: watch::Sender<BTreeMap<String, Instant>>,
}

impl Default for Replicas {
    fn default() -> Self {
        Self { own_name: format!("{:016x}", fastrand::u64(..)), met: watch::Sender::default() }
    }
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

    /// Never ends. It is to run while the replica is ready, since only then can agents reach it.
    pub async fn call_others(&self, control_plane: watch::Receiver<Access>) {
        // Keeps an exec plugin's credentials from one call to the next.
        let (mut _last_client, mut is_refused): (Option<Client>, bool) = (None, false);
        loop {
            let client: Client = dialler(&control_plane.borrow());
            match dial(&client, ["replicas", &self.own_name], &[]).await {
                Ok((name, _)) => self.meet(&name),
                Err(cause) if cause.has_code(403) && !std::mem::replace(&mut is_refused, true) => {
                    tracing::warn!(%cause, "agents will be slow to find new replicas; apply manifests/optional/agents.yaml");
                }
                Err(cause) => tracing::debug!(%cause, "cannot call another replica"),
            }
            _last_client = Some(client);
            sleep(jittered(CALL_INTERVAL, 0.5, 1.0)).await;
            self.met.send_if_modified(|met| {
                met.extract_if(.., |_, at| at.elapsed() > MEMORY).count() > 0
            });
        }
    }
}
