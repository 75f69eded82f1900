//! Reaching members: proxies, changing credentials, kubeconfig files and exec plugins.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::tls::{PROVIDER, certified_key};
use fleet_metrics::pki::{Authority, YEAR};
use fleet_metrics::sim::{self, SimMember};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::balancer::Balancer;
use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::process::{BINARY, Folder, run};
use crate::harness::server::Server;
use crate::harness::{METRICS, WEB_HITS, WEB_PODS, eventually, pair, shop, simulate};

/// A proxy that leads to `member` whatever it is asked for, and records what it was asked.
async fn start_proxy(
    scheme: &'static str,
    authority: &Authority,
    member: &SimMember,
) -> (u16, Arc<Mutex<String>>) {
    let identity = authority.serving(&["127.0.0.1"], YEAR).unwrap();
    let key = certified_key(identity.certificate.as_bytes(), identity.key.as_bytes()).unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .unwrap();
    let config = builder
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(key)));
    let (tls, listener) = (
        tokio_rustls::TlsAcceptor::from(Arc::new(config)),
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let (port, target, heard) = (
        listener.local_addr().unwrap().port(),
        member.address,
        Arc::new(Mutex::new(String::new())),
    );
    let record = heard.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (tls, record, upstream) =
                (tls.clone(), record.clone(), TcpStream::connect(target).await.unwrap());
            tokio::spawn(async move {
                match scheme {
                    "https" => relay(tls.accept(stream).await?, upstream, false, &record).await,
                    _ => relay(stream, upstream, scheme == "socks5", &record).await,
                }
            });
        }
    });
    (port, heard)
}

