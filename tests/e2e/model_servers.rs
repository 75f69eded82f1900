//! The guide "Scale vLLM across clusters", and the rules that it uses.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fleet_metrics::client::kubeconfig;
use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{self, SimMember};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn, running_pod};
use crate::harness::database::Database;
use crate::harness::edge::Edge;
use crate::harness::process::Folder;
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{CUSTOM, EXTERNAL, WEB_HITS, eventually, pause, shop, simulate};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/vllm");
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/llm/deployments/vllm";

/// What a stand-in exposes.
type Page = Arc<Mutex<String>>;

/// The pod `app`, with no annotations, behind a Service of that name.
async fn add_pod(edge: &Edge, app: &str, [address, port]: [&str; 2], text: &str) -> Page {
    let page: Page = Arc::new(Mutex::new(text.to_owned()));
    let (shown, mut pod) = (page.clone(), running_pod("llm", app, json!({"app": app})));
    edge.network.route(
        &format!("{address}:{port}"),
        edge.serve(false, move |_| shown.lock().clone()).await,
    );
    pod["status"]["podIP"] = address.into();
    let metadata: Value =
        json!({"namespace": "llm", "name": app, "labels": {"kubernetes.io/service-name": app}});
    let endpoint = json!({"addresses": [address], "conditions": {"ready": true}, "targetRef": {"kind": "Pod", "name": app}});
    for object in [
        pod,
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}}),
        json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4", "endpoints": [endpoint]}),
    ] {
        edge.cluster.apply(object).await;
    }
    page
}

fn queue(model: &str, length: u32) -> String {
    format!("llm_d_epp_flow_control_queue_size{{model_name=\"{model}\",priority=\"0\"}} {length}\n")
}

fn vllm(waiting: u32, running: u32, cache: f64) -> String {
    let labels: &str = r#"{model_name="Org/Model",engine="0"}"#;
    format!(
        "vllm:num_requests_waiting{labels} {waiting}\nvllm:num_requests_running{labels} {running}\nvllm:kv_cache_usage_perc{labels} {cache}\n"
    )
}

