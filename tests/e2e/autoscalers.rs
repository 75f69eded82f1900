//! `autoscalers` beside the real stock controller, and the manifests that it suggests.

use std::process::Command;

use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{Fault, Reach, SimMember};
use serde_json::{Value, json};

use crate::aggregator::{autoscale, average, cpu_at_half, scales_to};
use crate::explaining::{assert_has, shown};
use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::process::{BINARY, Folder, fleet_metrics, run};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{CUSTOM, eventually, simulate};

/// Two members with two pods each. A pod uses 75m and 64Mi in each of two containers, and has 30 `qps`.
pub async fn fleet(flags: &str) -> (Cluster, [SimMember; 2], Server) {
    let control_plane = Cluster::karmada().await;
    let members = ["a", "b"].map(|name| {
        let mut world = World::default();
        for pod in [format!("web-{name}"), "web-0".to_owned()] {
            let usage = Workload::new(&[("app", "web")], 75, 64).with_metric("qps", 30);
            world.put_pod("shop", &pod, Workload { has_sidecar: true, ..usage });
        }
        world.set_series("shop/services/web/hits", &[], 50);
        world.set_series("shop/backlog", &[("queue", "orders")], 70);
        simulate(name, world)
    });
    for member in &members {
        control_plane.join(&member.name, &member.access()).await;
    }
    let server = Server::behind(&control_plane, &format!("--max-age=1s {flags}")).await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    control_plane.add_namespace("shop").await;
    (control_plane, members, server)
}

pub fn on_object(kind: &str, metric: Value, target: Value) -> Value {
    let name: &str = if kind == "Namespace" { "shop" } else { "web" };
    json!({"type": "Object", "object": {"describedObject": {"apiVersion": "v1", "kind": kind, "name": name}, "metric": metric, "target": target}})
}

pub fn on_pods(name: &str, target: &str) -> Value {
    json!({"type": "Pods", "pods": {"metric": {"name": name}, "target": average(target)}})
}

