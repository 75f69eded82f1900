//! `fleet-metrics metrics`: which custom and external metrics exist, where, and under which rule.

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::cli::backend::{Backend, BackendFlags, CLUSTERS};
use crate::cli::output::sheet::{Cell, Sheet};
use crate::model::scope::Scope;
use crate::query::catalog::{Catalog, Metric};
use crate::query::warnings::{SEE_CLUSTERS, name_members};
use crate::server::startup::flags::ServeFlags;
use crate::terminal::{remark, say, say_json, say_safely};

const SHOWN_MEMBERS: usize = 6;

#[derive(Clone, Debug, clap::Args)]
pub struct MetricsFlags {
    /// Show only the metrics whose names contain this text
    text: Option<String>,
    /// Print JSON, with every member, instead of a table
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    backend: BackendFlags,
}

pub async fn read_catalog(backend: &Backend) -> anyhow::Result<Catalog> {
    let answer: Value = backend.get(&format!("{CLUSTERS}?view=metrics")).await?;
    ensure!(answer["kind"] == "MetricList", "the server is too old to list its metrics");
    Catalog::deserialize(&answer).context("the answer is malformed")
}

pub async fn run(flags: MetricsFlags, defaults: ServeFlags) -> anyhow::Result<()> {
    let backend = flags.backend.open(defaults, Scope { is_lazy: true, ..Scope::default() }).await?;
    let mut catalog: Catalog = read_catalog(&backend).await?;
    let (text, is_picked) = (flags.text.unwrap_or_default().to_lowercase(), |member: &String| {
        backend.picked.is_empty() || backend.picked.contains(member)
    });
    catalog.unreached.retain(is_picked);
    catalog.items.retain_mut(|metric| {
        metric.members.retain(is_picked);
        !metric.members.is_empty() && metric.name.to_lowercase().contains(&text)
    });
    if flags.output.is_some() {
        say_json(&serde_json::json!(catalog));
        return Ok(());
    }
    if !catalog.unreached.is_empty() {
        remark(&format!(
            "Warning: the metrics of {} cannot be listed, so they are left out; {SEE_CLUSTERS}",
            name_members(&catalog.unreached)
        ));
    }
    let row = |Metric { name, resource, members, rule, merge }: &Metric| {
        let mut shown: Vec<String> = members
            .iter()
            .take(SHOWN_MEMBERS)
            .map(|it| backend.names.shown(it).to_owned())
            .collect();
        shown.extend(
            (members.len() > SHOWN_MEMBERS).then(|| format!("+{}", members.len() - SHOWN_MEMBERS)),
        );
        let (resource, rule) =
            (resource.as_deref().unwrap_or("(external)"), rule.as_deref().unwrap_or(""));
        [name, resource, merge, rule, &shown.join(",")].map(Cell::text).into()
    };
    let headers: Vec<&str> = vec!["NAME", "OF", "MERGE", "RULE", "MEMBERS"];
    say(match catalog.items.is_empty() {
        true => "No metrics found.".to_owned(),
        false => Sheet { headers, rows: catalog.items.iter().map(row).collect() }.table(),
    });
    for rule in catalog.unused_rules {
        say_safely(&format!("Unused rule {:?}: {}.", rule.metric, rule.reason));
    }
    Ok(())
}