/// Two members with a gateway each, and a Deployment at zero.
async fn start_guide() -> (Cluster, [Edge; 2], Vec<Page>, Server) {
    let (control_plane, a, b) = tokio::join!(Cluster::karmada(), Edge::start(), Edge::start());
    let mut gateways: Vec<Page> = Vec::new();
    for (name, edge) in [("a", &a), ("b", &b)] {
        edge.cluster.add_namespace("llm").await;
        gateways.push(add_pod(edge, "vllm-epp", ["192.0.2.7", "9090"], "go_goroutines 9\n").await);
        control_plane.join(name, &edge.cluster.admin.access).await;
    }
    let server = Server::behind(&control_plane, &format!("--config={EXAMPLES}/config.yaml")).await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    control_plane.add_namespace("llm").await;
    control_plane.kubectl("create deployment vllm -n llm --image=vllm --replicas=0").await.unwrap();
    (control_plane, [a, b], gateways, server)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_guides_triggers_rest_at_zero_wake_and_follow_the_load() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b], gateways, _server) = start_guide().await;
    for kind in ["ScaledObject", "TriggerAuthentication"] {
        control_plane.define("keda.sh/v1alpha1", kind, "Namespaced").await;
    }
    control_plane.kubectl(&format!("apply -f {EXAMPLES}/keda.yaml")).await.unwrap();
    let scaled: Value = control_plane
        .admin
        .get("/apis/keda.sh/v1alpha1/namespaces/llm/scaledobjects/vllm")
        .await
        .json();
    let reader = control_plane.service_account("llm", "vllm-reader").await;
    // Each trigger's value, read with KEDA's token, and a `+` if that makes it active.
    let read = async || {
        let mut words: Vec<String> = Vec::new();
        for trigger in
            scaled["spec"]["triggers"].as_array().unwrap().iter().map(|it| &it["metadata"])
        {
            let url: http::Uri = trigger["url"].as_str().unwrap().parse().unwrap();
            let value: f64 = reader.get(url.path_and_query().unwrap().as_str()).await.numbers()[0];
            let is_active: bool =
                value > trigger["activationTargetValue"].as_str().unwrap().parse().unwrap();
            words.push(format!("{value}{}", if is_active { "+" } else { "" }));
        }
        words.join(" ")
    };
    eventually("at rest", "0 0 0 0", read).await;
    *gateways[1].lock() = queue("Org/Model", 3) + &queue("Org/Other", 9);
    eventually("a request waits", "3+ 0 0 0", read).await;
    *gateways[1].lock() = "<html>".to_owned();
    for _ in 0..15 {
        assert_eq!(read().await, "3+ 0 0 0", "a gateway that cannot be read has no empty queue");
        pause(200).await;
    }
    *gateways[1].lock() = "go_goroutines 9\n".to_owned();
    let pods = [
        add_pod(&a, "vllm", ["192.0.2.8", "8000"], &vllm(12, 30, 0.75)).await,
        add_pod(&b, "vllm", ["192.0.2.8", "8000"], &vllm(8, 30, 0.5)).await,
    ];
    eventually("under load", "0 20+ 60+ 1.25+", read).await;

    let _controllers = control_plane.start_controllers("horizontalpodautoscaling");
    control_plane.patch(DEPLOYMENT, json!({"spec": {"replicas": 2}})).await;
    control_plane.patch(&format!("{DEPLOYMENT}/status"), json!({"status": {"replicas": 2}})).await;
    control_plane.kubectl(&format!("apply -f {EXAMPLES}/stock-autoscaler.yaml")).await.unwrap();
    let replicas =
        async || control_plane.admin.get(DEPLOYMENT).await.json()["spec"]["replicas"].clone();
    eventually("20 wait", 4, replicas).await;
    pods.iter().for_each(|page| *page.lock() = vllm(0, 0, 0.25));
    eventually("idle", "0 0 0 0.5", read).await;
    eventually("the least", 1, replicas).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_gateway_that_is_scraped_has_an_empty_queue() {
    let _turn = real_cluster_turn().await;
    let (edge, folder) = (Edge::start().await, Folder::default());
    edge.cluster.add_namespace("llm").await;
    let gateway = add_pod(&edge, "vllm-epp", ["192.0.2.7", "9090"], &queue("Org/Model", 3)).await;
    add_pod(&edge, "not-in-the-config", ["192.0.2.9", "9090"], &queue("Org/Model", 3)).await;
    folder.write("members", kubeconfig::render([("a", &edge.cluster.admin.access)]));
    let flags: String = format!("--config={EXAMPLES}/config.yaml --max-stale=2s");
    let server: Server = Server::standalone_in(folder, &flags).await;
    let queue_of = |service: &str| {
        format!("{CUSTOM}/namespaces/llm/services/{service}/llm_d_epp_flow_control_queue_size")
    };
    let path: String = queue_of("vllm-epp");
    server.settles(&path, "vllm-epp=3").await;
    for service in ["misspelt", "not-in-the-config"] {
        assert_eq!(server.brief(&queue_of(service)).await, "404", "{service}");
    }

    *gateway.lock() = "go_goroutines 9\n".to_owned();
    server.settles(&path, "vllm-epp=0").await;
    *gateway.lock() = "<html>".to_owned();
    eventually("the scrape's failure is named", true, async || {
        let answer = server.get(&path).await;
        assert!(answer.numbers() == [0.0] && !answer.warnings().contains("stopped"), "{answer:?}");
        answer.warnings().contains("not Prometheus text")
    })
    .await;

    *gateway.lock() = queue("Org/Model", 7);
    server.settles(&path, "vllm-epp=7").await;
    let slice: &str = "/apis/discovery.k8s.io/v1/namespaces/llm/endpointslices/vllm-epp";
    edge.cluster.patch(slice, json!({"endpoints": []})).await;
    eventually("a gateway that is not Ready", "404", async || {
        let seen: String = server.brief(&path).await;
        assert!(["vllm-epp=7", "vllm-epp=7 !", "404"].contains(&&*seen), "{seen}");
        seen
    })
    .await;
}

async fn serve(members: &[SimMember], config: Value, flags: &str) -> Server {
    let (folder, mut config) = (Folder::default(), config);
    config["apiVersion"] = "fleet-metrics/v1".into();
    folder.write("members", sim::kubeconfig(members));
    folder.write("config", config.to_string());
    Server::standalone_in(folder, &format!("--config=config {flags}")).await
}

