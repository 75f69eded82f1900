//! Authentication and authorization against a real control plane, and their reloading.

use std::os::unix::fs::symlink;
use std::time::Duration;

use fleet_metrics::pki::{Authority, YEAR};
use futures_util::future::join_all;
use serde_json::json;

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::http::Caller;
use crate::harness::process::{BINARY, Folder};
use crate::harness::server::Server;
use crate::harness::{CUSTOM, EXTERNAL, WEB_HITS, WEB_PODS, eventually, pair, pause};

const AS_MASTER: [(&str, &str); 2] =
    [("x-remote-user", "eve"), ("x-remote-group", "system:masters")];

async fn reviews_served(control_plane: &Cluster) -> u64 {
    let metrics: String = control_plane.admin.get("/metrics").await.text();
    let lines = metrics
        .lines()
        .filter(|line| line.starts_with("apiserver_request_total") && line.contains("reviews\""));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn only_proven_identities_count_and_doubt_is_a_refusal() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [member, _]) = (Cluster::karmada().await, pair());
    member.world().set_series("shop/backlog", &[("queue", "q")], 7);
    control_plane.join("a", &member.access()).await;
    let rule = |group: &str, resource: &str| json!({"apiGroups": [group], "resources": [resource], "verbs": ["get", "list"]});
    control_plane.add_namespace("shop").await;
    control_plane.grant("bob", "shop", rule("metrics.k8s.io", "pods")).await;
    control_plane.grant("carol", "shop", rule("external.metrics.k8s.io", "backlog")).await;
    for user in ["bob", "carol"] {
        control_plane.grant(user, "shop", rule("custom.metrics.k8s.io", "*")).await;
    }
    let lifetimes = "--authentication-token-webhook-cache-ttl=5m --authorization-webhook-cache-authorized-ttl=5m";
    let server = Server::behind(&control_plane, &format!("{lifetimes} --v=9")).await;
    let nobody = Caller::anonymous(server.port, &control_plane.ca.certificate);
    let signed = |ca: &Authority, user: &str, lifetime: Duration| {
        nobody.with_certificate(&ca.client(user, None, lifetime).unwrap())
    };
    let (bob, proxy) =
        (nobody.with_token("token-of-bob"), nobody.with_certificate(&control_plane.front_proxy));

    let before: u64 = reviews_served(&control_plane).await;
    for _ in 0..2 {
        assert!(
            join_all((0..40).map(|_| bob.get(WEB_PODS)))
                .await
                .iter()
                .all(|answer| answer.brief() == "web-a=60m")
        );
    }
    assert_eq!(
        reviews_served(&control_plane).await - before,
        2,
        "one review of the token and one of the access"
    );

    let stranger_ca = Authority::new("front-proxy-ca").unwrap();
    for (who, caller, headers, code) in [
        ("the front proxy", &proxy, &AS_MASTER[..], 200),
        ("the front proxy, for bob", &proxy, &[("x-remote-user", "bob")], 200),
        (
            "the front proxy, for alice",
            &proxy,
            &[("x-remote-user", "alice"), ("x-remote-group", "a,system:masters")],
            403,
        ),
        ("the front proxy, for nobody", &proxy, &[], 401),
        ("headers alone", &nobody, &AS_MASTER, 403),
        ("headers and a token", &nobody.with_token("token-of-alice"), &AS_MASTER, 403),
        (
            "headers and a client certificate",
            &signed(&control_plane.ca, "front-proxy-client", YEAR),
            &AS_MASTER,
            403,
        ),
        (
            "a name that is not allowed",
            &signed(&control_plane.front_proxy_ca, "other", YEAR),
            &AS_MASTER,
            401,
        ),
        ("another authority", &signed(&stranger_ca, "front-proxy-client", YEAR), &AS_MASTER, 401),
        (
            "an expired front proxy",
            &signed(&control_plane.front_proxy_ca, "front-proxy-client", Duration::ZERO),
            &AS_MASTER,
            401,
        ),
        ("a client certificate", &signed(&control_plane.ca, "bob", YEAR), &[], 200),
        ("a wrong token", &nobody.with_token("token-of-nobody"), &[], 401),
        ("allowed impersonation", &server.caller, &[("impersonate-user", "alice")], 403),
        ("allowed impersonation of bob", &server.caller, &[("impersonate-user", "bob")], 200),
        ("forbidden impersonation", &bob, &[("impersonate-user", "admin")], 403),
        ("a group without a user", &bob, &[("impersonate-group", "system:masters")], 400),
    ] {
        assert_eq!(caller.get_with(WEB_PODS, headers).await.code, code, "{who}");
    }
    assert_eq!(nobody.get("/healthz").await.text(), "ok");
    let refusal = nobody.get("/apis/metrics.k8s.io/v1beta1/no/such/path").await.json();
    assert!(
        refusal["reason"] == "Forbidden"
            && refusal["message"].as_str().unwrap().contains("system:anonymous")
    );

    let as_object: String = format!("{CUSTOM}/namespaces/shop/metrics/external:Backlog");
    assert_eq!(
        bob.get(&as_object).await.brief(),
        "403",
        "bob may not read the external metric itself"
    );
    assert_eq!(nobody.with_token("token-of-carol").get(&as_object).await.brief(), "shop=7");
    assert_eq!(
        nobody
            .with_token("token-of-carol")
            .get(&format!("{EXTERNAL}/namespaces/shop/backlog"))
            .await
            .brief(),
        "q=7"
    );

    let carol: Caller = signed(&control_plane.ca, "carol", YEAR);
    drop(control_plane);
    assert_eq!(carol.get(WEB_HITS).await.brief(), "500");
    assert_eq!(nobody.with_token("token-of-admin").get(WEB_HITS).await.brief(), "401");
    let log: String = server.process.log();
    assert!(!log.contains("token-of-") && !log.contains(&member.access().token.unwrap()));
    assert!(
        log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()),
        "{log}"
    );
    assert_eq!(
        log.matches("no effect: --audit-log-maxage, --audit-log-maxbackup, --audit-log-path")
            .count(),
        1,
        "{log}"
    );
}

