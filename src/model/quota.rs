//! Shares a number of bytes among parties, so that whoever holds most is refused first.
//!
//! A party may reserve at most half of what is still free. One alone thus gets a third of the whole,
//! many small ones get nearly all of it, and there is always room left for a newcomer.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::failure::Failure;

#[derive(Debug)]
pub struct Pool {
    pub limit: usize,
    /// The most that one party gets, however much is free.
    largest_share: usize,
    used: AtomicUsize,
    named: Mutex<HashMap<Box<str>, Weak<Quota>>>,
}

/// One party's bytes.
#[derive(Debug)]
pub struct Quota {
    pool: Arc<Pool>,
    used: AtomicUsize,
}

/// Bytes that count against a quota until this is dropped. The default counts against none.
#[derive(Debug, Default)]
pub struct Reservation {
    quota: Option<Arc<Quota>>,
    bytes: usize,
}

impl Pool {
    pub fn new(limit: usize, largest_share: usize) -> Arc<Self> {
        Arc::new(Self { limit, largest_share, used: 0.into(), named: Mutex::default() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub fn open(self: &Arc<Self>) -> Arc<Quota> {
        Arc::new(Quota { pool: self.clone(), used: 0.into() })
    }

    /// The quota of this name, which lasts while it has a reservation.
    pub fn of(self: &Arc<Self>, name: &str) -> Arc<Quota> {
        let mut named = self.named.lock();
        if let Some(quota) = named.get(name).and_then(Weak::upgrade) {
            return quota;
        }
        if named.len() == named.capacity() {
            named.retain(|_, quota| quota.strong_count() > 0);
            let room: usize = named.len();
            named.reserve(room);
        }
        let quota: Arc<Quota> = self.open();
        named.insert(name.into(), Arc::downgrade(&quota));
        quota
    }
}

impl Quota {
    /// Whether it could take on this many more bytes.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        let Pool { limit, largest_share, .. } = *self.pool;
        let free: usize = limit.saturating_sub(self.pool.used().saturating_add(bytes));
        self.used().saturating_add(bytes) <= largest_share.min(free / 2)
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// A new quota in the same pool.
    pub fn sibling(&self) -> Arc<Self> {
        self.pool.open()
    }

    /// Counts bytes that are in use already, so it cannot fail.
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        self.used.fetch_add(bytes, Ordering::Relaxed);
        self.pool.used.fetch_add(bytes, Ordering::Relaxed);
        Reservation { quota: Some(self.clone()), bytes }
    }
}

impl Reservation {
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.quota.as_ref().is_none_or(|quota| quota.has_room_for(bytes))
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), Failure> {
        let Some(quota) = &self.quota else { return Ok(()) };
        if !quota.has_room_for(bytes) {
            return Err(Failure::OverMemory);
        }
        self.bytes += std::mem::take(&mut quota.reserve(bytes).bytes);
        Ok(())
    }

    pub fn change(&mut self, bytes: isize) -> Result<(), Failure> {
        self.shrink(bytes.min(0).unsigned_abs());
        if bytes > 0 { self.grow(bytes.unsigned_abs()) } else { Ok(()) }
    }

    pub fn resize(&mut self, bytes: usize) -> Result<(), Failure> {
        self.change(bytes as isize - self.bytes as isize)
    }

    fn shrink(&mut self, bytes: usize) {
        let (Some(quota), bytes) = (&self.quota, bytes.min(self.bytes)) else { return };
        quota.used.fetch_sub(bytes, Ordering::Relaxed);
        quota.pool.used.fetch_sub(bytes, Ordering::Relaxed);
        self.bytes -= bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_parties_never_reach_the_limit_and_leave_room_for_a_modest_one() {
        for seed in 0..200 {
            let (mut random, pool) = (fastrand::Rng::with_seed(seed), Pool::new(90_000, 50_000));
            let mut reservations: Vec<Reservation> = Vec::new();
            for _ in 0..500 {
                let mut reservation = pool.of(&random.u8(..=seed as u8 % 8).to_string()).reserve(0);
                if reservation.grow(random.usize(..3_000)).is_ok() {
                    assert!(reservation.quota.as_ref().unwrap().used() <= 30_000);
                    reservations.push(reservation);
                }
                if random.u8(..10) == 0 && !reservations.is_empty() {
                    reservations
                        .swap_remove(random.usize(..reservations.len()))
                        .shrink(random.usize(..));
                }
                assert_eq!(pool.used(), reservations.iter().map(|it| it.bytes).sum::<usize>());
                assert!(pool.of("modest").has_room_for(1_000), "seed {seed}");
            }
            drop(reservations);
            assert_eq!(pool.used(), 0);
        }
    }

    #[test]
    fn names_that_hold_nothing_are_forgotten() {
        let pool = Pool::new(100, 10);
        let kept = pool.of("kept").reserve(10);
        (0..10_000).for_each(|name| drop(pool.of(&name.to_string())));
        assert!(pool.named.lock().len() < 10 && !pool.of("kept").has_room_for(1));
        drop(kept);
    }
}
