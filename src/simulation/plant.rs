//! One workload over several members, with the load that drives it. It plays Karmada's scheduler,
//! the kubelets and the load balancer.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::api_server::{FakeApiServer, FakePod};
use super::replica::{ControlPlane, Endpoints, NAMES};
use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::model::duration::GoDuration;
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::quantity::Quantity;
use crate::model::query::{Api, Kind, Pick, Query, Series};
use crate::model::readings::{MissingSample, Readings};
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};
use crate::model::value::{CustomValue, ExternalValue, Reading};
use crate::pacing::now;
use crate::query::merge::measure::{Measure, Total};
use crate::query::request::{Answer, FleetQuery};
use crate::query::{Answered, Fleet};

/// From a pod's start until it is Ready, and from then until its first sample.
const START: SignedDuration = SignedDuration::from_secs(5);
const WINDOW: SignedDuration = SignedDuration::from_secs(15);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ailment {
    #[default]
    None,
    MetricsFail,
    MetricsHang,
    /// This many of its pods cannot be scraped.
    ScrapesFail(usize),
    /// As many of the pods that it has are left out of its adapter's answers, without a word.
    SeriesVanish(usize),
    /// Its pods work, and nothing of it can be read.
    CutOff,
    /// Its pods are gone too, and their traffic has moved.
    Lost,
}

pub struct FakeMember {
    server: Arc<FakeApiServer>,
    is_reachable: watch::Sender<bool>,
    /// Its share of the replicas.
    pub weight: usize,
    /// How much traffic each of its pods gets, against those of other members.
    pub pull: f64,
    pub ailment: Ailment,
    pub pods: Vec<(String, FakePod)>,
}

pub struct Plant {
    pub members: Vec<FakeMember>,
    /// In thousandths of a core, or of a request a second.
    pub load: f64,
    pub replicas: usize,
    created: usize,
}

impl Plant {
    /// Its first pods are old.
    pub fn start(
        weights: &[usize],
        replicas: usize,
        load: f64,
    ) -> (Arc<Mutex<Self>>, Arc<ControlPlane>) {
        let site = |weight: &usize| {
            let (server, ailment, pods) = Default::default();
            FakeMember {
                server,
                is_reachable: watch::Sender::new(true),
                weight: *weight,
                pull: 1.0,
                ailment,
                pods,
            }
        };
        let mut plant =
            Self { members: weights.iter().map(site).collect(), load, replicas, created: 0 };
        plant.place(now() - SignedDuration::from_hours(1));
        plant.step();
        let shared = Arc::new(Mutex::new(plant));
        let endpoints = |(number, site): (usize, &FakeMember)| Endpoints {
            server: site.server.clone(),
            source: Arc::new((shared.clone(), number)),
            is_reachable: site.is_reachable.clone(),
        };
        let members: Vec<Endpoints> =
            shared.lock().members.iter().enumerate().map(endpoints).collect();
        (shared, ControlPlane::new(members))
    }

    pub fn afflict(&mut self, member: usize, ailment: Ailment) {
        let (site, is_cut) =
            (&mut self.members[member], matches!(ailment, Ailment::CutOff | Ailment::Lost));
        site.ailment = match ailment {
            Ailment::SeriesVanish(count) => Ailment::SeriesVanish(count.min(site.pods.len())),
            other => other,
        };
        site.is_reachable.send_replace(!is_cut);
        site.server.fail(is_cut.then(|| Failure::Unreachable("refused".to_owned())));
    }

    /// Replaces a member with a new cluster at its address, in which its pods start anew.
    pub fn rebuild(&mut self, member: usize, is_noticed: bool) {
        self.members[member].server.rebuild(is_noticed);
        self.members[member].pods.clear();
    }

    /// Each member's replicas. As in Karmada, each goes where most are lacking by the weights.
    pub fn placement(&self) -> Vec<usize> {
        let mut counts: Vec<usize> = vec![0; self.members.len()];
        for _ in 0..self.replicas {
            let claim = |at: &usize| {
                std::cmp::Reverse(self.members[*at].weight * 100_000 / (2 * counts[*at] + 1))
            };
            let next: usize = (0..counts.len()).min_by_key(claim).unwrap();
            counts[next] += 1;
        }
        counts
    }

    pub fn step(&mut self) {
        self.place(now());
        for FakeMember { server, pods, .. } in
            self.members.iter_mut().filter(|it| it.ailment != Ailment::Lost)
        {
            let is_due = |pod: &FakePod| pod.ready_since.is_none() && now() >= pod.started + START;
            for (name, pod) in pods.iter_mut().filter(|(_, pod)| is_due(pod)) {
                pod.ready_since = Some(pod.started + START);
                server.put("shop", name, Some(pod.clone()));
            }
        }
    }

    fn place(&mut self, started: Timestamp) {
        for (number, count) in self.placement().into_iter().enumerate() {
            let FakeMember { server, pods, ailment, .. } = &mut self.members[number];
            if *ailment == Ailment::Lost {
                continue;
            }
            pods.drain(count.min(pods.len())..)
                .for_each(|(name, _)| server.put("shop", &name, None));
            while pods.len() < count {
                self.created += 1;
                let name: String = format!("{}{:04}", NAMES[number], self.created);
                let pod = FakePod {
                    labels: Labels::new([("app", "web")]).unwrap(),
                    started,
                    ready_since: None,
                };
                server.put("shop", &name, Some(pod.clone()));
                pods.push((name, pod));
            }
        }
    }

    pub fn working_in(&self, member: usize) -> usize {
        let FakeMember { pods, ailment, .. } = &self.members[member];
        pods.iter()
            .filter(|(_, pod)| pod.ready_since.is_some() && *ailment != Ailment::Lost)
            .count()
    }

