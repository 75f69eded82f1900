//! Members with no metrics API, scraped through their API servers.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use fleet_metrics::client::kubeconfig;
use fleet_metrics::server::listener::Listener;
use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{self, Fault, Reach};
use serde_json::{Value, json};

use crate::aggregator::{autoscale, average, scales_to};
use crate::harness::cluster::{Cluster, real_cluster_turn, running_pod};
use crate::harness::edge::Edge;
use crate::harness::process::{Folder, Process, free_port, tool};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{CUSTOM, METRICS, WEB_PODS, eventually, shop, simulate};

impl Edge {
    /// The API server proxies only to routable addresses; the network leads this one to `port`.
    async fn add_pod(&self, name: &str, app: &str, port: u16, annotations: &[(&str, &str)]) {
        let mut pod: Value = running_pod("shop", name, json!({"app": app}));
        for (key, value) in
            [("scrape", "true"), ("port", &port.to_string())].iter().chain(annotations)
        {
            pod["metadata"]["annotations"][format!("prometheus.io/{key}")] = (*value).into();
        }
        (pod["status"]["podIP"], pod["spec"]["nodeName"]) = ("192.0.2.7".into(), "node".into());
        self.network.route(&format!("192.0.2.7:{port}"), port);
        self.cluster.apply(pod).await;
    }

