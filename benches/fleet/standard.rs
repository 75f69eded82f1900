//! The standard fleet away from the autoscalers' pace: its start, whole lists, and saturation.

use std::time::{Duration, Instant};

use fleet_metrics::sim::world::SimSeries;

use crate::harness::{CUSTOM, pause};
use crate::layout::{Fleet, Probe, STANDARD, Work, namespace_name, pod_name};
use crate::load::{Measured, Pace, Report, drive, measure, milliseconds};
use crate::subject::{Subject, UNLIMITED};

const WORKS: [(Work, &str); 2] =
    [(Work::Usage, "autoscaler query"), (Work::Custom, "custom pod metric")];
const LIVE_CPU: &str = "CPU per autoscaler query, asking members live (ms)";

pub async fn run(peer: Option<&str>) {
    let (fleet, mut report) = (STANDARD.start().await, Report::default());
    let ours = Subject::start(&fleet, None, "").await;
    common(&fleet, &ours, &mut report).await;
    report.add(
        &ours,
        "longest time for a changed value to appear (s)",
        freshness(&fleet, &ours).await.as_secs_f64(),
    );
    drop(ours);
    discovery(&fleet, &mut report).await;
    let live = Subject::start(&fleet, None, &format!("--max-age=0 {UNLIMITED}")).await;
    report.add(
        &live,
        LIVE_CPU,
        measure(&fleet, &live, &STANDARD.probes(Work::Usage), Pace::FlatOut, [2, 10])
            .await
            .cpu_ms_per_query,
    );
    drop(live);
    if peer.is_some() {
        let peer = Subject::start(&fleet, peer, "").await;
        let saturated: Measured = common(&fleet, &peer, &mut report).await;
        report.add(&peer, LIVE_CPU, saturated.cpu_ms_per_query);
    }
}

/// Returns the figures of autoscaler queries at saturation.
async fn common(fleet: &Fleet, subject: &Subject, report: &mut Report) -> Measured {
    report.add(subject, "CPU from start to whole answers (s)", subject.usage().cpu().as_secs_f64());
    whole_list(fleet, subject, report).await;
    let mut saturated: Vec<Measured> = Vec::new();
    for (work, name) in WORKS {
        let probes: Vec<Probe> = STANDARD.probes(work);
        let measured: Measured = measure(
            fleet,
            subject,
            &probes,
            Pace::FlatOut,
            [if subject.is_ours { 20 } else { 2 }, 10],
        )
        .await;
        report.add(
            subject,
            &format!("CPU per {name} at saturation (ms)"),
            measured.cpu_ms_per_query,
        );
        report.add(subject, &format!("rate of that, {name} (a second)"), measured.per_second);
        report.add(
            subject,
            &format!("resident memory under that load, {name} (MiB)"),
            measured.peak_mib,
        );
        saturated.push(measured);
    }
    saturated[0]
}

pub async fn whole_list(fleet: &Fleet, subject: &Subject, report: &mut Report) {
    let probe: Probe = fleet.layout.whole_list();
    subject.usage().take_peak();
    let cpu: Duration = subject.usage().cpu();
    let waited: Duration = subject.time(&probe).await;
    report.add(
        subject,
        "whole list from cold: CPU (ms)",
        milliseconds(subject.usage().cpu() - cpu),
    );
    report.add(subject, "whole list from cold: waiting (ms)", milliseconds(waited));
    report.add(subject, "whole list from cold: peak memory (MiB)", subject.usage().take_peak());
}

/// Changes one pod in each of many namespaces, at staggered times, while its query is polled.
async fn freshness(fleet: &Fleet, subject: &Subject) -> Duration {
    let probes: Vec<Probe> = STANDARD.probes(Work::Usage);
    let trial = async |namespace: usize| {
        pause(2_000 + 250 * namespace as u64).await;
        let member: usize = STANDARD.homes(namespace).next().unwrap();
        let change = |by: i64| {
            let mut world = fleet.members[member].world();
            let pod = world.pod_mut(&namespace_name(namespace), &pod_name(0, member, 0)).unwrap();
            pod.cpu_nanos = pod.cpu_nanos.saturating_add_signed(by);
        };
        change(1);
        let changed = Instant::now();
        while probes[namespace].tally(&subject.ask(&probes[namespace]).await).changed == 0 {
            pause(20).await;
        }
        change(-1);
        changed.elapsed()
    };
    tokio::select! {
        () = drive(&probes[..40], Pace::FlatOut, async |probe| {
            subject.ask(probe).await;
            pause(500).await;
        }) => unreachable!("the load runs until it is dropped"),
        delays = futures_util::future::join_all((0..40).map(trial)) => delays.into_iter().max().unwrap(),
    }
}

async fn discovery(fleet: &Fleet, report: &mut Report) {
    for name in 0..10_000 {
        let key: String = format!("shop/services/web/metric_{name}");
        fleet.members[0].world().series.push(SimSeries {
            key,
            labels: Default::default(),
            thousandths: 1,
        });
    }
    let subject = Subject::start(fleet, None, "").await;
    assert!(subject.server.get(CUSTOM).await.text().contains("services/metric_9999"));
    let before: Duration = subject.usage().cpu();
    for _ in 0..200 {
        subject.server.get(CUSTOM).await;
    }
    let each: f64 = milliseconds(subject.usage().cpu() - before) / 200.0;
    report.add(&subject, "CPU for discovery of 10,000 names (ms)", each);
    fleet.members[0].world().series.clear();
}
