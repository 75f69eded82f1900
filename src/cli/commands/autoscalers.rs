//! `fleet-metrics autoscalers`: what each autoscaler's metrics are now, or why it gets none.

pub mod reading;

use std::process::ExitCode;

use futures_util::StreamExt;
use serde::Serialize;
use serde_json::Value;

use super::metrics::read_catalog;
use crate::autoscaler::pitfalls::{Pitfall, pitfall};
use crate::autoscaler::spec::{Autoscaler, AutoscalerKind, Want};
use crate::cli::backend::{Backend, BackendFlags, in_members};
use crate::cli::output::explanation::{Explained, ask};
use crate::cli::output::sheet::{Cell, Sheet, word};
use crate::client::objects::text_at;
use crate::model::quantity::Quantity;
use crate::model::scope::Scope;
use crate::model::sum::Sum;
use crate::model::text::near_matches;
use crate::server::startup::flags::ServeFlags;
use crate::terminal::{say, say_json, say_safely, with_progress};
use reading::CONCURRENCY;

/// 1 is for errors, and 2 for mistakes in the flags.
const LACKS_A_METRIC: u8 = 3;
const TOTALS: [&str; 5] = ["cpu", "memory", "cpu-utilization", "memory-utilization", "pods"];

#[derive(Clone, Debug, clap::Args)]
pub struct AutoscalersFlags {
    /// [default: the context's]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// Those of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Print JSON instead of a table
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    backend: BackendFlags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum MetricStatus {
    #[default]
    Ok,
    Flagged,
    Unsafe,
    Lacking,
}

/// One metric of one autoscaler.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Finding {
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    namespace: String,
    autoscaler: String,
    metric: String,
    target: String,
    path: Option<String>,
    status: MetricStatus,
    /// The sum of the answer's items.
    value: Option<String>,
    items: usize,
    notes: Vec<String>,
    near_matches: Vec<String>,
    #[serde(skip)]
    may_be_mistyped: bool,
}

pub async fn run(flags: AutoscalersFlags, defaults: ServeFlags) -> anyhow::Result<ExitCode> {
    let backend = flags.backend.open(defaults, Scope { is_lazy: true, ..Scope::default() }).await?;
    let namespace: &str = flags.namespace.as_deref().unwrap_or(&backend.default_namespace);
    let kinds = [AutoscalerKind::Stock, AutoscalerKind::Federated];
    let autoscalers: Vec<Autoscaler> =
        reading::find(&backend, &kinds, (!flags.all_namespaces).then_some(namespace), None).await?;
    let wants = || autoscalers.iter().flat_map(|it| it.wants.iter().map(move |want| (it, want)));
    let examined =
        futures_util::stream::iter(wants()).map(|(it, want)| examine(&backend, it, want));
    let mut findings: Vec<Finding> =
        with_progress("Asking for their metrics", examined.buffered(CONCURRENCY).collect()).await;
    if findings.iter().any(|finding| finding.may_be_mistyped) {
        let known: Vec<(Option<String>, String)> = known_metrics(&backend).await;
        for (finding, (_, want)) in
            findings.iter_mut().zip(wants()).filter(|it| it.0.may_be_mistyped)
        {
            finding.near_matches = suggest(want, &known);
        }
    }
    match flags.output {
        Some(_) => say_json(&serde_json::json!({"items": findings})),
        None if findings.is_empty() => say("No autoscalers found."),
        None => print(&findings, &backend),
    }
    let is_lacking: bool = findings.iter().any(|finding| finding.status == MetricStatus::Lacking);
    Ok(if is_lacking { LACKS_A_METRIC.into() } else { ExitCode::SUCCESS })
}

async fn examine(backend: &Backend, autoscaler: &Autoscaler, want: &Want) -> Finding {
    let mut finding = Finding {
        cluster: autoscaler.member.clone(),
        namespace: autoscaler.namespace.clone(),
        autoscaler: format!("{}/{}", autoscaler.kind.name(), autoscaler.name),
        metric: want.metric.clone(),
        target: want.target.clone(),
        path: want.path.clone().ok(),
        ..Finding::default()
    };
    let outcome: Result<(), String> = match &want.path {
        Ok(path) => finding.read(backend, &in_members(path, &backend.picked)).await,
        Err(problem) => Err(problem.clone()),
    };
    let pitfall: Option<Pitfall> = pitfall(autoscaler, want, backend.has_agents);
    finding.status = match (&outcome, &pitfall) {
        (Err(_), _) | (_, Some(Pitfall::Impossible(_))) => MetricStatus::Lacking,
        (_, Some(Pitfall::Unsafe(_))) => MetricStatus::Unsafe,
        _ if finding.notes.is_empty() => MetricStatus::Ok,
        _ => MetricStatus::Flagged,
    };
    finding.notes.extend(outcome.err());
    finding.notes.extend(pitfall.map(
        |(Pitfall::Impossible(it) | Pitfall::Unsafe(it) | Pitfall::Limited(it))| it.to_owned(),
    ));
    if !autoscaler.has_status && autoscaler.kind == AutoscalerKind::Stock {
        let note = "no controller has looked at it; Karmada's installers leave horizontalpodautoscaling off";
        finding.notes.push(note.to_owned());
    }
    finding
}

