//! Custom metrics of pods, Services and namespaces, from scraped pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::endpoint::scrape_path;
use super::endpoint_slice::EndpointSlice;
use super::families::{Families, PodValue};
use super::targets::{ScrapeTarget, Scrapes, Targets};
use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::member::store::{Rows, Stores};
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::pod::{PodDetails, START_SECONDS};
use crate::model::quantity::Quantity;
use crate::model::query::{Query, Series};
use crate::model::quota::Reservation;
use crate::model::readings::{MissingSample, Readings};
use crate::model::selector::Selector;
use crate::model::value::{CustomValue, Merge, Reading, ValueContext};
use crate::source::connection::Connection;

const MAX_ADVERTISED_NAMES: usize = 5_000;

pub type NameFilter = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// An object to describe, and the names of the pods whose values are added for it.
type PodGroup = (String, Labels, BTreeSet<String>);

pub struct PodSource {
    pods: Arc<Stores<Arc<PodDetails>>>,
    services: Arc<Stores<Labels>>,
    endpoint_slices: Arc<Stores<EndpointSlice>>,
    targets: Arc<Targets<Families>>,
    keeps: NameFilter,
    /// The metric names that have been seen.
    names: Arc<Mutex<BTreeSet<String>>>,
}

impl Source for PodSource {
    fn fetch<'a>(&'a self, query: &'a Query, _: &'a FetchProgress) -> BoxFuture<'a, Fetched> {
        Box::pin(async { self.values(query).await.map(Some) })
    }

    fn kind(&self) -> SourceKind {
        SourceKind::Scraped
    }

    /// A batch would scrape pods that nobody asked about.
    fn can_batch(&self, _: &Query) -> bool {
        false
    }

    fn lists(&self, query: &Query) -> bool {
        matches!(&query.series, Series::Custom { metric, .. } if self.names.lock().contains(metric))
    }

    fn visit_metrics(&self, visit: &mut dyn FnMut(&str, bool)) {
        for name in self.names.lock().iter().filter(|name| (self.keeps)(name)) {
            for (resource, namespaced) in
                [("pods", true), ("services", true), ("namespaces", false)]
            {
                visit(&format!("{resource}/{name}"), namespaced);
            }
        }
    }
}

impl PodSource {
    pub fn new(
        connection: &Arc<Connection>,
        pods: Arc<Stores<Arc<PodDetails>>>,
        interval: Duration,
        keeps: NameFilter,
    ) -> Self {
        let names: Arc<Mutex<BTreeSet<String>>> = Arc::default();
        let (seen, is_kept) = (names.clone(), keeps.clone());
        let reservation: Mutex<Reservation> = connection.context.quota.reserve(0).into();
        let parse = move |text: &str| {
            let families = Families::read(text, &*is_kept)?;
            let mut seen = seen.lock();
            for name in families.names() {
                if seen.len() < MAX_ADVERTISED_NAMES && !seen.contains(name) {
                    reservation.lock().grow(name.len() + 2 * size_of::<String>())?;
                    seen.insert(name.to_owned());
                }
            }
            Ok(families)
        };
        Self {
            pods,
            services: Stores::new(&connection.api(), ["/api/v1", "services"]),
            endpoint_slices: Stores::new(
                &connection.api(),
                ["/apis/discovery.k8s.io/v1", "endpointslices"],
            ),
            targets: Targets::new(connection, interval, Box::new(parse)),
            keeps,
            names,
        }
    }

    async fn values(&self, query: &Query) -> Result<Readings, Failure> {
        let asked_at = Instant::now();
        let (Series::Custom { resource, metric, selector }, Some(namespace)) =
            (&query.series, query.home_namespace())
        else {
            return Ok(Readings::default());
        };
        let kind: &str = match resource.as_str() {
            _ if !(self.keeps)(metric) => return Ok(Readings::default()),
            "pods" => "Pod",
            "services" => "Service",
            "namespaces" => "Namespace",
            _ => return Ok(Readings::default()),
        };
        let pods = self.pods.open(Some(namespace)).await?;
        let subjects: Vec<PodGroup> = match kind {
            "Service" => self.services(query).await?,
            "Namespace" => vec![(
                namespace.to_owned(),
                Labels::default(),
                pods.rows().keys().map(|(_, name)| name.clone()).collect(),
            )],
            _ => {
                let picked = |((_, name), pod): (&(String, String), &Arc<PodDetails>)| {
                    query
                        .pick
                        .admits(name, &pod.labels)
                        .then(|| (name.clone(), pod.labels.clone(), [name.clone()].into()))
                };
                pods.rows().iter().filter_map(picked).collect()
            }
        };
        // Every scrape is set going before any is waited for.
        let targets: BTreeMap<&str, Result<Arc<ScrapeTarget<Families>>, MissingSample>> = {
            let rows = pods.rows();
            let names = subjects.iter().flat_map(|(.., pods)| pods);
            names
                .filter_map(|name| Some((name.as_str(), self.want(&rows, namespace, name)?)))
                .collect()
        };
        let mut answer = Readings::default();
        let context = Arc::new(ValueContext {
            kind: kind.to_owned(),
            namespace: query.namespace.clone().unwrap_or_default(),
            api_version: "v1".to_owned(),
            metric: metric.clone(),
            ..ValueContext::default()
        });
        let is_settled = |name: &str| {
            let since = pods.rows().get(&(namespace.to_owned(), name.to_owned()))?.ready_since();
            since.filter(|since| since + START_SECONDS <= crate::pacing::now().as_second())
        };
        for (name, labels, pods) in &subjects {
            let (first_missing, mut unknown): (usize, usize) = (answer.missing.len(), 0);
            let mut total = PodSum::default();
            let mut report = |pod: &str, missing_sample: MissingSample| {
                answer
                    .missing
                    .push(missing_sample.blaming(&format!("pod {pod}")).at(namespace, name, labels))
            };
            for (pod, target) in
                pods.iter().filter_map(|pod| Some((pod, targets.get(pod.as_str())?)))
            {
                let missing_sample: Option<MissingSample> = match target {
                    Ok(target) => total.add(
                        target.scrapes(self.targets.settings(), asked_at).await,
                        metric,
                        selector,
                    ),
                    Err(missing_sample) => Some(missing_sample.clone()),
                };
                let is_lacking: bool =
                    missing_sample.as_ref().is_some_and(|it| it.stale_for.is_none());
                unknown += usize::from(is_lacking && is_settled(pod).is_some());
                missing_sample.into_iter().for_each(|missing_sample| report(pod, missing_sample));
            }
            match total.reading() {
                Some(Ok(reading)) => {
                    // The pods whose scrapes fail are as busy as the others, and not idle.
                    if let (Some(first), None) =
                        (answer.missing.get_mut(first_missing), total.count)
                    {
                        let each: i128 = reading.value.divided(total.pods).nanos();
                        first.stand_in = Quantity::from_nanos(each.saturating_mul(unknown as i128));
                    }
                    answer.nature.merge = answer.nature.merge.or(total.count.map(|_| Merge::Mean));
                    answer.custom.push(CustomValue {
                        name: name.as_str().into(),
                        labels: Some(labels.clone()),
                        context: context.clone(),
                        reading,
                    });
                }
                Some(Err(error)) => answer
                    .missing
                    .push(MissingSample::missing(error.to_string()).at(namespace, name, labels)),
                None => {}
            }
        }
        Ok(answer)
    }

