//! What happens in one run, and when.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use super::cluster::{Habit, Quirks, Trouble};
use crate::member::context::Settings;
use crate::model::labels::Labels;
use crate::model::query::{Kind, Pick, Query, Series};
use crate::model::selector::Selector;
use crate::simulation::replica::NAMES;

const APPS: usize = 5;
const LENGTH: u64 = 100_000;

#[derive(Clone, Debug)]
pub struct Pod {
    pub member: usize,
    pub namespace: &'static str,
    /// It begins with its member's name.
    pub name: String,
    pub labels: Labels,
}

#[derive(Clone, Debug)]
pub enum ScriptStep {
    Ask(Query),
    Create(Pod),
    Delete(Pod),
    /// `None` is a recovery.
    Fail(usize, Option<Trouble>),
    /// Whether that member's watch works.
    Watch(usize, bool),
    /// Marks more queries at once than the rate limiter allows.
    Crowd,
    Restart,
}

pub struct Script {
    pub seed: u64,
    pub settings: Settings,
    /// How far the clock moves each time that a task is polled.
    pub poll_time: Duration,
    pub members: Vec<Quirks>,
    /// The pods that are there from the start.
    pub pods: Vec<Pod>,
    /// In order of time.
    pub events: Vec<(u64, ScriptStep)>,
}

fn custom(resource: &str, selector: Selector) -> Series {
    Series::Custom { resource: resource.to_owned(), metric: "qps".to_owned(), selector }
}

fn within(namespace: &str, series: Series, pick: Pick) -> Query {
    Query { series, namespace: Some(namespace.to_owned()), pick }
}

/// An autoscaler's query for its pods.
pub fn pods(is_custom: bool, app: usize) -> Query {
    let series =
        if is_custom { custom("pods", Selector::default()) } else { Series::Usage(Kind::Pod) };
    within("shop", series, Pick::Matching(format!("app={app}").parse().unwrap()))
}

/// What `kubectl top pods -A` asks.
pub fn all_pods() -> Query {
    Query { series: Series::Usage(Kind::Pod), namespace: None, pick: Pick::All }
}

/// One of many distinct queries for one Service's sum.
pub fn service(variant: usize) -> Query {
    let series = custom("services", format!("verb!={variant}").parse().unwrap());
    within("shop", series, Pick::Named("web".to_owned()))
}

impl Script {
    /// Two healthy members, each with one pod of each app, and nothing happening.
    pub fn calm() -> Self {
        let traits = Quirks {
            habit: Habit::Honest,
            latency: 20,
            lag: 0,
            has_series: true,
            has_own_queue: false,
        };
        let mut script = Self {
            seed: 0,
            settings: Settings::USUAL,
            poll_time: Duration::ZERO,
            members: vec![traits; 2],
            pods: vec![],
            events: vec![],
        };
        script.pods =
            (0..2 * APPS).map(|number| pod(number / APPS, "shop", number % APPS, number)).collect();
        script
    }

    pub fn with(mut self, time: u64, event: ScriptStep) -> Self {
        self.events.insert(self.events.partition_point(|(at, _)| *at <= time), (time, event));
        self
    }

    pub fn repeating(self, query: Query, first: u64, period: u64, end: u64) -> Self {
        (first..end)
            .step_by(period as usize)
            .fold(self, |all, at| all.with(at, ScriptStep::Ask(query.clone())))
    }

    pub fn random(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let seconds = |choices: &[u64], random: &mut Rng| {
            Duration::from_secs(*random.choice(choices).unwrap())
        };
        let settings = Settings {
            max_age: seconds(&[10, 10, 10, 3, 0], random),
            max_stale: seconds(&[60, 20, 20], random),
            qps: 10.0,
            burst: 10,
            ..Settings::USUAL
        };
        let members: Vec<Quirks> =
            (0..random.usize(2..=3)).map(|_| random_traits(random)).collect();
        let script = Self { seed, settings, members, pods: Vec::new(), ..Self::calm() };
        script.with_pods(random).with_callers(random).with_troubles(random)
    }

    fn with_pods(mut self, random: &mut Rng) -> Self {
        let has_shop: Vec<bool> = self.members.iter().map(|_| random.u8(..5) > 0).collect();
        for number in 0..random.usize(10..30) {
            let member: usize = random.usize(..self.members.len());
            let namespace: &str =
                if has_shop[member] && random.u8(..5) > 0 { "shop" } else { "lab" };
            let pod: Pod = pod(member, namespace, random.usize(..APPS), number);
            let created: u64 = if random.u8(..4) == 0 { random.u64(1..LENGTH) } else { 0 };
            if random.u8(..4) == 0 {
                self = self.with(random.u64(created + 1..=LENGTH), ScriptStep::Delete(pod.clone()));
            }
            match created {
                0 => self.pods.push(pod),
                _ => self = self.with(created, ScriptStep::Create(pod)),
            }
        }
        self
    }

