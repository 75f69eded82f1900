//! Shares a number of bytes among parties, so that whoever holds most is refused first.
//!
//! A party may hold at most half of what is still free. One alone thus gets a third of the whole,
//! many small ones get nearly all of it, and there is always room left for a newcomer.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::failure::Failure;

#[derive(Debug)]
pub struct Ledger {
    pub limit: usize,
    /// The most that one party gets, however much is free.
    largest_share: usize,
    used: AtomicUsize,
    named: Mutex<HashMap<Box<str>, Weak<Account>>>,
}

/// One party's bytes.
#[derive(Debug)]
pub struct Account {
    ledger: Arc<Ledger>,
    used: AtomicUsize,
}

/// Bytes that count against an account until this is dropped. The default counts against none.
#[derive(Debug, Default)]
pub struct Charge {
    account: Option<Arc<Account>>,
    bytes: usize,
}

impl Ledger {
    pub fn new(limit: usize, largest_share: usize) -> Arc<Self> {
        Arc::new(Self { limit, largest_share, used: 0.into(), named: Mutex::default() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub fn open(self: &Arc<Self>) -> Arc<Account> {
        Arc::new(Account { ledger: self.clone(), used: 0.into() })
    }

    /// The account of this name, which lasts while anything is charged to it.
    pub fn of(self: &Arc<Self>, name: &str) -> Arc<Account> {
        let mut named = self.named.lock();
        if let Some(account) = named.get(name).and_then(Weak::upgrade) {
            return account;
        }
        if named.len() == named.capacity() {
            named.retain(|_, account| account.strong_count() > 0);
            let room: usize = named.len();
            named.reserve(room);
        }
        let account: Arc<Account> = self.open();
        named.insert(name.into(), Arc::downgrade(&account));
        account
    }
}

impl Account {
    /// Whether it could take on this many more bytes.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        let Ledger { limit, largest_share, .. } = *self.ledger;
        let free: usize = limit.saturating_sub(self.ledger.used().saturating_add(bytes));
        self.used().saturating_add(bytes) <= largest_share.min(free / 2)
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// A new account in the same ledger.
    pub fn sibling(&self) -> Arc<Self> {
        self.ledger.open()
    }

    /// Counts bytes that are in use already, so it cannot fail.
    pub fn hold(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Ordering::Relaxed);
        self.ledger.used.fetch_add(bytes, Ordering::Relaxed);
        Charge { account: Some(self.clone()), bytes }
    }
}

impl Charge {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Failure> {
        let Some(account) = &self.account else { return Ok(()) };
        if !account.has_room_for(bytes) {
            return Err(Failure::OverMemory);
        }
        self.bytes += std::mem::take(&mut account.hold(bytes).bytes);
        Ok(())
    }

    pub fn shrink(&mut self, bytes: usize) {
        let (Some(account), bytes) = (&self.account, bytes.min(self.bytes)) else { return };
        account.used.fetch_sub(bytes, Ordering::Relaxed);
        account.ledger.used.fetch_sub(bytes, Ordering::Relaxed);
        self.bytes -= bytes;
    }
}

impl Drop for Charge {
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
            let (mut random, ledger) =
                (fastrand::Rng::with_seed(seed), Ledger::new(90_000, 50_000));
            let mut charges: Vec<Charge> = Vec::new();
            for _ in 0..500 {
                let mut charge = ledger.of(&random.u8(..=seed as u8 % 8).to_string()).hold(0);
                if charge.grow(random.usize(..3_000)).is_ok() {
                    assert!(charge.account.as_ref().unwrap().used() <= 30_000);
                    charges.push(charge);
                }
                if random.u8(..10) == 0 && !charges.is_empty() {
                    charges.swap_remove(random.usize(..charges.len())).shrink(random.usize(..));
                }
                assert_eq!(ledger.used(), charges.iter().map(|it| it.bytes).sum::<usize>());
                assert!(ledger.of("modest").has_room_for(1_000), "seed {seed}");
            }
            drop(charges);
            assert_eq!(ledger.used(), 0);
        }
    }

    #[test]
    fn names_that_hold_nothing_are_forgotten() {
        let ledger = Ledger::new(100, 10);
        let kept = ledger.of("kept").hold(10);
        (0..10_000).for_each(|name| drop(ledger.of(&name.to_string())));
        assert!(ledger.named.lock().len() < 10 && !ledger.of("kept").has_room_for(1));
        drop(kept);
    }
}
