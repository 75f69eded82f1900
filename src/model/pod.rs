//! What an autoscaler has to know of a pod: its stage of life and its requests.

use super::labels::Labels;
use super::quantity::Quantity;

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
    /// It has finished or failed, or is being deleted.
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
}

impl PodDetails {
    pub fn has_container(&self, name: &str) -> bool {
        self.containers.iter().any(|container| container.name == name)
    }
}
