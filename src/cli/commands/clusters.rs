//! `fleet-metrics clusters`: each member's state, and why it is absent or failing.

use anyhow::Context;
use serde::Deserialize;

use crate::cli::backend::{BackendFlags, CLUSTERS};
use crate::cli::output::naming::Names;
use crate::cluster::status::{ClusterReport, FleetReport};
use crate::model::scope::Scope;
use crate::server::startup::flags::ServeFlags;
use crate::terminal::{say, say_json, say_safely, table};

#[derive(Clone, Debug, clap::Args)]
pub struct ClustersFlags {
    /// Print the API's answer instead of a table
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    backend: BackendFlags,
}

pub async fn run(flags: ClustersFlags, defaults: ServeFlags) -> anyhow::Result<()> {
    let backend = flags.backend.open(defaults, Scope::default()).await?;
    let mut answer = backend.get(CLUSTERS).await?;
    if let Some(items) = answer["items"].as_array_mut().filter(|_| !backend.picked.is_empty()) {
        items.retain(|item| backend.picked.iter().any(|name| item["name"] == **name));
    }
    if flags.output.is_some() {
        say_json(&answer);
        return Ok(());
    }
    let report =
        FleetReport::deserialize(&answer).context("the answer is not a list of clusters")?;
    let headers = [
        "NAME",
        "INVENTORY",
        "STATE",
        "PODS",
        "NODES",
        "APIS",
        "DATA AGE",
        "LATENCY",
        "ROUTE",
        "REASON",
    ]
    .map(str::to_owned)
    .into();
    say(table(
        &[headers]
            .into_iter()
            .chain(report.items.into_iter().map(|cluster| row(cluster, &backend.names)))
            .collect::<Vec<Vec<String>>>(),
    ));
    for inventory in report.inventories {
        inventory
            .problem
            .into_iter()
            .for_each(|problem| say_safely(&format!("Inventory {}: {problem}", inventory.name)));
    }
    if let Some(problem) = &report.config_problem {
        say_safely(&format!(
            "The config file was refused, and the last good one is used: {problem}"
        ));
    }
    if let Some(problem) = report.checkpoint.and_then(|it| it.problem) {
        say_safely(&format!("Checkpoint: {problem}"));
    }
    Ok(())
}

fn row(cluster: ClusterReport, names: &Names) -> Vec<String> {
    let apis: Vec<String> = cluster.apis.iter().map(|api| short_name(api)).collect();
    let cells: [Option<String>; 9] = [
        Some(names.shown(&cluster.name).to_owned()),
        Some(cluster.inventory),
        Some(format!("{:?}", cluster.state)),
        cluster.pods.map(|count| count.to_string()),
        cluster.nodes.map(|count| count.to_string()),
        (!apis.is_empty()).then(|| apis.join(",")),
        cluster.data_age_seconds.map(|age| format!("{age:.0}s")),
        cluster.latency_seconds.map(|latency| format!("{:.0}ms", latency * 1000.0)),
        Some(cluster.route).filter(|route| !route.is_empty()),
    ];
    cells
        .into_iter()
        .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
        .chain(cluster.reason)
        .collect()
}

/// `metrics.k8s.io/v1beta1` becomes `metrics`, and `custom.metrics.k8s.io/scraped` `custom(scraped)`.
fn short_name(api: &str) -> String {
    let group: &str = api.split('.').next().unwrap_or_default();
    match api.rsplit_once('/').filter(|(_, source)| !source.starts_with("v1")) {
        Some((_, source)) => format!("{group}({source})"),
        None => group.to_owned(),
    }
}
