//! Members that the control plane cannot dial, and whose agents dial it.

use std::process::Command;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{Fault, Reach};
use serde_json::{Value, json};

use crate::aggregator::{autoscale, average, real_member, scales_to};
use crate::harness::agent::AgentProcess;
use crate::harness::balancer::Balancer;
use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::gateway::Gateway;
use crate::harness::http::Caller;
use crate::harness::process::{BINARY, Folder, fleet_metrics, run};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{
    CUSTOM, METRICS, WEB_HITS, WEB_PODS, eventually, pair, pause, shop, simulate,
};

const FLAGS: &str = "--accept-agents --max-age=1s";

/// A member's state, route and reason.
async fn standing(server: &Server, name: &str) -> String {
    let report: Value = server.get(&format!("{METRICS}/clusters")).await.json();
    let row = report["items"].as_array().unwrap().iter().find(|row| row["name"] == name);
    let cells = ["state", "route", "reason"].map(|key| row.and_then(|row| row[key].as_str()));
    cells.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_member_with_no_address_counts_in_every_replica() {
    let _turn = real_cluster_turn().await;
    // Its minute is shortened, so that the test outlasts it many times.
    let (control_plane, (member, _back_end)) = tokio::join!(
        Cluster::start_with("--request-timeout=8s"),
        real_member("far", "custom.metrics.k8s.io/v1beta2", [200, 30, 60, 30]),
    );
    control_plane.define("cluster.karmada.io/v1alpha1", "Cluster", "Cluster").await;
    control_plane.add_namespace("karmada-cluster").await;
    control_plane.add_namespace("shop").await;
    let near = simulate("near", shop("near", 60));
    control_plane.join("near", &near.access()).await;
    control_plane.join_pulling("far").await;
    let first = Server::with_shipped_rights(&control_plane, FLAGS).await;
    let service = Balancer::start(&[first.port]).await;
    control_plane.aggregate(&KARMADA_APIS, service.port, Some(&control_plane.ca.certificate)).await;
    let lacking: String = standing(&first, "far").await;
    assert!(
        lacking.starts_with("Failing none")
            && lacking.contains("fleet-metrics agent")
            && lacking.contains("--cluster-api-endpoint"),
        "{lacking}"
    );

    // The agent has just the printed rights, and finds its name and credentials as karmada-agent's.
    let manifests = run(Command::new(BINARY).args(["agent", "--dry-run"])).await;
    let path: String = member.folder.write("agent.yaml", manifests.unwrap());
    member.kubectl(&format!("apply -f {path}")).await.unwrap();
    member.add_namespace("karmada-system").await;
    let identity = control_plane.karmada_agent("far").await;
    member
        .put_kubeconfig(
            ["karmada-system", "karmada-kubeconfig", "karmada-kubeconfig"],
            &identity.access,
        )
        .await;
    let account = member.service_account("fleet-metrics-agent", "fleet-metrics-agent").await;
    let agent = AgentProcess::start(None, &account.access, "");
    let pods: &str = "web-far1=200m web-far2=200m web-near=60m";
    first.settles(WEB_PODS, pods).await;
    first.settles(WEB_HITS, "web=120").await;
    eventually("far", "Ready agent", async || standing(&first, "far").await).await;
    let directly = Access { server: first.caller.access.server.clone(), ..identity.access.clone() };
    for caller in [identity, Caller::new(directly)] {
        assert_eq!(caller.get(WEB_PODS).await.code, 403, "being an agent gives no right to read");
    }

    let second = Server::with_shipped_rights(&control_plane, FLAGS).await;
    assert_eq!(second.brief(WEB_HITS).await, "503", "an agent may still be on its way");
    service.send_to(&[first.port, second.port]);
    second.settles(WEB_PODS, pods).await;
    assert!(second.process.log().contains("agent connected"));

    let _controllers = control_plane.start_controllers("horizontalpodautoscaling");
    let metric: Value = json!({"type": "Object", "object": {
        "describedObject": {"apiVersion": "v1", "kind": "Namespace", "name": "shop"},
        "metric": {"name": "fleet-total:cpu", "selector": {"matchLabels": {"app": "web"}}},
        "target": average("70m"),
    }});
    let total: String =
        format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:cpu?metricLabelSelector=app%3Dweb");
    for replica in [&first, &second] {
        replica.settles(&total, "shop=460m").await;
    }
    autoscale(&control_plane, "web", metric).await;
    scales_to(&control_plane, "web", 7).await;
    pause(9_000).await;
    assert_eq!(agent.connections(), 2, "{}", agent.process.log());

    for replica in [&first, &second] {
        service.send_to(&[replica.port]);
        service.cut();
        let shown: &str = "web-far1 200m 64Mi\nweb-far2 200m 64Mi\nweb-near 60m 60Mi";
        eventually("kubectl top", Ok(shown.to_owned()), async || {
            control_plane.kubectl("top pods -n shop -l app=web --no-headers").await
        })
        .await;
    }
    assert!(agent.connections() > 2);
    let address: &str = member.admin.access.server.trim_start_matches("https://");
    assert!(!first.process.log().contains(address) && !agent.process.log().contains("PRIVATE KEY"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_speaks_only_for_its_member_and_only_while_it_may() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b]) = (Cluster::karmada().await, pair());
    control_plane.kubectl("apply -f manifests/optional/agents.yaml").await.unwrap();
    control_plane.join_pulling("a").await;
    let listing: Value = json!({"extendedSpec": "externalClustersConfig: [{clusterName: b}]"});
    control_plane.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "default", "name": "fleet"}, "data": listing})).await;
    let flags: String =
        format!("{FLAGS} --inventory=karmada,config-map --inventory-config-map=default/fleet");
    let server = Server::behind(&control_plane, &flags).await;
    // The agents of `a` come through the API server, and those of `b` directly.
    let front = Balancer::start(&[control_plane.port()]).await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    let direct: String =
        format!("--server=https://127.0.0.1:{} --server-name=metrics.default.svc", server.port);
    let of_a = Access {
        server: format!("https://127.0.0.1:{}", front.port),
        ..control_plane.karmada_agent("a").await.access
    };
    let [reader, bob] = ["alice", "bob"]
        .map(|user| control_plane.admin.with_token(&format!("token-of-{user}")).access);
    let groups = ["metrics.k8s.io", "custom.metrics.k8s.io", "external.metrics.k8s.io"];
    control_plane
        .grant("alice", "", json!({"apiGroups": groups, "resources": ["*"], "verbs": ["*"]}))
        .await;
    control_plane.grant("bob", "", json!({"apiGroups": ["metrics.k8s.io"], "resources": ["agents/proxy"], "verbs": ["create"]})).await;
    let binding: String = control_plane.grant("bob", "", json!({"apiGroups": ["fleet-metrics"], "resources": ["members"], "resourceNames": ["b.config-map"], "verbs": ["relay"]})).await;
    let namesake = control_plane.karmada_agent("b.config-map").await.access;

    for (identity, name, refusal) in [
        (&reader, "a", "cannot relay"),
        (&bob, "a", "cannot relay"),
        (&of_a, "b.config-map", "cannot relay"),
        (&namesake, "b.config-map", "cannot relay"),
        (&control_plane.admin.with_token("token-of-carol").access, "a", "cannot create"),
        (&control_plane.admin.access, "nobody", "no inventory lists"),
    ] {
        let agent =
            AgentProcess::start(Some(identity), &a.access(), &format!("--cluster-name={name}"));
        agent.process.logs(refusal).await;
    }
    assert!(!server.process.log().contains("agent connected"));

    let old = AgentProcess::start(Some(&of_a), &a.access(), "");
    let _of_b = AgentProcess::start(
        Some(&bob),
        &b.access(),
        &format!("--cluster-name=b.config-map {direct}"),
    );
    server.settles(WEB_HITS, "web=100").await;
    // To the agent, this is a restart of the API server.
    front.cut();
    eventually("it comes back", 2, async || old.connections()).await;

    let new = AgentProcess::start(Some(&of_a), &a.access(), "");
    eventually("two agents", 1, async || new.connections()).await;
    server.settles(WEB_PODS, "web-a=60m web-b=40m").await;
    drop(old);
    for _ in 0..15 {
        assert_eq!(server.brief(WEB_HITS).await, "web=100", "a rolling update is not noticed");
        pause(100).await;
    }

    control_plane
        .delete(&format!("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/{binding}"))
        .await;
    new.process.signal("STOP");
    for name in ["a", "b.config-map"] {
        eventually(name, "Failing none its agent is not connected", async || {
            standing(&server, name).await
        })
        .await;
    }
    assert!(matches!(&*server.brief(WEB_HITS).await, "web=100 !" | "503"));
    new.process.signal("CONT");
    eventually("a", "Ready agent", async || standing(&server, "a").await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_outlives_a_server_and_one_that_takes_none_says_so() {
    let member = simulate("far", shop("far", 60));
    let start = async |flags: &str| {
        let (folder, nowhere) = (
            Folder::default(),
            Access { server: "https://127.0.0.1:1".to_owned(), ..Access::default() },
        );
        folder.write("members", kubeconfig::render([("far", &nowhere)]));
        Server::standalone_in(folder, flags).await
    };
    let plain = start("").await;
    AgentProcess::start(Some(&plain.caller.access), &member.access(), "--cluster-name=far")
        .process
        .logs("without --accept-agents")
        .await;

    let server = start(FLAGS).await;
    let folder = Folder::default();
    let point_at = |server: &Server| {
        folder.write("server", kubeconfig::render([("only", &server.caller.access)]))
    };
    let flags: String = format!("--cluster-name=far --karmada-kubeconfig={}", point_at(&server));
    let _agent = AgentProcess::start(None, &member.access(), &flags);
    server.settles(WEB_HITS, "web=60").await;
    drop(server);
    let restarted = start(FLAGS).await;
    point_at(&restarted);
    restarted.settles(WEB_HITS, "web=60").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_source_works_through_an_agent_that_allows_its_proxy() {
    let mut world = World::default();
    world.apis.clear();
    world.put_node("node", Workload::new(&[], 1, 1));
    world.put_pod(
        "shop",
        "web",
        Workload::new(&[("app", "web")], 500, 1).with_metric("qps", 5).on("node"),
    );
    let (member, qps) = (simulate("far", world), format!("{CUSTOM}/namespaces/shop/pods/web/qps"));
    let prometheus = "prometheus: [{service: 'm/p:9090', queries: [{name: qps, query: qps}]}]";
    for (config, path, allowlist) in [
        ("", format!("{METRICS}/nodes"), "--allow-node-proxy"),
        ("", qps.clone(), "--allow-pod-proxy"),
        (prometheus, qps, "--allow-service-proxy=m/p:9090"),
    ] {
        let (folder, nowhere) = (
            Folder::default(),
            Access { server: "https://127.0.0.1:1".to_owned(), ..Access::default() },
        );
        folder.write("members", kubeconfig::render([("far", &nowhere)]));
        folder.write("config", format!("apiVersion: fleet-metrics/v1\n{config}"));
        let flags =
            format!("{FLAGS} --config=config --scrape-kubelets --scrape-pods --scrape-interval=1s");
        let server = Server::standalone_in(folder, &flags).await;
        let start = |flags: &str| {
            AgentProcess::start(
                Some(&server.caller.access),
                &member.access(),
                &format!("--cluster-name=far {flags}"),
            )
        };
        let strict = start("");
        eventually(allowlist, (503, true), async || {
            let answer = server.get(&path).await;
            (answer.code, answer.text().contains("403"))
        })
        .await;
        drop(strict);
        let _allowing = start(allowlist);
        eventually(allowlist, (200, String::new()), async || {
            let answer = server.get(&path).await;
            (answer.code, answer.warnings())
        })
        .await;
        assert_eq!(server.get(&path).await.json()["items"].as_array().unwrap().len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_printed_rights_follow_the_flags() {
    let (_, least) =
        fleet_metrics("agent --dry-run --karmada-kubeconfig=absent --cluster-name=far").await;
    assert!(
        least.contains("--cluster-name=far")
            && !least.contains("secrets")
            && !least.contains("/proxy"),
        "{least}"
    );
    let (_, most) = fleet_metrics("agent --dry-run --image=own:1 --allow-node-proxy --allow-pod-proxy --allow-service-proxy=m/prom:9090").await;
    for part in [
        "own:1",
        "nodes/proxy",
        "pods/proxy",
        "services/proxy",
        "--allow-service-proxy=m/prom:9090",
        "--allow-pod-proxy",
    ] {
        assert!(most.contains(part), "{part}: {most}");
    }
    let (_, server) = fleet_metrics("enable --dry-run --agents").await;
    assert!(
        server.contains("--accept-agents") && server.contains("system:karmada:agents"),
        "{server}"
    );
    let (code, refusal) = fleet_metrics("agent --allow-service-proxy=prom").await;
    assert!(code == 2 && refusal.contains("NAMESPACE/NAME:PORT"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tunnel_outlasts_reviews_that_fail() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, broken]) = (Cluster::karmada().await, pair());
    control_plane.kubectl("apply -f manifests/optional/agents.yaml").await.unwrap();
    control_plane.join_pulling("a").await;
    broken.fail(Fault::Status(500), Reach::Containing("subjectaccessreviews"));
    let reviews = Balancer::start(&[control_plane.port()]).await;
    let access = Access {
        server: format!("https://127.0.0.1:{}", reviews.port),
        ca_bundle: Some(format!("{}{}", control_plane.ca.certificate, broken.ca).into()),
        ..control_plane.admin.access.clone()
    };
    let file = control_plane.folder.write("reviews", kubeconfig::render([("reviews", &access)]));
    let flags = format!("{FLAGS} --authorization-kubeconfig={file}");
    let server = Server::behind(&control_plane, &flags).await;
    let direct =
        format!("--server=https://127.0.0.1:{} --server-name=metrics.default.svc", server.port);
    let agent = AgentProcess::start(
        Some(&control_plane.karmada_agent("a").await.access),
        &a.access(),
        &direct,
    );
    server.settles(WEB_HITS, "web=60").await;
    reviews.send_to(&[broken.address.port()]);
    reviews.cut();
    eventually("a review fails", true, async || {
        assert_eq!(server.brief(WEB_HITS).await, "web=60");
        broken.traffic().requests > 0
    })
    .await;
    for _ in 0..10 {
        pause(1_000).await;
        assert_eq!((&*server.brief(WEB_HITS).await, agent.connections()), ("web=60", 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_passes_a_gateway_that_upgrades_only_to_websocket() {
    let (mut world, folder) = (shop("far", 60), Folder::default());
    (0..3_000).for_each(|pod| world.put_pod("big", &format!("p{pod}"), Workload::new(&[], 1, 1)));
    let (member, nowhere) = (
        simulate("far", world),
        Access { server: "https://127.0.0.1:1".to_owned(), ..Access::default() },
    );
    folder.write("members", kubeconfig::render([("far", &nowhere)]));
    let server = Server::standalone_in(folder, FLAGS).await;
    let gateway =
        Gateway::start("", &Access { is_for_upgrade: true, ..server.caller.access.clone() }).await;
    let agent = AgentProcess::start(Some(&gateway.access), &member.access(), "--cluster-name=far");
    server.settles(WEB_HITS, "web=60").await;
    assert_eq!(
        server.get(&format!("{METRICS}/namespaces/big/pods")).await.numbers(),
        [0.001; 3_000]
    );
    assert_eq!(agent.connections(), 1);
}