fn total_of(app: &str) -> Value {
    on_object(
        "Namespace",
        json!({"name": "fleet-total:qps", "selector": {"matchLabels": {"app": app}}}),
        average("30"),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn what_looks_well_and_is_not_is_told() {
    let _turn = real_cluster_turn().await;
    let (control_plane, members, _server) = fleet("").await;
    let admin: String = format!("-n shop --kubeconfig={}", control_plane.kubeconfig);
    let says = async |code: i32, parts: &[&str]| {
        eventually(parts[0], "", async || {
            let (own, text) = fleet_metrics(&format!("autoscalers {admin}")).await;
            if own == code && parts.iter().all(|it| text.contains(it)) {
                String::new()
            } else {
                format!("{own}: {text}")
            }
        })
        .await;
    };
    autoscale(&control_plane, "web", total_of("wbe")).await;
    says(3, &["30 a pod 0 a pod 4 - lacking", "the workload's selector is app=web"]).await;
    autoscale(
        &control_plane,
        "web",
        on_object(
            "Service",
            json!({"name": "hits"}),
            json!({"type": "Value", "averageValue": "25"}),
        ),
    )
    .await;
    says(3, &["hits 25 a pod 25 a pod 4 4 lacking", "lacks the field that its type names"]).await;
    autoscale(&control_plane, "web", total_of("web")).await;
    let controllers = control_plane.start_controllers("horizontalpodautoscaling");
    says(0, &["fleet-total:qps 30 a pod 30 a pod 4 4 ok"]).await;
    control_plane.delete("/apis/apps/v1/namespaces/shop/deployments/web").await;
    says(3, &["AbleToScale=False", "FailedGetScale", "cannot read the scale of web"]).await;
    autoscale(&control_plane, "web", total_of("web")).await;
    says(0, &["4 4 ok"]).await;
    drop(controllers);

    control_plane.define("work.karmada.io/v1alpha2", "ResourceBinding", "Namespaced").await;
    let place = async |each: u32, scheduling: Value| {
        let clusters = ["a", "b"].map(|name| json!({"name": name, "replicas": each}));
        control_plane.apply(json!({"apiVersion": "work.karmada.io/v1alpha2", "kind": "ResourceBinding", "metadata": {"namespace": "shop", "name": "web-deployment"},
            "spec": {"clusters": clusters, "placement": scheduling}})).await;
    };
    place(4, json!({})).await;
    says(0, &["4 4 unsafe", "in each of 2 members, which is 8 pods"]).await;
    place(2, json!({"replicaScheduling": {"replicaSchedulingType": "Divided"}})).await;

    // KEDA's own API is not registered here, so only following the trigger can give a value.
    control_plane.define("keda.sh/v1alpha1", "ScaledObject", "Namespaced").await;
    let url: String = format!(
        "https://control-plane:5443{CUSTOM}/namespaces/shop/metrics/fleet-total:qps?metricLabelSelector=app%3Dweb"
    );
    control_plane.apply(json!({"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "metadata": {"namespace": "shop", "name": "keda"},
        "spec": {"scaleTargetRef": {"name": "web"}, "triggers": [{"type": "metrics-api", "metadata": {"url": url, "targetValue": "30"}}]}})).await;
    says(
        0,
        &["scaledobject/keda External fleet-total:qps 30 a pod 30 a pod 4 4", "KEDA has made no"],
    )
    .await;
    autoscale(&control_plane, "web", json!({"type": "External", "external": {"metric": {"name": "s0-metric-api-items-0-value"}, "target": average("30")}})).await;
    let owner = json!({"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "name": "keda", "uid": "1"});
    let hpa: &str = "/apis/autoscaling/v2/namespaces/shop/horizontalpodautoscalers/web";
    control_plane.patch(hpa, json!({"metadata": {"ownerReferences": [owner]}})).await;
    control_plane
        .patch(
            "/apis/keda.sh/v1alpha1/namespaces/shop/scaledobjects/keda/status",
            json!({"status": {"hpaName": "web"}}),
        )
        .await;
    says(0, &["hpa/web External fleet-total:qps 30 a pod 30 a pod 4 4 ok"]).await;
    members[1].fail(Fault::Status(500), Reach::Metrics);
    says(0, &["4 4 flagged", "member b cannot be read", "its part is estimated"]).await;
    assert_has(
        &shown(&format!("explain scaledobject/keda {admin}")).await,
        &["Estimate: b counts for 60", "Answer: 120"],
    );
    members[1].recover();
    control_plane.delete("/apis/keda.sh/v1alpha1/namespaces/shop/scaledobjects/keda").await;
    control_plane.delete(hpa).await;

    control_plane.define("autoscaling.karmada.io/v1alpha1", "FederatedHPA", "Namespaced").await;
    let failed =
        json!({"type": "ScalingActive", "status": "False", "reason": "FailedGetResourceMetric"});
    control_plane.apply(json!({"apiVersion": "autoscaling.karmada.io/v1alpha1", "kind": "FederatedHPA", "metadata": {"namespace": "shop", "name": "web"},
        "spec": {"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}, "maxReplicas": 50, "metrics": [cpu_at_half()]},
        "status": {"conditions": [failed]}})).await;
    says(3, &["Resource cpu 50% 150% 4 12 lacking", "pauses for up to 1,000 s"]).await;
    control_plane.set_ready("b", "False").await;
    says(3, &["2 of its replicas are stranded in b"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stock_controller_reaches_the_right_count_with_each_suggestion() {
    let _turn = real_cluster_turn().await;
    let (control_plane, _members, _server) = fleet("").await;
    let _controllers = control_plane.start_controllers("horizontalpodautoscaling");
    let admin: String = format!("-n shop --kubeconfig={}", control_plane.kubeconfig);
    let apply = async |arguments: &str| {
        let mut command = Command::new(BINARY);
        let text: String =
            run(command.args(["autoscalers", "--suggest"]).args(arguments.split(' ')))
                .await
                .unwrap();
        let path: String = control_plane.folder.write("suggested", &text);
        assert!(control_plane.kubectl(&format!("apply -f {path}")).await.is_ok(), "{text}");
    };
    let value = |amount: &str| json!({"type": "Value", "value": amount});
    for (metric, expected) in [
        (cpu_at_half(), 12),
        (json!({"type": "Resource", "resource": {"name": "memory", "target": average("64Mi")}}), 8),
        (
            json!({"type": "ContainerResource", "containerResource": {"name": "cpu", "container": "app", "target": average("60m")}}),
            5,
        ),
        (on_pods("qps", "20"), 6),
        (
            json!({"type": "External", "external": {"metric": {"name": "backlog"}, "target": value("10")}}),
            7,
        ),
        (on_object("Service", json!({"name": "hits"}), value("20")), 5),
    ] {
        autoscale(&control_plane, "web", metric).await;
        apply(&admin).await;
        scales_to(&control_plane, "web", expected).await;
    }
    let old: &str = "apiVersion: autoscaling/v1\r\nkind: HorizontalPodAutoscaler\r\nmetadata: {name: web}\r\nspec:\r\n  maxReplicas: 9\r\n  targetCPUUtilizationPercentage: 75\r\n  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}\r\n";
    apply(&format!("{admin} -f {}", control_plane.folder.write("old", old))).await;
    scales_to(&control_plane, "web", 8).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_with_its_workload_needs_no_cluster() {
    let folder = Folder::default();
    let suggest = async |name: &str, text: &str| {
        let arguments = format!(
            "autoscalers --suggest --kubeconfig={} -f {}",
            folder.path("none"),
            folder.write(name, text)
        );
        fleet_metrics(&arguments).await
    };
    let hpa: &str = "kind: HorizontalPodAutoscaler\nmetadata: {name: \"web\\nkind: Evil\", namespace: shop}\nspec: {scaleTargetRef: {kind: Deployment, name: web}}\n";
    let (code, text) =
        suggest("both", &format!("{}---\n{hpa}", include_str!("../../examples/web.yaml"))).await;
    assert!(code == 0 && !text.contains("\nkind: Evil\n#"), "{text}");
    assert_has(
        &text,
        &["# Problem: it needs Pod objects", "fleet-total:cpu-utilization", "app: web"],
    );
    assert_has(
        &suggest("alone", hpa).await.1,
        &[
            "# No manifest: its workload has to be known",
            "its workload's selector is not in the file",
        ],
    );
    let (code, text) = suggest("other", "kind: Secret").await;
    assert!(code == 1 && text.contains("holds no HorizontalPodAutoscaler"), "{text}");
}