#[tokio::test(flavor = "multi_thread")]
async fn max_age_is_for_its_own_metric_and_pods_and_says_when_it_is_not_met() {
    let mut world: World = shop("a", 60);
    world.apis.clear();
    for (app, count) in [("fast", 12), ("slow", 1)] {
        for number in 0..count {
            let pod = Workload::new(&[("app", app)], 1, 1).on("node-a").with_metric(app, 5);
            world.put_pod("shop", &format!("{app}-{number}"), pod);
        }
    }
    let members = [simulate("a", world), simulate("b", shop("b", 40))];
    let rules = json!({"rules": [{"metric": "fast", "maxAge": "1s", "mergePods": "max"}, {"metric": "hits", "maxAge": "1s"}]});
    let flags: &str = "--scrape-pods --scrape-interval=10m --max-age=1h";
    let server: Server = serve(&members, rules.clone(), flags).await;
    let total = |app: &str| {
        format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:{app}?metricLabelSelector=app={app}")
    };
    let qps: String = format!("{CUSTOM}/namespaces/shop/pods/web-b/qps");
    for (path, expected) in [
        (&*total("fast"), "shop=5"),
        (&total("slow"), "shop=5"),
        (WEB_HITS, "web=40"),
        (&qps, "web-b=40"),
    ] {
        server.settles(path, expected).await;
    }
    members[0].take_log();
    for (member, pod) in [(0, "fast-3"), (0, "slow-0"), (1, "web-b")] {
        members[member].world().pod_mut("shop", pod).unwrap().metrics[0].1 = 9_000;
    }
    members[1].world().set_series("shop/services/web/hits", &[("verb", "get")], 9);
    server.settles(&total("fast"), "shop=9").await;
    server.settles(WEB_HITS, "web=9").await;
    assert_eq!(
        [server.brief(&total("slow")).await, server.brief(&qps).await],
        ["shop=5", "web-b=40"]
    );
    assert!(members[0].take_log().iter().all(|request| !request.contains("pods/slow-0:")));

    let starved: Server =
        serve(&members, rules, &format!("{flags} --cluster-api-qps=2 --cluster-api-burst=30"))
            .await;
    eventually("the warning", true, async || {
        starved.get(&total("fast")).await.warnings().contains("misses the rule's maxAge of 1s")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_model_is_selected_and_an_absent_series_is_zero_in_each_source() {
    let length = Arc::new(AtomicUsize::new(3));
    let shown = length.clone();
    let page = move |_: &str, _: f64| {
        let series = |model: &str, value: usize| {
            format!("waiting{{namespace=\"shop\",service=\"web\",model=\"{model}\"}} {value}\n")
        };
        let own = Some(shown.load(Ordering::Relaxed))
            .filter(|it| *it > 0)
            .map(|it| series("Org/Model", it));
        Some(series("Org/Other", 9) + &own.unwrap_or_default())
    };
    let (store, folder) = (Database::start("prometheus", &["a"], page).await, Folder::default());
    let rules = "rules: [{seriesQuery: waiting, resources: {template: <<.Resource>>}, name: {as: by_rule}, metricsQuery: 'sum by (<<.GroupBy>>) (waiting{<<.LabelMatchers>>})'}]";
    let entry = json!({"members": ["a"], "url": store.url(), "adapterRules": folder.write("rules", rules), "queries": [{"name": "by_query", "query": "waiting"}]});
    let members = [simulate("a", shop("a", 1))];
    for (model, value) in [("Org/Model", 3), ("Org/Other", 9)] {
        members[0].world().set_series(
            "shop/by_adapter",
            &[("model", model), ("queue", "web")],
            value,
        );
    }
    let config = json!({"prometheus": [entry], "rules": [{"metric": "by_*", "maxAge": "2s", "absentIsZero": true}]});
    let server: Server = serve(&members, config, "").await;
    let of_service = |name: &str| {
        format!("{CUSTOM}/namespaces/shop/services/web/{name}?metricLabelSelector=model=Org--Model")
    };
    let paths = [
        of_service("by_query"),
        of_service("by_rule"),
        format!("{EXTERNAL}/namespaces/shop/by_adapter?labelSelector=model=Org--Model"),
    ];
    for path in &paths {
        server.settles(path, "web=3").await;
    }
    length.store(0, Ordering::Relaxed);
    members[0].world().series.retain(|it| it.labels.get("model") != Some("Org/Model"));
    for (path, expected) in paths.iter().zip(["web=0", "web=0", "?=0"]) {
        server.settles(path, expected).await;
    }
    drop(store);
    server.settles(&paths[0], "web=0 !").await;
}
