//! What a controller gets for one metric, and the replicas that it works out from that.

use serde_json::Value;

use super::arithmetic::{PodsMetric, for_average_value, for_value};
use super::spec::{Autoscaler, ScaleTarget};
use super::want::{TargetType, Want, number, scalar_text};

#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// One for each item.
    pub values: Vec<f64>,
    /// For a utilization: what one pod requests.
    pub request: Option<f64>,
    pub warnings: Vec<String>,
    /// Only fleet-metrics tells this.
    pub origin: Option<ValueOrigin>,
}

#[derive(Clone, Debug, Default)]
pub struct ValueOrigin {
    /// How many members had a part.
    pub members: usize,
    /// How many items they gave, before equal names were merged.
    pub items: usize,
    pub is_sum: bool,
    /// Whether every member is known to have no part.
    pub is_nowhere: bool,
}

/// The numbers in an answer of any of the three APIs.
pub fn values_of(want: &Want, answer: &Value) -> Vec<f64> {
    let of_item = |item: &Value| match want.is_usage() {
        true => amount_in(want, item, "/usage"),
        false => number(&scalar_text(&item["value"])),
    };
    answer["items"].as_array().into_iter().flatten().filter_map(of_item).collect()
}

/// The sum over the containers that count, of the resource in the map at `pointer`.
pub fn amount_in(want: &Want, pod: &Value, pointer: &str) -> Option<f64> {
    let containers = pod["containers"].as_array()?.iter();
    let picked = containers.filter(|it| want.container().is_none_or(|name| it["name"] == name));
    let amounts = picked.map(|it| number(&scalar_text(&it.pointer(pointer)?[&want.name])));
    amounts.reduce(|sum, more| Some(sum? + more?))?
}

impl Observed {
    pub fn sum(&self) -> f64 {
        self.values.iter().sum()
    }

    /// The value that the controller holds against the target.
    pub fn current(&self, want: &Want, workload: Option<&ScaleTarget>) -> Option<f64> {
        let mean = || self.sum() / self.values.len() as f64;
        let value: f64 = match want.target.kind {
            TargetType::Utilization => 100.0 * mean() / self.request?,
            _ if want.is_of_pods() => mean(),
            TargetType::AverageValue => self.sum() / workload?.running.max(1) as f64,
            TargetType::Value => self.sum(),
        };
        value.is_finite().then_some(value)
    }

    /// The replicas that this metric asks for, before the autoscaler's bounds. A member that Karmada
    /// cannot dial counts as seen, so that this is what the load needs.
    pub fn replicas(&self, autoscaler: &Autoscaler, want: &Want) -> Option<usize> {
        let (workload, target) = (autoscaler.workload.as_ref().ok()?, want.target.amount);
        let value: f64 = self.current(want, Some(workload)).filter(|_| target > 0.0)?;
        let (current, stranded) = (workload.replicas, workload.stranded());
        let (seen, calibration): (usize, f64) = match autoscaler.is_federated() {
            true => {
                let placed: usize = current * workload.placement.duplicates.unwrap_or(1);
                let seen: usize = placed.checked_sub(stranded).filter(|seen| *seen > 0)?;
                (seen, seen as f64 / current as f64)
            }
            false => (workload.running, 1.0),
        };
        let replicas: usize = if want.is_of_pods() {
            let items: usize = self.values.len();
            let sampled: usize = self.origin.as_ref().map_or(items, |it| it.items.max(items));
            let is_percent: bool = want.target.kind == TargetType::Utilization;
            // The controllers cut a percentage off at whole numbers.
            let (each, stand_in): (f64, f64) = if is_percent {
                ((value + 1e-6).floor(), target.max(100.0))
            } else {
                (value, target)
            };
            let missing: usize = seen.saturating_sub(sampled);
            PodsMetric { each, items, sampled, missing, stand_in }.replicas(
                target,
                current,
                calibration,
            )
        } else if want.target.kind == TargetType::Value {
            for_value(value / target, seen, current, calibration)
        } else {
            for_average_value(self.sum(), target, seen, calibration)
        };
        Some(match want.activation {
            Some(threshold) if self.sum() <= threshold && autoscaler.bounds().0 == 0 => 0,
            _ => replicas,
        })
    }
}

/// What the controller makes of all its metrics' replicas. While one is unknown, it does not scale down.
pub fn needed(autoscaler: &Autoscaler, of_metrics: &[Option<usize>]) -> Option<usize> {
    let (most, current) =
        (*of_metrics.iter().flatten().max()?, autoscaler.workload.as_ref().ok()?.replicas);
    let (least, limit): (usize, usize) = autoscaler.bounds();
    Some(if of_metrics.contains(&None) { most.max(current) } else { most }.clamp(least, limit))
}
