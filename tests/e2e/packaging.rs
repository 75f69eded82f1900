//! The manifests, the chart and the image's file system.

use std::process::Command;

use fleet_metrics::client::kubeconfig;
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

#[test]
fn the_charts_parts_equal_what_enable_and_agent_print() {
    let chart = |namespace: &str, values: &str| {
        objects(
            tool("helm"),
            &format!("template charts/fleet-metrics -n {namespace} --set {values}"),
        )
    };
    let mut both: Vec<Value> = [
        chart("other", "part=host,acceptAgents=true,controlPlane.server=x,controlPlane.token=YQ==,controlPlane.caBundle=YQ=="),
        chart("other", "part=control-plane,acceptAgents=true,host.caBundle=YQ==,host.clusterDomain=corp"),
    ]
    .concat();
    let mut by_enable: Vec<Value> = objects(
        BINARY,
        "enable --dry-run -n other --karmada-kubeconfig=x --agents --host-cluster-domain=corp",
    );
    [&mut both, &mut by_enable].into_iter().for_each(|all| {
        all.sort_by_key(|it| {
            json!([
                it["kind"],
                it["metadata"]["namespace"],
                it["metadata"]["name"],
                it["spec"]["type"]
            ])
            .to_string()
        })
    });
    let files = both.iter().find_map(|object| object["stringData"]["kubeconfig"].as_str()).unwrap();
    let config = kubeconfig::parse(files.as_bytes()).unwrap();
    assert_eq!(
        kubeconfig::resolve(&config, None, &mut Default::default()).unwrap().token.unwrap(),
        "a"
    );
    assert_eq!(comparable(both), comparable(by_enable));
    assert!(
        chart("other", "part=control-plane").iter().all(|object| object["kind"] != "APIService")
    );

    let values: &str = "part=agent,agent.clusterName=far,agent.allowNodeProxy=true,agent.allowPodProxy=true,agent.allowServiceProxy={m/p:90}";
    let flags: &str =
        "--cluster-name=far --allow-node-proxy --allow-pod-proxy --allow-service-proxy=m/p:90";
    assert_eq!(
        chart("fleet-metrics-agent", values),
        objects(BINARY, &format!("agent --dry-run {flags}"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_chart_takes_an_operators_values_and_refuses_misspelt_ones() {
    let values: &str = "resources.limits.memory=1Gi,tolerations[0].key=a,nodeSelector.b=c,imagePullSecrets[0].name=d,\
        podAnnotations.e=f,priorityClassName=g,serviceMonitor.enabled=true,serviceMonitor.labels.h=i";
    for part in ["all", "agent"] {
        let all = objects(
            tool("helm"),
            &format!("template charts/fleet-metrics --set part={part},{values}"),
        );
        let of_kind = |kind: &str| all.iter().find(|object| object["kind"] == kind);
        let pod: &Value = &of_kind("Deployment").unwrap()["spec"]["template"];
        let found = [
            "containers/0/resources/limits/memory",
            "tolerations/0/key",
            "nodeSelector/b",
            "imagePullSecrets/0/name",
            "priorityClassName",
        ]
        .map(|path| pod.pointer(&format!("/spec/{path}")).unwrap().as_str().unwrap());
        assert_eq!(
            (found, &pod["metadata"]["annotations"]),
            (["1Gi", "a", "c", "d", "g"], &json!({"e": "f"}))
        );
        let monitor = of_kind("ServiceMonitor")
            .map(|it| json!([it["metadata"]["labels"], it["spec"]["endpoints"][0]["port"]]));
        assert_eq!(monitor, (part == "all").then(|| json!([{"h": "i"}, "metrics"])));
    }
    for part in
        ["all", "host,controlPlane.server=x,controlPlane.token=YQ==,controlPlane.caBundle=YQ=="]
    {
        let values = format!("part={part},serviceAccountAnnotations.role=r,podLabels.use=it");
        let all = objects(tool("helm"), &format!("template charts/fleet-metrics --set {values}"));
        let at = |kind: &str, path: &str| {
            all.iter().find(|it| it["kind"] == kind).unwrap().pointer(path).unwrap()
        };
        assert_eq!(at("ServiceAccount", "/metadata/annotations/role"), "r");
        assert_eq!(at("Deployment", "/spec/template/spec/serviceAccountName"), "fleet-metrics");
        assert_eq!(at("Deployment", "/spec/template/metadata/labels/use"), "it");
    }
    for (value, cause) in
        [("replica=2", "replica"), ("inventory={karmda}", "inventory"), ("part=host", "is needed")]
    {
        let refusal = run(Command::new(tool("helm")).args([
            "template",
            "charts/fleet-metrics",
            "--set",
            value,
        ]))
        .await;
        assert!(refusal.unwrap_err().contains(cause), "{value}");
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
    let agent: String = run(Command::new(BINARY).args(["agent", "--dry-run"])).await.unwrap();
    let agent: String = cluster.folder.write(
        "agent.yaml",
        agent.replace("namespace: fleet-metrics-agent", "namespace: fleet-metrics"),
    );
    assert!(!cluster.kubectl(&format!("apply -f {agent}")).await.unwrap().contains("PodSecurity"));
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

#[test]
fn the_chart_gives_the_newer_inventories_what_enable_gives() {
    let values = "inventory={rancher,ocm,secrets,cluster-profile},inventoryNamespace=fleet,inventorySecretSelector=member,ocm.serviceAccount=reader,ocm.clusterProxy=https://proxy";
    let flags = "--inventory=rancher,ocm,secrets,cluster-profile -- --inventory-namespace=fleet --inventory-secret-selector=member --ocm-service-account=reader --ocm-cluster-proxy=https://proxy";
    assert_eq!(
        comparable(objects(
            tool("helm"),
            &format!("template charts/fleet-metrics -n other --set {values}")
        )),
        comparable(objects(BINARY, &format!("enable --dry-run -n other {flags}")))
    );
    let member: Vec<Value> =
        serde_saphyr::from_multiple(include_str!("../../manifests/ocm/member.yaml")).unwrap();
    let shipped = std::fs::read_to_string("manifests/member/cluster-role.yaml").unwrap();
    let shipped: Vec<Value> = serde_saphyr::from_multiple(&shipped).unwrap();
    let role: &Value = shipped.iter().find(|it| it["kind"] == "ClusterRole").unwrap();
    assert_eq!(member[1]["spec"]["workload"]["manifests"][0]["rules"], role["rules"]);
}

#[test]
fn for_gitops_the_chart_renders_the_same_twice_and_is_verified() {
    let placement = "hostNetwork=true,topologySpreadConstraints[0].topologyKey=zone";
    for (values, secret, proof, expected) in [
        (
            "certManager.enabled=true",
            "fleet-metrics-tls",
            "/metadata/annotations/cert-manager.io~1inject-ca-from",
            "other/fleet-metrics-tls",
        ),
        ("tls.secretName=own,tls.caBundle=YQ==", "own", "/spec/caBundle", "YQ=="),
    ] {
        let render = || {
            objects(
                tool("helm"),
                &format!("template charts/fleet-metrics -n other --set {values},{placement}"),
            )
        };
        let all: Vec<Value> = render();
        assert_eq!(all, render());
        let of_kind = |kind: &'static str| all.iter().filter(move |it| it["kind"] == kind);
        assert_eq!((of_kind("Secret").count(), of_kind("APIService").count()), (0, 3));
        for service in of_kind("APIService") {
            assert!(
                service["spec"]["insecureSkipTLSVerify"].is_null()
                    && service.pointer(proof).unwrap() == expected
            );
        }
        let names: Vec<&Value> =
            of_kind("Certificate").filter_map(|it| it.pointer("/spec/dnsNames/0")).collect();
        assert_eq!(names, vec!["fleet-metrics.other.svc"; usize::from(secret != "own")]);
        let pod: &Value = &of_kind("Deployment").next().unwrap()["spec"]["template"]["spec"];
        assert_eq!(
            json!([
                pod["volumes"][0]["secret"]["secretName"],
                pod["volumes"][0]["secret"]["optional"],
                pod["hostNetwork"],
                pod["dnsPolicy"],
                pod["topologySpreadConstraints"]
            ]),
            json!([secret, false, true, "ClusterFirstWithHostNet", [{"topologyKey": "zone"}]])
        );
    }
}
