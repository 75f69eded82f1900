//! A member cluster in memory. Every reading is the time at which it was taken, so an answer shows
//! its own age. Times are milliseconds since the start of the run.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::model::duration::GoDuration;
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::quantity::Quantity;
use crate::model::query::{Api, Pick, Query};
use crate::model::readings::Readings;
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};
use crate::model::value::{CustomValue, ExternalValue, Reading};
use crate::simulation::api_server::FakeApiServer;

/// A merged sum holds each member's part as one digit of this base.
pub const BASE: i128 = 1_000_000;
/// How long a client waits on a silent member.
pub const SILENCE: u64 = 15_000;
pub const SLOWNESS: u64 = 3_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Its watches break too.
    Unreachable,
    Hangs,
    Slow,
    Status(u16),
    Throttles(u64),
    Garbles,
    /// Its adapter has restarted: it lists no metrics, and has no custom or external series.
    Forgets,
}

/// What it does with a fetch of the whole namespace `shop`, or of the whole cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Habit {
    Honest,
    Empty,
    NoSeries,
    Halves,
    Hangs,
    Slow,
    Refuses(u16),
}

#[derive(Clone, Debug)]
pub struct Quirks {
    pub habit: Habit,
    pub latency: u64,
    /// How late its watch reports a change.
    pub lag: u64,
    pub has_series: bool,
    /// Whether it has a queue of its own, beside the one that all members read.
    pub has_own_queue: bool,
}

#[derive(Clone, Debug)]
pub struct SeenRequest {
    pub member: usize,
    pub query: Query,
    pub is_wide: bool,
    pub sent: u64,
    /// When and how it ended, unless the server stopped first.
    pub ending: Option<(u64, Option<Failure>)>,
}

pub struct FakeCluster {
    pub number: usize,
    pub traits: Quirks,
    pub began: Instant,
    pub server: Arc<FakeApiServer>,
    pub fault: Mutex<Option<Trouble>>,
    pub requests: Arc<Mutex<Vec<SeenRequest>>>,
}

impl FakeCluster {
    fn now(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    /// How long it takes, and what it says.
    fn respond(&self, query: &Query, is_wide: bool) -> (u64, Fetched) {
        let latency: u64 = self.traits.latency;
        let habit: Habit = if is_wide { self.traits.habit } else { Habit::Honest };
        let honest = |step: usize| Ok(self.read(query, step));
        match (*self.fault.lock(), habit) {
            (Some(Trouble::Unreachable), _) => (1, Err(Failure::Unreachable("refused".to_owned()))),
            (Some(Trouble::Status(code)), _) => (latency, Err(Failure::status(code, ""))),
            (Some(Trouble::Throttles(seconds)), _) => {
                (latency, Err(Failure::Throttled(Duration::from_secs(seconds))))
            }
            (Some(Trouble::Garbles), _) => (latency, Err(Failure::invalid("not JSON"))),
            (Some(Trouble::Forgets), _) if query.api() != Api::Resource => (latency, Ok(None)),
            (Some(Trouble::Hangs), _) | (_, Habit::Hangs) => (SILENCE, Err(Failure::Timeout)),
            (_, Habit::Empty) => (latency, Ok(Some(Readings::default()))),
            (_, Habit::NoSeries) => (latency, Ok(None)),
            (_, Habit::Halves) => (latency, honest(2)),
            (_, Habit::Refuses(code)) => (latency, Err(Failure::status(code, ""))),
            (Some(Trouble::Slow), _) | (_, Habit::Slow) => (SLOWNESS, honest(1)),
            _ => (latency, honest(1)),
        }
    }

    /// Of the pods, it takes one in each `step`.
    fn read(&self, query: &Query, step: usize) -> Option<Readings> {
        let reading = |nanos: i128| Reading {
            value: Quantity::from_nanos(nanos),
            timestamp: None,
            window_seconds: None,
        };
        let custom = |name: &str, nanos: i128| CustomValue {
            name: name.into(),
            labels: None,
            context: Arc::default(),
            reading: reading(nanos),
        };
        // Zero stands for a part that is not there.
        let (now, mut readings) = (i128::from(self.now()) + 1, Readings::default());
        let etcd = self.server.etcd.borrow();
        let picked = etcd.pods.iter().map(|(key, pod)| (key, &pod.labels)).filter(
            |((namespace, name), labels)| {
                query.namespace.as_ref().is_none_or(|asked| asked == namespace)
                    && query.pick.admits(name, labels)
            },
        );
        match query.api() {
            Api::Resource => {
                let (mut builder, mut body) = (UsageSetBuilder::default(), Vec::new());
                BodyWriter::new(&mut body, Some(now as i64), GoDuration(0));
                for ((namespace, name), labels) in picked.step_by(step) {
                    builder.push(Sample { namespace, name, labels, body: &body });
                }
                readings.usage = Arc::new(builder.finish());
            }
            Api::Custom if query.kind().is_some() => {
                readings.custom =
                    picked.step_by(step).map(|((_, name), _)| custom(name, now)).collect();
            }
            _ if !self.traits.has_series => return None,
            Api::Custom => readings.custom.push(custom("web", now * BASE.pow(self.number as u32))),
            Api::External => {
                let own: Option<String> =
                    self.traits.has_own_queue.then(|| self.number.to_string());
                for queue in own.iter().map(String::as_str).chain(["shared"]) {
                    let labels: Labels = Labels::new([("queue", queue)])?;
                    readings.external.push(ExternalValue {
                        metric: "jobs".into(),
                        labels,
                        reading: reading(now),
                    });
                }
            }
        }
        Some(readings)
    }
}

impl Source for FakeCluster {
    fn fetch<'a>(&'a self, query: &'a Query, _: &'a FetchProgress) -> BoxFuture<'a, Fetched> {
        // Callers list only the namespace `lab` whole.
        let is_wide: bool = query.kind().is_some()
            && query.pick == Pick::All
            && query.namespace.as_deref() != Some("lab");
        let (takes, fetched) = self.respond(query, is_wide);
        let mut requests = self.requests.lock();
        let position: usize = requests.len();
        requests.push(SeenRequest {
            member: self.number,
            query: query.clone(),
            is_wide,
            sent: self.now(),
            ending: None,
        });
        Box::pin(async move {
            sleep(Duration::from_millis(takes)).await;
            self.requests.lock()[position].ending =
                Some((self.now(), fetched.as_ref().err().cloned()));
            fetched
        })
    }

    fn kind(&self) -> SourceKind {
        SourceKind::Api("v1")
    }

    fn can_batch(&self, _: &Query) -> bool {
        true
    }

    fn has_offered_metrics_since(&self, _: Instant) -> bool {
        *self.fault.lock() != Some(Trouble::Forgets)
    }
}
