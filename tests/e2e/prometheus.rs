//! Members whose metrics are in a real Prometheus or VictoriaMetrics.

mod liveness;
mod logins;
mod rules;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use serde_json::{Value, json};

use crate::aggregator::{autoscale, average, scales_to};
use crate::harness::cluster::{Cluster, real_cluster_turn, running_pod};
use crate::harness::database::{Database, PROGRAMS, config, without_apis};
use crate::harness::edge::Edge;
use crate::harness::process::{Folder, fleet_metrics, free_port};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{CUSTOM, EXTERNAL, METRICS, WEB_HITS, WEB_PODS, eventually};

const RULES: &str = r#"
rules:
  - seriesQuery: '{__name__=~"app_.*",namespace!=""}'
    seriesFilters: [{isNot: _total$}]
    resources: {template: <<.Resource>>}
    name: {matches: ^app_(.*)}
    metricsQuery: sum by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})
  - seriesQuery: app_requests_total
    resources: {overrides: {namespace: {resource: namespace}, pod: {resource: pod}}}
    name: {matches: ^app_(.*)_total, as: "${1}_per_second"}
    metricsQuery: sum by (<<.GroupBy>>) (irate(<<.Series>>{<<.LabelMatchers>>}[1m]))
externalRules:
  - seriesQuery: Backlog
    resources: {template: <<.Resource>>}
    metricsQuery: max by (queue, cluster) (<<.Series>>{<<.LabelMatchers>>})
  - seriesQuery: app_hits
    resources: {template: <<.Resource>>}
    metricsQuery: sum(<<.Series>>{<<.LabelMatchers>>})
resourceRules:
  window: 2m
  cpu: &gauges
    containerQuery: sum by (<<.GroupBy>>) (used{<<.LabelMatchers>>})
    nodeQuery: sum by (<<.GroupBy>>) (node_used{<<.LabelMatchers>>})
    containerLabel: container
    resources: {template: <<.Resource>>}
  memory:
    <<: *gauges
    containerQuery: sum by (<<.GroupBy>>) (used{<<.LabelMatchers>>}) * 1048576000
"#;

