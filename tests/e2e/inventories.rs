//! Cluster API, the ConfigMap, ClusterProfile and Argo CD, alone and together.

use base64::prelude::{BASE64_STANDARD, Engine};
use fleet_metrics::client::access::Access;
use fleet_metrics::sim::world::Workload;
use fleet_metrics::sim::{self, Fault, Reach, SimMember};
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::process::Folder;
use crate::harness::server::Server;
use crate::harness::{METRICS, WEB_HITS, WEB_PODS, eventually, pair, shop, simulate};

pub async fn provision(
    management: &Cluster,
    version: &str,
    [namespace, name]: [&str; 2],
    access: &Access,
) {
    management.put_kubeconfig([namespace, &format!("{name}-kubeconfig"), "value"], access).await;
    let metadata: Value = json!({"namespace": namespace, "name": name});
    management.apply(json!({"apiVersion": format!("cluster.x-k8s.io/{version}"), "kind": "Cluster", "metadata": metadata, "status": {"phase": "Provisioned"}})).await;
}

pub fn in_member(name: &str) -> String {
    format!("{WEB_HITS}?labelSelector=fleet-metrics/cluster%3D{name}")
}

pub async fn warns(server: &Server, text: &str) {
    eventually(text, true, async || server.get(WEB_PODS).await.warnings().contains(text)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster_api_clusters_appear_rotate_and_leave() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b]) = (Cluster::start().await, pair());
    let server =
        Server::with_shipped_rights(&control_plane, "--inventory=cluster-api --max-age=10m").await;
    let absent = server.get(WEB_PODS).await;
    assert!(
        absent.code == 503
            && absent.text().contains("cluster-api has not been read (it does not exist"),
        "{absent:?}"
    );

    control_plane.define("cluster.x-k8s.io/v1alpha4", "Cluster", "Namespaced").await;
    control_plane.add_namespace("tenant").await;
    provision(&control_plane, "v1alpha4", ["default", "prod"], &a.access()).await;
    provision(&control_plane, "v1alpha4", ["tenant", "prod"], &b.access()).await;
    server.settles(WEB_HITS, "web=100").await;
    assert_eq!(server.brief(&in_member("tenant_prod")).await, "web=40");

    let before: u64 = b.traffic().metrics_requests;
    let is_watched = async || b.take_log().iter().any(|path| path.contains("pods?watch"));
    eventually("the watch starts", true, is_watched).await;
    b.world().token = Some("rewritten".to_owned());
    provision(&control_plane, "v1alpha4", ["tenant", "prod"], &b.access()).await;
    eventually("the watch resumes with the new token", true, async || {
        assert_eq!(server.brief(WEB_HITS).await, "web=100");
        b.take_log()
            .iter()
            .inspect(|path| assert!(!path.contains("pods?limit="), "the index was listed again"))
            .any(|path| path.contains("pods?watch"))
    })
    .await;
    assert_eq!(b.traffic().metrics_requests, before, "the cache was kept");

    let marker: String = server.folder.path("ran");
    let mut hostile: Value = serde_json::from_str(&sim::kubeconfig([&b])).unwrap();
    hostile["users"][0]["user"] =
        json!({"exec": {"apiVersion": "v1", "command": "touch", "args": [marker]}});
    control_plane
        .put_secret("tenant", "evil-kubeconfig", &[("value", hostile.to_string().as_bytes())])
        .await;
    let metadata: Value = json!({"namespace": "tenant", "name": "evil"});
    control_plane.apply(json!({"apiVersion": "cluster.x-k8s.io/v1alpha4", "kind": "Cluster", "metadata": metadata, "status": {"phase": "Provisioned", "controlPlaneReady": true}})).await;
    warns(
        &server,
        "member tenant_evil cannot be read (unusable settings: Secret tenant/evil-kubeconfig: exec of",
    )
    .await;
    assert!(!std::fs::exists(marker).unwrap());
    let clusters: &str = "/apis/cluster.x-k8s.io/v1alpha4/namespaces/tenant/clusters";
    control_plane
        .patch(&format!("{clusters}/evil/status"), json!({"status": {"phase": "Provisioning"}}))
        .await;
    control_plane.delete(&format!("{clusters}/prod")).await;
    server.settles(WEB_HITS, "web=60").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_config_map_lists_lazily_watched_members() {
    let _turn = real_cluster_turn().await;
    let (control_plane, members) = (
        Cluster::start().await,
        [("a", 60), ("b", 40), ("c", 5)].map(|(name, load)| simulate(name, shop(name, load))),
    );
    for member in &members {
        let saved_on_windows: String =
            format!("\u{feff}{}", sim::kubeconfig([member]).replace('\n', "\r\n"));
        control_plane
            .put_secret("default", &member.name, &[("kubeconfig", saved_on_windows.as_bytes())])
            .await;
    }
    let spec: &str = "mode: active-active
highAvailabilityCIS:
  primaryEndPoint: tcp://127.0.0.1:1
  primaryCluster: {clusterName: a, secret: default/a, ratio: 3}
  secondaryCluster: {clusterName: b, secret: default/b}
externalClustersConfig:
- clusterName: c
  secret: default/c
  adminState: enable
";
    let edit = async |text: &str| {
        let metadata: Value = json!({"namespace": "default", "name": "cis"});
        control_plane.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"extendedSpec": text}})).await;
    };
    edit(spec).await;
    let server = Server::with_shipped_rights(
        &control_plane,
        "--inventory=config-map --inventory-config-map=default/cis",
    )
    .await;
    assert!(
        members[2].take_log().iter().all(|path| !path.contains("/pods")),
        "nothing is watched before it is asked about"
    );
    members[0].fail(Fault::Stall, Reach::Index);
    assert_eq!(server.brief(WEB_PODS).await, "web-a=60m web-b=40m web-c=5m");
    let is_watched = async || {
        members[2]
            .take_log()
            .iter()
            .any(|path| path.starts_with("/api/v1/namespaces/shop/pods?watch"))
    };
    eventually("the namespace is watched", true, is_watched).await;

    edit(&spec.replace("secret: default/c", "secret: [default/c")).await;
    server.process.logs("extendedSpec: ").await;
    assert!(server.process.log().contains("line 8"), "{}", server.process.log());
    assert_eq!(server.brief(WEB_HITS).await, "web=105");
    edit(&spec.replace("enable", "offline")).await;
    server.settles(WEB_HITS, "web=100").await;
    eventually("the offline member is let go", 0, async || members[2].traffic().open_connections)
        .await;
    server.process.logs("watch of /api/v1/namespaces/shop/pods").await;
}

