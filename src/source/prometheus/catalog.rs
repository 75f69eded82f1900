//! Finds out which metrics the rules and queries give for each cluster, and keeps that current.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::reply::{Shapes, VectorPoint};
use super::resources::GroupResource;
use super::rules::Rules;
use super::server::PrometheusServer;
use crate::member::api_client::pause_after;
use crate::model::failure::Failure;
use crate::model::query::Api;
use crate::model::quota::Reservation;
use crate::pacing::jittered;

const INTERVAL: Duration = Duration::from_secs(600);
/// The soonest that a query which found nothing brings on another listing.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(10);
/// A listing can be heavy, so the pause after one is at least this many times as long.
const REST_FACTOR: u32 = 50;
const MAX_NAMES: usize = 500_000;
pub const NAMESPACE_LABEL: &str = "namespace";

/// A rule's position, and the name of the series that it is applied to.
pub type Origin = (usize, Arc<str>);

struct CatalogEntry {
    is_namespaced: bool,
    /// `None` for a named query.
    origin: Option<Origin>,
}

/// By cluster, the custom and the external metrics under their names in discovery.
#[derive(Default)]
pub struct MetricNames {
    clusters: HashMap<String, [HashMap<String, CatalogEntry>; 2]>,
    size: usize,
    reservation: Reservation,
}

/// What a named query's result is about: its resource, and the object's name.
pub fn subject(point: &VectorPoint) -> Option<(&'static str, &str)> {
    let [mut namespace, mut pod, mut service, mut node]: [Option<&str>; 4] = [None; 4];
    for (key, value) in point.labels.iter() {
        match key {
            NAMESPACE_LABEL => namespace = Some(value),
            "pod" => pod = Some(value),
            "service" => service = Some(value),
            "node" => node = Some(value),
            _ => {}
        }
    }
    let named = [
        ("pods", namespace.and(pod)),
        ("services", namespace.and(service)),
        ("nodes", node),
        ("namespaces", namespace),
    ];
    named.into_iter().find_map(|(resource, name)| Some((resource, name?)))
}

impl MetricNames {
    fn add(
        &mut self,
        cluster: &str,
        api: Api,
        name: String,
        entry: CatalogEntry,
    ) -> Result<(), Failure> {
        let names = &mut self.clusters.entry(cluster.to_owned()).or_default()
            [usize::from(api == Api::External)];
        let bytes: usize = 2 * size_of::<(String, CatalogEntry)>() + 2 * name.len();
        if names.insert(name, entry).is_none() {
            self.size += 1;
            self.reservation.grow(bytes)?;
        }
        if self.size > MAX_NAMES {
            Err(Failure::PastLimit("metric names", MAX_NAMES))
        } else {
            Ok(())
        }
    }

    /// Series without the cluster label count for everyone, so that their evaluation is refused aloud.
    fn of<'a>(
        &'a self,
        names: &'a [String],
        api: Api,
    ) -> impl Iterator<Item = &'a HashMap<String, CatalogEntry>> {
        let clusters = names.iter().map(String::as_str).filter(|name| !name.is_empty()).chain([""]);
        let found = clusters
            .filter_map(|name| self.clusters.get(name))
            .filter(move |_| api != Api::Resource);
        found.map(move |both| &both[usize::from(api == Api::External)])
    }

    pub fn visit(&self, names: &[String], api: Api, visit: &mut dyn FnMut(&str, bool)) {
        self.of(names, api).flatten().for_each(|(name, entry)| visit(name, entry.is_namespaced));
    }

    /// Clients lower-case an external metric's name.
    pub fn origin(&self, names: &[String], api: Api, wanted: &str) -> Option<Origin> {
        let exact: Option<&CatalogEntry> =
            self.of(names, api).find_map(|entries| entries.get(wanted));
        let similar = || {
            let entries = self.of(names, api).filter(|_| api == Api::External).flatten();
            entries
                .filter(|(name, _)| name.eq_ignore_ascii_case(wanted))
                .min_by_key(|(name, _)| *name)
                .map(|(_, it)| it)
        };
        exact.or_else(similar)?.origin.clone()
    }
}

#[derive(Default)]
struct LastListing {
    /// The last one that was whole for the rules.
    catalog: Option<Arc<MetricNames>>,
    problem: Option<Failure>,
}

/// Its task ends when it is dropped.
pub struct Lister {
    pub server: Arc<PrometheusServer>,
    pub rules: Arc<Rules>,
    listed: watch::Sender<LastListing>,
    doubted: Arc<Notify>,
    /// Set to have the next listing check which clusters are alive.
    suspected: Arc<AtomicBool>,
    started: Once,
    stop: CancellationToken,
}

impl Drop for Lister {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl Lister {
    pub fn new(server: Arc<PrometheusServer>, rules: Arc<Rules>) -> Arc<Self> {
        let (listed, doubted, stop) = Default::default();
        Arc::new(Self {
            server,
            rules,
            listed,
            doubted,
            suspected: Arc::new(true.into()),
            started: Once::new(),
            stop,
        })
    }

