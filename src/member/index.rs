//! The names and labels of a member's pods or nodes. It knows nothing of the network: a watch
//! writes to it, and queries only look things up.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use crate::model::labels::Labels;
use crate::model::query::Pick;

/// For this long after a deletion, samples in its namespace are checked against the index. At
/// other times a sample of an unknown pod is more likely new than deleted, and is kept.
const DELETION_MEMORY: Duration = Duration::from_secs(600);
const MAX_WATCHED_NAMESPACES: usize = 1_000;

/// How far the index can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    #[default]
    Unknown,
    Live,
    /// It was right until this time.
    StaleSince(Instant),
}

/// What the index knows about one query.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    pub coverage: Coverage,
    pub matching: usize,
    pub in_namespace: usize,
    /// `None` while namespaces are watched one by one.
    pub in_cluster: Option<usize>,
    /// The namespace has no watch, and could have one.
    pub needs_watch: bool,
}

#[derive(Debug, Default)]
struct Namespace {
    objects: HashMap<Box<str>, Labels>,
    /// Each distinct label set, with the number of objects that share it.
    groups: HashMap<Labels, usize>,
    last_deletion: Option<Instant>,
}

impl Namespace {
    fn count(&self, pick: &Pick) -> usize {
        match pick {
            Pick::All => self.objects.len(),
            Pick::Named(name) => usize::from(self.objects.contains_key(name.as_str())),
            Pick::Matching(selector) => self
                .groups
                .iter()
                .filter(|(labels, _)| selector.matches(labels))
                .map(|(_, n)| n)
                .sum(),
        }
    }

    fn release(&mut self, labels: &Labels) {
        match self.groups.get_mut(labels) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.groups.remove(labels)),
        }
    }
}

/// Objects by namespace and name. Nodes live in the namespace with the empty name.
#[derive(Debug, Default)]
pub struct Objects {
    namespaces: HashMap<Box<str>, Namespace>,
    total: usize,
}

impl Objects {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn insert(&mut self, namespace: &str, name: &str, labels: Labels) {
        let space: &mut Namespace = match self.namespaces.get_mut(namespace) {
            Some(space) => space,
            None => self.namespaces.entry(namespace.into()).or_default(),
        };
        let group = space.groups.entry(labels);
        let shared: Labels = group.key().clone();
        *group.or_default() += 1;
        match space.objects.insert(name.into(), shared) {
            Some(old) => space.release(&old),
            None => self.total += 1,
        }
    }

    fn remove(&mut self, namespace: &str, name: &str, now: Instant) {
        let Some(space) = self.namespaces.get_mut(namespace) else { return };
        let Some(labels) = space.objects.remove(name) else { return };
        space.release(&labels);
        space.last_deletion = Some(now);
        self.total -= 1;
        if space.objects.is_empty() {
            self.namespaces.remove(namespace);
        } else if space.objects.capacity() > 4 * space.objects.len() + 64 {
            space.objects.shrink_to_fit();
            space.groups.shrink_to_fit();
        }
    }

    fn take_namespace(&mut self, namespace: &str) {
        self.total -= self.namespaces.remove(namespace).map_or(0, |space| space.objects.len());
    }

    pub fn labels(&self, namespace: &str, name: &str) -> Option<&Labels> {
        self.namespaces.get(namespace)?.objects.get(name)
    }
}

#[derive(Debug)]
struct WatchedNamespace {
    coverage: Coverage,
    last_asked: Mutex<Instant>,
}

#[derive(Debug, Default)]
struct State {
    objects: Objects,
    cluster: Coverage,
    /// Set while namespaces are watched one by one.
    by_namespace: Option<HashMap<Box<str>, WatchedNamespace>>,
    is_settled: bool,
}

/// Which of a namespace's sampled objects still exist.
#[derive(Clone, Copy)]
enum Survivors<'a> {
    All,
    Listed(&'a Namespace),
    Nobody,
}

