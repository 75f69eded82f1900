//! Tells whether two members are one cluster.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::client::access::Access;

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

/// One URL can lead to different clusters through different proxies or server names.
pub fn address_of(access: &Access) -> u64 {
    let url: String = access.server.to_ascii_lowercase();
    let plain: &str =
        url.trim_start_matches("https://").trim_end_matches('/').trim_end_matches(":443");
    hash((plain, &access.proxy_url, &access.proxy_headers, &access.server_name))
}
