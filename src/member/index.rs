//! A member's pods or nodes, and how far that knowledge can be trusted. It knows nothing of the
//! network: a watch writes to it, and queries only look things up.

mod objects;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::model::labels::Labels;
use crate::model::query::{Kind, Pick, Query};
pub use objects::ObjectIndex;
use objects::{Digest, digest};

const MAX_WATCHED_NAMESPACES: usize = 1_000;

static EDITION: AtomicU64 = AtomicU64::new(0);

/// Changes whenever [`Index::is_surely_without`] may have stopped being true for some index.
pub fn edition() -> u64 {
    EDITION.load(Ordering::SeqCst)
}

/// To be called while the changed index is locked.
fn begin_edition() {
    EDITION.fetch_add(1, Ordering::SeqCst);
}

/// How far the index can be trusted, the least first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coverage {
    /// No list has ended yet.
    #[default]
    Unknown,
    /// Every list so far has failed.
    Unreadable,
    /// It was right once, and its watch has broken since.
    Stale,
    Live,
}

/// What the index knows about one query.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    pub coverage: Coverage,
    pub matching: usize,
    pub in_namespace: usize,
    /// `None` while namespaces are watched one by one.
    pub in_cluster: Option<usize>,
}

impl Census {
    /// Whether the index knows, or last knew, that the query picks nothing.
    pub fn rules_out(self) -> bool {
        self.matching == 0 && self.coverage >= Coverage::Stale
    }
}

/// Equal for two indexes that hold the very same objects, and zero for none.
#[derive(Clone, Copy, Debug)]
pub struct Fingerprint {
    pub sum: u64,
    pub is_live: bool,
}

#[derive(Debug)]
struct WatchedNamespace {
    coverage: Coverage,
    last_asked: Mutex<Instant>,
}

#[derive(Debug, Default)]
struct IndexState {
    objects: ObjectIndex,
    cluster: Coverage,
    /// Set while namespaces are watched one by one.
    by_namespace: Option<HashMap<Box<str>, WatchedNamespace>>,
    /// The namespaces that were asked about, and whose watch has yet to be started.
    unwatched: Vec<String>,
    /// When each object was seen to go, for as long as a cache or an adapter may still hold it.
    deleted: HashMap<Box<str>, HashMap<Digest, Instant>>,
    is_settled: bool,
}

impl IndexState {
    fn watched(&self, namespace: &str) -> Option<&WatchedNamespace> {
        self.by_namespace.as_ref()?.get(namespace)
    }

    fn coverage(&self, namespace: Option<&str>) -> Coverage {
        namespace
            .and_then(|name| self.watched(name))
            .map_or(self.cluster, |watched| watched.coverage)
    }

    /// The coverage that a watch of `scope` maintains; `None` if that watch has been retired.
    fn coverage_mut(&mut self, scope: Option<&str>) -> Option<&mut Coverage> {
        match scope {
            None => Some(&mut self.cluster),
            Some(namespace) => Some(&mut self.by_namespace.as_mut()?.get_mut(namespace)?.coverage),
        }
    }
}

#[derive(Debug, Default)]
pub struct Index {
    state: RwLock<IndexState>,
    has_unwatched: Notify,
}

/// A member's two indexes.
#[derive(Debug, Default)]
pub struct Indexes {
    pub pods: Index,
    pub nodes: Index,
    /// Notified to have a member that is watched lazily watched whole.
    pub is_wanted_whole: Notify,
}

impl Indexes {
    pub fn of(&self, kind: Kind) -> &Index {
        match kind {
            Kind::Pod => &self.pods,
            Kind::Node => &self.nodes,
        }
    }
}

/// Lookups.
impl Index {
    pub fn is_settled(&self) -> bool {
        self.state.read().is_settled
    }

    /// Of the whole cluster.
    pub fn coverage(&self) -> Coverage {
        self.state.read().cluster
    }

    /// `None` unless the whole cluster has been listed.
    pub fn total(&self) -> Option<usize> {
        let state = self.state.read();
        (state.cluster >= Coverage::Stale).then_some(state.objects.total())
    }

    /// Where namespaces are watched one by one, this also starts or prolongs that watch.
    pub fn census(&self, namespace: Option<&str>, pick: &Pick, now: Instant) -> Census {
        let state = self.state.read();
        let census = Census {
            coverage: state.coverage(namespace),
            matching: state.objects.count(namespace, pick),
            in_namespace: namespace
                .map_or(state.objects.total(), |name| state.objects.count(Some(name), &Pick::All)),
            in_cluster: state.by_namespace.is_none().then_some(state.objects.total()),
        };
        let Some(namespace) = namespace.filter(|_| state.by_namespace.is_some()) else {
            return census;
        };
        if let Some(watched) = state.watched(namespace) {
            *watched.last_asked.lock() = now;
        } else {
            drop(state);
            self.want_namespace(namespace, now);
        }
        census
    }

