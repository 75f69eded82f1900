//! `fleet-metrics top`: `kubectl top` with clusters.

mod groups;
mod objects;

use std::cmp::Reverse;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::Value;

use crate::cli::backend::{Backend, BackendFlags, in_members, no_server};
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum SortKey {
    Cpu,
    Memory,
    CpuUnused,
    MemoryUnused,
}

impl SortKey {
    fn is_unused(self) -> bool {
        matches!(self, Self::CpuUnused | Self::MemoryUnused)
    }

    /// `group` has the requests, where they are known.
    fn amount(self, [cpu, memory]: Amounts, group: Option<&Group>) -> Option<i128> {
        match self {
            Self::Cpu => Some(cpu),
            Self::Memory => Some(memory),
            Self::CpuUnused => group?.cpu.unused.as_deref().map(groups::nanos),
            Self::MemoryUnused => group?.memory.unused.as_deref().map(groups::nanos),
        }
    }
}

/// A value of `--by`, with its spelling.
#[derive(Clone, Debug)]
struct By(Grouping, String);

fn parse_by(text: &str) -> Result<By, &'static str> {
    let grouping: Option<Grouping> = Grouping::parse(text).filter(|it| *it != Grouping::Name);
    let expected: &str = "expected cluster, namespace, workload, or label:KEY such as label:team";
    Ok(By(grouping.ok_or(expected)?, text.to_owned()))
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
    /// What to show
    #[arg(default_value = "pods")]
    subject: Subject,
    /// Show only the pods or nodes of this name
    name: Option<String>,
    /// The namespace of the pods [default: that of the current context]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// Show the pods of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Show only what matches this label selector
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Show a row for each container
    #[arg(long)]
    containers: bool,
    /// Add up usage by cluster, namespace, workload or label:KEY, and compare it with requests and limits
    #[arg(long, value_name = "GROUP", conflicts_with = "containers", value_parser = parse_by)]
    by: Option<By>,
    /// Sort by usage, or by what is requested and unused, with the largest first
    #[arg(long, value_name = "RESOURCE")]
    sort_by: Option<SortKey>,
    /// Leave out the headers and the totals
    #[arg(long)]
    no_headers: bool,
    /// The output format [default: a table]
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
        flags.by.as_ref().is_none_or(|by| by.0.applies_to(flags.kind())),
        "nodes can be grouped only by cluster or by label:KEY"
    );
    ensure!(
        !flags.sorts_by_unused() || flags.subject == Subject::Pods && !flags.containers,
        "what is unused is known for whole pods, and not for nodes or --containers"
    );
    let backend: Backend =
        flags.backend.open(defaults, Scope { is_lazy: true, ..Scope::default() }).await?;
    if flags.sorts_by_unused() && backend.is_foreign {
        return Err(no_server("its metrics API cannot tell what is unused"));
    }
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
    fn sorts_by_unused(&self) -> bool {
        self.sort_by.is_some_and(SortKey::is_unused)
    }

    /// `None` for nodes, and for the pods of every namespace.
    fn namespace<'a>(&'a self, backend: &'a Backend) -> Option<&'a str> {
        let is_by_namespace: bool = matches!(self.by, Some(By(Grouping::Namespace, _)));
        let is_fleet_wide: bool =
            self.all_namespaces || is_by_namespace && self.namespace.is_none();
        (self.subject == Subject::Pods && !is_fleet_wide)
            .then(|| self.namespace.as_deref().unwrap_or(&backend.default_namespace))
    }

    fn path(&self, backend: &Backend) -> String {
        let collection: String = match self.namespace(backend) {
            Some(namespace) => format!("namespaces/{}/pods", url_escaped(namespace)),
            None => self.kind().resource().to_owned(),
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
        let Some(By(grouping, name)) = &self.by else {
            return self.show_objects(backend, path).await;
        };
        let mut list: Value = backend.get(&format!("{path}&groupBy={}", url_escaped(name))).await?;
        let mut groups: Vec<Group> = read_groups(&list)?;
        if let Some(key) = self.sort_by {
            let usage = |it: &Group| [&it.cpu.usage, &it.memory.usage].map(|it| groups::nanos(it));
            groups.sort_by_cached_key(|group| Reverse(key.amount(usage(group), Some(group))));
        }
        if self.prints_answer() {
            list["items"] = serde_json::json!(groups);
            return self.print_answer(&list);
        }
        self.print_sheets(
            backend,
            groups::sheet(self.kind(), grouping, &groups, &backend.names),
            None,
        );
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

    fn print_sheets(&self, backend: &Backend, mut sheet: Sheet, totals: Option<Sheet>) {
        sheet.headers.retain(|_| !self.no_headers);
        match totals.filter(|_| !self.no_headers) {
            _ if self.output == Some(Output::Csv) => say(sheet.csv()),
            _ if sheet.rows.is_empty() => match self.namespace(backend) {
                Some(namespace) => {
                    say_safely(&format!("No metrics found in namespace {namespace}."))
                }
                None => say_safely("No metrics found."),
            },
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
        let is_wide: bool = self.output == Some(Output::Wide);
        let shows_specs: bool =
            !self.prints_answer() && (is_wide || self.subject == Subject::Nodes);
        let mut specs: Vec<Group> = Vec::new();
        if (shows_specs || self.sorts_by_unused()) && !items.is_empty() && !backend.is_foreign {
            let path: String = format!("{path}&groupBy=name");
            match with_progress("Reading the specs", backend.fetch_as(&path)).await {
                Ok(GroupList { items }) => specs = items,
                Err(error) if self.sorts_by_unused() => {
                    return Err(error.context("cannot read the pods' requests"));
                }
                Err(error) => remark(&format!(
                    "Warning: the specs cannot be read ({error:#}), so only usage is shown"
                )),
            }
        }
        let layout = Layout {
            kind: self.kind(),
            shows_namespace: self.all_namespaces && self.subject == Subject::Pods,
            containers: self.containers,
            is_wide,
            shows_unused: self.sorts_by_unused() || is_wide && self.subject == Subject::Pods,
            names: &backend.names,
            specs: specs
                .iter()
                .map(|it| ([&*it.key.cluster, &it.key.namespace, &it.key.name], it))
                .collect(),
        };
        if let Some(key) = self.sort_by {
            items.sort_by_cached_key(|(usage, item)| {
                Reverse(key.amount(*usage, layout.spec_of(item)))
            });
        }
        if self.prints_answer() {
            list["items"] = items.into_iter().map(|(_, item)| item).collect();
            return self.print_answer(&list);
        }
        self.print_sheets(backend, layout.objects(&items), Some(layout.totals(&items)));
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
