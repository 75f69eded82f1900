//! `enable`, `status` and `disable`, with the host and the control plane apart.

use std::process::Command;
use std::time::Duration;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig::{self, decode_base64};
use fleet_metrics::pki::{Authority, YEAR};
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::http::Caller;
use crate::harness::network::Network;
use crate::harness::process::{BINARY, Folder, Process, fleet_metrics, free_port};
use crate::harness::{WEB_HITS, eventually, pair};

const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/metering/deployments/fleet-metrics";
const TLS_SECRET: &str = "/api/v1/namespaces/metering/secrets/fleet-metrics-tls";
const API_SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";

/// Does the kubelet's part: lays out the Deployment's volumes from its Secrets.
async fn mount_volumes(host: &Cluster, folder: &Folder) -> Value {
    let pod: Value = host.admin.get(DEPLOYMENT).await.json()["spec"]["template"]["spec"].clone();
    let container: &Value = &pod["containers"][0];
    for (volume, mount) in
        pod["volumes"].as_array().unwrap().iter().zip(container["volumeMounts"].as_array().unwrap())
    {
        let place: &str = &mount["mountPath"].as_str().unwrap()
            [container["workingDir"].as_str().unwrap().len() + 1..];
        std::fs::create_dir_all(folder.path(place)).unwrap();
        let secret: Value = host
            .admin
            .get(&format!(
                "/api/v1/namespaces/metering/secrets/{}",
                volume["secret"]["secretName"].as_str().unwrap()
            ))
            .await
            .json();
        for (key, content) in secret["data"].as_object().unwrap() {
            let item = volume["secret"]["items"]
                .as_array()
                .into_iter()
                .flatten()
                .find(|item| item["key"] == *key);
            let name: &str = item.map_or(key, |item| item["path"].as_str().unwrap());
            folder.write(
                &format!("{place}/{name}"),
                decode_base64(content.as_str().unwrap(), key).unwrap(),
            );
        }
    }
    container.clone()
}

/// Runs the container with the arguments and files that `enable` produced, moved to loopback.
async fn run_pod(host: &Cluster, network: &Network, folder: &Folder) -> Process {
    let (container, port) = (mount_volumes(host, folder).await, free_port());
    let arguments =
        container["args"].as_array().unwrap().iter().map(|argument| argument.as_str().unwrap());
    let on_loopback =
        ["--bind-address=127.0.0.1", &format!("--secure-port={port}"), "--metrics-bind-address=0"];
    let pod = Process::start(
        Command::new(BINARY).current_dir(folder.path("")).args(arguments).args(on_loopback),
    );
    let mut kubelet: Caller = Caller::anonymous(port, "");
    kubelet.access.skip_verification = true;
    let kubelet = Caller::new(kubelet.access);
    eventually("the pod is ready", 200, async || kubelet.get("/readyz").await.code).await;
    network.route("fleet-metrics.metering.svc.corp.test:443", port);
    report_ready(host, 2).await;
    pod
}

async fn is_kept_from_members(control_plane: &Cluster) -> Value {
    let namespace: Value = control_plane.admin.get("/api/v1/namespaces/metering").await.json();
    namespace["metadata"]["labels"]["namespace.karmada.io/skip-auto-propagation"].clone()
}

