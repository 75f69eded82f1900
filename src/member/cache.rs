//! A member's cache of one API: its entries, their bounds, and which of them a query concerns.
//! It knows sources only through their interface, and time only through tokio's clock.

mod cell;
mod circuit_breaker;
mod demand;
mod lookup;
mod prefetch;
mod slot;
mod tuning;

use std::hash::BuildHasher;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::context::Context;
use super::index::{Census, Coverage, Indexes};
use super::outcome::{Earlier, Outcome};
use super::source::Sources;
use crate::model::failure::Failure;
use crate::model::query::{Api, Query};
use crate::model::quota::{Pool, Reservation};
use crate::model::rule::ReadingRule;
use cell::{CacheState, SlotCell};
use demand::{Cost, Demand};
use lookup::{Batch, Lookup};
use slot::Slot;
use tuning::{
    DEMAND_MEMORY, ENTRY_BYTES, PROTECTED_ENTRIES, REQUEST_PRICE, SCARCE_REQUEST_PRICE,
    SERIES_MEMORY,
};

static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);

/// A query with its hash.
#[derive(Clone, Debug, PartialEq, Eq)]
struct QueryKey {
    hash: u64,
    query: Arc<Query>,
    /// Readings that were made under another rule are of no use.
    rule: ReadingRule,
}

impl std::hash::Hash for QueryKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// The keys of a query and of each of its batches, worked out once and used for every member.
#[derive(Clone, Debug)]
pub struct Keys(Vec<QueryKey>);

impl Keys {
    pub fn new(query: Query, mut rule: ReadingRule) -> Self {
        if query.api() == Api::Resource {
            rule = ReadingRule { max_age: rule.max_age, ..ReadingRule::default() };
        }
        let queries = std::iter::successors(Some(query), Query::batch);
        let key =
            |query: Query| QueryKey { hash: HASHER.hash_one(&query), query: Arc::new(query), rule };
        Self(queries.map(key).collect())
    }

    pub fn query(&self) -> &Query {
        &self.0[0].query
    }

    fn max_age(&self, context: &Context) -> Duration {
        context.settings.under(self.0[0].rule).max_age
    }
}

struct Entry {
    cell: Arc<SlotCell>,
    /// The narrower queries that this one could serve.
    demand: Demand,
    last_used: Instant,
    /// Against its query's namespace.
    _reservation: Reservation,
}

type Entries = HashMap<QueryKey, Entry>;

pub struct Cache {
    entries: Mutex<Entries>,
    shared: Arc<CacheState>,
}

/// A lookup that found nothing fresh.
pub struct Miss<'a> {
    lookup: Lookup<'a>,
    own: Arc<SlotCell>,
    cluster_size: usize,
}

impl Miss<'_> {
    pub async fn wait(self, deadline: Instant) -> Outcome {
        let waited = self.lookup.wait(&self.own, self.cluster_size, deadline).await;
        waited.unwrap_or_else(|failure| Outcome::Failed(failure, self.lookup.earlier()))
    }
}

impl Cache {
    pub fn new(
        api: Api,
        context: Arc<Context>,
        indexes: Arc<Indexes>,
        sources: Arc<Sources>,
    ) -> Self {
        let shared = CacheState { api, breaker: Default::default(), context, indexes, sources };
        Self { entries: Mutex::default(), shared: Arc::new(shared) }
    }

