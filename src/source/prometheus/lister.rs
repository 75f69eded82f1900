//! Keeps the catalog of one Prometheus current.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::iter;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::catalog::{MetricNames, NAMESPACE_LABEL};
use super::liveness::ScrapeTimes;
use super::reply::Shapes;
use super::rules::{NamedQuery, Rules};
use super::server::{InstantQuery, PrometheusServer, RequestTurn, Reuse, is_refusal};
use crate::member::api_client::pause_after;
use crate::model::failure::Failure;
use crate::model::text::printable;
use crate::pacing::jittered;

const INTERVAL: Duration = Duration::from_secs(600);
/// The soonest that a query which found nothing brings on another listing.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(10);
/// A listing can be heavy, so the pause after one is at least this many times as long.
const REST_FACTOR: u32 = 50;
const CONCURRENT_REQUESTS: usize = 4;

#[derive(Default)]
pub struct LastListing {
    /// The last one in which Prometheus answered.
    pub catalog: Option<Arc<MetricNames>>,
    pub scrapes: Option<Arc<ScrapeTimes>>,
    /// With the rule or query that it concerns, as the start of a sentence.
    pub problem: Option<(String, Failure)>,
}

/// Its task ends when it is dropped.
pub struct Lister {
    pub server: Arc<PrometheusServer>,
    pub rules: Arc<Rules>,
    pub listed: watch::Sender<LastListing>,
    doubted: Arc<Notify>,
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
        Arc::new(Self { server, rules, listed, doubted, started: Once::new(), stop })
    }

    pub fn start(&self) {
        self.started.call_once(|| {
            let task = follow(
                self.server.clone(),
                self.rules.clone(),
                self.listed.clone(),
                self.doubted.clone(),
            );
            tokio::spawn(self.stop.clone().run_until_cancelled_owned(task));
        });
    }

    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    pub fn catalog(&self) -> Option<Arc<MetricNames>> {
        self.listed.borrow().catalog.clone()
    }

    /// Waits for the first listing. Until one has succeeded, nothing is known not to exist.
    pub async fn first_catalog(&self) -> Result<Arc<MetricNames>, Failure> {
        let mut listings = self.listed.subscribe();
        let listed = listings.wait_for(|it| it.catalog.is_some() || it.problem.is_some()).await;
        let LastListing { catalog, problem, .. } = &*listed.map_err(|_| Failure::Timeout)?;
        catalog.clone().ok_or_else(|| problem.clone().map_or(Failure::Timeout, |(_, cause)| cause))
    }
}

async fn follow(
    server: Arc<PrometheusServer>,
    rules: Arc<Rules>,
    listed: watch::Sender<LastListing>,
    doubted: Arc<Notify>,
) {
    let mut failures: u32 = 0;
    loop {
        let (began, earlier) = (Instant::now(), listed.borrow().catalog.clone());
        let (catalog, scrapes) =
            tokio::join!(list_rules(&server, &rules, earlier), server.scrapes(began));
        let mut catalog: MetricNames = match catalog {
            Ok(catalog) => catalog,
            Err(cause) => {
                failures = failures.saturating_add(1);
                let pause: Duration = pause_after(&cause, failures).max(began.elapsed());
                listed.send_modify(|listed| listed.problem = Some((String::new(), cause)));
                sleep(pause).await;
                continue;
            }
        };
        let mut problem: Option<(String, Failure)> =
            catalog.unlisted.first().map(|(position, cause)| {
                let query: String = printable(&rules.discovered[*position].series_query, 100);
                (format!("the seriesQuery {query}: "), cause.clone())
            });
        let scrapes: Option<Arc<ScrapeTimes>> = scrapes.ok().map(Arc::new);
        // One query that fails does not keep the others from being listed.
        for named in &rules.queries {
            let failure: Option<Failure> =
                add_query(&server, named, scrapes.as_deref(), &mut catalog).await.err();
            problem =
                problem.or(failure.map(|cause| (format!("the query {}: ", named.name), cause)));
        }
        // What is wrong in itself will be refused again.
        if problem.as_ref().is_some_and(|(_, cause)| !cause.has_code(400)) {
            doubted.notify_one();
        }
        listed.send_replace(LastListing { catalog: Some(Arc::new(catalog)), scrapes, problem });
        server.shared.status_changed.notify_waiters();
        failures = 0;
        let rest: Duration = (began.elapsed() * REST_FACTOR).clamp(SHORTEST_INTERVAL, INTERVAL);
        sleep(rest).await;
        let _ = timeout(jittered(INTERVAL - rest, 0.8, 1.0), doubted.notified()).await;
    }
}

/// A rule that cannot be listed keeps its `earlier` metrics. It is an error only if Prometheus
/// answers for none.
async fn list_rules(
    server: &PrometheusServer,
    rules: &Rules,
    earlier: Option<Arc<MetricNames>>,
) -> Result<MetricNames, Failure> {
    let queries: BTreeSet<&str> = rules.discovered.iter().map(|rule| &*rule.series_query).collect();
    let requests: Vec<_> =
        queries.into_iter().map(async |query| (query, server.list(query).await)).collect();
    let listings: HashMap<&str, Result<Shapes, Failure>> =
        iter(requests).buffer_unordered(CONCURRENT_REQUESTS).collect().await;
    let outages: Option<Vec<&Failure>> =
        listings.values().map(|it| it.as_ref().err().filter(|it| !is_refusal(it))).collect();
    if let Some([cause, ..]) = outages.as_deref() {
        return Err((*cause).clone());
    }
    let mut catalog = MetricNames::new(server.endpoint.reserve(0));
    for (position, rule) in rules.discovered.iter().enumerate() {
        match &listings[&*rule.series_query] {
            Ok(shapes) => catalog.add_rule(position, rule, shapes)?,
            Err(cause) => {
                catalog.unlisted.push((position, cause.clone()));
                earlier.iter().try_for_each(|it| catalog.keep_rule(position, rule.api, it))?;
            }
        }
        tokio::task::yield_now().await;
    }
    Ok(catalog)
}

async fn add_query(
    server: &Arc<PrometheusServer>,
    named: &NamedQuery,
    scrapes: Option<&ScrapeTimes>,
    catalog: &mut MetricNames,
) -> Result<(), Failure> {
    let is_for_each: bool =
        named.traits.is_parsed && !named.traits.is_by_member && !named.is_fleet_wide;
    let clusters = scrapes.filter(|_| is_for_each).into_iter().flat_map(|it| it.parts.keys());
    let mut members: Vec<Option<String>> =
        clusters.filter(|it| !it.is_empty()).cloned().map(Some).collect();
    members.resize(members.len().max(1), None);
    for member in members {
        let query = InstantQuery {
            text: named.query.clone(),
            member: member.clone(),
            time: None,
            split_by: NAMESPACE_LABEL.to_owned(),
            is_witness: !named.traits.invents_series,
        };
        for (cluster, results) in
            &*server.evaluate(query, Reuse::WhileFresh(None), RequestTurn::default()).await?.vector
        {
            let cluster: &str =
                if named.is_fleet_wide { "" } else { member.as_ref().unwrap_or(cluster) };
            catalog.add_query(cluster, &named.name, results)?;
        }
    }
    Ok(())
}
