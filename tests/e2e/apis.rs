//! Routes, selectors, versions and errors.

use fleet_metrics::sim::world::{Workload, World};
use serde_json::{Value, json};

use crate::harness::server::Server;
use crate::harness::{CUSTOM, EXTERNAL, METRICS, WEB_HITS, WEB_PODS, pair, shop, simulate};

#[tokio::test(flavor = "multi_thread")]
async fn resource_metrics_are_selected_and_merged() {
    let mut newer: World = shop("b", 40);
    newer.apis = vec!["metrics.k8s.io/v1"];
    newer.put_pod("other", "job", Workload::new(&[("rank", "7")], 5, 5));
    let members = [simulate("a", shop("a", 60)), simulate("b", newer)];
    let server = Server::standalone(&members, "").await;
    for (path, expected) in [
        ("pods", "job=5m db-0=60m db-0=40m web-a=60m web-b=40m"),
        ("namespaces/shop/pods?labelSelector=app+notin+(db,x)", "web-a=60m web-b=40m"),
        ("pods?labelSelector=rank%3E5,!app", "job=5m"),
        ("pods?labelSelector=fleet-metrics/cluster!%3Da,app", "db-0=40m web-b=40m"),
        ("pods?labelSelector=!fleet-metrics/cluster", ""),
        ("pods?fieldSelector=metadata.name%3Dweb-b", "web-b=40m"),
        ("pods?fieldSelector=metadata.namespace!%3Dshop", "job=5m"),
        ("namespaces/shop/pods?fieldSelector=metadata.name%3Dweb-b&labelSelector=app%3Ddb", ""),
        ("namespaces/shop/pods?fieldSelector=metadata.namespace%3Dother", ""),
        ("namespaces/empty/pods?limit=500", ""),
        ("namespaces/shop/pods/web-b", "web-b=40m"),
        ("namespaces/shop/pods/db-0", "409"),
        ("namespaces/shop/pods/db-0?labelSelector=fleet-metrics/cluster+in+(b)", "db-0=40m"),
        ("namespaces/shop/pods/absent", "404"),
        ("nodes", "node-a=60m node-b=40m"),
        ("nodes?labelSelector=zone%3Db", "node-b=40m"),
        ("nodes/node-a", "node-a=60m"),
        ("pods/web-a", "404"),
        ("namespaces/shop/nodes", "404"),
        ("namespaces/shop/pods/web-a/surplus", "404"),
        ("namespaces/%2E%2E/pods", "404"),
        ("pods?labelSelector=a%3D%3D%3Db", "400"),
        ("pods?fieldSelector=spec.nodeName%3Dx", "400"),
        ("pods?limit=many", "400"),
        ("pods?watch=true", "405"),
        ("pods?resourceVersionMatch=Exact", "422"),
    ] {
        for root in [METRICS, "/apis/metrics.k8s.io/v1"] {
            assert_eq!(server.brief(&format!("{root}/{path}")).await, expected, "{root}/{path}");
        }
    }
    let conflict: String = server.get(&format!("{METRICS}/namespaces/shop/pods/db-0")).await.text();
    assert!(
        conflict.contains("members a, b") && conflict.contains("fleet-metrics/cluster=a"),
        "{conflict}"
    );
    let item: Value = server.get(WEB_PODS).await.json()["items"][1].clone();
    assert_eq!(
        item["metadata"]["annotations"],
        json!({"resource.karmada.io/query-from-cluster": "b"})
    );
    assert_eq!(
        (&item["metadata"]["labels"], &item["window"]),
        (&json!({"app": "web"}), &json!("15s"))
    );
    assert!(
        members
            .iter()
            .flat_map(|member| member.take_log())
            .all(|path| !path.contains("fleet-metrics"))
    );
    for (method, path) in [("POST", WEB_PODS), ("DELETE", WEB_HITS), ("PUT", "/apis")] {
        assert_eq!(server.caller.send(method, path, &[], String::new()).await.brief(), "405");
    }
    assert_eq!(server.brief("/apis/metrics.k8s.io/v2/pods").await, "404");
}