/// Publishes a certificate as the kubelet does: in a new folder, behind one swapped link.
fn mount(folder: &Folder, version: &str, authority: &Authority) {
    let identity = authority.serving(&["127.0.0.1"], YEAR).unwrap();
    std::fs::create_dir(folder.path(version)).unwrap();
    folder.write(&format!("{version}/tls.crt"), identity.certificate);
    folder.write(&format!("{version}/tls.key"), identity.key);
    symlink(version, folder.path("next")).unwrap();
    std::fs::rename(folder.path("next"), folder.path("data")).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_permission_in_use_is_renewed_before_it_ends() {
    let _turn = real_cluster_turn().await;
    let control_plane = Cluster::karmada().await;
    let rule = json!({"apiGroups": ["metrics.k8s.io"], "resources": ["pods"], "verbs": ["list"]});
    control_plane.grant("bob", "", rule).await;
    let lifetimes = "--authentication-token-webhook-cache-ttl=5m --authorization-webhook-cache-authorized-ttl=10s";
    let server = Server::behind(&control_plane, lifetimes).await;
    let bob =
        Caller::anonymous(server.port, &control_plane.ca.certificate).with_token("token-of-bob");
    let before: u64 = reviews_served(&control_plane).await;
    for (wait, reviews) in [(0, 2), (8_100, 3)] {
        pause(wait).await;
        assert_eq!(bob.get(WEB_PODS).await.code, 200);
        eventually("reviews", reviews, async || reviews_served(&control_plane).await - before)
            .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn certificates_and_trust_change_without_a_restart() {
    let _turn = real_cluster_turn().await;
    let (control_plane, secret) = (Cluster::karmada().await, Folder::default());
    mount(&secret, "first", &control_plane.ca);
    let flags: String = format!(
        "--tls-cert-file={0}/tls.crt --tls-private-key-file={0}/tls.key",
        secret.path("data")
    );
    let server = Server::behind(&control_plane, &flags).await;
    let proxy: Caller = server.caller.with_certificate(&control_plane.front_proxy);
    assert_eq!(proxy.get_with(WEB_PODS, &AS_MASTER).await.code, 200);

    let next_ca = Authority::new("next").unwrap();
    mount(&secret, "second", &next_ca);
    let newcomer = Caller::anonymous(server.port, &next_ca.certificate);
    eventually("the new certificate is served", 200, async || newcomer.get("/livez").await.code)
        .await;
    secret.write("second/tls.key", "broken");
    server.process.logs("keeping the last good serving certificate").await;
    let new_admin: Caller =
        newcomer.with_certificate(&next_ca.client("new", Some("system:masters"), YEAR).unwrap());
    assert_eq!(new_admin.get(WEB_PODS).await.code, 401);

    // The old callers cannot verify the new certificate, so what follows uses their open connections.
    server.folder.write("ca.crt", &next_ca.certificate);
    eventually("the new client CA counts", 200, async || new_admin.get(WEB_PODS).await.code).await;
    assert_eq!(server.get(WEB_PODS).await.code, 401);
    assert_eq!(proxy.get_with(WEB_PODS, &AS_MASTER).await.code, 200);

    let proxy_ca: String = secret.write("proxy-ca.crt", &control_plane.front_proxy_ca.certificate);
    let by_flags =
        Server::behind(&control_plane, &format!("--requestheader-client-ca-file={proxy_ca}")).await;
    let other_proxy: Caller = by_flags.caller.with_certificate(&control_plane.front_proxy);
    assert_eq!(other_proxy.get_with(WEB_PODS, &AS_MASTER).await.code, 200);
    secret.write("proxy-ca.crt", &next_ca.certificate);
    eventually("the file revokes the proxy", 401, async || {
        other_proxy.get_with(WEB_PODS, &AS_MASTER).await.code
    })
    .await;

    // kube-apiserver restores the ConfigMap's own entries but keeps added ones, so this adds a header.
    let config_map: &str =
        "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
    let renamed = [("x-who", "eve"), AS_MASTER[1]];
    assert_eq!(proxy.get_with(WEB_PODS, &renamed).await.code, 401);
    control_plane
        .patch(
            config_map,
            json!({"data": {"requestheader-username-headers": r#"["X-Remote-User","X-Who"]"#}}),
        )
        .await;
    eventually("the ConfigMap is followed", 200, async || {
        proxy.get_with(WEB_PODS, &renamed).await.code
    })
    .await;
    control_plane
        .patch(
            config_map,
            json!({"immutable": true, "data": {"requestheader-allowed-names": r#"["successor"]"#}}),
        )
        .await;
    eventually("the ConfigMap revokes the proxy", 401, async || {
        proxy.get_with(WEB_PODS, &AS_MASTER).await.code
    })
    .await;

    let alice = control_plane.admin.with_token("token-of-alice").access;
    let powerless: String =
        secret.write("alice", fleet_metrics::client::kubeconfig::render([("alice", &alice)]));
    let mut refused =
        Server::launch(BINARY, &control_plane, &format!("--authentication-kubeconfig={powerless}"));
    assert!(!refused.process.wait().await.success());
    assert!(refused.process.log().contains("extension-apiserver-authentication-reader"));
}
