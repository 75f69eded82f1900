//! The demo's fleet: a small web shop whose load rises and falls.

use std::collections::BTreeSet;
use std::f64::consts::TAU;
use std::sync::Arc;
use std::time::Duration;

use super::scaler::{SimAutoscaler, ask};
use crate::autoscaler::stabilizer::SYNC_PERIOD;
use crate::client::Client;
use crate::sim::SimMember;
use crate::sim::world::{SimOwner, Workload, World};

/// The server never learns its address.
pub const AGENT_MEMBER: &str = "asia";
/// It has no metrics API. Its load is steady, as a simulated counter knows only one rate.
pub const SCRAPED_MEMBER: &str = "edge";

pub const REQUESTS: &str = "requests_per_second";
const TEMPLATE_HASH: &str = "7c9f6b5d48";
const TICKS_OF_A_WAVE: f64 = 120.0;

#[derive(Clone, Copy)]
pub struct Service {
    pub namespace: &'static str,
    pub name: &'static str,
    team: &'static str,
    is_stateful: bool,
    /// Its replicas go to these in turn.
    members: &'static [&'static str],
    pub replicas: usize,
    /// Of one pod, in millicores and MiB.
    requests: [u64; 2],
    memory_mib: u64,
    /// Requests a second, or jobs in its queue, on average.
    load: f64,
    /// By how much of that the load rises and falls.
    swing: f64,
    millicores_for_load: f64,
    /// The metric and the target of its autoscaler.
    pub scaling: Option<(&'static str, f64)>,
}

const WEB: Service = Service {
    namespace: "shop",
    name: "web",
    team: "storefront",
    is_stateful: false,
    members: &["europe", "us", AGENT_MEMBER],
    replicas: 8,
    requests: [250, 256],
    memory_mib: 180,
    load: 300.0,
    swing: 0.5,
    millicores_for_load: 4.0,
    scaling: Some(("fleet-total:cpu-utilization", 60.0)),
};

const SERVICES: [Service; 6] = [
    WEB,
    Service {
        name: "checkout",
        team: "payments",
        members: &["europe", "us"],
        replicas: 3,
        requests: [500, 512],
        memory_mib: 310,
        load: 60.0,
        millicores_for_load: 14.0,
        scaling: Some(("fleet-total:requests_per_second", 20.0)),
        ..WEB
    },
    Service {
        name: "db",
        team: "payments",
        is_stateful: true,
        members: &["europe"],
        replicas: 2,
        requests: [500, 2_048],
        memory_mib: 1_790,
        load: 120.0,
        millicores_for_load: 5.0,
        scaling: None,
        ..WEB
    },
    Service {
        name: "cache",
        members: &[SCRAPED_MEMBER],
        replicas: 2,
        requests: [100, 512],
        memory_mib: 440,
        load: 400.0,
        swing: 0.0,
        millicores_for_load: 0.4,
        scaling: None,
        ..WEB
    },
    Service {
        namespace: "batch",
        name: "worker",
        team: "data",
        members: &["us", "europe"],
        replicas: 4,
        requests: [400, 512],
        memory_mib: 350,
        load: 120.0,
        swing: -0.6,
        millicores_for_load: 10.0,
        scaling: Some(("external:queue_length", 30.0)),
        ..WEB
    },
    Service {
        namespace: "batch",
        name: "reports",
        team: "data",
        members: &["us"],
        replicas: 2,
        requests: [1_000, 2_048],
        memory_mib: 290,
        load: 4.0,
        millicores_for_load: 15.0,
        scaling: None,
        ..WEB
    },
];

impl Service {
    /// The labels that its autoscaler's metric selects by.
    pub fn metric_selector(&self) -> (&'static str, &'static str) {
        if self.has_queue() { ("queue", "orders") } else { ("app", self.name) }
    }

    fn has_queue(&self) -> bool {
        self.scaling.is_some_and(|(metric, _)| metric.starts_with("external:"))
    }

    fn load_at(&self, tick: u32) -> f64 {
        self.load * (1.0 + self.swing * (TAU * f64::from(tick) / TICKS_OF_A_WAVE).sin())
    }

    fn pod_name(&self, replica: usize) -> String {
        if self.is_stateful {
            return format!("{}-{replica}", self.name);
        }
        let mut random = fastrand::Rng::with_seed((replica + 100 * self.name.len()) as u64);
        let mut letter = || random.choice(*b"bcdfghjklmnpqrstvwxz2456789").map(char::from);
        let suffix: String = (0..5).filter_map(|_| letter()).collect();
        format!("{}-{TEMPLATE_HASH}-{suffix}", self.name)
    }

