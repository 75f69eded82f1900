//! Our own metrics. A member's series are worked out at each scrape, so they go when it does.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::response::Response;
use http::{StatusCode, header};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeLabelSet, MetricEncoder, prometheus_text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::checkpoint::CheckpointStatus;
use crate::cluster::status::{self, ClusterReport, ClusterState, FleetReport};
use crate::member::context::Pools;
use crate::model::quota::Pool;
use crate::query::Fleet;

const BUCKETS: [f64; 11] = [0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];
/// The sets are fixed, so that no client can add series.
const METRIC_ROUTES: [&str; 3] = ["resource", "custom", "external"];
const OTHER_ROUTES: [&str; 3] = ["discovery", "probe", "other"];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RouteLabel {
    route: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RouteAndCode {
    route: &'static str,
    code: u16,
}

pub struct Telemetry {
    registry: Registry,
    requests: Family<RouteAndCode, Counter>,
    durations: Family<RouteLabel, Histogram>,
    partial: Family<RouteLabel, Counter>,
    refused: Family<RouteLabel, Counter>,
}

impl Telemetry {
    pub fn new(fleet: Arc<Fleet>, certificate: watch::Receiver<Arc<CertifiedKey>>) -> Self {
        let mut telemetry = Self {
            registry: Registry::with_prefix("fleet_metrics"),
            requests: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            partial: Family::default(),
            refused: Family::default(),
        };
        let Self { registry, requests, durations, partial, refused } = &mut telemetry;
        registry.register("requests", "Requests answered", requests.clone());
        registry.register(
            "request_duration_seconds",
            "Time until an answer begins",
            durations.clone(),
        );
        registry.register("partial_answers", "Answers with a warning", partial.clone());
        registry.register(
            "refused_answers",
            "Answers refused because members were failing",
            refused.clone(),
        );
        registry.register_collector(Box::new(Current { fleet, certificate }));
        // A series that begins at zero lets `rate` see its first step.
        for route in METRIC_ROUTES.map(|route| RouteLabel { route }) {
            partial.get_or_create_owned(&route);
            refused.get_or_create_owned(&route);
        }
        for route in METRIC_ROUTES.into_iter().chain(OTHER_ROUTES) {
            durations.get_or_create_owned(&RouteLabel { route });
        }
        telemetry
    }

    pub fn record(&self, path: &str, response: &Response, took: Duration) {
        let mut segments = path.split('/').skip(1);
        let route: &'static str = match (segments.next(), segments.next(), segments.nth(1)) {
            (Some("apis"), Some("metrics.k8s.io"), Some(_)) => "resource",
            (Some("apis"), Some("custom.metrics.k8s.io"), Some(_)) => "custom",
            (Some("apis"), Some("external.metrics.k8s.io"), Some(_)) => "external",
            (Some("apis" | "openapi" | "version"), ..) => "discovery",
            (Some("healthz" | "livez" | "readyz"), ..) => "probe",
            _ => "other",
        };
        self.requests
            .get_or_create(&RouteAndCode { route, code: response.status().as_u16() })
            .inc();
        self.durations.get_or_create(&RouteLabel { route }).observe(took.as_secs_f64());
        let troubled: Option<&Family<RouteLabel, Counter>> = match response.status() {
            StatusCode::SERVICE_UNAVAILABLE => Some(&self.refused),
            _ => response.headers().contains_key(header::WARNING).then_some(&self.partial),
        };
        if let Some(counter) = troubled.and_then(|family| family.get(&RouteLabel { route })) {
            counter.inc();
        }
    }

    /// In Prometheus' text format.
    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a `String` cannot fail.
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}

/// The metrics that are read off the fleet at each scrape.
struct Current {
    fleet: Arc<Fleet>,
    certificate: watch::Receiver<Arc<CertifiedKey>>,
}

impl fmt::Debug for Current {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Current")
    }
}

/// Label values here are member names and fixed words, none of which needs escaping.
type Labelled<'a> = (Vec<(&'static str, &'a str)>, f64);

fn gauge<'a>(
    encoder: &mut DescriptorEncoder<'_>,
    [name, help]: [&str; 2],
    samples: impl IntoIterator<Item = Labelled<'a>>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    // A whole number is written without a fraction.
    let write = |series: &mut MetricEncoder<'_>, value: f64| match value.fract() {
        0.0 => series.encode_gauge(&(value as i64)),
        _ => series.encode_gauge(&value),
    };
    samples.into_iter().try_for_each(|(labels, value)| match labels.is_empty() {
        true => write(&mut family, value),
        false => write(&mut family.encode_family(&labels)?, value),
    })
}

