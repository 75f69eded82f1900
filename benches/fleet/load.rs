//! Drives a server, at a pace or flat out, and measures one stretch of that.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until};

use crate::layout::{Fleet, Probe};
use crate::subject::Subject;

pub const PERIOD: Duration = Duration::from_secs(15);
const CONCURRENCY: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Each query once in every 15 seconds, or as near as the server allows.
    Autoscaler,
    FlatOut,
}

#[derive(Clone, Copy, Debug)]
pub struct Measured {
    pub per_second: f64,
    pub cpu_ms_per_query: f64,
    pub p99_ms: f64,
    pub requests_per_query: f64,
    pub bytes_per_query: f64,
    pub peak_mib: f64,
    pub flagged_in_warm_up: usize,
}

pub fn median(runs: &[Measured], read: fn(&Measured) -> f64) -> f64 {
    let mut values: Vec<f64> = runs.iter().map(read).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

pub fn p99(mut latencies: Vec<Duration>) -> f64 {
    latencies.sort();
    milliseconds(latencies[(latencies.len() * 99).div_ceil(100) - 1])
}

/// Asks `probes` round and round until dropped.
pub async fn drive(probes: &[Probe], pace: Pace, ask: impl AsyncFn(&Probe)) {
    let (began, next) = (Instant::now(), Cell::new(0_usize));
    let worker = async || loop {
        let number: usize = next.replace(next.get() + 1);
        if pace == Pace::Autoscaler {
            sleep_until(began + PERIOD.mul_f64((number as f64 + 0.5) / probes.len() as f64)).await;
        }
        ask(&probes[number % probes.len()]).await;
    };
    join_all((0..CONCURRENCY).map(|_| worker())).await;
}

/// Every answer must be right. During the warm-up, which is short for the peer as it has no cache,
/// it may be flagged instead.
pub async fn measure(
    fleet: &Fleet,
    subject: &Subject,
    probes: &[Probe],
    pace: Pace,
    [warm_up, window]: [u64; 2],
) -> Measured {
    let latencies: RefCell<Vec<Duration>> = RefCell::default();
    let warm_at = Instant::now()
        + Duration::from_secs(if subject.is_ours { warm_up } else { warm_up.min(3) });
    let flagged = Cell::new(0_usize);
    let load = drive(probes, pace, async |probe| {
        if Instant::now() < warm_at {
            let answer = subject.ask(probe).await;
            let is_flagged: bool = answer.code == 503 || !answer.warnings().is_empty();
            assert!(is_flagged || probe.is_answered_by(&answer), "{}: {}", probe.path, answer.code);
            return flagged.set(flagged.get() + usize::from(is_flagged));
        }
        let took: Duration = subject.time(probe).await;
        latencies.borrow_mut().push(took);
    });
    let observe = async {
        sleep_until(warm_at).await;
        subject.usage().take_peak();
        let (cpu, before) = (subject.usage().cpu(), fleet.traffic());
        sleep(Duration::from_secs(window)).await;
        let (queries, after) = (latencies.borrow().len() as f64, fleet.traffic());
        Measured {
            per_second: queries / window as f64,
            cpu_ms_per_query: milliseconds(subject.usage().cpu() - cpu) / queries,
            p99_ms: p99(latencies.take()),
            requests_per_query: (after.requests - before.requests) as f64 / queries,
            bytes_per_query: (after.bytes_sent - before.bytes_sent) as f64 / queries,
            peak_mib: subject.usage().take_peak(),
            flagged_in_warm_up: flagged.get(),
        }
    };
    tokio::select! {
        () = load => unreachable!("the load runs until it is dropped"),
        measured = observe => measured,
    }
}

/// Figures by name: ours first, and then the peer's under the same names.
#[derive(Default)]
pub struct Report(Vec<(String, f64)>);

impl Report {
    pub fn add(&mut self, subject: &Subject, name: &str, value: f64) {
        let ours = self.0.iter().find(|(known, _)| known == name).map(|(_, ours)| *ours);
        let ratio: String =
            ours.map_or_else(String::new, |ours| format!("   peer/ours {:.2}", value / ours));
        println!("{}  {name:<62}{value:>12.3}{ratio}", subject.name());
        self.0.push((name.to_owned(), value));
    }
}
