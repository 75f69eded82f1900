//! What the stock autoscaler and FederatedHPA make of a value, with their default settings. It
//! follows `replica_calculator.go` and the controller of each.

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

/// For an `Object` or `External` metric with a `Value` target.
pub fn for_value(ratio: f64, ready_pods: usize, current: usize, calibration: f64) -> usize {
    match current {
        0 => ratio.ceil() as usize,
        _ if is_tolerable(ratio) => current,
        _ => (ratio * ready_pods as f64 / calibration).ceil() as usize,
    }
}

/// For a metric of pods, whose `items` have the mean `each`.
#[derive(Clone, Copy, Debug)]
pub struct PodsMetric {
    pub each: f64,
    pub items: usize,
    /// The pods that the controller sees, with and without an item.
    pub sampled: usize,
    pub missing: usize,
    /// What a pod without an item counts for in a scale-down.
    pub stand_in: f64,
}

impl PodsMetric {
    pub fn replicas(self, target: f64, current: usize, calibration: f64) -> usize {
        let (ratio, items, missing) = (self.each / target, self.items as f64, self.missing as f64);
        if self.missing == 0 {
            let wanted: f64 = (ratio * self.sampled as f64 / calibration).ceil();
            return if is_tolerable(ratio) { current } else { wanted as usize };
        }
        // A pod without a sample is idle in a scale-up.
        let stand_in: f64 = if ratio < 1.0 { self.stand_in / target } else { 0.0 };
        let damped: f64 = (ratio * items + stand_in * missing) / (items + missing);
        let wanted = (damped * (items + missing) / calibration).ceil() as usize;
        let is_contrary: bool =
            (ratio < 1.0) != (damped < 1.0) || (damped < 1.0) != (wanted < current);
        if is_tolerable(damped) || is_contrary { current } else { wanted }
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
            PodsMetric { each, items: 4, sampled: 4, missing: 4, stand_in: 50.0 }
                .replicas(50.0, 8, 1.0)
        };
        assert_eq!([25.0, 75.0, 100.0, 150.0].map(half), [6, 8, 8, 12]);
    }
}