    fn with_callers(mut self, random: &mut Rng) -> Self {
        let (is_custom, is_in_step) = (random.bool(), random.u8(..4) == 0);
        let named: &Pod = random.choice(&self.pods).unwrap();
        let others = [
            service(0),
            within("shop", Series::External { metric: "jobs".to_owned() }, Pick::All),
            within("lab", Series::Usage(Kind::Pod), Pick::All),
            within(named.namespace, Series::Usage(Kind::Pod), Pick::Named(named.name.clone())),
        ];
        let others: Vec<Query> = others.into_iter().filter(|_| random.u8(..3) > 0).collect();
        for query in (0..random.usize(1..=APPS)).map(|app| pods(is_custom, app)).chain(others) {
            let first: u64 = if is_in_step { 500 } else { random.u64(..15_000) };
            let period: u64 = random.choice([15_000, 15_000, 15_000, 7_000, 40_000]).unwrap();
            for _ in 0..random.choice([1, 1, 1, 3]).unwrap() {
                self = self.repeating(query.clone(), first, period, LENGTH);
            }
        }
        self
    }

    fn with_troubles(mut self, random: &mut Rng) -> Self {
        for member in 0..self.members.len() {
            let mut time: u64 = if random.u8(..8) == 0 { 0 } else { random.u64(..2 * LENGTH) };
            while time < LENGTH {
                let (fault, end) = (random_fault(random), time + random.u64(500..70_000));
                self = match random.u8(..6) {
                    0 => self
                        .with(time, ScriptStep::Watch(member, false))
                        .with(end, ScriptStep::Watch(member, true)),
                    _ => self
                        .with(time, ScriptStep::Fail(member, Some(fault)))
                        .with(end, ScriptStep::Fail(member, None)),
                };
                if random.u8(..5) == 0 {
                    let at: u64 = random.u64(time..end).min(LENGTH);
                    self = (1..25).fold(self.with(at, ScriptStep::Crowd), |all, it| {
                        all.with(at, ScriptStep::Ask(service(it)))
                    });
                }
                time = end + random.u64(1..LENGTH);
            }
        }
        if random.u8(..3) == 0 {
            self.with(random.u64(..LENGTH), ScriptStep::Restart)
        } else {
            self
        }
    }
}

fn pod(member: usize, namespace: &'static str, app: usize, number: usize) -> Pod {
    let labels: Labels = Labels::new([("app", &*app.to_string())]).unwrap();
    Pod { member, namespace, name: format!("{}{number}", NAMES[member]), labels }
}

fn random_traits(random: &mut Rng) -> Quirks {
    use Habit::*;
    let odd = [Empty, NoSeries, Halves, Hangs, Slow, Refuses(500), Refuses(503), Refuses(403)];
    Quirks {
        habit: if random.bool() { Honest } else { random.choice(odd).unwrap() },
        latency: random.choice([20, 20, 20, 400]).unwrap(),
        lag: random.choice([0, 300]).unwrap(),
        has_series: random.u8(..5) > 0,
        has_own_queue: random.u8(..4) == 0,
    }
}

fn random_fault(random: &mut Rng) -> Trouble {
    use Trouble::*;
    let statuses = [401, 403, 500, 503, 503].map(Status);
    let others = [
        Unreachable,
        Unreachable,
        Hangs,
        Hangs,
        Slow,
        Throttles(1),
        Throttles(10),
        Garbles,
        Forgets,
        Forgets,
    ];
    random.choice([&statuses[..], &others].concat()).unwrap()
}

/// A query in a few words.
pub fn brief(query: &Query) -> String {
    let what: String = match &query.series {
        Series::Usage(_) => "usage".to_owned(),
        Series::Custom { resource, selector, .. } => format!("{resource}/qps{{{selector}}}"),
        Series::External { metric } => metric.clone(),
    };
    let pick: String = match &query.pick {
        Pick::All => "*".to_owned(),
        Pick::Matching(selector) => selector.to_string(),
        Pick::Named(name) => name.clone(),
    };
    format!("{what} of {}/{pick}", query.namespace.as_deref().unwrap_or("*"))
}

impl fmt::Display for Script {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |pod: &Pod| {
            format!("{}/{} of app {}", pod.namespace, pod.name, pod.labels.get("app").unwrap())
        };
        writeln!(out, "{:?}\n{:?}", self.settings, self.members)?;
        writeln!(out, "pods: {}", self.pods.iter().map(name).collect::<Vec<_>>().join(", "))?;
        self.events.iter().try_for_each(|(time, event)| match event {
            ScriptStep::Ask(_) => Ok(()),
            ScriptStep::Create(pod) => writeln!(out, "{time:>7} create {}", name(pod)),
            ScriptStep::Delete(pod) => writeln!(out, "{time:>7} delete {}", name(pod)),
            other => writeln!(out, "{time:>7} {other:?}"),
        })
    }
}
