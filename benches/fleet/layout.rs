//! Fleets of a given shape, the queries that their autoscalers ask, and the right answers.

use std::borrow::Cow;
use std::io::Read;
use std::time::Duration;

use fleet_metrics::model::labels::Labels;
use fleet_metrics::model::protobuf::{Field, Fields, MEDIA_TYPE, open_envelope};
use fleet_metrics::model::quantity::Quantity;
use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{SimMember, Traffic};
use futures_util::StreamExt;
use serde::Deserialize;

use crate::harness::cluster::Cluster;
use crate::harness::http::Answer;
use crate::harness::{CUSTOM, METRICS};

pub const ROUND_TRIP: Duration = Duration::from_millis(20);
pub const REPLICAS: usize = 10;
const PODS_PER_NODE: usize = 100;

#[derive(Clone, Copy)]
pub struct Layout {
    pub members: usize,
    pub namespaces: usize,
    pub apps: usize,
    /// The number of members that each namespace runs in.
    pub spread: usize,
}

pub const STANDARD: Layout = Layout { members: 102, namespaces: 680, apps: 10, spread: 3 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Usage,
    Custom,
}

/// A request and its right answer.
#[derive(Clone)]
pub struct Probe {
    pub work: Work,
    pub is_json: bool,
    pub path: String,
    pub pods: usize,
    /// The sum of the pods' values, which shows that they are the right pods.
    pub total: u64,
}

/// Each pod's CPU in nanocores, and its custom metric in thousandths, follow from its name.
pub fn value_of(namespace: &str, pod: &str) -> u64 {
    let hash: u64 = namespace
        .bytes()
        .chain(pod.bytes())
        .fold(7, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    (hash >> 20) % 900_000_000 + 1_000_000
}

pub fn namespace_name(namespace: usize) -> String {
    format!("team-{namespace:04}")
}

pub fn pod_name(app: usize, member: usize, replica: usize) -> String {
    format!("app-{app}-5d8f7c9b6d-{member:03}x{replica}")
}

pub fn app_labels(app: usize) -> Labels {
    Labels::new([("app", format!("app-{app}").as_str()), ("pod-template-hash", "5d8f7c9b6d")])
        .unwrap()
}

pub fn pod(namespace: &str, name: &str, labels: Labels) -> Workload {
    let value: u64 = value_of(namespace, name);
    Workload {
        labels,
        cpu_nanos: value,
        memory_kib: value % 900_000 + 10_001,
        metrics: vec![("qps", value as i64)],
        ..Workload::default()
    }
}

impl Layout {
    pub fn homes(self, namespace: usize) -> impl Iterator<Item = usize> {
        (0..self.spread).map(move |copy| (namespace * self.spread + copy) % self.members)
    }

    /// One query for each app, in an order that takes the namespaces in turn.
    pub fn probes(self, work: Work) -> Vec<Probe> {
        let apps = (0..self.apps)
            .flat_map(|app| (0..self.namespaces).map(move |namespace| (namespace, app)));
        let probe = |(namespace, app): (usize, usize)| {
            let space: String = namespace_name(namespace);
            let pods = self.homes(namespace).flat_map(|member| {
                (0..REPLICAS).map(move |replica| pod_name(app, member, replica))
            });
            let path: String = match work {
                Work::Usage => {
                    format!("{METRICS}/namespaces/{space}/pods?labelSelector=app%3Dapp-{app}")
                }
                Work::Custom => format!(
                    "{CUSTOM}/namespaces/{space}/pods/%2A/qps?labelSelector=app%3Dapp-{app}"
                ),
            };
            Probe {
                work,
                // As FederatedHPA asks.
                is_json: work == Work::Custom,
                path,
                pods: self.spread * REPLICAS,
                total: pods.map(|name| value_of(&space, &name)).sum(),
            }
        };
        apps.map(probe).collect()
    }

    pub fn probes_as(self, work: Work, is_json: bool) -> Vec<Probe> {
        self.probes(work).into_iter().map(|probe| Probe { is_json, ..probe }).collect()
    }

    pub fn whole_list(self) -> Probe {
        let (pods, total) = self
            .probes(Work::Usage)
            .iter()
            .fold((0, 0), |sum, probe| (sum.0 + probe.pods, sum.1 + probe.total));
        Probe { work: Work::Usage, is_json: false, path: format!("{METRICS}/pods"), pods, total }
    }

    pub async fn start(self) -> Fleet {
        Fleet::join(self, self.members()).await
    }

    pub fn members(self) -> Vec<SimMember> {
        let mut worlds: Vec<World> = (0..self.members).map(|_| World::default()).collect();
        let labels: Vec<Labels> = (0..self.apps).map(app_labels).collect();
        for namespace in 0..self.namespaces {
            let space: String = namespace_name(namespace);
            for (member, app) in self
                .homes(namespace)
                .flat_map(|member| (0..self.apps).map(move |app| (member, app)))
            {
                for name in (0..REPLICAS).map(|replica| pod_name(app, member, replica)) {
                    worlds[member].put_pod(&space, &name, pod(&space, &name, labels[app].clone()));
                }
            }
        }
        let nodes: usize = (self.namespaces * self.apps * self.spread * REPLICAS / self.members)
            .div_ceil(PODS_PER_NODE);
        let start = |(member, mut world): (usize, World)| {
            (0..nodes).for_each(|node| {
                world.put_node(&format!("node-{member}-{node}"), Workload::new(&[], 900, 900))
            });
            SimMember::start(&format!("member-{member:04}"), world, ROUND_TRIP).unwrap()
        };
        worlds.into_iter().enumerate().map(start).collect()
    }
}

pub struct Fleet {
    pub layout: Layout,
    pub control_plane: Cluster,
    pub members: Vec<SimMember>,
}

impl Fleet {
    pub async fn join(layout: Layout, members: Vec<SimMember>) -> Self {
        let control_plane = Cluster::karmada().await;
        let groups = ["metrics.k8s.io", "custom.metrics.k8s.io"];
        control_plane.grant("autoscaler", "", serde_json::json!({"apiGroups": groups, "resources": ["*"], "verbs": ["get", "list"]})).await;
        let join =
            async |member: &SimMember| control_plane.join(&member.name, &member.access()).await;
        futures_util::stream::iter(&members).for_each_concurrent(16, join).await;
        Self { layout, control_plane, members }
    }

    pub fn traffic(&self) -> Traffic {
        self.members.iter().map(SimMember::traffic).fold(Traffic::default(), |sum, one| Traffic {
            metrics_requests: sum.metrics_requests + one.metrics_requests,
            requests: sum.requests + one.requests,
            bytes_sent: sum.bytes_sent + one.bytes_sent,
            open_connections: sum.open_connections + one.open_connections,
        })
    }
}

/// What an answer holds.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub pods: usize,
    pub total: u64,
    /// The pods whose value is not the one that their name implies.
    pub changed: usize,
}

