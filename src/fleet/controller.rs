//! Starts, updates and stops members to match what the inventories list.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::agents::Agents;
use super::config::Config;
use super::roster::{Lapse, Listed, Roster, Route, Stopped};
use super::twins::Twins;
use super::warm_up;
use crate::client::access::Access;
use crate::client::link::Link;
use crate::inventory::names::{member_name, with_hash};
use crate::inventory::{Inventory, MemberSpec, Presence, Unready, notify_on_change};
use crate::member::Member;
use crate::member::cache::Counters;
use crate::member::context::{Allotment, Settings};
use crate::model::failure::Failure;
use crate::model::scope::Scope;
use crate::remote::{Remote, SourceOptions};

/// After this long the server is ready even if some members have not answered.
const LONGEST_START: Duration = Duration::from_secs(30);

/// For this long after that, an agent may still be on its way to a member that has no route.
const AGENTS_ARRIVAL: Duration = Duration::from_secs(30);
const TWIN_REVIEW: Duration = Duration::from_secs(1);

struct Running {
    remote: Arc<Remote>,
    /// The one in use: the inventory's, or an agent's link.
    access: Result<Arc<Access>, String>,
    /// The last that the inventory gave.
    address: Option<String>,
    route: Route,
}

/// What the controller keeps current for everyone else.
#[derive(Default)]
pub struct Published {
    pub roster: ArcSwap<Roster>,
    /// Once true, it stays true: a failing member must not take the server out of service.
    pub is_ready: watch::Sender<bool>,
    is_warming: watch::Sender<bool>,
    pub counters: Arc<Counters>,
    pub agents: Arc<Agents>,
}

struct Controller {
    inventories: Vec<Inventory>,
    settings: Settings,
    options: SourceOptions,
    counters: Arc<Counters>,
    config: watch::Receiver<Arc<Config>>,
    twins: Arc<Twins>,
    running: BTreeMap<String, Running>,
    /// The listed members that have been reached, also in an earlier time of being Ready.
    reached: HashSet<String>,
    lapses: BTreeMap<String, Lapse>,
    problems: BTreeMap<&'static str, Failure>,
    agents: Arc<Agents>,
    awaits_agents: bool,
}

