//! Millions of pods, awkward shapes, and a soak.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use http::Request;

use crate::harness::pause;
use crate::layout::{
    Fleet, Layout, Probe, REPLICAS, STANDARD, Work, app_labels, namespace_name, pod, pod_name,
};
use crate::load::{Measured, Pace, Report, drive, measure, p99};
use crate::standard::whole_list;
use crate::subject::{Subject, headers};

pub async fn large() {
    let layout = Layout { members: 100, namespaces: 6_667, ..STANDARD };
    let (fleet, mut report) = (layout.start().await, Report::default());
    let ours = Subject::start(&fleet, None, "").await;
    report.add(&ours, "CPU from start to whole answers (s)", ours.usage().cpu().as_secs_f64());
    report.add(&ours, "peak memory until then (MiB)", ours.usage().take_peak());
    whole_list(&fleet, &ours, &mut report).await;

    let probes: Vec<Probe> = layout.probes(Work::Usage);
    let measured: Measured = measure(&fleet, &ours, &probes, Pace::FlatOut, [30, 27]).await;
    report.add(&ours, "CPU per autoscaler query at saturation (ms)", measured.cpu_ms_per_query);
    report.add(&ours, "answers flagged while the cache filled", measured.flagged_in_warm_up as f64);
    report.add(&ours, "rate of that (a second)", measured.per_second);
    report.add(&ours, "resident memory under that load (MiB)", measured.peak_mib);

    let list: Probe = layout.whole_list();
    let (answer, queries, health) = beside(&ours, &probes[0], ours.ask(&list)).await;
    assert!(list.is_answered_by(&answer));
    report.add(&ours, "beside a whole list: p99 of an autoscaler query (ms)", queries);
    report.add(&ours, "beside a whole list: p99 of /readyz (ms)", health);
    report.add(&ours, "beside a whole list: peak memory (MiB)", ours.usage().take_peak());

    // On a connection of its own, as the unread answer would fill this one's window.
    let reader = ours.aggregator.with_certificate(&fleet.control_plane.front_proxy);
    let request = headers(false)
        .into_iter()
        .fold(Request::get(&list.path), |request, (name, value)| request.header(name, value));
    let unread = reader.client.send(request.body(Default::default()).unwrap()).await.unwrap();
    let before: f64 = ours.usage().resident();
    let ((), queries, _) = beside(&ours, &probes[0], pause(12_000)).await;
    report.add(&ours, "beside a reader that has stopped: p99 of a query (ms)", queries);
    report.add(
        &ours,
        "beside a reader that has stopped: growth of memory (MiB)",
        ours.usage().take_peak() - before,
    );
    drop(unread);
}

/// Ten million pods. The autoscalers of all of them would need more cores than the figures' machine has.
pub async fn largest() {
    let layout = Layout { members: 500, namespaces: 33_334, ..STANDARD };
    let (fleet, mut report) = (layout.start().await, Report::default());
    let began = Instant::now();
    let ours = Subject::start(&fleet, None, "--memory-limit=4Gi").await;
    report.add(&ours, "time from start to whole answers (s)", began.elapsed().as_secs_f64());
    report.add(&ours, "CPU from start to whole answers (s)", ours.usage().cpu().as_secs_f64());
    for autoscalers in [6_800, 17_000, 34_000, 68_000] {
        let probes: Vec<Probe> =
            Layout { namespaces: autoscalers / layout.apps, ..layout }.probes(Work::Usage);
        let measured: Measured = measure(&fleet, &ours, &probes, Pace::Autoscaler, [30, 27]).await;
        for (figure, value) in [
            ("queries a second", measured.per_second),
            ("CPU for a query (ms)", measured.cpu_ms_per_query),
            ("p99 (ms)", measured.p99_ms),
            ("peak memory (MiB)", measured.peak_mib),
            ("flagged answers from cold", measured.flagged_in_warm_up as f64),
        ] {
            report.add(&ours, &format!("{autoscalers} autoscalers: {figure}"), value);
        }
    }
}

/// Runs `task`, and meanwhile times a query and the readiness probe. Returns their p99.
async fn beside<T>(
    subject: &Subject,
    probe: &Probe,
    task: impl Future<Output = T>,
) -> (T, f64, f64) {
    let (queries, health): (RefCell<Vec<Duration>>, RefCell<Vec<Duration>>) = Default::default();
    let poll = async {
        loop {
            let took: Duration = subject.time(probe).await;
            queries.borrow_mut().push(took);
            let began = Instant::now();
            assert_eq!(subject.server.get("/readyz").await.code, 200);
            health.borrow_mut().push(began.elapsed());
            pause(10).await;
        }
    };
    tokio::select! {
        () = poll => unreachable!("polling runs until it is dropped"),
        output = task => (output, p99(queries.take()), p99(health.take())),
    }
}

