//! Counts a cluster that is listed twice only once, and two clusters never as one.
//!
//! An equal `kube-system` UID or an equal address only raises the suspicion: a cluster restored from
//! a snapshot has its original's UID, and Teleport serves many clusters at one address. It takes
//! equal credentials at that address too, or indexes that hold the very same objects.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::member::Member;
use crate::member::identity::ClusterIdentity;
use crate::model::query::Kind;

/// Two watches of one cluster differ while an event is under way, and for up to 40 s if one of
/// them has fallen silent.
const LONGEST_DISAGREEMENT: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kinship {
    Same,
    Different,
    /// They may be one cluster, and nothing shows it.
    Unproven,
}

/// Two members' names in order, and the namespace in which they were compared.
type Comparison = (Arc<str>, Arc<str>, Option<String>);

/// When the indexes of two members last agreed.
#[derive(Default)]
pub struct Duplicates(Mutex<HashMap<Comparison, Instant>>);

/// The pairs that may be one cluster.
pub fn suspects<'a>(members: impl Iterator<Item = &'a Arc<Member>>) -> Vec<[&'a Arc<Member>; 2]> {
    let mut known: Vec<(ClusterIdentity, &Arc<Member>)> =
        members.map(|it| (*it.identity.lock(), it)).collect();
    let mut pairs: Vec<[&Arc<Member>; 2]> = Vec::new();
    known.sort_by_key(|(identity, _)| identity.uid);
    for group in known.chunk_by(|a, b| a.0.uid.is_some() && a.0.uid == b.0.uid) {
        for (position, (_, first)) in group.iter().enumerate() {
            pairs.extend(group[position + 1..].iter().map(|(_, second)| [*first, *second]));
        }
    }
    // The sort is stable, so at each address those with no UID come first.
    known.sort_by_key(|(identity, _)| identity.address);
    for group in known.chunk_by(|a, b| a.0.address.is_some() && a.0.address == b.0.address) {
        for (position, (_, first)) in
            group.iter().enumerate().take_while(|(_, it)| it.0.uid.is_none())
        {
            pairs.extend(group[position + 1..].iter().map(|(_, second)| [*first, *second]));
        }
    }
    pairs.retain(|[a, b]| !Arc::ptr_eq(a, b));
    pairs
}

/// Whether two indexes hold the same objects; `None` if that cannot be told.
fn agree(a: &Member, b: &Member, namespace: Option<&str>) -> Option<bool> {
    let compare = |kind: Kind| {
        let (own, other) = (
            a.indexes.of(kind).fingerprint(namespace)?,
            b.indexes.of(kind).fingerprint(namespace)?,
        );
        match own.sum == other.sum {
            true => (own.sum != 0).then_some(true),
            false => (own.is_live && other.is_live).then_some(false),
        }
    };
    compare(Kind::Pod).or_else(|| compare(Kind::Node))
}

impl Duplicates {
    pub fn kinship(&self, a: &Member, b: &Member, namespace: Option<&str>) -> Kinship {
        let (own, other): (ClusterIdentity, ClusterIdentity) =
            (*a.identity.lock(), { *b.identity.lock() });
        let has_one_address: bool = own.address.is_some() && own.address == other.address;
        let has_one_uid: Option<bool> = own.uid.zip(other.uid).map(|(own, other)| own == other);
        if !has_one_uid.unwrap_or(has_one_address) {
            return Kinship::Different;
        }
        if has_one_address && own.credentials == other.credentials {
            return Kinship::Same;
        }
        let mut differs: bool = false;
        for scope in [None].into_iter().chain(namespace.map(Some)) {
            match self.observe(a, b, scope) {
                Some(true) => return Kinship::Same,
                verdict => differs |= verdict.is_some(),
            }
        }
        match differs {
            true => Kinship::Different,
            false if has_one_address && has_one_uid.is_some() => Kinship::Same,
            false => Kinship::Unproven,
        }
    }

