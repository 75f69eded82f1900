//! Lists and watches of a member whose API server is busy, or is replaced.

use std::time::Duration;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{self, Fault, Reach, SimMember};
use serde_json::{Value, json};

use crate::harness::balancer::Balancer;
use crate::harness::cluster::{Cluster, real_cluster_turn, running_pod};
use crate::harness::process::Folder;
use crate::harness::server::Server;
use crate::harness::{CUSTOM, METRICS, eventually, pause, simulate};

const FIRST_PAGE: &str = "/api/v1/pods?limit=500";

/// Its pods fill four pages.
fn large_member() -> SimMember {
    let mut world = World::default();
    (0..1_600).for_each(|number| {
        world.put_pod("big", &format!("p{number:04}"), Workload::new(&[], 1, 1))
    });
    simulate("a", world)
}

/// Starts a server that is ready, and only then gives it the member, with `fault` on later pages.
async fn join(member: &SimMember, fault: Fault) -> Server {
    let (folder, other) = (Folder::default(), simulate("other", World::default()));
    folder.write("members", sim::kubeconfig([&other]));
    let server = Server::standalone_in(folder, "").await;
    member.fail(fault, Reach::Containing("continue="));
    server.folder.write("members", sim::kubeconfig([member]));
    server
}

/// Adds the member's requests to `log`, until one holds `text`.
async fn until_asked(member: &SimMember, log: &mut Vec<String>, text: &str) {
    eventually(text, true, async || {
        log.extend(member.take_log());
        log.iter().any(|path| path.contains(text))
    })
    .await;
}

async fn indexes(server: &Server, pods: u64) {
    eventually("the pods in the index", Value::from(pods), async || {
        server.get(&format!("{METRICS}/clusters")).await.json()["items"][0]["pods"].clone()
    })
    .await;
}

fn lists(member: &SimMember, mut log: Vec<String>) -> usize {
    log.extend(member.take_log());
    log.iter().filter(|path| *path == FIRST_PAGE).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_server_is_listed_once() {
    let late_watch = async {
        let member = large_member();
        member.fail(Fault::Queued(Duration::from_secs(5)), Reach::Containing("pods?watch"));
        let server = Server::standalone(std::slice::from_ref(&member), "").await;
        let mut log: Vec<String> = Vec::new();
        eventually("the second watch", 2, async || {
            log.extend(member.take_log());
            log.iter().filter(|path| path.contains("pods?watch")).count()
        })
        .await;
        assert_eq!(lists(&member, log), 1);
        assert!(!server.process.log().contains("member is failing"));
    };
    let throttled_page = async {
        let (member, mut log) = (large_member(), Vec::new());
        let server = join(&member, Fault::Throttle(1)).await;
        until_asked(&member, &mut log, "continue=").await;
        pause(1_500).await;
        member.recover();
        indexes(&server, 1_600).await;
        assert_eq!(lists(&member, log), 1);
    };
    let outlasted_history = async {
        let (member, mut log) = (large_member(), Vec::new());
        let server = join(&member, Fault::Queued(Duration::from_secs(3))).await;
        until_asked(&member, &mut log, "pods?watch").await;
        member.world().delete_pod("big", "p0000");
        pause(2_000).await;
        member.world().forget_events();
        indexes(&server, 1_599).await;
        assert_eq!(lists(&member, log), 1);
    };
    let expired_pages = async {
        let member = large_member();
        indexes(&join(&member, Fault::Status(410)).await, 1_600).await;
    };
    tokio::join!(late_watch, throttled_page, outlasted_history, expired_pages);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_that_is_slow_but_not_silent_is_reported_and_goes_on() {
    let mut world = crate::harness::shop("a", 60);
    (0..2_100).for_each(|pod| world.put_pod("bulk", &format!("p{pod}"), Default::default()));
    let member = crate::harness::simulate("a", world);
    // Each of the four later pages comes well within the limit on silence.
    member.fail(Fault::Queued(std::time::Duration::from_secs(9)), Reach::Containing("continue="));
    let server = Server::standalone(std::slice::from_ref(&member), "").await;
    server.process.logs("member is failing").await;
    let path: String = format!("{}/clusters", crate::harness::METRICS);
    eventually("the list ends", 2_102, async || {
        server.get(&path).await.json()["items"][0]["pods"].clone()
    })
    .await;
    assert_eq!(member.take_log().iter().filter(|path| path.contains("/pods?limit=")).count(), 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_is_not_ready_while_many_members_are_still_listing() {
    let slow = |number: usize| {
        let mut world = World::default();
        (0..2_600).for_each(|pod| world.put_pod("bulk", &format!("p{pod}"), Default::default()));
        let member = simulate(&format!("m{number}"), world);
        // Five later pages take longer than the 30 s that a few slow members are given.
        member.fail(Fault::Queued(Duration::from_secs(7)), Reach::Containing("continue="));
        member
    };
    let server = Server::standalone(&(0..9).map(slow).collect::<Vec<_>>(), "").await;
    let clusters: Value = server.get(&format!("{METRICS}/clusters")).await.json();
    assert!(
        clusters["items"].as_array().unwrap().iter().any(|it| it["pods"] == 2_600),
        "{clusters}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_that_is_rebuilt_at_its_address_is_listed_anew() {
    let _turn = real_cluster_turn().await;
    let (old, new) = tokio::join!(Cluster::start(), Cluster::start());
    // This puts the old cluster's resource version far ahead.
    for number in 0..300 {
        old.put_secret("default", "counter", &[("number", number.to_string().as_bytes())]).await;
    }
    for (cluster, app, pods) in [(&old, "db", 1), (&new, "web", 3)] {
        cluster
            .grant("alice", "", json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}))
            .await;
        cluster.add_namespace("shop").await;
        for number in 0..pods {
            cluster
                .apply(running_pod("shop", &format!("{app}-{number}"), json!({"app": app})))
                .await;
        }
    }
    let (address, folder) = (Balancer::start(&[old.port()]).await, Folder::default());
    let access = Access {
        server: format!("https://127.0.0.1:{}", address.port),
        token: Some("token-of-alice".to_owned()),
        ca_bundle: Some(format!("{}{}", old.ca.certificate, new.ca.certificate).into()),
        ..Access::default()
    };
    folder.write("members", kubeconfig::render([("a", &access)]));
    let server = Server::standalone_in(folder, "").await;
    let count = |app: &str| {
        format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:pods?metricLabelSelector=app={app}")
    };
    assert_eq!(server.brief(&count("db")).await, "shop=1");
    address.send_to(&[new.port()]);
    address.cut();
    server.settles(&count("web"), "shop=3").await;
    server.settles(&count("db"), "shop=0 !").await;
}