    pub fn start(&self) {
        self.started.call_once(|| {
            let task = follow(
                self.server.clone(),
                self.rules.clone(),
                self.listed.clone(),
                self.doubted.clone(),
                self.suspected.clone(),
            );
            tokio::spawn(self.stop.clone().run_until_cancelled_owned(task));
        });
    }

    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    /// Whether one of these clusters was alive at or after `time`. If not, that is looked into.
    pub fn has_sign_since(&self, names: &[String], time: Instant) -> bool {
        let has_sign: bool =
            names.iter().any(|name| self.server.liveness.lock().last_sign(name) >= Some(time));
        if !has_sign {
            self.suspected.store(true, Ordering::Relaxed);
            self.doubt();
        }
        has_sign
    }

    pub fn problem(&self) -> Option<Failure> {
        self.listed.borrow().problem.clone()
    }

    pub fn catalog(&self) -> Option<Arc<MetricNames>> {
        self.listed.borrow().catalog.clone()
    }

    /// Waits for the first listing. Until one has succeeded, nothing is known not to exist.
    pub async fn first_catalog(&self) -> Result<Arc<MetricNames>, Failure> {
        let _ = self
            .listed
            .subscribe()
            .wait_for(|it| it.catalog.is_some() || it.problem.is_some())
            .await;
        self.catalog().ok_or_else(|| self.problem().unwrap_or(Failure::Timeout))
    }
}

async fn follow(
    server: Arc<PrometheusServer>,
    rules: Arc<Rules>,
    listed: watch::Sender<LastListing>,
    doubted: Arc<Notify>,
    suspected: Arc<AtomicBool>,
) {
    let mut failures: u32 = 0;
    loop {
        let began = Instant::now();
        let mut catalog: MetricNames = match list_rules(&server, &rules).await {
            Ok(catalog) => catalog,
            Err(cause) => {
                failures = failures.saturating_add(1);
                let pause: Duration = pause_after(&cause, failures).max(began.elapsed());
                listed.send_modify(|listed| listed.problem = Some(cause));
                sleep(pause).await;
                continue;
            }
        };
        let problem: Option<Failure> = add_queries(&server, &rules, &mut catalog).await;
        if problem.is_some() {
            doubted.notify_one();
        }
        listed.send_replace(LastListing { catalog: Some(Arc::new(catalog)), problem });
        server.shared.status_changed.notify_waiters();
        failures = 0;
        if suspected.swap(false, Ordering::Relaxed) {
            server.check_liveness().await;
        }
        let rest: Duration = (began.elapsed() * REST_FACTOR).clamp(SHORTEST_INTERVAL, INTERVAL);
        sleep(rest).await;
        let _ = timeout(jittered(INTERVAL - rest, 0.8, 1.0), doubted.notified()).await;
    }
}

async fn list_rules(server: &PrometheusServer, rules: &Rules) -> Result<MetricNames, Failure> {
    let mut catalog = MetricNames { reservation: server.reserve(0), ..MetricNames::default() };
    let mut listings: HashMap<&str, Shapes> = HashMap::new();
    for (position, rule) in rules.discovered.iter().enumerate() {
        let query: &str = &rule.series_query;
        if !listings.contains_key(query) {
            listings.insert(query, server.list(query).await?);
        }
        for (cluster, series, keys) in listings.get(query).into_iter().flatten() {
            let Some(metric) = rule.metric_name(series) else { continue };
            let origin: Origin = (position, series.as_str().into());
            let entry =
                |is_namespaced: bool| CatalogEntry { is_namespaced, origin: Some(origin.clone()) };
            if rule.api == Api::External {
                catalog.add(cluster, rule.api, metric, entry(true))?;
                continue;
            }
            for resource in keys.iter().filter_map(|key| rule.mapping.resource(key)) {
                catalog.add(
                    cluster,
                    rule.api,
                    resource.entry(&metric),
                    entry(resource.is_namespaced),
                )?;
            }
        }
        tokio::task::yield_now().await;
    }
    Ok(catalog)
}

/// One query that fails does not keep the others from being listed.
async fn add_queries(
    server: &Arc<PrometheusServer>,
    rules: &Rules,
    catalog: &mut MetricNames,
) -> Option<Failure> {
    let mut problem: Option<Failure> = None;
    for named in &rules.queries {
        let outcome =
            server.evaluate(&named.query, NAMESPACE_LABEL, "").await.and_then(|(vector, _)| {
                for (cluster, namespaces) in &*vector {
                    let mut subjects: Vec<&str> = namespaces
                        .values()
                        .flatten()
                        .filter_map(|it| Some(subject(it)?.0))
                        .collect();
                    subjects.sort_unstable();
                    subjects.dedup();
                    for resource in subjects.into_iter().map(GroupResource::of_path) {
                        let entry =
                            |is_namespaced: bool| CatalogEntry { is_namespaced, origin: None };
                        catalog.add(
                            cluster,
                            Api::Custom,
                            resource.entry(&named.name),
                            entry(resource.is_namespaced),
                        )?;
                        if resource.kind == "Namespace" {
                            catalog.add(cluster, Api::External, named.name.clone(), entry(true))?;
                        }
                    }
                }
                Ok(())
            });
        problem = problem.or(outcome.err());
    }
    problem
}