    fn want_namespace(&self, namespace: &str, now: Instant) {
        let IndexState { by_namespace: Some(watched), unwatched, .. } = &mut *self.state.write()
        else {
            return;
        };
        if watched.len() < MAX_WATCHED_NAMESPACES && !watched.contains_key(namespace) {
            let entry = WatchedNamespace { coverage: Coverage::Unknown, last_asked: now.into() };
            watched.insert(namespace.into(), entry);
            unwatched.push(namespace.to_owned());
            self.has_unwatched.notify_one();
        }
    }

    /// `None` unless the namespace has been listed.
    pub fn has_objects_in(&self, namespace: &str) -> Option<bool> {
        let state = self.state.read();
        (state.coverage(Some(namespace)) >= Coverage::Stale)
            .then(|| state.objects.has_namespace(namespace))
    }

    /// Whether a live watch of the whole cluster knows the namespace to be empty.
    pub fn is_surely_without(&self, namespace: &str) -> bool {
        let IndexState { objects, cluster, by_namespace, .. } = &*self.state.read();
        *cluster == Coverage::Live && by_namespace.is_none() && !objects.has_namespace(namespace)
    }

    /// `None` unless that part has been listed.
    pub fn fingerprint(&self, namespace: Option<&str>) -> Option<Fingerprint> {
        let state = self.state.read();
        let (coverage, sum) = (state.coverage(namespace), state.objects.marks(namespace));
        (coverage >= Coverage::Stale)
            .then_some(Fingerprint { sum, is_live: coverage == Coverage::Live })
    }

    pub fn read<R>(&self, read: impl FnOnce(&ObjectIndex) -> R) -> R {
        read(&self.state.read().objects)
    }

    /// Removes the items whose object was seen to go. They were requested at `sent_at`, and `key`
    /// gives an item's namespace and name.
    pub fn drop_deleted<'a, T>(
        &self,
        items: &mut Vec<T>,
        sent_at: Instant,
        key: impl Fn(&T) -> (&'a str, &'a str),
    ) {
        let state = self.state.read();
        if state.deleted.is_empty() {
            return;
        }
        items.retain(|item| {
            let (namespace, name) = key(item);
            let went: Option<&Instant> =
                state.deleted.get(namespace).and_then(|all| all.get(&digest(name)));
            // A later reading is of a successor, or comes from an adapter that lags.
            let may_have_successor = || {
                state.coverage(Some(namespace)) != Coverage::Live
                    || state.objects.labels(namespace, name).is_some()
            };
            went.is_none_or(|went| *went < sent_at && may_have_successor())
        });
    }

    /// Whether the index is live, and `found` holds every object that `query` picks in it.
    pub fn is_covered_by<'a>(
        &self,
        query: &Query,
        found: impl Iterator<Item = (&'a str, &'a str)> + Clone,
    ) -> bool {
        let (state, namespace) = (self.state.read(), query.namespace.as_deref());
        state.coverage(namespace) == Coverage::Live
            && state.objects.are_among(namespace, &query.pick, found)
    }
}

/// Changes, made by the watch of one namespace (`scope`) or of the whole cluster (`None`).
impl Index {
    /// Swaps in a finished list, so that readers never see half of one.
    pub fn replace(&self, scope: Option<&str>, mut listed: ObjectIndex, now: Instant) {
        let mut state = self.state.write();
        let Some(coverage) = state.coverage_mut(scope) else { return };
        *coverage = Coverage::Live;
        state.is_settled = true;
        begin_edition();
        // Whatever was deleted while the watch was away is missing from the new list.
        let IndexState { objects, deleted, .. } = &mut *state;
        for (namespace, name) in objects.absent_from(&listed, scope) {
            deleted.entry(namespace.into()).or_default().insert(name, now);
        }
        match scope {
            None => {
                state.by_namespace = None;
                std::mem::swap(&mut state.objects, &mut listed);
            }
            Some(namespace) => state.objects.replace_namespace(namespace, &mut listed),
        }
        // The old objects are freed after the lock is.
        drop(state);
    }

    pub fn insert(&self, namespace: &str, name: &str, uid: &str, labels: Labels) -> isize {
        let objects: &mut ObjectIndex = &mut self.state.write().objects;
        if !objects.has_namespace(namespace) {
            begin_edition();
        }
        objects.insert(namespace, name, uid, labels)
    }

    pub fn remove(&self, namespace: &str, name: &str, uid: &str, now: Instant) -> isize {
        let mut state = self.state.write();
        state.deleted.entry(namespace.into()).or_default().insert(digest(name), now);
        state.objects.remove(namespace, name, uid)
    }