async fn relay(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    mut upstream: TcpStream,
    is_socks: bool,
    record: &Mutex<String>,
) -> std::io::Result<()> {
    // SOCKS: choose a login, accept it, and grant the connection.
    let replies: &[&[u8]] = if is_socks {
        &[&[5, 2], &[1, 0], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]]
    } else {
        &[b"HTTP/1.1 200 OK\r\n\r\n"]
    };
    for reply in replies {
        let mut message = [0_u8; 2048];
        let length: usize = client.read(&mut message).await?;
        record.lock().push_str(&String::from_utf8_lossy(&message[..length]));
        client.write_all(reply).await?;
    }
    tokio::io::copy_bidirectional(&mut client, &mut upstream).await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_field_of_a_karmada_cluster_takes_effect_while_running() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b]) = (Cluster::karmada().await, pair());
    let server = Server::behind(&control_plane, "--max-age=0 --max-stale=0 --max-hold=0s").await;
    let proxy_ca = Authority::new("proxy").unwrap();
    for (number, scheme) in ["http", "https", "socks5"].into_iter().enumerate() {
        let (port, heard) = start_proxy(scheme, &proxy_ca, &a).await;
        // Nothing listens at this address, so only the proxy can lead to the member.
        let endpoint: String = format!("localhost:{}", number + 1);
        let ca_bundle = Some(format!("{}{}", a.ca, proxy_ca.certificate).into());
        let extra: Value = json!({"proxyURL": format!("{scheme}://me:s%40fe@127.0.0.1:{port}"), "proxyHeader": {"X-Route": "one,two"}});
        control_plane
            .join_with(
                "m",
                &Access { server: format!("https://{endpoint}"), ca_bundle, ..a.access() },
                extra,
            )
            .await;
        let expected: &[&str] = match scheme {
            "socks5" => &["me", "s@fe", "localhost"],
            _ => &[
                &format!("CONNECT {endpoint} "),
                "x-route: one\r\n",
                "x-route: two\r\n",
                "Basic bWU6c0BmZQ==",
            ],
        };
        eventually(scheme, true, async || expected.iter().all(|text| heard.lock().contains(text)))
            .await;
        server.settles(WEB_HITS, "web=60").await;
    }
    let fails_with = async |cause: &str| {
        eventually(cause, true, async || server.get(WEB_HITS).await.text().contains(cause)).await
    };
    let wrong_ca = Access { ca_bundle: Some(a.ca.clone().into()), ..b.access() };
    control_plane.join("m", &wrong_ca).await;
    fails_with("invalid peer certificate").await;
    eventually("the old endpoint is let go", 0, async || a.traffic().open_connections).await;
    control_plane.join_with("m", &wrong_ca, json!({"insecureSkipTLSVerification": true})).await;
    server.settles(WEB_HITS, "web=40").await;
    control_plane.join("m", &b.access()).await;

    b.world().token = Some("next-token".to_owned());
    fails_with("401").await;
    control_plane.delete("/api/v1/namespaces/karmada-cluster/secrets/m").await;
    fails_with("Secret karmada-cluster/m does not exist").await;
    control_plane
        .put_secret(
            "default",
            "moved",
            &[("token", b"next-token\n"), ("caBundle", b.ca.as_bytes())],
        )
        .await;
    let cluster: &str = "/apis/cluster.karmada.io/v1alpha1/clusters/m";
    control_plane
        .patch(cluster, json!({"spec": {"secretRef": {"namespace": "default", "name": "moved"}}}))
        .await;
    server.settles(WEB_HITS, "web=40").await;

    control_plane.join("steady", &a.access()).await;
    server.settles(WEB_HITS, "web=100").await;
    for status in ["False", "True", "Unknown", "True"].repeat(8) {
        control_plane.set_ready("m", status).await;
        assert!(
            server.brief(WEB_PODS).await.starts_with("web-a=60m"),
            "a flapping member disturbed another"
        );
    }
    server.settles(WEB_HITS, "web=100").await;
    control_plane.patch(cluster, json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    control_plane.delete(cluster).await;
    server.settles(WEB_HITS, "web=60").await;
    eventually("a deleted member is let go", 0, async || b.traffic().open_connections).await;

    let metrics: String = control_plane.admin.get("/metrics").await.text();
    let is_secret_watch = |line: &&str| {
        line.starts_with("apiserver_longrunning_requests") && line.contains(r#"resource="secrets""#)
    };
    assert!(
        metrics.lines().filter(is_secret_watch).any(|line| line.contains(r#"scope="resource""#)),
        "Secrets are watched by name"
    );
    assert!(
        !["s@fe", "s%40fe", "next-token"]
            .iter()
            .any(|secret| server.process.log().contains(secret))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_kubeconfig_runs_plugins_and_is_reread() {
    let ([a, b], folder) = (pair(), Folder::default());
    let issue_token = |folder: &Folder| {
        folder.write("credential", json!({"status": {"token": b.access().token}}).to_string())
    };
    issue_token(&folder);
    let plugin: String = folder
        .write("plugin", "#!/bin/sh\necho \"$KUBERNETES_EXEC_INFO\" >> runs\nexec cat \"$FILE\"\n");
    std::fs::set_permissions(plugin, std::fs::Permissions::from_mode(0o755)).unwrap();
    let (hung, broken) = (simulate("hung", shop("hung", 1)), simulate("broken", shop("broken", 1)));
    let mut config: Value =
        serde_json::from_str(&sim::kubeconfig([&a, &b, &hung, &broken])).unwrap();
    let exec = |command: &str, argument: &str| {
        let env: Value = json!([{"name": "FILE", "value": "credential"}]);
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": command, "args": [argument], "env": env}})
    };
    config["users"][1]["user"] = exec("./plugin", "");
    config["users"][2]["user"] = exec("sleep", "60");
    config["users"][3]["user"] = exec("echo", "hunter2");
    config["contexts"][1]["name"] = "arn:aws:eks:cluster/b".into();
    folder.write("members", config.to_string());
    folder.write(
        "config",
        "apiVersion: fleet-metrics/v1\nrules: [{metric: hits, allowPartial: true}]",
    );
    let server = Server::standalone_in(folder, "--max-age=0 --config=config").await;
    server.settles(WEB_HITS, "web=100 !").await;
    let answer = server.get(&format!("{METRICS}/nodes/node-b")).await;
    assert!(
        answer.text().contains("\"arn-aws-eks-cluster-b-")
            && answer.warnings().contains("no usable ExecCredential"),
        "{answer:?}"
    );
    let runs: String = std::fs::read_to_string(server.folder.path("runs")).unwrap();
    assert!(runs.lines().count() == 1 && runs.contains(r#""interactive":false"#), "{runs}");

    b.world().token = Some("renewed".to_owned());
    b.world().set_series("shop/services/web/hits", &[("verb", "get")], 41);
    issue_token(&server.folder);
    server.settles(WEB_HITS, "web=101 !").await;

    server.folder.write("members", sim::kubeconfig([&a]));
    server.settles(WEB_HITS, "web=60").await;
    server.folder.write("members", "users: [hunter2");
    server.process.logs("keeping the last good member kubeconfig").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=60");
    assert!(!server.process.log().contains("hunter2"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_proxy_variables_apply_where_a_cluster_names_no_proxy() {
    let ([a, _], folder) = (pair(), Folder::default());
    let (port, heard) = start_proxy("http", &Authority::new("proxy").unwrap(), &a).await;
    let mut config: Value = serde_json::from_str(&sim::kubeconfig([&a])).unwrap();
    // The name is never looked up: it goes to the proxy, which is on loopback.
    config["clusters"][0]["cluster"]["server"] = "https://a.invalid:6443".into();
    config["clusters"][0]["cluster"]["tls-server-name"] = "localhost".into();
    let mut top = Command::new(BINARY);
    top.args([
        "top",
        "nodes",
        "--member-timeout=30s",
        "--member-kubeconfig",
        &folder.write("members", config.to_string()),
    ]);
    top.env("HTTPS_PROXY", format!("127.0.0.1:{port}")).env("NO_PROXY", ".a.invalid");
    assert!(run(&mut top).await.unwrap().contains("node-a"));
    assert!(heard.lock().starts_with("CONNECT a.invalid:6443"), "{}", heard.lock());
}

#[tokio::test(flavor = "multi_thread")]
async fn pings_find_a_dead_connection_so_that_a_new_one_is_made() {
    let (member, folder) = (simulate("a", shop("a", 60)), Folder::default());
    let way = Balancer::start(&[member.address.port()]).await;
    let access = Access { server: format!("https://127.0.0.1:{}", way.port), ..member.access() };
    folder.write("members", fleet_metrics::client::kubeconfig::render([("a", &access)]));
    let server = Server::standalone_in(
        folder,
        "--max-age=0 --max-stale=0 --max-hold=0s --member-timeout=1s",
    )
    .await;
    server.settles(WEB_HITS, "web=60").await;
    way.mute();
    server.settles(WEB_HITS, "503").await;
    // The far end's system still takes every byte, so TCP would never give up.
    server.settles(WEB_HITS, "web=60").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plugins_client_certificate_is_presented() {
    let _turn = real_cluster_turn().await;
    let (cluster, folder) = (Cluster::start().await, Folder::default());
    let identity = cluster.ca.client("plugin", Some("system:masters"), YEAR).unwrap();
    let status: Value =
        json!({"clientCertificateData": identity.certificate, "clientKeyData": identity.key});
    let exec = fleet_metrics::client::access::ExecPlugin {
        api_version: "client.authentication.k8s.io/v1".to_owned(),
        command: "cat".to_owned(),
        args: vec![folder.write("credential", json!({"status": status}).to_string())],
        ..Default::default()
    };
    let access = Access { token: None, exec: Some(exec), ..cluster.admin.access.clone() };
    assert_eq!(crate::harness::http::Caller::new(access).get("/api/v1/secrets").await.code, 200);
}
