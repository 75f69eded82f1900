//! Starts, updates and stops members to match what the inventories list.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Fleet, Listed, Roster};
use crate::client::access::Access;
use crate::client::failure::Failure;
use crate::inventory::names::{member_name, with_hash};
use crate::inventory::{Inventory, MemberSpec, Presence, notify_on_change};
use crate::member::{Member, Settings};
use crate::model::scope::Scope;

/// After this long the server is ready even if some members have not answered.
const LONGEST_START: Duration = Duration::from_secs(30);

struct Running {
    member: Arc<Member>,
    access: Result<Arc<Access>, String>,
}

struct Controller {
    inventories: Vec<Inventory>,
    settings: Arc<Settings>,
    running: BTreeMap<String, Running>,
    problems: BTreeMap<&'static str, Failure>,
}

pub async fn run(fleet: Arc<Fleet>, inventories: Vec<Inventory>) {
    let changed = Arc::new(Notify::new());
    inventories
        .iter()
        .for_each(|inventory| notify_on_change(inventory.listings.clone(), changed.clone()));
    let mut controller = Controller {
        inventories,
        settings: fleet.settings.clone(),
        running: BTreeMap::new(),
        problems: BTreeMap::new(),
    };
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
        let mut roster = Roster::default();
        let specs: BTreeMap<String, (&'static str, MemberSpec)> =
            self.read_inventories(&mut roster);
        let is_complete: bool = roster.unread.is_empty()
            && specs.values().all(|(_, spec)| spec.presence != Presence::Pending);
        if specs.is_empty() {
            // With no member from anywhere, an absent inventory is why answers are empty.
            let absent = self.problems.iter().filter(|(_, cause)| cause.has_code(404));
            roster.unread.extend(
                absent
                    .map(|(name, _)| (*name, "it does not exist on the control plane".to_owned())),
            );
        }
        let mut previous: BTreeMap<String, Running> = std::mem::take(&mut self.running);
        let mut virtual_nodes: HashMap<String, String> = HashMap::new();
        for (name, (inventory, MemberSpec { presence, scope, virtual_node, .. })) in specs {
            let (running, absence): (Option<Running>, Option<String>) =
                match (presence, previous.remove(&name)) {
                    (Presence::Wanted(access), running) => {
                        (Some(self.start_or_update(&name, access, scope, running)), None)
                    }
                    (Presence::Pending, running) => {
                        (running, Some("its credentials are being read".to_owned()))
                    }
                    (Presence::NotReady(reason), running) => {
                        running
                            .into_iter()
                            .for_each(|_| tracing::info!(member = name, reason, "member stopped"));
                        (None, Some(reason))
                    }
                };
            let member: Option<Arc<Member>> =
                running.as_ref().map(|running| running.member.clone());
            roster.members.extend(member.clone());
            roster.listed.push(Listed {
                name: name.clone(),
                inventory,
                member: member.ok_or(absence.unwrap_or_default()),
            });
            virtual_nodes.extend(virtual_node.map(|node| (name.clone(), node)));
            self.running.extend(running.map(|running| (name, running)));
        }
        previous.keys().for_each(|name| {
            tracing::info!(member = name, reason = "no longer listed", "member stopped")
        });
        (
            Roster {
                virtual_nodes: Arc::new(virtual_nodes),
                problems: self.problems.clone(),
                ..roster
            },
            is_complete,
        )
    }

    /// Every listed cluster under a name of its own.
    fn read_inventories(
        &mut self,
        roster: &mut Roster,
    ) -> BTreeMap<String, (&'static str, MemberSpec)> {
        let mut specs: BTreeMap<String, (&'static str, MemberSpec)> = BTreeMap::new();
        for Inventory { name: inventory, listings, qualifies_names, .. } in &self.inventories {
            let listing = listings.borrow();
            for spec in &listing.members {
                let mut name: String = member_name(&if *qualifies_names {
                    format!("{}.{inventory}", spec.name)
                } else {
                    spec.name.clone()
                });
                if specs.contains_key(&name) {
                    name = with_hash(&name, &format!("{inventory}/{}", spec.origin));
                }
                specs.entry(name).or_insert_with(|| (inventory, spec.clone()));
            }
            let problem: Option<&Failure> = listing.progress.problem.as_ref();
            if !listing.progress.is_listed && !problem.is_some_and(|cause| cause.has_code(404)) {
                roster.unread.push((
                    inventory,
                    problem.map_or_else(|| "starting".to_owned(), Failure::summary),
                ));
            }
            let Some(cause) = problem else {
                self.problems
                    .remove(inventory)
                    .into_iter()
                    .for_each(|_| tracing::info!(inventory, "inventory is readable again"));
                continue;
            };
            // Each broken edit is news; the changing errors of one outage are not.
            match self.problems.insert(inventory, cause.clone()) {
                Some(known) if known == *cause || !matches!(cause, Failure::Settings(_)) => {}
                _ if cause.has_code(404) && !listing.progress.is_listed => {
                    tracing::warn!(inventory, %cause, "the inventory does not exist; waiting for it to appear")
                }
                _ => {
                    tracing::warn!(inventory, %cause, "cannot read the inventory; keeping its known members")
                }
            }
        }
        specs
    }

    fn start_or_update(
        &self,
        name: &str,
        access: Result<Arc<Access>, String>,
        scope: Scope,
        running: Option<Running>,
    ) -> Running {
        // Another address may be another cluster, whose pods the old index would misdescribe.
        let is_same = |running: &Running| {
            *running.member.scope() == scope
                && access.as_ref().map_or(true, |access| running.member.is_at(access))
        };
        match running.filter(is_same) {
            Some(running) if running.access == access => running,
            Some(running) => {
                tracing::info!(member = name, "member's credentials changed");
                running.member.replace_access(access.as_deref());
                Running { access, ..running }
            }
            None => {
                tracing::info!(member = name, "member started");
                Running {
                    member: Arc::new(Member::start(
                        name,
                        access.as_deref(),
                        scope,
                        self.settings.clone(),
                    )),
                    access,
                }
            }
        }
    }
}
