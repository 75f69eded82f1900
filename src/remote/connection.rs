//! The way to one member's API server, within that member's budget.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::client::access::Access;
use crate::client::reply::{Limits, Meter, Reply};
use crate::client::{Client, JSON};
use crate::member::budget::Priority;
use crate::member::context::Context;
use crate::member::identity;
use crate::model::failure::Failure;
use crate::model::query::MEMBER_READ_HEADER;
use crate::model::text::url_escaped;
use crate::pacing::backoff;

/// Asks for names and labels alone, from servers that can leave out the rest.
pub const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

pub struct Connection {
    pub context: Arc<Context>,
    pub client: Client,
    /// The last usable one.
    access: Mutex<Option<Access>>,
}

impl Connection {
    /// Every request fails until it is given an access.
    pub fn new(context: Arc<Context>) -> Self {
        let meter: Arc<Meter> = Meter::new(context.account.clone());
        Self {
            context,
            client: Client::new(Err(&String::new())).metered(Some(meter)),
            access: Mutex::default(),
        }
    }

    pub fn access(&self) -> Option<Access> {
        self.access.lock().clone()
    }

    pub fn set_access(&self, access: Result<&Access, &String>) {
        let marked: Result<Access, &String> = access.cloned().map(|mut marked| {
            *self.access.lock() = Some(marked.clone());
            marked.headers.push((MEMBER_READ_HEADER.to_owned(), "1".to_owned()));
            marked
        });
        self.client.replace(marked.as_ref().map_err(|reason| *reason));
    }

    pub fn limits(&self) -> Limits {
        let silence: Duration = self.context.settings.member_timeout.max(Duration::from_secs(15));
        Limits { silence, total: silence.max(Duration::from_secs(60)), bytes: 128 << 20 }
    }

    /// A GET that everything else depends on, so it does not queue behind refreshes.
    pub async fn get(&self, path: &str, accept: &str) -> Result<Reply, Failure> {
        self.context.budget.take(Priority::Urgent).await;
        let sent_at = Instant::now();
        let reply: Reply = self.client.get(path, accept, self.limits()).await?;
        self.context.health.answered(sent_at, false);
        Ok(reply)
    }
}

pub fn collection_path(root: &str, namespace: Option<&str>, resource: &str) -> String {
    match namespace {
        Some(namespace) => format!("{root}/namespaces/{}/{resource}", url_escaped(namespace)),
        None => format!("{root}/{resource}"),
    }
}

/// How long the watches and discovery wait before they try again.
pub fn pause_after(cause: &Failure, failures: u32) -> Duration {
    let pause: Duration = backoff(failures, Duration::from_secs(10));
    if let Failure::Throttled(asked) = cause { pause.max(*asked) } else { pause }
}

/// The hashed UID of `kube-system`; `None` if these credentials cannot see it.
pub async fn read_uid(client: &Client, limits: Limits) -> Result<Option<u64>, Failure> {
    match client.get("/api/v1/namespaces/kube-system", JSON, limits).await {
        Err(failure) if failure.has_code(403) || failure.has_code(404) => Ok(None),
        other => Ok(other?.json::<serde_json::Value>().await?["metadata"]["uid"]
            .as_str()
            .map(identity::hash)),
    }
}
