//! Rancher, Open Cluster Management, labelled Secrets and ClusterProfile's Secret readers, each with
//! no right but those that we ship.

use base64::prelude::{BASE64_STANDARD, Engine};
use fleet_metrics::client::access::Access;
use fleet_metrics::sim::{self, Fault, Reach, SimMember};
use http::StatusCode;
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::gateway::{Gateway, TOKEN};
use crate::harness::server::Server;
use crate::harness::{METRICS, WEB_HITS, WEB_PODS, eventually, pair, pause, shop, simulate};
use crate::inventories::{in_member, provision, warns};

fn condition(kind: &str, status: &str) -> Value {
    json!({"type": kind, "status": status, "reason": "Probed", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"})
}

/// Each member's name and state.
async fn states(server: &Server) -> String {
    let report: Value = server.get(&format!("{METRICS}/clusters")).await.json();
    let row =
        |it: &Value| format!("{}={}", it["name"].as_str().unwrap(), it["state"].as_str().unwrap());
    report["items"].as_array().unwrap().iter().map(row).collect::<Vec<_>>().join(" ")
}

/// The failure of a proxy's tunnel is that member's, and must not reach the caller as its own.
async fn survives(server: &Server, gateway: &Gateway, code: StatusCode) {
    *gateway.failure.lock() = Some((code, "the tunnel is down\n"));
    eventually("the member's failure is told", true, async || {
        let answer = server.get(WEB_HITS).await;
        assert_eq!(answer.numbers(), [100.0], "{answer:?}");
        answer.warnings().contains(&format!("HTTP {code}"))
    })
    .await;
    server.process.logs("the tunnel is down").await;
    *gateway.failure.lock() = None;
    server.settles(WEB_HITS, "web=100").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ranchers_clusters_are_read_through_its_proxy() {
    let _turn = real_cluster_turn().await;
    let (hub, [a, b]) = (Cluster::start().await, pair());
    hub.define("provisioning.cattle.io/v1", "Cluster", "Namespaced").await;
    hub.add_namespace("fleet-default").await;
    let proxy = Gateway::start("/k8s/clusters/c-m-4x7", &b.access()).await;
    let proxied = Access {
        server: format!("{}/k8s/clusters/c-m-4x7", proxy.access.server),
        ..proxy.access.clone()
    };
    hub.put_kubeconfig(["fleet-default", "a-kubeconfig", "value"], &a.access()).await;
    hub.put_kubeconfig(["fleet-default", "b-kubeconfig", "value"], &proxied).await;
    let list = async |namespace: &str, name: &str, secret: &str, connected: &str| {
        let conditions = [condition("Ready", "False"), condition("Connected", connected)];
        hub.apply(json!({"apiVersion": "provisioning.cattle.io/v1", "kind": "Cluster", "metadata": {"namespace": namespace, "name": name},
            "status": {"ready": true, "clientSecretName": secret, "conditions": conditions}})).await;
    };
    list("fleet-default", "a", "a-kubeconfig", "True").await;
    list("fleet-default", "b", "b-kubeconfig", "True").await;
    list("fleet-default", "new", "", "True").await;
    list("default", "foreign", "absent", "True").await;
    let flags = "--inventory=rancher --inventory-namespace=fleet-default --max-age=0";
    let server = Server::with_shipped_rights(&hub, flags).await;
    assert_eq!(server.brief(WEB_PODS).await, "web-a=60m web-b=40m");
    assert_eq!(server.brief(WEB_HITS).await, "web=100");
    assert_eq!(
        states(&server).await,
        "fleet-default_a=Ready fleet-default_b=Ready fleet-default_new=NotReady"
    );
    let account = hub.service_account("fleet-metrics", "fleet-metrics").await;
    assert_eq!(account.get("/api/v1/namespaces/default/secrets").await.code, 403);
    survives(&server, &proxy, StatusCode::INTERNAL_SERVER_ERROR).await;
    list("fleet-default", "b", "b-kubeconfig", "False").await;
    server.settles(WEB_HITS, "web=60").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn managed_clusters_are_read_directly_or_through_cluster_proxy() {
    let _turn = real_cluster_turn().await;
    let (hub, [a, b]) = (Cluster::start().await, pair());
    let api_version = "cluster.open-cluster-management.io/v1";
    hub.define(api_version, "ManagedCluster", "Cluster").await;
    let list = async |member: &SimMember, config: Value, available: &str| {
        hub.apply(json!({"apiVersion": api_version, "kind": "ManagedCluster", "metadata": {"name": member.name},
            "spec": {"hubAcceptsClient": true, "managedClusterClientConfigs": [config]},
            "status": {"conditions": [condition("ManagedClusterConditionAvailable", available)]}})).await;
    };
    for member in [&a, &b] {
        hub.add_namespace(&member.name).await;
        let token: String = member.access().token.unwrap();
        hub.put_secret(
            &member.name,
            "fleet-metrics",
            &[("token", token.as_bytes()), ("ca.crt", member.ca.as_bytes())],
        )
        .await;
    }
    list(&a, json!({"url": a.access().server, "caBundle": BASE64_STANDARD.encode(&a.ca)}), "True")
        .await;
    list(&b, json!({"url": b.access().server}), "True").await;
    let direct = Server::with_shipped_rights(&hub, "--inventory=ocm --max-age=0").await;
    assert_eq!(direct.brief(WEB_HITS).await, "web=100");
    let account = hub.service_account("fleet-metrics", "fleet-metrics").await;
    assert_eq!(account.get("/api/v1/namespaces/a/secrets").await.code, 403);
    b.world().token = Some("renewed".to_owned());
    hub.put_secret("b", "fleet-metrics", &[("token", b"renewed"), ("ca.crt", b.ca.as_bytes())])
        .await;
    direct.settles(WEB_HITS, "web=100").await;
    list(&b, json!({"url": ""}), "True").await;
    warns(&direct, "use --ocm-cluster-proxy").await;
    list(&a, json!({"url": a.access().server}), "Unknown").await;
    eventually("a is lost", true, async || states(&direct).await.starts_with("a=NotReady")).await;
    drop(direct);

    // One member behind the proxy, and one in a kubeconfig to have a sum.
    hub.delete(&format!("/apis/{api_version}/managedclusters/a")).await;
    let proxy = Gateway::start("/b", &b.access()).await;
    hub.add_namespace("open-cluster-management-addon").await;
    hub.put_secret(
        "open-cluster-management-addon",
        "cluster-proxy-user-serving-cert",
        &[("tls.crt", proxy.chain.as_bytes())],
    )
    .await;
    hub.put_secret("b", "reader", &[("token", TOKEN.as_bytes())]).await;
    hub.put_kubeconfig(["default", "a", "value"], &a.access()).await;
    hub.kubectl("label secret a member=true").await.unwrap();
    let flags = format!(
        "--inventory=ocm,secrets --inventory-namespace=default --inventory-secret-selector=member --ocm-service-account=reader --ocm-cluster-proxy={}/ --max-age=0",
        proxy.access.server
    );
    let proxied = Server::with_shipped_rights(&hub, &flags).await;
    assert_eq!(proxied.brief(WEB_HITS).await, "web=100");
    for code in [StatusCode::BAD_REQUEST, StatusCode::BAD_GATEWAY] {
        survives(&proxied, &proxy, code).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn labelled_secrets_are_named_for_themselves_or_their_keys_and_are_untrusted() {
    let _turn = real_cluster_turn().await;
    let hub = Cluster::start().await;
    let members = [("a", 1), ("b", 2), ("c", 4), ("d", 8), ("e", 16)]
        .map(|(name, load)| simulate(name, shop(name, load)));
    let [a, b, c, d, e] = members.each_ref().map(|member| sim::kubeconfig([member]));
    let put = async |name: &str, data: &[(&str, &str)]| {
        let data: Vec<(&str, &[u8])> =
            data.iter().map(|(key, text)| (*key, text.as_bytes())).collect();
        hub.put_secret("default", name, &data).await;
        hub.kubectl(&format!("label secret {name} example.com/member=true")).await.unwrap();
    };
    put("istio-remote-secret", &[("west", &a), ("east", &b.replace('\n', "\r\n"))]).await;
    put("vc-team", &[("config", &c), ("token", "beside")]).await;
    put("kamaji", &[("admin.conf", &d), ("super-admin.conf", &d)]).await;
    hub.put_secret("default", "unlabelled", &[("value", e.as_bytes())]).await;
    let flags =
        "--inventory=secrets --inventory-secret-selector=example.com/member=true --max-age=0";
    let server = Server::with_shipped_rights(&hub, flags).await;
    assert_eq!(server.brief(WEB_HITS).await, "web=15");
    for (name, expected) in
        [("west", "web=1"), ("east", "web=2"), ("vc-team", "web=4"), ("kamaji", "web=8")]
    {
        assert_eq!(server.brief(&in_member(name)).await, expected);
    }
    hub.kubectl("label secret kamaji example.com/member-").await.unwrap();
    server.settles(WEB_HITS, "web=7").await;

    let (marker, mut hostile) =
        (server.folder.path("ran"), serde_json::from_str::<Value>(&e).unwrap());
    hostile["users"][0]["user"] =
        json!({"exec": {"apiVersion": "v1", "command": "touch", "args": [marker]}});
    put("hostile", &[("value", &hostile.to_string())]).await;
    warns(&server, "Secret default/hostile: exec of").await;
    put("other", &[("password", "s3cret")]).await;
    warns(&server, "Secret default/other: it holds no kubeconfig").await;
    assert!(!std::fs::exists(marker).unwrap() && !server.process.log().contains("s3cret"));
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster_profiles_need_no_plugin_and_keep_to_their_namespace() {
    let _turn = real_cluster_turn().await;
    let (hub, [a, b]) = (Cluster::start().await, pair());
    hub.define("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "Namespaced").await;
    hub.add_namespace("ours").await;
    hub.put_secret("ours", "a", &[("token", a.access().token.unwrap().as_bytes())]).await;
    hub.put_kubeconfig(["ours", "of-b", "config"], &b.access()).await;
    let list = async |[namespace, name, provider]: [&str; 3],
                      member: &SimMember,
                      settings: Value| {
        let cluster = json!({"server": member.access().server, "certificate-authority-data": BASE64_STANDARD.encode(&member.ca),
            "extensions": [{"name": "client.authentication.k8s.io/exec", "extension": settings}]});
        hub.apply(json!({"apiVersion": "multicluster.x-k8s.io/v1alpha1", "kind": "ClusterProfile", "metadata": {"namespace": namespace, "name": name},
            "status": {"conditions": [condition("ControlPlaneHealthy", "True")], "accessProviders": [{"name": provider, "cluster": cluster}]}})).await;
    };
    list(["ours", "a", "secretreader"], &a, json!({"clusterName": "a"})).await;
    list(["ours", "b", "kubeconfig-secretreader"], &b, json!({"name": "of-b", "key": "config"}))
        .await;
    list(["default", "for-another", "their-plugin"], &a, json!({})).await;
    let server =
        Server::with_shipped_rights(&hub, "--inventory=cluster-profile --inventory-namespace=ours")
            .await;
    assert_eq!(server.brief(WEB_HITS).await, "web=100");
    assert_eq!(states(&server).await, "ours_a=Ready ours_b=Ready");
    list(
        ["ours", "thief", "kubeconfig-secretreader"],
        &b,
        json!({"namespace": "default", "name": "x", "key": "y"}),
    )
    .await;
    warns(&server, "another namespace").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_that_cluster_api_is_still_creating_refuses_no_sum() {
    let _turn = real_cluster_turn().await;
    let (hub, [a, b]) = (Cluster::start().await, pair());
    hub.define("cluster.x-k8s.io/v1beta2", "Cluster", "Namespaced").await;
    b.fail(Fault::Status(503), Reach::Everything);
    for member in [&a, &b] {
        provision(&hub, "v1beta2", ["default", &member.name], &member.access()).await;
    }
    let server = Server::with_shipped_rights(&hub, "--inventory=cluster-api --max-age=0").await;
    for _ in 0..10 {
        assert_eq!(server.brief(WEB_HITS).await, "web=60");
        pause(100).await;
    }
    assert_eq!(states(&server).await, "default_a=Ready default_b=NotReady");
    b.recover();
    server.settles(WEB_HITS, "web=100").await;
    b.fail(Fault::Status(503), Reach::Everything);
    for _ in 0..10 {
        assert_eq!(server.brief(WEB_HITS).await, "web=100 !", "one that has answered is estimated");
        pause(100).await;
    }
}
