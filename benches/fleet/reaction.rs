//! The time from a step in load to our answer, and to the stock controller's new replica count.

use std::time::{Duration, Instant};

use fleet_metrics::sim::world::Workload;
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::agent::AgentProcess;
use crate::harness::process::Folder;
use crate::harness::server::KARMADA_APIS;
use crate::harness::{CUSTOM, eventually, pause};
use crate::layout::{Fleet, Layout};
use crate::load::Report;
use crate::subject::Subject;

const LAYOUT: Layout = Layout { members: 3, namespaces: 0, apps: 0, spread: 3 };
/// Each of ten services takes four steps, none of which more than doubles its replicas.
const STEPPING: usize = 10;
const LOADS: [i64; 5] = [2, 3, 4, 6, 8];
const SERVICES: usize = 50;
const CONFIG: &str = "apiVersion: fleet-metrics/v1
scrape: {metrics: [waiting], pods: [{namespace: shop, selector: app, port: 9090}]}
rules: [{metric: waiting, maxAge: 1s}]";

#[derive(Clone, Copy)]
enum Route {
    /// A total of pods that we scrape.
    Scraped,
    /// A Service's metric in the members' adapters, which the peer can serve too.
    Adapter,
}

impl Route {
    fn path(self, service: usize) -> String {
        match self {
            Self::Scraped => format!(
                "{CUSTOM}/namespaces/shop/metrics/fleet-total:waiting?metricLabelSelector=app=m{service}"
            ),
            Self::Adapter => format!("{CUSTOM}/namespaces/shop/services/m{service}/hits"),
        }
    }

    fn metric(self, service: usize) -> Value {
        let name: String = format!("m{service}");
        let (kind, object, metric) = match self {
            Self::Scraped => (
                "Namespace",
                "shop",
                json!({"name": "fleet-total:waiting", "selector": {"matchLabels": {"app": name}}}),
            ),
            Self::Adapter => ("Service", &*name, json!({"name": "hits"})),
        };
        json!({"type": "Object", "object": {
            "describedObject": {"apiVersion": "v1", "kind": kind, "name": object}, "metric": metric,
            "target": {"type": "AverageValue", "averageValue": LAYOUT.members.to_string()},
        }})
    }
}

/// One model server in each member.
fn set_load(fleet: &Fleet, service: usize, load: i64) {
    for member in &fleet.members {
        let (mut world, name) = (member.world(), format!("m{service}"));
        let pod = Workload::new(&[("app", &name)], 1, 1).with_metric("waiting", load);
        match world.pod_mut("shop", &name) {
            Some(known) => *known = pod,
            None => world.put_pod("shop", &name, pod),
        }
        world.set_series(&format!("shop/services/{name}/hits"), &[], load);
    }
}

/// Reports the median and the worst time until `read` gives a service's new load.
async fn time_steps(
    fleet: &Fleet,
    subject: &Subject,
    report: &mut Report,
    name: &str,
    read: impl AsyncFn(usize) -> i64,
) {
    let steps = async |service: usize| {
        let mut delays: Vec<Duration> = Vec::new();
        for load in LOADS {
            // Spreads the steps over the cache's period.
            pause(fastrand::u64(1_000..9_000)).await;
            set_load(fleet, service, load);
            let began = Instant::now();
            while read(service).await != load {
                pause(50).await;
            }
            delays.push(began.elapsed());
        }
        delays.split_off(1)
    };
    let mut delays: Vec<Duration> = join_all((0..STEPPING).map(steps)).await.concat();
    delays.sort();
    for (figure, at) in [("median", delays.len() / 2), ("worst", delays.len() - 1)] {
        report.add(subject, &format!("{name}: {figure} (s)"), delays[at].as_secs_f64());
    }
}

async fn to_answer(
    fleet: &Fleet,
    subject: &Subject,
    report: &mut Report,
    name: &str,
    route: Route,
) {
    let read = async |service: usize| {
        subject.server.get(&route.path(service)).await.numbers()[0] as i64 / LAYOUT.members as i64
    };
    time_steps(fleet, subject, report, &format!("to the answer, {name}"), read).await;
}

async fn to_replicas(
    fleet: &Fleet,
    subject: &Subject,
    report: &mut Report,
    name: &str,
    route: Route,
) {
    let control_plane = &fleet.control_plane;
    control_plane.aggregate(&KARMADA_APIS, subject.server.port, None).await;
    control_plane.add_namespace("shop").await;
    for service in 0..STEPPING {
        set_load(fleet, service, LOADS[0]);
        let (metadata, labels) = (
            json!({"namespace": "shop", "name": format!("m{service}")}),
            json!({"app": format!("m{service}")}),
        );
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
        control_plane.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "status": {"replicas": 1},
            "spec": {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}})).await;
        control_plane.apply(json!({"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": metadata,
            "spec": {"maxReplicas": 50, "metrics": [route.metric(service)], "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": metadata["name"]}}})).await;
    }
    let _controllers =
        control_plane.start_controllers("horizontalpodautoscaling --kube-api-qps=200");
    let read = async |service: usize| {
        let scale = control_plane
            .admin
            .get(&format!("/apis/apps/v1/namespaces/shop/deployments/m{service}/scale"))
            .await;
        scale.json()["spec"]["replicas"].as_i64().unwrap()
    };
    time_steps(fleet, subject, report, &format!("to the replicas, {name}"), read).await;
}