async fn add_argocd_cluster(
    control_plane: &Cluster,
    secret: &str,
    server: &str,
    config: Value,
    mut data: Value,
) {
    (data["server"], data["config"]) = (format!("{server}/").into(), config.to_string().into());
    let metadata: Value = json!({"namespace": "argocd", "name": secret, "labels": {"argocd.argoproj.io/secret-type": "cluster"}});
    control_plane
        .apply(
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}),
        )
        .await;
}

fn argocd_config(member: &SimMember) -> Value {
    json!({"bearerToken": member.access().token, "tlsClientConfig": {"caData": BASE64_STANDARD.encode(&member.ca)}})
}

#[tokio::test(flavor = "multi_thread")]
async fn several_inventories_count_each_cluster_once() {
    let _turn = real_cluster_turn().await;
    let (control_plane, folder) = (Cluster::karmada().await, Folder::default());
    let [a, b, c, d] = [("a", 60), ("b", 40), ("c", 5), ("d", 1)]
        .map(|(name, load)| simulate(name, shop(name, load)));
    b.world().put_pod("private", "hidden", Workload::new(&[], 1, 1));
    // Its UID is unreadable, so only its address shows that it is listed twice.
    d.world().allowed_namespaces = Some(vec!["shop".to_owned()]);
    control_plane.add_namespace("argocd").await;
    control_plane.join("prod", &a.access()).await;
    let other_address: String = format!("https://localhost:{}", a.address.port());
    add_argocd_cluster(
        &control_plane,
        "same-cluster",
        &other_address,
        argocd_config(&a),
        json!({"name": "My Cluster!"}),
    )
    .await;
    add_argocd_cluster(
        &control_plane,
        "same-name",
        &b.access().server,
        argocd_config(&b),
        json!({"name": "prod", "namespaces": "shop, other"}),
    )
    .await;
    for secret in ["d1", "d2"] {
        add_argocd_cluster(
            &control_plane,
            secret,
            &d.access().server,
            argocd_config(&d),
            json!({"name": "d", "namespaces": "shop"}),
        )
        .await;
    }

    control_plane.define("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "Namespaced").await;
    let credential: String =
        folder.write("credential", json!({"status": {"token": c.access().token}}).to_string());
    let exec: Value = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "cat"});
    let providers: Value = json!({"providers": [{"name": "files", "execConfig": exec, "profileSourcedCLIArgsPolicy": "Append"}]});
    let extensions: Value = json!([{"name": "clusterprofiles.multicluster.x-k8s.io/exec/additional-args", "extension": [credential]}]);
    let cluster: Value = json!({"server": c.access().server, "certificate-authority-data": BASE64_STANDARD.encode(&c.ca), "extensions": extensions});
    let set_profile = async |healthy: &str| {
        control_plane.apply(json!({
            "apiVersion": "multicluster.x-k8s.io/v1alpha1", "kind": "ClusterProfile", "metadata": {"namespace": "default", "name": "c"},
            "status": {"conditions": [{"type": "ControlPlaneHealthy", "status": healthy}], "accessProviders": [{"name": "unknown"}, {"name": "files", "cluster": cluster}]},
        })).await;
    };
    set_profile("True").await;
    let provider_file: String = folder.write("providers", providers.to_string());
    let flags: String = format!(
        "--inventory=karmada,argocd,cluster-profile,cluster-api --clusterprofile-provider-file={provider_file} --max-age=0"
    );
    let server = Server::with_shipped_rights(&control_plane, &flags).await;
    assert_eq!(server.brief(WEB_HITS).await, "web=106");
    assert_eq!(
        server.brief(&format!("{METRICS}/pods?labelSelector=app!%3Ddb")).await,
        "web-a=60m web-b=40m web-c=5m web-d=1m"
    );
    assert_eq!(server.brief(&format!("{METRICS}/nodes")).await, "node-a=60m node-c=5m");
    for (name, expected) in [
        ("prod", "web=60"),
        ("prod.argocd", "web=40"),
        ("default_c.cluster-profile", "web=5"),
        ("d.argocd", "web=1"),
    ] {
        assert_eq!(server.brief(&in_member(name)).await, expected);
    }
    server.process.logs("the inventory does not exist").await;

    control_plane.join("prod", &Access { token: Some("wrong".to_owned()), ..a.access() }).await;
    server.settles(&in_member("prod"), "web=60 !").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=106", "the twin stands in");
    set_profile("False").await;
    server.settles(WEB_HITS, "web=101").await;
    add_argocd_cluster(
        &control_plane,
        "in-cluster",
        &control_plane.admin.access.server,
        json!({}),
        json!({}),
    )
    .await;
    warns(&server, "ours are never lent").await;
    add_argocd_cluster(
        &control_plane,
        "eks",
        "https://127.0.0.1:1",
        json!({"awsAuthConfig": {"clusterName": "x"}}),
        json!({}),
    )
    .await;
    warns(&server, "--allow-exec-command").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn plugins_get_the_variables_that_their_policy_allows() {
    let _turn = real_cluster_turn().await;
    let (control_plane, folder) = (Cluster::start().await, Folder::default());
    control_plane.define("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "Namespaced").await;
    control_plane.define("cluster.x-k8s.io/v1beta1", "Cluster", "Namespaced").await;
    control_plane.add_namespace("argocd").await;
    let script: String =
        folder.write("plugin", r#"echo "{\"status\": {\"token\": \"$SHARED.$ADDED\"}}""#);
    let api_version: &str = "client.authentication.k8s.io/v1";
    let demanding = |name: &str, token: &str, load: u64| {
        let mut world = shop(name, load);
        world.token = Some(token.to_owned());
        simulate(name, world)
    };
    let (mut providers, mut members): (Vec<Value>, Vec<SimMember>) = Default::default();
    for (policy, token, load) in [
        ("Ignore", "file.", 1),
        ("AppendIfNotExists", "file.profile", 2),
        ("Replace", "profile.profile", 4),
    ] {
        let (name, member) = (policy.to_lowercase(), demanding(policy, token, load));
        let exec: Value = json!({"apiVersion": api_version, "command": "sh", "args": [script], "env": [{"name": "SHARED", "value": "file"}]});
        providers
            .push(json!({"name": name, "execConfig": exec, "profileSourcedEnvVarsPolicy": policy}));
        let extensions: Value = json!([{"name": "clusterprofiles.multicluster.x-k8s.io/exec/additional-envs", "extension": {"SHARED": "profile", "ADDED": "profile"}}]);
        let cluster: Value = json!({"server": member.access().server, "certificate-authority-data": BASE64_STANDARD.encode(&member.ca), "extensions": extensions});
        control_plane.apply(json!({
            "apiVersion": "multicluster.x-k8s.io/v1alpha1", "kind": "ClusterProfile", "metadata": {"namespace": "default", "name": name},
            "status": {"conditions": [{"type": "ControlPlaneHealthy", "status": "True"}], "accessProviders": [{"name": name, "cluster": cluster}]},
        })).await;
        members.push(member);
    }
    let (by_argocd, by_cluster_api) =
        (demanding("argocd", "secret.", 8), demanding("capi", "plain", 16));
    let mut config: Value = argocd_config(&by_argocd);
    config["bearerToken"].take();
    config["execProviderConfig"] = json!({"apiVersion": api_version, "command": "sh", "args": [script], "env": {"SHARED": "secret"}});
    add_argocd_cluster(&control_plane, "exec", &by_argocd.access().server, config, json!({})).await;
    provision(&control_plane, "v1beta1", ["default", "capi"], &by_cluster_api.access()).await;
    let flags: String = format!(
        "--inventory=cluster-profile,argocd,cluster-api --allow-exec-command=sh --allow-exec-env=SHARED --clusterprofile-provider-file={}",
        folder.write("providers", json!({"providers": providers}).to_string())
    );
    Server::with_shipped_rights(&control_plane, &flags).await.settles(WEB_HITS, "web=31").await;
}
