//! `top`, `clusters`, and our own metrics with their alerts and dashboard.

use std::process::Command;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use fleet_metrics::sim::world::Workload;
use fleet_metrics::sim::{self, Fault, Reach};
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::http::Caller;
use crate::harness::process::{BINARY, Folder, Process, fleet_metrics, run, tool};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{WEB_HITS, WEB_PODS, eventually, pair};

#[tokio::test(flavor = "multi_thread")]
async fn top_reads_members_with_no_server() {
    let (members, folder) = (pair(), Folder::default());
    members[1].world().put_pod(
        "shop",
        "web-b",
        Workload { has_sidecar: true, ..Workload::new(&[("app", "web")], 40, 10) },
    );
    let source: String =
        format!("--member-kubeconfig={}", folder.write("members", sim::kubeconfig(&members)));
    let with_totals: &str = "CLUSTER NAMESPACE NAME CPU(cores) MEMORY(bytes)\nb shop web-b 80m 20Mi\na shop web-a 60m 60Mi\n\n\
        CLUSTER PODS CPU(cores) MEMORY(bytes)\na 1 60m 60Mi\nb 1 80m 20Mi\n(total) 2 140m 80Mi";
    for (arguments, expected) in [
        ("pods -A -l app=web --sort-by=cpu", with_totals),
        (
            "pod -n shop web-b --containers --no-headers",
            "b web-b app 40m 10Mi\nb web-b sidecar 40m 10Mi",
        ),
        ("pods -n shop db-0 --no-headers", "a db-0 60m 60Mi\nb db-0 40m 40Mi"),
        ("nodes --cluster=b --no-headers", "b node-b 40m 40Mi 1% 0%"),
        (
            "nodes --by cluster --sort-by cpu --no-headers",
            "a 1 60m 4000m 1% 60Mi 16384Mi 0%\nb 1 40m 4000m 1% 40Mi 16384Mi 0%",
        ),
        (
            "pods -n shop -l app=db -o csv",
            "CLUSTER,NAME,CPU(millicores),MEMORY(MiB)\na,db-0,60,60\nb,db-0,40,40",
        ),
        ("pods", "No metrics found in namespace default."),
        ("pods -n shpo --by workload", "No metrics found in namespace shpo."),
        // Each pod requests 100m and 128Mi.
        (
            "pods -n shop --sort-by cpu-unused --no-headers",
            "b db-0 40m 40Mi 60m 88Mi\na db-0 60m 60Mi 40m 68Mi\na web-a 60m 60Mi 40m 68Mi\nb web-b 80m 20Mi 20m 108Mi",
        ),
        (
            "-A --by label:app --sort-by memory-unused --no-headers",
            "web 2 140m 200m 70% - - 80Mi 256Mi 31% - - 60m 176Mi\ndb 2 100m 200m 50% - - 100Mi 256Mi 39% - - 100m 156Mi",
        ),
        (
            "nodes --by label:example.com/pool --no-headers",
            "<none> 2 100m 8000m 1% 100Mi 32768Mi 0%",
        ),
    ] {
        assert_eq!(
            fleet_metrics(&format!("top {arguments} {source}")).await,
            (0, expected.to_owned())
        );
    }
    for (arguments, cause) in [
        ("--by label:", "label:KEY such as"),
        ("--by team", "label:KEY such as"),
        ("nodes --sort-by cpu-unused", "known for whole pods"),
        ("nodes --by workload", "only by cluster or by label"),
    ] {
        let (code, printed) = fleet_metrics(&format!("top {arguments} {source}")).await;
        assert!(code != 0 && printed.contains(cause), "{arguments}: {printed}");
    }
    let json: Value =
        serde_json::from_str(&fleet_metrics(&format!("top nodes -o json {source}")).await.1)
            .unwrap();
    assert_eq!(json["items"][1]["metadata"]["name"], "node-b");

    let yaml: String = fleet_metrics(&format!("top nodes -o yaml {source}")).await.1;
    assert!(yaml.contains("kind: NodeMetricsList") && yaml.contains("name: node-b"), "{yaml}");

    // `script` gives it a terminal.
    members[0].fail(Fault::Queued(std::time::Duration::from_millis(1_200)), Reach::Metrics);
    let slow: String = format!("top pods -A {source}");
    let on_terminal =
        run(Command::new("script").args(["-qec", &format!("{BINARY} {slow}"), "/dev/null"])).await;
    assert!(on_terminal.unwrap().contains("Waiting for the answer... "));
    assert!(!fleet_metrics(&slow).await.1.contains("Waiting"));
    members[0].recover();

    std::os::unix::fs::symlink(BINARY, folder.path("kubectl-fleet_metrics")).unwrap();
    let plugin = ["fleet-metrics", "top", "nodes", "--watch", "--interval=100ms", &source];
    let watching =
        Process::start(Command::new(tool("kubectl")).env("PATH", folder.path("")).args(plugin));
    watching.logs("node-b").await;
    members[1].world().put_node("node-b", Workload::new(&[], 777, 1));
    members[0].fail(Fault::Status(503), Reach::Metrics);
    watching.logs("777m").await;
    watching.logs("Warning: member a").await;
    assert!(fleet_metrics("completion bash").await.1.contains("--sort-by"));
}

