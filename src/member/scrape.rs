//! Stands in for the metrics APIs of a member that has none, by scraping its kubelets and pods
//! through its API server. The results go through the same cache as any member's answers.

mod endpoint;
pub mod families;
pub mod kubelet;
mod pods;
mod tables;
mod targets;
mod usage;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::model::labels::Labels;
use crate::model::query::Api;
use families::Families;
use kubelet::KubeletSample;
pub use pods::custom_values;
use tables::{EndpointSlice, PodFacts, Tables};
use targets::Targets;
pub use usage::usage;

const MAX_ADVERTISED_NAMES: usize = 5_000;

pub type NameFilter = Arc<dyn Fn(&str) -> bool + Send + Sync>;

pub struct ScrapeSettings {
    pub kubelets: bool,
    pub pods: bool,
    pub interval: Duration,
    /// Which of the pods' metrics are kept, by the names under which they are served.
    pub keeps: NameFilter,
}

impl ScrapeSettings {
    pub fn stands_in_for(&self, api: Api) -> bool {
        api == Api::Resource && self.kubelets || api == Api::Custom && self.pods
    }
}

/// What one member's scraping remembers. All of it starts on first use, and ends when unused.
#[derive(Default)]
pub struct Scraper {
    pods: Tables<PodFacts>,
    nodes: Tables<Labels>,
    services: Tables<Labels>,
    endpoint_slices: Tables<EndpointSlice>,
    kubelet_targets: Targets<KubeletSample>,
    pod_targets: Targets<Families>,
    names: Mutex<BTreeSet<String>>,
}

impl Scraper {
    pub fn names(&self) -> Vec<String> {
        self.names.lock().iter().cloned().collect()
    }

    fn note_names(&self, families: &Families) {
        let mut names = self.names.lock();
        for name in families.names() {
            if names.len() < MAX_ADVERTISED_NAMES && !names.contains(name) {
                names.insert(name.to_owned());
            }
        }
    }
}