async fn report_ready(host: &Cluster, ready: u32) {
    let status: Value = json!({"observedGeneration": 99, "replicas": 2, "updatedReplicas": 2, "readyReplicas": ready});
    host.patch(&format!("{DEPLOYMENT}/status"), json!({"status": status})).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_installation_works_explains_itself_and_leaves_cleanly() {
    let _turn = real_cluster_turn().await;
    let (network, members, files, pod_files) =
        (Network::start(), pair(), Folder::default(), Folder::default());
    let (host, control_plane) = tokio::join!(Cluster::start(), Cluster::start_with(&network.flag));
    let _tokens = control_plane.start_controllers("serviceaccount-token");
    control_plane.define("cluster.karmada.io/v1alpha1", "Cluster", "Cluster").await;
    let nowhere = Access { server: "https://127.0.0.1:1".to_owned(), ..Access::default() };
    let contexts = [
        ("current", &nowhere),
        ("host", &host.admin.access),
        ("karmada", &control_plane.admin.access),
    ];
    let site: String = format!(
        "--kubeconfig={} --context=host --karmada-context=karmada -n metering",
        files.write("contexts", kubeconfig::render(contexts))
    );
    let config: String = files
        .write("rules.yaml", "apiVersion: fleet-metrics/v1\nrules: [{metric: hits, merge: max}]");
    let enable = async |flags: &str| {
        fleet_metrics(&format!("enable {site} --host-cluster-domain=corp.test --file={config} {flags} -- --config=files/rules.yaml")).await
    };
    let status = async || fleet_metrics(&format!("status {site}")).await;
    let says = |(code, printed): (i32, String), expected_code: i32, text: &str| {
        assert!(code == expected_code && printed.contains(text), "{code}: {printed}")
    };
    let api_service =
        async |name: &str| control_plane.admin.get(&format!("{API_SERVICES}/{name}")).await;
    assert_eq!(status().await, (3, "disabled".to_owned()));

    control_plane.apply(json!({
        "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1beta1.metrics.k8s.io"},
        "spec": {"group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 7, "versionPriority": 7,
            "insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": "other", "port": 4443}},
    })).await;
    let original: Value = api_service("v1beta1.metrics.k8s.io").await.json()["spec"].clone();
    says(enable("").await, 1, "points at Service default/other; --replace");
    assert_eq!(
        host.admin.get("/api/v1/namespaces/metering").await.code,
        404,
        "a refusal changes nothing"
    );

    says(enable("--replace --pod-timeout=1").await, 1, "0 of 2 pods are ready");
    assert_eq!(
        api_service("v1beta1.metrics.k8s.io").await.json()["spec"],
        original,
        "no API moves before the pods are ready"
    );
    says(status().await, 1, "cause: 0 of 2 pods are ready");
    for member in &members {
        control_plane.join(&member.name, &member.access()).await;
    }
    let (enabled, pod) = tokio::join!(
        enable("--replace --external-metrics --metrics-v1"),
        run_pod(&host, &network, &pod_files)
    );
    says(enabled.clone(), 0, "applied Service metering/fleet-metrics on the host");
    says(enabled.clone(), 0, "applied Service metering/fleet-metrics on the control plane");
    says(enabled, 0, "enabled");
    let half: String = format!("status -n metering --kubeconfig={}", control_plane.kubeconfig);
    says(fleet_metrics(&half).await, 4, "pass the host's as --kubeconfig");
    assert_eq!(is_kept_from_members(&control_plane).await, "true");
    assert_eq!(status().await, (0, "enabled".to_owned()));
    control_plane
        .grant(
            "bob",
            "",
            json!({"apiGroups": ["custom.metrics.k8s.io"], "resources": ["*"], "verbs": ["get"]}),
        )
        .await;
    let bob: Caller = control_plane.admin.with_token("token-of-bob");
    eventually("a user's query", "web=60", async || bob.get(WEB_HITS).await.brief()).await;
    assert!(!pod.log().contains("WARN"), "{}", pod.log());
    let checkpoint = "/api/v1/namespaces/metering/configmaps/fleet-metrics-checkpoint";
    eventually("the checkpoint", 200, async || control_plane.admin.get(checkpoint).await.code)
        .await;
    for (version, has_warning) in [("2", true), ("1", false)] {
        control_plane.patch(checkpoint, json!({"data": {"version": version}})).await;
        eventually("status", (0, has_warning), async || {
            let (code, printed) = status().await;
            (code, printed.contains("work without their checkpoint: it is of the newer version 2"))
        })
        .await;
    }

    let certificate = async || host.admin.get(TLS_SECRET).await.json()["data"]["tls.crt"].clone();
    let first: Value = certificate().await;
    says(
        enable("--image=fleet-metrics:next").await,
        0,
        "deleted APIService v1beta1.external.metrics.k8s.io",
    );
    assert_eq!(
        (certificate().await, &mount_volumes(&host, &pod_files).await["image"]),
        (first, &json!("fleet-metrics:next"))
    );

    let authority = Authority::new("own").unwrap();
    let given = |name: &str, lifetime: Duration| {
        let identity = authority.serving(&[name], lifetime).unwrap();
        let [chain, key, ca] = [
            ("crt", identity.certificate),
            ("key", identity.key),
            ("ca", authority.certificate.clone()),
        ]
        .map(|(name, pem)| files.write(name, pem));
        format!("--tls-cert-file={chain} --tls-private-key-file={key} --ca-file={ca}")
    };
    says(
        enable(&given("fleet-metrics", YEAR)).await,
        1,
        "lacks the name fleet-metrics.metering.svc",
    );
    says(
        enable(&given("fleet-metrics.metering.svc", YEAR / 50)).await,
        0,
        "replacing the serving certificate",
    );
    let near_expiry: Value = certificate().await;
    says(enable("").await, 0, "replacing the serving certificate");
    assert_ne!(certificate().await, near_expiry);
    assert_eq!(
        bob.get(WEB_HITS).await.brief(),
        "web=60",
        "a pod with the first certificate is still trusted"
    );

    let wrong_name = authority.serving(&["other"], YEAR).unwrap();
    host.patch(
        TLS_SECRET,
        json!({"stringData": {"tls.crt": wrong_name.certificate, "tls.key": wrong_name.key}}),
    )
    .await;
    says(status().await, 1, "the certificate lacks the name fleet-metrics.metering.svc");
    says(enable("").await, 0, "enabled");
    let stranger: Value = control_plane
        .admin
        .get("/api/v1/namespaces/metering/secrets/fleet-metrics-token")
        .await
        .json()["data"]["ca.crt"]
        .clone();
    control_plane
        .patch(
            &format!("{API_SERVICES}/v1beta2.custom.metrics.k8s.io"),
            json!({"spec": {"caBundle": stranger}}),
        )
        .await;
    control_plane.delete("/apis/rbac.authorization.k8s.io/v1/namespaces/karmada-cluster/rolebindings/fleet-metrics-karmada").await;
    control_plane.delete("/api/v1/namespaces/metering/services/fleet-metrics").await;
    for cause in [
        "does not match the caBundle",
        "may not list secrets in karmada-cluster",
        "is unavailable: service/fleet-metrics",
    ] {
        eventually(cause, true, async || status().await.1.contains(cause)).await;
    }
    says(enable("").await, 0, "enabled");
    assert_eq!(status().await, (0, "enabled".to_owned()));

    says(fleet_metrics(&format!("disable {site}")).await, 1, "nothing was removed");
    says(
        fleet_metrics(&format!("disable -f -n metering --kubeconfig={}", host.kubeconfig)).await,
        1,
        "pass --karmada-kubeconfig",
    );
    host.put_secret("metering", "unrelated", &[("key", b"value")]).await;
    let (code, printed) = fleet_metrics(&format!("disable --force {site}")).await;
    assert!(
        code == 0 && printed.lines().take(3).all(|line| line.contains("APIService")),
        "{printed}"
    );
    assert_eq!(api_service("v1beta1.metrics.k8s.io").await.json()["spec"], original);
    assert!(
        printed.contains("kept Namespace metering on the host: it also holds Secret/unrelated")
            && printed.contains("deleted Namespace metering on the control plane"),
        "{printed}"
    );
    assert_eq!(
        host.kubectl("get secrets,services,deployments,pdb -n metering -o name").await.unwrap(),
        "secret/unrelated"
    );
    assert!(
        !control_plane
            .kubectl("get clusterroles,roles,rolebindings,serviceaccounts,apiservices -A")
            .await
            .unwrap()
            .contains("fleet-metrics")
    );
    assert_eq!(status().await, (3, "disabled".to_owned()));

    let alone: String = format!("--kubeconfig={}", host.kubeconfig);
    says(
        fleet_metrics(&format!("enable {alone} --wait=false --inventory=admiralty")).await,
        0,
        "applied APIService",
    );
    let (_, findings) = fleet_metrics(&format!("status {alone}")).await;
    assert!(
        findings.contains("0 of 2 pods")
            && !findings.contains("may not")
            && !findings.contains("certificate"),
        "{findings}"
    );
    drop(control_plane);
    says(status().await, 4, "unknown");
}

