//! Tells when one wide fetch is cheaper than the many narrow ones that are being asked for.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

/// How long an ask counts: a few autoscaler periods.
const MEMORY: Duration = Duration::from_secs(70);
/// A request costs a member about as much as this many objects in a reply.
const REQUEST_COST: usize = 10;
/// Fewer queries than this are not what uses up a member's budget.
const CROWD: usize = 20;
const MAX_ASKS: usize = 20_000;

/// The distinct queries asked lately within one namespace or cluster.
#[derive(Debug, Default)]
pub struct Demand {
    /// By the query's hash: how many objects it wants, and when it was last asked.
    asks: HashMap<u64, (usize, Instant)>,
    objects: usize,
    /// When a crowd of queries last found the member's budget used up.
    strained_at: Option<Instant>,
}

impl Demand {
    pub fn record(&mut self, query_hash: u64, objects: usize, now: Instant) {
        if self.asks.len() < MAX_ASKS || self.asks.contains_key(&query_hash) {
            self.objects += objects;
            self.objects -= self.asks.insert(query_hash, (objects, now)).map_or(0, |(old, _)| old);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.asks.is_empty()
    }

    pub fn objects(&self) -> usize {
        self.objects
    }

    pub fn pays_for_namespace(&self, size: usize) -> bool {
        self.asks.len() > 1 && self.objects + self.asks.len() * REQUEST_COST >= size + REQUEST_COST
    }

    /// A whole cluster is refreshed without pause, so nearly all of it has to be wanted, unless
    /// separate requests would exceed `affordable`, the member's budget for one refresh period.
    pub fn pays_for_cluster(&self, size: usize, affordable: f64) -> bool {
        let exceeds_budget: bool = affordable > 0.0 && self.asks.len() as f64 >= affordable;
        self.asks.len() > 1 && (self.objects * 10 >= size * 9 || exceeds_budget)
    }

    /// Whether separate requests have lately outrun the budget, as when many autoscalers find a
    /// cold cache. It is remembered, because the wider fetch itself ends the strain.
    pub fn is_strained(&mut self, is_budget_spent: impl FnOnce() -> bool, now: Instant) -> bool {
        self.strained_at.take_if(|at| now >= *at + MEMORY);
        if self.strained_at.is_none() && self.asks.len() >= CROWD && is_budget_spent() {
            self.strained_at = Some(now);
        }
        self.strained_at.is_some()
    }

    pub fn expire(&mut self, now: Instant) {
        self.asks.retain(|_, (_, asked)| now < *asked + MEMORY);
        self.objects = self.asks.values().map(|(objects, _)| objects).sum();
        if self.asks.capacity() > 4 * self.asks.len() {
            self.asks.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn width_follows_demand() {
        let (mut demand, now) = (Demand::default(), Instant::now());
        (0..5).for_each(|_| demand.record(0, 10, now));
        assert!(!demand.pays_for_namespace(10), "one query gains nothing from a wider fetch");
        (0..100).for_each(|hash| demand.record(hash, 10, now));
        assert!(demand.pays_for_namespace(1_500) && !demand.pays_for_namespace(50_000));
        assert!(demand.pays_for_cluster(1_100, 400.0) && !demand.pays_for_cluster(1_500, 400.0));
        assert!(demand.pays_for_cluster(1_500, 50.0));
        assert!(!demand.is_strained(|| false, now) && demand.is_strained(|| true, now));
        assert!(demand.is_strained(|| false, now + MEMORY / 2));
        demand.expire(now + MEMORY);
        assert!(!demand.is_strained(|| true, now + MEMORY));
        assert!(!demand.pays_for_namespace(10));
    }
}
