//! The standard fleet with each autoscaler on a total, and what the checkpoint then writes.

use std::cell::Cell;
use std::time::Duration;

use fleet_metrics::model::quantity::Quantity;

use crate::harness::{CUSTOM, pause};
use crate::layout::{Fleet, Probe, STANDARD, Work, namespace_name, pod_name};
use crate::load::{Pace, Report, drive, milliseconds};
use crate::subject::Subject;

const MINUTES: u32 = 2;

/// The total CPU of the pods that `probe` lists.
pub fn as_total(probe: Probe) -> Probe {
    let (_, scope) = probe.path.split_once("/namespaces/").unwrap();
    let (namespace, selector) = scope.split_once("/pods?labelSelector").unwrap();
    let path = format!(
        "{CUSTOM}/namespaces/{namespace}/metrics/fleet-total:cpu?metricLabelSelector{selector}"
    );
    Probe { path, is_json: true, ..probe }
}

pub async fn run() {
    let (fleet, mut report): (Fleet, Report) = (STANDARD.start().await, Report::default());
    let subject = Subject::start(&fleet, None, "").await;
    let probes: Vec<Probe> = STANDARD.probes(Work::Usage).into_iter().map(as_total).collect();
    // The first query's load swings, so that the checkpoint is written each minute.
    let swing = |minute: u32| {
        let mut world = fleet.members[0].world();
        world.pod_mut(&namespace_name(0), &pod_name(0, 0, 0)).unwrap().cpu_nanos =
            10_000_000_000 << minute;
    };
    let (queries, is_warm) = (Cell::new(0_u32), Cell::new(false));
    let load = drive(&probes[1..], Pace::Autoscaler, async |probe| {
        let answer = subject.ask(probe).await;
        if is_warm.get() {
            let value = answer.json()["items"][0]["value"].as_str().unwrap().parse::<Quantity>();
            assert_eq!(
                (value.unwrap().nanos(), answer.warnings()),
                (probe.total.into(), String::new()),
                "{}",
                probe.path
            );
            queries.set(queries.get() + 1);
        }
    });
    let written = async || subject.server.gauge("checkpoint_written_bytes_total").await as f64;
    let observe = async {
        subject.ask(&probes[0]).await;
        pause(75_000).await;
        is_warm.set(true);
        let (cpu, before): (Duration, f64) = (subject.usage().cpu(), written().await);
        for step in 0..4 * MINUTES {
            swing(step);
            subject.ask(&probes[0]).await;
            pause(15_000).await;
        }
        let cpu: f64 = milliseconds(subject.usage().cpu() - cpu);
        report.add(&subject, "CPU for a query (ms)", cpu / f64::from(queries.get()));
        report.add(&subject, "peak memory (MiB)", subject.usage().take_peak());
        let kibibytes: f64 = (written().await - before) / 1024.0;
        report.add(
            &subject,
            "checkpoint written in a minute (KiB)",
            kibibytes / f64::from(MINUTES),
        );
    };
    tokio::select! {
        () = load => unreachable!("the load runs until it is dropped"),
        () = observe => {}
    }
}