impl State {
    fn survivors(&self, namespace: &str, asked_at: Instant, now: Instant) -> Survivors<'_> {
        let can_judge: bool = match self.coverage(Some(namespace)) {
            Coverage::Live => true,
            Coverage::StaleSince(since) => asked_at < since,
            Coverage::Unknown => false,
        };
        match self.objects.namespaces.get(namespace) {
            Some(space)
                if can_judge
                    && space.last_deletion.is_some_and(|at| now <= at + DELETION_MEMORY) =>
            {
                Survivors::Listed(space)
            }
            None if can_judge => Survivors::Nobody,
            _ => Survivors::All,
        }
    }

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
pub struct Index(RwLock<State>);

/// Lookups.
impl Index {
    pub fn is_settled(&self) -> bool {
        self.0.read().is_settled
    }

    /// `None` unless the whole cluster has been listed.
    pub fn total(&self) -> Option<usize> {
        let state = self.0.read();
        (state.cluster != Coverage::Unknown).then_some(state.objects.total)
    }

    pub fn census(&self, namespace: Option<&str>, pick: &Pick, now: Instant) -> Census {
        let state = self.0.read();
        let Objects { namespaces, total } = &state.objects;
        let (matching, in_namespace): (usize, usize) = match namespace {
            Some(name) => namespaces
                .get(name)
                .map_or((0, 0), |space| (space.count(pick), space.objects.len())),
            None => (namespaces.values().map(|space| space.count(pick)).sum(), *total),
        };
        let watched = namespace.and_then(|name| state.watched(name));
        if let Some(watched) = watched {
            *watched.last_asked.lock() = now;
        }
        Census {
            coverage: state.coverage(namespace),
            matching,
            in_namespace,
            in_cluster: state.by_namespace.is_none().then_some(*total),
            needs_watch: state.by_namespace.is_some() && watched.is_none(),
        }
    }

    /// False only if the index knows, or last knew, the namespace to be empty.
    pub fn may_have_objects_in(&self, namespace: &str) -> bool {
        let state = self.0.read();
        state.coverage(Some(namespace)) == Coverage::Unknown
            || state.objects.namespaces.contains_key(namespace)
    }

    /// Runs `read` on the objects, if the index is live for `namespace`.
    pub fn if_live<R>(
        &self,
        namespace: Option<&str>,
        read: impl FnOnce(&Objects) -> R,
    ) -> Option<R> {
        let state = self.0.read();
        (state.coverage(namespace) == Coverage::Live).then(|| read(&state.objects))
    }

    /// Removes the items whose object was deleted. `namespace` is the one that they are all in, if
    /// that is known. `asked_at` is when they were requested from the member, and `key` gives an
    /// item's namespace and name.
    pub fn drop_deleted<'a, T>(
        &self,
        items: &mut Vec<T>,
        namespace: Option<&str>,
        asked_at: Instant,
        now: Instant,
        key: impl Fn(&T) -> (&'a str, &'a str),
    ) {
        let state = self.0.read();
        if namespace.is_some_and(|namespace| {
            matches!(state.survivors(namespace, asked_at, now), Survivors::All)
        }) {
            return;
        }
        let mut current: Option<(&str, Survivors<'_>)> = None;
        items.retain(|item| {
            let (namespace, name) = key(item);
            current.take_if(|(known, _)| *known != namespace);
            match current
                .get_or_insert_with(|| (namespace, state.survivors(namespace, asked_at, now)))
                .1
            {
                Survivors::All => true,
                Survivors::Listed(space) => space.objects.contains_key(name),
                Survivors::Nobody => false,
            }
        });
    }
}

/// Changes, made by the watch of one namespace (`scope`) or of the whole cluster (`None`).
impl Index {
    /// Swaps in a finished list, so that readers never see half of one.
    pub fn replace(&self, scope: Option<&str>, mut listed: Objects, now: Instant) {
        let mut state = self.0.write();
        let Some(coverage) = state.coverage_mut(scope) else { return };
        // Whatever was deleted while the watch was away is missing from the new list.
        let last_deletion: Option<Instant> = (*coverage != Coverage::Unknown).then_some(now);
        *coverage = Coverage::Live;
        listed.namespaces.values_mut().for_each(|space| space.last_deletion = last_deletion);
        state.is_settled = true;
        match scope {
            None => {
                state.by_namespace = None;
                std::mem::swap(&mut state.objects, &mut listed);
            }
            Some(namespace) => {
                state.objects.take_namespace(namespace);
                if let Some((name, space)) = listed.namespaces.remove_entry(namespace) {
                    state.objects.total += space.objects.len();
                    state.objects.namespaces.insert(name, space);
                }
            }
        }
        // The old objects are freed after the lock is.
        drop(state);
    }

