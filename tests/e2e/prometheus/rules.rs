//! A rule gives the same number in a member's own Prometheus and in a store, and it is the adapter's.

use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{self, SimMember};
use serde_json::{Value, json};

use crate::harness::database::{Database, config, without_apis};
use crate::harness::process::Folder;
use crate::harness::server::Server;
use crate::harness::{CUSTOM, EXTERNAL, METRICS, WEB_HITS, WEB_PODS, eventually, shop, simulate};

const RULES: &str = r#"
rules:
  - {seriesQuery: '{refused', metricsQuery: nothing}
  - seriesQuery: busy
    resources: &usual {template: <<.Resource>>}
    name: {as: or_zero}
    metricsQuery: sum by (<<.GroupBy>>) (busy{<<.LabelMatchers>>}) or vector(0)
  - seriesQuery: busy
    resources: *usual
    name: {as: jobs_each}
    metricsQuery: >
      sum by (<<.GroupBy>>) (busy{<<.LabelMatchers>>}) * 0
      + on () group_left () (sum(jobs) / count(busy{<<.LabelMatchers>>}))
  - seriesQuery: busy
    resources: *usual
    name: {as: piped}
    metricsQuery: >
      <<$by := .GroupBy>>sum by (<<$by>>) (<<.Series | printf "%s">>{<<with .LabelMatchers>><<.>><<end>>})
  - seriesQuery: wait_sum
    resources: *usual
    name: {as: latency}
    metricsQuery: >
      sum by (<<.GroupBy>>) (wait_sum{<<.LabelMatchers>>}) / sum by (<<.GroupBy>>) (wait_count{<<.LabelMatchers>>})
externalRules:
  - seriesQuery: jobs
    resources: *usual
    metricsQuery: sum by (queue, namespace) (jobs{namespace="broker"})
resourceRules:
  window: 1m
  cpu:
    containerQuery: sum by (<<.GroupBy>>) (cores{<<.LabelMatchers>>})
    nodeQuery: sum by (<<.GroupBy>>) (host_cores * on (namespace, pod) group_left (node) placed{<<.LabelMatchers>>})
    containerLabel: container
    resources: *usual
  memory:
    containerQuery: sum by (<<.GroupBy>>) (bytes{<<.LabelMatchers>>})
    nodeQuery: sum by (<<.GroupBy>>) (placed{<<.LabelMatchers>>})
    containerLabel: container
    resources: *usual
"#;

