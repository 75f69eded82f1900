//! Pod and node metrics from scraped kubelets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::kubelet::KubeletSample;
use super::targets::{Scrapes, Targets, missing_for};
use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::member::store::Stores;
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::pod::PodDetails;
use crate::model::query::{Kind, Query};
use crate::model::readings::{MissingSample, Readings};
use crate::model::text::{is_path_segment, url_escaped};
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};
use crate::source::connection::Connection;

/// A pod's or node's namespace, name and labels, and a pod's details.
type Measurable = (String, String, Labels, Option<Arc<PodDetails>>);

pub struct KubeletSource {
    pods: Arc<Stores<Arc<PodDetails>>>,
    nodes: Arc<Stores<Labels>>,
    targets: Arc<Targets<KubeletSample>>,
    interval: Duration,
}

impl Source for KubeletSource {
    fn fetch<'a>(&'a self, query: &'a Query, _: &'a FetchProgress) -> BoxFuture<'a, Fetched> {
        Box::pin(async { self.usage(query).await.map(Some) })
    }

    fn kind(&self) -> SourceKind {
        SourceKind::Scraped
    }

    fn needs_warm_up(&self) -> bool {
        true
    }

    /// A batch would scrape nodes that nobody asked about.
    fn can_batch(&self, _: &Query) -> bool {
        false
    }
}

impl KubeletSource {
    pub fn new(
        connection: &Arc<Connection>,
        pods: Arc<Stores<Arc<PodDetails>>>,
        interval: Duration,
    ) -> Self {
        let targets = Targets::new(connection, Box::new(KubeletSample::read));
        Self {
            pods,
            nodes: Stores::new(&connection.api(), ["/api/v1", "nodes"]),
            targets,
            interval,
        }
    }

    async fn usage(&self, query: &Query) -> Result<Readings, Failure> {
        let (asked_at, kind) = (Instant::now(), query.kind().unwrap_or(Kind::Pod));
        let by_node: BTreeMap<String, Vec<Measurable>> = self.subjects_by_node(query, kind).await?;
        // Every scrape is set going before any is waited for.
        let want = |node: &String| {
            self.targets.want(
                "",
                &format!("/api/v1/nodes/{}/proxy/metrics/resource", url_escaped(node)),
                self.interval,
            )
        };
        let targets: Vec<_> = by_node.keys().map(want).collect();
        let (mut builder, mut body, mut missing) =
            (UsageSetBuilder::default(), Vec::new(), Vec::new());
        for ((node, subjects), target) in by_node.iter().zip(targets) {
            let Scrapes { earlier, latest, missing_sample }: Scrapes<KubeletSample> = match target {
                Ok(target) => target.scrapes(self.targets.settings(), asked_at).await,
                Err(failure) => Scrapes {
                    earlier: None,
                    latest: None,
                    missing_sample: Some(missing_for(&failure)),
                },
            };
            let missing_sample: Option<MissingSample> = missing_sample.or_else(|| {
                earlier.is_none().then(|| MissingSample::missing("waiting for a second sample"))
            });
            for (namespace, name, labels, details) in subjects {
                // The kubelet goes on listing an init container that has finished.
                let is_running = |container: &str| {
                    details.as_ref().is_none_or(|pod| pod.has_container(container))
                };
                let pod: &str = if kind == Kind::Pod { name } else { "" };
                let measured = latest
                    .as_ref()
                    .and_then(|latest| latest.content.usage(namespace, pod, is_running));
                let missing_sample = missing_sample.clone().or_else(|| {
                    measured
                        .is_none()
                        .then(|| MissingSample::missing("no rate from its last two samples"))
                });
                let placed = |missing_sample: MissingSample| {
                    missing_sample.blaming(&format!("node {node}")).at(namespace, name, labels)
                };
                missing.extend(missing_sample.map(placed));
                let Some(measured) = measured else { continue };
                let mut writer =
                    BodyWriter::new(&mut body, Some(measured.timestamp), measured.window);
                measured
                    .parts
                    .iter()
                    .for_each(|(container, usage)| writer.part(kind, container, usage));
                builder.push(Sample { namespace, name, labels, body: &body });
            }
        }
        Ok(Readings { usage: Arc::new(builder.finish()), missing, ..Readings::default() })
    }

    async fn subjects_by_node(
        &self,
        query: &Query,
        kind: Kind,
    ) -> Result<BTreeMap<String, Vec<Measurable>>, Failure> {
        let mut by_node: BTreeMap<String, Vec<Measurable>> = BTreeMap::new();
        let mut consider = |node: &str,
                            (namespace, name): &(String, String),
                            labels: &Labels,
                            pod: Option<&Arc<PodDetails>>| {
            if is_path_segment(node) && query.pick.admits(name, labels) {
                by_node.entry(node.to_owned()).or_default().push((
                    namespace.clone(),
                    name.clone(),
                    labels.clone(),
                    pod.cloned(),
                ));
            }
        };
        if kind == Kind::Node {
            let nodes = self.nodes.open(None).await?;
            nodes.rows().iter().for_each(|(key, labels)| consider(&key.1, key, labels, None));
        } else {
            let pods = self.pods.open(query.namespace.as_deref()).await?;
            pods.rows()
                .iter()
                .filter(|(_, pod)| pod.is_running())
                .for_each(|(key, pod)| consider(&pod.node, key, &pod.labels, Some(pod)));
        }
        Ok(by_node)
    }
}
