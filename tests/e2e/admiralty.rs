//! An Admiralty source cluster, whose proxy pods have no metrics of their own.

use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{self, Fault, Reach};
use serde_json::{Value, json};

use crate::aggregator::{autoscale, average, cpu_at_half, scales_to};
use crate::harness::cluster::{Cluster, real_cluster_turn, running_pod};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{CUSTOM, METRICS, WEB_PODS, eventually, simulate};

const API_VERSION: &str = "multicluster.admiralty.io/v1alpha1";

async fn add_target(source: &Cluster, namespace: &str, name: &str, spec: Value) {
    let kind: &str = if namespace.is_empty() { "ClusterTarget" } else { "Target" };
    source.apply(json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})).await;
}

/// Creates a proxy pod on a virtual node, and returns its UID.
async fn add_proxy(source: &Cluster, name: &str, node: &str) -> String {
    let mut pod: Value = running_pod(
        "shop",
        name,
        json!({"app": "web", "multicluster.admiralty.io/has-finalizer": "true"}),
    );
    (pod["spec"]["schedulerName"], pod["spec"]["nodeName"]) =
        ("admiralty-proxy".into(), node.into());
    source.apply(pod).await;
    source.admin.get(&format!("/api/v1/namespaces/shop/pods/{name}")).await.json()["metadata"]["uid"].as_str().unwrap().to_owned()
}

fn delegate(parent_uid: &str, load: u64) -> Workload {
    let labels = [
        ("multicluster.admiralty.io/parent-uid", parent_uid),
        ("multicluster.admiralty.io/app", "web"),
    ];
    Workload::new(&labels, load, 1).with_metric("qps", load as i64)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stock_autoscaler_scales_on_delegates() {
    let _turn = real_cluster_turn().await;
    let source = Cluster::start().await;
    source.define(API_VERSION, "Target", "Namespaced").await;
    source.define(API_VERSION, "ClusterTarget", "Cluster").await;
    source.add_namespace("shop").await;
    let [mut east, mut west, mut local]: [World; 3] = Default::default();
    east.allowed_namespaces = Some(vec!["shop".to_owned()]);
    east.put_pod("private", "hidden", Workload::new(&[], 1, 1));
    let uid: String = add_proxy(&source, "web-1", "admiralty-shop-east").await;
    east.put_pod("shop", "web-1-abcde", Workload { has_sidecar: true, ..delegate(&uid, 100) });
    let uid: String = add_proxy(&source, "web-2", "admiralty-west").await;
    east.put_pod("shop", "web-2-loser", delegate(&uid, 999));
    west.put_pod("shop", "web-2-fghij", delegate(&uid, 200));
    west.put_pod("shop", "of-another-source", delegate("0000", 7));
    // With `self`, the proxy and its delegate are in one cluster, and here both match the selector.
    let uid: String = add_proxy(&source, "web-3", "admiralty-shop-here").await;
    let labels = [("multicluster.admiralty.io/parent-uid", uid.as_str()), ("app", "web")];
    source.apply(running_pod("shop", "web-3-klmno", json!({labels[0].0: uid}))).await;
    local.put_pod("shop", "web-3-klmno", Workload::new(&labels, 120, 1));
    source.apply(running_pod("shop", "web-plain", json!({"app": "web"}))).await;
    local.put_pod("shop", "web-plain", Workload::new(&[("app", "web")], 180, 1));
    local.token = Some(String::new());
    let (east, west, metrics_server) =
        (simulate("east", east), simulate("west", west), simulate("metrics-server", local));

    source.put_kubeconfig(["shop", "east", "config"], &east.access()).await;
    source
        .put_secret(
            "default",
            "both",
            &[("kubeconfig", sim::kubeconfig([&east, &west]).as_bytes())],
        )
        .await;
    add_target(&source, "shop", "east", json!({"kubeconfigSecret": {"name": "east"}})).await;
    add_target(&source, "shop", "here", json!({"self": true})).await;
    let both: Value = json!({"kubeconfigSecret": {"namespace": "default", "name": "both", "key": "kubeconfig", "context": "west"}});
    add_target(&source, "", "west", both.clone()).await;
    let spec: Value = json!({"type": "ExternalName", "externalName": "localhost", "ports": [{"port": metrics_server.address.port()}]});
    source.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "kube-system", "name": "metrics-server"}, "spec": spec})).await;

    let server = Server::with_shipped_rights(
        &source,
        "--inventory=admiralty --max-age=1s --max-stale=0 --metrics-server-insecure-tls",
    )
    .await;
    source.aggregate(&KARMADA_APIS, server.port, Some(&source.ca.certificate)).await;
    server.settles(WEB_PODS, "web-1=100m web-2=200m web-3=120m web-plain=180m").await;
    server
        .settles(
            &format!("{METRICS}/pods"),
            "of-another-source=7m web-1=100m web-2=200m web-3=120m web-plain=180m",
        )
        .await;
    let proxy: Value = server.get(&format!("{METRICS}/namespaces/shop/pods/web-1")).await.json();
    assert_eq!(
        (&proxy["metadata"]["labels"]["app"], proxy["containers"].as_array().unwrap().len()),
        (&json!("web"), 1)
    );
    server
        .settles(
            &format!("{CUSTOM}/namespaces/shop/pods/*/qps"),
            "of-another-source=7 web-1=100 web-2=200",
        )
        .await;
    server.settles(&format!("{CUSTOM}/namespaces/shop/pods/web-2/qps"), "web-2=200").await;
    assert!(
        east.take_log()
            .iter()
            .all(|path| !path.contains("/pods") || path.contains("/namespaces/shop/"))
    );

    let total: String =
        format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:cpu?metricLabelSelector=app%3Dweb");
    // The delegate's own sidecar counts here, since its own requests would too.
    server.settles(&total, "shop=700m").await;

    let _controllers = source.start_controllers("horizontalpodautoscaling");
    autoscale(&source, "cpu", cpu_at_half()).await;
    scales_to(&source, "cpu", 12).await;
    // The two pods without this metric count as idle: 300 over four pods, against a target of 30.
    autoscale(
        &source,
        "qps",
        json!({"type": "Pods", "pods": {"metric": {"name": "qps"}, "target": average("30")}}),
    )
    .await;
    scales_to(&source, "qps", 10).await;

    let warns = async |server: &Server, text: &str| {
        eventually(text, true, async || server.get(WEB_PODS).await.warnings().contains(text)).await
    };
    add_target(&source, "shop", "thief", both).await;
    warns(&server, "Secret shop/both does not exist").await;
    east.fail(Fault::Status(403), Reach::Metrics);
    warns(&server, "member shop_east cannot be read (HTTP 403 Forbidden), so it is left out; grant its credentials the role in manifests/member").await;
    warns(
        &Server::with_shipped_rights(&source, "--inventory=admiralty").await,
        "--metrics-server-ca-file",
    )
    .await;
    let ca: String = source.folder.write("metrics-server.crt", &metrics_server.ca);
    let flags: String = format!("--inventory=admiralty --metrics-server-ca-file={ca}");
    // Its authority is now trusted, so that only its name is found wrong.
    warns(&Server::with_shipped_rights(&source, &flags).await, "not valid for name").await;
}
