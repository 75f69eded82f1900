//! What a simulated cluster holds. Names are trusted, and written into JSON as they are.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::watch;

use super::adapter::Adapter;
use crate::model::labels::Labels;
use crate::model::query::Kind;

const KEPT_EVENTS: usize = 10_000;

/// A pod or a node.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub labels: Labels,
    pub cpu_nanos: u64,
    pub memory_kib: u64,
    /// Whether a second container uses as much again.
    pub has_sidecar: bool,
    /// A pod with a node is also annotated for scraping.
    pub node: Option<Box<str>>,
    /// When it started and turned Ready; by default long ago.
    pub started: Option<jiff::Timestamp>,
    /// Whether the metrics APIs do not know it yet.
    pub is_unsampled: bool,
    /// Custom metrics, in thousandths.
    pub metrics: Vec<(&'static str, i64)>,
    /// By default a ReplicaSet whose pods request 100m and 128Mi.
    pub owner: Option<Arc<SimOwner>>,
}

/// A pod's controller, and what its template requests.
#[derive(Debug)]
pub struct SimOwner {
    pub kind: &'static str,
    pub name: String,
    pub cpu_millis: u64,
    pub memory_mib: u64,
}

impl Workload {
    pub fn new(labels: &[(&str, &str)], cpu_millis: u64, memory_mib: u64) -> Self {
        let labels: Labels = Labels::new(labels.iter().copied()).unwrap_or_default();
        Self {
            labels,
            cpu_nanos: cpu_millis * 1_000_000,
            memory_kib: memory_mib * 1024,
            ..Self::default()
        }
    }

    pub(super) fn containers(&self) -> &'static [&'static str] {
        if self.has_sidecar { &["app", "sidecar"] } else { &["app"] }
    }

    pub fn on(self, node: &str) -> Self {
        Self { node: Some(node.into()), ..self }
    }

    pub fn with_metric(mut self, name: &'static str, units: i64) -> Self {
        self.metrics.push((name, units * 1000));
        self
    }
}

/// One series of an external metric, or of a custom metric of something other than a workload.
#[derive(Clone, Debug)]
pub struct SimSeries {
    /// `NAMESPACE/RESOURCE/NAME/METRIC`, or `NAMESPACE/METRIC` for an external one. The namespace
    /// of a cluster-scoped object is empty.
    pub key: String,
    pub labels: Labels,
    pub thousandths: i64,
}

pub(super) struct WorldEvent {
    pub version: u64,
    pub kind: Kind,
    pub change: &'static str,
    pub namespace: String,
    pub name: String,
    pub workload: Workload,
}

pub struct World {
    /// The bearer token to demand; by default a random one. An empty one demands nothing.
    pub token: Option<String>,
    /// The UID of `kube-system`; by default a random one.
    pub uid: Option<String>,
    /// The group versions of the metrics APIs that are served.
    pub apis: Vec<&'static str>,
    /// If set, requests about any other namespace, or about the whole cluster, are forbidden.
    pub allowed_namespaces: Option<Vec<String>>,
    /// Lists only a placeholder among its external metrics, as KEDA does.
    pub hides_external_names: bool,
    /// As kube-apiserver does with large replies.
    pub compresses: bool,
    /// Whether its pods expose as many other series as a real service does.
    pub exposes_filler: bool,
    pub adapter: Adapter,
    pub series: Vec<SimSeries>,
    /// Makes the UIDs of its objects its own.
    pub(super) salt: u64,
    /// By kind, namespace and name. Nodes are in the namespace with the empty name.
    pub(super) workloads: [BTreeMap<String, BTreeMap<String, Workload>>; 2],
    pub(super) events: VecDeque<WorldEvent>,
    pub(super) version: watch::Sender<u64>,
    /// A list that began before this version cannot be continued.
    pub(super) compacted_at: u64,
}

impl Default for World {
    fn default() -> Self {
        Self {
            token: None,
            uid: None,
            apis: vec![
                "metrics.k8s.io/v1beta1",
                "custom.metrics.k8s.io/v1beta2",
                "external.metrics.k8s.io/v1beta1",
            ],
            allowed_namespaces: None,
            hides_external_names: false,
            compresses: true,
            exposes_filler: true,
            adapter: Adapter::default(),
            salt: fastrand::u64(..),
            series: Vec::new(),
            workloads: Default::default(),
            events: VecDeque::new(),
            version: watch::Sender::new(1),
            compacted_at: 0,
        }
    }
}

impl World {
    pub fn put_pod(&mut self, namespace: &str, name: &str, pod: Workload) {
        self.put(Kind::Pod, namespace, name, pod);
    }

    pub fn put_node(&mut self, name: &str, node: Workload) {
        self.put(Kind::Node, "", name, node);
    }

    pub fn delete_pod(&mut self, namespace: &str, name: &str) {
        if let Some(pod) =
            self.workloads[Kind::Pod as usize].get_mut(namespace).and_then(|pods| pods.remove(name))
        {
            self.record(Kind::Pod, "DELETED", namespace, name, pod);
        }
    }

    /// For changing a pod's usage, which causes no watch event.
    pub fn pod_mut(&mut self, namespace: &str, name: &str) -> Option<&mut Workload> {
        self.workloads[Kind::Pod as usize].get_mut(namespace)?.get_mut(name)
    }

    /// Adds or replaces the series with this [`SimSeries::key`] and these labels.
    pub fn set_series(&mut self, key: &str, labels: &[(&str, &str)], units: i64) {
        let labels: Labels = Labels::new(labels.iter().copied()).unwrap_or_default();
        self.series.retain(|series| series.key != key || series.labels != labels);
        self.series.push(SimSeries {
            key: key.to_owned(),
            labels,
            thousandths: units.saturating_mul(1000),
        });
    }

    /// Makes every resource version so far too old to resume a watch or a list from.
    pub fn compact(&mut self) {
        self.events.clear();
        self.version.send_modify(|version| *version += 1);
        self.compacted_at = *self.version.borrow();
    }

    /// Forgets the events so far, as the watch cache does after about 75 s. Open watches go on.
    pub fn forget_events(&mut self) {
        self.events.clear();
    }

    fn put(&mut self, kind: Kind, namespace: &str, name: &str, workload: Workload) {
        let objects = self.workloads[kind as usize].entry(namespace.to_owned()).or_default();
        let is_new: bool = objects.insert(name.to_owned(), workload.clone()).is_none();
        self.record(kind, if is_new { "ADDED" } else { "MODIFIED" }, namespace, name, workload);
    }

    fn record(
        &mut self,
        kind: Kind,
        change: &'static str,
        namespace: &str,
        name: &str,
        workload: Workload,
    ) {
        // Before the member starts, nobody can be watching.
        if self.uid.is_none() {
            return;
        }
        let version: u64 = *self.version.borrow() + 1;
        if self.events.len() == KEPT_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(WorldEvent {
            version,
            kind,
            change,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            workload,
        });
        self.version.send_replace(version);
    }

    /// The objects of one namespace, or of all, in order.
    pub(super) fn list<'a>(
        &'a self,
        kind: Kind,
        namespace: Option<&'a str>,
    ) -> impl Iterator<Item = (&'a str, &'a str, &'a Workload)> {
        let from = self.workloads[kind as usize].range(namespace.unwrap_or_default().to_owned()..);
        let spaces =
            from.take_while(move |(name, _)| namespace.is_none_or(|wanted| wanted == *name));
        spaces.flat_map(|(space, objects)| {
            objects.iter().map(move |(name, workload)| (space.as_str(), name.as_str(), workload))
        })
    }
}
