//! How a member's own tasks read its cluster's objects: within its rate limit, from an API server
//! that may be simulated.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use tokio::time::Instant;

use super::context::Context;
use super::rate_limiter::Priority;
use crate::client::reply::Reply;
use crate::model::failure::Failure;
use crate::model::text::url_escaped;
use crate::pacing::backoff;

/// Asks for names and labels alone, from servers that can leave out the rest.
pub const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// The body of a watch, in pieces of any size.
pub type WatchBody = BoxStream<'static, Result<Bytes, Failure>>;
pub type Requested<'a, T> = BoxFuture<'a, Result<T, Failure>>;

pub trait ApiServer: Send + Sync {
    fn get<'a>(&'a self, path: &'a str, accept: &'a str) -> Requested<'a, Reply>;

    fn watch<'a>(&'a self, path: &'a str, accept: &'a str) -> Requested<'a, WatchBody>;

    /// Completes at the first change of credentials or of tunnel after this call, and tells
    /// whether requests now go through a tunnel.
    fn replaced(&self) -> BoxFuture<'static, bool>;
}

#[derive(Clone)]
pub struct ApiClient {
    pub context: Arc<Context>,
    pub server: Arc<dyn ApiServer>,
}

impl ApiClient {
    /// Waits in the line of the namespace that it is for. Without one, it is the member's own.
    pub async fn get(
        &self,
        path: &str,
        accept: &str,
        namespace: Option<&str>,
    ) -> Result<Reply, Failure> {
        self.wait_for_turn(namespace).await;
        let sent_at = Instant::now();
        let reply: Reply = self.server.get(path, accept).await?;
        self.context.health.answered(sent_at, false);
        Ok(reply)
    }

    pub async fn wait_for_turn(&self, namespace: Option<&str>) {
        match namespace {
            Some(namespace) => {
                self.context.rate_limiter.take_for(namespace, Priority::Urgent).await
            }
            None => self.context.rate_limiter.take(Priority::Urgent).await,
        }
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
