//! What one member, or one caller, can make the server take, and what the others notice of it.

use std::time::Duration;

use fleet_metrics::client::kubeconfig;
use fleet_metrics::sim::Reach;
use futures_util::future::join_all;

use crate::harness::pressure::{bloated, long_selector, paced};
use crate::harness::process::fleet_metrics;
use crate::harness::{CUSTOM, METRICS, pause};
use crate::layout::{Fleet, Layout, Probe, STANDARD, Work, app_labels, namespace_name, pod};
use crate::load::{Measured, Pace, Report, measure};
use crate::subject::Subject;

const WARM_UP: u64 = 15;

#[derive(Clone, Copy)]
enum Trouble {
    Replies {
        is_gzipped: bool,
    },
    Selectors,
    /// With this query string.
    Lists(&'static str),
    Totals,
}

const TROUBLES: [(&str, Trouble, u64); 6] = [
    ("replies of 100 MiB", Trouble::Replies { is_gzipped: false }, 30),
    ("the same in gzip", Trouble::Replies { is_gzipped: true }, 30),
    ("selectors of 14 KiB", Trouble::Selectors, 60),
    ("three lists of all pods", Trouble::Lists(""), 30),
    ("the same with groupBy=name", Trouble::Lists("?groupBy=name"), 30),
    ("endless totals", Trouble::Totals, 30),
];

/// Runs until it is dropped.
async fn make(trouble: Trouble, fleet: &Fleet, subject: &Subject) {
    let pods: String = format!("{CUSTOM}/namespaces/{}/pods/%2A", namespace_name(0));
    let ask = async |path: String| subject.server.get(&path).await.code;
    match trouble {
        Trouble::Replies { is_gzipped } => {
            fleet.members[0].fail(bloated(100 << 20, is_gzipped), Reach::Containing("/big"));
        }
        Trouble::Totals => {
            for number in 0..2_000 {
                let name: String = format!("pod-{number}");
                let mut workload = pod("crowd", &name, app_labels(0));
                workload.metrics.retain(|_| number == 0);
                fleet.members[0].world().put_pod("crowd", &name, workload);
            }
        }
        Trouble::Selectors | Trouble::Lists(_) => {}
    }
    pause(WARM_UP * 1_000).await;
    for round in 0_u64.. {
        match trouble {
            Trouble::Replies { .. } => {
                join_all((0..30).map(|number| ask(format!("{pods}/big{number}")))).await;
                pause(1_000).await;
            }
            Trouble::Selectors => {
                let path =
                    |number| format!("{pods}/qps?metricLabelSelector={}", long_selector(number));
                paced(200, Duration::from_secs(90), async |number| ask(path(number)).await).await;
            }
            Trouble::Lists(query) => {
                let codes = join_all((0..3).map(|_| ask(format!("{METRICS}/pods{query}")))).await;
                assert_eq!(codes, [200; 3]);
                pause(1_000).await;
            }
            Trouble::Totals => {
                let selector = format!("metricLabelSelector=fleet-metrics/cluster!=x{round}");
                let path = format!("{CUSTOM}/namespaces/crowd/metrics/fleet-total:qps?{selector}");
                assert_eq!(ask(path).await, 200);
            }
        }
    }
}

pub async fn run() {
    let (fleet, mut report): (Fleet, Report) = (STANDARD.start().await, Report::default());
    // The first three members are those of the first namespace, which makes the trouble.
    let is_elsewhere =
        |(at, _): &(usize, Probe)| STANDARD.homes(at % STANDARD.namespaces).all(|it| it > 2);
    let all = STANDARD.probes(Work::Custom).into_iter().enumerate();
    let others: Vec<Probe> = all.filter(is_elsewhere).map(|it| it.1).collect();
    for (name, trouble, seconds) in TROUBLES {
        let subject = Subject::start(&fleet, None, "").await;
        // It fails on any answer to the others that is not whole and right.
        let measured: Measured = tokio::select! {
            () = make(trouble, &fleet, &subject) => unreachable!("the trouble runs until it is dropped"),
            measured = measure(&fleet, &subject, &others, Pace::Autoscaler, [WARM_UP, seconds]) => measured,
        };
        report.add(&subject, &format!("{name}: peak memory (MiB)"), measured.peak_mib);
        report.add(&subject, &format!("{name}: p99 of the others (ms)"), measured.p99_ms);
        fleet.members[0].recover();
    }
    drop(fleet);
    top(&mut report).await;
}

/// `top pods -A` over 500,000 pods, each time against a new server.
async fn top(report: &mut Report) {
    let fleet: Fleet = Layout { members: 25, namespaces: 1_667, ..STANDARD }.start().await;
    for output in ["", " -o wide"] {
        let subject = Subject::start(&fleet, None, "").await;
        let server = &subject.server;
        let file: String =
            server.folder.write("own", kubeconfig::render([("own", &server.caller.access)]));
        let (code, printed) =
            fleet_metrics(&format!("top pods -A --kubeconfig={file}{output}")).await;
        assert!(
            code == 0 && printed.contains("(total) 500100") && !printed.contains("Warning"),
            "{printed:.500}"
        );
        report.add(
            &subject,
            &format!("top pods -A{output}: peak memory (MiB)"),
            subject.usage().take_peak(),
        );
    }
}