/// Both members have the pods `db-0` and `exporter`. Member `b` has had no request, so its latency is NaN.
fn page(name: &str, _: f64) -> Option<String> {
    let (load, waited) = if name == "a" { (60, 1) } else { (40, 0) };
    let [web, db] = [format!("web-{name}"), "db-0".to_owned()]
        .map(|pod| format!(r#"namespace="shop",service="web",pod="{pod}""#));
    let exporter: &str = r#"namespace="system",pod="exporter""#;
    Some(format!(
        r#"busy{{{web}}} {load}
busy{{{db}}} 5
jobs{{namespace="broker",queue="orders"}} {load}
wait_sum{{{web}}} {waited}
wait_count{{{web}}} {count}
wait_sum{{{db}}} {waited}
wait_count{{{db}}} {count}
size_bucket{{namespace="shop",le="{load}"}} 0
size_bucket{{namespace="shop",le="100"}} {load}
size_bucket{{namespace="shop",le="+Inf"}} {load}
cores{{{web},container="app"}} 0.0{load}
bytes{{{web},container="app"}} 1024
bytes{{{web},container="finished-init"}} 0
host_cores{{{exporter}}} {load}
placed{{{exporter},node="node-{name}"}} 1
"#,
        count = 2 * waited
    ))
}

async fn serve(members: &[SimMember], entries: Value, rules: Value) -> Server {
    let folder = Folder::default();
    folder.write("members", sim::kubeconfig(members));
    folder.write("adapter.yaml", RULES);
    let file = json!({"apiVersion": "fleet-metrics/v1", "prometheus": entries, "rules": rules});
    folder.write("config", file.to_string());
    Server::standalone_in(folder, "--config=config --max-age=1s").await
}

#[tokio::test(flavor = "multi_thread")]
async fn rules_mean_the_same_in_a_store_and_in_a_members_own_prometheus() {
    let start = async |targets: &[&str]| Database::start("prometheus", targets, page).await;
    let (store, a, b) = tokio::join!(start(&["a", "b"]), start(&["a"]), start(&["b"]));
    let ratio: &str = "wait_sum / wait_count";
    let queries = json!([
        {"name": "slowest", "query": format!("max without (pod) ({ratio})")},
        {"name": "usual", "query": "sum by (namespace, service) (wait_sum) / sum by (namespace, service) (wait_count)"},
        {"name": "of_pods", "query": format!("label_replace(label_replace({ratio}, 'from', '$1', 'pod', '(.*)'), 'pod', '', '', '')")},
    ]);
    let own = |name: &str, database: &Database| json!({"members": [name], "url": database.url(), "adapterRules": "adapter.yaml", "queries": queries});
    let shared = json!({"url": store.url(), "clusterLabel": "cluster", "adapterRules": "adapter.yaml", "queries": queries});
    let rules = json!([{"metric": "usual", "merge": "mean"}, {"metric": "jobs", "merge": "sum", "ignoreLabels": ["namespace"]}]);
    let (members, shop) =
        (["a", "b"].map(|name| without_apis(name, 1)), format!("{CUSTOM}/namespaces/shop"));
    for entries in [json!([shared]), json!([own("a", &a), own("b", &b)])] {
        let server: Server = serve(&members, entries, rules.clone()).await;
        for (path, expected) in [
            (format!("{shop}/services/web/or_zero"), "web=110"),
            (format!("{shop}/pods/*/or_zero?labelSelector=app=web"), "web-a=60 web-b=40"),
            (format!("{shop}/pods/*/jobs_each?labelSelector=app=web"), "web-a=60 web-b=40"),
            (format!("{shop}/pods/*/jobs_each"), "db-0=30 web-a=30 web-b=20"),
            (format!("{shop}/pods/*/piped?labelSelector=app=web"), "web-a=60 web-b=40"),
            (format!("{EXTERNAL}/namespaces/shop/jobs"), "orders=100"),
            (format!("{shop}/services/web/latency"), "web=500m"),
            (format!("{shop}/services/web/slowest"), "web=500m"),
            (format!("{shop}/services/web/usual"), "web=500m"),
            (format!("{shop}/services/web/of_pods"), "web=500m"),
            (WEB_PODS.to_owned(), "web-a=60m web-b=40m"),
            (format!("{METRICS}/nodes"), "node-a=60 node-b=40"),
        ] {
            assert_eq!(server.brief(&path).await, expected, "{path}");
        }
        let status: String = server.get(&format!("{METRICS}/clusters")).await.text();
        assert!(status.contains("the seriesQuery {refused: HTTP 400: "), "{status}");
    }

    // The members' medians are 80 and 70.
    let query: &str = "histogram_quantile(0.5, sum by (namespace, le) (size_bucket))";
    let entry = json!({"url": store.url(), "clusterLabel": "cluster", "queries": [
        {"name": "of_fleet", "scope": "fleet", "query": "sum by (namespace) (size_bucket{le='100'})"},
        {"name": "median", "query": query},
    ]});
    let server: Server = serve(&members, json!([entry]), json!([])).await;
    assert_eq!(server.brief(&format!("{shop}/metrics/of_fleet")).await, "shop=100");
    assert_eq!(server.brief(&format!("{shop}/metrics/median")).await, "shop=80");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_metric_comes_from_the_first_source_that_has_it() {
    let page = |_: &str, _: f64| {
        Some("hits{namespace=\"shop\",service=\"web\"} 1\nbusy{namespace=\"shop\",service=\"web\"} 2\n".to_owned())
    };
    let (store, folder) = (Database::start("prometheus", &["a"], page).await, Folder::default());
    let mut world: World = shop("a", 60);
    world.put_pod("shop", "scraped", Workload::new(&[("app", "scraped")], 1, 1).on("node-a"));
    let member: SimMember = simulate("a", world);
    folder.write("members", sim::kubeconfig([&member]));
    let queries = json!([{"name": "hits", "query": "hits"}, {"name": "busy", "query": "busy"}]);
    folder
        .write("config", config(json!({"members": ["a"], "url": store.url(), "queries": queries})));
    let server = Server::standalone_in(
        folder,
        "--config=config --max-age=1s --scrape-pods --scrape-interval=1s",
    )
    .await;
    let shop: String = format!("{CUSTOM}/namespaces/shop");
    assert_eq!(server.brief(WEB_HITS).await, "web=60");
    assert_eq!(server.brief(&format!("{shop}/services/web/busy")).await, "web=2");
    let scraped: String = format!("{shop}/pods/*/step_0_per_second?labelSelector=app=scraped");
    eventually("a scraped rate", true, async || server.get(&scraped).await.numbers()[0] > 0.0)
        .await;
    assert_eq!(server.brief(&format!("{shop}/services/web/unknown")).await, "404");
    for name in ["services/hits", "services/busy", "pods/qps", "pods/step_0_per_second"] {
        eventually(name, true, async || server.get(CUSTOM).await.text().contains(name)).await;
    }
    drop(store);
    server.settles(&format!("{shop}/services/web/busy"), "web=2 !").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=60");
}