#[tokio::test(flavor = "multi_thread")]
async fn clusters_and_top_work_where_only_the_image_was_changed() {
    let _turn = real_cluster_turn().await;
    let (control_plane, [a, b]) = (Cluster::karmada().await, pair());
    control_plane.join("a", &a.access()).await;
    control_plane.join("expired", &Access { token: Some("old".to_owned()), ..b.access() }).await;
    control_plane.join("resting", &b.access()).await;
    control_plane.set_ready("resting", "False").await;
    let server = Server::behind(&control_plane, "").await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    let alice: Access = control_plane.admin.with_token("token-of-alice").access;
    let as_alice: String = format!(
        "--kubeconfig={}",
        server.folder.write("alice", kubeconfig::render([("alice", &alice)]))
    );

    let (code, top) =
        fleet_metrics(&format!("top nodes --no-headers --kubeconfig={}", control_plane.kubeconfig))
            .await;
    assert!(
        code == 0
            && top.starts_with("Warning: member expired cannot be read (HTTP 401 Unauthorized), so it is left out; renew")
            && top.ends_with("a node-a 60m 60Mi 1% 0%"),
        "{top}"
    );
    let (code, refusal) = fleet_metrics(&format!("clusters {as_alice}")).await;
    assert!(code == 1 && refusal.contains("cannot list resource \"clusters\""), "{refusal}");
    control_plane
        .grant(
            "alice",
            "",
            json!({"apiGroups": ["metrics.k8s.io"], "resources": ["clusters"], "verbs": ["list"]}),
        )
        .await;
    eventually("alice may look", 0, async || {
        fleet_metrics(&format!("clusters {as_alice}")).await.0
    })
    .await;
    let (_, table) = fleet_metrics(&format!("clusters {as_alice}")).await;
    let rows: Vec<&str> = table.lines().collect();
    assert!(
        rows[1].starts_with("a karmada Ready 2 1 metrics,custom,external ")
            && rows[1].ends_with("ms direct"),
        "{table}"
    );
    assert!(
        rows[2].starts_with("expired karmada Failing - -")
            && rows[2].ends_with("renew its credentials"),
        "{table}"
    );
    assert_eq!(rows[3], "resting karmada NotReady - - - - - none not Ready: Probed");
}

#[tokio::test(flavor = "multi_thread")]
async fn our_metrics_alerts_and_dashboard_agree() {
    let members = pair();
    let server = Server::standalone(&members, "--max-age=10m").await;
    members[1].fail(Fault::Status(500), Reach::Metrics);
    for (path, expected) in
        [(WEB_PODS, "web-a=60m !"), (WEB_PODS, "web-a=60m !"), (WEB_HITS, "503")]
    {
        assert_eq!(server.brief(path).await, expected);
    }
    let scraper = Caller::new(Access {
        server: format!("http://127.0.0.1:{}", server.metrics_port),
        ..Access::default()
    });
    let exported: String = scraper.get("/metrics").await.text();
    for line in [
        r#"requests_total{route="resource",code="200"} 2"#,
        r#"request_duration_seconds_count{route="custom"} 1"#,
        r#"partial_answers_total{route="resource"} 2"#,
        r#"refused_answers_total{route="custom"} 1"#,
        r#"cache_lookups_total{result="hit"} 1"#,
        r#"member_up{member="a",inventory="kubeconfig"} 1"#,
        r#"member_up{member="b",inventory="kubeconfig"} 0"#,
    ] {
        assert!(exported.contains(&format!("\nfleet_metrics_{line}\n")), "{line}: {exported}");
    }
    assert_eq!(scraper.get(WEB_PODS).await.code, 404, "the open port serves nothing else");

    let input = std::fs::File::open(server.folder.write("exported", &exported)).unwrap();
    let checked =
        Command::new(tool("promtool")).args(["check", "metrics"]).stdin(input).output().unwrap();
    assert!(checked.status.success(), "{checked:?}");
    let (dashboard, alerts) = (
        include_str!("../../monitoring/dashboard.json"),
        include_str!("../../monitoring/alerts.yaml"),
    );
    let panels: Value = serde_json::from_str::<Value>(dashboard).unwrap()["panels"].take();
    let queries =
        panels.as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = queries.map(|query| json!({"alert": "Panel", "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "5m")}));
    let as_rules: String = server.folder.write(
        "panels",
        json!({"groups": [{"name": "panels", "rules": rules.collect::<Vec<Value>>()}]}).to_string(),
    );
    for arguments in [
        ["check", "rules", "monitoring/alerts.yaml"],
        ["test", "rules", "monitoring/alerts.test.yaml"],
        ["check", "rules", &as_rules],
    ] {
        run(Command::new(tool("promtool")).args(arguments)).await.unwrap();
    }
    let words = [dashboard, alerts]
        .into_iter()
        .flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    for name in words.filter(|word| word.starts_with("fleet_metrics_")) {
        assert!(
            exported.lines().any(|line| line.split(['{', ' ']).next() == Some(name)),
            "{name} is not exported"
        );
    }

    server.folder.write("members", sim::kubeconfig(&members[..1]));
    eventually("a departed member's series go", false, async || {
        scraper.get("/metrics").await.text().contains(r#"member="b""#)
    })
    .await;
}
