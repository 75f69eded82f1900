//! `fleet-metrics compare`: whether any autoscaler would act differently on our answers than on those
//! of the adapter that is registered now.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use futures_util::future::join_all;
use futures_util::stream::{StreamExt, iter};
use serde::Serialize;

use super::autoscalers::asking::{members_for, observe};
use super::autoscalers::reading::{self, CONCURRENCY};
use crate::autoscaler::comparison::{Rounds, reasons};
use crate::autoscaler::observation::{Observed, needed};
use crate::autoscaler::spec::Autoscaler;
use crate::autoscaler::want::Want;
use crate::cli::backend::{Backend, BackendFlags, Destination};
use crate::cli::output::sheet::{Cell, Sheet};
use crate::model::scope::Scope;
use crate::server::startup::flags::ServeFlags;
use crate::server::startup::inventories::InventoryFlags;
use crate::terminal::{say, say_json, say_safely, with_progress};

const DIFFERS: u8 = 3;
/// An autoscaler that agrees is asked for the fewer rounds, and one that differs for the more.
const ROUNDS: [usize; 2] = [3, 7];
/// The longer series outlasts an adapter's cache of ten seconds.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, clap::Args)]
pub struct CompareFlags {
    /// Only this namespace's autoscalers [default: all]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    #[arg(short = 'A', long, hide = true, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Print JSON instead of a table
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    backend: BackendFlags,
    #[command(flatten)]
    inventories: InventoryFlags,
}

/// One metric of one autoscaler, in the last round.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ComparedMetric {
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    namespace: String,
    autoscaler: String,
    metric: String,
    target: String,
    replicas: Option<usize>,
    adapter: Implied,
    fleet_metrics: Implied,
    /// Whether the autoscaler would act differently, by all its metrics.
    differs: bool,
    reasons: Vec<String>,
}

#[derive(Serialize)]
struct Implied {
    /// In the target's unit.
    value: Option<String>,
    /// What this metric asks for, within the autoscaler's bounds.
    replicas: Option<usize>,
}

struct Trial {
    autoscaler: Autoscaler,
    adapter: Destination,
    rounds: Rounds,
    /// For each metric: the adapter's answer, then ours.
    last: Vec<[Result<Observed, String>; 2]>,
}

pub async fn run(flags: CompareFlags, mut defaults: ServeFlags) -> anyhow::Result<ExitCode> {
    let is_of_members: bool = flags.backend.is_direct();
    ensure!(
        !is_of_members || flags.backend.config.is_some(),
        "to compare the members' adapters with Prometheus, give a --config that says where it is"
    );
    (defaults.inventories, defaults.members.prefers_prometheus) =
        (flags.inventories, is_of_members);
    let backend: Backend = match is_of_members {
        true => flags.backend.open(defaults, Scope { is_lazy: true, ..Scope::default() }).await?,
        false => flags.backend.open_beside_control_plane(defaults).await?,
    };
    let mut trials: Vec<Trial> = Vec::new();
    for mut autoscaler in reading::find(&backend, flags.namespace.as_deref(), None).await? {
        // KEDA serves its other triggers itself, before the switch and after.
        let is_kedas: bool = autoscaler.scaled_object.is_some();
        autoscaler.wants.retain(|it| !is_kedas || it.is_usage() || it.activation.is_some());
        let own = backend.api_servers.iter().find(|(member, _)| *member == autoscaler.member);
        trials.extend(own.filter(|_| !autoscaler.wants.is_empty()).map(|(_, client)| Trial {
            autoscaler,
            adapter: Destination::Remote(client.clone()),
            rounds: Rounds::default(),
            last: Vec::new(),
        }));
    }
    for round in 0..ROUNDS[1] {
        let open: Vec<&mut Trial> =
            trials.iter_mut().filter(|it| round < ROUNDS[0] || it.rounds.differ()).collect();
        let asking = async {
            tokio::time::sleep(PAUSE * u32::from(round > 0 && !open.is_empty())).await;
            iter(open).for_each_concurrent(CONCURRENCY, |trial| trial.sample(&backend)).await;
        };
        with_progress(&format!("Asking both, round {}", round + 1), asking).await;
    }
    let rows: Vec<ComparedMetric> = trials.iter().flat_map(Trial::rows).collect();
    let differing: usize = trials.iter().filter(|it| it.rounds.differ()).count();
    match flags.output {
        Some(_) => say_json(&serde_json::json!({"items": rows})),
        None if rows.is_empty() => say("No autoscalers found."),
        None => {
            print(&rows, &backend);
            say(format!("\n{differing} of {} autoscalers would act differently.", trials.len()));
        }
    }
    Ok(if differing > 0 { DIFFERS.into() } else { ExitCode::SUCCESS })
}