/// Each service is asked for once a second.
async fn cost(fleet: &Fleet, subject: &Subject, report: &mut Report) {
    (0..SERVICES).for_each(|service| set_load(fleet, service, 1));
    let ask = async |service: usize| {
        let path: String = Route::Scraped.path(service);
        pause(service as u64 * 1_000 / SERVICES as u64).await;
        eventually(&path, "shop=3", async || subject.server.brief(&path).await).await;
        loop {
            assert_eq!(subject.server.brief(&path).await, "shop=3");
            pause(1_000).await;
        }
    };
    let observe = async {
        pause(10_000).await;
        let (cpu, requests) = (subject.usage().cpu(), fleet.traffic().requests);
        pause(30_000).await;
        (
            (subject.usage().cpu() - cpu).as_secs_f64() / 0.3,
            (fleet.traffic().requests - requests) as f64 / 30.0,
        )
    };
    let (cpu, requests): (f64, f64) = tokio::select! {
        _ = join_all((0..SERVICES).map(ask)) => unreachable!("the load runs until it is dropped"),
        measured = observe => measured,
    };
    report.add(subject, "50 services: CPU (% of one core)", cpu);
    report.add(
        subject,
        "50 services: requests a second to each member",
        requests / LAYOUT.members as f64,
    );
}

/// With default flags and a caller every 15 s, from its third ask on.
async fn age(fleet: &Fleet, subject: &Subject, report: &mut Report) {
    let (mut ages, mut before): (Vec<f64>, u64) = Default::default();
    for round in 0..5 {
        for service in STEPPING..2 * STEPPING {
            let explained: Value = subject
                .server
                .get(&format!("{}?explain=true", Route::Adapter.path(service)))
                .await
                .json();
            let members = explained["steps"][0]["members"].as_array().unwrap();
            ages.extend(
                members.iter().filter(|_| round >= 2).map(|it| it["ageSeconds"].as_f64().unwrap()),
            );
        }
        if round == 1 {
            before = fleet.traffic().metrics_requests;
        }
        pause(if round < 4 { 15_000 } else { 0 }).await;
    }
    report.add(
        subject,
        "asked every 15 s: mean age (s)",
        ages.iter().sum::<f64>() / ages.len() as f64,
    );
    let requests: u64 = fleet.traffic().metrics_requests - before;
    report.add(
        subject,
        "asked every 15 s: requests to each member for an ask",
        requests as f64 / ages.len() as f64,
    );
}

pub async fn run(peer: Option<&str>) {
    let (folder, mut report) = (Folder::default(), Report::default());
    let flags: String =
        format!("--config={} --cluster-api-qps=100", folder.write("config", CONFIG));
    let without_adapters =
        |fleet: &Fleet| fleet.members.iter().for_each(|it| it.world().apis.truncate(1));

    let (fleet, subject) = crate::agents::pulling(LAYOUT, &flags).await;
    without_adapters(&fleet);
    let mut agents: Vec<AgentProcess> = Vec::new();
    for member in &fleet.members {
        let identity = fleet.control_plane.karmada_agent(&member.name).await.access;
        agents.push(AgentProcess::start(Some(&identity), &member.access(), "--allow-pod-proxy"));
    }
    to_answer(&fleet, &subject, &mut report, "through agents", Route::Scraped).await;
    drop((agents, subject, fleet));

    let fleet: Fleet = LAYOUT.start().await;
    without_adapters(&fleet);
    let subject = Subject::launch(&fleet, None, &flags).await;
    to_answer(&fleet, &subject, &mut report, "scraped", Route::Scraped).await;
    to_replicas(&fleet, &subject, &mut report, "scraped", Route::Scraped).await;
    cost(&fleet, &subject, &mut report).await;
    drop((subject, fleet));

    let fleet: Fleet = LAYOUT.start().await;
    (0..SERVICES).for_each(|service| set_load(&fleet, service, 1));
    for binary in [None].into_iter().chain(peer.map(Some)) {
        let subject = Subject::launch(&fleet, binary, "").await;
        if subject.is_ours {
            age(&fleet, &subject, &mut report).await;
        }
        to_answer(&fleet, &subject, &mut report, "by adapters", Route::Adapter).await;
        to_replicas(&fleet, &subject, &mut report, "by adapters", Route::Adapter).await;
    }
}