    async fn set_endpoints(&self, pods: &[(&str, bool)]) {
        let metadata: Value = json!({"namespace": "shop", "name": "web", "labels": {"kubernetes.io/service-name": "web"}});
        self.cluster.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}})).await;
        let endpoint = |(name, ready): &(&str, bool)| json!({"addresses": ["192.0.2.7"], "conditions": {"ready": ready}, "targetRef": {"kind": "Pod", "name": name}});
        let endpoints: Vec<Value> = pods.iter().map(endpoint).collect();
        self.cluster.apply(json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4", "endpoints": endpoints})).await;
    }

    /// Two pods that each count `rate` requests a second, of `rate` seconds each.
    async fn add_web(&self, name: &str, rate: f64) {
        for pod in [1, 2].map(|number| format!("web-{name}{number}")) {
            let page = move |seconds: f64| {
                let count: f64 = rate * seconds;
                format!(
                    "requests_total{{path=\"/u/{{id}}\"}} {count}\nbusy{{a=\"x\"}} 3\nbusy{{a=\"y\"}} 4\n# TYPE wait histogram\nwait_sum {}\nwait_count {count}\n",
                    count * rate
                )
            };
            self.add_pod(&pod, "web", self.serve(false, page).await, &[]).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_autoscaler_scales_on_counters_scraped_in_two_members() {
    let _turn = real_cluster_turn().await;
    let (control_plane, east, west) =
        tokio::join!(Cluster::karmada(), Edge::start(), Edge::start());
    control_plane.add_namespace("shop").await;
    for (name, edge, rate) in [("east", &east, 10.0), ("west", &west, 30.0)] {
        edge.add_web(name, rate).await;
        edge.set_endpoints(&[
            (&format!("web-{name}1"), true),
            (&format!("web-{name}2"), name == "east"),
        ])
        .await;
        // Only the roles that we ship.
        edge.cluster.kubectl("apply -f manifests/member").await.unwrap();
        for role in ["fleet-metrics-member", "fleet-metrics-scrape-pods"] {
            edge.cluster
                .kubectl(&format!(
                    "create clusterrolebinding {role} --clusterrole={role} --user=alice"
                ))
                .await
                .unwrap();
        }
        control_plane.join(name, &edge.cluster.admin.with_token("token-of-alice").access).await;
        for number in [1, 2] {
            control_plane
                .apply(running_pod("shop", &format!("web-{name}{number}"), json!({"app": "web"})))
                .await;
        }
    }
    let server = Server::behind(
        &control_plane,
        "--scrape-pods --scrape-interval=8s --max-age=1s --max-stale=0 --max-hold=0s",
    )
    .await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    let _controllers = control_plane.start_controllers("horizontalpodautoscaling");
    // 80 a second against 12.3 for each pod lies halfway between 6 and 7. Alone, west would give 5.
    autoscale(&control_plane, "web", json!({"type": "Pods", "pods": {"metric": {"name": "requests_per_second"}, "target": average("12300m")}})).await;
    scales_to(&control_plane, "web", 7).await;

    let root: String = format!("{CUSTOM}/namespaces/shop");
    let service: String = format!("{root}/services/web/busy");
    server.settles(&service, "web=21").await;
    server.settles(&format!("{root}/metrics/busy?metricLabelSelector=a%3Dx"), "shop=12").await;
    let mean =
        async || server.get(&format!("{root}/services/web/wait_mean")).await.numbers()[0].round();
    eventually("means are not added", 20.0, mean).await;
    assert!(server.get(CUSTOM).await.text().contains("services/requests_per_second"));

    east.add_pod("steering", "other", free_port(), &[("path", "/../../../secrets")]).await;
    server.settles(&format!("{root}/metrics/busy"), "503").await;
    assert!(
        server
            .get(&format!("{root}/pods/*/busy"))
            .await
            .warnings()
            .contains("pod steering: prometheus.io/path must be a plain path")
    );
    assert_eq!(server.brief(&service).await, "web=21");
    east.add_pod("dead", "other", free_port(), &[]).await;
    east.set_endpoints(&[("web-east1", true), ("dead", true)]).await;
    server.settles(&service, "503").await;
    east.set_endpoints(&[("web-east1", true), ("dead", false)]).await;
    server.settles(&service, "web=14").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn real_exporters_are_read_through_a_real_api_server() {
    let _turn = real_cluster_turn().await;
    let (edge, port, folder) = (Edge::start().await, free_port(), Folder::default());
    let collectors = [
        "--collector.disable-defaults",
        "--collector.cpu",
        "--collector.meminfo",
        "--collector.uname",
        "--collector.time",
    ];
    let _exporter = Process::start(
        Command::new(tool("node_exporter"))
            .arg(format!("--web.listen-address=127.0.0.1:{port}"))
            .args(collectors),
    );
    edge.add_pod("exporter", "exporter", port, &[]).await;
    let own_port: u16 =
        edge.cluster.admin.access.server.rsplit(':').next().unwrap().parse().unwrap();
    edge.cluster
        .grant("system:anonymous", "", json!({"nonResourceURLs": ["/metrics"], "verbs": ["get"]}))
        .await;
    edge.add_pod("apiserver", "apiserver", own_port, &[("scheme", "https")]).await;
    edge.add_pod("huge", "huge", edge.serve(false, |_| "# filler\n".repeat(1 << 20)).await, &[])
        .await;
    let kubelet = |seconds: f64| {
        let milliseconds: f64 = (seconds * 1000.0).round();
        let usage = |prefix: &str, labels: &str| {
            format!(
                "{prefix}_cpu_usage_seconds_total{labels} {} {milliseconds}\n{prefix}_memory_working_set_bytes{labels} 2.097152e+06 {milliseconds}\n",
                milliseconds / 4000.0
            )
        };
        usage("node", "")
            + &usage("container", r#"{container="app",namespace="shop",pod="exporter"}"#)
    };
    let kubelet_port: u16 = edge.serve(true, kubelet).await;
    edge.network.route(&format!("192.0.2.1:{kubelet_port}"), kubelet_port);
    let status: Value = json!({"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}], "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}}});
    edge.cluster.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}, "status": status})).await;
    folder.write("members", kubeconfig::render([("edge", &edge.cluster.admin.access)]));
    let server = Server::standalone_in(
        folder,
        "--scrape-pods --scrape-kubelets --scrape-interval=2s --max-age=1s",
    )
    .await;

    server.settles(&format!("{METRICS}/nodes"), "node=250m").await;
    server.settles(&format!("{METRICS}/namespaces/shop/pods/exporter"), "exporter=250m").await;
    let path = |pod: &str, metric: &str| format!("{CUSTOM}/namespaces/shop/pods/{pod}/{metric}");
    server
        .settles(
            &path("exporter", "node_uname_info?metricLabelSelector=sysname%3DLinux"),
            "exporter=1",
        )
        .await;
    server
        .settles(
            &path("apiserver", "kubernetes_build_info?metricLabelSelector=minor%3D34"),
            "apiserver=1",
        )
        .await;
    let meminfo: String = std::fs::read_to_string("/proc/meminfo").unwrap();
    let memory: f64 = meminfo.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0;
    assert_eq!(
        server.get(&path("exporter", "node_memory_MemTotal_bytes")).await.numbers(),
        [memory]
    );
    for (pod, metric) in [
        ("exporter", "node_cpu_seconds_per_second"),
        ("apiserver", "apiserver_request_per_second"),
        ("apiserver", "apiserver_request_duration_seconds_mean"),
    ] {
        eventually(metric, true, async || server.get(&path(pod, metric)).await.numbers()[0] > 0.0)
            .await;
    }
    eventually("a pod past a limit is reported", true, async || {
        server.get(&path("huge", "any")).await.text().contains("larger than 8 MiB")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_what_is_asked_about_is_scraped_and_a_slow_node_costs_only_its_pods() {
    let mut bare = World::default();
    bare.apis.clear();
    for (node, app) in [("fast", "web"), ("slow", "web"), ("unasked", "db")] {
        bare.put_node(node, Workload::new(&[], 1, 1));
        bare.put_pod(
            "shop",
            &format!("on-{node}"),
            Workload::new(&[("app", app)], 500, 1)
                .with_metric("qps", 5)
                .with_metric("private", 1)
                .on(node),
        );
    }
    let (members, folder) =
        ([simulate("a", shop("a", 60)), simulate("bare", bare)], Folder::default());
    folder.write("members", sim::kubeconfig(&members));
    folder.write("config", "apiVersion: fleet-metrics/v1\nscrape: {metrics: [q*]}");
    let flags: &str = "--config=config --scrape-pods --scrape-kubelets --scrape-interval=1s --max-age=0 --max-stale=15s --member-timeout=4s";
    let server = Server::standalone_in(folder, flags).await;
    let first = server.get(WEB_PODS).await;
    assert!(
        first.brief() == "web-a=60m !" && first.warnings().contains("member bare"),
        "one sample gives no value: {first:?}"
    );
    let millicores = async || {
        let answer = server.get(WEB_PODS).await;
        (
            answer
                .numbers()
                .iter()
                .map(|cores| (cores * 1000.0).round() as u32)
                .collect::<Vec<u32>>(),
            answer.warnings().contains("node slow"),
        )
    };
    eventually("both nodes", (vec![500, 500, 60], false), millicores).await;
    server
        .settles(
            &format!("{CUSTOM}/namespaces/shop/pods/*/qps?labelSelector=app%3Dweb"),
            "on-fast=5 on-slow=5 web-a=60",
        )
        .await;
    assert_eq!(
        server.brief(&format!("{CUSTOM}/namespaces/shop/pods/on-fast/private")).await,
        "404"
    );
    assert!(!server.get(CUSTOM).await.text().contains("private"));
    assert!(
        members[0].take_log().iter().all(|path| !path.contains("proxy")),
        "a member's own API comes first"
    );
    assert!(members[1].take_log().iter().all(|path| !path.contains("unasked")));

    members[1].fail(Fault::Hang, Reach::Containing("/nodes/slow/"));
    eventually("stale, with a warning", (vec![500, 500, 60], true), millicores).await;
    eventually("left out, with a warning", (vec![500, 60], true), millicores).await;
    members[1].recover();
    eventually("recovered", (vec![500, 500, 60], false), millicores).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pods_that_redirect_vanish_behind_a_sidecar_or_flip_give_no_wrong_number() {
    let _turn = real_cluster_turn().await;
    let (edge, folder) = (Edge::start().await, Folder::default());
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    edge.add_pod("redirects", "web", socket.local_addr().unwrap().port(), &[]).await;
    // Starlette builds the location from the Host header.
    let with_slash = async |headers: http::HeaderMap| {
        Redirect::temporary(&format!("http://{}/metrics/", headers["host"].to_str().unwrap()))
    };
    let router = Router::new()
        .route("/metrics", get(with_slash))
        .route("/metrics/", get(async || "busy 50\n"));
    tokio::spawn(
        Listener { router, tls: None, max_streams: 100, closing: Default::default() }.serve(socket),
    );
    let is_well = Arc::new(AtomicBool::new(true));
    let is_up = is_well.clone();
    let merged = move |_| {
        if is_up.load(Ordering::Relaxed) { "envoy_live 1\nbusy 50\n" } else { "envoy_live 1\n" }
    };
    edge.add_pod("merges", "web", edge.serve(false, merged).await, &[]).await;
    let (has_one_worker, scrapes) = (is_well.clone(), Arc::new(AtomicU64::new(0)));
    let workers = move |seconds: f64| {
        let is_other: bool = scrapes.fetch_add(1, Ordering::Relaxed) % 2 == 1
            && !has_one_worker.load(Ordering::Relaxed);
        format!("jobs_total {}\n", seconds + if is_other { 0.0 } else { 90_000.0 })
    };
    edge.add_pod("flips", "other", edge.serve(false, workers).await, &[]).await;
    edge.add_pod(
        "leaves",
        "other",
        edge.serve(false, |_| Redirect::temporary("/../../../../secrets")).await,
        &[],
    )
    .await;
    edge.set_endpoints(&[("redirects", true), ("merges", true)]).await;
    folder.write("members", kubeconfig::render([("edge", &edge.cluster.admin.access)]));
    let server = Server::standalone_in(
        folder,
        "--scrape-pods --scrape-interval=1s --max-age=0 --max-hold=0s",
    )
    .await;
    let (busy, rate) = (
        format!("{CUSTOM}/namespaces/shop/services/web/busy"),
        format!("{CUSTOM}/namespaces/shop/pods/flips/jobs_per_second"),
    );
    let says = async |path: &str, text: &str| {
        eventually(text, true, async || server.get(path).await.text().contains(text)).await
    };
    server.settles(&busy, "web=100").await;
    says(&rate, "MetricValueList").await;
    says(
        &format!("{CUSTOM}/namespaces/shop/pods/leaves/busy"),
        "a redirect, which is not followed",
    )
    .await;

    is_well.store(false, Ordering::Relaxed);
    says(&busy, "pod merges: it has stopped serving this metric").await;
    assert_eq!(server.brief(&busy).await, "503");
    says(&rate, "its counter flips").await;
    for _ in 0..40 {
        assert_eq!(server.brief(&rate).await, "503");
        crate::harness::pause(100).await;
    }
    is_well.store(true, Ordering::Relaxed);
    server.settles(&busy, "web=100").await;
    says(&rate, "MetricValueList").await;
    assert!(server.get(&rate).await.numbers()[0] < 100.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_warms_up_has_rates_when_it_turns_ready() {
    let mut world = fleet_metrics::sim::world::World::default();
    world.apis.clear();
    let workload = || fleet_metrics::sim::world::Workload::new(&[("app", "web")], 100, 64);
    world.put_node("node", workload());
    world.put_pod("shop", "web", workload().on("node"));
    let member = crate::harness::simulate("bare", world);
    let flags: &str = "--scrape-kubelets --scrape-interval=2s --max-age=0 --warm-up";
    let server = Server::standalone(std::slice::from_ref(&member), flags).await;
    let first = server.get(crate::harness::WEB_PODS).await;
    assert!(
        first.code == 200 && first.warnings().is_empty() && first.numbers().len() == 1,
        "{first:?}"
    );
}
