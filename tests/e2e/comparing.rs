//! `compare`, and `status` for a server that `enable` did not install.

use serde_json::{Value, json};

use crate::aggregator::{autoscale, average, cpu_at_half, real_member};
use crate::autoscalers::{fleet, on_object, on_pods};
use crate::explaining::assert_has;
use crate::harness::cluster::real_cluster_turn;
use crate::harness::database::{Database, config};
use crate::harness::process::{Folder, fleet_metrics};
use crate::harness::{eventually, pause};

/// With this rule a server adds the values of pods of one name, as karmada-metrics-adapter does.
const ADDING: &str = "{apiVersion: fleet-metrics/v1, rules: [{metric: qps, merge: sum}]}";

#[tokio::test(flavor = "multi_thread")]
async fn only_a_real_difference_raises_the_alarm() {
    let (_turn, folder) = (real_cluster_turn().await, Folder::default());
    let rules: String = folder.write("config", ADDING);
    let (control_plane, members, server) = fleet(&format!("--config={rules}")).await;
    autoscale(&control_plane, "hits", on_object("Service", json!({"name": "hits"}), average("5")))
        .await;
    autoscale(&control_plane, "cpu", cpu_at_half()).await;
    autoscale(&control_plane, "qps", on_pods("qps", "20")).await;
    let admin: String = format!("--kubeconfig={}", control_plane.kubeconfig);
    let rising = async {
        for hits in 50.. {
            members[0].world().set_series("shop/services/web/hits", &[], hits);
            pause(200).await;
        }
    };
    let compare = async |flags: String| {
        fleet_metrics(&format!("compare {admin} --member-timeout=10s {flags}")).await
    };
    let both = async {
        tokio::join!(compare(String::new()), compare(format!("--config={rules} -o json")))
    };
    let ((code, table), (code_with_rule, json)) = tokio::select! {
        outcomes = both => outcomes,
        () = rising => unreachable!(),
    };
    assert_eq!((code, code_with_rule), (3, 0), "{table}{json}");
    assert_has(
        &table,
        &[
            "cpu 50% 150% 12 150% 12 same",
            "qps 20 a pod 40 a pod 8 30 a pod 6 differs",
            "takes the mean",
            "1 of 3 autoscalers",
        ],
    );
    let items: Value = serde_json::from_str::<Value>(&json).unwrap()["items"].take();
    assert_eq!(items[2]["fleetMetrics"], json!({"value": "40 a pod", "replicas": 8}));

    let status = async || fleet_metrics(&format!("status {admin}")).await;
    assert_eq!(status().await, (0, "enabled\nserver: behind Service default/metrics".to_owned()));
    folder.write("config", ADDING.replace("merge", "marge"));
    eventually("the file is refused", 1, async || server.gauge("config_refused").await).await;
    let (code, text) = status().await;
    assert!(
        code == 1 && text.contains("the config file was refused") && text.contains("marge"),
        "{text}"
    );
    folder.write("config", ADDING);
    eventually("the file is mended", 0, async || status().await.0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_members_adapter_is_compared_with_its_prometheus() {
    let _turn = real_cluster_turn().await;
    let page = |_: &str, _: f64| {
        Some("qps{namespace=\"shop\",pod=\"web-east1\"} 10\nqps{namespace=\"shop\",pod=\"web-east2\"} 10\n".to_owned())
    };
    let ((cluster, _adapter), store) = tokio::join!(
        real_member("east", "custom.metrics.k8s.io/v1beta1", [80, 10, 90, 10]),
        Database::start("prometheus", &["east"], page),
    );
    autoscale(&cluster, "web", on_pods("qps", "2")).await;
    let compare = async |name: &str, query: &str| {
        let entry = json!({"members": ["admin"], "url": store.url(), "queries": [{"name": "qps", "query": query}]});
        let file: String = cluster.folder.write(name, config(entry));
        fleet_metrics(&format!(
            "compare --all-contexts --kubeconfig={} --config={file} --member-timeout=10s",
            cluster.kubeconfig
        ))
        .await
    };
    let (same, doubled) = tokio::join!(compare("same", "qps"), compare("doubled", "2 * qps"));
    assert!(
        same.0 == 0
            && same.1.contains("admin shop hpa/web Pods qps 2 a pod 10 a pod 10 10 a pod 10 same"),
        "{same:?}"
    );
    assert!(doubled.0 == 3 && doubled.1.contains("10 a pod 10 20 a pod 20 differs"), "{doubled:?}");
}
