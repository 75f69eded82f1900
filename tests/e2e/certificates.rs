//! Members whose certificates and proxies kubectl accepts.

use std::process::Command;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use serde_json::json;

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::process::{BINARY, Folder, kubectl, run, tool};
use crate::harness::server::Server;
use crate::harness::{WEB_HITS, pair};

/// Makes `NAME.crt` and `NAME.key`.
async fn make(folder: &Folder, name: &str, options: &str) -> Vec<u8> {
    let arguments =
        format!("req -x509 -nodes -days 2 -keyout {name}.key -out {name}.crt {options}");
    run(Command::new(tool("openssl")).current_dir(folder.path("")).args(arguments.split(' ')))
        .await
        .unwrap();
    std::fs::read(folder.path(&format!("{name}.crt"))).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_server_is_trusted_exactly_where_kubectl_trusts_it() {
    let _turn = real_cluster_turn().await;
    let folder = Folder::default();
    let (p521, rsa, p256) = (
        "-newkey ec -pkeyopt ec_paramgen_curve:P-521",
        "-newkey rsa:4608",
        "-newkey ec -pkeyopt ec_paramgen_curve:P-256",
    );
    let mut cases: Vec<(&str, Vec<u8>)> = Vec::new();
    for (name, key) in [("p521", p521), ("rsa", rsa)] {
        let ca: Vec<u8> = make(&folder, "ca", &format!("{key} -subj /CN={name}-ca")).await;
        let leaf = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE";
        let own: Vec<u8> = make(
            &folder,
            name,
            &format!("{key} -subj /CN={name} -addext subjectAltName=DNS:{name} {leaf}"),
        )
        .await;
        cases.extend([(name, ca), (name, own)]);
    }
    cases.push((
        "own",
        make(&folder, "own", &format!("{p256} -subj /CN=own -addext subjectAltName=DNS:own")).await,
    ));
    cases.push(("own", cases[0].1.clone()));
    cases
        .push(("misnamed", make(&folder, "misnamed", &format!("{p256} -subj /CN=misnamed")).await));
    let flags = ["p521", "rsa", "own", "misnamed"]
        .map(|name| format!("--tls-sni-cert-key={0}.crt,{0}.key:{name}", folder.path(name)));
    let cluster = Cluster::start_with(&flags.join(" ")).await;
    let mut verdicts: Vec<bool> = Vec::new();
    for (name, bundle) in cases {
        let access = Access { ca_bundle: Some(bundle), ..cluster.admin.access.clone() };
        let mut config: serde_json::Value =
            serde_json::from_str(&kubeconfig::render([("c", &access)])).unwrap();
        config["clusters"][0]["cluster"]["tls-server-name"] = name.into();
        let path: String = folder.write("config", config.to_string());
        let is_trusted: bool = kubectl(&path, "get --raw /version").await.is_ok();
        let ours = run(Command::new(BINARY).args([
            "clusters",
            "--member-timeout=30s",
            "--member-kubeconfig",
            &path,
        ]))
        .await;
        assert_eq!(ours.as_ref().unwrap().contains("Ready"), is_trusted, "{name}: {ours:?}");
        verdicts.push(is_trusted);
    }
    assert_eq!(verdicts, [true, true, true, true, true, false, false]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_ca_bundle_means_the_roots_of_the_system() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b], folder) = (Cluster::karmada().await, pair(), Folder::default());
    for member in [&a, &b] {
        control_plane
            .join_with(&member.name, &Access { ca_bundle: None, ..member.access() }, json!({}))
            .await;
    }
    let roots: String = folder.write("roots", &a.ca);
    let server = Server::launch_with(
        BINARY,
        &control_plane,
        "",
        &[("SSL_CERT_FILE", &roots), ("SSL_CERT_DIR", "")],
    )
    .when_ready()
    .await;
    server.settles(&format!("{WEB_HITS}?labelSelector=fleet-metrics/cluster%3Da"), "web=60").await;
    let refusal: String = server.get(WEB_HITS).await.text();
    assert!(
        refusal.contains("member b cannot be read (unreachable: invalid peer certificate"),
        "{refusal}"
    );
}
