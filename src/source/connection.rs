//! The way to one member's API server over the network.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use parking_lot::Mutex;

use crate::client::Client;
use crate::client::access::Access;
use crate::client::reply::{Limits, Meter, Reply};
use crate::member::api_client::{ApiClient, ApiServer, Requested, WatchBody};
use crate::member::context::Context;
use crate::model::failure::Failure;
use crate::model::query::MEMBER_READ_HEADER;

/// A busy API server may keep a watch in its queue for 15 s.
const LONGEST_QUEUE: Duration = Duration::from_secs(20);

pub struct Connection {
    pub context: Arc<Context>,
    pub client: Client,
    /// The last usable one.
    access: Mutex<Option<Access>>,
}

impl Connection {
    /// Every request fails until it is given an access.
    pub fn new(context: Arc<Context>) -> Self {
        let meter: Arc<Meter> = Meter::new(context.quota.clone());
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
            marked.headers.push((MEMBER_READ_HEADER.to_string(), "1".to_owned()));
            marked
        });
        self.client.replace(marked.as_ref().map_err(|reason| *reason));
    }

    pub fn limits(&self) -> Limits {
        let silence: Duration = self.context.settings.member_timeout.max(Duration::from_secs(15));
        Limits { silence, total: silence.max(Duration::from_secs(60)), bytes: 128 << 20 }
    }

    pub fn api(self: &Arc<Self>) -> ApiClient {
        ApiClient { context: self.context.clone(), server: self.clone() }
    }
}

impl ApiServer for Connection {
    fn get<'a>(&'a self, path: &'a str, accept: &'a str) -> Requested<'a, Reply> {
        Box::pin(self.client.get(path, accept, self.limits()))
    }

    fn watch<'a>(&'a self, path: &'a str, accept: &'a str) -> Requested<'a, WatchBody> {
        Box::pin(async {
            let limits = Limits { silence: LONGEST_QUEUE, ..self.limits() };
            let body = self.client.open(path, accept, limits).await?.into_data_stream();
            Ok(body.map_err(|error| Failure::unreachable(&error)).boxed())
        })
    }

    fn replaced(&self) -> BoxFuture<'static, bool> {
        let (replaced, client) = (self.client.replaced(), self.client.clone());
        Box::pin(async move {
            replaced.await;
            client.has_tunnel()
        })
    }
}
