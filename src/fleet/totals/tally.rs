//! Adds up what a survey found, and lists what it leaves in doubt.

use std::collections::HashMap;
use std::sync::Arc;

use super::hold::{Doubt, Tally};
use super::measure::{Contribution, Total};
use crate::fleet::shares::{QueryError, Share};
use crate::fleet::survey::Survey;
use crate::fleet::verdict::Verdict;
use crate::member::evidence::View;
use crate::member::identity::hash;
use crate::model::pod::PodDetails;
use crate::model::quantity::Quantity;
use crate::model::sum::Sum;
use crate::model::value::{Merge, Reading};

pub struct Tallied {
    pub tally: Tally,
    /// Set if pods have no sample.
    pub warning: Option<String>,
    /// Each readable member's part of the sum.
    pub parts: Vec<(Arc<str>, Sum)>,
}

/// `now` is in Unix seconds.
pub fn tally(total: &Total, survey: &Survey, now: i64) -> Result<Tallied, QueryError> {
    let (mut readings, mut doubts): (Vec<Reading>, Vec<(u64, Doubt)>) = Default::default();
    let (mut idle, mut unsampled): (Vec<u64>, Vec<String>) = Default::default();
    let mut parts: Vec<(Arc<str>, Sum)> = Vec::new();
    require_container(total, survey)?;
    for (Share { member, verdict }, pods) in survey.readable() {
        let samples: HashMap<&str, Reading> =
            verdict.view().map(|it| samples(total, it)).unwrap_or_default();
        let first: usize = readings.len();
        for pod in pods.iter().filter(|pod| has_container(total, pod)) {
            let (describe, key) = (
                || format!("pod {} in member {member}", pod.name),
                || hash((member, &pod.name, &pod.uid)),
            );
            let contribution =
                total.contribution(pod, samples.get(pod.name.as_str()).copied(), now);
            match contribution
                .map_err(|cause| QueryError::Unfit(format!("{} {cause}", describe())))?
            {
                Contribution::Counted(reading) => readings.push(reading),
                Contribution::Idle => idle.push(key()),
                Contribution::Warming => doubts.push((key(), Doubt::Pod { is_like_others: false })),
                Contribution::Unsampled { is_like_others } => {
                    doubts.push((key(), Doubt::Pod { is_like_others }));
                    unsampled.push(describe());
                }
            }
        }
        parts.push((member.clone(), Sum::of_values(readings[first..].iter().map(|it| it.value))));
    }
    // When every pod starts anew, the load has not gone.
    if readings.is_empty() {
        doubts.extend(idle.into_iter().map(|key| (key, Doubt::Pod { is_like_others: false })));
    }
    for Share { member, verdict } in &survey.shares.list {
        match verdict {
            Verdict::Stale(..) => doubts.push((hash(member), Doubt::Stale)),
            Verdict::Missing(..) | Verdict::NoRoute(_) => {
                doubts.push((hash(member), Doubt::Missing))
            }
            Verdict::Fresh(_) | Verdict::Absent(_) | Verdict::LeftOut(_) => {}
        }
    }
    if !survey.shares.unread.is_empty() {
        doubts.push((0, Doubt::Missing));
    }
    let sum: Reading = match &readings[..] {
        [] => Reading { value: Quantity::default(), timestamp: Some(now), window_seconds: None },
        [first, others @ ..] => Merge::Sum.apply(*first, others.iter().copied())?,
    };
    let busiest: i128 = readings.iter().map(|reading| reading.value.nanos()).fold(0, i128::max);
    let warning: Option<String> = match &unsampled[..] {
        [] => None,
        [only] => Some(format!("{only} has no sample")),
        [first, others @ ..] => Some(format!("{first} and {} more have no sample", others.len())),
    };
    Ok(Tallied { tally: Tally { sum, counted: readings.len(), busiest, doubts }, warning, parts })
}

fn has_container(total: &Total, pod: &PodDetails) -> bool {
    total.container.as_ref().is_none_or(|name| pod.has_container(name))
}

/// Some pods may lack the container, as during a rollout. If all do, its name is wrong.
fn require_container(total: &Total, survey: &Survey) -> Result<(), QueryError> {
    let pods = || survey.readable().flat_map(|(_, pods): (_, &[Arc<PodDetails>])| pods);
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

/// By pod name.
fn samples<'a>(total: &Total, View { readings, rows, .. }: &'a View) -> HashMap<&'a str, Reading> {
    let read = |row: &u32| match readings.custom.get(*row as usize) {
        Some(value) => Some((&*value.name, value.reading)),
        None => Some((readings.usage.key_at(*row).1, total.usage_in(readings.usage.sample(*row))?)),
    };
    rows.iter().filter_map(read).collect()
}
