//! Behind a real aggregator, for real clients, with real API servers as members.

use fleet_metrics::client::access::Access;
use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{Fault, Reach, SimMember};
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn, running_pod};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{CUSTOM, METRICS, WEB_HITS, WEB_PODS, eventually, pair, pause, simulate};

const OPTIONAL_APIS: [&str; 2] = ["external.metrics.k8s.io/v1beta1", "metrics.k8s.io/v1"];

/// A real API server with two pods and a node. Only its metrics back end is simulated.
pub async fn real_member(
    name: &str,
    custom_api: &'static str,
    [cpu, qps, hits, backlog]: [i64; 4],
) -> (Cluster, SimMember) {
    let cluster = Cluster::start().await;
    let mut world = World::default();
    (world.token, world.apis[1]) = (Some(String::new()), custom_api);
    cluster.add_namespace("shop").await;
    for pod in [1, 2].map(|number| format!("web-{name}{number}")) {
        cluster.apply(running_pod("shop", &pod, json!({"app": "web"}))).await;
        world.put_pod(
            "shop",
            &pod,
            Workload::new(&[("app", "web")], cpu as u64, 64).with_metric("qps", qps),
        );
    }
    cluster.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("node-{name}")}})).await;
    world.put_node(&format!("node-{name}"), Workload::new(&[], 5 * cpu as u64, 2048));
    world.set_series("shop/services/web/hits", &[], hits);
    world.set_series("shop/Backlog", &[("queue", "shared")], 50);
    world.set_series("shop/Backlog", &[("queue", name)], backlog);
    let apis: Vec<&str> = world.apis.clone();
    let back_end: SimMember = simulate(name, world);
    cluster.aggregate(&apis, back_end.address.port(), None).await;
    (cluster, back_end)
}

/// A Deployment of four replicas of `app=web`, with an autoscaler on one metric.
pub async fn autoscale(cluster: &Cluster, name: &str, metric: Value) {
    let (metadata, labels) = (json!({"namespace": "shop", "name": name}), json!({"app": "web"}));
    let template: Value = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    cluster.apply(json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "status": {"replicas": 4},
        "spec": {"replicas": 4, "selector": {"matchLabels": labels}, "template": template},
    })).await;
    cluster.apply(json!({
        "apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": metadata,
        "spec": {"maxReplicas": 50, "metrics": [metric], "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}},
    })).await;
}

/// Waits for a replica count, which must then hold for several rounds of the autoscaler, and
/// removes the autoscaler, since two that select the same pods block each other.
pub async fn scales_to(cluster: &Cluster, name: &str, expected: i64) {
    let path: String = format!("/apis/apps/v1/namespaces/shop/deployments/{name}");
    let replicas = async || cluster.admin.get(&path).await.json()["spec"]["replicas"].clone();
    eventually(name, expected, replicas).await;
    pause(2_500).await;
    assert_eq!(replicas().await, expected, "{name}");
    cluster
        .delete(&format!("/apis/autoscaling/v2/namespaces/shop/horizontalpodautoscalers/{name}"))
        .await;
}

pub fn average(value: &str) -> Value {
    json!({"type": "AverageValue", "averageValue": value})
}

