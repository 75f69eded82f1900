//! `fleet-metrics top`: `kubectl top` with clusters.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use serde_json::Value;

use super::backend::{Backend, BackendFlags, no_server};
use super::flags::ServeFlags;
use super::naming::Names;
use super::running::Signals;
use super::terminal::{say, say_json, say_safely, table};
use crate::client::objects::{name_of, text_at};
use crate::model::duration::parse_duration;
use crate::model::quantity::Quantity;
use crate::model::scope::Scope;
use crate::model::selector::CLUSTER_KEY;
use crate::model::text::url_escaped;
use crate::server::CLUSTER_ANNOTATION;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Subject {
    #[value(alias = "pod", alias = "po")]
    Pods,
    #[value(alias = "node", alias = "no")]
    Nodes,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Resource {
    Cpu,
    Memory,
}

#[derive(Clone, Debug, Args)]
pub struct TopFlags {
    subject: Subject,
    /// Only the pods or nodes of this name
    name: Option<String>,
    /// [default: the context's]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// The pods of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// A label selector
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// A row for each container
    #[arg(long)]
    containers: bool,
    /// The largest first
    #[arg(long, value_name = "RESOURCE")]
    sort_by: Option<Resource>,
    /// Leave out the headers and the totals
    #[arg(long)]
    no_headers: bool,
    /// Print the API's answer instead of a table
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    /// Keep refreshing
    #[arg(short, long)]
    watch: bool,
    /// The pause between refreshes
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    interval: Duration,
    #[command(flatten)]
    backend: BackendFlags,
}

/// CPU and memory, in billionths.
type Amounts = [i128; 2];

pub async fn run(flags: TopFlags, defaults: ServeFlags) -> anyhow::Result<()> {
    ensure!(flags.subject == Subject::Pods || !flags.containers, "--containers is for pods");
    let backend: Backend =
        flags.backend.open(defaults, Scope { is_lazy: true, ..Scope::default() }).await?;
    let path: String = flags.path(&backend);
    if !flags.watch {
        return flags.show(&backend, &path).await;
    }
    let mut signals = Signals::new()?;
    let refresh = async {
        // An empty line fails once the reader of a pipe has gone.
        while std::io::Write::write_all(
            &mut std::io::stdout(),
            if std::io::stdout().is_terminal() { b"\x1b[H\x1b[2J\n" } else { b"\n" },
        )
        .is_ok()
        {
            if let Err(error) = flags.show(&backend, &path).await {
                super::logging::fatal(&error);
            }
            tokio::time::sleep(flags.interval.max(Duration::from_millis(100))).await;
        }
    };
    tokio::select! {
        () = refresh => {}
        () = signals.next() => {}
    }
    Ok(())
}

impl TopFlags {
    fn path(&self, backend: &Backend) -> String {
        let namespace: &str = self.namespace.as_deref().unwrap_or(&backend.default_namespace);
        let collection: String = match self.subject {
            Subject::Nodes => "nodes".to_owned(),
            Subject::Pods if self.all_namespaces => "pods".to_owned(),
            Subject::Pods => format!("namespaces/{}/pods", url_escaped(namespace)),
        };
        let clusters = (!backend.picked.is_empty())
            .then(|| format!("{CLUSTER_KEY} in ({})", backend.picked.join(",")));
        let labels: Vec<String> = self
            .selector
            .clone()
            .into_iter()
            .chain(clusters)
            .filter(|terms| !terms.is_empty())
            .collect();
        let fields: String = self.name.iter().map(|name| format!("metadata.name={name}")).collect();
        format!(
            "/apis/metrics.k8s.io/v1beta1/{collection}?labelSelector={}&fieldSelector={}",
            url_escaped(&labels.join(",")),
            url_escaped(&fields)
        )
    }

    async fn show(&self, backend: &Backend, path: &str) -> anyhow::Result<()> {
        let mut list: Value = backend.get(path).await?;
        let mut items: Vec<(Amounts, Value)> = take_items(&mut list)?;
        // karmada-metrics-adapter names its clusters as we do. A single cluster's metrics-server does not.
        if backend.is_foreign
            && !items
                .iter()
                .any(|(_, item)| item["metadata"]["annotations"][CLUSTER_ANNOTATION].is_string())
        {
            return Err(no_server("its metrics API is something else"));
        }
        ensure!(
            self.name.is_none() || !items.is_empty(),
            "no member has metrics for {:?}",
            self.name.as_deref().unwrap_or_default()
        );
        if let Some(resource) = self.sort_by {
            items.sort_by_key(|(amounts, _)| std::cmp::Reverse(amounts[resource as usize]));
        }
        if self.output.is_some() {
            list["items"] = items.into_iter().map(|(_, item)| item).collect();
            say_json(&list);
        } else if items.is_empty() {
            say_safely("No metrics found.");
        } else {
            let shows_namespace: bool = self.all_namespaces && self.subject == Subject::Pods;
            say(Layout {
                subject: self.subject,
                shows_namespace,
                containers: self.containers,
                no_headers: self.no_headers,
            }
            .tables(&items, &backend.names));
        }
        Ok(())
    }
}

/// Each item of a list, with its total usage.
fn take_items(list: &mut Value) -> anyhow::Result<Vec<(Amounts, Value)>> {
    let with_total = |item: Value| {
        let parts: Vec<(&str, Amounts)> = parts(&item)
            .with_context(|| format!("the usage of {} is malformed", name_of(&item)))?;
        Ok((parts.iter().fold([0; 2], |sum, (_, amounts)| add(sum, *amounts)), item))
    };
    list["items"]
        .as_array_mut()
        .map(std::mem::take)
        .unwrap_or_default()
        .into_iter()
        .map(with_total)
        .collect()
}

/// What `top pods -A` prints for this list.
pub fn overview(mut list: Value) -> anyhow::Result<String> {
    Ok(Layout {
        subject: Subject::Pods,
        shows_namespace: true,
        containers: false,
        no_headers: false,
    }
    .tables(&take_items(&mut list)?, &Names::unknown()))
}

struct Layout {
    subject: Subject,
    shows_namespace: bool,
    containers: bool,
    no_headers: bool,
}

impl Layout {
    fn tables(&self, items: &[(Amounts, Value)], names: &Names) -> String {
        let row = |[cluster, namespace, name, container]: [&str; 4], usage: [String; 2]| {
            let cells = [
                Some(cluster),
                self.shows_namespace.then_some(namespace),
                Some(name),
                self.containers.then_some(container),
            ];
            cells.into_iter().flatten().map(str::to_owned).chain(usage).collect::<Vec<String>>()
        };
        let usage_headers = || ["CPU(cores)", "MEMORY(bytes)"].map(str::to_owned);
        let mut rows: Vec<Vec<String>> = vec![row(
            ["CLUSTER", "NAMESPACE", if self.containers { "POD" } else { "NAME" }, "NAME"],
            usage_headers(),
        )];
        let mut totals: BTreeMap<&str, (usize, Amounts)> = BTreeMap::new();
        for (amounts, item) in items {
            let cluster: &str = item["metadata"]["annotations"][CLUSTER_ANNOTATION]
                .as_str()
                .map_or("<unknown>", |member| names.shown(member));
            let (count, total) = totals.entry(cluster).or_default();
            (*count, *total) = (*count + 1, add(*total, *amounts));
            for (container, amounts) in
                if self.containers { parts(item).unwrap_or_default() } else { vec![("", *amounts)] }
            {
                rows.push(row(
                    [cluster, text_at(item, "/metadata/namespace"), name_of(item), container],
                    cells(amounts),
                ));
            }
        }
        if self.no_headers {
            return table(&rows[1..]);
        }
        let whole = totals
            .values()
            .fold((0, [0; 2]), |(count, sum), (more, amounts)| (count + more, add(sum, *amounts)));
        let total_row = |(name, (count, amounts)): (&str, (usize, Amounts))| {
            [[name.to_owned(), count.to_string()], cells(amounts)].concat()
        };
        let counted: &str = if self.subject == Subject::Pods { "PODS" } else { "NODES" };
        let mut summary: Vec<Vec<String>> =
            vec![[["CLUSTER", counted].map(str::to_owned), usage_headers()].concat()];
        summary.extend(totals.into_iter().chain([("(total)", whole)]).map(total_row));
        format!("{}\n\n{}", table(&rows), table(&summary))
    }
}

/// The usage of each container, or of a node as a whole.
fn parts(item: &Value) -> Option<Vec<(&str, Amounts)>> {
    let amount = |part: &Value, resource: &str| {
        part["usage"][resource].as_str().unwrap_or("0").parse().ok().map(Quantity::nanos)
    };
    let parts: &[Value] =
        item["containers"].as_array().map_or(std::slice::from_ref(item), Vec::as_slice);
    parts
        .iter()
        .map(|part| Some((text_at(part, "/name"), [amount(part, "cpu")?, amount(part, "memory")?])))
        .collect()
}

fn add(a: Amounts, b: Amounts) -> Amounts {
    [a[0].saturating_add(b[0]), a[1].saturating_add(b[1])]
}

/// Rounds as kubectl does: CPU up to a millicore, and memory down to a mebibyte.
fn cells([cpu, memory]: Amounts) -> [String; 2] {
    [
        format!("{}m", cpu.saturating_add(999_999) / 1_000_000),
        format!("{}Mi", memory / 1_000_000_000 / (1 << 20)),
    ]
}
