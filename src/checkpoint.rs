//! What replicas share: which members have ever been Ready and where they had pods, and each
//! value's last whole answer. Queries use only this copy in memory, and never wait for the stored one.

pub mod config_map;
pub mod format;
pub mod last_known;

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::model::quota::{Pool, Reservation};
use format::{SeenMembers, Snapshot};
use last_known::{LIFETIME, LastKnown, ValueKey};

/// In milliseconds.
const SWEEP_INTERVAL: i64 = 60_000;

pub struct Checkpoint {
    pool: Arc<Pool>,
    values: Mutex<Values>,
    members: RwLock<Members>,
    /// Notified when a member turns unknown for some value.
    pub is_urgent: Notify,
    /// `None` where nothing is stored, as in standalone mode.
    pub status: Mutex<Option<CheckpointStatus>>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckpointStatus {
    /// Why the server works from memory alone.
    pub problem: Option<String>,
    /// By this replica, so far.
    pub written_bytes: u64,
}

#[derive(Default)]
struct Values {
    /// Each counts against its namespace.
    by_key: HashMap<ValueKey, (Arc<LastKnown>, Reservation)>,
    swept_at: i64,
}

#[derive(Default)]
struct Members {
    seen: SeenMembers,
    /// Whether that includes what earlier replicas saw.
    is_complete: bool,
}

impl Checkpoint {
    pub fn new(pool: Arc<Pool>) -> Self {
        let (values, members, is_urgent, status) = Default::default();
        Self { pool, values, members, is_urgent, status }
    }

    pub fn last_known(&self, key: &ValueKey, now: i64) -> Option<Arc<LastKnown>> {
        let values = self.values.lock();
        values.by_key.get(key).map(|it| it.0.clone()).filter(|it| now - it.asked_at < LIFETIME)
    }

    /// A namespace that is past its share gets no new entries, and keeps those that it has.
    pub fn remember(&self, key: ValueKey, last: LastKnown) {
        let mut values = self.values.lock();
        let is_new =
            |member: &str| values.by_key.get(&key).is_some_and(|it| it.0.since(member).is_none());
        if last.unknown_since.iter().any(|(member, _)| is_new(member)) {
            self.is_urgent.notify_one();
        }
        self.insert(&mut values, key, last);
    }

    fn insert(&self, Values { by_key, swept_at }: &mut Values, key: ValueKey, mut last: LastKnown) {
        if last.asked_at - *swept_at >= SWEEP_INTERVAL {
            by_key.retain(|_, (old, _)| last.asked_at - old.asked_at < LIFETIME);
            by_key.shrink_to(2 * by_key.len());
            *swept_at = last.asked_at;
        }
        let mut reservation: Reservation = match by_key.remove(&key) {
            Some((_, reservation)) => reservation,
            None => self.pool.of(&key.namespace).reserve(0),
        };
        let mut fits =
            |it: &LastKnown| reservation.resize(key.namespace.len() + it.weight()).is_ok();
        if !fits(&last) {
            last.pods.iter_mut().for_each(|pods| pods.known = None);
            if !fits(&last) {
                return;
            }
        }
        by_key.insert(key, (Arc::new(last), reservation));
    }

    /// Takes in what the replicas have stored.
    pub fn adopt(&self, stored: &Snapshot) {
        for (key, theirs) in &stored.values {
            let mut values = self.values.lock();
            if values.by_key.get(key).is_none_or(|(own, _)| theirs.is_newer_than(own)) {
                self.insert(&mut values, key.clone(), LastKnown::clone(theirs));
            }
        }
        let mut members = self.members.write();
        members.seen.extend(stored.members.clone());
        members.is_complete = true;
    }

    pub fn snapshot(&self) -> Snapshot {
        let values = self
            .values
            .lock()
            .by_key
            .iter()
            .map(|(key, it)| (key.clone(), it.0.clone()))
            .collect::<Vec<_>>();
        Snapshot { members: self.members.read().seen.clone(), values: values.into_iter().collect() }
    }

    /// Whether any replica has seen it Ready; `None` if the others' knowledge could not be read.
    pub fn was_ready(&self, member: &str) -> Option<bool> {
        let Members { seen, is_complete } = &*self.members.read();
        if seen.contains_key(member) { Some(true) } else { is_complete.then_some(false) }
    }

    /// Whether it had pods there when it was last read; `None` if that is not on record.
    pub fn had_pods_in(&self, member: &str, namespace: &str) -> Option<bool> {
        Some(self.members.read().seen.get(member)?.as_ref()?.contains(namespace))
    }

    pub fn note_ready(&self, member: &str) {
        if !self.members.read().seen.contains_key(member) {
            self.members.write().seen.insert(member.to_owned(), None);
        }
    }

    pub fn retain_members(&self, is_listed: impl Fn(&str) -> bool) {
        self.members.write().seen.retain(|name, _| is_listed(name));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_values_pushes_out_none_and_leaves_after_an_hour() {
        let pool = Pool::new(1 << 20, usize::MAX);
        let checkpoint = Checkpoint::new(pool.clone());
        let key = |namespace: &str, hash| ValueKey { namespace: namespace.to_owned(), hash };
        let remember = |key: ValueKey, asked_at| {
            checkpoint.remember(key.clone(), LastKnown { asked_at, ..Default::default() });
            checkpoint.last_known(&key, asked_at).is_some()
        };
        let kept = (0..100_000).filter(|hash| remember(key("flood", *hash), 0)).count();
        assert!((100..10_000).contains(&kept) && pool.used() < pool.limit / 2, "{kept}");
        assert!(remember(key("flood", 0), 1_000) && remember(key("other", 0), 1_000));
        assert!(checkpoint.last_known(&key("flood", 1), LIFETIME).is_none());
        assert!(remember(key("flood", 99_999), LIFETIME));
        assert_eq!(checkpoint.snapshot().values.len(), 3);
    }
}
