//! Whether an autoscaler would act differently on two servers' answers, while the load moves.

use super::observation::Observed;
use super::want::Want;

/// The replicas that each round of answers implied: the adapter's, then ours. `None` where there was no answer.
#[derive(Debug, Default)]
pub struct Rounds(pub Vec<[Option<usize>; 2]>);

impl Rounds {
    /// Two servers read a moving value at slightly different times. So they differ only if all of one's
    /// results lie above all of the other's, or if only one ever answers.
    pub fn differ(&self) -> bool {
        let range = |side: usize| {
            let counts = || self.0.iter().filter_map(move |round| round[side]);
            counts().min().zip(counts().max())
        };
        match (range(0), range(1)) {
            (Some(theirs), Some(ours)) => theirs.1 < ours.0 || ours.1 < theirs.0,
            (theirs, ours) => theirs.is_some() != ours.is_some(),
        }
    }
}

/// Why two answers differ, where that is known.
pub fn reasons(want: &Want, [theirs, ours]: [&Result<Observed, String>; 2]) -> Vec<String> {
    let (theirs, ours): (&Observed, &Observed) = match (theirs, ours) {
        (Ok(theirs), Ok(ours)) => (theirs, ours),
        (Err(_), Ok(_)) if want.is_derived() => {
            return vec!["only fleet-metrics has this metric".to_owned()];
        }
        _ => {
            let said = |who: &str, answer: &Result<Observed, String>| {
                Some(format!("{who}: {}", answer.as_ref().err()?))
            };
            return [said("the adapter", theirs), said("fleet-metrics", ours)]
                .into_iter()
                .flatten()
                .collect();
        }
    };
    let mut reasons: Vec<String> =
        ours.warnings.iter().map(|it| format!("fleet-metrics: {it}")).collect();
    let origin = ours.origin.clone().unwrap_or_default();
    if theirs.sum() > ours.sum() * 1.1 && origin.members > 1 && !origin.is_sum && !want.is_usage() {
        let what: &str = match want.is_of_pods() {
            true if origin.items <= ours.values.len() => return reasons,
            true => {
                "pods of one name run in several members; the adapter adds their values, and fleet-metrics takes the mean"
            }
            false => "the adapter adds the members' values, and fleet-metrics does not",
        };
        reasons
            .push(format!("{what}; adjust the target, or keep the sum with a rule's `merge: sum`"));
    } else if theirs.values.len() != ours.values.len() {
        let counts: [usize; 2] = [theirs, ours].map(|it| it.values.len());
        reasons.push(format!(
            "the adapter gives {} items, and fleet-metrics {}",
            counts[0], counts[1]
        ));
    }
    reasons
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_difference_counts() {
        // Zero stands for no answer.
        for (theirs, ours, expected) in [
            ([8, 8, 8], [8, 8, 8], false),
            ([8, 8, 8], [4, 4, 4], true),
            ([8, 9, 10], [9, 10, 11], false),
            ([16, 18, 20], [8, 9, 10], true),
            ([8, 0, 8], [8, 8, 8], false),
            ([8, 0, 8], [4, 4, 0], true),
            ([0, 0, 0], [8, 8, 8], true),
            ([0, 0, 0], [0, 0, 0], false),
        ] {
            let rounds =
                (0..3).map(|at| [theirs[at], ours[at]].map(|it: usize| (it > 0).then_some(it)));
            assert_eq!(Rounds(rounds.collect()).differ(), expected, "{theirs:?} {ours:?}");
        }
    }
}
