//! What is kept of a pod: its stage of life, its requests, and how to scrape it.

use std::collections::BTreeMap;

use super::labels::Labels;
use super::quantity::Quantity;

/// For this many seconds a pod counts as new, as it does for the HorizontalPodAutoscaler.
pub const START_SECONDS: i64 = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Cpu,
    Memory,
}

impl Resource {
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Memory];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }
}

/// In the order of [`Resource::ALL`].
pub type Requests = [Option<Quantity>; 2];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Pending,
    Running,
    /// It still runs, and is being deleted.
    Terminating,
    /// It has finished or failed, or was deleted before it ran.
    Ended,
}

/// The condition `Ready`.
#[derive(Clone, Copy, Debug)]
pub struct Readiness {
    pub is_ready: bool,
    /// In Unix seconds.
    pub since: i64,
}

#[derive(Clone, Debug)]
pub struct Container {
    pub name: String,
    pub requests: Requests,
}

#[derive(Clone, Debug, Default)]
pub struct PodDetails {
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    pub stage: Stage,
    /// In Unix seconds.
    pub started: Option<i64>,
    pub readiness: Option<Readiness>,
    /// With the init containers that keep running as sidecars.
    pub containers: Vec<Container>,
    /// What it requests as a whole.
    pub own_requests: Requests,
    /// What its runtime takes on top of those.
    pub overhead: Requests,
    pub node: String,
    pub first_port: Option<u16>,
    /// Only those that begin with `prometheus.io/`.
    pub annotations: BTreeMap<String, String>,
    pub size: Size,
}

/// What usage is set against, in billionths and in the order of [`Resource::ALL`]. Zero is none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Size {
    /// Such as `Deployment/web`; `None` for a node, and for a pod without a controller.
    pub workload: Option<String>,
    pub requests: [i128; 2],
    /// For a node, what it can allocate.
    pub limits: [i128; 2],
}

impl Size {
    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.workload.as_ref().map_or(0, String::len)
    }
}

impl PodDetails {
    /// Roughly the bytes held.
    pub fn weight(&self) -> usize {
        let containers = self.containers.iter().map(|it| size_of_val(it) + it.name.len());
        let annotations = self.annotations.iter().map(|(key, value)| 150 + key.len() + value.len());
        size_of::<Self>()
            + (self.name.len() + self.uid.len() + self.node.len())
            + (self.labels.weight() + self.size.weight())
            + containers.chain(annotations).sum::<usize>()
    }

    /// Whether its containers run.
    pub fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Terminating)
    }

    /// When it last turned Ready, if it still is.
    pub fn ready_since(&self) -> Option<i64> {
        self.readiness.filter(|it| it.is_ready).map(|it| it.since)
    }

    pub fn has_container(&self, name: &str) -> bool {
        self.containers.iter().any(|container| container.name == name)
    }
}
