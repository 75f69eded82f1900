//! The names and labels of many objects, in little room and quick to count by selector.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;

use crate::model::labels::Labels;
use crate::model::query::Pick;
use crate::model::selector::Selector;

/// What an object takes in a namespace's table, with the room that such a table keeps free.
const OBJECT_BYTES: isize = 40;

/// The objects of one namespace that have the same labels.
#[derive(Debug)]
struct LabelGroup {
    count: usize,
    /// The sum of their names' digests.
    names: u64,
    /// A pointer for each to hold, which is a third of the labels' size.
    labels: Arc<Labels>,
}

/// Stands for a name, as names are only ever looked up, and would be half of the index. The key is
/// random, and two of 50,000 names in one namespace are alike once in ten billion times.
pub(super) type Digest = u64;

pub(super) fn digest(name: &str) -> Digest {
    static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    HASHER.hash_one(name)
}

#[derive(Debug, Default)]
struct Namespace {
    objects: HashMap<Digest, Arc<Labels>>,
    /// By each distinct label set.
    groups: HashMap<Labels, LabelGroup>,
    /// The sum of its objects' marks.
    marks: u64,
}

impl LabelGroup {
    fn weight(&self) -> isize {
        (2 * size_of::<(Labels, Self)>() + self.labels.weight()) as isize
    }
}

impl Namespace {
    fn count(&self, pick: &Pick) -> usize {
        match pick {
            Pick::All => self.objects.len(),
            Pick::Named(name) => usize::from(self.objects.contains_key(&digest(name))),
            Pick::Matching(selector) => self.matching(selector).map(|group| group.count).sum(),
        }
    }

    fn matching<'a>(&'a self, selector: &'a Selector) -> impl Iterator<Item = &'a LabelGroup> {
        self.groups.iter().filter(|(labels, _)| selector.matches(labels)).map(|(_, group)| group)
    }

    /// Returns the bytes that this frees.
    fn release(&mut self, name: Digest, labels: &Labels) -> isize {
        match self.groups.get_mut(labels) {
            Some(group) if group.count > 1 => {
                group.count -= 1;
                group.names = group.names.wrapping_sub(name);
                OBJECT_BYTES
            }
            _ => OBJECT_BYTES + self.groups.remove(labels).map_or(0, |group| group.weight()),
        }
    }
}

/// A deletion names the UID again, so a sum of these needs no UID to be kept.
fn mark(name: &str, uid: &str) -> u64 {
    foldhash::quality::FixedState::default().hash_one((name, uid))
}

/// Objects by namespace and name. Nodes live in the namespace with the empty name.
#[derive(Debug, Default)]
pub struct ObjectIndex {
    namespaces: HashMap<Box<str>, Namespace>,
    total: usize,
}

impl ObjectIndex {
    pub(super) fn count(&self, namespace: Option<&str>, pick: &Pick) -> usize {
        match namespace {
            Some(name) => self.namespaces.get(name).map_or(0, |space| space.count(pick)),
            None => self.namespaces.values().map(|space| space.count(pick)).sum(),
        }
    }

    /// Returns by how many bytes it grew.
    pub fn insert(&mut self, namespace: &str, name: &str, uid: &str, labels: Labels) -> isize {
        let space: &mut Namespace = match self.namespaces.get_mut(namespace) {
            Some(space) => space,
            None => self.namespaces.entry(namespace.into()).or_default(),
        };
        let new =
            |labels: &Labels| LabelGroup { count: 0, names: 0, labels: Arc::new(labels.clone()) };
        let group: &mut LabelGroup = space.groups.entry(labels).or_insert_with_key(new);
        let key: Digest = digest(name);
        (group.count, group.names) = (group.count + 1, group.names.wrapping_add(key));
        let added: isize = OBJECT_BYTES + if group.count == 1 { group.weight() } else { 0 };
        match space.objects.insert(key, group.labels.clone()) {
            Some(old) => added - space.release(key, &old),
            None => {
                space.marks = space.marks.wrapping_add(mark(name, uid));
                self.total += 1;
                added
            }
        }
    }

