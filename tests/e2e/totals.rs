//! `fleet-total:NAME` and `pods/*/external:NAME`, as an autoscaler asks for them.

use fleet_metrics::client::access::Access;
use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{Fault, Reach, SimMember};
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn, running_pod};
use crate::harness::server::Server;
use crate::harness::{CUSTOM, EXTERNAL, WEB_PODS, eventually, pair, shop, simulate};

fn total(name: &str, selector: &str) -> String {
    format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:{name}?metricLabelSelector={selector}")
}

fn set_cpu(member: &SimMember, millis: u64) {
    member.world().pod_mut("shop", &format!("web-{}", member.name)).unwrap().cpu_nanos =
        millis * 1_000_000;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_total_is_one_item_on_both_routes() {
    let members = pair();
    for member in &members {
        member.world().pod_mut("shop", "db-0").unwrap().metrics.push(("Lag", 1_500));
    }
    let server = Server::standalone(&members, "--max-age=0").await;
    let lists_pods = |member: &SimMember| {
        member.take_log().iter().any(|it| it.starts_with("/api/v1/namespaces/shop/pods"))
    };
    server.get(WEB_PODS).await;
    assert!(!lists_pods(&members[0]), "nobody has asked for a total yet");
    for (name, selector, expected) in [
        ("cpu", "app=web", "100m"),
        ("cpu", "", "200m"),
        ("memory", "app=db", "100Mi"),
        ("cpu-utilization", "app=web", "100"),
        ("memory-utilization", "app=web", "78125m"),
        ("pods", "", "4"),
        ("qps", "app=db", "100"),
        ("Lag", "app=db", "3"),
        ("Lag", "", "3 !"),
        ("cpu", "app=web,fleet-metrics/cluster=b", "40m"),
        ("cpu", "app=web,fleet-metrics/container=app", "100m"),
        ("cpu", "app=none", "0 !"),
        ("qps", "app=none", "0 !"),
        ("cpu", "fleet-metrics/container=typo", "422"),
        ("cpu", "fleet-metrics/container!=app", "400"),
        ("qps", "fleet-metrics/container=app", "400"),
        ("typo", "app=web", "503"),
        ("", "", "400"),
    ] {
        let external = format!(
            "{EXTERNAL}/namespaces/shop/fleet-total:{}?labelSelector={selector}",
            name.to_lowercase()
        );
        for path in [total(name, selector), external] {
            let seen: String = server.brief(&path).await;
            assert_eq!(seen.split_once('=').map_or(&*seen, |it| it.1), expected, "{path}");
        }
    }
    assert!(lists_pods(&members[0]));
    let item: Value = server.get(&total("cpu", "")).await.json()["items"][0].clone();
    assert_eq!(
        (&item["describedObject"]["kind"], &item["metric"]["name"]),
        (&json!("Namespace"), &json!("fleet-total:cpu"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pod_without_a_sample_does_not_lower_a_total() {
    let (members, cpu) = (pair(), total("cpu", "app=web"));
    let server = Server::standalone(&members, "--max-age=0").await;
    assert_eq!(server.brief(&cpu).await, "shop=100m");
    let new = Workload { is_unsampled: true, ..Workload::new(&[("app", "web")], 20, 1) };
    members[1].world().put_pod("shop", "web-new", new);
    server.settles(&cpu, "shop=100m !").await;
    set_cpu(&members[0], 30);
    let answer = server.get(&cpu).await;
    assert_eq!(answer.brief(), "shop=100m !");
    assert!(answer.warnings().contains("pod web-new in member b has no sample"), "{answer:?}");
    members[1].world().pod_mut("shop", "web-new").unwrap().is_unsampled = false;
    assert_eq!(server.brief(&cpu).await, "shop=90m");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_is_divided_among_the_running_pods() {
    let members = pair();
    for member in &members {
        member.world().set_series("shop/backlog", &[("queue", "orders")], 100);
        member.world().set_series("shop/backlog", &[("queue", "mails")], 7);
    }
    members[0].world().put_pod("shop", "web-2", Workload::new(&[("app", "web")], 1, 1));
    let server = Server::standalone(&members, "--max-age=0").await;
    let path = |pod: &str, app: &str| {
        format!(
            "{CUSTOM}/namespaces/shop/pods/{pod}/external:Backlog?labelSelector=app={app}&metricLabelSelector=queue=orders"
        )
    };
    assert_eq!(server.brief(&path("*", "web")).await, "web-2=33333m web-a=33333m web-b=33333m");
    assert_eq!(server.brief(&path("*", "db")).await, "db-0=50");
    assert_eq!(server.brief(&path("*", "none")).await, "");
    assert_eq!(server.brief(&path("web-a", "web")).await, "400");
    assert_eq!(server.brief(&path("*", "web").replace("Backlog", "typo")).await, "404");
    members[1].fail(Fault::Status(503), Reach::Everything);
    server.settles(&path("*", "web"), "web-2=50 web-a=50 !").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn real_pods_are_treated_as_an_autoscaler_treats_them() {
    let _turn = real_cluster_turn().await;
    let (cluster, mut world) = (Cluster::karmada().await, World::default());
    cluster.add_namespace("shop").await;
    let now: String = format!("{:.0}", jiff::Timestamp::now());
    let ready =
        |status: &str| json!([{"type": "Ready", "status": status, "lastTransitionTime": now}]);
    let sidecar = json!([
        {"name": "setup", "image": "app"},
        {"name": "sidecar", "image": "app", "restartPolicy": "Always", "resources": {"requests": {"cpu": "300m"}}},
    ]);
    let bare = json!([{"name": "app", "image": "app"}]);
    for (name, changes) in [
        ("plain", json!({})),
        ("meshed", json!({"spec": {"initContainers": sidecar}})),
        ("whole", json!({"spec": {"containers": bare, "resources": {"requests": {"cpu": "1"}}}})),
        ("done", json!({"status": {"phase": "Succeeded"}})),
        ("failed", json!({"spec": {"containers": bare}, "status": {"phase": "Failed"}})),
        ("pending", json!({"status": {"phase": "Pending"}})),
        ("starting", json!({"status": {"startTime": now, "conditions": ready("False")}})),
        ("leaving", json!({"metadata": {"finalizers": ["example.com/keep"]}})),
        (
            "careless",
            json!({"metadata": {"labels": {"app": "other"}}, "spec": {"containers": bare}}),
        ),
    ] {
        let mut pod: Value = running_pod("shop", name, json!({"app": "web"}));
        for (part, fields) in changes.as_object().unwrap() {
            pod[part].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        }
        let labels = [("app", pod["metadata"]["labels"]["app"].as_str().unwrap())];
        world.put_pod(
            "shop",
            name,
            Workload { has_sidecar: name == "meshed", ..Workload::new(&labels, 60, 1) }
                .with_metric("qps", 1),
        );
        cluster.apply(pod).await;
    }
    cluster.delete("/api/v1/namespaces/shop/pods/leaving").await;
    world.token = Some(String::new());
    world.set_series("shop/backlog", &[], 100);
    let (apis, back_end) = (world.apis.clone(), simulate("metrics", world));
    cluster.aggregate(&apis, back_end.address.port(), None).await;
    cluster.join("real", &cluster.admin.access).await;
    let server = Server::behind(&cluster, "--max-age=0").await;
    for (name, selector, expected) in [
        ("cpu", "app=web", "shop=240m"),
        ("cpu-utilization", "app=web", "shop=96"),
        ("cpu-utilization", "app=web,fleet-metrics/container=sidecar", "shop=20"),
        ("memory", "app=web", "shop=5Mi"),
        ("pods", "app=web", "shop=4"),
        ("cpu", "app=other", "shop=60m"),
    ] {
        assert_eq!(server.brief(&total(name, selector)).await, expected, "{name} {selector}");
    }
    // The spec asks for 100m, in a resize that the kubelet has not made yet.
    let resources = |cpu: &str| json!({"requests": {"cpu": cpu}});
    let in_force = |cpu: &str| json!({"status": {"containerStatuses": [{"name": "app", "image": "app", "imageID": "", "ready": true, "restartCount": 0, "resources": resources(cpu)}]}});
    let utilization: String = total("cpu-utilization", "app=web");
    cluster.patch("/api/v1/namespaces/shop/pods/plain/status", in_force("200m")).await;
    server.settles(&utilization, "shop=66").await;
    let refusal = server.get(&total("cpu-utilization", "")).await;
    assert_eq!(refusal.brief(), "422");
    assert!(
        refusal
            .text()
            .contains("pod careless in member real has no cpu request for its container app"),
        "{refusal:?}"
    );
    let portions: String =
        format!("{CUSTOM}/namespaces/shop/pods/*/external:backlog?labelSelector=app=web");
    assert_eq!(server.brief(&portions).await, "meshed=25 plain=25 starting=25 whole=25");

    let rule = |group: &str, resource: &str, verb: &str| json!({"apiGroups": [group], "resources": [resource], "verbs": [verb]});
    for user in ["alice", "bob", "carol"] {
        for resource in ["metrics", "pods/external:backlog"] {
            cluster.grant(user, "shop", rule("custom.metrics.k8s.io", resource, "get")).await;
        }
        cluster
            .grant(user, "shop", rule("external.metrics.k8s.io", "fleet-total:cpu", "list"))
            .await;
    }
    cluster.grant("bob", "shop", rule("metrics.k8s.io", "pods", "list")).await;
    cluster.grant("carol", "shop", rule("custom.metrics.k8s.io", "pods/qps", "get")).await;
    cluster.grant("carol", "shop", rule("external.metrics.k8s.io", "backlog", "list")).await;
    let paths = [
        total("cpu", ""),
        format!("{EXTERNAL}/namespaces/shop/fleet-total:cpu"),
        total("qps", ""),
        portions,
    ];
    for (user, expected) in
        [("carol", [403, 403, 200, 200]), ("bob", [200, 200, 403, 403]), ("alice", [403; 4])]
    {
        let caller = crate::harness::http::Caller::anonymous(server.port, &cluster.ca.certificate)
            .with_token(&format!("token-of-{user}"));
        for (path, code) in paths.iter().zip(expected) {
            eventually(&format!("{user}: {path}"), code, async || caller.get(path).await.code)
                .await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_total_is_held_while_a_member_is_lost_and_no_longer() {
    let _turn = real_cluster_turn().await;
    let (control_plane, members, cpu) = (Cluster::karmada().await, pair(), total("cpu", "app=web"));
    let mut elsewhere: World = shop("c", 5);
    elsewhere.delete_pod("shop", "web-c");
    let bystander: SimMember = simulate("c", elsewhere);
    for member in members.iter().chain([&bystander]) {
        control_plane.join(&member.name, &member.access()).await;
    }
    let flags: &str = "--max-age=0 --max-stale=0 --max-hold=15s";
    let server = Server::behind(&control_plane, flags).await;
    control_plane.set_ready("c", "False").await;
    server.process.logs("member stopped").await;
    assert_eq!(server.brief(&cpu).await, "shop=100m", "it was known to run no such pod");

    members[1].fail(Fault::Status(503), Reach::Metrics);
    assert_eq!(server.brief(&cpu).await, "shop=100m !");
    assert_eq!(server.brief(&total("memory", "app=web")).await, "503");
    set_cpu(&members[0], 120);
    assert_eq!(server.brief(&cpu).await, "shop=200m !");
    set_cpu(&members[0], 10);
    assert_eq!(server.brief(&cpu).await, "shop=100m !");
    server.settles(&cpu, "503").await;
    assert!(server.get(&cpu).await.text().contains("--max-hold; member b cannot be read"));
    members[1].recover();
    server.settles(&cpu, "shop=50m").await;

    control_plane.delete("/apis/cluster.karmada.io/v1alpha1/clusters/c").await;
    control_plane.set_ready("b", "False").await;
    server.settles(&cpu, "shop=50m !").await;
    let restarted = Server::behind(&control_plane, flags).await;
    assert_eq!(
        restarted.brief(&total("memory-utilization", "app=web")).await,
        "503",
        "it was never whole"
    );
    assert_eq!(restarted.brief(&format!("{cpu},fleet-metrics/cluster=a")).await, "shop=10m");
    server.settles(&cpu, "shop=10m").await;
    restarted.settles(&cpu, "shop=10m").await;

    let long_ago =
        json!({"type": "Ready", "status": "False", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    control_plane
        .patch(
            "/apis/cluster.karmada.io/v1alpha1/clusters/b/status",
            json!({"status": {"conditions": [long_ago]}}),
        )
        .await;
    let server = Server::behind(&control_plane, "").await;
    assert_eq!(server.brief(&cpu).await, "shop=10m", "its hold ended before the start");
    let nowhere = Access { server: String::new(), ..members[1].access() };
    control_plane.join_with("pulled", &nowhere, json!({"syncMode": "Pull"})).await;
    server.settles(&cpu, "shop=10m !").await;
    assert_eq!(server.brief(&total("memory", "app=web")).await, "503");
    let explanation =
        server.get(&format!("{}&explain=true", total("memory", "app=web"))).await.json();
    let mut rows = explanation["steps"][0]["members"].as_array().unwrap().iter();
    assert_eq!(rows.find(|row| row["name"] == "pulled").unwrap()["verdict"], "missing");
}
