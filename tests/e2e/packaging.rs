//! The manifests, the chart and the image's file system.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::process::{BINARY, Folder, run, tool};

/// Runs a command in the project's folder, and reads the objects that it prints, in a fixed order.
fn objects(program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Vec<Value> {
    let output = Command::new(program)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(arguments.split_whitespace())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut objects: Vec<Value> =
        serde_saphyr::from_multiple(str::from_utf8(&output.stdout).unwrap()).unwrap();
    objects.retain(|object| object.is_object() && object["kind"] != "Namespace");
    objects.sort_by_key(|object| {
        json!([object["kind"], object["metadata"]["namespace"], object["metadata"]["name"]])
            .to_string()
    });
    objects
}

/// Leaves out the owner's label and the certificate, which are all that may differ.
fn comparable(mut objects: Vec<Value>) -> Vec<Value> {
    objects.retain(|object| object["kind"] != "Secret");
    for object in &mut objects {
        object["metadata"].as_object_mut().unwrap().remove("labels");
        object.pointer_mut("/spec/caBundle").map(Value::take);
    }
    objects
}

#[test]
fn the_chart_and_enable_equal_the_manifests() {
    let manifests: Vec<Value> = objects(tool("kubectl"), "kustomize manifests");
    assert!(manifests.len() > 10);
    let chart: &str = "template charts/fleet-metrics";
    assert_eq!(
        objects(tool("helm"), &format!("{chart} -n fleet-metrics --set generateCertificate=false")),
        manifests
    );
    let image = |objects: &[Value]| {
        objects
            .iter()
            .find_map(|object| object.pointer("/spec/template/spec/containers/0/image").cloned())
    };
    assert_eq!(image(&manifests).unwrap(), concat!("fleet-metrics:", env!("CARGO_PKG_VERSION")));

    let values: &str = "image=own:1,replicas=3,externalMetrics=true,metricsV1=true,inventoryConfigMap=lb/cis,argocdNamespace=cd,\
        inventory={config-map,argocd,admiralty,cluster-api},args={--cluster-api-join}";
    let flags: &str = "--image=own:1 --replicas=3 --external-metrics --metrics-v1 --inventory=config-map,argocd,admiralty,cluster-api \
        -- --inventory-config-map=lb/cis --argocd-namespace=cd --cluster-api-join";
    let by_helm: Vec<Value> = objects(tool("helm"), &format!("{chart} -n other --set {values}"));
    assert_eq!(
        comparable(by_helm),
        comparable(objects(BINARY, &format!("enable --dry-run -n other {flags}")))
    );

    let with_cert_manager: Vec<Value> = objects(tool("kubectl"), "kustomize certs/cert-manager");
    assert_eq!(with_cert_manager.len(), manifests.len() + 4);
    for api_service in with_cert_manager.iter().filter(|object| object["kind"] == "APIService") {
        assert!(
            api_service["spec"]["insecureSkipTLSVerify"].is_null()
                && api_service["metadata"]["annotations"].is_object()
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_api_server_accepts_the_manifests_under_the_restricted_policy() {
    let _turn = real_cluster_turn().await;
    let cluster = Cluster::start().await;
    let labels: Value = json!({"pod-security.kubernetes.io/warn": "restricted"});
    cluster.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "fleet-metrics", "labels": labels}})).await;
    let printed: String = cluster.kubectl("apply -k manifests").await.unwrap();
    assert!(
        printed.contains("deployment.apps/fleet-metrics created")
            && !printed.contains("PodSecurity"),
        "{printed}"
    );
    cluster.kubectl("apply -f manifests/member").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_image_holds_all_that_the_binary_loads() {
    let root = Folder::default();
    run(Command::new("scripts/assemble-image").args([BINARY, &root.path("")])).await.unwrap();
    let files: String =
        run(Command::new("find").args([&root.path(""), "-name", "*.so*"])).await.unwrap();
    let loader: &str = files.lines().find(|file| file.contains("/ld-")).unwrap();
    let folders: Vec<&str> = files.lines().map(|file| file.rsplit_once('/').unwrap().0).collect();
    let load = async |arguments: &[&str]| {
        run(Command::new(loader).args(["--library-path", &folders.join(":")]).args(arguments))
            .await
            .unwrap()
    };
    let adapter: String = root.path("bin/karmada-metrics-adapter");
    let loaded: String = load(&["--list", &adapter]).await;
    assert!(
        loaded.lines().filter(|line| line.contains("=>")).all(|line| line.contains(&root.path(""))),
        "{loaded}"
    );
    assert!(load(&[&adapter, "version"]).await.starts_with("fleet-metrics "));
}