pub fn cpu_at_half() -> Value {
    json!({"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 50}}})
}

#[tokio::test(flavor = "multi_thread")]
async fn real_clients_see_one_fleet() {
    let _turn = real_cluster_turn().await;
    let (control_plane, (east, _east_metrics), (west, _west_metrics)) = tokio::join!(
        Cluster::karmada(),
        real_member("east", "custom.metrics.k8s.io/v1beta1", [100, 10, 90, 10]),
        real_member("west", "custom.metrics.k8s.io/v1beta2", [200, 30, 40, 30]),
    );
    control_plane.join("east", &east.admin.access).await;
    control_plane.join("west", &west.admin.access).await;
    let server = Server::behind(&control_plane, "--max-age=1s --member-timeout=10s").await;
    let log_before: usize = control_plane.api_server.log().len();
    control_plane
        .aggregate(
            &[&KARMADA_APIS[..], &OPTIONAL_APIS].concat(),
            server.port,
            Some(&control_plane.ca.certificate),
        )
        .await;

    kubectl_shows_merged_values(&control_plane).await;
    let complaints: Vec<String> = control_plane.api_server.log()[log_before..]
        .lines()
        .filter(|line| line.starts_with('E') && line.contains("metrics.k8s.io"))
        // The aggregator asks for OpenAPI before it has found a new APIService to be available.
        .filter(|line| {
            !line.contains("service unavailable") && !line.contains("the object has been modified")
        })
        .map(str::to_owned)
        .collect();
    assert_eq!(complaints, Vec::<String>::new());
    the_autoscaler_scales_on_them(&control_plane).await;
    rbac_limits_what_users_see(&control_plane).await;
    tokio::select! {
        () = east_is_always_there(&control_plane) => {}
        () = members_come_and_go(&control_plane, &west) => {}
    }
    assert!(!server.process.log().contains("token-of-"));
}

async fn kubectl_shows_merged_values(control_plane: &Cluster) {
    let pods: &str = "shop web-east1 100m 64Mi\nshop web-east2 100m 64Mi\nshop web-west1 200m 64Mi\nshop web-west2 200m 64Mi";
    eventually("top pods", Ok(pods.to_owned()), async || {
        control_plane.kubectl("top pods -A --no-headers").await
    })
    .await;
    let nodes: String = control_plane.kubectl("top nodes --no-headers").await.unwrap();
    assert!(nodes.contains("node-east 500m") && nodes.contains("node-west 1000m"), "{nodes}");
    let verbose: String = control_plane.kubectl("top pod -n shop web-west1 -v=8").await.unwrap();
    assert!(
        verbose.contains("Content-Type: application/vnd.kubernetes.protobuf")
            && verbose.contains("web-west1 200m 64Mi"),
        "{verbose}"
    );
    for version in ["v1beta1", "v1beta2"] {
        let raw: String = control_plane
            .kubectl(&format!("get --raw {}", WEB_HITS.replace("v1beta2", version)))
            .await
            .unwrap();
        assert!(raw.contains(r#""value":"130""#) && raw.contains(version), "{raw}");
    }
    let table: String = control_plane.kubectl("get podmetrics -n shop web-east1").await.unwrap();
    assert_eq!(table, "NAME CPU MEMORY WINDOW CLUSTER\nweb-east1 100m 64Mi 15s east");
    let explained = async || {
        control_plane
            .kubectl("explain podmetrics.containers")
            .await
            .is_ok_and(|text| text.contains("usage of each container"))
    };
    eventually("kubectl explain", true, explained).await;
    let is_merged = async || {
        control_plane
            .admin
            .get("/openapi/v2")
            .await
            .text()
            .contains("custom_metrics.v1beta2.MetricValue")
    };
    eventually("OpenAPI v2 is merged", true, is_merged).await;
    let accept =
        [("accept", "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList")];
    let discovery: String = control_plane.admin.get_with("/apis", &accept).await.text();
    assert!(
        discovery.contains(r#""subresource":"qps""#) && !discovery.contains("Stale"),
        "{discovery}"
    );
}

/// Alone, east would give 4, 4, 9 and 6 replicas, and west 8, 8, 4 and 8.
async fn the_autoscaler_scales_on_them(control_plane: &Cluster) {
    control_plane.add_namespace("shop").await;
    for pod in ["web-east1", "web-east2", "web-west1", "web-west2"] {
        control_plane.apply(running_pod("shop", pod, json!({"app": "web"}))).await;
    }
    let _controllers = control_plane.start_controllers("horizontalpodautoscaling");
    let object = |kind: &str, name: &str, metric: &str| {
        let described: Value = json!({"apiVersion": "v1", "kind": kind, "name": name});
        json!({"type": "Object", "object": {"describedObject": described, "metric": {"name": metric}, "target": average("10")}})
    };
    for (name, metric, replicas) in [
        ("cpu", cpu_at_half(), 12),
        (
            "pods",
            json!({"type": "Pods", "pods": {"metric": {"name": "qps"}, "target": average("8")}}),
            10,
        ),
        ("object", object("Service", "web", "hits"), 13),
        (
            "external",
            json!({"type": "External", "external": {"metric": {"name": "Backlog"}, "target": average("10")}}),
            9,
        ),
        ("external-as-object", object("Namespace", "shop", "external:Backlog"), 9),
    ] {
        autoscale(control_plane, name, metric).await;
        scales_to(control_plane, name, replicas).await;
    }
}

async fn rbac_limits_what_users_see(control_plane: &Cluster) {
    let rule: Value =
        json!({"apiGroups": ["metrics.k8s.io"], "resources": ["pods"], "verbs": ["get", "list"]});
    let mut one_name: Value = rule.clone();
    one_name["resourceNames"] = json!(["web-west1"]);
    control_plane.grant("bob", "shop", rule).await;
    control_plane.grant("carol", "shop", one_name).await;
    let all: &str = "web-east1=100m web-east2=100m web-west1=200m web-west2=200m";
    for (user, path, expected) in [
        ("carol", "namespaces/shop/pods/web-west1", "web-west1=200m"),
        ("carol", "namespaces/shop/pods?fieldSelector=metadata.name%3Dweb-west1", "web-west1=200m"),
        ("carol", "namespaces/shop/pods/web-west2", "403"),
        ("carol", "namespaces/shop/pods", "403"),
        ("bob", "namespaces/shop/pods", all),
        ("bob", "pods", "403"),
        ("bob", "nodes", "403"),
        ("alice", "namespaces/shop/pods", "403"),
    ] {
        let caller = control_plane.admin.with_token(&format!("token-of-{user}"));
        eventually(path, expected, async || caller.get(&format!("{METRICS}/{path}")).await.brief())
            .await;
    }
}

async fn east_is_always_there(control_plane: &Cluster) {
    loop {
        let seen: String = control_plane.admin.get(WEB_PODS).await.brief();
        assert!(seen.starts_with("web-east1=100m web-east2=100m"), "{seen}");
        pause(50).await;
    }
}

async fn members_come_and_go(control_plane: &Cluster, west: &Cluster) {
    let hits = async |expected: &str| {
        eventually("hits", expected, async || control_plane.admin.get(WEB_HITS).await.brief()).await
    };
    control_plane.set_ready("west", "False").await;
    hits("web=90").await;
    control_plane.set_ready("west", "True").await;
    hits("web=130").await;

    let with_token =
        |token: &str| Access { token: Some(token.to_owned()), ..west.admin.access.clone() };
    control_plane.join("west", &with_token("token-of-nobody")).await;
    hits("web=130 !").await;
    // An API server closes a connection after a 401, so some requests fail for that instead.
    eventually("kubectl shows the cause", true, async || {
        let printed: String =
            control_plane.kubectl(&format!("get --raw {WEB_HITS}")).await.unwrap();
        printed.contains("Warning: member west cannot be read (HTTP 401 Unauthorized), so its part is estimated; renew its credentials")
    })
    .await;
    control_plane.join("west", &with_token("token-of-rotated")).await;
    hits("web=130").await;

    west.delete("/api/v1/namespaces/shop/pods/web-west2").await;
    let pod_metric: String = format!("{CUSTOM}/namespaces/shop/pods/*/qps");
    let remaining: &str = "web-east1=10 web-east2=10 web-west1=30";
    eventually("a deleted pod leaves", remaining, async || {
        control_plane.admin.get(&pod_metric).await.brief()
    })
    .await;
    control_plane.delete("/apis/cluster.karmada.io/v1alpha1/clusters/west").await;
    hits("web=90").await;
    control_plane.join("west-again", &west.admin.access).await;
    hits("web=130").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn hung_members_and_a_lost_inventory_leave_the_control_plane_working() {
    let _turn = real_cluster_turn().await;
    let (control_plane, members) = (Cluster::karmada().await, pair());
    for member in &members {
        control_plane.join(&member.name, &member.access()).await;
        member.fail(Fault::Hang, Reach::Everything);
    }
    let server = Server::behind(&control_plane, "").await;
    let apis: Vec<&str> = [&KARMADA_APIS[..], &OPTIONAL_APIS].concat();
    control_plane.aggregate(&apis, server.port, Some(&control_plane.ca.certificate)).await;
    let _controllers = control_plane.start_controllers("namespace");
    control_plane.add_namespace("doomed").await;
    control_plane.delete("/api/v1/namespaces/doomed").await;
    eventually("the namespace goes", 404, async || {
        control_plane.admin.get("/api/v1/namespaces/doomed").await.code
    })
    .await;
    assert_eq!(control_plane.admin.get(WEB_PODS).await.brief(), "503");
    for api in apis {
        assert!(control_plane.is_available(api).await, "{api}");
    }

    members.iter().for_each(SimMember::recover);
    server.settles(WEB_HITS, "web=100").await;
    let crd: &str =
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusters.cluster.karmada.io";
    let mut versions: Value = control_plane.admin.get(crd).await.json()["spec"]["versions"].clone();
    versions[0]["served"] = false.into();
    control_plane.patch(crd, json!({"spec": {"versions": versions}})).await;
    server.process.logs("keeping its known members").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=100");

    drop(control_plane);
    members[1].world().set_series("shop/services/web/hits", &[("verb", "get")], 45);
    server.settles(WEB_HITS, "web=105").await;
    assert_eq!(server.get("/readyz").await.code, 200);
}
