//! Adds up one member's pods, and lists those that do not count.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::measure::{Contribution, Total};
use crate::member::identity::hash;
use crate::member::outcome::Samples;
use crate::model::pod::PodDetails;
use crate::model::quantity::Quantity;
use crate::model::readings::Readings;
use crate::model::value::{Merge, Reading};
use crate::query::decision::Decision;
use crate::query::request::QueryError;
use crate::query::result::View;

pub struct Tally {
    pub member: Arc<str>,
    pub sum: Reading,
    /// The ids of the pods in the sum.
    pub counted: Vec<u32>,
    /// The largest of their values, in billionths.
    pub busiest: i128,
    pub uncounted: Vec<UncountedPod>,
}

pub struct UncountedPod {
    pub id: u32,
    pub why: Uncounted,
    /// In Unix seconds; `None` unless it is Ready.
    pub ready_since: Option<i64>,
    pod: Arc<PodDetails>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uncounted {
    Idle,
    Warming,
    Unsampled {
        /// Whether its source has tried to read it, and could not.
        is_failing: bool,
        /// Whether every pod has this metric, as with CPU.
        is_due: bool,
    },
}

/// The pods' values become one by `merge`. `now` is in Unix seconds.
pub fn tally(
    total: &Total,
    merge: Merge,
    member: &Arc<str>,
    view: &View,
    now: i64,
) -> Result<Tally, QueryError> {
    let source: &Readings = &view.samples.readings;
    let rows: HashMap<&str, u32> = rows_by_pod(&view.samples);
    let failing: HashSet<&str> = view.samples.missing.iter().map(|it| &*it.name).collect();
    let (mut readings, mut counted, mut uncounted) =
        (Vec::<Reading>::new(), Vec::new(), Vec::new());
    for pod in view.pods.iter().filter(|pod| has_container(total, pod)) {
        let id: u32 = hash((member, &pod.name, &pod.uid)) as u32;
        let unfit = |cause: String| {
            QueryError::Unfit(format!("pod {} in member {member} {cause}", pod.name))
        };
        let sample: Option<Reading> =
            rows.get(&*pod.name).and_then(|row| match source.custom.get(*row as usize) {
                Some(value) => Some(value.reading),
                None => total.usage_in(source.usage.sample(*row), pod),
            });
        let why: Uncounted = match total.contribution(pod, sample, now).map_err(unfit)? {
            Contribution::Counted(reading) => {
                readings.push(reading);
                counted.push(id);
                continue;
            }
            Contribution::Idle => Uncounted::Idle,
            Contribution::Warming => Uncounted::Warming,
            Contribution::Unsampled => Uncounted::Unsampled {
                is_failing: failing.contains(&*pod.name),
                is_due: total.measure.resource().is_some(),
            },
        };
        uncounted.push(UncountedPod { id, why, ready_since: pod.ready_since(), pod: pod.clone() });
    }
    let sum: Reading = match &readings[..] {
        [] => Reading { value: Quantity::default(), timestamp: Some(now), window_seconds: None },
        [first, others @ ..] => merge.apply(*first, others.iter().copied())?,
    };
    let busiest: i128 = readings.iter().map(|reading| reading.value.nanos()).fold(0, i128::max);
    Ok(Tally { member: member.clone(), sum, counted, busiest, uncounted })
}

/// Set if pods have no sample.
pub fn warning(tallies: &[Tally]) -> Option<String> {
    let pods =
        tallies.iter().flat_map(|tally| tally.uncounted.iter().map(|it| (&tally.member, it)));
    let mut unsampled = pods.filter(|(_, it)| matches!(it.why, Uncounted::Unsampled { .. }));
    let first: String =
        unsampled.next().map(|(member, it)| format!("pod {} in member {member}", it.pod.name))?;
    let happened: String = match unsampled.count() {
        0 => format!("{first} has no sample"),
        more => format!("{first} and {more} more have no sample"),
    };
    Some(format!(
        "{happened}, so the total is taken from the other pods; if this lasts, check that the pods report the metric"
    ))
}

fn has_container(total: &Total, pod: &PodDetails) -> bool {
    total.container.as_ref().is_none_or(|name| pod.has_container(name))
}

/// Some pods may lack the container, as during a rollout. If all do, its name is wrong.
pub fn require_container(total: &Total, decision: &Decision) -> Result<(), QueryError> {
    let pods = || decision.views().flat_map(|(_, view)| &view.pods);
    match (&total.container, pods().next()) {
        (Some(name), Some(pod)) if !pods().any(|pod| pod.has_container(name)) => {
            Err(QueryError::Unfit(format!(
                "pod {} has no container {name}, nor has any other matching pod",
                pod.name
            )))
        }
        _ => Ok(()),
    }
}

fn rows_by_pod(Samples { readings, rows, .. }: &Samples) -> HashMap<&str, u32> {
    let name = |row: u32| match readings.custom.get(row as usize) {
        Some(value) => &*value.name,
        None => readings.usage.key_at(row).1,
    };
    rows.iter().map(|row| (name(*row), *row)).collect()
}
