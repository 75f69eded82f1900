//! The config file's rules and namesake settings.

use fleet_metrics::sim::world::Workload;
use fleet_metrics::sim::{self, Fault, Reach};

use crate::harness::process::Folder;
use crate::harness::server::Server;
use crate::harness::{CUSTOM, METRICS, WEB_HITS, pair};

#[tokio::test(flavor = "multi_thread")]
async fn the_config_file_changes_merging_while_running() {
    let (members, folder) = (pair(), Folder::default());
    members.iter().for_each(|member| member.world().put_node("twin", Workload::new(&[], 400, 0)));
    folder.write("members", sim::kubeconfig(&members));
    folder.write("config", "apiVersion: fleet-metrics/v1\n");
    let server = Server::standalone_in(folder, "--config=config --max-age=0 --max-stale=0").await;
    let configure = |body: &str| {
        server.folder.write("config", format!("apiVersion: fleet-metrics/v1\n{body}\n"))
    };
    let (db, named) = (
        format!("{METRICS}/pods?labelSelector=app%3Ddb"),
        format!("{METRICS}/namespaces/shop/pods/db-0"),
    );

    for (word, expected) in [("mean", "web=50"), ("MAX", "web=60"), ("min", "web=40")] {
        configure(&format!(
            "rules:\n- {{metric: 'hi*', merge: {word}}}\n- {{metric: '*', merge: sum}}"
        ));
        server.settles(WEB_HITS, expected).await;
    }
    assert_eq!(server.brief(&format!("{CUSTOM}/namespaces/shop/pods/db-0/qps")).await, "db-0=100");
    configure("rules:\n- metric: hits\n  merge: most");
    server.process.logs("line 4").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=40");

    configure("namesakes: {pods: mean}");
    server.settles(&db, "db-0=50m").await;
    assert_eq!(server.brief(&named).await, "db-0=50m");
    configure("namesakes: {pods: qualify, nodes: qualify}");
    server.settles(&format!("{METRICS}/pods"), "db-0.a=60m db-0.b=40m web-a=60m web-b=40m").await;
    assert_eq!(
        [server.brief(&named).await, server.brief(&format!("{named}.b")).await],
        ["409", "db-0.b=40m"]
    );
    assert!(server.kubectl("top nodes").await.unwrap().contains("twin.b 400m 10%"));

    members[1].fail(Fault::Status(500), Reach::Metrics);
    assert_eq!(server.brief(WEB_HITS).await, "web=100 !");
    configure("rules: [{metric: hits, refuseAfter: 1s}]");
    server.settles(WEB_HITS, "503").await;
    configure("rules: [{metric: hits, allowPartial: true}]");
    server.settles(WEB_HITS, "web=60 !").await;
}