impl Trial {
    async fn sample(&mut self, backend: &Backend) {
        let (autoscaler, adapter) = (&self.autoscaler, &self.adapter);
        let ask = async |want: &Want| {
            let members: Vec<String> = members_for(autoscaler, want, &backend.picked);
            let (theirs, ours) = tokio::join!(
                observe(adapter, &[], autoscaler, want),
                observe(&backend.server, &members, autoscaler, want)
            );
            let (mut theirs, ours) = (theirs.observed, ours.observed);
            // The controller counts the same pods with the same requests, whoever answers.
            if let (Ok(theirs), Ok(ours)) = (&mut theirs, &ours) {
                theirs.request = ours.request.or(theirs.request);
                theirs.origin =
                    ours.origin.clone().filter(|_| theirs.values.len() == ours.values.len());
            }
            [theirs, ours]
        };
        self.last = join_all(autoscaler.wants.iter().map(ask)).await;
        let implied = |side: usize| {
            let answers = autoscaler.wants.iter().zip(&self.last);
            let each =
                answers.map(|(want, both)| both[side].as_ref().ok()?.replicas(autoscaler, want));
            needed(autoscaler, &each.collect::<Vec<Option<usize>>>())
        };
        self.rounds.0.push([0, 1].map(implied));
    }

    fn rows(&self) -> Vec<ComparedMetric> {
        let (autoscaler, workload) = (&self.autoscaler, self.autoscaler.workload.as_ref());
        let row = |(want, [theirs, ours]): (&Want, &[Result<Observed, String>; 2])| {
            let implied = |answer: Option<&Observed>| Implied {
                value: answer
                    .and_then(|it| it.current(want, workload.ok()))
                    .map(|it| want.target.in_unit(it)),
                replicas: needed(
                    autoscaler,
                    &[answer.and_then(|it| it.replicas(autoscaler, want))],
                ),
            };
            ComparedMetric {
                cluster: autoscaler.member.clone(),
                namespace: autoscaler.namespace().to_owned(),
                autoscaler: autoscaler.title(),
                metric: want.title(),
                target: want.target.shown(),
                replicas: workload.ok().map(|it| it.replicas),
                adapter: implied(theirs.as_ref().ok()),
                fleet_metrics: implied(ours.as_ref().ok()),
                differs: self.rounds.differ(),
                reasons: workload
                    .map_or_else(|it| vec![it.cause.clone()], |_| reasons(want, [theirs, ours])),
            }
        };
        autoscaler.wants.iter().zip(&self.last).map(row).collect()
    }
}

fn print(rows: &[ComparedMetric], backend: &Backend) {
    let skipped: usize = usize::from(rows.iter().all(|it| it.cluster.is_none()));
    let row = |it: &ComparedMetric| {
        let cluster: &str = backend.names.shown(it.cluster.as_deref().unwrap_or_default());
        let names =
            [cluster, &it.namespace, &it.autoscaler, &it.metric, &it.target].map(Cell::text);
        let side = |it: &Implied| {
            [Cell::text(it.value.as_deref().unwrap_or_default()), Cell::count(it.replicas)]
        };
        let verdict = Cell::text(if it.differs { "differs" } else { "same" });
        names
            .into_iter()
            .chain(side(&it.adapter))
            .chain(side(&it.fleet_metrics))
            .chain([verdict])
            .skip(skipped)
            .collect()
    };
    let headers = [
        "CLUSTER",
        "NAMESPACE",
        "AUTOSCALER",
        "METRIC",
        "TARGET",
        "ADAPTER",
        "REPLICAS",
        "FLEET-METRICS",
        "REPLICAS",
        "OUTCOME",
    ];
    say(Sheet { headers: headers[skipped..].into(), rows: rows.iter().map(row).collect() }.table());
    for it in rows.iter().filter(|it| !it.reasons.is_empty()) {
        say("");
        say_safely(&format!("{}/{}, {}:", it.namespace, it.autoscaler, it.metric));
        it.reasons.iter().for_each(|reason| say_safely(&format!("- {reason}")));
    }
}
