//! Remembers which members may have pods in a namespace, so that a query need not visit the rest.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::member::Member;
use crate::member::index::edition;

const MAX_NAMESPACES: usize = 20_000;

type Residents = Arc<[Arc<Member>]>;

/// Holds for one list of members, and one [`edition`] of their indexes.
#[derive(Default)]
pub struct Directory(Mutex<(u64, HashMap<Box<str>, Residents>)>);

impl Directory {
    /// All of `members` but those whose live index shows that they have no pod there.
    pub fn residents(&self, namespace: &str, members: &[Arc<Member>]) -> Residents {
        let (known_edition, known) = &mut *self.0.lock();
        // Read first, so that a change from here on voids what is found below.
        if std::mem::replace(known_edition, edition()) != *known_edition
            || known.len() >= MAX_NAMESPACES
        {
            known.clear();
        }
        if let Some(residents) = known.get(namespace) {
            return residents.clone();
        }
        let may_reside = |member: &&Arc<Member>| {
            member.scope.namespaces.is_some() || !member.indexes.pods.is_surely_without(namespace)
        };
        let residents: Residents = members.iter().filter(may_reside).cloned().collect();
        // With many members in doubt, there is little to gain and much to keep.
        if residents.len() <= 64 && namespace.len() < 64 {
            known.insert(namespace.into(), residents.clone());
        }
        residents
    }
}
