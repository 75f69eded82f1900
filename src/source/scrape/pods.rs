//! Custom metrics of pods, Services and namespaces, from scraped pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::declaration::ScrapeConfig;
use super::endpoint::scrape_path;
use super::endpoint_slice::EndpointSlice;
use super::families::Families;
use super::pod_sum::PodSum;
use super::targets::{ScrapeTarget, Targets, missing_for};
use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::member::store::{Rows, Stores};
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::pod::{PodDetails, START_SECONDS};
use crate::model::quantity::Quantity;
use crate::model::query::{Query, Series};
use crate::model::quota::Reservation;
use crate::model::readings::{MissingSample, Readings};
use crate::model::rule::ReadingRule;
use crate::model::value::{CustomValue, Merge, ValueContext};
use crate::source::connection::Connection;

const MAX_ADVERTISED_NAMES: usize = 5_000;

pub type CurrentConfig = Arc<dyn Fn() -> Arc<ScrapeConfig> + Send + Sync>;

/// An object to describe, and the names of the pods whose values are added for it.
type PodGroup = (String, Labels, BTreeSet<String>);

pub struct PodSource {
    pods: Arc<Stores<Arc<PodDetails>>>,
    services: Arc<Stores<Labels>>,
    endpoint_slices: Arc<Stores<EndpointSlice>>,
    targets: Arc<Targets<Families>>,
    interval: Duration,
    follows_annotations: bool,
    config: CurrentConfig,
    /// The metric names that have been seen.
    names: Arc<Mutex<BTreeSet<String>>>,
}

impl Source for PodSource {
    fn fetch<'a>(
        &'a self,
        query: &'a Query,
        progress: &'a FetchProgress,
    ) -> BoxFuture<'a, Fetched> {
        // The scrapes' own timer uses up most of a rule's `maxAge`, so the cache gets only the rest.
        let spent = progress.rule.max_age.and_then(|age| Instant::now().checked_sub(age * 4 / 5));
        spent.into_iter().for_each(|time| progress.backdate(time, Duration::ZERO));
        Box::pin(async { self.values(query, progress.rule).await.map(Some) })
    }

    fn kind(&self) -> SourceKind {
        SourceKind::Scraped
    }

    /// A batch would scrape pods that nobody asked about.
    fn can_batch(&self, _: &Query) -> bool {
        false
    }

    fn shares_requests(&self) -> bool {
        true
    }

    fn lists(&self, query: &Query) -> bool {
        matches!(&query.series, Series::Custom { metric, .. } if self.names.lock().contains(metric))
    }

    fn visit_metrics(&self, visit: &mut dyn FnMut(&str, bool)) {
        let config: Arc<ScrapeConfig> = (self.config)();
        for name in self.names.lock().iter().filter(|name| config.keeps(name)) {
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
        follows_annotations: bool,
        config: CurrentConfig,
    ) -> Self {
        let names: Arc<Mutex<BTreeSet<String>>> = Arc::default();
        let (seen, current) = (names.clone(), config.clone());
        let reservation: Mutex<Reservation> = connection.context.quota.reserve(0).into();
        let parse = move |text: &str| {
            let config: Arc<ScrapeConfig> = current();
            let families = Families::read(text, &|name| config.keeps(name))?;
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
            targets: Targets::new(connection, Box::new(parse)),
            interval,
            follows_annotations,
            config,
            names,
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.follows_annotations || (self.config)().names_pods()
    }

    async fn values(&self, query: &Query, rule: ReadingRule) -> Result<Readings, Failure> {
        let (asked_at, config) = (Instant::now(), (self.config)());
        let interval: Duration = rule.max_age.unwrap_or(self.interval).min(self.interval);
        let (Series::Custom { resource, metric, selector }, Some(namespace)) =
            (&query.series, query.home_namespace())
        else {
            return Ok(Readings::default());
        };
        let kind: &str = match resource.as_str() {
            _ if !config.keeps(metric) => return Ok(Readings::default()),
            "pods" => "Pod",
            "services" => "Service",
            "namespaces" => "Namespace",
            _ => return Ok(Readings::default()),
        };
        let (pods, selector) = (self.pods.open(Some(namespace)).await?, &selector.with_slashes());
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
                .filter_map(|name| {
                    Some((name.as_str(), self.want(&rows, [namespace, name], &config, interval)?))
                })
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
            let mut total = PodSum::new(rule);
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
                    if let (Some(first), None, false) =
                        (answer.missing.get_mut(first_missing), total.count, rule.is_shared_by_pods)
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

    /// `None` for a pod that is not running, or that is not to be scraped.
    fn want(
        &self,
        pods: &Rows<Arc<PodDetails>>,
        [namespace, name]: [&str; 2],
        config: &ScrapeConfig,
        interval: Duration,
    ) -> Option<Result<Arc<ScrapeTarget<Families>>, MissingSample>> {
        let Some(pod) = pods.get(&(namespace.to_owned(), name.to_owned())) else {
            return Some(Err(MissingSample::missing("a ready endpoint is not a known pod")));
        };
        let own = self.follows_annotations.then_some(&pod.annotations);
        let path = scrape_path(
            [namespace, name],
            config.annotations_for(namespace, pod).or(own)?,
            pod.first_port,
        );
        Some(match path.filter(|_| pod.is_running())? {
            Ok(path) => self.targets.want(&pod.uid, &path, interval).map_err(|it| missing_for(&it)),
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