    pub fn working(&self) -> usize {
        (0..self.members.len()).map(|member| self.working_in(member)).sum()
    }

    /// Of the replicas or of the load, whichever is larger.
    pub fn share_of(&self, member: usize) -> f64 {
        let load: f64 = self.load_of_a_pod_in(member) * self.working_in(member) as f64;
        (self.placement()[member] as f64 / self.replicas as f64).max(load / self.load)
    }

    fn load_of_a_pod_in(&self, member: usize) -> f64 {
        let pulls =
            (0..self.members.len()).map(|it| self.working_in(it) as f64 * self.members[it].pull);
        self.load * self.members[member].pull / pulls.sum::<f64>()
    }

    fn read(&self, member: usize, query: &Query) -> Readings {
        let (site, each): (&FakeMember, f64) =
            (&self.members[member], self.load_of_a_pod_in(member));
        let reading = |thousandths: f64| {
            let value = Quantity::from_nanos((thousandths * 1e6) as i128);
            Reading {
                value,
                timestamp: Some(now().as_second()),
                window_seconds: Some(WINDOW.as_secs()),
            }
        };
        let custom = |name: &str, reading: Reading| CustomValue {
            name: name.into(),
            labels: None,
            context: Arc::default(),
            reading,
        };
        let (mut readings, mut usage, mut body) =
            (Readings::default(), UsageSetBuilder::default(), Vec::new());
        let whole: Reading = reading(each * self.working_in(member) as f64);
        match (query.api(), query.kind()) {
            (Api::External, _) => {
                let labels: Labels = Labels::new([("region", NAMES[member])]).unwrap();
                readings.external.push(ExternalValue {
                    metric: "qps".into(),
                    labels,
                    reading: whole,
                });
            }
            (_, None) => readings.custom.push(custom("web", whole)),
            _ => {}
        }
        BodyWriter::new(&mut body, Some(now().as_second()), GoDuration(WINDOW.as_nanos() as i64))
            .part(Kind::Pod, "app", &[("cpu", reading(each).value.to_string())]);
        let sampled = site
            .pods
            .iter()
            .filter(|(_, pod)| pod.ready_since.is_some_and(|at| now() >= at + WINDOW));
        for (position, (name, FakePod { labels, .. })) in
            sampled.filter(|_| query.kind().is_some()).enumerate()
        {
            match (site.ailment, query.api()) {
                (Ailment::SeriesVanish(count), _) if position < count => {}
                (Ailment::ScrapesFail(count), _) if position < count => {
                    readings
                        .missing
                        .push(MissingSample::missing("no answer").at("shop", name, labels));
                }
                (_, Api::Resource) => {
                    usage.push(Sample { namespace: "shop", name, labels, body: &body })
                }
                _ => readings.custom.push(custom(name, reading(each))),
            }
        }
        Readings { usage: Arc::new(usage.finish()), ..readings }
    }
}

impl Source for (Arc<Mutex<Plant>>, usize) {
    fn fetch<'a>(&'a self, query: &'a Query, _: &'a FetchProgress) -> BoxFuture<'a, Fetched> {
        let plant = self.0.lock();
        let (takes, fetched): (u64, Fetched) = match plant.members[self.1].ailment {
            Ailment::MetricsFail => (20, Err(Failure::status(503, ""))),
            Ailment::MetricsHang => (15_000, Err(Failure::Timeout)),
            Ailment::CutOff | Ailment::Lost => (1, Err(Failure::Unreachable("refused".to_owned()))),
            _ => (20, Ok(Some(plant.read(self.1, query)))),
        };
        Box::pin(async move {
            sleep(Duration::from_millis(takes)).await;
            fetched
        })
    }

    fn kind(&self) -> SourceKind {
        SourceKind::Api("v1")
    }

    fn can_batch(&self, _: &Query) -> bool {
        false
    }
}

/// The ways to ask for the workload's load. Each gives the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gauge {
    /// Of `cpu` or of `qps`.
    Total(&'static str),
    ServiceSum,
    /// Each member has a series of its own.
    External,
}

fn query(series: Series, pick: Pick) -> FleetQuery {
    let query = Query { series, namespace: Some("shop".to_owned()), pick };
    FleetQuery::new(query, Instant::now() + Duration::from_secs(60))
}

fn total_of(name: &str, is_split: bool) -> (FleetQuery, Total) {
    let total = Total { measure: Measure::named(name), container: None, is_split };
    (query(total.measure.series(), Pick::Matching("app=web".parse().unwrap())), total)
}

fn thousandths(reading: Reading) -> f64 {
    reading.value.nanos() as f64 / 1e6
}

/// In thousandths.
pub async fn ask(fleet: &Fleet, gauge: Gauge) -> Answered<f64> {
    let answer: Answer<Reading> = match gauge {
        Gauge::Total(name) => {
            let (asked, total) = total_of(name, false);
            fleet.total(&asked, &total).await?
        }
        Gauge::ServiceSum => {
            let series = Series::Custom {
                resource: "services".into(),
                metric: "qps".into(),
                selector: Default::default(),
            };
            fleet
                .custom_values(&query(series, Pick::Named("web".into())))
                .await?
                .map(|it| it[0].reading)
        }
        Gauge::External => {
            fleet.external_sum(&query(Series::External { metric: "qps".into() }, Pick::All)).await?
        }
    };
    Ok(answer.map(thousandths))
}

/// The pods that get a value, and that value.
pub async fn ask_split(fleet: &Fleet, name: &str) -> Answered<(Vec<String>, f64)> {
    let (asked, total) = total_of(name, true);
    let answer = fleet.split(fleet.total(&asked, &total), &asked).await?;
    Ok(answer.map(|split| (split.pods, thousandths(split.each))))
}
