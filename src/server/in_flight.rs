//! Bounds the requests in flight, so that the caller with the most is refused first.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::auth::user::{ANONYMOUS, User};

/// A caller may hold this many times the free places, so one alone leaves a ninth of them.
const GREED: usize = 8;

pub struct InFlight {
    limit: usize,
    /// The count of all, and of each caller by a hash of its name.
    counts: Mutex<(usize, HashMap<u64, usize>)>,
    hasher: foldhash::quality::RandomState,
}

/// One request's place, until this is dropped.
pub struct Place(Arc<InFlight>, u64);

impl InFlight {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, counts: Mutex::default(), hasher: Default::default() })
    }

    pub fn enter(self: &Arc<Self>, user: &User) -> Option<Place> {
        let caller: u64 = std::hash::BuildHasher::hash_one(&self.hasher, user.name());
        let (all, by_caller) = &mut *self.counts.lock();
        let (free, own) = (self.limit - *all, by_caller.get(&caller).copied().unwrap_or(0));
        let is_allowed: bool = match user.name() {
            ANONYMOUS => free > self.limit / 2,
            _ => own < free.saturating_mul(GREED),
        };
        is_allowed.then(|| {
            *all += 1;
            by_caller.insert(caller, own + 1);
            Place(self.clone(), caller)
        })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let (all, by_caller) = &mut *self.0.counts.lock();
        *all -= 1;
        match by_caller.get_mut(&self.1) {
            Some(own) if *own > 1 => *own -= 1,
            _ => drop(by_caller.remove(&self.1)),
        }
    }
}
