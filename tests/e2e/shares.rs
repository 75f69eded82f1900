//! `fleet-share:NAME`, for autoscalers that run inside the members.

use fleet_metrics::sim::{self, Fault, Reach, SimMember};
use serde_json::Value;

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::process::Folder;
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{CUSTOM, EXTERNAL, eventually, shop, simulate};

/// Each of them sees the same queue of 90 jobs, and has a pod `web` at 10m.
fn three() -> [SimMember; 3] {
    ["member1", "member2", "member3"].map(|name| {
        let mut world = shop(name, 10);
        world.set_series("shop/jobs", &[("queue", "q")], 90);
        simulate(name, world)
    })
}

fn share(name: &str, selector: &str) -> String {
    format!("{CUSTOM}/namespaces/shop/metrics/fleet-share:{name}?metricLabelSelector={selector}")
}

async fn parts(server: &Server, name: &str, selector: &str) -> Vec<f64> {
    let part = async |member: u8| {
        server
            .get(&share(name, &format!("{selector}fleet-metrics/for=member{member}")))
            .await
            .numbers()[0]
    };
    futures_util::future::join_all([1, 2, 3].map(part)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_parts_follow_the_rule_and_the_selector_and_add_up() {
    let (members, folder) = (three(), Folder::default());
    folder.write("members", sim::kubeconfig(&members));
    folder.write("config", "apiVersion: fleet-metrics/v1\nrules: [{metric: jobs, merge: max}, {metric: 'fleet-share:fleet-total:cpu', weights: {member1: 4}}]");
    let server = Server::standalone_in(folder, "--config=config --max-age=0").await;
    assert_eq!(parts(&server, "jobs", "").await, [30.0; 3]);
    assert_eq!(parts(&server, "jobs", "fleet-metrics/cluster!=member2,").await, [45.0, 0.0, 45.0]);
    assert_eq!(parts(&server, "fleet-total:cpu", "app=web,").await, [0.02, 0.005, 0.005]);
    assert_eq!(parts(&server, "fleet-total:qps", "app=web,").await, [10.0; 3]);
    let selector = "fleet-metrics/for=member2";
    assert_eq!(
        server
            .get(&format!("{EXTERNAL}/namespaces/shop/fleet-share:jobs?labelSelector={selector}"))
            .await
            .numbers(),
        [30.0]
    );
    let of_pods =
        format!("{CUSTOM}/namespaces/shop/pods/*/fleet-share:jobs?metricLabelSelector={selector}");
    assert_eq!(server.brief(&of_pods).await, "db-0=15 web-member2=15");
    for (selector, cause) in [
        ("", "needs fleet-metrics/for=MEMBER"),
        ("fleet-metrics/for=typo", "no member"),
        ("fleet-metrics/for!=member1", "invalid selector"),
    ] {
        let answer = server.get(&share("jobs", selector)).await;
        assert!(answer.code == 400 && answer.text().contains(cause), "{answer:?}");
    }
    let catalog: Value =
        server.get(&format!("{}/clusters?view=metrics", crate::harness::METRICS)).await.json();
    assert_eq!(catalog["unusedRules"], serde_json::json!([]));

    // A kubeconfig tells of no loss, so a member that cannot even be watched counts as lost.
    members[2].fail(Fault::Refuse, Reach::Everything);
    eventually("the others take over", vec![45.0; 2], async || {
        let seen: Vec<f64> = parts(&server, "jobs", "").await[..2].to_vec();
        assert!(seen.iter().all(|part| [30.0, 45.0].contains(part)), "{seen:?}");
        seen
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_recipe_for_keda_in_a_member_reads_its_share_and_nothing_else() {
    let _turn = real_cluster_turn().await;
    let (control_plane, members) = (Cluster::karmada().await, three());
    control_plane.add_namespace("shop").await;
    for member in &members {
        control_plane.join(&member.name, &member.access()).await;
    }
    let config = control_plane
        .folder
        .write("config", "apiVersion: fleet-metrics/v1\nrules: [{metric: jobs, merge: max}]");
    let flags = format!("--config={config} --max-age=0");
    let (server, standby) = (
        Server::behind(&control_plane, &flags).await,
        Server::behind(&control_plane, &flags).await,
    );
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    control_plane.kubectl("apply -f examples/keda-in-member/control-plane.yaml").await.unwrap();
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(include_str!("../../examples/keda-in-member/member.yaml"))
            .unwrap();
    let url: http::Uri =
        objects[1]["spec"]["triggers"][0]["metadata"]["url"].as_str().unwrap().parse().unwrap();
    let (path, reader) = (
        url.path_and_query().unwrap().as_str(),
        control_plane.service_account("shop", "share-reader").await,
    );
    assert_eq!(reader.get(path).await.brief(), "shop=30");
    assert_eq!(reader.get(&path.replace("jobs", "mails")).await.code, 403);

    members[2].fail(Fault::Status(500), Reach::Metrics);
    assert_eq!(reader.get(path).await.numbers(), [30.0], "a member whose metrics fail still works");
    control_plane.set_ready("member3", "False").await;
    for replica in [&server, &standby] {
        eventually("it is lost", vec![45.0, 45.0, 0.0], async || parts(replica, "jobs", "").await)
            .await;
    }

    let only_the_share = serde_json::json!({"apiGroups": ["custom.metrics.k8s.io"], "resources": ["metrics"], "verbs": ["get"]});
    control_plane.grant("alice", "shop", only_the_share).await;
    let refusal = control_plane.admin.with_token("token-of-alice").get(path).await;
    assert!(
        refusal.code == 403 && refusal.text().contains("external.metrics.k8s.io"),
        "{refusal:?}"
    );
}
