//! Members whose metrics are in a real Prometheus or VictoriaMetrics.

use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use fleet_metrics::client::tls::certified_key;
use fleet_metrics::pki::{Authority, YEAR};
use fleet_metrics::server::listener::Listener;
use fleet_metrics::server::tls::{TlsOptions, server_config};
use fleet_metrics::sim::world::World;
use fleet_metrics::sim::{self, SimMember};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::aggregator::{autoscale, average, scales_to};
use crate::harness::cluster::{Cluster, real_cluster_turn, running_pod};
use crate::harness::edge::Edge;
use crate::harness::process::{Folder, Process, fleet_metrics, free_port, tool};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{
    CUSTOM, EXTERNAL, METRICS, WEB_HITS, WEB_PODS, eventually, pair, pause, shop, simulate,
};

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
    let (web, cores) =
        (format!(r#"cluster="{name}",namespace="shop",pod="web-{name}""#), load / 1000.0);
    format!(
        r#"app_requests_total{{{web}}} {count}
app_busy{{{web},verb="get"}} {load}
app_busy{{{web},verb="a.b"}} 1
app_busy{{{web},verb="axb"}} 2
app_busy{{cluster="{name}",namespace="shop",pod="db-0",verb="get"}} 5
app_busy{{cluster="{name}",namespace="shop",pod="gone",verb="get"}} 999
app_busy{{cluster="{name}",namespace="bank",pod="web-{name}",verb="get"}} 999
up{{cluster="{name}"}} 1
app_ratio{{{web}}} {ratio}
app_hits{{cluster="{name}",namespace="shop",service="web"}} {load}
app_heat{{cluster="{name}",node="node-{name}",namespace="system"}} {load}
Backlog{{cluster="{name}",namespace="shop",queue="orders"}} 100
Backlog{{cluster="{name}",namespace="bank",queue="secret"}} 7
used{{{web},container="app"}} {cores}
node_used{{cluster="{name}",node="node-{name}"}} {cores}
"#,
        count = load * seconds,
        ratio = if name == "a" { "0.5" } else { "+Inf" },
    )
}

async fn listen(router: Router, tls: Option<Arc<rustls::ServerConfig>>) -> u16 {
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port: u16 = socket.local_addr().unwrap().port();
    tokio::spawn(
        Listener {
            router,
            tls: tls.map(Into::into),
            max_streams: 100,
            closing: Default::default(),
        }
        .serve(socket),
    );
    port
}

struct Database {
    port: u16,
    process: Process,
    /// Lines that hold this text are no longer exposed.
    withheld: Arc<Mutex<Option<&'static str>>>,
    _folder: Folder,
}

/// Runs `program`, which scrapes the exposition of these members every second.
async fn database(program: &str, members: &'static [(&str, f64)]) -> Database {
    let (began, withheld) = (Instant::now(), Arc::<Mutex<Option<&str>>>::default());
    let hidden = withheld.clone();
    let page = move || {
        let texts = members
            .iter()
            .map(|(name, load)| exposition(name, *load, began.elapsed().as_secs_f64()));
        let is_exposed = |line: &&str| hidden.lock().is_none_or(|text| !line.contains(text));
        std::future::ready(
            texts.collect::<String>().split_inclusive('\n').filter(is_exposed).collect::<String>(),
        )
    };
    let target: u16 = listen(Router::new().fallback(page), None).await;
    let (folder, port) = (Folder::default(), free_port());
    let job = json!({"job_name": "shop", "scrape_interval": "1s", "static_configs": [{"targets": [format!("127.0.0.1:{target}")]}]});
    folder.write("config", json!({"scrape_configs": [job]}).to_string());
    let flags: String = match program {
        "prometheus" => format!(
            "--config.file=config --storage.tsdb.path=data --web.listen-address=127.0.0.1:{port}"
        ),
        _ => format!(
            "-promscrape.config=config -storageDataPath=data -httpListenAddr=127.0.0.1:{port} -search.latencyOffset=3s -search.disableCache"
        ),
    };
    let process = Process::start(
        Command::new(tool(program)).current_dir(folder.path("")).args(flags.split(' ')),
    );
    let caller = crate::harness::http::Caller::new(Access {
        server: format!("http://127.0.0.1:{port}"),
        ..Access::default()
    });
    let has_data =
        async || caller.get("/api/v1/query?query=node_used").await.text().contains("node-");
    eventually(program, true, has_data).await;
    Database { port, process, withheld, _folder: folder }
}

fn without_apis(name: &str, load: u64) -> SimMember {
    let mut world: World = shop(name, load);
    world.apis.clear();
    simulate(name, world)
}

fn config(entry: Value) -> String {
    json!({"apiVersion": "fleet-metrics/v1", "prometheus": [entry]}).to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn one_store_serves_the_fleet() {
    for program in ["prometheus", "victoria-metrics"] {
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
        let url: String = format!("http://127.0.0.1:{}", store.port);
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
            (format!("{shop}/services/web/blurred"), "503"),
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
            (format!("{EXTERNAL}/namespaces/shop/app_hits"), "503"),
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
        assert!(
            server
                .get(&format!("{shop}/services/web/blurred"))
                .await
                .text()
                .contains("lacks the label cluster")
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
        assert!(names.contains("a, b") && names.contains("could not be listed"), "{names}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_series_may_go_but_a_member_may_not_fall_silent() {
    let store: Database = database("prometheus", &[("a", 60.0), ("b", 40.0)]).await;
    let (members, folder) =
        (["a", "b", "misspelt"].map(|name| without_apis(name, 1)), Folder::default());
    folder.write("members", sim::kubeconfig(&members));
    let (url, queries) = (
        format!("http://127.0.0.1:{}", store.port),
        json!([{"name": "hits", "query": "app_hits"}]),
    );
    folder.write(
        "config",
        config(json!({"url": url, "clusterLabel": "cluster", "queries": queries})),
    );
    let server =
        Server::standalone_in(folder, "--config=config --max-age=1s --max-stale=2s --max-hold=0s")
            .await;
    server.settles(WEB_HITS, "web=100").await;
    let reason = async || {
        server.get(&format!("{METRICS}/clusters")).await.json()["items"][2]["reason"].clone()
    };
    eventually(
        "the name is questioned",
        "the store shows no series whose label cluster is its name",
        reason,
    )
    .await;
    *store.withheld.lock() = Some(r#"cluster="b""#);
    server.settles(WEB_HITS, "503").await;
    pause(12_000).await;
    assert_eq!(server.brief(WEB_HITS).await, "503");
    *store.withheld.lock() = Some(r#"app_hits{cluster="b""#);
    server.settles(WEB_HITS, "web=60").await;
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

#[tokio::test(flavor = "multi_thread")]
async fn a_store_gets_its_credentials_and_one_query_and_yields_to_an_adapter() {
    let (authority, folder) = (Authority::new("store").unwrap(), Folder::default());
    let identity = authority.serving(&["127.0.0.1"], YEAR).unwrap();
    let key = certified_key(identity.certificate.as_bytes(), identity.key.as_bytes()).unwrap();
    let tls = server_config(tokio::sync::watch::channel(key).1, &TlsOptions::default()).unwrap();
    let (requests, is_partial): (Arc<Mutex<Vec<String>>>, Arc<Mutex<bool>>) = Default::default();
    let (log, flag) = (requests.clone(), is_partial.clone());
    let answer = move |request: Request| {
        let headers = ["authorization", "x-scope-orgid"]
            .map(|name| request.headers()[name].to_str().unwrap());
        let is_for_hits: bool = request.uri().query().unwrap().starts_with("query=hits&");
        log.lock()
            .extend(is_for_hits.then(|| format!("{} {}", request.uri().path(), headers.join(" "))));
        let point = |cluster: &str| json!({"metric": {"site": cluster, "namespace": "shop", "service": "web"}, "value": [1, "7"]});
        let data = json!({"resultType": "vector", "result": (["a", "b", "c", "d"].map(point))});
        std::future::ready(
            json!({"status": "success", "isPartial": *flag.lock(), "data": data}).to_string(),
        )
    };
    let port: u16 = listen(Router::new().fallback(answer), Some(Arc::new(tls))).await;
    let ([a, _], c, d) = (pair(), without_apis("c", 1), without_apis("d", 1));
    folder.write("members", sim::kubeconfig([&a, &c, &d]));
    folder.write("ca", &authority.certificate);
    folder.write("token", "hunter2\n");
    folder.write("config", config(json!({
        "url": format!("https://127.0.0.1:{port}/prometheus"), "clusterLabel": "site", "caFile": "ca", "tokenFile": "token",
        "headers": {"X-Scope-OrgID": "fleet"}, "queries": [{"name": "hits", "query": "hits"}],
    })));
    let server = Server::standalone_in(folder, "--config=config --max-age=1h").await;
    for _ in 0..5 {
        assert_eq!(server.brief(WEB_HITS).await, "web=74");
        assert_eq!(server.brief(&format!("{WEB_HITS}?metricLabelSelector=!verb")).await, "web=14");
    }
    assert_eq!(*requests.lock(), ["/prometheus/api/v1/query Bearer hunter2 fleet"]);

    *is_partial.lock() = true;
    server.folder.write("token", "hunter3");
    eventually("the new token", true, async || {
        requests.lock().iter().any(|it| it.contains("hunter3"))
    })
    .await;
    let refusal = server.get(&format!("{WEB_HITS}?metricLabelSelector=!other")).await;
    assert_eq!(refusal.brief(), "503");
    assert!(
        refusal
            .text()
            .contains("members c, d left out: invalid reply: Prometheus says that it is partial")
    );
    assert!(!server.process.log().contains("hunter"));
}
