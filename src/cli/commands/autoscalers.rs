//! `fleet-metrics autoscalers`: whether each autoscaler is doing the right thing.

pub mod asking;
pub mod reading;
mod suggesting;

use std::path::PathBuf;
use std::process::ExitCode;

use futures_util::future::join_all;
use futures_util::stream::{StreamExt, iter};
use serde::Serialize;

use super::metrics::read_catalog;
use crate::autoscaler::judgement::{Judgement, judge, severity};
use crate::autoscaler::observation::Observed;
use crate::autoscaler::pitfalls::Severity;
use crate::autoscaler::spec::Autoscaler;
use crate::autoscaler::suggestion::{Surroundings, suggest};
use crate::autoscaler::want::{TOTAL, Want};
use crate::cli::backend::{Backend, BackendFlags, in_members};
use crate::cli::output::sheet::{Cell, Sheet, word};
use crate::client::objects::name_of;
use crate::model::scope::Scope;
use crate::model::text::near_matches;
use crate::server::startup::flags::ServeFlags;
use crate::terminal::{say, say_json, say_safely, with_progress};
use asking::{MetricAnswer, UNREGISTERED, members_for, observe};
use reading::CONCURRENCY;
use suggesting::Advice;

/// 1 is for errors, and 2 for mistakes in the flags.
const LACKS_A_METRIC: u8 = 3;
const TOTALS: [&str; 5] = ["cpu", "memory", "cpu-utilization", "memory-utilization", "pods"];

#[derive(Clone, Debug, clap::Args)]
pub struct AutoscalersFlags {
    /// The namespace of the autoscalers [default: that of the current context]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// Check the autoscalers of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Print a working manifest for each one that is lacking or unsafe; nothing is applied
    #[arg(long)]
    suggest: bool,
    /// With --suggest, take the autoscalers from this file, or with - from standard input
    #[arg(
        short,
        long,
        value_name = "FILE",
        requires = "suggest",
        conflicts_with = "all_namespaces"
    )]
    filename: Option<PathBuf>,
    /// Print JSON instead of a table
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    backend: BackendFlags,
}

/// One metric of one autoscaler.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Finding {
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    namespace: String,
    autoscaler: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    scaled_object: Option<String>,
    metric: String,
    target: String,
    path: Option<String>,
    status: Severity,
    /// The sum of the answer's items.
    value: Option<String>,
    items: usize,
    /// In the target's unit.
    current: Option<String>,
    replicas: Option<usize>,
    /// By all the autoscaler's metrics.
    needed_replicas: Option<usize>,
    notes: Vec<String>,
    near_matches: Vec<String>,
}

struct Examined {
    autoscaler: Autoscaler,
    answers: Vec<MetricAnswer>,
    observed: Vec<Result<Observed, String>>,
    judgement: Judgement,
}

pub async fn run(flags: AutoscalersFlags, defaults: ServeFlags) -> anyhow::Result<ExitCode> {
    let opened = flags.backend.open(defaults, Scope { is_lazy: true, ..Scope::default() }).await;
    let usual: &str = opened.as_ref().map_or("default", |it| &it.default_namespace);
    let namespace: String = flags.namespace.as_deref().unwrap_or(usual).to_owned();
    let (backend, examined): (Option<Backend>, Vec<Examined>) = match &flags.filename {
        // A file that holds the workloads too needs no cluster.
        Some(path) => {
            let backend: Option<Backend> = opened.ok();
            let path: PathBuf =
                if path.as_os_str() == "-" { "/dev/stdin".into() } else { path.clone() };
            let found = reading::from_file(&path, &namespace, backend.as_ref()).await?;
            (backend, found.into_iter().map(|it| Examined::new(it, Vec::new())).collect())
        }
        None => {
            let backend: Backend = opened?;
            let found =
                reading::find(&backend, (!flags.all_namespaces).then_some(&namespace), None)
                    .await?;
            let examined = iter(found).map(|it| examine(&backend, it)).buffered(CONCURRENCY);
            let examined: Vec<Examined> =
                with_progress("Asking for their metrics", examined.collect()).await;
            (Some(backend), examined)
        }
    };
    let is_name_in_doubt: bool =
        examined.iter().flat_map(|it| &it.answers).any(|it| it.may_be_mistyped);
    let known: Vec<(Option<String>, String)> = match &backend {
        Some(backend) if is_name_in_doubt || flags.suggest => known_metrics(backend).await,
        _ => Vec::new(),
    };
    match backend.filter(|_| !flags.suggest) {
        Some(backend) => {
            let findings: Vec<Finding> =
                examined.iter().flat_map(|it| it.findings(&known)).collect();
            match flags.output {
                Some(_) => say_json(&serde_json::json!({"items": findings})),
                None if findings.is_empty() && flags.all_namespaces => say("No autoscalers found."),
                None if findings.is_empty() => {
                    say_safely(&format!("No autoscalers found in namespace {namespace}."));
                }
                None => print(&findings, &backend),
            }
        }
        None => {
            let of_pods = known.into_iter().filter(|it| it.0.as_deref() == Some("pods"));
            let pod_metrics: Vec<String> = of_pods.map(|it| it.1).collect();
            suggesting::print(
                examined.iter().map(|it| it.advice(&pod_metrics)).collect(),
                flags.output.is_some(),
            )?;
        }
    }
    let is_lacking: bool =
        examined.iter().any(|it| severity(it.judgement.all_notes()) == Severity::Lacking);
    // The suggestions are meant for a pipe.
    Ok(if is_lacking && !flags.suggest { LACKS_A_METRIC.into() } else { ExitCode::SUCCESS })
}

