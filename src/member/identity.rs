//! What hints that two members are one cluster.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Hashes of what identifies a cluster.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// The UID of its `kube-system` namespace, where that can be read.
    pub uid: Option<u64>,
    pub address: Option<u64>,
    pub credentials: u64,
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