    pub(super) fn remove(&mut self, namespace: &str, name: &str, uid: &str) -> isize {
        let Some(space) = self.namespaces.get_mut(namespace) else { return 0 };
        let Some(labels) = space.objects.remove(&digest(name)) else { return 0 };
        let freed: isize = space.release(digest(name), &labels);
        space.marks = space.marks.wrapping_sub(mark(name, uid));
        self.total -= 1;
        if space.objects.is_empty() {
            self.namespaces.remove(namespace);
        } else if space.objects.capacity() > 4 * space.objects.len() + 64 {
            space.objects.shrink_to_fit();
            space.groups.shrink_to_fit();
        }
        -freed
    }

    pub(super) fn take_namespace(&mut self, namespace: &str) {
        self.total -= self.namespaces.remove(namespace).map_or(0, |space| space.objects.len());
    }

    pub fn labels(&self, namespace: &str, name: &str) -> Option<&Labels> {
        self.namespaces.get(namespace)?.objects.get(&digest(name)).map(Arc::as_ref)
    }

    pub(super) fn total(&self) -> usize {
        self.total
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.namespaces.keys().map(Box::as_ref)
    }

    pub(super) fn has_namespace(&self, namespace: &str) -> bool {
        self.namespaces.contains_key(namespace)
    }

    /// The sum of the marks in `namespace`, or in all.
    pub(super) fn marks(&self, namespace: Option<&str>) -> u64 {
        match namespace {
            Some(name) => self.namespaces.get(name).map_or(0, |space| space.marks),
            None => self.namespaces.values().fold(0, |sum, space| sum.wrapping_add(space.marks)),
        }
    }

    /// Whether `found` holds every object that `pick` admits in `namespace`, or in all.
    pub(super) fn are_among<'a>(
        &self,
        namespace: Option<&str>,
        pick: &Pick,
        found: impl Iterator<Item = (&'a str, &'a str)> + Clone,
    ) -> bool {
        let own: Option<&Namespace> = namespace.and_then(|name| self.namespaces.get(name));
        // Mostly they are the very same objects, which shows without a lookup for each.
        if let (Some(own), Pick::Matching(selector)) = (own, pick) {
            let indexed: u64 = own.matching(selector).map(|it| it.names).fold(0, u64::wrapping_add);
            if indexed == found.clone().map(|(_, name)| digest(name)).fold(0, u64::wrapping_add) {
                return true;
            }
        }
        let known = found.filter(|(space, name)| match own {
            Some(own) => own.objects.contains_key(&digest(name)),
            None => self.labels(space, name).is_some(),
        });
        known.count() >= self.count(namespace, pick)
    }

    /// The objects in `scope`, or in all namespaces, that `other` lacks.
    pub(super) fn absent_from(
        &self,
        other: &Self,
        scope: Option<&str>,
    ) -> impl Iterator<Item = (&str, Digest)> {
        let spaces = self.namespaces.iter().map(|(name, space)| (&**name, space));
        let in_scope = spaces.filter(move |(name, _)| scope.is_none_or(|own| own == *name));
        in_scope.flat_map(|(namespace, space)| {
            let kept: Option<&Namespace> = other.namespaces.get(namespace);
            let is_gone =
                move |name: &&Digest| kept.is_none_or(|it| !it.objects.contains_key(name));
            space.objects.keys().filter(is_gone).map(move |name| (namespace, *name))
        })
    }

    /// Moves that namespace over from `listed`, in place of its own.
    pub(super) fn replace_namespace(&mut self, namespace: &str, listed: &mut Self) {
        self.take_namespace(namespace);
        if let Some((name, space)) = listed.namespaces.remove_entry(namespace) {
            self.total += space.objects.len();
            self.namespaces.insert(name, space);
        }
    }
}
