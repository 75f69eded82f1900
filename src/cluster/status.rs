//! The state of every listed cluster, for people and for monitoring.

use serde::{Deserialize, Serialize};

use super::controller::Clusters;
use super::duplicates::Kinship;
use super::registry::{Listed, Registry, Route, Stopped};
use crate::checkpoint::CheckpointStatus;
use crate::member::Member;
use crate::model::query::Api;

const NO_ROUTE: &str = "it is in Pull mode and has no route: run `fleet-metrics agent` in it, or give karmada-agent a --cluster-api-endpoint that works from here";

#[derive(Debug, Deserialize, Serialize)]
pub struct FleetReport {
    pub items: Vec<ClusterReport>,
    pub inventories: Vec<InventoryReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<CheckpointStatus>,
    /// Set while the last good config file is used in place of the present one.
    #[serde(default, rename = "configProblem", skip_serializing_if = "Option::is_none")]
    pub config_problem: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct InventoryReport {
    pub name: String,
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub enum ClusterState {
    /// Left out because its inventory says so.
    #[default]
    NotReady,
    /// Left out because the config file says so.
    Excluded,
    Starting,
    Ready,
    Failing,
}

impl ClusterState {
    pub fn is_running(self) -> bool {
        !matches!(self, Self::NotReady | Self::Excluded)
    }
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterReport {
    pub name: String,
    /// The name of the kubeconfig context that it comes from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<String>,
    pub inventory: String,
    pub state: ClusterState,
    /// `direct`, `agent` or `none`.
    #[serde(default)]
    pub route: String,
    pub reason: Option<String>,
    /// Known only where the whole cluster is watched.
    pub pods: Option<usize>,
    pub nodes: Option<usize>,
    pub apis: Vec<String>,
    /// Since its newest metrics were asked for. It grows while nobody asks.
    pub data_age_seconds: Option<f64>,
    pub latency_seconds: Option<f64>,
}

pub fn report(
    Clusters { registry, inventories, checkpoint, config_problem, .. }: &Clusters,
) -> FleetReport {
    let registry: &Registry = &registry.load();
    let items =
        registry.listed.iter().map(|Listed { name, inventory, context, remote, route, .. }| {
            let report: ClusterReport = match remote {
                Ok(remote) => describe(remote.member(), *route, registry),
                Err(Stopped::Excluded) => ClusterReport {
                    state: ClusterState::Excluded,
                    reason: Some(
                        "members.exclude in the config file names it; it is not contacted"
                            .to_owned(),
                    ),
                    ..ClusterReport::default()
                },
                Err(Stopped::NotReady(reason, _)) => {
                    ClusterReport { reason: Some(reason.clone()), ..ClusterReport::default() }
                }
            };
            ClusterReport {
                name: name.clone(),
                context: context.clone(),
                inventory: (*inventory).to_owned(),
                route: match (route, remote) {
                    (Route::Agent, _) => "agent",
                    (Route::Direct, _) => "direct",
                    (Route::Pull, Ok(remote)) if remote.member().sources.is_reached() => "direct",
                    _ => "none",
                }
                .to_owned(),
                ..report
            }
        });
    let inventories = inventories.iter().map(|name| InventoryReport {
        name: (*name).to_owned(),
        problem: registry.problems.get(name).map(ToString::to_string),
    });
    let checkpoint: Option<CheckpointStatus> = checkpoint.status.lock().clone();
    FleetReport {
        items: items.collect(),
        inventories: inventories.collect(),
        checkpoint,
        config_problem: config_problem.lock().clone(),
    }
}

fn describe(member: &Member, route: Route, registry: &Registry) -> ClusterReport {
    let health = member.context.health.report();
    let served = Api::ALL.into_iter().filter_map(|api| {
        Some(format!("{}/{}", api.group(), member.sources.current(api)?.kind().name()))
    });
    let apis: Vec<String> = served.collect();
    let source_problem = |api: Api| member.sources.current(api)?.problem();
    let remark = Api::ALL.into_iter().find_map(|api| member.sources.current(api)?.remark());
    let original = || {
        registry
            .members
            .iter()
            .take_while(|other| other.name() != member.name())
            .find(|other| registry.duplicates.kinship(other, member, None) == Kinship::Same)
    };
    let (state, reason): (ClusterState, Option<String>) = match health.problem.or_else(|| Api::ALL.into_iter().find_map(source_problem)) {
        _ if route == Route::LostAgent => (ClusterState::Failing, Some("its agent is not connected".to_owned())),
        Some(problem) if route == Route::Pull && !member.sources.is_reached() => {
            (ClusterState::Failing, Some(format!("{NO_ROUTE} ({problem})")))
        }
        Some(problem) => (ClusterState::Failing, Some(problem)),
        None if !member.is_settled() => (ClusterState::Starting, None),
        None if remark.is_some() => (ClusterState::Ready, remark),
        None if member.sources.current(Api::Resource).is_none() => (
            ClusterState::Ready,
            Some("it does not serve metrics.k8s.io; install metrics-server there, or use --scrape-kubelets".to_owned()),
        ),
        None => (
            ClusterState::Ready,
            original().map(|original| format!("the same cluster as {}; counted once", original.name())),
        ),
    };
    ClusterReport {
        state,
        reason,
        pods: member.indexes.pods.total(),
        nodes: member.indexes.nodes.total(),
        apis,
        data_age_seconds: health.data_age.map(|age| age.as_secs_f64()),
        latency_seconds: health.latency.map(|latency| latency.as_secs_f64()),
        ..ClusterReport::default()
    }
}
