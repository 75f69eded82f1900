//! The front end's limits, and its shutdown.

use std::process::Command;
use std::sync::Arc;

use fleet_metrics::client::tls::{PROVIDER, roots};
use fleet_metrics::sim::{Fault, Reach};
use rustls::{CipherSuite, ClientConfig};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::harness::process::{BINARY, Process, run, tool};
use crate::harness::server::Server;
use crate::harness::{METRICS, WEB_HITS, WEB_PODS, eventually, pair};

#[tokio::test(flavor = "multi_thread")]
async fn past_a_limit_requests_are_refused_and_probes_still_pass() {
    let members = pair();
    let server = Server::standalone(
        &members,
        "--max-requests-inflight=1 --member-timeout=60s --disable-http2-serving",
    )
    .await;
    assert_eq!(
        server.brief(&format!("{METRICS}/pods?labelSelector={}", "a,".repeat(9_000) + "a")).await,
        "400"
    );
    let oversized = server.caller.get_with(WEB_PODS, &[("x-filler", &"x".repeat(300_000))]).await;
    assert!(matches!(oversized.code, 0 | 431), "{oversized:?}");

    members[1].fail(Fault::Hang, Reach::Metrics);
    let past_the_limit = async {
        eventually("the first query is in flight", 1, async || {
            members[1].traffic().metrics_requests
        })
        .await;
        let refusal = server.get(WEB_PODS).await;
        assert_eq!((refusal.brief().as_str(), refusal.header("retry-after")), ("429", "1"));
        assert_eq!(server.get("/readyz").await.code, 200);
    };
    tokio::select! {
        answer = server.get(WEB_HITS) => panic!("{answer:?}"),
        () = past_the_limit => {}
    }
    eventually("a request's own timeout counts", "web-a=60m !", async || {
        server.brief(&format!("{WEB_PODS}&timeout=1s")).await
    })
    .await;

    let mut silent = TcpStream::connect(("127.0.0.1", server.port)).await.unwrap();
    let is_closed = async || {
        tokio::time::timeout(std::time::Duration::from_secs(1), silent.read(&mut [0])).await.is_ok()
    };
    eventually("a connection without a handshake is closed", true, is_closed).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_goes_unready_finishes_requests_and_exits_cleanly() {
    let members = pair();
    let mut server =
        Server::standalone(&members, "--shutdown-delay-duration=4s --member-timeout=7s").await;
    members[1].fail(Fault::Hang, Reach::Metrics);
    let is_unready = async {
        eventually("the query is in flight", 1, async || members[1].traffic().metrics_requests)
            .await;
        server.process.signal("TERM");
        eventually("unready", 503, async || server.get("/readyz").await.code).await;
    };
    let (in_flight, ()) = tokio::join!(server.brief(WEB_PODS), is_unready);
    assert_eq!(in_flight, "web-a=60m !");
    assert_eq!(server.process.wait().await.code(), Some(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_flags_limit_what_a_client_can_negotiate() {
    let members = pair();
    for (flag, expected) in [
        (
            "--tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
            Some(CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
        ),
        ("--tls-min-version=VersionTLS13", None),
    ] {
        let server = Server::standalone(&members, flag).await;
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&[&rustls::version::TLS12])
            .unwrap();
        let config = builder
            .with_root_certificates(
                roots(server.caller.access.ca_bundle.as_ref().unwrap()).unwrap(),
            )
            .with_no_client_auth();
        let stream = TcpStream::connect(("127.0.0.1", server.port)).await.unwrap();
        let secured = TlsConnector::from(Arc::new(config))
            .connect("localhost".try_into().unwrap(), stream)
            .await;
        assert_eq!(
            secured
                .ok()
                .and_then(|stream| stream.get_ref().1.negotiated_cipher_suite())
                .map(|suite| suite.suite()),
            expected
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_port_is_shared_and_curves_are_limited_only_when_asked() {
    let members = pair();
    let first =
        Server::standalone(&members, "--tls-curve-preferences=24 --permit-port-sharing").await;
    for (group, is_agreed) in [("P-384", true), ("X25519", false)] {
        let mut openssl = Command::new(tool("openssl"));
        openssl.args([
            "s_client",
            "-groups",
            group,
            "-connect",
            &format!("127.0.0.1:{}", first.port),
        ]);
        assert_eq!(run(&mut openssl).await.is_ok(), is_agreed, "{group}");
    }
    for (flag, outcome) in
        [("--permit-port-sharing=false", "cannot listen"), ("--permit-port-sharing", "Ctrl-C")]
    {
        let mut second = Command::new(BINARY);
        second.current_dir(first.folder.path("")).args(["--member-kubeconfig=members", flag]);
        Process::start(second.arg(format!("--secure-port={}", first.port))).logs(outcome).await;
    }
}
