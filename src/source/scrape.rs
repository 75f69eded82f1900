//! Sources for a member that has no metrics API: its kubelets and pods, scraped through its API server.

mod declaration;
pub mod endpoint;
mod endpoint_slice;
pub mod families;
pub mod kubelet;
mod pod_sum;
mod pods;
mod steadiness;
mod targets;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use crate::member::Member;
use crate::member::source::Source;
use crate::model::query::Api;
use crate::source::connection::Connection;
pub use declaration::ScrapeConfig;
pub use pods::CurrentConfig;
use pods::PodSource;
use usage::KubeletSource;

pub struct ScrapeSettings {
    pub kubelets: bool,
    /// Whether pods that ask for it by their annotations are scraped.
    pub pods: bool,
    pub interval: Duration,
    pub config: CurrentConfig,
}

/// One member's scraping. All of it starts on first use, and ends when unused.
pub struct Scraping {
    kubelets: Option<Arc<dyn Source>>,
    pods: Arc<PodSource>,
}

impl Scraping {
    pub fn new(connection: &Arc<Connection>, member: &Member, settings: &ScrapeSettings) -> Self {
        let (pods, interval) = (member.pod_stores.clone(), settings.interval);
        Self {
            kubelets: settings
                .kubelets
                .then(|| Arc::new(KubeletSource::new(connection, pods.clone(), interval)) as _),
            pods: Arc::new(PodSource::new(
                connection,
                pods,
                interval,
                settings.pods,
                settings.config.clone(),
            )),
        }
    }

    pub fn source(&self, api: Api) -> Option<Arc<dyn Source>> {
        match api {
            Api::Resource => self.kubelets.clone(),
            Api::Custom => self.pods.is_in_use().then(|| self.pods.clone() as _),
            Api::External => None,
        }
    }
}
