//! Sources for a member that has no metrics API: its kubelets and pods, scraped through its API server.

pub mod endpoint;
mod endpoint_slice;
pub mod families;
pub mod kubelet;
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
pub use pods::NameFilter;
use pods::PodSource;
use usage::KubeletSource;

pub struct ScrapeSettings {
    pub kubelets: bool,
    pub pods: bool,
    pub interval: Duration,
    /// Which of the pods' metrics are kept, by the names under which they are served.
    pub keeps: NameFilter,
}

/// One member's scraping. All of it starts on first use, and ends when unused.
pub struct Scraping {
    kubelets: Option<Arc<dyn Source>>,
    pods: Option<Arc<dyn Source>>,
}

impl Scraping {
    pub fn new(connection: &Arc<Connection>, member: &Member, settings: &ScrapeSettings) -> Self {
        let (pods, interval) = (member.pod_stores.clone(), settings.interval);
        Self {
            kubelets: settings
                .kubelets
                .then(|| Arc::new(KubeletSource::new(connection, pods.clone(), interval)) as _),
            pods: settings.pods.then(|| {
                Arc::new(PodSource::new(connection, pods, interval, settings.keeps.clone())) as _
            }),
        }
    }

    pub fn source(&self, api: Api) -> Option<Arc<dyn Source>> {
        match api {
            Api::Resource => self.kubelets.clone(),
            Api::Custom => self.pods.clone(),
            Api::External => None,
        }
    }
}
