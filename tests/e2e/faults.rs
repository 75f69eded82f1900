//! What an autoscaler sees while a member fails, and that the member recovers unaided.

use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{Fault, Reach, SimMember};
use futures_util::future::join_all;

use crate::harness::server::Server;
use crate::harness::{
    CUSTOM, METRICS, WEB_HITS, WEB_PODS, eventually, pair, pause, shop, simulate,
};

/// Each fault, with the words that its warning must hold.
fn faults(decoy: &SimMember) -> [(Fault, &'static str); 14] {
    [
        (Fault::Refuse, "refused"),
        (Fault::ExpiredCertificate, "expired"),
        (Fault::Hang, "no answer in time"),
        (Fault::Stall, "no answer in time"),
        (Fault::Status(401), "401"),
        (Fault::Status(403), "403"),
        (Fault::Status(410), "410"),
        (Fault::Status(500), "500"),
        (Fault::Status(503), "503"),
        (Fault::Throttle(2), "429"),
        (Fault::Truncated, "truncated"),
        (Fault::InvalidJson, "not JSON"),
        (Fault::Endless, "larger than"),
        (Fault::Redirect(format!("https://{}/apis", decoy.address)), "redirect"),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn each_fault_at_join_costs_only_that_member() {
    let decoy: SimMember = simulate("decoy", World::default());
    join_all(faults(&decoy).map(async |(fault, cause)| {
        let members = pair();
        members[1].fail(fault, Reach::Everything);
        let server = Server::standalone(&members, "--member-timeout=3s").await;
        eventually(cause, true, async || server.get(WEB_HITS).await.text().contains(cause)).await;
        server.settles(WEB_PODS, "web-a=60m !").await;
        assert_eq!(server.brief(WEB_HITS).await, "503", "its share is unknown");
        let warnings: String = server.get(WEB_PODS).await.warnings();
        assert!(
            warnings.contains("member b cannot be read (")
                && warnings.contains("), so it is left out; "),
            "{warnings}"
        );
        members[1].recover();
        server.settles(WEB_HITS, "web=100").await;
        server.settles(WEB_PODS, "web-a=60m web-b=40m").await;
        assert!(!server.process.log().contains(&members[1].access().token.unwrap()));
    }))
    .await;
    assert_eq!(decoy.traffic().bytes_sent, 0, "a redirect was followed");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_fault_while_running_gives_stale_data_and_then_a_refusal() {
    let decoy: SimMember = simulate("decoy", World::default());
    join_all(faults(&decoy).map(async |(fault, cause)| {
        let members = pair();
        let server = Server::standalone(
            &members,
            "--max-age=1s --max-stale=12s --max-hold=0s --member-timeout=3s",
        )
        .await;
        server.settles(WEB_HITS, "web=100").await;
        members[1].fail(fault, Reach::Everything);
        let mut seen: Vec<String> = Vec::new();
        eventually(cause, "503", async || {
            seen.push(server.brief(WEB_HITS).await);
            seen[seen.len() - 1].clone()
        })
        .await;
        seen.dedup();
        assert!(
            matches!(&seen.join(",")[..], "web=100,web=100 !,503" | "web=100 !,503"),
            "{cause}: {seen:?}"
        );
        eventually(cause, true, async || server.get(WEB_HITS).await.text().contains(cause)).await;
        server.settles(WEB_PODS, "web-a=60m !").await;
        assert_eq!(
            server.process.log().matches(r#"member is failing member="b""#).count(),
            1,
            "{}",
            server.process.log()
        );
        members[1].recover();
        server.settles(WEB_HITS, "web=100").await;
        server.settles(WEB_PODS, "web-a=60m web-b=40m").await;
        server.process.logs("member has recovered").await;
    }))
    .await;
    assert_eq!(decoy.traffic().bytes_sent, 0, "a redirect was followed");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_member_blocks_only_values_that_it_may_have_a_share_of() {
    let mut elsewhere = World::default();
    elsewhere.put_pod("other", "job", Workload::new(&[], 1, 1));
    elsewhere.set_series("shop/services/web/errors", &[], 2);
    let mut here: World = shop("a", 60);
    for key in ["shop/services/web/errors", "other/services/web/hits", "/namespaces/other/jobs"] {
        here.set_series(key, &[], 1);
    }
    let mut without_custom: World = shop("c", 5);
    without_custom.apis.truncate(1);
    let members = [simulate("a", here), simulate("b", elsewhere), simulate("c", without_custom)];
    let server = Server::standalone(&members, "--max-age=0 --max-stale=0").await;
    let errors: String = WEB_HITS.replace("hits", "errors");
    assert_eq!(
        [server.brief(&errors).await, server.brief(WEB_PODS).await],
        ["web=3", "web-a=60m web-c=5m"]
    );

    members[1].fail(Fault::Status(500), Reach::Metrics);
    for (why, path, expected) in [
        ("no pods there, and never gave it", WEB_HITS, "web=60 !"),
        ("gave it before", &errors, "web=3 !"),
        ("runs pods there", &WEB_HITS.replace("shop", "other"), "503"),
        ("runs pods in that namespace", &format!("{CUSTOM}/namespaces/other/metrics/jobs"), "503"),
        ("not concerned", WEB_PODS, "web-a=60m web-c=5m"),
        ("the only member concerned", &format!("{METRICS}/namespaces/other/pods"), "503"),
        ("the only member with that pod", &format!("{METRICS}/namespaces/other/pods/job"), "503"),
        ("might have the metric", &WEB_HITS.replace("hits", "unknown"), "503"),
    ] {
        assert_eq!(server.brief(path).await, expected, "{why}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_nan_is_a_failed_reading() {
    let members = pair();
    members[1].world().set_series("shop/services/web/hits", &[("verb", "get")], i64::MIN);
    members[1].world().pod_mut("shop", "web-b").unwrap().metrics = vec![("qps", i64::MIN)];
    let server = Server::standalone(&members, "").await;
    let refusal = server.get(WEB_HITS).await;
    assert!(refusal.code == 503 && refusal.text().contains("not a number"), "{refusal:?}");
    assert_eq!(
        server.brief(&format!("{CUSTOM}/namespaces/shop/pods/*/qps")).await,
        "db-0=50 web-a=60 !"
    );
    assert_eq!(server.brief(&format!("{CUSTOM}/namespaces/shop/pods/web-b/qps")).await, "503");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_does_not_wait_again_for_a_hung_member() {
    let members = pair();
    let server = Server::standalone(&members, "--member-timeout=4s").await;
    members[1].fail(Fault::Hang, Reach::Metrics);
    assert_eq!(server.brief(WEB_PODS).await, "web-a=60m !");
    server.process.logs("member is failing").await;
    // Queries that waited would finish after one that does have to wait, for another API.
    let others = async {
        for app in ["db", "web", "db", "web"] {
            assert!(server.brief(&WEB_PODS.replace("web", app)).await.ends_with("=60m !"));
        }
    };
    tokio::select! {
        () = others => {}
        _ = server.get(WEB_HITS) => panic!("queries waited for a member that is known to hang"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_broken_metric_leaves_the_others_alone() {
    let members = pair();
    members[1].world().set_series("shop/services/web/errors", &[], 2);
    let server = Server::standalone(&members, "--max-age=0").await;
    members[1].fail(Fault::Status(500), Reach::Containing("/errors"));
    for _ in 0..5 {
        assert_eq!(
            [server.brief(&WEB_HITS.replace("hits", "errors")).await, server.brief(WEB_HITS).await],
            ["503", "web=100"]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_after_is_honoured() {
    let members = pair();
    let server = Server::standalone(&members, "--max-age=0").await;
    members[1].fail(Fault::Throttle(50), Reach::Metrics);
    for number in 0..20 {
        assert_eq!(
            server.brief(&format!("{WEB_HITS}?metricLabelSelector=verb!%3Dv{number}")).await,
            "503"
        );
        pause(100).await;
    }
    assert_eq!(members[1].traffic().metrics_requests, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_broken_index_does_not_hide_pods() {
    let cases =
        [Fault::Stall, Fault::Status(410), Fault::Status(500), Fault::InvalidJson, Fault::Endless];
    let at_join = cases.map(async |fault| {
        let members = pair();
        members[1].fail(fault, Reach::Index);
        let server = Server::standalone(&members, "").await;
        server.settles(WEB_PODS, "web-a=60m web-b=40m").await;
    });
    let while_running = [true, false].map(async |goes_silent| {
        let members = pair();
        let server = Server::standalone(&members, "").await;
        eventually("the watch starts", true, async || {
            members[1].take_log().iter().any(|path| path.contains("pods?watch"))
        })
        .await;
        pause(1_500).await;
        if goes_silent {
            members[1].fail(Fault::Stall, Reach::Index);
            pause(500).await;
            members[1].recover();
        }
        {
            let mut world = members[1].world();
            world.put_pod("new", "late", Workload::new(&[], 7, 7));
            world.compact();
        }
        server.settles(&format!("{METRICS}/namespaces/new/pods"), "late=7m").await;
    });
    tokio::join!(join_all(at_join), join_all(while_running));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_line_that_a_members_task_logs_names_that_member() {
    let members = pair();
    members[1].fail(Fault::Status(403), Reach::Containing("/api/v1/nodes"));
    let server = Server::standalone(&members, "--v=4").await;
    server.process.logs(r#"member{name="b"}: watch refused"#).await;
}