    pub fn insert(&self, namespace: &str, name: &str, labels: Labels) {
        self.0.write().objects.insert(namespace, name, labels);
    }

    pub fn remove(&self, namespace: &str, name: &str, now: Instant) {
        self.0.write().objects.remove(namespace, name, now);
    }

    pub fn mark_live(&self, scope: Option<&str>) {
        if let Some(coverage) = self.0.write().coverage_mut(scope) {
            *coverage = Coverage::Live;
        }
    }

    pub fn mark_stale(&self, scope: Option<&str>, now: Instant) {
        let mut state = self.0.write();
        state.is_settled = true;
        if let Some(coverage @ Coverage::Live) = state.coverage_mut(scope) {
            *coverage = Coverage::StaleSince(now);
        }
    }

    /// From now on each namespace needs a watch of its own.
    pub fn watch_by_namespace(&self) {
        let mut state = self.0.write();
        state.by_namespace.get_or_insert_default();
        state.is_settled = true;
    }

    /// Returns whether the caller is the one to run this namespace's watch.
    pub fn claim_namespace(&self, namespace: &str, now: Instant) -> bool {
        let mut state = self.0.write();
        let Some(watched) = &mut state.by_namespace else { return false };
        if watched.len() >= MAX_WATCHED_NAMESPACES || watched.contains_key(namespace) {
            return false;
        }
        let entry = WatchedNamespace { coverage: Coverage::Unknown, last_asked: now.into() };
        watched.insert(namespace.into(), entry).is_none()
    }

    /// Forgets a namespace that nobody asked about for `idle`. Returns whether its watch may end.
    pub fn retire_namespace(&self, namespace: &str, idle: Duration) -> bool {
        let mut state = self.0.write();
        match state.watched(namespace).map(|watched| watched.last_asked.lock().elapsed()) {
            Some(unused) if unused < idle => return false,
            Some(_) => {
                state.by_namespace.as_mut().map(|watched| watched.remove(namespace));
                state.objects.take_namespace(namespace);
                // What is left of a cluster-wide list now has a hole in it.
                state.cluster = Coverage::Unknown;
            }
            None => {}
        }
        true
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
        index.replace(None, Objects::default(), now);
        for name in ["a", "b", "c"] {
            index.insert("n", name, app("web"));
        }
        index.insert("n", "b", app("db"));
        assert_eq!(index.census(Some("n"), &web, now).matching, 2);

        let kept = |asked_at: Instant| {
            let mut names = vec!["a", "c", "unseen"];
            index.drop_deleted(&mut names, None, asked_at, now, |name| ("n", *name));
            names
        };
        assert_eq!(kept(now), ["a", "c", "unseen"]);
        index.remove("n", "a", now);
        assert_eq!(kept(now), ["c"]);
        let later = now + Duration::from_secs(1);
        index.mark_stale(None, later);
        assert_eq!(kept(now), ["c"]);
        assert_eq!(kept(later).len(), 3, "a stale index cannot judge newer samples");
        let census = index.census(None, &web, now);
        assert_eq!((census.matching, census.in_cluster), (1, Some(2)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_namespace_is_watched_from_its_first_use_until_it_is_unused() {
        let (index, idle) = (Index::default(), Duration::from_secs(300));
        let census = || index.census(Some("n"), &Pick::All, Instant::now());
        index.watch_by_namespace();
        assert!(census().needs_watch);
        assert!(
            index.claim_namespace("n", Instant::now())
                && !index.claim_namespace("n", Instant::now())
        );
        let mut listed = Objects::default();
        listed.insert("n", "a", app("web"));
        index.replace(Some("n"), listed, Instant::now());
        for _ in 0..2 {
            assert_eq!((census().coverage, census().matching), (Coverage::Live, 1));
            tokio::time::advance(idle * 2 / 3).await;
            assert!(!index.retire_namespace("n", idle));
        }
        tokio::time::advance(idle / 2).await;
        assert!(index.retire_namespace("n", idle));
        assert!(census().needs_watch && census().matching == 0);
    }
}
