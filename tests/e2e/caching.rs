//! What members are asked for, and how often.

use std::time::Duration;

use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{Fault, Reach, SimMember};
use futures_util::StreamExt;
use futures_util::future::join_all;

use crate::harness::server::Server;
use crate::harness::{
    CUSTOM, METRICS, WEB_HITS, WEB_PODS, eventually, pair, pause, shop, simulate,
};

fn metrics_requests(member: &SimMember) -> u64 {
    member.traffic().metrics_requests
}

#[tokio::test(flavor = "multi_thread")]
async fn equal_queries_share_a_request_and_only_concerned_members_are_asked() {
    let members = [
        SimMember::start("a", shop("a", 60), Duration::from_millis(100)).unwrap(),
        simulate("idle", World::default()),
    ];
    let server = Server::standalone(&members, "--max-age=10m --member-timeout=30s").await;
    assert_eq!(metrics_requests(&members[0]), 0);
    for _ in 0..2 {
        assert!(
            join_all((0..50).map(|_| server.brief(WEB_PODS)))
                .await
                .iter()
                .all(|seen| seen == "web-a=60m")
        );
    }
    assert_eq!(members.each_ref().map(metrics_requests), [1, 0]);

    let (all, custom) =
        (format!("{METRICS}/namespaces/shop/pods"), format!("{CUSTOM}/namespaces/shop/pods/*/qps"));
    assert_eq!(
        [server.brief(&all).await, server.brief(&custom).await],
        ["db-0=60m web-a=60m", "db-0=60 web-a=60"]
    );
    members[0].world().delete_pod("shop", "db-0");
    server.settles(&all, "web-a=60m").await;
    assert_eq!(server.brief(&custom).await, "web-a=60");
    assert_eq!(metrics_requests(&members[0]), 3, "the deleted pod left without a new request");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_unit_fetched_follows_demand() {
    let mut world = World::default();
    for number in 0..1_000 {
        let pod = Workload::new(&[("app", &format!("a{}", number / 10))], number + 1, 1)
            .with_metric("qps", 1);
        world.put_pod("big", &format!("p{number:03}"), pod.clone());
        world.put_pod("unasked", &format!("p{number:03}"), pod);
    }
    let members = [simulate("a", world)];
    let server = Server::standalone(&members, "--max-age=10m --cluster-api-qps=0").await;
    for root in
        [format!("{METRICS}/namespaces/big/pods"), format!("{CUSTOM}/namespaces/big/pods/*/qps")]
    {
        members[0].take_log();
        for app in 0..100 {
            let seen: String = server.brief(&format!("{root}?labelSelector=app%3Da{app}")).await;
            assert!(
                seen.starts_with(&format!("p{app:02}0=")) && seen.split(' ').count() == 10,
                "{seen}"
            );
        }
        let asked: Vec<String> =
            members[0].take_log().into_iter().filter(|path| path.starts_with(&root)).collect();
        assert_eq!(asked[0], format!("{root}?labelSelector=app=a0"));
        assert_eq!(
            asked.last(),
            Some(&format!("{root}?")),
            "once the namespace is fetched, nothing else is"
        );
        assert!(asked.len() < 60, "{}", asked.len());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_asked_for_is_refreshed_ahead_and_then_dropped() {
    let [member, _] = pair();
    let server = Server::standalone(std::slice::from_ref(&member), "--max-age=2s").await;
    for _ in 0..3 {
        assert_eq!(server.brief(WEB_PODS).await, "web-a=60m");
        pause(1_100).await;
    }
    let while_asked: u64 = metrics_requests(&member);
    eventually("a refresh that no query waits for", true, async || {
        metrics_requests(&member) > while_asked
    })
    .await;
    let is_quiet = async || {
        let before: u64 = metrics_requests(&member);
        pause(6_000).await;
        metrics_requests(&member) == before
    };
    eventually("refreshing stops", true, is_quiet).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn data_is_never_older_than_max_age() {
    for (flag, age) in [("0", 0), ("500ms", 500)] {
        let members = pair();
        let server =
            Server::standalone(&members, &format!("--max-age={flag} --member-timeout=30s")).await;
        for hits in 1..5 {
            members[1].world().set_series("shop/services/web/hits", &[("verb", "get")], hits);
            pause(age).await;
            assert_eq!(server.brief(WEB_HITS).await, format!("web={}", 60 + hits));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn narrow_rights_get_narrow_watches_or_none() {
    let mut limited: World = shop("a", 60);
    limited.allowed_namespaces = Some(vec!["shop".to_owned()]);
    let members = [simulate("a", limited), simulate("b", shop("b", 40))];
    members[1].fail(Fault::Status(403), Reach::Index);
    let server = Server::standalone(&members, "--max-age=10m").await;
    assert_eq!(server.brief(WEB_PODS).await, "web-a=60m web-b=40m");
    let is_watched = async || {
        members[0]
            .take_log()
            .iter()
            .any(|path| path.starts_with("/api/v1/namespaces/shop/pods?watch"))
    };
    eventually("the namespace is watched", true, is_watched).await;
    members[0].world().delete_pod("shop", "web-a");
    server.settles(WEB_PODS, "web-b=40m").await;
    assert_eq!(server.brief(&format!("{METRICS}/pods")).await, "db-0=40m web-b=40m !");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_is_asked_no_faster_than_its_budget() {
    let [member, _] = pair();
    let server = Server::standalone(
        std::slice::from_ref(&member),
        "--cluster-api-qps=0.01 --cluster-api-burst=12",
    )
    .await;
    let paths: Vec<String> =
        (0..30).map(|number| format!("{WEB_HITS}?metricLabelSelector=verb!%3Dv{number}")).collect();
    let answers = join_all(paths.iter().map(|path| server.get(path))).await;
    assert!(answers.iter().any(|answer| answer.brief() == "web=60"));
    assert!(
        answers
            .iter()
            .any(|answer| answer.code == 503 && answer.text().contains("raise --cluster-api-qps"))
    );
    assert_eq!(member.traffic().requests, 12);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_that_outruns_the_budget_is_served_by_one_wider_fetch() {
    let mut world = World::default();
    for number in 0..2_000 {
        world.put_pod(
            &format!("n{}", number / 10),
            &format!("p{number}"),
            Workload::new(&[("app", &format!("a{}", number % 10))], 1, 1),
        );
    }
    let members = [simulate("a", world)];
    let server =
        Server::standalone(&members, "--max-age=10m --cluster-api-qps=5 --cluster-api-burst=30")
            .await;
    // These want a twentieth of the pods, so only the strain can justify fetching them all.
    let ask = async |namespace: usize| {
        server
            .brief(&format!("{METRICS}/namespaces/n{namespace}/pods?labelSelector=app%3Da0"))
            .await
    };
    let mut answers = futures_util::stream::iter(0..100).map(ask).buffered(8).enumerate();
    while let Some((namespace, seen)) = answers.next().await {
        assert_eq!(seen, format!("p{}=1m", namespace * 10));
    }
    assert!(members[0].take_log().contains(&format!("{METRICS}/pods?")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wide_fetch_never_gives_a_worse_answer_than_the_query() {
    let faults = [Fault::NoItems, Fault::Status(404), Fault::Status(503), Fault::Hang];
    join_all(faults.map(async |fault| {
        let members = ["a", "b"].map(|name| {
            let mut world = World::default();
            for app in ["0", "1", "2", "3", "4"] {
                let pod = Workload::new(&[("app", app)], 7, 7).with_metric("qps", 7);
                world.put_pod("shop", &format!("{name}{app}"), pod);
            }
            simulate(name, world)
        });
        members[1].fail(fault.clone(), Reach::Wide);
        let server = Server::standalone(&members, "--max-age=1s").await;
        for app in (0..5).cycle().take(20) {
            for (root, unit) in [
                (format!("{METRICS}/namespaces/shop/pods"), "m"),
                (format!("{CUSTOM}/namespaces/shop/pods/*/qps"), ""),
            ] {
                let seen: String = server.brief(&format!("{root}?labelSelector=app%3D{app}")).await;
                assert_eq!(seen, format!("a{app}=7{unit} b{app}=7{unit}"), "{fault:?}");
            }
            pause(150).await;
        }
        assert!(members[1].take_log().iter().any(|path| path.ends_with("/pods/*/qps?")));
    }))
    .await;
}
