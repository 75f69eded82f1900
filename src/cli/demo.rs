//! `fleet-metrics demo`: simulated members behind the real server.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use super::flags::ServeFlags;
use super::serve::Signals;
use super::standalone;
use super::terminal::{say, table};
use crate::client::Client;
use crate::client::reply::Limits;
use crate::inventory::Inventory;
use crate::sim::SimMember;
use crate::sim::world::{Workload, World};

const OBJECT_METRIC: &str =
    "/apis/custom.metrics.k8s.io/v1beta2/namespaces/shop/services/web/requests_per_second";

#[derive(Clone, Debug, clap::Args)]
pub struct DemoFlags {
    /// Where to write the kubeconfig for kubectl
    #[arg(long, value_name = "FILE", default_value = "fleet-metrics.kubeconfig")]
    write_kubeconfig: PathBuf,
}

/// A small shop whose load grows with `size`.
fn shop(cluster: &str, size: u64) -> World {
    let mut world = World::default();
    world.put_node(
        &format!("{cluster}-node"),
        Workload::new(&[], 500 + 420 * size, 3_000 + 1_700 * size),
    );
    for replica in 1..=size {
        let pod = Workload::new(&[("app", "web")], 90 * size + 7 * replica, 120 + 11 * replica);
        world.put_pod(
            "shop",
            &format!("web-{cluster}-{replica}"),
            pod.with_metric("requests_per_second", 20),
        );
    }
    world.put_pod(
        "shop",
        "db-0",
        Workload::new(&[("app", "db")], 150 + 40 * size, 900 + 64 * size),
    );
    world.set_series("shop/services/web/requests_per_second", &[], 20 * size as i64);
    world.set_series("shop/queue_length", &[("queue", "orders")], 42);
    world
}

pub async fn run(flags: DemoFlags, mut serve: ServeFlags) -> anyhow::Result<()> {
    let signals = Signals::new()?;
    let sizes = [("asia", 1), ("europe", 3), ("us", 2)].into_iter();
    let members = sizes
        .map(|(name, size)| SimMember::start(name, shop(name, size), Duration::from_millis(20)));
    let members: Vec<SimMember> = members.collect::<anyhow::Result<_>>()?;
    let inventory = Inventory::fixed(
        "demo",
        members.iter().map(|member| (member.name.clone(), member.access())),
    );
    serve.serving.write_kubeconfig = flags.write_kubeconfig;
    let (server, access) = standalone::start(&serve, vec![inventory])?;
    server.fleet.until_ready().await;

    let client = Client::new(Ok(&access));
    let get = async |path: &str, accept: &str| {
        client.get(path, accept, Limits::CONTROL_PLANE).await?.json::<Value>().await
    };
    let pods: Value = get(
        "/apis/metrics.k8s.io/v1beta1/namespaces/shop/pods",
        "application/json;as=Table;g=meta.k8s.io;v=v1",
    )
    .await?;
    let texts = |cells: &Value| {
        cells
            .as_array()
            .into_iter()
            .flatten()
            .map(|cell| cell.as_str().unwrap_or_default().to_owned())
            .collect()
    };
    let mut rows: Vec<Vec<String>> =
        vec![["POD", "CPU", "MEMORY", "WINDOW", "CLUSTER"].map(str::to_owned).into()];
    rows.extend(pods["rows"].as_array().into_iter().flatten().map(|row| texts(&row["cells"])));
    say(format!(
        "{} simulated clusters answer as one at {}\n\n{}\n",
        members.len(),
        access.server,
        table(&rows)
    ));
    let merged: Value = get(OBJECT_METRIC, crate::client::JSON).await?;
    say(format!(
        "Service web, added over the clusters: {} requests a second\n",
        merged["items"][0]["value"].as_str().unwrap_or_default()
    ));
    let more =
        ["top pods -n shop -l fleet-metrics/cluster=europe", &format!("get --raw {OBJECT_METRIC}")];
    standalone::suggest_commands(&serve.serving.write_kubeconfig, &more);
    server.run_until_stopped(signals).await;
    Ok(())
}