pub fn start(
    inventories: Vec<Inventory>,
    settings: Settings,
    memory: Allotment,
    options: SourceOptions,
    config: watch::Receiver<Arc<Config>>,
) -> Arc<Published> {
    let unread = inventories.iter().map(|inventory| (inventory.name, "starting".to_owned()));
    let roster = ArcSwap::from_pointee(Roster {
        unread: unread.collect(),
        has_pending: true,
        ..Roster::default()
    });
    let counters = Arc::new(Counters { memory, ..Counters::default() });
    let published = Arc::new(Published { roster, counters, ..Published::default() });
    if options.warms_up {
        published.is_warming.send_replace(true);
        let shared: Arc<Published> = published.clone();
        tokio::spawn(async move { warm_up::run(&shared.roster, &shared.is_warming).await });
    }
    let controller = Controller {
        inventories,
        settings,
        awaits_agents: options.accepts_agents,
        agents: published.agents.clone(),
        options,
        counters: published.counters.clone(),
        config,
        twins: Arc::default(),
        reached: HashSet::new(),
        lapses: BTreeMap::new(),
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
    notify_on_change(controller.config.clone(), changed.clone());
    notify_on_change(controller.agents.0.subscribe(), changed.clone());
    let mut agents_due: Instant = Instant::now() + LONGEST_START + AGENTS_ARRIVAL;
    let mut reviews = tokio::time::interval(TWIN_REVIEW);
    reviews.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let latest_start: Instant = Instant::now() + LONGEST_START;
    loop {
        let roster = Arc::new(controller.reconcile());
        published.roster.store(roster.clone());
        let is_ready: bool = *published.is_ready.borrow();
        let become_ready = async {
            while !roster.is_settled() && Instant::now() < latest_start {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            let _ = published.is_warming.subscribe().wait_for(|is_warming| !is_warming).await;
            published.is_ready.send_replace(true);
            tracing::info!(members = roster.members.len(), "ready");
        };
        let review_twins = async {
            loop {
                reviews.tick().await;
                roster.twins.review(&roster.members);
            }
        };
        tokio::select! {
            () = review_twins => {}
            () = changed.notified() => {}
            () = become_ready, if !is_ready => agents_due = Instant::now() + AGENTS_ARRIVAL,
            () = tokio::time::sleep_until(agents_due), if controller.awaits_agents => {
                controller.awaits_agents = false;
            }
        }
    }
}

/// Only a change that we did not see happen is dated by the inventory's clock.
fn begin_lapse(unready: &Unready, scope: &Scope, member: Option<&Member>) -> Lapse {
    let since: Option<Timestamp> = unready.since.filter(|_| member.is_none());
    let earlier = since.and_then(|since| Timestamp::now().duration_since(since).try_into().ok());
    Lapse {
        noticed: Instant::now(),
        earlier: earlier.unwrap_or_default(),
        scope: scope.clone(),
        indexes: member.map(|member| member.indexes.clone()),
    }
}

impl Controller {
    fn reconcile(&mut self) -> Roster {
        let mut roster = Roster { twins: self.twins.clone(), ..Roster::default() };
        let specs: BTreeMap<String, (&'static str, MemberSpec)> =
            self.read_inventories(&mut roster);
        roster.has_pending = !roster.unread.is_empty();
        if specs.is_empty() {
            // With no member from anywhere, an absent inventory is why answers are empty.
            let absent = self.problems.iter().filter(|(_, cause)| cause.has_code(404));
            roster.unread.extend(
                absent
                    .map(|(name, _)| (*name, "it does not exist on the control plane".to_owned())),
            );
        }
        let mut previous: BTreeMap<String, Running> = std::mem::take(&mut self.running);
        let reached = previous.iter().filter(|(_, it)| it.remote.member.sources.is_reached());
        self.reached.extend(reached.map(|(name, _)| name.clone()));
        self.reached.retain(|name| specs.contains_key(name));
        let config: Arc<Config> = self.config.borrow().clone();
        for (name, (inventory, spec)) in specs {
            let mut listed = Listed {
                name: name.clone(),
                inventory,
                context: spec.context,
                remote: Err(Stopped::Excluded),
                route: Route::None,
                karmada_name: (inventory == "karmada").then_some(spec.name),
            };
            let last: Option<Running> = previous.remove(&name);
            let last_member: Option<Arc<Member>> = last.as_ref().map(|it| it.remote.member.clone());
            let mut lapse = |unready: Unready| {
                if !unready.is_leaving() {
                    let begin = || begin_lapse(&unready, &spec.scope, last_member.as_deref());
                    roster.lapses.insert(
                        name.clone(),
                        self.lapses.get(&name).cloned().unwrap_or_else(begin),
                    );
                }
                Stopped::NotReady(unready.reason)
            };
            let outcome: Result<Running, Stopped> = match spec.presence {
                _ if config.excludes(listed.names()) => Err(Stopped::Excluded),
                Presence::Wanted(access) => {
                    Ok(self.start_or_update(&name, access, spec.scope, last))
                }
                Presence::Pending => {
                    roster.has_pending = true;
                    last.ok_or_else(|| lapse(Unready::because("its credentials are being read")))
                }
                Presence::NotReady(unready) => Err(lapse(unready)),
            };
            if let (Err(stopped), Some(_)) = (&outcome, last_member) {
                let reason: &str =
                    if let Stopped::NotReady(reason) = stopped { reason } else { "excluded" };
                tracing::info!(member = name, reason, "member stopped");
            }
            if let Ok(Running { remote, .. }) = &outcome {
                remote.set_prometheus(config.prometheus(listed.names()), listed.names());
            }
            listed.remote =
                outcome.as_ref().map(|running| running.remote.clone()).map_err(Stopped::clone);
            listed.route = match outcome.as_ref().map_or(Route::None, |running| running.route) {
                Route::None | Route::Direct if spec.may_lack_route && outcome.is_ok() => {
                    Route::Pull
                }
                route => route,
            };
            if listed.route == Route::Pull && !self.reached.contains(&name) && !self.awaits_agents {
                roster.unrouted.insert(name.clone());
            }
            roster.members.extend(listed.remote.as_ref().map(|remote| remote.member.clone()));
            roster.listed.push(listed);
            roster.virtual_nodes.extend(spec.virtual_node.map(|node| (name.clone(), node)));
            self.running.extend(outcome.map(|running| (name, running)));
        }
        for name in previous.keys() {
            tracing::info!(member = name, reason = "no longer listed", "member stopped");
        }
        self.lapses = roster.lapses.clone();
        Roster { problems: self.problems.clone(), ..roster }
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
        let mut address: Option<String> = access.as_ref().ok().map(|it| it.server.clone());
        // Another address may be another cluster, whose pods the old index would misdescribe.
        let running: Option<Running> = running.filter(|running| {
            running.remote.member.scope == scope
                && running
                    .address
                    .as_ref()
                    .zip(address.as_ref())
                    .is_none_or(|(old, new)| old == new)
        });
        address = address.or_else(|| running.as_ref()?.address.clone());
        let last_link = || running.as_ref()?.access.as_ref().ok()?.link.clone();
        let through = |link: Link| Ok(Arc::new(Access::through(link)));
        let (route, access) = match (self.agents.current(name), last_link()) {
            (Some(link), _) => (Route::Agent, through(link)),
            _ if access.is_ok() => (Route::Direct, access),
            // A closed link says best why requests fail.
            (None, Some(closed)) => (Route::LostAgent, through(closed)),
            (None, None) => (Route::None, access),
        };
        let remote: Arc<Remote> = match running {
            Some(running) if running.access == access => running.remote,
            Some(running) => {
                if running.route != Route::Agent && route != Route::Agent {
                    tracing::info!(member = name, "member's credentials changed");
                }
                running.remote.replace_access(access.as_deref());
                running.remote
            }
            None => {
                tracing::info!(member = name, "member started");
                let member = Member::start(name, scope, self.settings, &self.counters);
                Arc::new(Remote::start(member, access.as_deref(), &self.options))
            }
        };
        Running { remote, access, address, route }
    }
}
