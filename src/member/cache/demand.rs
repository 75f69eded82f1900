//! Tells when one wide fetch is cheaper than the many narrow ones that are being asked for.

use foldhash::HashMap;
use tokio::time::Instant;

use super::tuning::{DEMAND_MEMORY, MAX_DEMANDS};

/// What it takes to fetch something once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub requests: usize,
    pub objects: usize,
}

impl Cost {
    pub fn of_one_request(objects: usize) -> Self {
        Self { requests: 1, objects }
    }

    /// Whether this is the better way than `separate`, where a request costs `price` objects.
    pub fn beats(self, separate: Self, price: usize) -> bool {
        let total = |cost: Self| cost.objects + cost.requests * price;
        self.requests < separate.requests && total(self) <= total(separate)
    }
}

/// The distinct queries asked lately within one namespace, or the namespaces within a cluster.
#[derive(Debug, Default)]
pub struct Demand {
    /// By the query's hash, with when it was last asked.
    parts: HashMap<u64, (Cost, Instant)>,
    total: Cost,
}

impl Demand {
    /// Returns the cost of fetching all the parts separately.
    pub fn record(&mut self, query_hash: u64, cost: Cost, now: Instant) -> Cost {
        if self.parts.len() < MAX_DEMANDS || self.parts.contains_key(&query_hash) {
            let old = self.parts.insert(query_hash, (cost, now));
            let old: Cost = old.map(|(old, _)| old).unwrap_or_default();
            self.total.requests = self.total.requests + cost.requests - old.requests;
            self.total.objects = self.total.objects + cost.objects - old.objects;
        }
        self.total
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn expire(&mut self, now: Instant) {
        for (_, (cost, _)) in self.parts.extract_if(|_, (_, asked)| now >= *asked + DEMAND_MEMORY) {
            self.total.requests -= cost.requests;
            self.total.objects -= cost.objects;
        }
        if self.parts.capacity() > 4 * self.parts.len() {
            self.parts.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn width_follows_demand() {
        let (mut demand, now, ten) = (Demand::default(), Instant::now(), Cost::of_one_request(10));
        demand.record(0, ten, now);
        assert!(
            !ten.beats(demand.record(0, ten, now), 10),
            "one query gains nothing from widening"
        );
        (1..100).for_each(|hash| _ = demand.record(hash, ten, now));
        let all = demand.record(0, ten, now);
        assert_eq!(all, Cost { requests: 100, objects: 1_000 });
        let pays = |size: usize, price: usize| Cost::of_one_request(size).beats(all, price);
        assert!(pays(1_500, 10) && !pays(50_000, 10) && pays(50_000, 1_000));
        demand.expire(now + DEMAND_MEMORY);
        assert_eq!(demand.record(0, ten, now), ten);
    }
}
