//! Tells whether two members are one cluster.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Hashes of what identifies a cluster.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// The UID of its `kube-system` namespace, where that can be read.
    pub uid: Option<u64>,
    pub address: Option<u64>,
}

impl Identity {
    pub fn is_same(self, other: Self) -> bool {
        match (self.uid, other.uid) {
            (Some(own), Some(other)) => own == other,
            _ => self.address.is_some() && self.address == other.address,
        }
    }
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
