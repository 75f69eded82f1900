//! The standard fleet: 102 members of 2,000 pods.

use std::time::{Duration, Instant};

use crate::floor;
use crate::harness::pause;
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
    let mut floors: Vec<(Subject, Probe, &str)> = Vec::new();
    for (work, name) in WORKS {
        let probe: Probe = STANDARD.probes(work).swap_remove(0);
        floors.push((floor::start(&fleet, &ours, &probe).await, probe, name));
    }
    drop(ours);
    for (floor, probe, name) in floors {
        let paced: Measured =
            measure(&fleet, &floor, &vec![probe.clone(); 300], Pace::Autoscaler, [1, 15]).await;
        report.add(
            &floor,
            &format!("floor: p99 latency at 20 a second, {name} (ms)"),
            paced.p99_ms,
        );
        let measured: Measured = measure(&fleet, &floor, &[probe], Pace::FlatOut, [1, 5]).await;
        report.add(
            &floor,
            &format!("floor: CPU per constant body, {name} (ms)"),
            measured.cpu_ms_per_query,
        );
    }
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

pub async fn quick(other_build: Option<&str>) {
    let fleet: Fleet = STANDARD.start().await;
    let subject = Subject { is_ours: true, ..Subject::start(&fleet, other_build, "").await };
    for (work, name) in WORKS {
        let measured: Measured =
            measure(&fleet, &subject, &STANDARD.probes(work), Pace::FlatOut, [20, 9]).await;
        println!(
            "{name}: {:.3} ms of CPU, {:.0} MiB",
            measured.cpu_ms_per_query, measured.peak_mib
        );
    }
}

/// Each autoscaler asks every 15 s: all 6,800 of them, and then 300 that share no namespace.
pub async fn paced(other_build: Option<&str>) {
    let fleet: Fleet = STANDARD.start().await;
    for ((work, name), autoscalers) in [(WORKS[0], 6_800), (WORKS[1], 6_800), (WORKS[0], 300)] {
        let subject = Subject { is_ours: true, ..Subject::start(&fleet, other_build, "").await };
        let probes: &[Probe] = &STANDARD.probes(work)[..autoscalers];
        let measured: Measured =
            measure(&fleet, &subject, probes, Pace::Autoscaler, [31, 30]).await;
        println!(
            "{autoscalers} x {name}: {:.3} ms of CPU, p99 {:.1} ms, {:.3} requests, {:.0} bytes, {:.0} MiB, {} flagged from cold",
            measured.cpu_ms_per_query,
            measured.p99_ms,
            measured.requests_per_query,
            measured.bytes_per_query,
            measured.peak_mib,
            measured.flagged_in_warm_up
        );
    }
}

/// Returns the figures of autoscaler queries at saturation.
async fn common(fleet: &Fleet, subject: &Subject, report: &mut Report) -> Measured {
    report.add(subject, "CPU from start to whole answers (s)", subject.usage().cpu().as_secs_f64());
    whole_list(fleet, subject, report).await;
    for (work, name) in WORKS {
        // 300 autoscalers make 20 queries a second. Each is in a namespace of its own.
        let measured: Measured =
            measure(fleet, subject, &STANDARD.probes(work)[..300], Pace::Autoscaler, [16, 30])
                .await;
        report.add(subject, &format!("p99 latency at 20 a second, {name} (ms)"), measured.p99_ms);
    }
    let mut saturated: Vec<Measured> = Vec::new();
    for (work, name) in WORKS {
        let probes: Vec<Probe> = STANDARD.probes(work);
        if subject.is_ours {
            let paced: Measured =
                measure(fleet, subject, &probes, Pace::Autoscaler, [22, 27]).await;
            report.add(
                subject,
                &format!("requests to members per {name}"),
                paced.requests_per_query,
            );
        }
        let measured: Measured = measure(fleet, subject, &probes, Pace::FlatOut, [2, 18]).await;
        if !subject.is_ours {
            // The peer cannot keep the pace, and asks its members the same at any pace.
            report.add(
                subject,
                &format!("requests to members per {name}"),
                measured.requests_per_query,
            );
        }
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
