//! One request to a member's metrics API, and what the cache keeps of its reply.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use super::bypass::{self, LOOP_DETECTED};
use super::cache::{Cache, Progress};
use super::decode::usage::UsageDecoder;
use super::{Caches, Link, decode, scrape};
use crate::client::failure::Failure;
use crate::client::reply::Reply;
use crate::client::{Client, JSON};
use crate::model::labels::Labels;
use crate::model::query::{Api, Kind, Pick, Query, Series};
use crate::model::selector::Selector;
use crate::model::text::url_escaped;
use crate::model::usage::UsageSet;
use crate::model::value::{CustomValue, ExternalValue};

/// One member's answer to one query. The default stands for "no such series".
pub trait Readings: Default + Send + Sync + 'static {
    const API: Api;
    const ACCEPT: &'static str = JSON;

    fn cache(caches: &Caches) -> &Cache<Self>;
    fn decode(link: &Link, query: &Query, body: &[u8], is_protobuf: bool) -> Result<Self, Failure>;
    /// The same readings from scrapes, for a member that does not serve the API.
    fn scrape(
        _link: &Arc<Link>,
        _query: &Query,
    ) -> impl Future<Output = Result<Self, Failure>> + Send {
        std::future::ready(Ok(Self::default()))
    }
    fn is_empty(&self) -> bool;
    /// Roughly the bytes held.
    fn weight(&self) -> usize;
    /// Whether its objects' labels are known, so that a selector can be applied to it.
    fn has_labels(&self) -> bool;
}

/// Why a reading is missing or old, when the rest of its member's are good.
#[derive(Clone, Debug)]
pub struct Flaw {
    pub cause: String,
    /// Set if an old reading is used instead.
    pub stale_for: Option<Duration>,
}

impl Flaw {
    pub fn missing(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), stale_for: None }
    }

    /// Names the pod or node at fault.
    pub fn of(self, culprit: &str) -> Self {
        Self { cause: format!("{culprit}: {}", self.cause), ..self }
    }
}

/// An object whose reading is flawed.
#[derive(Clone, Debug)]
pub struct Gap {
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub flaw: Flaw,
}

impl Gap {
    pub fn new(namespace: &str, name: &str, labels: &Labels, flaw: Flaw) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            labels: labels.clone(),
            flaw,
        }
    }
}

#[derive(Debug, Default)]
pub struct Usage {
    pub set: Arc<UsageSet>,
    pub gaps: Vec<Gap>,
    pub(super) lacks_labels: bool,
}

#[derive(Debug, Default)]
pub struct CustomValues {
    /// Sorted by name. A pod's or node's value may be an adapter's NaN.
    pub values: Vec<CustomValue>,
    pub gaps: Vec<Gap>,
    lacks_labels: bool,
}

#[derive(Debug, Default)]
pub struct ExternalValues {
    pub values: Vec<ExternalValue>,
}

impl Readings for Usage {
    const API: Api = Api::Resource;
    const ACCEPT: &'static str = "application/vnd.kubernetes.protobuf,application/json";

    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.usage
    }

    async fn scrape(link: &Arc<Link>, query: &Query) -> Result<Self, Failure> {
        scrape::usage(link, query).await
    }

    fn decode(link: &Link, query: &Query, body: &[u8], is_protobuf: bool) -> Result<Self, Failure> {
        let kind: Kind = query.kind().unwrap_or(Kind::Pod);
        let lacks_labels = std::cell::Cell::new(false);
        let labels_of = |namespace: &str, name: &str| {
            let known = link
                .index(kind)
                .if_live(Some(namespace), |all| all.labels(namespace, name).cloned());
            lacks_labels.set(lacks_labels.get() || known.is_none());
            known.flatten()
        };
        let (set, gaps) = UsageDecoder::new(kind, &labels_of).decode(body, is_protobuf)?;
        Ok(Self { set: Arc::new(set), gaps, lacks_labels: lacks_labels.get() })
    }

    fn is_empty(&self) -> bool {
        self.set.count() == 0
    }

    fn weight(&self) -> usize {
        self.set.weight()
    }

    fn has_labels(&self) -> bool {
        !self.lacks_labels
    }
}

impl Readings for CustomValues {
    const API: Api = Api::Custom;

    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.custom
    }

    async fn scrape(link: &Arc<Link>, query: &Query) -> Result<Self, Failure> {
        scrape::custom_values(link, query).await
    }

    fn decode(link: &Link, query: &Query, body: &[u8], _: bool) -> Result<Self, Failure> {
        let mut values: Vec<CustomValue> = decode::values::custom(body)?;
        if let (Pick::Named(name), [only]) = (&query.pick, &mut values[..]) {
            // Every field of `describedObject` is optional, and values merge by name.
            only.name = name.as_str().into();
        }
        let Some(kind) = query.kind() else {
            if values.iter().any(|value| value.reading.value.is_adapter_nan()) {
                return Err(Failure::NotANumber);
            }
            return Ok(Self { values, gaps: Vec::new(), lacks_labels: true });
        };
        let namespace: Option<&str> = query.namespace.as_deref();
        let labelled = link.index(kind).if_live(namespace, |objects| {
            for value in &mut values {
                value.labels = objects.labels(namespace.unwrap_or_default(), &value.name).cloned();
            }
        });
        Ok(Self { values, gaps: Vec::new(), lacks_labels: labelled.is_none() })
    }

    fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    fn weight(&self) -> usize {
        self.values.iter().map(|value| size_of_val(value) + value.name.len()).sum()
    }

    fn has_labels(&self) -> bool {
        !self.lacks_labels
    }
}