/// Writes the stored objects as an earlier release's `enable` did, with new Secrets for the pods.
async fn install_release(objects: &str, host: &Cluster, control_plane: &Cluster) {
    for part in objects.split("---\n# On the ").skip(1) {
        let cluster: &Cluster = if part.starts_with("host") { host } else { control_plane };
        let path: String = cluster.folder.write("object.yaml", part.split_once('\n').unwrap().1);
        let is_created: bool = ["Namespace", "APIService"]
            .iter()
            .any(|kind| part.contains(&format!("\nkind: {kind}\n")));
        let verb: &str = if is_created { "create" } else { "apply --server-side" };
        cluster.kubectl(&format!("{verb} --field-manager=fleet-metrics -f {path}")).await.unwrap();
    }
    let authority = Authority::new("first").unwrap();
    let identity = authority.serving(&["fleet-metrics.metering.svc"], YEAR).unwrap();
    let tls: Value = json!({"tls.crt": identity.certificate, "tls.key": identity.key, "ca.crt": authority.certificate});
    for (name, kind, data) in [("tls", "kubernetes.io/tls", tls), ("files", "Opaque", json!({}))] {
        let metadata: Value = json!({"namespace": "metering", "name": format!("fleet-metrics-{name}"), "labels": {"fleet-metrics/installed-for": "metering"}});
        host.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "stringData": data})).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_earlier_releases_installed_is_upgraded_and_removed() {
    let _turn = real_cluster_turn().await;
    let (host, control_plane) = tokio::join!(Cluster::start(), Cluster::start());
    let _controllers =
        [&host, &control_plane].map(|it| it.start_controllers("serviceaccount-token,namespace"));
    let site: String = format!(
        "--kubeconfig={} --karmada-kubeconfig={} -n metering",
        host.kubeconfig, control_plane.kubeconfig
    );
    let releases =
        [include_str!("../released/227d9fb.yaml"), include_str!("../released/36c4832.yaml")];
    for (objects, is_upgraded) in releases.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        install_release(objects, &host, &control_plane).await;
        if is_upgraded {
            let certificate = async || host.admin.get(TLS_SECRET).await.json()["data"].clone();
            let before: Value = certificate().await;
            let (code, printed) =
                fleet_metrics(&format!("enable {site} --wait=false --agents --memory=1Gi")).await;
            assert_eq!((code, certificate().await), (0, before), "{printed}");
            let pod: String = host.admin.get(DEPLOYMENT).await.text();
            assert!(
                pod.contains("--accept-agents") && pod.contains(r#""limits":{"memory":"1Gi"}"#),
                "{pod}"
            );
            assert!(pod.contains("--checkpoint-namespace=metering"), "{pod}");
            let metadata = json!({"namespace": "metering", "name": "fleet-metrics-checkpoint"});
            control_plane
                .apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}))
                .await;
            assert_eq!(is_kept_from_members(&control_plane).await, "true");
            assert!(!fleet_metrics(&format!("status {site}")).await.1.contains("may not"));
        }
        let (code, printed) = fleet_metrics(&format!("disable --force {site}")).await;
        assert_eq!(code, 0, "{printed}");
        for cluster in [&host, &control_plane] {
            eventually(&printed, 404, async || {
                cluster.admin.get("/api/v1/namespaces/metering").await.code
            })
            .await;
            let left = cluster
                .kubectl("get clusterroles,clusterrolebindings,roles,rolebindings,apiservices -A")
                .await;
            assert!(!left.unwrap().contains("fleet-metrics"));
        }
        // The inventory's namespace is Karmada's own, and stays.
        control_plane.delete("/api/v1/namespaces/karmada-cluster").await;
        eventually("it goes", 404, async || {
            control_plane.admin.get("/api/v1/namespaces/karmada-cluster").await.code
        })
        .await;
    }
}