async fn examine(backend: &Backend, autoscaler: Autoscaler) -> Examined {
    let ask = async |want: &Want| {
        observe(
            &backend.server,
            &members_for(&autoscaler, want, &backend.picked),
            &autoscaler,
            want,
        )
        .await
    };
    let answers: Vec<MetricAnswer> = join_all(autoscaler.wants.iter().map(ask)).await;
    Examined::new(autoscaler, answers)
}

impl Examined {
    fn new(autoscaler: Autoscaler, answers: Vec<MetricAnswer>) -> Self {
        let observed: Vec<Result<Observed, String>> =
            answers.iter().map(|it| it.observed.clone()).collect();
        Self { judgement: judge(&autoscaler, &observed), autoscaler, answers, observed }
    }

    fn advice(&self, pod_metrics: &[String]) -> Advice<'_> {
        let Self { autoscaler, observed, judgement, .. } = self;
        let has_external_api: bool =
            observed.iter().all(|it| it.as_ref().err().is_none_or(|it| it != UNREGISTERED));
        let surroundings = Surroundings { answers: observed, pod_metrics, has_external_api };
        Advice { autoscaler, judgement, suggestion: suggest(autoscaler, judgement, &surroundings) }
    }

    fn findings(&self, known: &[(Option<String>, String)]) -> Vec<Finding> {
        let Self { autoscaler, answers, judgement, .. } = self;
        let finding = |(position, (want, answer)): (usize, (&Want, &MetricAnswer))| Finding {
            cluster: autoscaler.member.clone(),
            namespace: autoscaler.namespace().to_owned(),
            autoscaler: autoscaler.title(),
            scaled_object: autoscaler.scaled_object.as_ref().map(|it| name_of(it).to_owned()),
            metric: want.title(),
            target: want.target.shown(),
            path: want
                .path
                .as_ref()
                .ok()
                .map(|path| in_members(path, &members_for(autoscaler, want, &[]))),
            status: severity(judgement.notes_on(position)),
            value: answer.sum.clone(),
            items: answer.observed.as_ref().map_or(0, |it| it.values.len()),
            current: judgement.metrics[position].current.clone(),
            replicas: autoscaler.workload.as_ref().ok().map(|it| it.replicas),
            needed_replicas: judgement.needed,
            notes: judgement.notes_on(position).map(|note| note.1.clone()).collect(),
            near_matches: if answer.may_be_mistyped {
                similar_names(want, known)
            } else {
                Vec::new()
            },
        };
        autoscaler.wants.iter().zip(answers).enumerate().map(finding).collect()
    }
}

/// Each metric's resource, or `None` for an external one, and its name.
async fn known_metrics(backend: &Backend) -> Vec<(Option<String>, String)> {
    match read_catalog(backend).await {
        Ok(catalog) => {
            catalog.items.into_iter().map(|metric| (metric.resource, metric.name)).collect()
        }
        // Anyone may read discovery.
        Err(_) => asking::discovered(&backend.server).await,
    }
}

fn similar_names(want: &Want, known: &[(Option<String>, String)]) -> Vec<String> {
    let (prefix, name) = want.name.split_at(if want.is_derived() {
        want.name.find(':').map_or(0, |at| at + 1)
    } else {
        0
    });
    let is_total: bool = prefix == TOTAL;
    let fits = |resource: Option<&str>| match want.source.as_str() {
        _ if is_total => resource == Some("pods"),
        _ if !prefix.is_empty() => resource.is_none(),
        "External" => resource.is_none(),
        "Pods" => resource == Some("pods"),
        _ => resource.is_some(),
    };
    let names =
        known.iter().filter(|(resource, _)| fits(resource.as_deref())).map(|it| it.1.as_str());
    let near: Vec<&str> = near_matches(name, names.chain(TOTALS.into_iter().filter(|_| is_total)));
    // A name that exists is no slip.
    near.iter().filter(|_| !near.contains(&name)).map(|it| format!("{prefix}{it}")).collect()
}

fn print(findings: &[Finding], backend: &Backend) {
    let skipped: usize = usize::from(!backend.is_direct());
    let row = |it: &Finding| {
        let cluster: &str = backend.names.shown(it.cluster.as_deref().unwrap_or_default());
        let value: &str = it.current.as_deref().unwrap_or_default();
        let texts = [cluster, &it.namespace, &it.autoscaler, &it.metric, &it.target, value];
        let cells = texts
            .into_iter()
            .map(Cell::text)
            .chain([it.replicas, it.needed_replicas].map(Cell::count));
        cells.chain([Cell::text(&word(it.status))]).skip(skipped).collect()
    };
    let headers = [
        "CLUSTER",
        "NAMESPACE",
        "AUTOSCALER",
        "METRIC",
        "TARGET",
        "VALUE",
        "REPLICAS",
        "NEEDED",
        "STATUS",
    ];
    say(Sheet { headers: headers[skipped..].into(), rows: findings.iter().map(row).collect() }
        .table());
    let is_same = |a: &Finding, b: &Finding| {
        (&a.cluster, &a.namespace, &a.autoscaler) == (&b.cluster, &b.namespace, &b.autoscaler)
    };
    for of_autoscaler in findings.chunk_by(is_same) {
        let mut said: Vec<&String> = Vec::new();
        for it in of_autoscaler {
            let new: Vec<&String> = it.notes.iter().filter(|note| !said.contains(note)).collect();
            if !new.is_empty() {
                say("");
                say_safely(&format!("{}/{}, {}:", it.namespace, it.autoscaler, it.metric));
            }
            new.iter().for_each(|note| say_safely(&format!("- {note}")));
            if !it.near_matches.is_empty() {
                say_safely(&format!("- did you mean {}?", it.near_matches.join(" or ")));
            }
            said.extend(new);
        }
    }
}