impl Finding {
    /// An error says why the autoscaler gets nothing.
    async fn read(&mut self, backend: &Backend, path: &str) -> Result<(), String> {
        match ask(backend, path).await.map_err(|error| format!("{error:#}"))? {
            Explained::Ours(explanation) => {
                let answer = explanation.answer;
                // A total of a metric that no pod has is refused for want of samples.
                self.may_be_mistyped =
                    answer.code == 404 || answer.code == 503 && path.contains("fleet-total");
                (self.value, self.items, self.notes) =
                    (answer.value, answer.count, answer.warnings);
                answer.error.map_or(Ok(()), Err)?;
            }
            Explained::Other(fetched)
                if fetched.is_unserved() && path.starts_with("/apis/external") =>
            {
                return Err("external.metrics.k8s.io is not registered; use `enable --external-metrics`, or the Namespace's external:NAME".to_owned());
            }
            // Such as KEDA's.
            Explained::Other(fetched) => {
                let list: Value = fetched.into_object().map_err(|error| format!("{error:#}"))?;
                let items: &[Value] = list["items"].as_array().map_or(&[], Vec::as_slice);
                let values =
                    items.iter().filter_map(|it| text_at(it, "/value").parse::<Quantity>().ok());
                let sum: Sum = Sum::of_values(values);
                (self.value, self.items) = ((sum.items > 0).then(|| sum.to_string()), items.len());
            }
        }
        (self.items > 0)
            .then_some(())
            .ok_or_else(|| "no pod of its workload has a sample".to_owned())
    }
}

/// Each metric's resource, or `None` for an external one, and its name.
async fn known_metrics(backend: &Backend) -> Vec<(Option<String>, String)> {
    if let Ok(catalog) = read_catalog(backend).await {
        return catalog.items.into_iter().map(|metric| (metric.resource, metric.name)).collect();
    }
    // Anyone may read discovery.
    let mut known: Vec<(Option<String>, String)> = Vec::new();
    for path in ["/apis/custom.metrics.k8s.io/v1beta2", "/apis/external.metrics.k8s.io/v1beta1"] {
        let listed: Value = backend.fetch(path).await.map(|it| it.body).unwrap_or_default();
        let entries =
            listed["resources"].as_array().into_iter().flatten().map(|it| text_at(it, "/name"));
        known.extend(entries.map(|entry| match entry.split_once('/') {
            Some((resource, name)) => (Some(resource.to_owned()), name.to_owned()),
            None => (None, entry.to_owned()),
        }));
    }
    known
}

fn suggest(want: &Want, known: &[(Option<String>, String)]) -> Vec<String> {
    let (prefix, name) = want.name.split_at(if want.is_derived() {
        want.name.find(':').map_or(0, |at| at + 1)
    } else {
        0
    });
    let is_total: bool = prefix == "fleet-total:";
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
        let value: String = match it.value.as_deref().unwrap_or_default() {
            sum if it.items > 1 => format!("{sum} in {} items", it.items),
            only => only.to_owned(),
        };
        let cluster: &str = backend.names.shown(it.cluster.as_deref().unwrap_or_default());
        let cells = [
            cluster,
            &it.namespace,
            &it.autoscaler,
            &it.metric,
            &it.target,
            &value,
            &word(it.status),
        ];
        cells[skipped..].iter().map(|text| Cell::text(text)).collect()
    };
    let headers = ["CLUSTER", "NAMESPACE", "AUTOSCALER", "METRIC", "TARGET", "VALUE", "STATUS"];
    say(Sheet { headers: headers[skipped..].into(), rows: findings.iter().map(row).collect() }
        .table());
    for it in findings.iter().filter(|it| !it.notes.is_empty()) {
        say("");
        say_safely(&format!("{}/{}, {}:", it.namespace, it.autoscaler, it.metric));
        it.notes.iter().for_each(|note| say_safely(&format!("- {note}")));
        if !it.near_matches.is_empty() {
            say_safely(&format!("- did you mean {}?", it.near_matches.join(" or ")));
        }
    }
}
