//! Pod and node metrics from scraped kubelets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::facts::PodFacts;
use super::kubelet::KubeletSample;
use super::targets::{Scrapes, Targets};
use crate::member::source::{Fetched, Progress, Source};
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::query::{Kind, Query};
use crate::model::readings::{Gap, Readings};
use crate::model::text::{is_path_segment, url_escaped};
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};
use crate::remote::connection::Connection;
use crate::remote::tables::Tables;

/// A pod's or node's namespace, name and labels.
type Subject = (String, String, Labels);

pub struct KubeletSource {
    pods: Arc<Tables<PodFacts>>,
    nodes: Arc<Tables<Labels>>,
    targets: Arc<Targets<KubeletSample>>,
}

impl Source for KubeletSource {
    fn fetch<'a>(&'a self, query: &'a Query, _: &'a Progress) -> BoxFuture<'a, Fetched> {
        Box::pin(async { self.usage(query).await.map(Some) })
    }

    fn name(&self) -> &'static str {
        "scraped"
    }

    fn needs_warm_up(&self) -> bool {
        true
    }

    /// A wider fetch would scrape nodes that nobody asked about.
    fn can_widen(&self) -> bool {
        false
    }
}

impl KubeletSource {
    pub fn new(
        connection: &Arc<Connection>,
        pods: Arc<Tables<PodFacts>>,
        interval: Duration,
    ) -> Self {
        let targets = Targets::new(connection, interval, Box::new(KubeletSample::read));
        Self { pods, nodes: Tables::new(connection), targets }
    }

    async fn usage(&self, query: &Query) -> Result<Readings, Failure> {
        let (asked_at, kind) = (Instant::now(), query.kind().unwrap_or(Kind::Pod));
        let by_node: BTreeMap<String, Vec<Subject>> = self.subjects_by_node(query, kind).await?;
        // Every scrape is set going before any is waited for.
        let want = |node: &String| {
            self.targets
                .want("", &format!("/api/v1/nodes/{}/proxy/metrics/resource", url_escaped(node)))
        };
        let targets: Vec<_> = by_node.keys().map(want).collect();
        let (mut builder, mut body, mut gaps) =
            (UsageSetBuilder::default(), Vec::new(), Vec::new());
        for ((node, subjects), target) in by_node.iter().zip(targets) {
            let Scrapes { earlier, latest, gap }: Scrapes<KubeletSample> = match target {
                Ok(target) => target.scrapes(self.targets.settings(), asked_at).await,
                Err(gap) => Scrapes { earlier: None, latest: None, gap: Some(gap) },
            };
            let gap: Option<Gap> = gap
                .or_else(|| earlier.is_none().then(|| Gap::missing("waiting for a second sample")));
            for (namespace, name, labels) in subjects {
                let pod: &str = if kind == Kind::Pod { name } else { "" };
                let measured =
                    latest.as_ref().and_then(|latest| latest.content.usage(namespace, pod));
                let gap = gap.clone().or_else(|| {
                    measured.is_none().then(|| Gap::missing("no rate from its last two samples"))
                });
                let placed =
                    |gap: Gap| gap.blaming(&format!("node {node}")).at(namespace, name, labels);
                gaps.extend(gap.map(placed));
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
        Ok(Readings { usage: Arc::new(builder.finish()), gaps, ..Readings::default() })
    }

    async fn subjects_by_node(
        &self,
        query: &Query,
        kind: Kind,
    ) -> Result<BTreeMap<String, Vec<Subject>>, Failure> {
        let mut by_node: BTreeMap<String, Vec<Subject>> = BTreeMap::new();
        let mut consider = |node: &str, (namespace, name): &(String, String), labels: &Labels| {
            if is_path_segment(node) && query.pick.admits(name, labels) {
                by_node.entry(node.to_owned()).or_default().push((
                    namespace.clone(),
                    name.clone(),
                    labels.clone(),
                ));
            }
        };
        if kind == Kind::Node {
            let nodes = self.nodes.open("/api/v1", None, "nodes").await?;
            nodes.rows().iter().for_each(|(key, labels)| consider(&key.1, key, labels));
        } else {
            let pods = self.pods.open("/api/v1", query.namespace.as_deref(), "pods").await?;
            pods.rows()
                .iter()
                .filter(|(_, pod)| pod.is_running)
                .for_each(|(key, pod)| consider(&pod.node, key, &pod.labels));
        }
        Ok(by_node)
    }
}
