//! Joining Cluster API's clusters to Karmada, on real API servers.

use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::eventually;
use crate::harness::server::Server;
use crate::inventories::provision;

const CLUSTERS: &str = "/apis/cluster.karmada.io/v1alpha1/clusters";
const SECRETS: &str = "/api/v1/namespaces/karmada-cluster/secrets";
const LEADING: &str = "this replica now joins clusters";

#[tokio::test(flavor = "multi_thread")]
async fn clusters_are_joined_once_and_unjoined_when_deleted() {
    let _turn = real_cluster_turn().await;
    // The workload cluster doubles as the management cluster, as after a pivot.
    let (control_plane, workload) = tokio::join!(Cluster::karmada(), Cluster::start());
    workload.define("cluster.x-k8s.io/v1beta2", "Cluster", "Namespaced").await;
    let foreign: Value = json!({"apiVersion": "cluster.karmada.io/v1alpha1", "kind": "Cluster", "metadata": {"name": "taken"}, "spec": {"id": "x"}});
    control_plane.apply(foreign).await;
    let read = async |path: String| control_plane.admin.get(&path).await.json();
    let untouched: Value = read(format!("{CLUSTERS}/taken")).await;
    for name in ["taken", "has.dot"] {
        provision(&workload, "v1beta2", ["default", name], &workload.admin.access).await;
    }
    let flags: String = format!(
        "--inventory=cluster-api --cluster-api-join --cluster-api-kubeconfig={}",
        workload.kubeconfig
    );
    let first = Server::with_shipped_rights(&control_plane, &flags).await;
    first.process.logs("Cluster taken exists and was not created for this cluster").await;
    first.process.logs("Karmada allows only names").await;
    assert_eq!(
        workload.admin.get("/api/v1/namespaces/karmada-cluster").await.code,
        404,
        "nothing is created before names are checked"
    );

    // No token controller runs yet, so the first replica is killed halfway through the join.
    provision(&workload, "v1beta2", ["default", "edge"], &workload.admin.access).await;
    eventually("the join begins", 200, async || {
        workload.admin.get(&format!("{SECRETS}/karmada-edge")).await.code
    })
    .await;
    let second = Server::with_shipped_rights(&control_plane, &flags).await;
    assert!(!second.process.log().contains(LEADING));
    drop(first);
    let _tokens = workload.start_controllers("serviceaccount-token");
    second.process.logs(r#""joined""#).await;
    let (cluster, secret) =
        (read(format!("{CLUSTERS}/edge")).await, read(format!("{SECRETS}/edge")).await);
    assert_eq!(
        cluster["spec"]["id"],
        workload.admin.get("/api/v1/namespaces/kube-system").await.json()["metadata"]["uid"]
    );
    assert_eq!(cluster["spec"]["impersonatorSecretRef"]["name"], "edge-impersonator");
    assert_eq!(secret["metadata"]["ownerReferences"][0]["uid"], cluster["metadata"]["uid"]);
    let token: Vec<u8> = fleet_metrics::client::kubeconfig::decode_base64(
        secret["data"]["token"].as_str().unwrap(),
        "",
    )
    .unwrap();
    assert_eq!(
        workload
            .admin
            .with_token(str::from_utf8(&token).unwrap())
            .get("/api/v1/secrets")
            .await
            .code,
        200
    );
    drop(second);

    // A crash before the last steps would have left this. The Lease is freed to save the wait.
    let restart = async || {
        control_plane.delete("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/fleet-metrics-cluster-api-join").await;
        Server::with_shipped_rights(&control_plane, &flags).await
    };
    restart().await.process.logs(r#""joined""#).await;
    assert_eq!(read(format!("{CLUSTERS}/edge")).await, cluster, "a second join changes nothing");
    control_plane.delete(&format!("{CLUSTERS}/edge")).await;
    control_plane.delete(&format!("{SECRETS}/edge-impersonator")).await;
    restart().await.process.logs(r#""joined""#).await;
    assert_eq!(
        read(format!("{SECRETS}/edge")).await["metadata"]["ownerReferences"][0]["uid"],
        read(format!("{CLUSTERS}/edge")).await["metadata"]["uid"]
    );

    for name in ["edge", "taken"] {
        workload
            .delete(&format!("/apis/cluster.x-k8s.io/v1beta2/namespaces/default/clusters/{name}"))
            .await;
    }
    let _last = restart().await;
    eventually("the Secrets go", json!([]), async || {
        read(SECRETS.to_owned()).await["items"].clone()
    })
    .await;
    assert_eq!(read(CLUSTERS.to_owned()).await["items"], json!([untouched]));
}
