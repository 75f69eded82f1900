//! A member's cache of one API: which unit to fetch for a query, and whether it has to wait.

mod demand;
mod slot;

use std::hash::BuildHasher;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::gate::Gate;
use super::index::{Census, Coverage};
use super::{Link, Readings};
use crate::client::failure::Failure;
use crate::model::query::{Pick, Query};
use demand::Demand;
pub use slot::Progress;
use slot::Slot;

/// The most entries in the caches of all members together.
const MAX_FLEET_ENTRIES: usize = 250_000;
/// A cache this small is never trimmed, so that a flood elsewhere cannot empty it.
const PROTECTED_ENTRIES: usize = 16;
const MAX_BYTES: usize = 256 << 20;
const MAX_REMEMBERED_SERIES: usize = 20_000;
/// A query waits for a wider unit only if that is small enough to arrive as fast as its own.
const MAX_AWAITED_OBJECTS: usize = 5_000;
/// The time that a member may take for each object before a whole-cluster list begins to arrive.
const PATIENCE_PER_OBJECT: Duration = Duration::from_micros(250);

static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);

/// A query with its hash, which is worked out once and used for every member.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Unit {
    hash: u64,
    query: Arc<Query>,
}

impl std::hash::Hash for Unit {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// A query, followed by each wider query whose answer would contain its own.
#[derive(Clone, Debug)]
pub struct Plan {
    units: Vec<Unit>,
    /// When the client stops waiting.
    deadline: Instant,
}

impl Plan {
    pub fn new(query: Query, deadline: Instant) -> Self {
        let queries = std::iter::successors(Some(query), Query::widened);
        let units =
            queries.map(|query| Unit { hash: HASHER.hash_one(&query), query: Arc::new(query) });
        Self { units: units.collect(), deadline }
    }

    pub fn query(&self) -> &Query {
        &self.units[0].query
    }
}

/// Cached readings. They may cover more than was asked.
#[derive(Debug)]
pub struct View<T> {
    pub readings: Arc<T>,
    /// When the request that brought them was sent.
    pub asked_at: Instant,
    /// Whether they answer a wider query, and so have to be filtered.
    pub is_wider: bool,
}

/// What a member has to say. With neither field set, it does not serve the API.
#[derive(Debug)]
pub struct Outcome<T> {
    pub view: Option<View<T>>,
    pub failure: Option<Failure>,
}

pub enum Lookup<T> {
    Ready(Outcome<T>),
    Waiting(Wait<T>),
}

/// A fetch is under way for this query.
pub struct Wait<T> {
    link: Arc<Link>,
    slot: Arc<Slot<T>>,
    is_wider: bool,
    arrived: Instant,
    /// The newest usable data, in case the fetch fails.
    fallback: Option<View<T>>,
}

impl<T: Readings> Wait<T> {
    /// `None` if a wider unit failed where the query's own may work: look up again.
    pub async fn finish(self, plan: &Plan) -> Option<Outcome<T>> {
        let settings = &self.link.settings;
        let is_patient: bool = !self.is_wider && self.slot.is_whole_cluster();
        let deadline: Instant = if is_patient {
            plan.deadline
        } else {
            plan.deadline.min(self.arrived + settings.member_timeout)
        };
        let fetched = self.slot.fetched(self.arrived, settings.max_age, deadline, is_patient).await;
        match fetched {
            Ok((readings, _)) if self.is_wider && !readings.has_labels() => None,
            Ok((readings, asked_at)) => Some(Outcome {
                view: Some(View { readings, asked_at, is_wider: self.is_wider }),
                failure: None,
            }),
            Err(failure) if self.is_wider && slot::rules_out_widening(&failure) => None,
            Err(failure) => {
                let view =
                    self.fallback.filter(|view| view.asked_at.elapsed() <= settings.max_stale);
                Some(Outcome { view, failure: Some(failure) })
            }
        }
    }
}

struct Entry<T> {
    slot: Arc<Slot<T>>,
    /// The narrower queries that this unit could serve.
    demand: Demand,
    last_used: Instant,
}

/// What the slots of one cache share.
#[derive(Default)]
struct Shared {
    gate: Gate,
    /// Hashes of the queries that last had a value here. It outlives the entries.
    gave: Mutex<HashSet<u64>>,
}

impl Shared {
    fn remember(&self, unit: &Unit, has_value: bool) {
        let mut gave = self.gave.lock();
        if !has_value {
            gave.remove(&unit.hash);
        } else if gave.len() < MAX_REMEMBERED_SERIES {
            gave.insert(unit.hash);
        }
    }
}

#[derive(Default)]
pub struct Cache<T> {
    entries: Mutex<HashMap<Unit, Entry<T>>>,
    shared: Arc<Shared>,
}

impl<T: Readings> Cache<T> {
    pub(super) fn look_up(
        &self,
        link: &Arc<Link>,
        plan: &Plan,
        mut census: Census,
        now: Instant,
    ) -> Lookup<T> {
        let settings = &link.settings;
        match link.discovery.catalog() {
            Some(Err(failure)) => {
                return Lookup::Ready(Outcome { view: None, failure: Some(failure) });
            }
            Some(Ok(catalog)) if catalog.version(T::API).is_none() => {
                link.discovery.doubt();
                if !settings.scrape.stands_in_for(T::API) {
                    return Lookup::Ready(Outcome { view: None, failure: None });
                }
                // A wider unit would scrape pods that nobody asked about.
                census.coverage = Coverage::Unknown;
            }
            _ => {}
        }
        let mut entries = self.entries.lock();
        let (warm_level, wait_level) = self.choose_levels(&mut entries, link, plan, census, now);
        let views = plan.units.iter().enumerate().filter_map(|(level, unit)| {
            let (readings, asked_at) = entries.get(unit)?.slot.data()?;
            let can_serve: bool = level == 0
                || readings.has_labels()
                || !matches!(plan.query().pick, Pick::Matching(_));
            can_serve.then_some(View { readings, asked_at, is_wider: level > 0 })
        });
        let newest: Option<View<T>> = views.max_by_key(|view| view.asked_at);
        let is_within = |view: &View<T>, age: Duration| now < view.asked_at + age;
        let is_fresh: bool = newest.as_ref().is_some_and(|view| is_within(view, settings.max_age));

        let warm: Arc<Slot<T>> = self.entry(&mut entries, link, plan, warm_level, now).slot.clone();
        let slot: Arc<Slot<T>> = if is_fresh || wait_level == warm_level {
            warm.clone()
        } else {
            self.entry(&mut entries, link, plan, wait_level, now).slot.clone()
        };
        drop(entries);
        warm.note_ask(link, warm_level > 0, now);
        (if is_fresh { &settings.cache_hits } else { &settings.cache_misses })
            .fetch_add(1, Ordering::Relaxed);
        if is_fresh {
            let asked_at: Option<Instant> = newest.as_ref().map(|view| view.asked_at);
            return Lookup::Ready(Outcome { failure: slot.failure_after(asked_at), view: newest });
        }
        let patience: Duration = settings.member_timeout
            + if slot.is_whole_cluster() {
                PATIENCE_PER_OBJECT * census.in_namespace as u32
            } else {
                Duration::ZERO
            };
        let fallback: Option<View<T>> = newest.filter(|view| is_within(view, settings.max_stale));
        if wait_level != warm_level {
            let _ = warm.request(
                link,
                settings.member_timeout
                    + PATIENCE_PER_OBJECT * census.in_cluster.unwrap_or(0) as u32,
                now,
            );
        }
        match slot.request(link, patience, now) {
            Err(failure) => Lookup::Ready(Outcome { view: fallback, failure: Some(failure) }),
            Ok(()) => Lookup::Waiting(Wait {
                link: link.clone(),
                slot,
                is_wider: wait_level > 0,
                arrived: now,
                fallback,
            }),
        }
    }