    fn pod(&self, replica: usize, load: f64) -> Workload {
        let mut labels: Vec<(&str, &str)> = vec![("app", self.name), ("team", self.team)];
        labels.extend((!self.is_stateful).then_some(("pod-template-hash", TEMPLATE_HASH)));
        let (kind, name): (&str, String) = match self.is_stateful {
            true => ("StatefulSet", self.name.to_owned()),
            false => ("ReplicaSet", format!("{}-{TEMPLATE_HASH}", self.name)),
        };
        let [cpu_millis, memory_mib] = self.requests;
        let (cpu, memory) =
            (load * self.millicores_for_load, self.memory_mib + replica as u64 * 7 % 23);
        Workload {
            owner: Some(Arc::new(SimOwner { kind, name, cpu_millis, memory_mib })),
            metrics: Vec::from_iter(
                (self.namespace == "shop" && !self.is_stateful)
                    .then_some((REQUESTS, (load * 1_000.0) as i64)),
            ),
            node: self.members.contains(&SCRAPED_MEMBER).then(|| node_of(SCRAPED_MEMBER).into()),
            ..Workload::new(&labels, cpu as u64, memory)
        }
    }
}

pub struct Shop {
    pub members: Vec<SimMember>,
    pub services: [Service; 6],
    /// One for each service.
    scalers: [SimAutoscaler; 6],
    /// The member, namespace and name of each pod.
    pods: BTreeSet<(String, &'static str, String)>,
}

fn node_of(member: &str) -> String {
    format!("{member}-node-1")
}

impl Shop {
    pub fn open() -> anyhow::Result<Self> {
        let start = |name: &str| {
            let mut world = World::default();
            world.exposes_filler = false;
            world.apis.retain(|_| name != SCRAPED_MEMBER);
            SimMember::start(name, world, Duration::from_millis(20))
        };
        let members = [AGENT_MEMBER, SCRAPED_MEMBER, "europe", "us"].into_iter().map(start);
        let mut shop = Self {
            members: members.collect::<anyhow::Result<_>>()?,
            services: SERVICES,
            scalers: SERVICES
                .map(|it| SimAutoscaler::new(it.replicas, it.scaling.map_or(1.0, |it| it.1))),
            pods: BTreeSet::new(),
        };
        shop.place(0);
        Ok(shop)
    }

    /// Moves the load, and lets each autoscaler act on what the server says of it.
    pub async fn step(&mut self, tick: u32, server: &Client) {
        self.place(tick);
        for (service, scaler) in self.services.iter_mut().zip(&mut self.scalers) {
            let Some((metric, _)) = service.scaling else { continue };
            let (key, value) = service.metric_selector();
            let path: String = format!("metrics/{metric}?metricLabelSelector={key}%3D{value}");
            // Like a real one, it keeps its replicas when it gets an error.
            if let Ok(value) = ask(server, service.namespace, &path).await {
                scaler.follow(SYNC_PERIOD * tick, value);
                service.replicas = scaler.replicas;
            }
        }
        self.place(tick);
        // Scraping stops when nobody asks, and a visitor would then wait for the first rates.
        for metric in ["fleet-total:cpu", "fleet-total:requests_per_second"] {
            let _ =
                ask(server, "shop", &format!("metrics/{metric}?metricLabelSelector=app%3Dcache"))
                    .await;
        }
    }

    fn place(&mut self, tick: u32) {
        let before = std::mem::take(&mut self.pods);
        for member in &self.members {
            let (mut world, mut node) = (member.world(), Workload::new(&[], 180, 1_100));
            for service in self.services.iter().filter(|it| it.members.contains(&&*member.name)) {
                let each: f64 = service.load_at(tick) / service.replicas as f64;
                let is_here = |replica: &usize| {
                    service.members[replica % service.members.len()] == member.name
                };
                for replica in (0..service.replicas).filter(is_here) {
                    let (name, pod) = (service.pod_name(replica), service.pod(replica, each));
                    node.cpu_nanos += pod.cpu_nanos;
                    node.memory_kib += pod.memory_kib;
                    match world.pod_mut(service.namespace, &name) {
                        Some(running) => *running = pod,
                        None => world.put_pod(service.namespace, &name, pod),
                    }
                    self.pods.insert((member.name.clone(), service.namespace, name));
                }
                if service.has_queue() {
                    // Each member reports the one queue that they share.
                    let key: String = format!("{}/queue_length", service.namespace);
                    world.set_series(
                        &key,
                        &[service.metric_selector()],
                        service.load_at(tick) as i64,
                    );
                }
            }
            world.put_node(&node_of(&member.name), node);
            for (_, namespace, name) in
                before.difference(&self.pods).filter(|it| it.0 == member.name)
            {
                world.delete_pod(namespace, name);
            }
        }
    }
}
