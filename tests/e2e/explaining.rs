//! `explain`, `autoscalers`, `metrics`, and the log of queries that turn.

use fleet_metrics::client::kubeconfig;
use fleet_metrics::sim::world::World;
use fleet_metrics::sim::{self, Fault, Reach};
use serde_json::{Value, json};

use crate::aggregator::{autoscale, average, cpu_at_half, real_member};
use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::process::{Folder, fleet_metrics};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{
    CUSTOM, EXTERNAL, METRICS, WEB_HITS, WEB_PODS, eventually, pair, pause, shop, simulate,
};

const RULES: &str = "apiVersion: fleet-metrics/v1
members: {exclude: [old]}
rules:
  - {metric: q*, merge: max, members: [a]}
  - {metric: qps, merge: sum}
  - {metric: hitz, allowPartial: true}
  - {metric: 'fleet-total:cpu', allowPartial: true}";

/// Runs a command that has to succeed, with the ages in its output made equal.
pub async fn shown(arguments: &str) -> String {
    let (code, text) = fleet_metrics(arguments).await;
    assert_eq!(code, 0, "{text}");
    regex::Regex::new(r" \d+s ").unwrap().replace_all(&text, " AGE ").into_owned()
}

pub fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_and_metrics_read_members_with_no_server() {
    let ([a, b], folder) = (pair(), Folder::default());
    a.world().set_series("shop/backlog", &[("queue", "orders")], 7);
    let members = [a, b, simulate("empty", World::default()), simulate("old", shop("old", 1))];
    let source: String = format!(
        "--member-kubeconfig={} --config={}",
        folder.write("members", sim::kubeconfig(&members)),
        folder.write("config", RULES)
    );
    assert_eq!(
        shown(&format!("explain {WEB_HITS} {source}")).await,
        "MEMBER SHARE VALUE ITEMS AGE SOURCE REASON
a fresh 60 1 AGE its API, v1beta2
b fresh 40 1 AGE its API, v1beta2
empty absent - - - its API, v1beta2 it has no such series
old absent - - - - the config file excludes it
Merge: sum (hits of services; no rule)
Answer: 100"
    );
    for (path, parts) in [
        (WEB_PODS, &["a fresh 60m 60Mi 1", "2 items, together 100m 100Mi", "web-b 40m 40Mi"][..]),
        (
            &format!("{CUSTOM}/namespaces/shop/pods/db-0/qps"),
            &[
                "b absent - - - - it is not among the rule's members",
                "max (qps of pods; rule \"q*\")",
            ],
        ),
        (
            &format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:cpu"),
            &["a fresh 120m 2", "b fresh 80m 2", "which allows partial", "Answer: 200m"],
        ),
        (
            &format!("{CUSTOM}/namespaces/shop/pods/*/external:backlog"),
            &["a fresh 7 1", "divided evenly", "1.75"],
        ),
        (
            &format!("{METRICS}/namespaces/shop/pods/db-0"),
            &[
                "Answer: 409",
                "kubectl get podmetrics -n shop -l fleet-metrics/cluster=a --field-selector metadata.name=db-0",
            ],
        ),
    ] {
        assert_has(&shown(&format!("explain {path} {source}")).await, parts);
    }
    assert_eq!(
        shown(&format!("metrics {source}")).await,
        "NAME OF MERGE RULE MEMBERS
backlog (external) max - a
hits services sum - a,b
qps nodes max q* a,b
qps pods max q* a,b
Unused rule \"qps\": an earlier rule takes every metric that it matches.
Unused rule \"hitz\": no member lists a metric that it matches."
    );
    let listed: Value =
        serde_json::from_str(&shown(&format!("metrics HIT -o json {source}")).await).unwrap();
    assert_eq!(
        listed["items"],
        json!([{"name": "hits", "resource": "services", "members": ["a", "b"], "rule": null, "merge": "sum"}])
    );

    members[1].fail(Fault::Status(500), Reach::Metrics);
    let explained: Value =
        serde_json::from_str(&shown(&format!("explain {WEB_HITS} -o json {source}")).await)
            .unwrap();
    assert_eq!(
        (&explained["answer"]["code"], &explained["steps"][0]["members"][1]["verdict"]),
        (&json!(503), &json!("missing"))
    );
    for (arguments, cause) in [
        ("web", "expected hpa/NAME"),
        (&format!("{WEB_HITS} --since=1h"), "needs a running server"),
    ] {
        let (code, refusal) = fleet_metrics(&format!("explain {arguments} {source}")).await;
        assert!(code == 1 && refusal.contains(cause), "{refusal}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_and_the_history_tell_of_a_night() {
    let members = pair();
    let server = Server::standalone(
        &members,
        "--max-age=0 --max-stale=4s --max-hold=0s --logging-format=json",
    )
    .await;
    server.settles(WEB_HITS, "web=100").await;
    members[1].fail(Fault::Status(500), Reach::Metrics);
    for expected in ["web=100 !", "503"] {
        server.settles(&format!("{WEB_HITS}?token=hidden"), expected).await;
    }
    members[1].recover();
    members[1].world().set_series("shop/services/web/hits", &[("verb", "get")], 90);
    server.settles(WEB_HITS, "web=150").await;
    pause(50).await;

    let log: String = server.process.log();
    let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let turns: Vec<Value> =
        lines.filter(|line| line["query"] == WEB_HITS && line["caller"] == "owner").collect();
    let fields = |turn: &Value| {
        ["message", "members", "value", "parts", "before"]
            .map(|key| turn[key].as_str().unwrap_or("-"))
            .join(" | ")
    };
    assert_eq!(
        turns.iter().map(fields).collect::<Vec<_>>(),
        [
            "query turned flagged | b | 100 | a=60,b=40 | 100",
            "query turned refused | b | - | a=60 | 100",
            "query recovered | - | 150 | - | -"
        ]
    );
    assert!(turns[1]["causes"].as_str().unwrap().contains("HTTP 500") && !log.contains("hidden"));

    let own: String = server.folder.path("fleet-metrics.kubeconfig");
    let history: String = shown(&format!("explain {WEB_HITS} --since=1h --kubeconfig={own}")).await;
    assert_has(
        &history,
        &["150 |", "!!!!", "Z whole 100 1", "Z flagged 100 1", "Z refused -", "Z whole 150 1"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn autoscalers_are_checked_on_a_control_plane_with_only_the_peers_apis() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b]) = (Cluster::karmada().await, pair());
    a.world().set_series("shop/backlog", &[("queue", "orders")], 7);
    let idle = simulate("idle", World::default());
    for member in [&a, &b, &idle] {
        control_plane.join(&member.name, &member.access()).await;
    }
    let server = Server::behind(&control_plane, "").await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    control_plane.add_namespace("shop").await;
    control_plane.define("autoscaling.karmada.io/v1alpha1", "FederatedHPA", "Namespaced").await;
    let on_object = |kind: &str, name: &str, metric: Value| {
        json!({"type": "Object", "object": {
            "describedObject": {"apiVersion": "v1", "kind": kind, "name": name}, "metric": metric, "target": average("50"),
        }})
    };
    let total = json!({"name": "fleet-total:cpu", "selector": {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]}});
    autoscale(&control_plane, "web", on_object("Namespace", "shop", total)).await;
    let on_pods = |name: &str| json!({"type": "Pods", "pods": {"metric": {"name": name}, "target": average("20")}});
    let federate = async |metrics: Value| {
        let workload = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
        control_plane.apply(json!({"apiVersion": "autoscaling.karmada.io/v1alpha1", "kind": "FederatedHPA",
            "metadata": {"namespace": "shop", "name": "web"}, "spec": {"scaleTargetRef": workload, "metrics": metrics}})).await;
    };
    federate(json!([
        cpu_at_half(),
        on_pods("qps"),
        on_object("Service", "web", json!({"name": "hits"}))
    ]))
    .await;
    let admin: String = format!("--kubeconfig={}", control_plane.kubeconfig);
    assert_has(
        &shown(&format!("autoscalers -A {admin}")).await,
        &[
            "shop hpa/web Object Namespace/shop fleet-total:cpu 50 a pod 0.025 a pod 4 1 flagged",
            "shop fhpa/web Resource cpu 50% 50% 4 5 flagged",
            "shop fhpa/web Pods qps 20 a pod 50 a pod 4 5 flagged",
            "shop fhpa/web Object Service/web hits 50 a pod 25 a pod 4 5 flagged",
            "leave horizontalpodautoscaling off",
        ],
    );
    assert_has(
        &shown(&format!("explain fhpa/web -n shop {admin}")).await,
        &[
            "Metric: Pods qps, target 20 a pod",
            "idle absent - - - - it has no matching pods",
            "Answer: 100",
        ],
    );
    assert_has(
        &shown(&format!("explain {EXTERNAL}/namespaces/shop/backlog {admin}")).await,
        &["not registered", "Answer: 7"],
    );
    assert_has(&shown(&format!("metrics {admin}")).await, &["hits services sum - a,b"]);

    let external = json!({"type": "External", "external": {"metric": {"name": "backlog"}, "target": average("5")}});
    federate(json!([
        on_pods("qsp"),
        external.clone(),
        on_object("Namespace", "shop", json!({"name": "external:backlog"}))
    ]))
    .await;
    autoscale(&control_plane, "podless", cpu_at_half()).await;
    let (code, report) = fleet_metrics(&format!("autoscalers -n shop {admin}")).await;
    assert_eq!(code, 3);
    assert_has(
        &report,
        &[
            "Pods qsp 20 a pod - 4 4 lacking",
            "did you mean qps?",
            "rejects External",
            "is not registered",
            "external:backlog 50 a pod 1.75 a pod 4 4 unsafe",
            "needs Pod objects",
        ],
    );
    let (_, report) = fleet_metrics(&format!("autoscalers -n shop -o json {admin}")).await;
    assert_eq!(
        serde_json::from_str::<Value>(&report).unwrap()["items"][2]["nearMatches"],
        json!(["qps"])
    );

    // Alice may read one namespace's pod metrics, and nothing else.
    let alice = control_plane.admin.with_token("token-of-alice").access;
    let alice: String = format!(
        "--kubeconfig={}",
        server.folder.write("alice", kubeconfig::render([("alice", &alice)]))
    );
    control_plane
        .grant(
            "alice",
            "shop",
            json!({"apiGroups": ["metrics.k8s.io"], "resources": ["pods"], "verbs": ["list"]}),
        )
        .await;
    eventually("alice may look", 0, async || {
        fleet_metrics(&format!("explain {WEB_PODS} {alice}")).await.0
    })
    .await;
    let limited: String = shown(&format!("explain {WEB_PODS} {alice}")).await;
    assert!(limited.contains("a fresh 60m") && !limited.contains("idle"), "{limited}");
    for command in [
        &format!("explain {WEB_HITS}"),
        "explain hpa/web -n shop",
        "metrics",
        "autoscalers -n shop",
        "top -n shop --by workload",
    ] {
        let (code, refusal) = fleet_metrics(&format!("{command} {alice}")).await;
        assert!(code == 1 && refusal.contains("\"alice\" cannot"), "{command}: {refusal}");
    }
    assert_has(
        &shown(&format!("top -n shop --by workload {admin}")).await,
        &["shop ReplicaSet/app-5d8f7c9b6d 4 200m 400m 50%"],
    );
    let advice: &str =
        "get podmetrics -n shop -l fleet-metrics/cluster=a --field-selector metadata.name=db-0";
    assert!(control_plane.kubectl("top pod -n shop db-0").await.unwrap_err().contains(advice));
    let row: String = control_plane.kubectl(&format!("{advice} --no-headers")).await.unwrap();
    assert!(row.starts_with("db-0 ") && row.contains("60") && row.lines().count() == 1, "{row}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_cluster_is_reviewed_straight_from_its_kubeconfig() {
    let _turn = real_cluster_turn().await;
    let (cluster, _back_end) =
        real_member("east", "custom.metrics.k8s.io/v1beta2", [80, 10, 90, 10]).await;
    autoscale(&cluster, "web", cpu_at_half()).await;
    let source: String = format!("--member-kubeconfig={}", cluster.kubeconfig);
    assert_has(
        &shown(&format!("autoscalers -A {source}")).await,
        &["admin shop hpa/web Resource cpu 50% 80% 4 4 flagged"],
    );
    assert_has(
        &shown(&format!("explain hpa/web -n shop {source}")).await,
        &["admin fresh 160m 128Mi 2"],
    );
    assert_eq!(
        shown(&format!("top --by namespace -o csv {source}")).await,
        "NAMESPACE,PODS,CPU(millicores),CPU-REQ(millicores),CPU-REQ%,CPU-LIM(millicores),CPU-LIM%,MEMORY(MiB),MEMORY-REQ(MiB),MEMORY-REQ%,MEMORY-LIM(MiB),MEMORY-LIM%,CPU-UNUSED(millicores),MEMORY-UNUSED(MiB)
shop,2,160,200,80,,,128,,,,,40,"
    );
    assert_has(
        &shown(&format!("top pods -n shop web-east1 -o wide {source}")).await,
        &["admin web-east1 80m 64Mi 100m - - - Pod/web-east1 20"],
    );
}