impl Probe {
    pub fn is_answered_by(&self, answer: &Answer) -> bool {
        answer.code == 200
            && answer.warnings().is_empty()
            && self.tally(answer) == Tally { pods: self.pods, total: self.total, changed: 0 }
    }

    pub fn tally(&self, answer: &Answer) -> Tally {
        let mut body: Cow<'_, [u8]> = Cow::Borrowed(&answer.body);
        if answer.header("content-encoding") == "gzip" {
            let mut plain: Vec<u8> = Vec::new();
            flate2::bufread::GzDecoder::new(&*body).read_to_end(&mut plain).unwrap();
            body = plain.into();
        }
        let mut tally = Tally::default();
        let mut count = |namespace: &str, name: &str, amount: &str, nanos_per_step: i128| {
            let value: u64 = (amount.parse::<Quantity>().unwrap().nanos() / nanos_per_step) as u64;
            (tally.pods, tally.total) = (tally.pods + 1, tally.total + value);
            tally.changed += usize::from(value != value_of(namespace, name));
        };
        if self.is_json {
            for item in serde_json::from_slice::<List<'_>>(&body).unwrap().items {
                let Described { namespace, name } = item.described_object;
                item.value.into_iter().for_each(|value| count(namespace, name, value, 1_000_000));
                item.containers.iter().for_each(|it| count(namespace, name, it.usage.cpu, 1));
            }
            return tally;
        }
        assert_eq!(answer.header("content-type"), MEDIA_TYPE);
        for item in fields(Field::Bytes(open_envelope(&body).unwrap().1), 2) {
            let text = |number: u64| {
                fields(item, 1)
                    .flat_map(|metadata| fields(metadata, number))
                    .next()
                    .unwrap()
                    .text()
                    .unwrap()
            };
            if self.work == Work::Custom {
                let value = fields(item, 5).next().unwrap().pair().unwrap().0;
                count(text(2), text(3), value.text().unwrap(), 1_000_000);
                continue;
            }
            let usage = fields(item, 4)
                .flat_map(|container| fields(container, 2))
                .map(|entry| entry.pair().unwrap());
            for (_, quantity) in usage.filter(|(resource, _)| resource.text() == Ok("cpu")) {
                count(text(3), text(1), quantity.pair().unwrap().0.text().unwrap(), 1);
            }
        }
        tally
    }
}

fn fields(message: Field<'_>, wanted: u64) -> impl Iterator<Item = Field<'_>> {
    Fields(message.bytes().unwrap())
        .map(Result::unwrap)
        .filter(move |(number, _)| *number == wanted)
        .map(|(_, field)| field)
}

#[derive(Deserialize)]
struct List<'a> {
    #[serde(borrow)]
    items: Vec<Item<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item<'a> {
    #[serde(alias = "metadata")]
    described_object: Described<'a>,
    value: Option<&'a str>,
    #[serde(default)]
    containers: Vec<Container<'a>>,
}

#[derive(Deserialize)]
struct Container<'a> {
    #[serde(borrow)]
    usage: Amounts<'a>,
}

#[derive(Deserialize)]
struct Amounts<'a> {
    cpu: &'a str,
}

#[derive(Deserialize)]
struct Described<'a> {
    namespace: &'a str,
    name: &'a str,
}
