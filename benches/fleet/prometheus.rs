//! The cost of 1,000 autoscalers on ten members that have Prometheus and no adapter.

use crate::harness::process::Folder;
use crate::layout::{Layout, Work};
use crate::load::{Measured, Pace, Report, measure};
use crate::subject::Subject;

const LAYOUT: Layout = Layout { members: 10, namespaces: 100, apps: 10, spread: 3 };
const WINDOW_SECONDS: u64 = 45;
const ADAPTER_RULES: &str = "rules:
  - seriesQuery: qps
    resources: {template: <<.Resource>>}
    metricsQuery: sum by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})";

pub async fn run() {
    let (fleet, folder, mut report) = (LAYOUT.start().await, Folder::default(), Report::default());
    fleet.members.iter().for_each(|member| member.world().apis.truncate(1));
    folder.write("adapter.yaml", ADAPTER_RULES);
    for (name, setting) in [
        ("queries", "queries: [{name: qps, query: 'sum by (namespace, pod) (qps)'}]"),
        ("adapterRules", "adapterRules: adapter.yaml"),
    ] {
        let config = format!(
            "apiVersion: fleet-metrics/v1\nprometheus: [{{service: 'm/p:9090', {setting}}}]"
        );
        let subject =
            Subject::start(&fleet, None, &format!("--config={}", folder.write("config", config)))
                .await;
        let probes = LAYOUT.probes(Work::Custom);
        let count_evaluations = async {
            crate::harness::pause(15_000).await;
            let before: u64 = fleet.traffic().metrics_requests;
            crate::harness::pause(WINDOW_SECONDS * 1_000).await;
            (fleet.traffic().metrics_requests - before) as f64
        };
        let (measured, evaluations): (Measured, f64) = tokio::join!(
            measure(&fleet, &subject, &probes, Pace::Autoscaler, [15, WINDOW_SECONDS]),
            count_evaluations
        );
        let refreshes: f64 = (LAYOUT.members as u64 * WINDOW_SECONDS) as f64 / 10.0;
        for (figure, value) in [
            ("CPU (% of one core)", measured.cpu_ms_per_query * measured.per_second / 10.0),
            ("p99 (ms)", measured.p99_ms),
            ("queries to each Prometheus in 10 s", evaluations / refreshes),
            ("peak memory (MiB)", measured.peak_mib),
        ] {
            report.add(&subject, &format!("{name}: {figure}"), value);
        }
    }
}