    /// Records the demand, and returns two positions in the plan: the unit to keep warm, and the
    /// one to wait for if nothing is fresh.
    fn choose_levels(
        &self,
        entries: &mut HashMap<Unit, Entry<T>>,
        link: &Arc<Link>,
        plan: &Plan,
        census: Census,
        now: Instant,
    ) -> (usize, usize) {
        let (mut warm_level, mut wait_level) = (0, 0);
        if census.coverage != Coverage::Live || link.settings.max_age.is_zero() {
            return (warm_level, wait_level);
        }
        let mut wanted: usize = census.matching;
        for (level, unit) in plan.units.iter().enumerate().skip(1) {
            let size: Option<usize> = if unit.query.namespace.is_some() {
                Some(census.in_namespace)
            } else {
                census.in_cluster
            };
            let Some(size) = size else { break };
            let entry: &mut Entry<T> = self.entry(entries, link, plan, level, now);
            entry.demand.record(plan.units[level - 1].hash, wanted, now);
            let pays_off: bool = if entry.slot.is_whole_cluster() {
                entry
                    .demand
                    .pays_for_cluster(size, link.settings.qps * link.settings.max_age.as_secs_f64())
            } else {
                entry.demand.pays_for_namespace(size)
            };
            let pays_off: bool =
                pays_off || entry.demand.is_strained(|| link.budget.is_spent(), now);
            wanted = entry.demand.objects().min(size);
            if pays_off && entry.slot.can_serve_narrower(now) {
                (warm_level, wanted) = (level, size);
                if size <= MAX_AWAITED_OBJECTS {
                    wait_level = level;
                }
            }
        }
        (warm_level, wait_level)
    }

