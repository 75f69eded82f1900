//! `fleet-metrics top`: `kubectl top` with clusters.

mod groups;
mod objects;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::Value;

use crate::cli::backend::{Backend, BackendFlags, in_members, no_server};
use crate::cli::output::naming::Names;
use crate::cli::output::sheet::Sheet;
use crate::model::duration::parse_duration;
use crate::model::query::Kind;
use crate::model::scope::Scope;
use crate::model::text::url_escaped;
use crate::query::merge::groups::{Group, Grouping};
use crate::server::CLUSTER_ANNOTATION;
use crate::server::startup::flags::ServeFlags;
use crate::server::startup::running::Signals;
use crate::terminal::{remark, say, say_json, say_safely, with_progress};
use objects::{Amounts, Layout, take_items};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Subject {
    #[value(alias = "pod", alias = "po")]
    Pods,
    #[value(alias = "node", alias = "no")]
    Nodes,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum SortKey {
    Cpu,
    Memory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum By {
    Cluster,
    Namespace,
    Workload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Output {
    /// The API's answer
    Json,
    /// The API's answer
    Yaml,
    /// The table, for a spreadsheet
    Csv,
    /// The table, with more columns
    Wide,
}

#[derive(Clone, Debug, Args)]
pub struct TopFlags {
    #[arg(default_value = "pods")]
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
    /// Add up each group, and compare it with requests and limits
    #[arg(long, value_name = "GROUP", conflicts_with = "containers")]
    by: Option<By>,
    /// The largest first
    #[arg(long, value_name = "RESOURCE")]
    sort_by: Option<SortKey>,
    /// Leave out the headers and the totals
    #[arg(long)]
    no_headers: bool,
    /// [default: a table]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Output>,
    /// Keep refreshing
    #[arg(short, long)]
    watch: bool,
    /// The pause between refreshes
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    interval: Duration,
    #[command(flatten)]
    backend: BackendFlags,
}

pub async fn run(flags: TopFlags, defaults: ServeFlags) -> anyhow::Result<()> {
    ensure!(flags.subject == Subject::Pods || !flags.containers, "--containers is for pods");
    ensure!(
        flags.subject == Subject::Pods || flags.by.is_none_or(|by| by == By::Cluster),
        "nodes can be grouped only by cluster"
    );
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
                crate::logging::fatal(&error);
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
        let is_fleet_wide: bool =
            self.all_namespaces || self.by == Some(By::Namespace) && self.namespace.is_none();
        let namespace: &str = self.namespace.as_deref().unwrap_or(&backend.default_namespace);
        let collection: String = match self.subject {
            Subject::Nodes => "nodes".to_owned(),
            Subject::Pods if is_fleet_wide => "pods".to_owned(),
            Subject::Pods => format!("namespaces/{}/pods", url_escaped(namespace)),
        };
        let fields: String = self.name.iter().map(|name| format!("metadata.name={name}")).collect();
        let path: String = format!(
            "/apis/metrics.k8s.io/v1beta1/{collection}?labelSelector={}&fieldSelector={}",
            url_escaped(self.selector.as_deref().unwrap_or_default()),
            url_escaped(&fields)
        );
        in_members(&path, &backend.picked)
    }

    fn kind(&self) -> Kind {
        if self.subject == Subject::Pods { Kind::Pod } else { Kind::Node }
    }

    async fn show(&self, backend: &Backend, path: &str) -> anyhow::Result<()> {
        let (grouping, name): (Grouping, &str) = match self.by {
            None => return self.show_objects(backend, path).await,
            Some(By::Cluster) => (Grouping::Cluster, "cluster"),
            Some(By::Namespace) => (Grouping::Namespace, "namespace"),
            Some(By::Workload) => (Grouping::Workload, "workload"),
        };
        let mut list: Value = backend.get(&format!("{path}&groupBy={name}")).await?;
        let mut groups: Vec<Group> = read_groups(&list)?;
        if let Some(resource) = self.sort_by {
            let usage =
                |it: &Group| groups::nanos([&it.cpu.usage, &it.memory.usage][resource as usize]);
            groups.sort_by_key(|group| std::cmp::Reverse(usage(group)));
        }
        if self.prints_answer() {
            list["items"] = serde_json::json!(groups);
            return self.print_answer(&list);
        }
        self.print_sheets(groups::sheet(self.kind(), grouping, &groups, &backend.names), None);
        Ok(())
    }

    fn prints_answer(&self) -> bool {
        matches!(self.output, Some(Output::Json | Output::Yaml))
    }

    fn print_answer(&self, list: &Value) -> anyhow::Result<()> {
        match self.output {
            Some(Output::Yaml) => say(serde_saphyr::to_string(list)?.trim_end()),
            _ => say_json(list),
        }
        Ok(())
    }

    fn print_sheets(&self, mut sheet: Sheet, totals: Option<Sheet>) {
        sheet.headers.retain(|_| !self.no_headers);
        match totals.filter(|_| !self.no_headers) {
            _ if self.output == Some(Output::Csv) => say(sheet.csv()),
            _ if sheet.rows.is_empty() => say_safely("No metrics found."),
            Some(totals) => say(format!("{}\n\n{}", sheet.table(), totals.table())),
            None => say(sheet.table()),
        }
    }

    async fn show_objects(&self, backend: &Backend, path: &str) -> anyhow::Result<()> {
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
        if self.prints_answer() {
            list["items"] = items.into_iter().map(|(_, item)| item).collect();
            return self.print_answer(&list);
        }
        let is_wide: bool = self.output == Some(Output::Wide);
        let mut specs: Vec<Group> = Vec::new();
        if (is_wide || self.subject == Subject::Nodes) && !items.is_empty() && !backend.is_foreign {
            let path: String = format!("{path}&groupBy=name");
            match with_progress("Reading the specs", backend.fetch_as(&path)).await {
                Ok(GroupList { items }) => specs = items,
                Err(error) => remark(&format!("Warning: only usage is shown: {error:#}")),
            }
        }
        let layout = Layout {
            kind: self.kind(),
            shows_namespace: self.all_namespaces && self.subject == Subject::Pods,
            containers: self.containers,
            is_wide,
            names: &backend.names,
            specs: &specs,
        };
        self.print_sheets(layout.objects(&items), Some(layout.totals(&items)));
        Ok(())
    }
}

#[derive(Deserialize)]
struct GroupList {
    items: Vec<Group>,
}

fn read_groups(list: &Value) -> anyhow::Result<Vec<Group>> {
    ensure!(
        list["kind"] == "UsageGroupList",
        "the server is too old to group, or not fleet-metrics"
    );
    Vec::deserialize(&list["items"]).context("the answer is malformed")
}

/// The pods of a list, as `top pods -A` shows them.
pub fn overview(mut list: Value) -> anyhow::Result<String> {
    let layout = Layout {
        kind: Kind::Pod,
        shows_namespace: true,
        containers: false,
        is_wide: false,
        names: &Names::unknown(),
        specs: &[],
    };
    Ok(layout.objects(&take_items(&mut list)?).table())
}