/// What the pods of `shop(name, load)` expose, beside a pod that has gone and another namespace.
fn exposition(name: &str, load: f64, seconds: f64) -> String {
    let (web, cores) = (format!(r#"namespace="shop",pod="web-{name}""#), load / 1000.0);
    format!(
        r#"app_requests_total{{{web}}} {count}
app_busy{{{web},verb="get"}} {load}
app_busy{{{web},verb="a.b"}} 1
app_busy{{{web},verb="axb"}} 2
app_busy{{namespace="shop",pod="db-0",verb="get"}} 5
app_busy{{namespace="shop",pod="gone",verb="get"}} 999
app_busy{{namespace="bank",pod="web-{name}",verb="get"}} 999
app_ratio{{{web}}} {ratio}
app_hits{{namespace="shop",service="web"}} {load}
app_heat{{node="node-{name}",namespace="system"}} {load}
Backlog{{namespace="shop",queue="orders"}} 100
Backlog{{namespace="bank",queue="secret"}} 7
used{{{web},container="app"}} {cores}
node_used{{node="node-{name}"}} {cores}
"#,
        count = load * seconds,
        ratio = if name == "a" { "0.5" } else { "+Inf" },
    )
}

async fn database(program: &str, members: &'static [(&str, f64)]) -> Database {
    let page = move |target: &str, seconds: f64| {
        let (name, load) = members.iter().find(|(name, _)| *name == target)?;
        Some(exposition(name, *load, seconds))
    };
    Database::start(program, &members.iter().map(|(name, _)| *name).collect::<Vec<_>>(), page).await
}

#[tokio::test(flavor = "multi_thread")]
async fn one_store_serves_the_fleet() {
    for program in PROGRAMS {
        let store: Database = database(program, &[("a", 60.0), ("b", 40.0), ("far", 3.0)]).await;
        let (members, folder) = ([without_apis("a", 60), without_apis("b", 40)], Folder::default());
        let far =
            Access { server: format!("https://127.0.0.1:{}", free_port()), ..members[0].access() };
        folder.write(
            "members",
            kubeconfig::render([
                ("a", &members[0].access()),
                ("b", &members[1].access()),
                ("far", &far),
            ]),
        );
        folder.write("adapter.yaml", RULES);
        let queries = json!([
            {"name": "working", "query": "app_busy"},
            {"name": "visits", "query": "app_hits"},
            {"name": "warmth", "query": "sum by (cluster, node) (app_heat)"},
            {"name": "Waiting", "query": "sum by (cluster, namespace, queue) (Backlog)"},
            {"name": "blurred", "query": "sum by (namespace, service) (app_hits)"},
        ]);
        let url: &str = store.url();
        folder.write("config", config(json!({"url": url, "clusterLabel": "cluster", "adapterRules": "adapter.yaml", "queries": queries})));
        let server = Server::standalone_in(
            folder,
            "--config=config --max-age=1s --max-stale=0 --max-hold=0s",
        )
        .await;
        let (shop, near) = (format!("{CUSTOM}/namespaces/shop"), "fleet-metrics/cluster!=far");
        for metric in ["busy", "working"] {
            for (selectors, expected) in [
                (format!("labelSelector=app=web,{near}"), "web-a=63 web-b=43"),
                (
                    format!("labelSelector={near}&metricLabelSelector=verb=get"),
                    "db-0=5 web-a=60 web-b=40",
                ),
                (
                    format!("labelSelector={near}&metricLabelSelector=verb+in+(a.b,c)"),
                    "web-a=1 web-b=1",
                ),
                ("metricLabelSelector=namespace=bank".to_owned(), "404"),
                ("labelSelector=app=web".to_owned(), "web-a=63 web-b=43 !"),
            ] {
                server.settles(&format!("{shop}/pods/*/{metric}?{selectors}"), expected).await;
            }
        }
        for (path, expected) in [
            (WEB_HITS.to_owned(), "web=103"),
            (format!("{shop}/services/web/visits"), "web=103"),
            (format!("{shop}/metrics/hits"), "shop=103"),
            (format!("{shop}/pods/web-far/busy"), "web-far=6"),
            (format!("{shop}/pods/*/ratio?labelSelector={near}"), "web-a=500m !"),
            (format!("{shop}/services/web/blurred"), "web=103"),
            (format!("{shop}/services/web/unknown"), "404"),
            (format!("{shop}/metrics/Waiting"), "shop=300"),
            (
                format!("{shop}/metrics/fleet-total:busy?metricLabelSelector=app=web,{near}"),
                "shop=106",
            ),
            (format!("{CUSTOM}/nodes/*/heat"), "node-a=60 node-b=40 node-far=3"),
            (format!("{CUSTOM}/nodes/*/warmth?labelSelector=zone=b,{near}"), "node-b=40"),
            (format!("{EXTERNAL}/namespaces/shop/backlog"), "orders=100"),
            (format!("{EXTERNAL}/namespaces/shop/waiting"), "orders=100"),
            (format!("{EXTERNAL}/namespaces/shop/waiting?labelSelector=queue=secret"), "404"),
            (format!("{EXTERNAL}/namespaces/shop%22%7Dor%7Ba=%22/backlog"), "404"),
            (format!("{EXTERNAL}/namespaces/shop/app_hits"), "?=60"),
            (format!("{WEB_PODS},{near}"), "web-a=60m web-b=40m"),
            (format!("{METRICS}/pods"), "web-a=60m web-b=40m web-far=3m"),
            (format!("{METRICS}/nodes"), "node-a=60m node-b=40m node-far=3m"),
        ] {
            server.settles(&path, expected).await;
        }
        let sample: Value = server
            .get(&format!("{METRICS}/namespaces/shop/pods/web-a?labelSelector={near}"))
            .await
            .json();
        assert_eq!(
            (&sample["window"], &sample["containers"][0]["usage"]["memory"]),
            (&json!("2m0s"), &json!("60Mi"))
        );
        for name in ["pods/busy", "services/hits", "nodes/warmth", "namespaces/Waiting"] {
            eventually(name, true, async || {
                server.get(CUSTOM).await.text().contains(&format!("\"{name}\""))
            })
            .await;
        }
        let [members, config] = ["members", "config"].map(|name| server.folder.path(name));
        let listing = format!("metrics visits --member-kubeconfig={members} --config={config}");
        let (_, names) = fleet_metrics(&format!("{listing} --member-timeout=60s")).await;
        assert!(names.contains("a,b,far"), "the command waits for the first listing: {names}");
        drop(store.process);
        server.settles(WEB_HITS, "503").await;
        let (_, names) = fleet_metrics(&format!("{listing} --member-timeout=2s")).await;
        assert!(names.contains("a, b") && names.contains("cannot be listed"), "{names}");
    }
}

/// Puts `port` behind the Service monitoring/prometheus:9090.
async fn expose(edge: &Edge, port: u16) {
    edge.cluster.add_namespace("monitoring").await;
    let (mut pod, address) = (running_pod("monitoring", "prometheus", json!({})), "192.0.2.9");
    pod["status"]["podIP"] = address.into();
    let metadata: Value = json!({"namespace": "monitoring", "name": "prometheus"});
    edge.cluster.apply(pod).await;
    edge.cluster.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 9090}]}})).await;
    let target: Value = json!({"ip": address, "targetRef": {"kind": "Pod", "namespace": "monitoring", "name": "prometheus"}});
    let endpoints = json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [{"addresses": [target], "ports": [{"port": 9090}]}]});
    edge.cluster
        .kubectl(&format!(
            "create -f {}",
            edge.cluster.folder.write("endpoints", endpoints.to_string())
        ))
        .await
        .unwrap();
    edge.network.route(&format!("{address}:9090"), port);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_autoscaler_scales_on_a_rate_from_two_members_without_adapters() {
    let _turn = real_cluster_turn().await;
    let (control_plane, a, b, prometheus, victoria) = tokio::join!(
        Cluster::karmada(),
        Edge::start(),
        Edge::start(),
        database("prometheus", &[("a", 60.0)]),
        database("victoria-metrics", &[("b", 40.0)]),
    );
    for (name, edge, port) in [("a", &a, prometheus.port), ("b", &b, victoria.port)] {
        expose(edge, port).await;
        edge.cluster
            .apply(running_pod("shop", &format!("web-{name}"), json!({"app": "web"})))
            .await;
        // Only the roles that we ship.
        for command in [
            "apply -f manifests/member",
            "create clusterrolebinding member --clusterrole=fleet-metrics-member --user=alice",
            "-n monitoring create rolebinding prometheus --clusterrole=fleet-metrics-prometheus --user=alice",
        ] {
            edge.cluster.kubectl(command).await.unwrap();
        }
        control_plane.join(name, &edge.cluster.admin.with_token("token-of-alice").access).await;
    }
    let queries = json!([{"name": "requests", "query": "sum by (namespace, pod) (rate(app_requests_total[8s]))"}]);
    let entry = |service: &str| {
        config(
            json!({"members": ["*"], "service": service, "adapterRules": "adapter.yaml", "queries": queries}),
        )
    };
    control_plane.folder.write("adapter.yaml", RULES);
    let path: String = control_plane.folder.write("config", entry("monitoring/prometheus:9090"));
    let server = Server::behind(
        &control_plane,
        &format!("--config={path} --max-age=1s --max-stale=0 --max-hold=0s"),
    )
    .await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    server.settles(WEB_HITS, "web=100").await;
    let _controllers = control_plane.start_controllers("horizontalpodautoscaling");
    control_plane.add_namespace("shop").await;
    // 100 a second against 15.4 lies halfway between 6 and 7. Alone, either member would give 4 or less.
    let metric =
        json!({"name": "fleet-total:requests", "selector": {"matchLabels": {"app": "web"}}});
    let described = json!({"apiVersion": "v1", "kind": "Namespace", "name": "shop"});
    autoscale(&control_plane, "web", json!({"type": "Object", "object": {"describedObject": described, "metric": metric, "target": average("15400m")}})).await;
    scales_to(&control_plane, "web", 7).await;

    let clusters = async || {
        fleet_metrics(&format!("clusters --kubeconfig {}", control_plane.kubeconfig)).await.1
    };
    let table: String = clusters().await;
    assert!(
        table.contains(
            "a karmada Ready 2 0 metrics(prometheus),custom(prometheus),external(prometheus)"
        ),
        "{table}"
    );
    control_plane.folder.write("config", entry("monitoring/other:9090"));
    server.settles(WEB_HITS, "503").await;
    assert!(clusters().await.contains("HTTP 403"));
}
