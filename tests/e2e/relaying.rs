//! An agent's end of a tunnel, with the test in the place of a server that it must not trust.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fleet_metrics::agent::allowlist::Allowlist;
use fleet_metrics::agent::relay;
use fleet_metrics::client::access::Access;
use fleet_metrics::client::reply::Limits;
use fleet_metrics::client::tunnel::Tunnel;
use fleet_metrics::sim::world::Workload;
use fleet_metrics::sim::{Fault, Reach};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::http::Caller;
use crate::harness::{WEB_HITS, pause, shop, simulate};

/// Also counts the bytes that the agent sends.
async fn link_to(member: Access, allowlist: Allowlist) -> (Caller, Arc<AtomicUsize>) {
    let ((server_end, near), (far, agent_end)) = (tokio::io::duplex(4096), tokio::io::duplex(4096));
    let ((mut from_server, mut to_server), (mut from_agent, mut to_agent)) =
        (tokio::io::split(near), tokio::io::split(far));
    let (sent, mut buffer) = (Arc::new(AtomicUsize::new(0)), [0; 4096]);
    let counter: Arc<AtomicUsize> = sent.clone();
    tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_agent).await });
    tokio::spawn(async move {
        while let Ok(length @ 1..) = from_agent.read(&mut buffer).await {
            counter.fetch_add(length, Ordering::Relaxed);
            let _ = to_server.write_all(&buffer[..length]).await;
        }
    });
    tokio::spawn(relay::serve(agent_end, tokio::sync::watch::channel(member).1, allowlist, drop));
    let (tunnel, connection) = Tunnel::open(server_end).await.unwrap();
    tokio::spawn(connection);
    (Caller::new(Access::through(tunnel)), sent)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_with_every_right_still_gives_away_nothing() {
    let _turn = real_cluster_turn().await;
    let member = Cluster::start().await;
    member.put_secret("default", "key", &[("key", b"value")]).await;
    let allowlist =
        Allowlist { allow_node_proxy: true, allow_pod_proxy: true, ..Allowlist::default() };
    let (server, _) = link_to(member.admin.access.clone(), allowlist).await;
    for path in [
        "/api/v1/namespaces/default/secrets/key",
        "/api/v1/namespaces/default/pods/../secrets/key",
        "/api/v1/namespaces/default%2Fsecrets%2Fkey/pods",
        "/apis/metrics.k8s.io/v1beta1/%2e%2e/%2e%2e/%2e%2e/api/v1/secrets",
        "/api/v1/namespaces/default/pods/web/exec?command=sh",
        "/api/v1/nodes/a/proxy/exec/default/web/app",
    ] {
        let answer = server.get(path).await;
        assert!(answer.code == 403 && answer.text().contains("refused by the agent"), "{answer:?}");
    }
    let pods: &str = "/api/v1/namespaces/default/pods";
    assert_eq!(server.send("DELETE", pods, &[], String::new()).await.code, 403);
    // Either header would get a refusal from the API server.
    let headers = [("authorization", "Bearer wrong"), ("impersonate-user", "alice")];
    assert_eq!(server.get_with(pods, &headers).await.code, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn replies_are_compressed_and_unread_ones_hold_up_no_other() {
    let mut world = shop("a", 60);
    (0..200).for_each(|pod| world.put_pod("shop", &format!("p{pod}"), Workload::default()));
    let member = simulate("a", world);
    let (server, sent) = link_to(member.access(), Allowlist::default()).await;
    let size: usize = server.get("/api/v1/pods").await.body.len();
    assert!(sent.load(Ordering::Relaxed) * 10 < size, "{sent:?} of {size}");

    member.fail(Fault::Endless, Reach::Containing("/nodes"));
    let mut unread = Vec::new();
    for _ in 0..12 {
        let endless = server.client.open("/api/v1/nodes", "*/*", Limits::CONTROL_PLANE);
        unread.push(endless.await.unwrap());
    }
    let mut before: usize = 0;
    while std::mem::replace(&mut before, sent.load(Ordering::Relaxed)) != before {
        pause(500).await;
    }
    assert_eq!(server.get(WEB_HITS).await.numbers(), [60.0]);
}
