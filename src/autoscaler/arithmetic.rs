//! What the stock autoscaler and FederatedHPA make of a value, with their default settings. It
//! follows `replica_calculator.go` and the controller of each.

use std::collections::VecDeque;
use std::time::Duration;

pub const SYNC_PERIOD: Duration = Duration::from_secs(15);
pub const STABILIZATION: Duration = Duration::from_secs(300);
const TOLERANCE: f64 = 0.1;

fn is_tolerable(ratio: f64) -> bool {
    (1.0 - ratio).abs() <= TOLERANCE
}

/// For an `Object` or `External` metric with an `AverageValue` target. `calibration` is the share
/// of the replicas that FederatedHPA can see, which it divides by twice; for the stock autoscaler it is 1.
pub fn for_average_value(value: f64, target: f64, seen_replicas: usize, calibration: f64) -> usize {
    let replicas: f64 = match is_tolerable(value / (target * seen_replicas as f64)) {
        true => seen_replicas as f64,
        false => (value / target / calibration).ceil(),
    };
    (replicas / calibration).ceil() as usize
}

/// For a `Pods` metric whose `items` all have one value.
#[derive(Clone, Copy, Debug)]
pub struct PodsMetric {
    pub each: f64,
    pub items: usize,
    /// The pods that the controller sees, with and without an item.
    pub sampled: usize,
    pub missing: usize,
}

impl PodsMetric {
    pub fn replicas(self, target: f64, current: usize, calibration: f64) -> usize {
        let (ratio, items, missing) = (self.each / target, self.items as f64, self.missing as f64);
        if self.missing == 0 {
            let wanted: f64 = (ratio * self.sampled as f64 / calibration).ceil();
            return if is_tolerable(ratio) { current } else { wanted as usize };
        }
        // A pod without a sample is idle in a scale-up, and on target in a scale-down.
        let damped: f64 =
            (ratio * items + if ratio < 1.0 { missing } else { 0.0 }) / (items + missing);
        let wanted = (damped * (items + missing) / calibration).ceil() as usize;
        let is_contrary: bool =
            (ratio < 1.0) != (damped < 1.0) || (damped < 1.0) != (wanted < current);
        if is_tolerable(damped) || is_contrary { current } else { wanted }
    }
}

/// What a controller remembers of one autoscaler.
#[derive(Debug, Default)]
pub struct Stabilizer {
    /// Each with the time since the start.
    recommendations: VecDeque<(Duration, usize)>,
    errors: u32,
}

impl Stabilizer {
    /// The highest recommendation of the last five minutes, at most twice the current count or 4.
    pub fn replicas(&mut self, now: Duration, current: usize, recommended: usize) -> usize {
        self.errors = 0;
        if self.recommendations.is_empty() {
            self.recommendations.push_back((now, current));
        }
        self.recommendations.retain(|(at, _)| *at + STABILIZATION >= now);
        self.recommendations.push_back((now, recommended));
        let highest = self.recommendations.iter().map(|(_, count)| *count).max();
        highest.unwrap_or(current).clamp(1, (2 * current).max(4))
    }

    /// FederatedHPA's pause after one more error. The stock autoscaler keeps its period.
    pub fn back_off(&mut self) -> Duration {
        self.errors += 1;
        (Duration::from_millis(5) * (1 << (self.errors - 1).min(20)))
            .min(Duration::from_secs(1_000))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_what_the_controllers_do() {
        assert_eq!(
            [430.0, 450.0, 350.0].map(|value| for_average_value(value, 50.0, 8, 1.0)),
            [8, 9, 7]
        );
        assert_eq!(for_average_value(400.0, 50.0, 4, 0.5), 32);
        let half = |each: f64| {
            PodsMetric { each, items: 4, sampled: 4, missing: 4 }.replicas(50.0, 8, 1.0)
        };
        assert_eq!([25.0, 75.0, 100.0, 150.0].map(half), [6, 8, 8, 12]);
        let mut memory = Stabilizer::default();
        let steps = [(0, 2, 9), (15, 4, 9), (30, 8, 3), (316, 9, 3)];
        assert_eq!(
            steps.map(|(at, from, to)| memory.replicas(Duration::from_secs(at), from, to)),
            [4, 8, 9, 3]
        );
        assert_eq!((0..30).map(|_| memory.back_off()).last(), Some(Duration::from_secs(1_000)));
    }
}
