//! What hints that two members are one cluster.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use crate::client::reply::Reply;
use crate::model::failure::Failure;

pub const KUBE_SYSTEM: &str = "/api/v1/namespaces/kube-system";

/// Hashes of what identifies a cluster.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClusterIdentity {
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

/// The hashed UID in the reply for [`KUBE_SYSTEM`]; `None` if these credentials cannot see it.
pub async fn uid_in(reply: Result<Reply, Failure>) -> Result<Option<u64>, Failure> {
    match reply {
        Err(failure) if failure.has_code(403) || failure.has_code(404) => Ok(None),
        other => Ok(other?.json::<Value>().await?["metadata"]["uid"].as_str().map(hash)),
    }
}