    fn entry<'a>(
        &self,
        entries: &'a mut HashMap<Unit, Entry<T>>,
        link: &Arc<Link>,
        plan: &Plan,
        level: usize,
        now: Instant,
    ) -> &'a mut Entry<T> {
        let unit: &Unit = &plan.units[level];
        let mut wider: Vec<Arc<Slot<T>>> = Vec::new();
        if !entries.contains_key(unit) {
            let is_full: bool =
                link.settings.cache_entries.load(Ordering::Relaxed) >= MAX_FLEET_ENTRIES;
            if is_full && entries.len() > PROTECTED_ENTRIES {
                evict_oldest(entries);
            }
            wider.extend(
                plan.units[level + 1..]
                    .iter()
                    .filter_map(|unit| Some(entries.get(unit)?.slot.clone())),
            );
        }
        let entry: &mut Entry<T> = entries.entry(unit.clone()).or_insert_with(|| Entry {
            slot: Arc::new(Slot::new(
                unit.clone(),
                wider,
                self.shared.clone(),
                link.settings.clone(),
            )),
            demand: Demand::default(),
            last_used: now,
        });
        entry.last_used = now;
        entry
    }

    /// Errs towards yes once the memory of series is full.
    pub(super) fn gave_before(&self, plan: &Plan) -> bool {
        let gave = self.shared.gave.lock();
        gave.len() >= MAX_REMEMBERED_SERIES || gave.contains(&plan.units[0].hash)
    }

    /// Forgets past failures, because the credentials have changed.
    pub(super) fn retry_now(&self) {
        self.shared.gate.reopen(Instant::now());
        self.entries.lock().values().for_each(|entry| entry.slot.forget_failure());
    }

    /// Drops what nobody asks for any more, and reports a recovery.
    pub(super) fn sweep(&self, link: &Link) {
        let now = Instant::now();
        let mut entries = self.entries.lock();
        let (mut bytes, mut is_failing): (usize, bool) = (0, false);
        entries.retain(|_, entry| {
            entry.demand.expire(now);
            let kept = entry.slot.sweep(now);
            bytes += kept.bytes;
            is_failing |= kept.is_failing;
            kept.is_in_use || !entry.demand.is_empty()
        });
        while bytes > MAX_BYTES && entries.len() > 1 {
            evict_oldest(&mut entries);
            bytes = entries.values().map(|entry| entry.slot.sweep(now).bytes).sum();
        }
        if entries.capacity() > 4 * entries.len() {
            entries.shrink_to_fit();
        }
        // A query that nobody repeats must not leave its member marked as failing.
        if !is_failing && self.shared.gate.outage(now).is_none() {
            link.health.recover(T::API.group());
        }
    }
}

/// Removes the least recently used quarter, so that the cost of finding it is spread out.
fn evict_oldest<T: Readings>(entries: &mut HashMap<Unit, Entry<T>>) {
    let mut ages: Vec<(Instant, u64)> =
        entries.iter().map(|(unit, entry)| (entry.last_used, unit.hash)).collect();
    let cutoff: (Instant, u64) = *ages.select_nth_unstable((entries.len() - 1) / 4).1;
    for (_, entry) in entries.extract_if(|unit, entry| (entry.last_used, unit.hash) <= cutoff) {
        entry.slot.retire();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::member::scrape::ScrapeSettings;
    use crate::member::{Member, Settings};
    use crate::model::query::{Kind, Series};

    #[tokio::test]
    async fn endless_distinct_selectors_stay_within_the_bound() {
        const ROOM: usize = 1_000;
        let settings = Arc::new(Settings {
            max_age: Duration::from_secs(10),
            max_stale: Duration::from_secs(60),
            member_timeout: Duration::from_secs(2),
            qps: 40.0,
            burst: 60,
            // As if other members held all the rest.
            cache_entries: (MAX_FLEET_ENTRIES - ROOM).into(),
            cache_hits: 0.into(),
            cache_misses: 0.into(),
            scrape: ScrapeSettings {
                kubelets: false,
                pods: false,
                interval: Duration::MAX,
                keeps: Arc::new(|_| true),
            },
            metrics_server: None,
        });
        let member = Member::start("m", Err(&String::new()), Default::default(), settings.clone());
        let cache = &member.caches.usage;
        let use_selector = |selector: &str| {
            let (pick, now) = (Pick::Matching(selector.parse().unwrap()), Instant::now());
            let plan =
                Plan::new(Query { series: Series::Usage(Kind::Pod), namespace: None, pick }, now);
            cache.entry(&mut cache.entries.lock(), &member.link, &plan, 0, now).slot.clone()
        };
        let steady = use_selector("app=steady");
        for number in 0..20 * ROOM {
            use_selector(&format!("app=flood-{number}"));
            assert!(Arc::ptr_eq(&steady, &use_selector("app=steady")), "what is in use stays");
            assert!(settings.cache_entries.load(Ordering::Relaxed) <= MAX_FLEET_ENTRIES);
        }
    }
}
