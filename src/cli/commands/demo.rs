//! `fleet-metrics demo`: simulated members and autoscalers around the real server.

mod control_plane;
mod outage;
mod picture;
mod scaler;
mod shop;

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;

use crate::agent::Agent;
use crate::agent::allowlist::Allowlist;
use crate::client::Client;
use crate::client::access::Access;
use crate::inventory::Inventory;
use crate::server::startup::flags::ServeFlags;
use crate::server::startup::running::Signals;
use crate::server::startup::standalone;
use crate::terminal::{say, shell_word};
use control_plane::{SimControlPlane, SimObjects};
use shop::{AGENT_MEMBER, SCRAPED_MEMBER, Shop};

/// Each stands for one sync period of the autoscalers.
const TICK: Duration = Duration::from_secs(1);
/// A rate needs two scrapes, and the first starts with the first question.
const WARM_UP_TICKS: u32 = 3;

#[derive(Clone, Debug, clap::Args)]
pub struct DemoFlags {
    /// Play the loss of a member in about a minute, and draw what the autoscaler does
    #[arg(long, conflicts_with = "write_kubeconfig")]
    outage: bool,
    /// Where to write the kubeconfig for kubectl
    #[arg(long, value_name = "FILE", default_value = "fleet-metrics.kubeconfig")]
    write_kubeconfig: PathBuf,
}

pub async fn run(flags: DemoFlags, mut serve: ServeFlags) -> anyhow::Result<()> {
    // Simulated time runs faster than the cache's clock.
    serve.members.max_age = Duration::ZERO;
    if flags.outage {
        return outage::play(serve).await;
    }
    let (signals, mut shop, documents) = (Signals::new()?, Shop::open()?, SimObjects::default());
    let options = &mut serve.members;
    (options.accept_agents, options.scrape_kubelets, options.scrape_pods) = (true, true, true);
    options.scrape_interval = TICK;
    let listed = shop.members.iter().map(|member| {
        let access: Option<Access> = (member.name != AGENT_MEMBER).then(|| member.access());
        (member.name.clone(), access.ok_or_else(|| "it has no address".to_owned()))
    });
    let front = |app| SimControlPlane { app, documents: documents.clone() };
    let (server, access) =
        standalone::start(&serve, vec![Inventory::fixed("demo", listed)], front)?;
    let plain =
        shop.members.iter().filter(|it| ![AGENT_MEMBER, SCRAPED_MEMBER].contains(&&*it.name));
    let contexts: Vec<(&str, Access)> = plain.map(|it| (it.name.as_str(), it.access())).collect();
    standalone::write_kubeconfig(&flags.write_kubeconfig, &access, &contexts)?;
    server.fleet.clusters.until_ready().await;
    for member in shop.members.iter().filter(|it| it.name == AGENT_MEMBER) {
        let (server, own) = (watch::channel(access.clone()).1, watch::channel(member.access()).1);
        let allowlist = Allowlist::default();
        tokio::spawn(Agent { name: member.name.clone(), server, member: own, allowlist }.run());
    }
    let client = Client::new(Ok(&access));
    let play = async {
        for tick in 0.. {
            // The first pause lets the agent connect.
            tokio::time::sleep(TICK).await;
            shop.step(tick, &client).await;
            *documents.lock() = control_plane::documents(&shop.services);
            if tick == WARM_UP_TICKS {
                introduce(&access.server, &flags);
            }
        }
    };
    tokio::select! {
        () = play => {}
        () = server.run_until_stopped(signals) => {}
    }
    Ok(())
}

fn introduce(address: &str, flags: &DemoFlags) {
    say(format!(
        "Four simulated clusters answer as one at {address}.

  europe, us   have metrics-server and a metrics adapter
  {AGENT_MEMBER}         is behind a firewall, so its agent connects to the server
  {SCRAPED_MEMBER}         has no metrics API, so its kubelet and its pods are scraped

The load rises and falls every two minutes, and three simulated autoscalers follow it.
"
    ));
    // After `cargo run` the program is not on the path.
    let program: String =
        shell_word(&std::env::args_os().next().map(PathBuf::from).unwrap_or_default());
    let commands: [String; 7] = [
        "kubectl top pods -n shop".to_owned(),
        format!("{program} autoscalers -A"),
        format!("{program} explain hpa/web -n shop"),
        format!("{program} top -A --by workload --sort-by cpu-unused"),
        format!("{program} top -A --by label:team"),
        format!("{program} metrics"),
        format!("{program} clusters"),
    ];
    standalone::suggest_commands(&flags.write_kubeconfig, &commands);
}