pub async fn shapes(peer: Option<&str>) {
    for (name, layout, autoscalers) in [
        (
            "one autoscaler per namespace",
            Layout { members: 18, namespaces: 300, apps: 1, spread: 3 },
            300,
        ),
        ("10 pods of 50,000", Layout { members: 1, namespaces: 1, apps: 5_000, spread: 1 }, 1),
        (
            "1,000 small members",
            Layout { members: 1_000, namespaces: 334, apps: 3, spread: 3 },
            300,
        ),
    ] {
        let (fleet, mut report) = (layout.start().await, Report::default());
        for binary in [None].into_iter().chain(peer.map(Some)) {
            let subject = Subject::start(&fleet, binary, "").await;
            let probes: &[Probe] = &layout.probes(Work::Usage)[..autoscalers];
            let measured: Measured =
                measure(&fleet, &subject, probes, Pace::Autoscaler, [30, 60]).await;
            report.add(
                &subject,
                &format!("{name}: bytes from members per query"),
                measured.bytes_per_query,
            );

            report.add(&subject, &format!("{name}: resident memory (MiB)"), measured.peak_mib);
            if subject.is_ours && layout.apps == 1 {
                pause(35_000).await;
                let before: u64 = fleet.traffic().metrics_requests;
                pause(15_000).await;
                report.add(
                    &subject,
                    "metrics requests in 15 s, after 35 s without a query",
                    (fleet.traffic().metrics_requests - before) as f64,
                );
            }
        }
    }
}

pub async fn soak() {
    let (fleet, mut report) = (STANDARD.start().await, Report::default());
    let ours = Subject::start(&fleet, None, "").await;
    let probes: Vec<Probe> = STANDARD.probes(Work::Usage);
    let load = drive(&probes, Pace::Autoscaler, async |probe| {
        // Pods come and go, so only their values and their greatest number are certain.
        let answer = ours.ask(probe).await;
        assert_eq!(answer.code, 200, "{}", answer.text());
        let tally = probe.tally(&answer);
        assert!(tally.changed == 0 && (1..=probe.pods).contains(&tally.pods), "{tally:?}");
    });
    let observe = async {
        for minute in 1..=15 {
            pause(60_000).await;
            report.add(
                &ours,
                &format!("resident memory after minute {minute} (MiB)"),
                ours.usage().resident(),
            );
        }
    };
    tokio::select! {
        () = load => {}
        () = replace_pods(&fleet) => {}
        () = flap_members(&fleet) => {}
        () = observe => {}
    }
}

/// Replaces 1% of the pods each minute, each with one of a new name and new labels.
async fn replace_pods(fleet: &Fleet) {
    let pods: usize = STANDARD.whole_list().pods;
    let mut ticks = tokio::time::interval(Duration::from_secs(60) / (pods / 100) as u32);
    for number in 0..pods / STANDARD.spread {
        ticks.tick().await;
        let (namespace, app) =
            (number % STANDARD.namespaces, number / STANDARD.namespaces % STANDARD.apps);
        let replica: usize = number / STANDARD.namespaces / STANDARD.apps;
        let (space, member) = (
            namespace_name(namespace),
            STANDARD.homes(namespace).nth(number % STANDARD.spread).unwrap(),
        );
        let (name, hash) = (pod_name(app, member, replica + REPLICAS), format!("{:010}", replica));
        let old_labels = app_labels(app);
        let labels = fleet_metrics::model::labels::Labels::new(
            old_labels.iter().chain([("pod-template-hash", hash.as_str())]),
        );
        let mut world = fleet.members[member].world();
        world.delete_pod(&space, &pod_name(app, member, replica));
        world.put_pod(&space, &name, pod(&space, &name, labels.unwrap()));
    }
}

/// Takes one member after another out for five seconds.
async fn flap_members(fleet: &Fleet) {
    for member in fleet.members.iter().cycle() {
        for status in ["False", "True"] {
            fleet.control_plane.set_ready(&member.name, status).await;
            pause(5_000).await;
        }
    }
}
