//! Runs in a member that the control plane cannot dial, and keeps a tunnel open to every replica.

pub mod allowlist;
pub mod protocol;
pub mod relay;
pub mod replicas;
pub mod websocket;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use crate::client::access::Access;
use crate::client::reply::Limits;
use crate::client::{Client, JSON};
use crate::model::failure::Failure;
use crate::pacing::{backoff, jittered};
use allowlist::Allowlist;
use protocol::{LONGEST_TUNNEL, dial, dialler};

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Replicas tell of each other. This finds one that could not, as when the aggregator is not used.
const SEARCH_INTERVAL: Duration = Duration::from_secs(60);
/// How long before its end a tunnel is replaced.
const RENEWAL: Duration = Duration::from_secs(600);

pub struct Agent {
    /// The member that it speaks for.
    pub name: String,
    /// The control plane's API server, or the replicas' own address.
    pub server: watch::Receiver<Access>,
    pub member: watch::Receiver<Access>,
    pub allowlist: Allowlist,
}

/// One open tunnel.
struct Linked {
    replica: String,
    since: Instant,
    /// All that this replica knows of.
    others: Vec<String>,
}

impl Agent {
    pub async fn run(self) {
        self.reach_member().await;
        let tunnels: Arc<watch::Sender<Vec<Linked>>> = Arc::default();
        let mut changes: watch::Receiver<Vec<Linked>> = tunnels.subscribe();
        let (mut misses, mut next_search): (u32, Instant) = (0, Instant::now());
        let mut problem: Option<Failure> = None;
        // Keeps an exec plugin's credentials from one call to the next.
        let mut _last_client: Option<Client> = None;
        loop {
            let (known, is_lacking) = survey(&changes.borrow_and_update());
            if is_lacking {
                // The more replicas there are, the more calls it takes to meet a certain one.
                let rounds: u32 = misses / (known.len() as u32 + 1);
                sleep(jittered(backoff(rounds + 2, LONGEST_PAUSE), 0.1, 1.0)).await;
            } else if timeout_at(next_search, changes.changed()).await.is_ok() {
                misses = 0;
                continue;
            }
            let client: Client = dialler(&self.server.borrow());
            let known: Vec<String> = survey(&tunnels.borrow()).0;
            let outcome = dial(&client, &self.name, &known).await;
            next_search = Instant::now() + jittered(SEARCH_INTERVAL, 0.5, 1.0);
            (misses, _last_client) = (misses.saturating_add(1), Some(client));
            match outcome {
                Ok((replica, socket)) => {
                    (misses, problem) = (0, None);
                    self.keep(replica, socket, tunnels.clone());
                }
                Err(cause) if cause.has_code(409) => problem = None,
                Err(cause) if problem.as_ref() == Some(&cause) => {}
                Err(cause) => {
                    tracing::warn!(%cause, "cannot connect to the server; trying on");
                    problem = Some(cause);
                }
            }
        }
    }

    /// A replica uses its newest tunnel, so an agent that cannot relay must not open one.
    async fn reach_member(&self) {
        for failures in 1.. {
            let client = Client::new(Ok(&self.member.borrow()));
            match client.get("/apis", JSON, Limits::CONTROL_PLANE).await {
                Ok(_) => return,
                Err(cause) => tracing::warn!(%cause, "cannot read the member; trying on"),
            }
            sleep(backoff(failures, SEARCH_INTERVAL)).await;
        }
    }

    fn keep(
        &self,
        replica: String,
        socket: websocket::Upgraded,
        tunnels: Arc<watch::Sender<Vec<Linked>>>,
    ) {
        let since = Instant::now();
        tracing::info!(replica, member = self.name, "connected");
        let linked = Linked { replica: replica.clone(), since, others: Vec::new() };
        tunnels.send_modify(|all| all.push(linked));
        let (member, allowlist) = (self.member.clone(), self.allowlist.clone());
        tokio::spawn(async move {
            let on_replicas = |others: Vec<String>| {
                tunnels.send_modify(|all| {
                    if let Some(own) = all.iter_mut().find(|it| it.since == since) {
                        own.others = others;
                    }
                });
            };
            relay::serve(socket, member, allowlist, on_replicas).await;
            tracing::info!(replica, "disconnected");
            tunnels.send_modify(|all| all.retain(|it| it.since != since));
        });
    }
}

/// The replicas that need no new tunnel, and whether some other one does.
fn survey(tunnels: &[Linked]) -> (Vec<String>, bool) {
    let young = tunnels.iter().filter(|it| it.since.elapsed() < LONGEST_TUNNEL - RENEWAL);
    let known: Vec<String> = young.map(|it| it.replica.clone()).collect();
    let is_lacking: bool =
        known.is_empty() || tunnels.iter().flat_map(|it| &it.others).any(|it| !known.contains(it));
    (known, is_lacking)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_looks_for_the_replicas_that_it_was_told_of_and_renews_old_links() {
        let tunnel = |replica: &str| Linked {
            replica: replica.to_owned(),
            since: Instant::now(),
            others: vec!["a".to_owned(), "b".to_owned()],
        };
        assert!(survey(&[]).1 && survey(&[tunnel("a")]).1);
        let old = tunnel("a");
        sleep(LONGEST_TUNNEL - RENEWAL * 2).await;
        let tunnels = [old, tunnel("b")];
        assert!(!survey(&tunnels).1);
        sleep(RENEWAL).await;
        assert_eq!(survey(&tunnels), (vec!["b".to_owned()], true));
    }
}
