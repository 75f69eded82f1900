//! What replicas share through the control plane, and how they do without.

use fleet_metrics::sim::{Fault, Reach, SimMember};
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::server::Server;
use crate::harness::{CUSTOM, EXTERNAL, METRICS, WEB_HITS, eventually, pair, pause};

const FLAGS: &str = "--max-age=0";

async fn fleet() -> (Cluster, [SimMember; 2]) {
    let (control_plane, members) = (Cluster::karmada().await, pair());
    for member in &members {
        member.world().set_series("shop/backlog", &[("queue", &member.name)], 100);
        control_plane.join(&member.name, &member.access()).await;
    }
    (control_plane, members)
}

/// A Service's sum, a total, the same among the pods, and external series that differ by member.
async fn read_all(server: &Server) -> [String; 4] {
    let paths = [
        WEB_HITS.to_owned(),
        format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:cpu?metricLabelSelector=app=web"),
        format!("{CUSTOM}/namespaces/shop/pods/*/fleet-total:cpu?labelSelector=app=web"),
        format!("{EXTERNAL}/namespaces/shop/backlog"),
    ];
    let all = futures_util::future::join_all(paths.iter().map(|path| server.brief(path))).await;
    all.try_into().unwrap()
}

async fn problem(server: &Server) -> String {
    let report: Value = server.get(&format!("{METRICS}/clusters")).await.json();
    report["checkpoint"]["problem"].as_str().unwrap_or_default().to_owned()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_replica_estimates_as_the_busy_one() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b]) = fleet().await;
    control_plane.join("never", &b.access()).await;
    control_plane.set_ready("never", "False").await;
    let start = async || Server::with_shipped_rights(&control_plane, FLAGS).await;
    let (mut busy, standby) = (start().await, start().await);
    let whole = ["web=100", "shop=100m", "web-a=50m web-b=50m", "a=100 b=100"];
    assert_eq!(read_all(&busy).await, whole);

    b.fail(Fault::Status(503), Reach::Metrics);
    a.world().set_series("shop/services/web/hits", &[("verb", "get")], 90);
    a.world().pod_mut("shop", "web-a").unwrap().cpu_nanos = 90_000_000;
    let estimated = ["web=150 !", "shop=150m !", "web-a=75m web-b=75m !", "a=100 b=100 !"];
    assert_eq!(read_all(&busy).await, estimated);
    assert_eq!(busy.gauge("estimated_answers_total").await, 4);
    assert!(busy.get(WEB_HITS).await.warnings().contains(
        "member b cannot be read (HTTP 503 Service Unavailable), so its part is estimated"
    ));
    // The busy one has 10 s to tell the others.
    pause(10_000).await;
    assert_eq!(read_all(&standby).await, estimated);
    let since = async |server: &Server| {
        let explanation: Value = server.get(&format!("{WEB_HITS}?explain=true")).await.json();
        let rows: &Value = &explanation["steps"][0]["members"];
        assert_eq!([&rows[0]["value"], &rows[1]["estimate"]], ["90", "60"], "{explanation}");
        rows[1]["estimatedSince"].as_str().unwrap().to_owned()
    };
    let began: String = since(&busy).await;

    // What is new at SIGTERM is written too.
    let of_a = format!("{WEB_HITS}?metricLabelSelector=fleet-metrics/cluster=a");
    assert_eq!(busy.brief(&of_a).await, "web=90");
    busy.process.signal("TERM");
    assert!(busy.process.wait().await.success());
    drop(standby);
    let new = start().await;
    assert_eq!(read_all(&new).await, estimated);
    assert_eq!((since(&new).await, &*problem(&new).await), (began, ""));
    a.fail(Fault::Status(503), Reach::Metrics);
    assert_eq!(new.brief(&of_a).await, "web=90 !");

    let account = control_plane.service_account("fleet-metrics", "fleet-metrics").await;
    assert_eq!(account.get("/api/v1/namespaces/fleet-metrics/configmaps").await.code, 403);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_checkpoint_that_cannot_be_used_is_reported_and_stops_nothing() {
    let _turn = real_cluster_turn().await;
    let (control_plane, members) = fleet().await;
    let path = "/api/v1/namespaces/kube-system/configmaps/fleet-metrics-checkpoint";
    let metadata = json!({"namespace": "kube-system", "name": "fleet-metrics-checkpoint"});
    let stored = |version: &str| {
        let (data, binary) = (json!({"version": version}), json!({"checkpoint.json.gz": "AAAA"}));
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data, "binaryData": binary})
    };
    control_plane.apply(stored("2")).await;
    let mut server = Server::behind(&control_plane, FLAGS).await;
    let forbidden = Server::with_shipped_rights(&control_plane, FLAGS).await;
    control_plane
        .kubectl("delete rolebinding -n fleet-metrics fleet-metrics-checkpoint")
        .await
        .unwrap();
    for server in [&server, &forbidden] {
        assert_eq!(server.brief(WEB_HITS).await, "web=100");
    }
    members[1].fail(Fault::Status(503), Reach::Metrics);
    for (server, cause) in [(&server, "the newer version 2"), (&forbidden, "403")] {
        eventually(cause, true, async || {
            assert_eq!(server.brief(WEB_HITS).await, "web=100 !");
            problem(server).await.contains(cause)
        })
        .await;
        assert_eq!(server.gauge("checkpoint_failing").await, 1);
    }
    server.process.signal("TERM");
    server.process.wait().await;
    assert_eq!(control_plane.admin.get(path).await.json()["binaryData"], stored("2")["binaryData"]);

    control_plane.apply(stored("1")).await;
    let server = Server::behind(&control_plane, FLAGS).await;
    server.process.logs("it is damaged").await;
    assert_eq!(server.brief(WEB_HITS).await, "503");
    eventually("it is replaced", 0, async || server.gauge("checkpoint_failing").await).await;
}