    /// Answers from memory if it can.
    pub fn look_up<'a>(
        &'a self,
        keys: &'a Keys,
        census: Census,
        can_batch: bool,
        arrived: Instant,
    ) -> Result<Outcome, Miss<'a>> {
        let may_batch: bool = can_batch
            && census.coverage == Coverage::Live
            && !keys.max_age(&self.shared.context).is_zero();
        let mut lookup: Lookup<'a> = self.begin(keys, may_batch.then_some(census), arrived);
        let context: &Context = &self.shared.context;
        if let Some(outcome) = lookup.answer_now() {
            context.shared.cache_hits.fetch_add(1, Ordering::Relaxed);
            return Ok(outcome);
        }
        context.shared.cache_misses.fetch_add(1, Ordering::Relaxed);
        // Joining a fetch that is under way costs nothing.
        let is_fetching: bool = lookup.own.as_ref().is_some_and(|own| own.slot().is_fetching());
        let is_admitted: bool = is_fetching || !context.is_crowded(keys.query().party());
        let find = || Some(self.entry(&mut self.entries.lock(), &keys.0[0], arrived)?.cell.clone());
        let Some(own) = is_admitted.then(find).flatten() else {
            return Ok(Outcome::Failed(Failure::Crowded, lookup.earlier()));
        };
        lookup.own = Some(own.clone());
        let cluster_size: usize =
            if keys.query().is_whole_cluster() { census.in_namespace } else { 0 };
        Err(Miss { lookup, own, cluster_size })
    }

    /// What is left of earlier answers, without asking again.
    pub fn recall(&self, keys: &Keys, now: Instant) -> Earlier {
        self.begin(keys, None, now).earlier()
    }

    /// Finds the query's slots. With a `census`, it also counts as demand for its batches.
    fn begin<'a>(&'a self, keys: &'a Keys, census: Option<Census>, now: Instant) -> Lookup<'a> {
        let is_scarce: bool = census.is_some() && self.shared.context.rate_limiter.is_spent();
        let price: usize = if is_scarce { SCARCE_REQUEST_PRICE } else { REQUEST_PRICE };
        let mut entries = self.entries.lock();
        let mut cost = Cost::of_one_request(census.map_or(0, |census| census.matching));
        let mut batches: Vec<Batch> = Vec::new();
        for (part, whole) in keys.0.iter().zip(&keys.0[1..]) {
            let size: Option<usize> = census.and_then(|census| match whole.query.namespace {
                Some(_) => Some(census.in_namespace),
                None => census.in_cluster,
            });
            let Some(size) = size else {
                let cell = entries.get(whole).map(|entry| entry.cell.clone());
                batches.extend(cell.map(|cell| Batch { cell, pays: false, cluster_size: 0 }));
                continue;
            };
            let Some(entry) = self.entry(&mut entries, whole, now) else { continue };
            let separate: Cost = entry.demand.record(part.hash, cost, now);
            let pays: bool = Cost::of_one_request(size).beats(separate, price);
            cost = if pays { Cost::of_one_request(size) } else { separate };
            let cluster_size: usize = if whole.query.is_whole_cluster() { size } else { 0 };
            batches.push(Batch { cell: entry.cell.clone(), pays, cluster_size });
        }
        batches.reverse();
        let own = entries.get_mut(&keys.0[0]).map(|entry| {
            entry.last_used = now;
            entry.cell.clone()
        });
        let max_age: Duration = keys.max_age(&self.shared.context);
        Lookup { shared: &self.shared, max_age, query: keys.query(), arrived: now, own, batches }
    }

    /// `None` if there is none, and the query's namespace has no room for one.
    fn entry<'a>(
        &self,
        entries: &'a mut Entries,
        key: &QueryKey,
        now: Instant,
    ) -> Option<&'a mut Entry> {
        if !entries.contains_key(key) {
            let mut reservation: Reservation =
                self.shared.context.shared.memory.queries.of(key.query.party()).reserve(0);
            reservation.grow(ENTRY_BYTES + key.query.weight()).ok()?;
            let cell: Arc<SlotCell> =
                SlotCell::new(key.query.clone(), key.rule, self.shared.clone());
            let entry = Entry {
                cell,
                demand: Demand::default(),
                last_used: now,
                _reservation: reservation,
            };
            entries.insert(key.clone(), entry);
        }
        let entry: &mut Entry = entries.get_mut(key)?;
        entry.last_used = now;
        Some(entry)
    }

    /// Forgets past failures, because the credentials have changed.
    pub fn retry_now(&self) {
        self.shared.breaker.reset();
        self.entries.lock().values().for_each(|entry| entry.cell.update(Slot::forget_failure));
    }

    /// Drops what nobody asks for any more, and reports a recovery.
    pub fn sweep(&self) {
        let (now, CacheState { api, breaker, context, .. }) = (Instant::now(), &*self.shared);
        let mut entries = self.entries.lock();
        let mut is_failing: bool = breaker.outage(None, now).is_some();
        entries.retain(|key, Entry { cell, demand, .. }| {
            demand.expire(now);
            let mut slot = cell.slot();
            is_failing |= slot.is_failing(now);
            let idle: Duration = key.query.kind().map_or(SERIES_MEMORY, |_| DEMAND_MEMORY);
            let is_denied =
                lookup::denial(&self.shared, &key.query, &slot).is_some_and(|it| it.is_credible);
            // A query that has just found the cell has not left its mark on it yet.
            slot.expire(idle, is_denied, &context.settings.under(key.rule))
                || !demand.is_empty()
                || Arc::strong_count(cell) > 1
        });
        // A member needs room for its next replies, and the fleet for new queries.
        let is_tight = || !context.quota.has_room_for(context.quota.used() / 4);
        while is_tight() && weight(&entries) > context.quota.used() / 4 {
            evict_oldest(&mut entries);
        }
        let queries: &Pool = &self.shared.context.shared.memory.queries;
        if queries.used() > queries.limit / 8 * 7 && entries.len() > PROTECTED_ENTRIES {
            evict_oldest(&mut entries);
        }
        if entries.capacity() > 4 * entries.len() {
            entries.shrink_to_fit();
        }
        if !is_failing {
            context.health.recover(api.group());
        }
    }
}

