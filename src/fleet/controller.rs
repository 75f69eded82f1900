//! Starts, updates and stops members to match what the inventories list.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Fleet, Roster};
use crate::client::access::Access;
use crate::client::failure::Failure;
use crate::inventory::{Inventory, MemberSpec, Presence};
use crate::member::{Member, Settings};

/// After this long the server is ready even if some members have not answered.
const LONGEST_START: Duration = Duration::from_secs(30);

struct Running {
    member: Arc<Member>,
    access: Result<Arc<Access>, String>,
    /// The last address that it had. Another one may be another cluster.
    server: Option<String>,
}

struct Controller {
    inventories: Vec<Inventory>,
    settings: Arc<Settings>,
    running: BTreeMap<String, Running>,
    problems: BTreeMap<&'static str, Failure>,
}

pub async fn run(fleet: Arc<Fleet>, inventories: Vec<Inventory>, settings: Arc<Settings>) {
    let changed = Arc::new(Notify::new());
    for inventory in &inventories {
        let (mut listings, changed) = (inventory.listings.clone(), changed.clone());
        tokio::spawn(async move {
            while listings.changed().await.is_ok() {
                changed.notify_one();
            }
        });
    }
    let mut controller =
        Controller { inventories, settings, running: BTreeMap::new(), problems: BTreeMap::new() };
    let latest_start: Instant = Instant::now() + LONGEST_START;
    loop {
        let (roster, is_complete) = controller.reconcile();
        let roster = Arc::new(roster);
        fleet.roster.store(roster.clone());
        let become_ready = async {
            while !(is_complete && roster.members.iter().all(|member| member.is_settled()))
                && Instant::now() < latest_start
            {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            fleet.is_ready.send_replace(true);
            tracing::info!(members = roster.members.len(), "ready");
        };
        tokio::select! {
            () = changed.notified() => {}
            () = become_ready, if !fleet.is_ready() => {}
        }
    }
}

impl Controller {
    /// Returns the new roster, and whether every inventory and credential has been read.
    fn reconcile(&mut self) -> (Roster, bool) {
        let mut specs: Vec<MemberSpec> = Vec::new();
        let mut unread: Vec<(&'static str, String)> = Vec::new();
        for Inventory { name, listings } in &self.inventories {
            let listing = listings.borrow();
            specs.extend(listing.members.iter().cloned());
            let problem: Option<&Failure> = listing.progress.problem.as_ref();
            if !listing.progress.is_listed {
                unread
                    .push((name, problem.map_or_else(|| "starting".to_owned(), Failure::summary)));
            }
            match problem {
                Some(cause) if self.problems.insert(name, cause.clone()).is_none() => {
                    tracing::warn!(inventory = name, %cause, "cannot read the inventory; keeping its known members");
                }
                None if self.problems.remove(name).is_some() => {
                    tracing::info!(inventory = name, "inventory is readable again")
                }
                _ => {}
            }
        }
        let is_complete: bool =
            unread.is_empty() && specs.iter().all(|spec| spec.presence != Presence::Pending);
        let mut previous: BTreeMap<String, Running> = std::mem::take(&mut self.running);
        for MemberSpec { name, presence, .. } in specs {
            if self.running.contains_key(&name) {
                continue;
            }
            let next: Option<Running> = match (presence, previous.remove(&name)) {
                (Presence::Wanted(access), running) => {
                    Some(self.start_or_update(&name, access, running))
                }
                (Presence::Pending, running) => running,
                (Presence::NotReady(reason), Some(_)) => {
                    tracing::info!(member = name, reason, "member stopped");
                    None
                }
                (Presence::NotReady(_), None) => None,
            };
            self.running.extend(next.map(|running| (name, running)));
        }
        previous.keys().for_each(|name| {
            tracing::info!(member = name, reason = "no longer listed", "member stopped")
        });
        let members = self.running.values().map(|running| running.member.clone()).collect();
        (Roster { members, unread }, is_complete)
    }

    fn start_or_update(
        &self,
        name: &str,
        access: Result<Arc<Access>, String>,
        running: Option<Running>,
    ) -> Running {
        let server: Option<String> = access.as_ref().ok().map(|access| access.server.clone());
        match running {
            Some(running) if running.access == access => running,
            Some(running) if server.is_none() || server == running.server => {
                tracing::info!(member = name, "member's credentials changed");
                running.member.replace_access(access.as_deref());
                Running { access, ..running }
            }
            _ => {
                tracing::info!(member = name, "member started");
                let member =
                    Arc::new(Member::start(name, access.as_deref(), self.settings.clone()));
                Running { member, access, server }
            }
        }
    }
}
