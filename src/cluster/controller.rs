//! Starts, updates and stops members to match what the inventories list.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::registry::{Lapse, Listed, Registry, Route, Stopped};
use super::tunnels::Agents;
use crate::checkpoint::Checkpoint;
use crate::client::access::Access;
use crate::client::tunnel::Tunnel;
use crate::config::Config;
use crate::inventory::names::{member_name, with_hash};
use crate::inventory::{Inventory, MemberSpec, Presence, Unready, notify_on_change};
use crate::member::Member;
use crate::member::context::{Context, Pools, Settings, Shared};
use crate::model::failure::Failure;
use crate::model::scope::Scope;
use crate::source::{Connect, Remote};

/// For this long after the server turns ready, an agent may still be on its way to a member that
/// has no route.
const AGENTS_ARRIVAL: Duration = Duration::from_secs(30);
const DUPLICATES_REVIEW: Duration = Duration::from_secs(1);

struct Running {
    remote: Arc<dyn Remote>,
    /// The one in use: the inventory's, or an agent's tunnel.
    access: Result<Arc<Access>, String>,
    /// The last that the inventory gave.
    address: Option<String>,
    route: Route,
}

/// Why the config file was refused when it was last read, if it was.
pub type ConfigProblem = Arc<parking_lot::Mutex<Option<String>>>;

/// What the controller keeps current for everyone else.
pub struct Clusters {
    pub registry: ArcSwap<Registry>,
    pub inventories: Vec<&'static str>,
    pub settings: Settings,
    pub config: watch::Receiver<Arc<Config>>,
    pub config_problem: ConfigProblem,
    /// Once true, it stays true: a failing member must not take the server out of service.
    pub is_ready: watch::Sender<bool>,
    pub shared: Arc<Shared>,
    pub checkpoint: Checkpoint,
    pub agents: Agents,
}

pub struct Controller {
    clusters: Arc<Clusters>,
    inventories: Vec<Inventory>,
    connect: Box<dyn Connect>,
    running: BTreeMap<String, Running>,
    /// The listed members that have been reached, also in an earlier time of being Ready.
    reached: HashSet<String>,
    /// Those that are tried without being members yet, each with whether that has failed so far.
    unproven: Vec<(Arc<Member>, bool)>,
    problems: BTreeMap<&'static str, Failure>,
    awaits_agents: bool,
}

impl Clusters {
    pub fn new(
        inventories: &[Inventory],
        settings: Settings,
        memory: Pools,
        (config, config_problem): (watch::Receiver<Arc<Config>>, ConfigProblem),
    ) -> Arc<Self> {
        let inventories: Vec<&'static str> = inventories.iter().map(|it| it.name).collect();
        let unread = inventories.iter().map(|name| (*name, "starting".to_owned())).collect();
        Arc::new(Self {
            registry: Arc::new(Registry { unread, has_pending: true, ..Registry::default() })
                .into(),
            inventories,
            settings,
            config,
            config_problem,
            is_ready: watch::Sender::new(false),
            checkpoint: Checkpoint::new(memory.last_known.clone()),
            shared: Arc::new(Shared { memory, ..Shared::default() }),
            agents: Agents::default(),
        })
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub async fn until_ready(&self) {
        let _ = self.is_ready.subscribe().wait_for(|is_ready| *is_ready).await;
    }
}

impl Controller {
    pub fn new(
        clusters: &Arc<Clusters>,
        inventories: Vec<Inventory>,
        connect: Box<dyn Connect>,
        awaits_agents: bool,
    ) -> Self {
        let (clusters, (running, reached, unproven, problems)) =
            (clusters.clone(), Default::default());
        Self { clusters, inventories, connect, running, reached, unproven, problems, awaits_agents }
    }

    pub async fn run(mut self) {
        let (clusters, changed) = (self.clusters.clone(), Arc::new(Notify::new()));
        for inventory in &self.inventories {
            notify_on_change(inventory.listings.clone(), changed.clone());
        }
        notify_on_change(clusters.config.clone(), changed.clone());
        notify_on_change(clusters.agents.0.subscribe(), changed.clone());
        let mut agents_due = std::pin::pin!(async {
            clusters.until_ready().await;
            sleep(AGENTS_ARRIVAL).await;
        });
        let mut reviews = tokio::time::interval(DUPLICATES_REVIEW);
        reviews.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let registry = Arc::new(self.reconcile(&clusters.registry.load()));
            clusters.registry.store(registry.clone());
            clusters.shared.status_changed.notify_waiters();
            let review_duplicates = async {
                loop {
                    reviews.tick().await;
                    registry.duplicates.review(&registry.members);
                }
            };
            let has_news = |(member, has_failed): &(Arc<Member>, bool)| {
                member.sources.is_reached()
                    || member.sources.failure().is_some() != *has_failed
                    || clusters.checkpoint.was_ready(member.name()) == Some(true)
            };
            let proof = clusters.shared.wait_for_status(Instant::now() + DUPLICATES_REVIEW, || {
                self.unproven.iter().any(has_news)
            });
            tokio::select! {
                biased;
                () = review_duplicates => {}
                () = proof, if !self.unproven.is_empty() => {}
                () = changed.notified() => {}
                () = &mut agents_due, if self.awaits_agents => self.awaits_agents = false,
            }
        }
    }

