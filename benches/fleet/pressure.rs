//! The memory that one member, or one namespace, can make the server take.

use std::time::Duration;

use fleet_metrics::sim::Reach;
use futures_util::future::join_all;

use crate::harness::pressure::{bloated, long_selector, paced};
use crate::harness::{CUSTOM, pause};
use crate::layout::{Fleet, Probe, STANDARD, Work, namespace_name};
use crate::load::{Measured, Pace, Report, measure};
use crate::subject::Subject;

const SECONDS: u64 = 30;

pub async fn run() {
    let (fleet, mut report): (Fleet, Report) = (STANDARD.start().await, Report::default());
    // The first three members are those of the first namespace, which makes the trouble.
    let is_elsewhere =
        |(at, _): &(usize, Probe)| STANDARD.homes(at % STANDARD.namespaces).all(|it| it > 2);
    let others: Vec<Probe> = STANDARD
        .probes(Work::Custom)
        .into_iter()
        .enumerate()
        .filter(is_elsewhere)
        .map(|it| it.1)
        .collect();
    let pods: String = format!("{CUSTOM}/namespaces/{}/pods/%2A", namespace_name(0));
    for name in ["replies of 100 MiB", "the same in gzip", "selectors of 14 KiB"] {
        let subject = Subject::start(&fleet, None, "").await;
        let ask = async |path: String| drop(subject.server.get(&path).await);
        if !name.starts_with("selectors") {
            fleet.members[0]
                .fail(bloated(100 << 20, name.ends_with("gzip")), Reach::Containing("/big"));
        }
        let trouble = async {
            pause(15_000).await;
            if name.starts_with("selectors") {
                let path = |number: usize| {
                    format!("{pods}/qps?metricLabelSelector={}", long_selector(number))
                };
                paced(200, Duration::from_secs(2 * SECONDS), async |number| {
                    ask(path(number)).await
                })
                .await;
            }
            loop {
                join_all((0..30).map(|number| ask(format!("{pods}/big{number}")))).await;
                pause(1_000).await;
            }
        };
        let window: u64 = if name.starts_with("selectors") { 2 * SECONDS - 1 } else { SECONDS };
        // It fails on any answer to the others that is not whole and right.
        let measured: Measured = tokio::select! {
            () = trouble => unreachable!("the trouble runs until it is dropped"),
            measured = measure(&fleet, &subject, &others, Pace::Autoscaler, [15, window]) => measured,
        };
        report.add(&subject, &format!("{name}: peak memory (MiB)"), measured.peak_mib);
        report.add(&subject, &format!("{name}: p99 of the others (ms)"), measured.p99_ms);
        fleet.members[0].recover();
    }
}
