//! Tells a counter that was reset from one that flips between the values of several workers, as
//! when each process of a server counts for itself and any of them answers a scrape.

/// A flipping counter has to rise for this many scrapes in a row before it gives a rate again.
const STEADY_SCRAPES: u32 = 4;
/// For this many scrapes after a fall, a return to the old value counts as a flip.
const WATCHFUL_SCRAPES: u32 = 40;

/// One series in two scrapes. `series` is the text before its value.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub series: &'a str,
    pub before: f64,
    pub after: f64,
}

/// The recent past of a counter that has fallen.
#[derive(Clone, Debug, PartialEq)]
pub struct Fall {
    series: Box<str>,
    from: f64,
    has_flipped: bool,
    /// The scrapes since it last fell or jumped back.
    calm: u32,
}

impl Fall {
    /// What is left to remember after the series of one counter have taken these steps.
    pub fn follow(known: Option<&Self>, steps: &[Change<'_>]) -> Option<Self> {
        if let Some(step) = steps.iter().find(|step| step.after < step.before) {
            let has_flipped: bool =
                known.is_some_and(|it| it.has_flipped || it.calm < STEADY_SCRAPES);
            return Some(Self {
                series: step.series.into(),
                from: step.before,
                has_flipped,
                calm: 0,
            });
        }
        let known: &Self = known?;
        let jumps_back = |step: &Change<'_>| {
            step.series == &*known.series && step.before < known.from && step.after >= known.from
        };
        match steps.iter().any(jumps_back) {
            true => Some(Self { has_flipped: true, calm: 0, ..known.clone() }),
            false => (known.calm < WATCHFUL_SCRAPES)
                .then(|| Self { calm: known.calm + 1, ..known.clone() }),
        }
    }

    pub fn is_flipping(&self) -> bool {
        self.has_flipped && self.calm < STEADY_SCRAPES
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// The increases that would be served; `None` where there is no rate.
    fn increases(values: &[f64]) -> Vec<Option<f64>> {
        let mut fall: Option<Fall> = None;
        let served = values.windows(2).map(|pair| {
            fall = Fall::follow(
                fall.as_ref(),
                &[Change { series: "c", before: pair[0], after: pair[1] }],
            );
            (pair[1] >= pair[0] && !fall.as_ref().is_some_and(Fall::is_flipping))
                .then(|| pair[1] - pair[0])
        });
        served.collect()
    }

    #[test]
    fn a_reset_costs_one_interval_and_a_flip_costs_more() {
        assert_eq!(increases(&[900.0, 910.0, 5.0, 15.0]), [Some(10.0), None, Some(10.0)]);
        let flipped = increases(&[900.0, 5.0, 910.0, 911.0, 912.0, 913.0, 914.0]);
        assert_eq!(flipped, [None, None, None, None, None, Some(1.0)]);
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn two_workers_never_give_the_difference_between_them(picks in prop::collection::vec(any::<bool>(), 1..40)) {
            let workers = [true].into_iter().chain(picks).enumerate();
            let values: Vec<f64> = workers.map(|(time, is_busy)| time as f64 + if is_busy { 5_000.0 } else { 0.0 }).collect();
            prop_assert!(increases(&values).into_iter().flatten().all(|increase| increase == 1.0));
        }
    }
}
