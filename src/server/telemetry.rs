//! Our own metrics, in Prometheus' text format. A member's series are worked out at each scrape,
//! so they go when the member does.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use http::{StatusCode, header};
use parking_lot::Mutex;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::App;
use super::encode::respond;
use crate::fleet::report::{ClusterReport, ClusterState};

const BUCKETS: [f64; 12] =
    [0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, f64::INFINITY];
/// The first three serve metrics. The set is fixed, so that no client can add series.
const ROUTES: [&str; 6] = ["resource", "custom", "external", "discovery", "probe", "other"];

#[derive(Clone, Default)]
struct RouteCounts {
    by_code: BTreeMap<u16, u64>,
    by_bucket: [u64; BUCKETS.len()],
    seconds: f64,
    partial: u64,
}

#[derive(Default)]
pub struct Telemetry([Mutex<RouteCounts>; ROUTES.len()]);

impl Telemetry {
    pub fn record(&self, path: &str, response: &Response, took: Duration) {
        let mut segments = path.split('/').skip(1);
        let route: usize = match (segments.next(), segments.next(), segments.nth(1)) {
            (Some("apis"), Some("metrics.k8s.io"), Some(_)) => 0,
            (Some("apis"), Some("custom.metrics.k8s.io"), Some(_)) => 1,
            (Some("apis"), Some("external.metrics.k8s.io"), Some(_)) => 2,
            (Some("apis" | "openapi" | "version"), ..) => 3,
            (Some("healthz" | "livez" | "readyz"), ..) => 4,
            _ => 5,
        };
        let (seconds, mut counts) = (took.as_secs_f64(), self.0[route].lock());
        *counts.by_code.entry(response.status().as_u16()).or_default() += 1;
        counts.by_bucket[BUCKETS.partition_point(|bound| *bound < seconds)] += 1;
        counts.seconds += seconds;
        counts.partial += u64::from(response.headers().contains_key(header::WARNING));
    }
}

/// Label values here are member names and fixed words, none of which needs escaping.
#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Each sample is its suffix and labels, and its value.
    fn family<T: Display>(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, T)>,
    ) {
        let _ = writeln!(
            self.0,
            "# HELP fleet_metrics_{name} {help}\n# TYPE fleet_metrics_{name} {kind}"
        );
        for (rest, value) in samples {
            let _ = writeln!(self.0, "fleet_metrics_{name}{rest} {value}");
        }
    }

    fn requests(&mut self, telemetry: &Telemetry) {
        let routes: Vec<(&str, RouteCounts)> = ROUTES
            .into_iter()
            .zip(&telemetry.0)
            .map(|(route, counts)| (route, counts.lock().clone()))
            .collect();
        let by_code = routes.iter().flat_map(|(route, counts)| {
            counts
                .by_code
                .iter()
                .map(move |(code, count)| (format!("{{route=\"{route}\",code=\"{code}\"}}"), count))
        });
        self.family("requests_total", "counter", "Requests answered.", by_code);
        let mut histogram: Vec<(String, f64)> = Vec::new();
        for (route, counts) in &routes {
            let mut so_far: u64 = 0;
            for (bound, count) in BUCKETS.into_iter().zip(counts.by_bucket) {
                so_far += count;
                histogram.push((
                    format!(
                        "_bucket{{route=\"{route}\",le=\"{}\"}}",
                        bound.to_string().replace("inf", "+Inf")
                    ),
                    so_far as f64,
                ));
            }
            histogram.extend(
                [("_sum", counts.seconds), ("_count", so_far as f64)]
                    .map(|(suffix, value)| (format!("{suffix}{{route=\"{route}\"}}"), value)),
            );
        }
        self.family(
            "request_duration_seconds",
            "histogram",
            "Time until an answer begins.",
            histogram,
        );
        let by_api = |read: fn(&RouteCounts) -> u64| {
            routes[..3]
                .iter()
                .map(move |(route, counts)| (format!("{{route=\"{route}\"}}"), read(counts)))
        };
        self.family(
            "partial_answers_total",
            "counter",
            "Answers with a warning.",
            by_api(|counts| counts.partial),
        );
        let refused = |counts: &RouteCounts| {
            counts.by_code.get(&StatusCode::SERVICE_UNAVAILABLE.as_u16()).copied().unwrap_or(0)
        };
        self.family(
            "refused_answers_total",
            "counter",
            "Answers refused because members were failing.",
            by_api(refused),
        );
    }

    fn members(&mut self, clusters: &[ClusterReport]) {
        let mut gauge = |name: &str, help: &str, read: fn(&ClusterReport) -> Option<f64>| {
            let running = clusters.iter().filter(|cluster| cluster.state != ClusterState::NotReady);
            let labels = |cluster: &ClusterReport| {
                format!("{{member=\"{}\",inventory=\"{}\"}}", cluster.name, cluster.inventory)
            };
            self.family(
                name,
                "gauge",
                help,
                running.filter_map(|cluster| Some((labels(cluster), read(cluster)?))),
            );
        };
        gauge("member_up", "Whether a running member is healthy.", |cluster| {
            Some((cluster.state == ClusterState::Ready).into())
        });
        gauge(
            "member_data_age_seconds",
            "Age of a member's newest metrics; it grows while nobody asks.",
            |cluster| cluster.data_age_seconds,
        );
        gauge("member_latency_seconds", "How long a member's last good answer took.", |cluster| {
            cluster.latency_seconds
        });
        gauge("member_pods", "Pods in a member's index.", |cluster| {
            cluster.pods.map(|count| count as f64)
        });
    }
}

pub async fn serve(State(app): State<Arc<App>>) -> Response {
    let (mut out, report, settings) =
        (Exposition::default(), app.fleet.report(), app.fleet.settings());
    out.requests(&app.telemetry);
    out.members(&report.items);
    let inventories = report.inventories.iter().map(|entry| {
        (format!("{{inventory=\"{}\"}}", entry.name), u8::from(entry.problem.is_none()))
    });
    out.family("inventory_up", "gauge", "Whether an inventory can be read.", inventories);
    let lookup = |(result, count): (&str, &AtomicU64)| {
        (format!("{{result=\"{result}\"}}"), count.load(Ordering::Relaxed))
    };
    out.family(
        "cache_lookups_total",
        "counter",
        "Lookups in members' caches.",
        [("hit", &settings.cache_hits), ("miss", &settings.cache_misses)].map(lookup),
    );
    out.family(
        "cache_entries",
        "gauge",
        "Entries in all members' caches.",
        [(String::new(), settings.cache_entries.load(Ordering::Relaxed))],
    );
    let certificate = app.certificate.borrow().clone();
    let expiry = certificate.cert.first().and_then(|der| {
        Some(X509Certificate::from_der(der).ok()?.1.validity().not_after.timestamp())
    });
    out.family(
        "certificate_expiry_timestamp_seconds",
        "gauge",
        "When the serving certificate expires.",
        expiry.map(|time| (String::new(), time)),
    );
    respond("text/plain; version=0.0.4; charset=utf-8", out.0)
}
