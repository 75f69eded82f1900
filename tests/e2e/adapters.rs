//! Whether a share is absent or missing, with the habits of real adapters.

use fleet_metrics::sim::{self, Adapter, Fault, Reach, SimMember};
use futures_util::future::join_all;
use serde_json::json;

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::process::Folder;
use crate::harness::server::Server;
use crate::harness::{
    CUSTOM, EXTERNAL, METRICS, WEB_HITS, eventually, pair, pause, shop, simulate,
};

const JOBS: &str = "/apis/external.metrics.k8s.io/v1beta1/namespaces/shop/jobs";

async fn configured(members: &[SimMember], config: &str, flags: &str) -> Server {
    let folder = Folder::default();
    folder.write("members", sim::kubeconfig(members));
    folder.write("config", format!("apiVersion: fleet-metrics/v1\n{config}\n"));
    Server::standalone_in(folder, &format!("--config=config {flags}")).await
}

#[tokio::test(flavor = "multi_thread")]
async fn each_adapter_has_its_own_words_for_not_mine() {
    let adapters = [Adapter::Prometheus, Adapter::Keda, Adapter::Datadog, Adapter::Stackdriver];
    join_all(adapters.map(async |adapter| {
        let members = pair();
        let labels = |object| [("queue", "q"), ("scaledobject.keda.sh/name", object)];
        members[0].world().set_series("shop/jobs", &labels("ours"), 40);
        members[0].world().set_series("shop/mails", &labels("ours"), 7);
        members[1].world().series.clear();
        members[1].world().set_series("shop/mails", &labels("theirs"), 9);
        members[1].world().adapter = adapter;
        let server = Server::standalone(&members, "").await;
        let ours = "?labelSelector=scaledobject.keda.sh/name%3Dours";
        for (path, expected) in [
            (JOBS, "q=40"),
            (&format!("{JOBS}{ours}"), "q=40"),
            (&format!("{EXTERNAL}/namespaces/shop/mails{ours}"), "q=7"),
            (WEB_HITS, "web=60"),
            (&format!("{EXTERNAL}/namespaces/shop/unknown"), "404"),
        ] {
            assert_eq!(server.brief(path).await, expected, "{adapter:?}: {path}");
        }
        assert!(!server.process.log().contains("member is failing"));
    }))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restarted_adapter_is_not_believed_and_a_removed_series_is() {
    let qps: String = format!("{CUSTOM}/namespaces/shop/pods/*/qps?labelSelector=app%3Dweb");
    let endings = [(true, "503"), (false, "web=60")].map(async |(restarts, ending)| {
        let members = pair();
        let server =
            Server::standalone(&members, "--max-age=0 --max-stale=12s --max-hold=0s").await;
        assert_eq!(
            [server.brief(WEB_HITS).await, server.brief(&qps).await],
            ["web=100", "web-a=60 web-b=40"]
        );
        match restarts {
            true => members[1].world().adapter = Adapter::RestartedPrometheus,
            false => members[1].world().series.clear(),
        }
        assert_eq!(server.brief(WEB_HITS).await, "web=100 !");
        assert_eq!(server.brief(&qps).await.ends_with("web-b=40 !"), restarts);
        server.settles(WEB_HITS, ending).await;
        pause(10_000).await;
        assert_eq!(server.brief(WEB_HITS).await, ending);
        members[1].world().adapter = Adapter::Prometheus;
        members[1].world().set_series("shop/services/web/hits", &[("verb", "get")], 40);
        server.settles(WEB_HITS, "web=100").await;
    });
    join_all(endings).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_queue_counts_once_and_outlives_one_of_its_readers() {
    let members = pair();
    for member in &members {
        member.world().set_series("shop/jobs", &[("queue", "q")], 100);
        member.world().set_series("shop/mails", &[("queue", "q"), ("pod", &member.name)], 100);
    }
    members[0].world().adapter = Adapter::NamelessPrometheus;
    let rules = "rules: [{metric: mails, ignoreLabels: [pod]}]";
    let server = configured(&members, rules, "--max-age=0 --max-stale=0").await;
    let as_object = |metric: &str| format!("{CUSTOM}/namespaces/shop/metrics/external:{metric}");
    for expected in ["shop=100", "shop=100 !"] {
        for metric in ["jobs", "mails"] {
            assert_eq!(server.brief(&as_object(metric)).await, expected, "{metric}");
        }
        assert_eq!(server.get(JOBS).await.json()["items"][0]["metricName"], "jobs");
        members[1].fail(Fault::Status(500), Reach::Metrics);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_infinity_is_no_reading() {
    let members = pair();
    members[1].world().set_series("shop/services/web/hits", &[("verb", "get")], i64::MAX);
    members[1].world().pod_mut("shop", "web-b").unwrap().metrics = vec![("qps", i64::MAX)];
    let server = Server::standalone(&members, "").await;
    assert_eq!(server.brief(WEB_HITS).await, "503");
    assert_eq!(
        server.brief(&format!("{CUSTOM}/namespaces/shop/pods/*/qps")).await,
        "db-0=50 web-a=60 !"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unreached_member_blocks_sums_until_the_config_says_that_it_has_no_share() {
    let members = [("a", 60), ("lab-1", 40)].map(|(name, load)| simulate(name, shop(name, load)));
    members[1].fail(Fault::Status(500), Reach::Everything);
    let server = configured(&members, "", "").await;
    let refusal = server.get(WEB_HITS).await;
    assert!(refusal.code == 503 && refusal.text().contains("members.exclude"), "{refusal:?}");
    for path in [
        format!("{METRICS}/namespaces/empty/pods"),
        format!("{CUSTOM}/namespaces/empty/pods/*/qps"),
    ] {
        assert_eq!(server.brief(&path).await, "!");
    }
    let configure = |body: &str| {
        server.folder.write("config", format!("apiVersion: fleet-metrics/v1\n{body}\n"))
    };
    let nodes: String = format!("{METRICS}/nodes");
    configure("rules: [{metric: '*', members: [a]}]");
    server.settles(WEB_HITS, "web=60").await;
    assert_eq!(server.brief(&nodes).await, "node-a=60m !");

    configure("members: {exclude: [lab-*]}");
    server.settles(&nodes, "node-a=60m").await;
    assert_eq!(
        server.get(&format!("{METRICS}/clusters")).await.json()["items"][1]["state"],
        "Excluded"
    );
    eventually("its connections close", 0, async || members[1].traffic().open_connections).await;
    members[1].recover();
    members[1].take_log();
    assert_eq!(server.brief(WEB_HITS).await, "web=60");
    assert_eq!(members[1].take_log(), [""; 0]);
    configure("");
    server.settles(WEB_HITS, "web=100").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pull_member_is_absent_only_until_it_has_been_reached() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b]) = (Cluster::karmada().await, pair());
    b.fail(Fault::Refuse, Reach::Everything);
    control_plane.join("a", &a.access()).await;
    control_plane.join_with("b", &b.access(), json!({"syncMode": "Pull"})).await;
    let server = Server::behind(&control_plane, "--max-age=0 --max-stale=0").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=60 !");
    assert_eq!(server.brief(&format!("{METRICS}/namespaces/empty/pods")).await, "!");
    assert_eq!(server.brief(&WEB_HITS.replace("hits", "unknown")).await, "404");
    b.recover();
    server.settles(WEB_HITS, "web=100").await;
    control_plane.set_ready("b", "False").await;
    server.settles(WEB_HITS, "web=60").await;
    b.fail(Fault::Refuse, Reach::Everything);
    control_plane.set_ready("b", "True").await;
    server.settles(WEB_HITS, "web=60 !").await;
    let warnings: String = server.get(WEB_HITS).await.warnings();
    assert!(
        warnings.contains("member b ") && warnings.contains("so its part is estimated"),
        "{warnings}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restored_cluster_is_not_its_original() {
    let members = [("a", 60), ("b", 40)].map(|(name, load)| {
        let mut world = shop("same", load);
        world.uid = Some("one-kube-system".to_owned());
        simulate(name, world)
    });
    let server = Server::standalone(&members, "").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=100");
    assert_eq!(server.brief(&format!("{METRICS}/nodes")).await, "node-same=60m node-same=40m");
    members[1].fail(Fault::Status(403), Reach::Index);
    let blind = Server::standalone(&members, "").await.get(WEB_HITS).await;
    assert!(
        blind.brief() == "web=100 !" && blind.warnings().contains("may be one cluster"),
        "{blind:?}"
    );
}