    /// Forgets the deletions that are as old as `age`, and returns the bytes that the others take.
    pub fn forget_deletions(&self, age: Duration) -> usize {
        let deleted = &mut self.state.write().deleted;
        deleted.retain(|_, names| {
            names.retain(|_, went| went.elapsed() < age);
            !names.is_empty()
        });
        let weigh = |names: &HashMap<Digest, Instant>| names.capacity() * 32 + 100;
        deleted.values().map(weigh).sum()
    }

    pub fn mark_live(&self, scope: Option<&str>) {
        if let Some(coverage) = self.state.write().coverage_mut(scope) {
            *coverage = Coverage::Live;
        }
    }

    /// Unlike [`Self::mark_stale`], this says nothing of a first list that is still to come.
    pub fn mark_late(&self, scope: Option<&str>) {
        if self.state.read().coverage(scope) == Coverage::Live {
            self.mark_stale(scope);
        }
    }

    pub fn mark_stale(&self, scope: Option<&str>) {
        let mut state = self.state.write();
        state.is_settled = true;
        if let Some(coverage) = state.coverage_mut(scope) {
            if *coverage == Coverage::Live {
                begin_edition();
            }
            *coverage =
                if *coverage >= Coverage::Stale { Coverage::Stale } else { Coverage::Unreadable };
        }
    }

    /// From now on each namespace needs a watch of its own.
    pub fn watch_by_namespace(&self) {
        let mut state = self.state.write();
        state.by_namespace.get_or_insert_default();
        begin_edition();
        state.is_settled = true;
    }

    /// Waits for a namespace that needs a watch. The caller is the one to run it.
    pub async fn next_unwatched(&self) -> String {
        loop {
            if let Some(namespace) = self.state.write().unwatched.pop() {
                return namespace;
            }
            self.has_unwatched.notified().await;
        }
    }

    /// Until when that namespace's watch is wanted. After `idle` without a query, it is forgotten.
    pub fn keep_namespace(&self, namespace: &str, idle: Duration) -> Option<Instant> {
        let mut state = self.state.write();
        let until: Instant = *state.watched(namespace)?.last_asked.lock() + idle;
        if Instant::now() < until {
            return Some(until);
        }
        state.by_namespace.as_mut()?.remove(namespace);
        state.objects.take_namespace(namespace);
        // What is left of a cluster-wide list now has a hole in it.
        state.cluster = state.cluster.min(Coverage::Unreadable);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn app(name: &str) -> Labels {
        Labels::new([("app", name)]).unwrap()
    }

    #[test]
    fn counts_follow_changes_and_deleted_pods_leave_answers() {
        let (index, now) = (Index::default(), Instant::now());
        let web = Pick::Matching("app=web".parse().unwrap());
        index.replace(None, ObjectIndex::default(), now);
        for name in ["a", "b", "c"] {
            index.insert("n", name, "", app("web"));
        }
        index.insert("n", "b", "", app("db"));
        assert_eq!(index.census(Some("n"), &web, now).matching, 2);

        let kept = |sent_at: Instant| {
            let mut names = vec!["a", "c", "unseen"];
            index.drop_deleted(&mut names, sent_at, |name| ("n", *name));
            names
        };
        let later = now + Duration::from_secs(1);
        assert_eq!(kept(now), ["a", "c", "unseen"]);
        index.remove("n", "a", "", now);
        assert_eq!(kept(now), ["c", "unseen"], "a pod that is not indexed yet is no deleted one");
        assert_eq!(kept(later), ["c", "unseen"], "an adapter may lag");
        index.mark_stale(None);
        assert_eq!(kept(later).len(), 3, "a stale index cannot judge newer readings");
        let census = index.census(None, &web, now);
        assert_eq!((census.matching, census.in_cluster), (1, Some(2)));
        index.replace(None, ObjectIndex::default(), now);
        assert_eq!(kept(now), ["unseen"], "a new list shows what went meanwhile");
    }

    #[tokio::test(start_paused = true)]
    async fn a_namespace_is_watched_from_its_first_use_until_it_is_unused() {
        let (index, idle) = (Index::default(), Duration::from_secs(300));
        let census = || index.census(Some("n"), &Pick::All, Instant::now());
        index.watch_by_namespace();
        assert_eq!([census().coverage, census().coverage], [Coverage::Unknown; 2]);
        assert_eq!(index.next_unwatched().await, "n");
        assert!(tokio::time::timeout(idle / 9, index.next_unwatched()).await.is_err());
        let mut listed = ObjectIndex::default();
        listed.insert("n", "a", "", app("web"));
        index.replace(Some("n"), listed, Instant::now());
        for _ in 0..2 {
            assert_eq!((census().coverage, census().matching), (Coverage::Live, 1));
            tokio::time::advance(idle * 2 / 3).await;
            assert!(index.keep_namespace("n", idle).is_some());
        }
        tokio::time::advance(idle / 2).await;
        assert!(index.keep_namespace("n", idle).is_none());
        assert_eq!((census().matching, &*index.next_unwatched().await), (0, "n"));
    }
}
