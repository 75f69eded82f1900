//! The cost of scraping 1,000 pods, and of scraping 100 nodes, at the default interval.

use std::time::Duration;

use fleet_metrics::sim::SimMember;
use fleet_metrics::sim::world::{Workload, World};

use crate::harness::server::Server;
use crate::harness::{CUSTOM, METRICS, pause};
use crate::layout::{Fleet, Probe, ROUND_TRIP, STANDARD, Work};
use crate::load::{Pace, Report, drive};
use crate::subject::{Subject, our_binary};

const MEMBERS: usize = 10;
const WINDOW: Duration = Duration::from_secs(45);

/// Ten nodes of 30 pods, in 30 apps of 10.
fn member(number: usize) -> SimMember {
    let mut world = World::default();
    world.apis.clear();
    for (app, replica) in (0..30).flat_map(|app| (0..10).map(move |replica| (app, replica))) {
        let (node, pod) = (
            format!("node-{number}-{replica}"),
            Workload::new(&[("app", &format!("app-{app}"))], 250, 64),
        );
        world.put_node(&node, Workload::new(&[], 900, 900));
        world.put_pod(
            "shop",
            &format!("app-{app}-{number}x{replica}"),
            pod.with_metric("requests_per_second", 20).on(&node),
        );
    }
    SimMember::start(&format!("member-{number}"), world, ROUND_TRIP).unwrap()
}

pub async fn run() {
    let (fleet, mut report) =
        (Fleet::join(STANDARD, (0..MEMBERS).map(member).collect()).await, Report::default());
    let measure = async |name: &'static str,
                         flag: &str,
                         collection: String,
                         apps: usize,
                         expected: f64| {
        let server = Server::launch(our_binary(), &fleet.control_plane, flag).when_ready().await;
        let subject = Subject { aggregator: server.caller.clone(), server, is_ours: true };
        let probe = |app: usize| Probe {
            is_json: true,
            work: Work::Custom,
            path: format!("{collection}?labelSelector=app%3Dapp-{app}"),
            pods: 100,
            total: 0,
        };
        let (probes, is_warm): (Vec<Probe>, _) =
            ((0..apps).map(probe).collect(), std::cell::Cell::new(false));
        let load = drive(&probes, Pace::Autoscaler, async |probe| {
            let answer = subject.server.get(&probe.path).await;
            if is_warm.get() {
                let values: Vec<f64> = answer.numbers();
                assert!(answer.warnings().is_empty() && values.len() == probe.pods, "{answer:?}");
                assert!(
                    values.iter().all(|value| (value / expected - 1.0).abs() < 0.05),
                    "{values:?}"
                );
            }
        });
        let observe = async {
            pause(50_000).await;
            is_warm.set(true);
            let cpu: Duration = subject.usage().cpu();
            tokio::time::sleep(WINDOW).await;
            (subject.usage().cpu() - cpu).as_secs_f64() / WINDOW.as_secs_f64() * 100.0
        };
        let percent: f64 = tokio::select! {
            () = load => unreachable!("the load runs until it is dropped"),
            percent = observe => percent,
        };
        (subject, name, percent)
    };
    let results = tokio::join!(
        measure(
            "1,000 pods of 300 series",
            "--scrape-pods",
            format!("{CUSTOM}/namespaces/shop/pods/*/requests_per_second"),
            10,
            20.0
        ),
        measure(
            "100 nodes of 30 pods",
            "--scrape-kubelets",
            format!("{METRICS}/namespaces/shop/pods"),
            30,
            0.25
        ),
    );
    for (subject, name, percent) in <[_; 2]>::from(results) {
        report.add(&subject, &format!("{name}: CPU (% of one core)"), percent);
        report.add(&subject, &format!("{name}: peak memory (MiB)"), subject.usage().take_peak());
    }
}
