//! The source for a member that serves the metrics API itself, through metrics-server or an adapter.

pub mod bypass;
pub mod decode;
mod denial;
mod path;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::client::reply::Reply;
use crate::client::{Client, JSON};
use crate::member::discovery::Offer;
use crate::member::rate_limiter::Priority;
use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::model::failure::Failure;
use crate::model::query::{Api, LOOP_DETECTED, Pick, Query, Series};
use crate::model::readings::Readings;
use crate::model::selector::Selector;
use crate::source::connection::Connection;
use bypass::Bypass;
use path::request_path;

const PROTOBUF_OR_JSON: &str = "application/vnd.kubernetes.protobuf,application/json";

pub struct MetricsApi {
    pub connection: Arc<Connection>,
    pub offer: Offer,
    pub doubted: Arc<Notify>,
    pub bypass: Arc<Bypass>,
    /// For `metrics.k8s.io`: used if the member's API turns out to be a fleet-metrics.
    pub stand_in: Option<Arc<dyn Source>>,
}

impl Source for MetricsApi {
    fn fetch<'a>(
        &'a self,
        query: &'a Query,
        progress: &'a FetchProgress,
    ) -> BoxFuture<'a, Fetched> {
        Box::pin(async move {
            match (self.read(query, progress).await?, &query.series, &query.pick) {
                (found, Series::External { .. }, Pick::Matching(selector))
                    if found.as_ref().is_none_or(Readings::is_empty)
                        && selector.with_slashes() != *selector =>
                {
                    Box::pin(self.read_with_slashes(query, selector, progress)).await
                }
                (found, ..) => Ok(found),
            }
        })
    }

    fn kind(&self) -> SourceKind {
        SourceKind::Api(self.offer.version)
    }

    fn can_batch(&self, _: &Query) -> bool {
        true
    }

    fn lists(&self, query: &Query) -> bool {
        match &query.series {
            Series::Usage(_) => true,
            Series::Custom { resource, metric, .. } => {
                self.offer.metrics.has(&format!("{resource}/{metric}"))
            }
            Series::External { metric } => self.offer.metrics.has(metric),
        }
    }

    fn visit_metrics(&self, visit: &mut dyn FnMut(&str, bool)) {
        self.offer.metrics.entries.iter().for_each(|entry| visit(&entry.name, entry.namespaced));
    }

    fn has_listed(&self) -> bool {
        self.offer.metrics.listed_at.is_some()
    }

    fn needs_warm_up(&self) -> bool {
        // Only a query shows whether the API is our own, and so whether the stand-in is used.
        self.stand_in.as_ref().is_some_and(|source| source.needs_warm_up())
            && (self.bypass.is_used() || self.connection.context.health.report().data_age.is_none())
    }

    fn metrics_digest(&self) -> u64 {
        self.offer.metrics.digest
    }

    fn has_offered_metrics_since(&self, time: Instant) -> bool {
        !self.offer.metrics.entries.is_empty() && self.offer.metrics.listed_at >= Some(time)
    }
}

impl MetricsApi {
    async fn read(&self, query: &Query, progress: &FetchProgress) -> Fetched {
        let reply: Reply = match (self.send(query, progress).await, &self.stand_in) {
            (Ok(Some(reply)), _) => reply,
            (Ok(None), Some(stand_in)) => return stand_in.fetch(query, progress).await,
            (Ok(None), None) => return Ok(None),
            (Err(failure), _) => return self.read_refusal(query, failure),
        };
        progress.finish();
        let (query, is_protobuf) = (query.clone(), reply.is_protobuf());
        let decode = move |body: &[u8]| decode::readings(&query, body, is_protobuf);
        reply.of_many_items().decode(decode).await.map(Some)
    }

    /// An adapter refuses a slash in a selector, so those requirements are applied to its items here.
    async fn read_with_slashes(
        &self,
        query: &Query,
        selector: &Selector,
        progress: &FetchProgress,
    ) -> Fetched {
        let (ours, theirs): (Selector, Selector) = selector.split_by_slashes();
        self.connection.context.rate_limiter.take_for(query.party(), Priority::Urgent).await;
        progress.heard();
        let mut found =
            self.read(&Query { pick: Pick::matching(theirs), ..query.clone() }, progress).await?;
        found.iter_mut().for_each(|it| it.external.retain(|value| ours.matches(&value.labels)));
        Ok(found)
    }

    /// `None` if the API is a fleet-metrics, with no metrics-server behind it.
    async fn send(
        &self,
        query: &Query,
        progress: &FetchProgress,
    ) -> Result<Option<Reply>, Failure> {
        let is_usage: bool = query.api() == Api::Resource;
        let get = async |client: &Client, version: &str| {
            let path: String = request_path(query, version, self.spelling(query));
            let accept: &str = if query.api() == Api::External { JSON } else { PROTOBUF_OR_JSON };
            client.get_reporting(&path, accept, self.connection.limits(), || progress.heard()).await
        };
        let direct: Option<Client> = match self.bypass.current().filter(|_| is_usage) {
            Some(known) => known,
            None => match get(&self.connection.client, self.offer.version).await {
                Err(failure) if failure.has_code(LOOP_DETECTED) && is_usage => {
                    Box::pin(self.bypass.open()).await?
                }
                Err(failure) if failure.has_code(LOOP_DETECTED) => None,
                other => return other.map(Some),
            },
        };
        let Some(direct) = direct else { return Ok(None) };
        Box::pin(get(&direct, "v1beta1")).await.map(Some).map_err(bypass::explain)
    }

    /// The member's own spelling of the metric. Clients lower-case an external name, and some
    /// adapters advertise only a placeholder, so an unknown name is passed on as it is.
    fn spelling<'a>(&'a self, query: &'a Query) -> &'a str {
        match &query.series {
            Series::External { metric } => {
                let names = || self.offer.metrics.entries.iter().map(|entry| &*entry.name);
                let exact: Option<&str> = names().find(|name| name == metric);
                exact
                    .or_else(|| names().find(|name| name.eq_ignore_ascii_case(metric)))
                    .unwrap_or(metric)
            }
            Series::Custom { metric, .. } => metric,
            Series::Usage(_) => "",
        }
    }

    fn read_refusal(&self, query: &Query, failure: Failure) -> Fetched {
        let is_usage: bool = query.api() == Api::Resource;
        if !(if is_usage { failure.has_code(404) } else { denial::is_denial(&failure) }) {
            return Err(failure);
        }
        // The API may have been removed, or a metric may have gained a spelling.
        self.doubted.notify_one();
        match (query.api(), &query.pick) {
            // A pod that has no sample yet.
            (Api::Resource, Pick::Named(_)) => Ok(Some(Default::default())),
            // A list of pods or nodes exists wherever the API does.
            (Api::Resource, _) => Err(failure),
            _ => Ok(None),
        }
    }
}