impl Readings for ExternalValues {
    const API: Api = Api::External;

    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.external
    }

    fn decode(_: &Link, _: &Query, body: &[u8], _: bool) -> Result<Self, Failure> {
        let values: Vec<ExternalValue> = decode::values::external(body)?;
        if values.iter().any(|value| value.reading.value.is_adapter_nan()) {
            return Err(Failure::NotANumber);
        }
        Ok(Self { values })
    }

    fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    fn weight(&self) -> usize {
        self.values
            .iter()
            .map(|value| size_of_val(value) + value.metric.len() + value.labels.weight())
            .sum()
    }

    fn has_labels(&self) -> bool {
        false
    }
}

pub async fn fetch<T: Readings>(
    link: &Arc<Link>,
    query: &Arc<Query>,
    progress: &Progress,
) -> Result<T, Failure> {
    let catalog = link.discovery.first_contact().await?;
    let stand_in = async || match link.settings.scrape.stands_in_for(T::API) {
        true => Box::pin(T::scrape(link, query)).await,
        false => Ok(T::default()),
    };
    let Some(version) = catalog.version(T::API) else { return stand_in().await };
    let metric: &str = match &query.series {
        Series::External { metric } => catalog.external_name(metric),
        Series::Custom { metric, .. } => metric,
        Series::Usage(_) => "",
    };
    let get = async |client: &Client, version: &str| {
        let path: String = request_path(query, version, metric);
        client
            .get_reporting(&path, T::ACCEPT, link.settings.reply_limits(), || progress.heard())
            .await
    };
    let known_bypass: Option<Option<Client>> =
        link.bypass.current().filter(|_| T::API == Api::Resource);
    let usual = if known_bypass.is_some() {
        Err(Failure::status(LOOP_DETECTED, ""))
    } else {
        get(&link.client, version).await
    };
    let outcome: Result<Reply, Failure> = match usual {
        Err(failure) if failure.has_code(LOOP_DETECTED) => {
            let direct: Option<Client> = match known_bypass {
                Some(known) => known,
                None if T::API == Api::Resource => Box::pin(link.bypass.open(link)).await?,
                None => None,
            };
            let Some(direct) = direct else { return stand_in().await };
            Box::pin(get(&direct, "v1beta1")).await.map_err(bypass::explain)
        }
        other => other,
    };
    let reply: Reply = match outcome {
        Err(failure) if failure.has_code(404) => {
            // The API may have been removed, or a metric may have gained a spelling.
            link.discovery.doubt();
            // A list of pods or nodes exists wherever the API does.
            let is_list: bool = T::API == Api::Resource && !matches!(query.pick, Pick::Named(_));
            return if is_list { Err(failure) } else { Ok(T::default()) };
        }
        other => other?,
    };
    progress.finish();
    let (link, query, is_protobuf) = (link.clone(), query.clone(), reply.is_protobuf());
    reply.decode(move |body| T::decode(&link, &query, body, is_protobuf)).await
}

fn request_path(query: &Query, version: &str, metric: &str) -> String {
    let name: Option<&str> = if let Pick::Named(name) = &query.pick { Some(name) } else { None };
    let mut segments: Vec<&str> =
        query.namespace.iter().flat_map(|namespace| ["namespaces", namespace]).collect();
    let mut parameters: Vec<(&str, &Selector)> = Vec::new();
    if let Pick::Matching(selector) = &query.pick {
        parameters.push(("labelSelector", selector));
    }
    match &query.series {
        Series::Usage(kind) => segments.extend([kind.resource()].into_iter().chain(name)),
        Series::External { .. } => segments.push(metric),
        Series::Custom { resource, selector, .. } => {
            segments.extend([resource, name.unwrap_or("*")]);
            if resource == "namespaces" && query.namespace.is_none() {
                segments.push("metrics");
            }
            segments.push(metric);
            parameters.extend((!selector.is_empty()).then_some(("metricLabelSelector", selector)));
        }
    }
    let mut path: String = format!("/apis/{}/{version}", query.api().group());
    // Writing to a `String` cannot fail.
    for segment in segments {
        let _ = write!(path, "/{}", url_escaped(segment));
    }
    for ((key, selector), separator) in parameters.into_iter().zip(['?', '&']) {
        let _ = write!(path, "{separator}{key}={}", url_escaped(&selector.to_string()));
    }
    path
}
