//! Starts, updates and stops members to match what the inventories list.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::roster::{Listed, Roster};
use crate::client::access::Access;
use crate::inventory::names::{member_name, with_hash};
use crate::inventory::{Inventory, MemberSpec, Presence, notify_on_change};
use crate::member::Member;
use crate::member::cache::Counters;
use crate::member::context::Settings;
use crate::model::failure::Failure;
use crate::model::scope::Scope;
use crate::remote::{Remote, SourceOptions};

/// After this long the server is ready even if some members have not answered.
const LONGEST_START: Duration = Duration::from_secs(30);

struct Running {
    remote: Arc<Remote>,
    access: Result<Arc<Access>, String>,
}

/// What the controller keeps current for everyone else.
#[derive(Default)]
pub struct Published {
    pub roster: ArcSwap<Roster>,
    /// Once true, it stays true: a failing member must not take the server out of service.
    pub is_ready: watch::Sender<bool>,
    pub counters: Arc<Counters>,
}

struct Controller {
    inventories: Vec<Inventory>,
    settings: Settings,
    options: SourceOptions,
    counters: Arc<Counters>,
    running: BTreeMap<String, Running>,
    problems: BTreeMap<&'static str, Failure>,
}

pub fn start(
    inventories: Vec<Inventory>,
    settings: Settings,
    options: SourceOptions,
) -> Arc<Published> {
    let unread = inventories.iter().map(|inventory| (inventory.name, "starting".to_owned()));
    let roster = ArcSwap::from_pointee(Roster { unread: unread.collect(), ..Roster::default() });
    let published = Arc::new(Published { roster, ..Published::default() });
    let controller = Controller {
        inventories,
        settings,
        options,
        counters: published.counters.clone(),
        running: BTreeMap::new(),
        problems: BTreeMap::new(),
    };
    tokio::spawn(run(controller, published.clone()));
    published
}

async fn run(mut controller: Controller, published: Arc<Published>) {
    let changed = Arc::new(Notify::new());
    for inventory in &controller.inventories {
        notify_on_change(inventory.listings.clone(), changed.clone());
    }
    let latest_start: Instant = Instant::now() + LONGEST_START;
    loop {
        let (roster, is_complete) = controller.reconcile();
        let roster = Arc::new(roster);
        published.roster.store(roster.clone());
        let is_ready: bool = *published.is_ready.borrow();
        let become_ready = async {
            while !(is_complete && roster.members.iter().all(|member| member.is_settled()))
                && Instant::now() < latest_start
            {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            published.is_ready.send_replace(true);
            tracing::info!(members = roster.members.len(), "ready");
        };
        tokio::select! {
            () = changed.notified() => {}
            () = become_ready, if !is_ready => {}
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
            let remote: Option<Arc<Remote>> =
                running.as_ref().map(|running| running.remote.clone());
            roster.members.extend(remote.as_ref().map(|remote| remote.member.clone()));
            let remote = remote.ok_or(absence.unwrap_or_default());
            roster.listed.push(Listed { name: name.clone(), inventory, remote });
            roster.virtual_nodes.extend(virtual_node.map(|node| (name.clone(), node)));
            self.running.extend(running.map(|running| (name, running)));
        }
        previous.keys().for_each(|name| {
            tracing::info!(member = name, reason = "no longer listed", "member stopped")
        });
        (Roster { problems: self.problems.clone(), ..roster }, is_complete)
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
            running.remote.member.scope == scope
                && access.as_ref().map_or(true, |access| running.remote.is_at(access))
        };
        match running.filter(is_same) {
            Some(running) if running.access == access => running,
            Some(running) => {
                tracing::info!(member = name, "member's credentials changed");
                running.remote.replace_access(access.as_deref());
                Running { access, ..running }
            }
            None => {
                tracing::info!(member = name, "member started");
                let member = Member::start(name, scope, self.settings, &self.counters);
                let remote = Arc::new(Remote::start(member, access.as_deref(), &self.options));
                Running { remote, access }
            }
        }
    }
}