    /// [`agree`], which overlooks a short disagreement and stands while an index is out of date.
    fn observe(&self, a: &Member, b: &Member, namespace: Option<&str>) -> Option<bool> {
        let [first, second] = if a.name() < b.name() { [a, b] } else { [b, a] };
        let key: Comparison =
            (first.context.name.clone(), second.context.name.clone(), namespace.map(str::to_owned));
        let (agrees, mut memory) = (agree(a, b, namespace), self.0.lock());
        match (agrees, memory.get(&key)) {
            (Some(true), _) | (None, Some(_)) => _ = memory.insert(key, Instant::now()),
            (Some(false), Some(agreed)) if agreed.elapsed() <= LONGEST_DISAGREEMENT => {}
            (verdict, _) => {
                memory.remove(&key);
                return verdict;
            }
        }
        Some(true)
    }

    /// Compares the suspects again. Called every second, it tells a moment's lag from a difference.
    pub fn review(&self, members: &[Arc<Member>]) {
        let find = |name: &str| {
            members.binary_search_by(|it| it.name().cmp(name)).ok().map(|at| &members[at])
        };
        self.0.lock().retain(|(a, b, _), _| find(a).and(find(b)).is_some());
        let known: Vec<Comparison> =
            self.0.lock().keys().filter(|key| key.2.is_some()).cloned().collect();
        for (a, b, namespace) in known {
            find(&a).zip(find(&b)).and_then(|(a, b)| self.observe(a, b, namespace.as_deref()));
        }
        for [a, b] in suspects(members.iter()) {
            self.observe(a, b, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::member::index::ObjectIndex;

    /// `pods` are the UIDs of its pods in the namespace `n`; without them it has no index.
    fn member(
        name: &str,
        (uid, address, credentials): (Option<u64>, u64, u64),
        pods: Option<&str>,
    ) -> Arc<Member> {
        let member = crate::simulation::idle_member(name);
        *member.identity.lock() = ClusterIdentity { uid, address: Some(address), credentials };
        if let Some(pods) = pods {
            let mut listed = ObjectIndex::default();
            for (number, uid) in pods.split_whitespace().enumerate() {
                listed.insert("n", &number.to_string(), uid, Default::default());
            }
            member.indexes.pods.replace(None, listed, Instant::now());
        }
        member
    }

    #[tokio::test]
    async fn two_entries_are_one_only_on_evidence() {
        use Kinship::*;
        let first = (Some(1), 1, 1);
        for (why, second, own, other, expected) in [
            ("nothing in common", (Some(2), 2, 1), Some("x"), Some("x"), Different),
            ("one address, two UIDs", (Some(2), 1, 2), None, None, Different),
            ("the same entry twice", (None, 1, 1), None, None, Same),
            ("two users of one cluster", (Some(1), 1, 2), None, None, Same),
            ("two addresses of one cluster", (Some(1), 2, 1), Some("x y"), Some("x y"), Same),
            ("a restored snapshot", (Some(1), 2, 1), Some("x y"), Some("x z"), Different),
            (
                "a restored snapshot behind Teleport",
                (Some(1), 1, 2),
                Some("x"),
                Some(""),
                Different,
            ),
            ("Teleport", (None, 1, 2), Some("x"), Some("y"), Different),
            ("a user who cannot read the UID", (None, 1, 2), Some("x"), Some("x"), Same),
            ("no index", (None, 1, 2), Some("x"), None, Unproven),
            ("empty indexes", (Some(1), 2, 1), Some(""), Some(""), Unproven),
        ] {
            let (a, b) = (member("a", first, own), member("b", second, other));
            assert_eq!(Duplicates::default().kinship(&a, &b, Some("n")), expected, "{why}");
            let is_suspect = !suspects([&a, &b].into_iter()).is_empty();
            assert_eq!(is_suspect, second.0 != Some(2), "{why}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_lagging_watch_parts_no_duplicates_but_a_lasting_difference_does() {
        let members =
            [member("a", (Some(1), 1, 1), Some("x")), member("b", (Some(1), 2, 1), Some("x"))];
        let duplicates = Duplicates::default();
        let after = async |seconds: u64| {
            for _ in 0..seconds {
                duplicates.review(&members);
                tokio::time::advance(Duration::from_secs(1)).await;
            }
            duplicates.kinship(&members[0], &members[1], Some("n"))
        };
        after(1).await;
        members[1].indexes.pods.mark_stale(None);
        members[0].indexes.pods.insert("n", "new", "y", Default::default());
        assert_eq!(after(300).await, Kinship::Same);
        members[1].indexes.pods.mark_live(None);
        assert_eq!([after(40).await, after(10).await], [Kinship::Same, Kinship::Different]);
    }
}