    fn reconcile(&mut self, before: &Registry) -> Registry {
        let mut registry =
            Registry { duplicates: before.duplicates.clone(), ..Registry::default() };
        let specs: BTreeMap<String, (&'static str, MemberSpec)> =
            self.read_inventories(&mut registry);
        registry.has_pending = !registry.unread.is_empty();
        if specs.is_empty() {
            // With no member from anywhere, an absent inventory is why answers are empty.
            let absent = self.problems.iter().filter(|(_, cause)| cause.has_code(404));
            let cause: &str = "it does not exist on the control plane";
            registry.unread.extend(absent.map(|(name, _)| (*name, cause.to_owned())));
        }
        if registry.unread.is_empty() {
            self.clusters.checkpoint.retain_members(|name| specs.contains_key(name));
        }
        let mut previous: BTreeMap<String, Running> = std::mem::take(&mut self.running);
        let reached = previous.iter().filter(|(_, it)| it.remote.member().sources.is_reached());
        self.reached.extend(reached.map(|(name, _)| name.clone()));
        self.reached.retain(|name| specs.contains_key(name));
        self.unproven.clear();
        let config: Arc<Config> = self.clusters.config();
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
            let was_running: bool = last.is_some();
            let not_ready = |unready: Unready| {
                let lapse =
                    (!unready.is_leaving).then(|| lapse(before, &name, &unready, &spec.scope));
                Stopped::NotReady(unready.reason, lapse)
            };
            let outcome: Result<Running, Stopped> = match spec.presence {
                _ if config.excludes(listed.names()) => Err(Stopped::Excluded),
                Presence::Wanted(access) => {
                    Ok(self.start_or_update(&name, access, spec.scope, last))
                }
                Presence::Pending => {
                    registry.has_pending = true;
                    last.ok_or_else(|| {
                        not_ready(Unready::because("its credentials are being read"))
                    })
                }
                Presence::NotReady(unready) => Err(not_ready(unready)),
            };
            let has_answered: bool = self.reached.contains(&name)
                || self.clusters.checkpoint.was_ready(&name) == Some(true);
            match outcome {
                Ok(running) if spec.is_unproven && !has_answered => {
                    let member: &Arc<Member> = running.remote.member();
                    let failure: Option<Failure> = member.sources.failure();
                    registry.has_pending |= failure.is_none();
                    self.unproven.push((member.clone(), failure.is_some()));
                    let cause: String =
                        failure.iter().map(|it| format!(": {}", it.summary())).collect();
                    let reason: String = format!(
                        "its control plane is not known to be initialized, and has never answered{cause}"
                    );
                    registry.stopped.push(registry.listed.len());
                    listed.remote = Err(Stopped::NotReady(reason, None));
                    self.running.insert(name.clone(), running);
                }
                Ok(running) => {
                    let (remote, names) = (&running.remote, listed.names().map(str::to_owned));
                    remote.apply_config(config.prometheus(listed.names()), names.collect());
                    self.clusters.checkpoint.note_ready(&name);
                    registry.members.push(remote.member().clone());
                    listed.remote = Ok(remote.clone());
                    listed.route = match running.route {
                        Route::None | Route::Direct if spec.may_lack_route => Route::Pull,
                        route => route,
                    };
                    self.running.insert(name.clone(), running);
                }
                Err(stopped) => {
                    if was_running {
                        tracing::info!(member = name, reason = stopped.reason(), "member stopped");
                    }
                    registry.stopped.push(registry.listed.len());
                    listed.remote = Err(stopped);
                }
            }
            if listed.route == Route::Pull && !self.reached.contains(&name) && !self.awaits_agents {
                registry.unrouted.insert(name.clone());
            }
            registry.listed.push(listed);
            registry.virtual_nodes.extend(spec.virtual_node.map(|node| (name, node)));
        }
        for name in previous.keys() {
            tracing::info!(member = name, reason = "no longer listed", "member stopped");
        }
        Registry { problems: self.problems.clone(), ..registry }
    }

    /// Every listed cluster under a name of its own.
    fn read_inventories(
        &mut self,
        registry: &mut Registry,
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
                registry.unread.push((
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
            running.remote.member().scope == scope
                && running
                    .address
                    .as_ref()
                    .zip(address.as_ref())
                    .is_none_or(|(old, new)| old == new)
        });
        address = address.or_else(|| running.as_ref()?.address.clone());
        let last_tunnel = || running.as_ref()?.access.as_ref().ok()?.tunnel.clone();
        let through = |tunnel: Tunnel| Ok(Arc::new(Access::through(tunnel)));
        let (route, access) = match (self.clusters.agents.current(name), last_tunnel()) {
            (Some(tunnel), _) => (Route::Agent, through(tunnel)),
            _ if access.is_ok() => (Route::Direct, access),
            // A closed tunnel says best why requests fail.
            (None, Some(closed)) => (Route::LostAgent, through(closed)),
            (None, None) => (Route::None, access),
        };
        let remote: Arc<dyn Remote> = match running {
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
                let Clusters { settings, shared, .. } = &*self.clusters;
                self.connect.start(Context::new(name, *settings, shared), scope, access.as_deref())
            }
        };
        Running { remote, access, address, route }
    }
}

/// The lapse that a cluster is in already, or one that begins now.
fn lapse(before: &Registry, name: &str, unready: &Unready, scope: &Scope) -> Lapse {
    let listed: Option<&Listed> = before.find(name);
    if let Some(lapse) = listed.and_then(Listed::lapse) {
        return lapse.clone();
    }
    let member: Option<&Arc<Member>> = listed.and_then(Listed::member);
    // Only a change that we did not see happen is dated by the inventory's clock.
    let since = unready.since.filter(|_| member.is_none());
    let earlier =
        since.and_then(|since| crate::pacing::now().duration_since(since).try_into().ok());
    Lapse {
        noticed: Instant::now(),
        earlier: earlier.unwrap_or_default(),
        scope: scope.clone(),
        indexes: member.map(|member| member.indexes.clone()),
        is_new: listed.is_none() && before.unread.is_empty(),
    }
}