fn weight(entries: &Entries) -> usize {
    let weigh = |entry: &Entry| entry.cell.slot().stored().map(|it| it.readings.weight());
    entries.values().filter_map(weigh).sum()
}

/// Removes the least recently used quarter, so that the cost of finding it is spread out.
fn evict_oldest(entries: &mut Entries) {
    let mut ages: Vec<(Instant, u64)> =
        entries.iter().map(|(key, entry)| (entry.last_used, key.hash)).collect();
    let cutoff: (Instant, u64) = *ages.select_nth_unstable((entries.len() - 1) / 4).1;
    for (_, entry) in entries.extract_if(|key, entry| (entry.last_used, key.hash) <= cutoff) {
        entry.cell.update(Slot::stand_down);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::member::context::{Pools, Settings, Shared};
    use crate::model::query::{Kind, Pick, Series};

    #[tokio::test]
    async fn endless_distinct_selectors_fill_only_their_own_namespaces_share() {
        let counters = Arc::new(Shared { memory: Pools::new(16 << 20), ..Default::default() });
        let context = Arc::new(Context::new("m", Settings::USUAL, &counters));
        let cache = Cache::new(Api::Resource, context, Arc::default(), Arc::default());
        let use_selector = |namespace: &str, selector: &str| {
            let (pick, namespace) =
                (Pick::Matching(selector.parse().unwrap()), Some(namespace.to_owned()));
            let keys = Keys::new(
                Query { series: Series::Usage(Kind::Pod), namespace, pick },
                Default::default(),
            );
            cache.look_up(&keys, Census::default(), true, Instant::now()).err().map(|miss| miss.own)
        };
        let steady = use_selector("flood", "app=steady").unwrap();
        let admitted =
            (0..20_000).filter_map(|number| use_selector("flood", &format!("app={number}")));
        assert!((500..1_200).contains(&admitted.count()));
        assert!(Arc::ptr_eq(&steady, &use_selector("flood", "app=steady").unwrap()));
        assert!(use_selector("other", "app=new").is_some());

        // Many namespaces can nearly fill it, and then the oldest entries go.
        (0..5_000).for_each(|number| drop(use_selector(&number.to_string(), "app")));
        let full: usize = counters.memory.queries.used();
        assert!(full <= 3 << 20 && full > 2 << 20);
        cache.entries.lock().values().for_each(|it| _ = it.cell.slot().note_ask(Instant::now()));
        cache.sweep();
        assert!(counters.memory.queries.used() < full && use_selector("late", "app").is_some());
    }
}