    /// `None` for a pod that is not running, or that does not ask to be scraped.
    fn want(
        &self,
        pods: &Rows<Arc<PodDetails>>,
        namespace: &str,
        name: &str,
    ) -> Option<Result<Arc<ScrapeTarget<Families>>, MissingSample>> {
        let Some(pod) = pods.get(&(namespace.to_owned(), name.to_owned())) else {
            return Some(Err(MissingSample::missing("a ready endpoint is not a known pod")));
        };
        let path = scrape_path([namespace, name], &pod.annotations, pod.first_port);
        Some(match path.filter(|_| pod.is_running())? {
            Ok(path) => self.targets.want(&pod.uid, &path),
            Err(cause) => Err(MissingSample::missing(cause)),
        })
    }

    async fn services(&self, query: &Query) -> Result<Vec<PodGroup>, Failure> {
        let namespace: Option<&str> = query.namespace.as_deref();
        let (services, slices) =
            tokio::try_join!(self.services.open(namespace), self.endpoint_slices.open(namespace),)?;
        let (services, slices) = (services.rows(), slices.rows());
        let picked = services.iter().filter(|((_, name), labels)| query.pick.admits(name, labels));
        // A set, because a dual-stack Service lists each pod in two slices.
        let ready = |service: &str| {
            slices
                .values()
                .filter(|slice| slice.service == service)
                .flat_map(|slice| slice.ready_pods.clone())
                .collect()
        };
        Ok(picked.map(|((_, name), labels)| (name.clone(), labels.clone(), ready(name))).collect())
    }
}

/// The values of one object's pods, added up.
#[derive(Default)]
struct PodSum {
    sum: Option<f64>,
    pods: usize,
    /// For a mean: the observations a second that `sum` is to be divided by.
    count: Option<f64>,
    /// The oldest pod's timestamp and window.
    oldest: Option<(i64, Option<i64>)>,
}

impl PodSum {
    /// Returns what is wrong with this pod's part, if anything.
    fn add(
        &mut self,
        scrapes: Scrapes<Families>,
        metric: &str,
        selector: &Selector,
    ) -> Option<MissingSample> {
        let Some(latest) = &scrapes.latest else { return scrapes.missing_sample };
        let previous = scrapes
            .earlier
            .as_ref()
            .map(|previous| (&previous.content, (latest.at - previous.at).as_secs_f64()));
        let window: Option<i64> = previous.map(|(_, seconds)| seconds.round() as i64);
        let (part, window): (f64, Option<i64>) =
            match latest.content.value(metric, selector, previous) {
                PodValue::Absent => return scrapes.missing_sample,
                PodValue::Unknown(cause) => return Some(MissingSample::missing(cause)),
                PodValue::Gauge(value) => (value, None),
                PodValue::Rate(value) => (value, window),
                PodValue::Mean { total, count } => {
                    *self.count.get_or_insert(0.0) += count;
                    (total, window)
                }
            };
        *self.sum.get_or_insert(0.0) += part;
        self.pods += 1;
        self.oldest = self.oldest.into_iter().chain([(latest.timestamp, window)]).min();
        scrapes.missing_sample
    }

    /// `None` if no pod has the metric, or if it is the mean of no observations.
    fn reading(&self) -> Option<Result<Reading, crate::model::quantity::QuantityError>> {
        let value: f64 = self.sum.filter(|_| self.count != Some(0.0))? / self.count.unwrap_or(1.0);
        let (timestamp, window_seconds) = self.oldest?;
        Some(format!("{value:.9}").parse().map(|value| Reading {
            value,
            timestamp: Some(timestamp),
            window_seconds,
        }))
    }
}
