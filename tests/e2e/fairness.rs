//! One party tries to take everything, and the others do not notice.

use std::time::Duration;

use fleet_metrics::sim::world::Workload;
use fleet_metrics::sim::{Fault, Reach, SimMember};
use futures_util::future::join_all;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::http::Caller;
use crate::harness::pressure::{bloated, long_selector, paced};
use crate::harness::server::Server;
use crate::harness::{CUSTOM, METRICS, WEB_HITS, WEB_PODS, eventually, pair, pause};

/// The pair, with a namespace `noisy` in `b` alone.
fn with_neighbour() -> [SimMember; 2] {
    let members = pair();
    members[1].world().put_pod("noisy", "pod", Workload::default().with_metric("qps", 1));
    members
}

fn count(codes: &[u16], wanted: u16) -> usize {
    codes.iter().filter(|code| **code == wanted).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_members_huge_replies_stay_within_its_share_of_the_memory() {
    for is_gzipped in [false, true] {
        let members = with_neighbour();
        let server = Server::standalone(&members, "--memory-limit=16Mi --max-age=1s").await;
        members[1].fail(bloated(1 << 20, is_gzipped), Reach::Containing("/big"));
        let ask = async |number: usize| {
            server.get(&format!("{CUSTOM}/namespaces/noisy/pods/*/big{number}")).await
        };
        let of_a = async |_| {
            assert_eq!(
                server.brief(&format!("{WEB_PODS},fleet-metrics/cluster=a")).await,
                "web-a=60m"
            );
            server.gauge(r#"memory_used_bytes{for="members"}"#).await
        };
        let (answers, used) =
            tokio::join!(join_all((0..30).map(ask)), paced(10, Duration::from_secs(3), of_a));
        let refused =
            answers.iter().filter(|it| it.code == 503 && it.text().contains("--memory-limit"));
        assert!(refused.count() > 0 && answers.iter().filter(|it| it.code == 200).count() < 15);
        assert!((1 << 19..5 << 20).contains(used.iter().max().unwrap()), "{used:?}");
        // What it holds is evicted, so that it can answer again.
        eventually("there is room again", 200, async || ask(99).await.code).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namespace_that_asks_for_endless_names_gets_429_and_no_other_suffers() {
    let members = with_neighbour();
    let server = Server::standalone(
        &members,
        "--cluster-api-qps=10 --cluster-api-burst=10 --max-age=500ms --member-timeout=4s",
    )
    .await;
    let flood = async |number: usize| {
        server.get(&format!("{CUSTOM}/namespaces/noisy/services/s/m{number}")).await.code
    };
    let length = Duration::from_secs(6);
    let (codes, others) = tokio::join!(
        paced(100, length, flood),
        paced(3, length, async |_| server.brief(WEB_HITS).await)
    );
    assert_eq!(others, vec!["web=100"; 18]);
    assert!(count(&codes, 429) > 400 && count(&codes, 404) > 10, "{codes:?}");
    assert!(members[0].traffic().metrics_requests < 150);
}

#[tokio::test(flavor = "multi_thread")]
async fn long_selectors_count_against_their_namespace() {
    let members = with_neighbour();
    let server = Server::standalone(&members, "--memory-limit=32Mi --cluster-api-qps=0").await;
    let mut codes: Vec<u16> = Vec::new();
    for number in 0..200 {
        let path = format!(
            "{CUSTOM}/namespaces/noisy/pods/*/qps?metricLabelSelector={}",
            long_selector(number)
        );
        codes.push(server.get(&path).await.code);
    }
    assert!(codes[0] == 200 && count(&codes, 429) > 90, "{codes:?}");
    assert!(server.gauge(r#"memory_used_bytes{for="queries"}"#).await <= 2 << 20);
    assert_eq!(server.brief(WEB_HITS).await, "web=100");
}

#[tokio::test(flavor = "multi_thread")]
async fn strangers_and_greedy_users_leave_room_for_an_autoscaler() {
    let _turn = real_cluster_turn().await;
    let (control_plane, members) = (Cluster::karmada().await, with_neighbour());
    for member in &members {
        control_plane.join(&member.name, &member.access()).await;
    }
    let rule =
        json!({"apiGroups": ["custom.metrics.k8s.io"], "resources": ["*"], "verbs": ["get"]});
    for user in ["alice", "bob"] {
        control_plane.grant(user, "", rule.clone()).await;
    }
    let flags = "--max-requests-inflight=18 --member-timeout=60s --authentication-token-webhook-cache-ttl=1s";
    let server = Server::behind(&control_plane, flags).await;
    let (alice, stranger) = (
        server.caller.with_token("token-of-alice"),
        Caller::anonymous(server.port, &control_plane.ca.certificate),
    );
    eventually("alice may ask", "web=100", async || alice.get(WEB_HITS).await.brief()).await;
    let reviews = async || {
        let text: String = control_plane.admin.get("/metrics").await.text();
        let lines = text
            .lines()
            .filter(|it| it.starts_with("apiserver_request_total") && it.contains("reviews\""));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum::<usize>()
    };

    let (before, began) = (reviews().await, std::time::Instant::now());
    let flood = async |number: usize| {
        let (path, token) =
            (format!("{CUSTOM}/namespaces/n{number}/pods/p/m"), format!("Bearer bad-{number}"));
        stranger.get_with(&path, &[("authorization", &*token)][..number % 2]).await.code
    };
    let length = Duration::from_secs(4);
    let (codes, own) = tokio::join!(
        paced(300, length, flood),
        paced(3, length, async |_| alice.get(WEB_HITS).await.brief())
    );
    assert_eq!(own, vec!["web=100"; 12]);
    let allowed: usize = 130 + 20 * began.elapsed().as_secs() as usize;
    assert!(reviews().await - before <= allowed && count(&codes, 429) >= 1_200 - allowed);
    assert_eq!(count(&codes, 401) + count(&codes, 403) + count(&codes, 429), 1_200);

    // One review serves an autoscaler's controller in every namespace.
    let front = server.caller.with_certificate(&control_plane.front_proxy);
    let proxied = async |user: &str, path: &str| {
        let group = if user == "bob" { "system:authenticated" } else { "system:masters" };
        front.get_with(path, &[("x-remote-user", user), ("x-remote-group", group)]).await.code
    };
    let before: usize = reviews().await;
    for number in 0..20 {
        assert_eq!(proxied("bob", &format!("{CUSTOM}/namespaces/n{number}/pods/p/qps")).await, 404);
    }
    assert!(reviews().await - before < 5);

    members[1].fail(Fault::Hang, Reach::Containing("/noisy/"));
    let hanging = join_all((0..16).map(|_| {
        proxied("bob", "/apis/custom.metrics.k8s.io/v1beta2/namespaces/noisy/pods/pod/qps")
    }));
    let meanwhile = async {
        pause(1_000).await;
        eventually("discovery counts too", 429, async || proxied("bob", CUSTOM).await).await;
        assert_eq!(alice.get(WEB_HITS).await.brief(), "web=100");
        assert_eq!(proxied("system:kube-aggregator", CUSTOM).await, 200);
    };
    tokio::select! {
        codes = hanging => panic!("{codes:?}"),
        () = meanwhile => {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_strangers_are_the_first_connections_to_go() {
    let members = pair();
    let server = Server::standalone(&members, "").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=100");
    let mut strangers: Vec<TcpStream> = Vec::new();
    for _ in 0..920 {
        strangers.push(TcpStream::connect(("127.0.0.1", server.port)).await.unwrap());
    }
    let newcomer = Caller::new(server.caller.access.clone());
    assert_eq!(newcomer.get("/readyz").await.code, 200);
    assert_eq!(strangers[0].read(&mut [0]).await.unwrap_or(0), 0);
    assert!(strangers[919].try_read(&mut [0]).is_err(), "the newest are still open");
    assert_eq!(server.brief(WEB_HITS).await, "web=100");
    assert_eq!(server.process.log().matches("too many connections").count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn lists_of_all_pods_that_wait_together_leave_the_probes_alone() {
    let members = pair();
    let server = Server::standalone(&members, "").await;
    members[1].fail(Fault::Queued(Duration::from_secs(3)), Reach::Metrics);
    let path: String = format!("{METRICS}/pods");
    let lists = join_all((0..12).map(|_| server.brief(&path)));
    let probes = async {
        pause(500).await;
        server.get("/livez").await.code
    };
    tokio::pin!(lists);
    tokio::select! {
        code = probes => assert_eq!(code, 200),
        _ = &mut lists => panic!("the probe waited for the lists"),
    }
    assert_eq!(lists.await, ["db-0=60m db-0=40m web-a=60m web-b=40m"; 12]);
}

#[tokio::test(flavor = "multi_thread")]
async fn endless_totals_count_against_their_namespace() {
    let members = with_neighbour();
    for number in 0..300 {
        members[1].world().put_pod("noisy", &format!("idle-{number}"), Workload::default());
    }
    let server =
        Server::standalone(&members, "--memory-limit=16Mi --max-age=1s --max-stale=0").await;
    for number in 0..700 {
        let selector = format!("metricLabelSelector=fleet-metrics/cluster!=x{number}");
        let path = format!("{CUSTOM}/namespaces/noisy/metrics/fleet-total:cpu?{selector}");
        assert_eq!(server.get(&path).await.code, 200);
    }
    for part in ["history", "last_known"] {
        let [used, limit] =
            ["used", "limit"].map(|it| format!(r#"memory_{it}_bytes{{for="{part}"}}"#));
        let (used, limit) = (server.gauge(&used).await, server.gauge(&limit).await);
        assert!((limit / 4..=limit / 3).contains(&used), "{part}: {used} of {limit}");
    }
    let total =
        format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:cpu?metricLabelSelector=app=web");
    assert_eq!(server.brief(&total).await, "shop=100m");
    members[1].fail(Fault::Status(503), Reach::Metrics);
    pause(1_100).await;
    assert_eq!(server.brief(&total).await, "shop=100m !");
    server.process.logs("query turned flagged").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn groups_wait_in_their_namespaces_line() {
    let members = with_neighbour();
    let flags = "--cluster-api-qps=10 --cluster-api-burst=10 --max-age=500ms --member-timeout=4s";
    let server = Server::standalone(&members, flags).await;
    let (path, length) =
        (format!("{METRICS}/namespaces/noisy/pods?groupBy=workload"), Duration::from_secs(6));
    let (_, others) = tokio::join!(
        paced(80, length, async |_| server.get(&path).await.code),
        paced(3, length, async |_| server.brief(WEB_HITS).await)
    );
    assert_eq!(others, vec!["web=100"; 18]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_metric_does_not_take_its_api_down() {
    let members = with_neighbour();
    let server =
        Server::standalone(&members, "--max-age=0 --max-stale=0 --member-timeout=2s").await;
    members[1].fail(Fault::Queued(Duration::from_secs(5)), Reach::Containing("/noisy/"));
    let slow = format!("{CUSTOM}/namespaces/noisy/pods/*/qps");
    // Nothing else is asked meanwhile, which could show that the API is well.
    for _ in 0..3 {
        assert_eq!(server.brief(&slow).await, "503");
        assert_eq!(server.brief(WEB_HITS).await, "web=100");
    }
}