#[tokio::test(flavor = "multi_thread")]
async fn custom_metrics_work_on_every_route_and_in_both_versions() {
    let worlds =
        [("a", 60, "custom.metrics.k8s.io/v1beta1"), ("b", 40, "custom.metrics.k8s.io/v1beta2")];
    let members = worlds.map(|(name, load, api)| {
        let mut world: World = shop(name, load);
        world.apis = vec![api];
        world.set_series("shop/services/web/hits", &[("verb", "put")], 1);
        world.set_series(&format!("shop/ingresses.networking.k8s.io/{name}/a:b|c"), &[], 3);
        world.set_series("/namespaces/shop/jobs", &[], 2);
        world.set_series("/persistentvolumes/disk/used", &[], 5);
        simulate(name, world)
    });
    let server = Server::standalone(&members, "").await;
    for (path, expected) in [
        ("namespaces/shop/services/web/hits", "web=102"),
        ("namespaces/shop/services/web/hits?metricLabelSelector=verb%3Dget", "web=100"),
        ("namespaces/shop/services/web/hits?labelSelector=fleet-metrics/cluster%3Db", "web=41"),
        (
            "namespaces/shop/services/web/hits?metricLabelSelector=verb%3Dget,fleet-metrics/cluster%3Da",
            "web=60",
        ),
        ("namespaces/shop/ingresses.networking.k8s.io/%2A/a:b%7Cc", "a=3 b=3"),
        ("namespaces/shop/pods/*/qps", "db-0=50 web-a=60 web-b=40"),
        ("namespaces/shop/pods/*/qps?labelSelector=app%3Dweb", "web-a=60 web-b=40"),
        ("namespaces/shop/pods/db-0/qps", "db-0=50"),
        ("namespaces/shop/metrics/jobs", "shop=4"),
        ("nodes/*/qps?labelSelector=zone%3Da", "node-a=60"),
        ("nodes/node-b/qps", "node-b=40"),
        ("persistentvolumes/disk/used", "disk=10"),
        ("namespaces/shop/services/web/unknown", "404"),
        ("namespaces/shop/pods/*/unknown", "404"),
        ("namespaces/shop/pods/*/qps/surplus", "404"),
        ("namespaces/shop/pods", "400"),
        ("namespaces/shop/pods/*/qps?metricLabelSelector=(", "400"),
        ("namespaces/shop/pods/db-0/qps?fieldSelector=metadata.name%3Dx", "400"),
    ] {
        for root in [CUSTOM, "/apis/custom.metrics.k8s.io/v1beta1"] {
            assert_eq!(server.brief(&format!("{root}/{path}")).await, expected, "{root}/{path}");
        }
    }
    let new: Value = server.get(WEB_HITS).await.json()["items"][0].clone();
    let old: Value =
        server.get(&WEB_HITS.replace("v1beta2", "v1beta1")).await.json()["items"][0].clone();
    assert_eq!(
        json!([new["metric"], new["windowSeconds"]]),
        json!([{"name": "hits", "selector": null}, 60])
    );
    assert_eq!(
        json!([old["metricName"], old["window"], old["describedObject"]["kind"]]),
        json!(["hits", 60, "Service"])
    );

    let listed: Value = server.get(CUSTOM).await.json();
    let names: Vec<&str> = listed["resources"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["name"].as_str().unwrap())
        .collect();
    let expected = "ingresses.networking.k8s.io/a:b|c namespaces/jobs nodes/qps persistentvolumes/used pods/qps services/hits";
    assert_eq!(names.join(" "), expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn external_metrics_count_a_shared_series_once() {
    let members = [("a", "QueueLen", 70), ("b", "queuelen", 72)].map(|(name, spelling, shared)| {
        let mut world = World::default();
        world.hides_external_names = name == "b";
        world.set_series(&format!("shop/{spelling}"), &[("queue", "shared")], shared);
        world.set_series(&format!("shop/{spelling}"), &[("queue", name)], 5);
        simulate(name, world)
    });
    let server = Server::standalone(&members, "--member-timeout=20s").await;
    for (root, path, expected) in [
        (EXTERNAL, "queuelen", "a=5 b=5 shared=72"),
        (EXTERNAL, "queuelen?labelSelector=queue%3Dshared,fleet-metrics/cluster%3Da", "shared=70"),
        (EXTERNAL, "unknown", "404"),
        (EXTERNAL, "queuelen?watch=1", "405"),
        (CUSTOM, "metrics/external:queuelen", "shop=82"),
        (CUSTOM, "metrics/external:QueueLen", "shop=82"),
        (CUSTOM, "metrics/external:queuelen?metricLabelSelector=queue!%3Dshared", "shop=10"),
        (CUSTOM, "metrics/external:", "400"),
    ] {
        assert_eq!(
            server.brief(&format!("{root}/namespaces/shop/{path}")).await,
            expected,
            "{path}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn discovery_is_cacheable_and_never_empty() {
    let server = Server::standalone(&[simulate("bare", World::default())], "").await;
    let accept = ("accept", "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList");
    let answer = server.caller.get_with("/apis", &[accept]).await;
    assert_eq!(answer.header("content-type"), accept.1);
    let groups: Vec<Value> = answer.json()["items"].as_array().unwrap().clone();
    let versions: Vec<&Value> =
        groups.iter().flat_map(|group| group["versions"].as_array().unwrap()).collect();
    assert_eq!(versions.len(), 5);
    assert!(versions.iter().all(|version| version["resources"][0].is_object()));
    assert_eq!(
        server
            .caller
            .get_with("/apis", &[accept, ("if-none-match", answer.header("etag"))])
            .await
            .code,
        304
    );
    assert_eq!(
        server.get("/apis/custom.metrics.k8s.io").await.json()["preferredVersion"]["version"],
        "v1beta2"
    );
    assert!(server.get("/version").await.text().contains("fleet-metrics"));
}

#[tokio::test(flavor = "multi_thread")]
async fn kubectl_works_against_standalone_mode() {
    let members = pair();
    members[0].world().put_node("node-a", Workload::new(&[], 1_000, 8_192));
    let server = Server::standalone(&members, "").await;
    for (arguments, expected) in [
        ("top pods -n shop -l app=web --no-headers", "web-a 60m 60Mi\nweb-b 40m 40Mi"),
        ("top nodes --no-headers", "node-a 1000m 25% 8192Mi 50%\nnode-b 40m 1% 40Mi 0%"),
        ("top node node-b --no-headers", "node-b 40m 1% 40Mi 0%"),
        ("top pods -n empty", "No resources found in empty namespace."),
    ] {
        assert_eq!(server.kubectl(arguments).await.as_deref(), Ok(expected));
    }
    assert_eq!(server.caller.with_token("guess").get(WEB_PODS).await.brief(), "401");
    assert_eq!(server.caller.with_token("").get("/api/v1/nodes").await.brief(), "401");
}
