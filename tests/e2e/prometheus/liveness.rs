//! A member whose samples no longer arrive must not look like one whose load has fallen.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fleet_metrics::sim;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::aggregator::{autoscale, average};
use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::database::{Database, PROGRAMS, config, without_apis};
use crate::harness::process::Folder;
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{CUSTOM, METRICS, WEB_HITS, eventually, pause};

/// Every answer for `seconds` must be `expected`, but for the jitter of a rate. Returns the last one's warnings.
async fn stays(server: &Server, path: &str, expected: f64, seconds: u64) -> String {
    let end: Instant = Instant::now() + Duration::from_secs(seconds);
    loop {
        let answers = futures_util::future::join_all([(); 3].map(|()| server.get(path))).await;
        for answer in &answers {
            let sum: f64 = answer.numbers().iter().sum();
            assert!((sum / expected - 1.0).abs() < 0.08, "{path}: {expected} expected: {answer:?}");
        }
        if Instant::now() > end {
            return answers[0].warnings();
        }
        pause(200).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_replicas_stay_when_a_members_remote_write_stops() {
    let _turn = real_cluster_turn().await;
    let store = Database::start("prometheus", &[], |_, _| None).await;
    let writer = async |name: &str| {
        let page = |_: &str, seconds: f64| {
            Some(format!("hits_total{{namespace=\"shop\",service=\"web\"}} {}\n", 100.0 * seconds))
        };
        let queue = json!({"batch_send_deadline": "200ms"});
        let write = json!({"url": format!("{}/api/v1/write", store.url()), "queue_config": queue});
        Database::start_with("prometheus", &[name], page, json!({"remote_write": [write]})).await
    };
    let (control_plane, _a, b) = tokio::join!(Cluster::karmada(), writer("a"), writer("prod-west"));
    let members = ["a", "b"].map(|name| without_apis(name, 1));
    for member in &members {
        control_plane.join(&member.name, &member.access()).await;
    }
    let queries = json!([{"name": "hits", "query": "sum by (cluster, namespace, service) (rate(hits_total[20s]))"}]);
    let entry = json!({"url": store.url(), "clusterLabel": "cluster", "clusterNames": {"b": "prod-west"}, "queries": queries});
    let flags =
        format!("--config={} --max-age=1s", control_plane.folder.write("config", config(entry)));
    let server = Server::behind(&control_plane, &format!("{flags} --max-stale=2s")).await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    control_plane.add_namespace("shop").await;
    store.shows("sum(rate(hits_total[20s] offset 2s)) > 197").await;
    assert_eq!(stays(&server, WEB_HITS, 200.0, 2).await, "");

    let _controllers = control_plane.start_controllers("horizontalpodautoscaling");
    let described = json!({"apiVersion": "v1", "kind": "Service", "name": "web"});
    autoscale(&control_plane, "web", json!({"type": "Object", "object": {"describedObject": described, "metric": {"name": "hits"}, "target": average("21")}})).await;
    let deployment: &str = "/apis/apps/v1/namespaces/shop/deployments/web";
    let replicas =
        async || control_plane.admin.get(deployment).await.json()["spec"]["replicas"].clone();
    eventually("replicas", 10, replicas).await;

    b.process.signal("STOP");
    let warnings: String = stays(&server, WEB_HITS, 200.0, 25).await;
    assert!(warnings.contains("no longer reach Prometheus"), "{warnings}");
    assert_eq!(replicas().await, 10);
    // One replica has the checkpoint. The other has only what the store held before the fault.
    for more in ["--max-stale=2s", "--checkpoint-namespace=default"] {
        let fresh = Server::behind(&control_plane, &format!("{flags} {more}")).await;
        assert_ne!(stays(&fresh, WEB_HITS, 200.0, 2).await, "", "{more}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_scrape_is_no_fall_in_load() {
    let run = async |program: &str| {
        let faults: Arc<Mutex<[&str; 2]>> = Arc::new(Mutex::new(["none"; 2]));
        let shared = faults.clone();
        let page = move |target: &str, _: f64| {
            let [failing, idle] = *shared.lock();
            // Both members have one mean, so a total is the same whether b or its pods are estimated.
            let (pod, value) = match target {
                "a/web" => ("web-a", 50),
                "a/db" => ("db-0", 10),
                _ => ("web-b", 60),
            };
            let busy = |pod: &str, value: u32| {
                format!("busy{{namespace=\"shop\",service=\"web\",pod=\"{pod}\"}} {value}\n")
            };
            let line: String =
                busy(pod, value) + &if target == "b" { busy("db-0", 0) } else { String::new() };
            (target != failing).then(|| if target == idle { "other 1\n".to_owned() } else { line })
        };
        let store = Database::start(program, &["a/web", "a/db", "b"], page).await;
        store.shows("min(count_over_time(up[1m])) > 15").await;
        let (members, folder) = (["a", "b"].map(|name| without_apis(name, 1)), Folder::default());
        folder.write("members", sim::kubeconfig(&members));
        let queries = json!([
            {"name": "hits", "query": "sum by (cluster, namespace, service) (busy)"},
            {"name": "busy", "query": "busy"},
        ]);
        folder.write(
            "config",
            config(json!({"url": store.url(), "clusterLabel": "cluster", "queries": queries})),
        );
        let server =
            Server::standalone_in(folder, "--config=config --max-age=1s --max-stale=2s").await;
        let total: String =
            format!("{CUSTOM}/namespaces/shop/metrics/fleet-total:busy?metricLabelSelector=app");
        server.settles(&total, "shop=120").await;
        for (failing, cause) in [("b", "no longer reach"), ("a/web", "cannot scrape")] {
            server.settles(WEB_HITS, "web=120").await;
            faults.lock()[0] = failing;
            let (of_service, of_total) = tokio::join!(
                stays(&server, WEB_HITS, 120.0, 12),
                stays(&server, &total, 120.0, 12)
            );
            assert!(of_service.contains(cause) && !of_total.is_empty(), "{program}: {of_service}");
            faults.lock()[0] = "none";
        }
        // A series that ends while its target is scraped has really gone.
        faults.lock()[1] = "b";
        server.settles(WEB_HITS, "web=60").await;
    };
    futures_util::future::join_all(PROGRAMS.map(run)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scrape_that_has_only_just_failed_is_no_fall_in_load() {
    let is_down = Arc::new(AtomicBool::new(false));
    let shared = is_down.clone();
    let page = move |target: &str, _: f64| {
        let lines = ["earlier", "hits"]
            .map(|it| format!("{it}{{namespace=\"shop\",service=\"web\"}} 50\n"));
        (target == "a/1" || !shared.load(Ordering::Relaxed)).then(|| lines.concat())
    };
    let store = Database::start("prometheus", &["a/1", "a/2"], page).await;
    store.shows("min(count_over_time(up[1m])) > 3").await;
    let (member, folder) = (without_apis("a", 1), Folder::default());
    folder.write("members", sim::kubeconfig([&member]));
    let rule = json!({
        "seriesQuery": "{service!=\"\"}",
        "resources": {"template": "<<.Resource>>"},
        "metricsQuery": "sum by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})",
    });
    folder.write("rules", json!({"rules": [rule]}).to_string());
    folder.write(
        "config",
        config(json!({"url": store.url(), "clusterLabel": "cluster", "adapterRules": "rules"})),
    );
    // What the first query learns of the scrapes is still in use when the second comes.
    let server =
        Server::standalone_in(folder, "--config=config --max-age=60s --max-stale=60s").await;
    server.settles(&WEB_HITS.replace("hits", "earlier"), "web=100").await;
    is_down.store(true, Ordering::Relaxed);
    store.shows("up == 0").await;
    let warnings: String = stays(&server, WEB_HITS, 100.0, 0).await;
    assert!(warnings.contains("cannot scrape"), "{warnings}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_the_store_knows_by_another_name_is_not_taken_for_idle() {
    let page = |target: &str, _: f64| {
        let value: u32 = if target == "a" { 60 } else { 40 };
        Some(format!("hits{{namespace=\"shop\",service=\"web\"}} {value}\n"))
    };
    let store = Database::start("prometheus", &["a", "prod-west"], page).await;
    let (members, folder) = (["a", "b"].map(|name| without_apis(name, 1)), Folder::default());
    folder.write("members", sim::kubeconfig(&members));
    let mut entry: Value = json!({"url": store.url(), "clusterLabel": "cluster", "queries": [{"name": "hits", "query": "hits"}]});
    folder.write("config", config(entry.clone()));
    let server = Server::standalone_in(folder, "--config=config --max-age=1s").await;
    let refusal = server.get(WEB_HITS).await;
    assert!(refusal.code == 503 && refusal.text().contains("and clusterNames"), "{refusal:?}");
    let status = async || server.get(&format!("{METRICS}/clusters")).await.text();
    eventually("the status", true, async || status().await.contains("and clusterNames")).await;

    entry["clusterNames"] = json!({"b": "prod-west"});
    server.folder.write("config", config(entry));
    eventually("the name is mapped", "web=100", async || {
        let brief: String = server.brief(WEB_HITS).await;
        assert!(["503", "web=100"].contains(&&*brief), "{brief}");
        brief
    })
    .await;
}