fn counter(
    encoder: &mut DescriptorEncoder<'_>,
    [name, help]: [&str; 2],
    count: u64,
) -> fmt::Result {
    let mut series = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
    series.encode_counter::<RouteLabel, _, u64>(&count, None)
}

impl Collector for Current {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let FleetReport { items, inventories, checkpoint, config_problem } =
            status::report(&self.fleet.clusters);
        let mut of_members = |name: &str, help: &str, read: fn(&ClusterReport) -> Option<f64>| {
            let running = items.iter().filter(|cluster| cluster.state.is_running());
            let samples = running.filter_map(|it| {
                Some((vec![("member", &*it.name), ("inventory", &*it.inventory)], read(it)?))
            });
            gauge(&mut encoder, [name, help], samples)
        };
        of_members("member_up", "Whether a running member is healthy.", |cluster| {
            Some((cluster.state == ClusterState::Ready).into())
        })?;
        of_members(
            "member_data_age_seconds",
            "Age of a member's newest metrics; it grows while nobody asks.",
            |cluster| cluster.data_age_seconds,
        )?;
        of_members("member_latency_seconds", "How long a member's last good answer took.", |it| {
            it.latency_seconds
        })?;
        of_members("member_pods", "Pods in a member's index.", |it| {
            it.pods.map(|count| count as f64)
        })?;
        let readable = inventories
            .iter()
            .map(|it| (vec![("inventory", &*it.name)], it.problem.is_none().into()));
        gauge(&mut encoder, ["inventory_up", "Whether an inventory can be read."], readable)?;

        let counters = &self.fleet.clusters.shared;
        let entries: f64 = counters.cache_entries.load(Ordering::Relaxed) as f64;
        gauge(
            &mut encoder,
            ["cache_entries", "Entries in all members' caches."],
            [(vec![], entries)],
        )?;
        let Pools { members, queries, history, last_known } = &counters.memory;
        let pools = [
            ("members", members),
            ("queries", queries),
            ("history", history),
            ("last_known", last_known),
        ];
        let [used, limits] =
            [|it: &Pool| it.used(), |it: &Pool| it.limit].map(|read: fn(&Pool) -> usize| {
                pools.map(|(name, pool)| (vec![("for", name)], read(pool) as f64))
            });
        gauge(&mut encoder, ["memory_used_bytes", "What counts against --memory-limit."], used)?;
        gauge(&mut encoder, ["memory_limit_bytes", "Each part of --memory-limit."], limits)?;
        let mut lookups = encoder.encode_descriptor(
            "cache_lookups",
            "Lookups in members' caches.",
            None,
            MetricType::Counter,
        )?;
        for (result, count) in [("hit", &counters.cache_hits), ("miss", &counters.cache_misses)] {
            let count: u64 = count.load(Ordering::Relaxed);
            lookups
                .encode_family(&[("result", result)])?
                .encode_counter::<RouteLabel, _, u64>(&count, None)?;
        }

        let help: &str = "Answers that held an estimate for a member or a pod that cannot be read.";
        counter(
            &mut encoder,
            ["estimated_answers", help],
            self.fleet.estimates.load(Ordering::Relaxed),
        )?;
        let help: &str = "Whether the config file was refused, and the last good one is used.";
        gauge(&mut encoder, ["config_refused", help], [(vec![], config_problem.is_some().into())])?;
        let CheckpointStatus { problem, written_bytes } = checkpoint.unwrap_or_default();
        let help: &str = "Whether the checkpoint cannot be read or written.";
        gauge(&mut encoder, ["checkpoint_failing", help], [(vec![], problem.is_some().into())])?;
        let help: &str = "What this replica has written to the checkpoint.";
        counter(&mut encoder, ["checkpoint_written_bytes", help], written_bytes)?;

        let certificate: Arc<CertifiedKey> = self.certificate.borrow().clone();
        let expiry: Option<i64> = certificate.cert.first().and_then(|der| {
            Some(X509Certificate::from_der(der).ok()?.1.validity().not_after.timestamp())
        });
        gauge(
            &mut encoder,
            ["certificate_expiry_timestamp_seconds", "When the serving certificate expires."],
            expiry.map(|time| (vec![], time as f64)),
        )
    }
}
