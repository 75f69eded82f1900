//! `fleet-metrics demo`: simulated members behind the real server.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;

use super::top;
use crate::agent::Agent;
use crate::agent::allowlist::Allowlist;
use crate::client::reply::Limits;
use crate::client::{Client, JSON};
use crate::inventory::Inventory;
use crate::server::startup::flags::ServeFlags;
use crate::server::startup::running::Signals;
use crate::server::startup::standalone;
use crate::sim::SimMember;
use crate::sim::world::{Workload, World};
use crate::terminal::{say, shell_word};

const PODS: &str = "/apis/metrics.k8s.io/v1beta1/pods";
const OBJECT_METRIC: &str =
    "/apis/custom.metrics.k8s.io/v1beta2/namespaces/shop/services/web/requests_per_second";

/// It has no metrics API, so its kubelet and its pods are scraped.
const BARE_MEMBER: &str = "edge";
/// The server never learns its address.
const HIDDEN_MEMBER: &str = "asia";
const POD_METRIC: &str =
    "/apis/custom.metrics.k8s.io/v1beta2/namespaces/shop/pods/*/requests_per_second";

#[derive(Clone, Debug, clap::Args)]
pub struct DemoFlags {
    /// Where to write the kubeconfig for kubectl
    #[arg(long, value_name = "FILE", default_value = "fleet-metrics.kubeconfig")]
    write_kubeconfig: PathBuf,
}

/// A small shop whose load grows with `size`.
fn shop(cluster: &str, size: u64) -> World {
    let (mut world, node) = (World::default(), format!("{cluster}-node"));
    if cluster == BARE_MEMBER {
        world.apis.clear();
    }
    world.put_node(&node, Workload::new(&[], 500 + 420 * size, 3_000 + 1_700 * size));
    for replica in 1..=size {
        let pod = Workload::new(&[("app", "web")], 90 * size + 7 * replica, 120 + 11 * replica);
        world.put_pod(
            "shop",
            &format!("web-{cluster}-{replica}"),
            pod.with_metric("requests_per_second", 20).on(&node),
        );
    }
    world.put_pod(
        "shop",
        "db-0",
        Workload::new(&[("app", "db")], 150 + 40 * size, 900 + 64 * size).on(&node),
    );
    world.set_series("shop/services/web/requests_per_second", &[], 20 * size as i64);
    world.set_series("shop/queue_length", &[("queue", "orders")], 42);
    world
}

pub async fn run(flags: DemoFlags, mut serve: ServeFlags) -> anyhow::Result<()> {
    let signals = Signals::new()?;
    let sizes = [("asia", 1), (BARE_MEMBER, 1), ("europe", 3), ("us", 2)].into_iter();
    let members = sizes
        .map(|(name, size)| SimMember::start(name, shop(name, size), Duration::from_millis(20)));
    let members: Vec<SimMember> = members.collect::<anyhow::Result<_>>()?;
    let (hidden, dialled): (Vec<&SimMember>, Vec<&SimMember>) =
        members.iter().partition(|member| member.name == HIDDEN_MEMBER);
    let no_address = (HIDDEN_MEMBER.to_owned(), Err("it has no address".to_owned()));
    let listed = dialled.iter().map(|member| (member.name.clone(), Ok(member.access())));
    let inventory = Inventory::fixed("demo", listed.chain([no_address]));
    serve.members.accept_agents = true;
    serve.serving.write_kubeconfig = flags.write_kubeconfig;
    let scraping = &mut serve.members;
    (scraping.scrape_kubelets, scraping.scrape_pods) = (true, true);
    // Short, so that the first rates are there at once.
    (scraping.scrape_interval, scraping.max_age) = (Duration::from_secs(1), Duration::from_secs(1));
    let (server, access) = standalone::start(&serve, vec![inventory])?;
    server.fleet.clusters.until_ready().await;

    for member in hidden {
        let (server, own) = (watch::channel(access.clone()).1, watch::channel(member.access()).1);
        let allowlist = Allowlist::default();
        tokio::spawn(Agent { name: member.name.clone(), server, member: own, allowlist }.run());
    }
    let client = Client::new(Ok(&access));
    let get = async |path: &str| {
        client.get(path, JSON, Limits::CONTROL_PLANE).await?.json::<Value>().await
    };
    // A rate needs two scrapes, and the first starts with the first question.
    let _ = tokio::join!(get(PODS), get(POD_METRIC));
    tokio::time::sleep(Duration::from_millis(2_500)).await;
    let usage: String = top::overview(get(PODS).await?)?;
    say(format!("{} simulated clusters answer as one at {}.", members.len(), access.server));
    say(format!("{HIDDEN_MEMBER} cannot be dialled; its agent connects to the server."));
    say(format!(
        "{BARE_MEMBER} has no metrics API; its kubelet and its pods are scraped.\n\n{usage}\n"
    ));
    let merged: Value = get(OBJECT_METRIC).await?;
    say(format!(
        "Service web, added over the clusters: {} requests a second\n",
        merged["items"][0]["value"].as_str().unwrap_or_default()
    ));
    // After `cargo run` the program is not on the path.
    let program: String =
        shell_word(&std::env::args_os().next().map(PathBuf::from).unwrap_or_default());
    let more = [
        "kubectl top pods -n shop -l fleet-metrics/cluster=europe".to_owned(),
        format!("kubectl get --raw '{POD_METRIC}'"),
        format!("{program} explain {OBJECT_METRIC}"),
        format!("{program} top -A --by cluster"),
    ];
    standalone::suggest_commands(&serve.serving.write_kubeconfig, &more);
    server.run_until_stopped(signals).await;
    Ok(())
}
