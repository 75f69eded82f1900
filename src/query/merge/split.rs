//! Divides one value evenly among running pods. FederatedHPA multiplies a Pods metric by the pods
//! that it sees, and so gets the value back.

use std::collections::BTreeSet;

use crate::model::quantity::Quantity;
use crate::model::value::Reading;
use crate::query::decision::Decision;
use crate::query::request::{Answer, QueryError};

pub struct Split {
    /// Each name once, in order. An autoscaler uses one value for all pods of that name.
    pub pods: Vec<String>,
    pub each: Reading,
}

/// `pods` is the decision about the running pods.
pub fn divide(whole: Answer<Reading>, pods: Decision) -> Result<Answer<Split>, QueryError> {
    let running: Vec<&String> =
        pods.views().flat_map(|(_, it)| &it.pods).map(|it| &it.name).collect();
    let (count, value) = (running.len(), whole.value.value);
    let names: Vec<String> = BTreeSet::from_iter(running).into_iter().cloned().collect();
    let each = Reading { value: portion(value, count), ..whole.value };
    let mut answer: Answer<Split> = pods.answer(Split { pods: names, each }, count)?;
    let others: Vec<String> =
        whole.warnings.into_iter().filter(|it| !answer.warnings.contains(it)).collect();
    answer.warnings.extend(others);
    Ok(answer)
}

/// Autoscalers round up, so a portion that is not rounded down would cost a replica too many.
fn portion(whole: Quantity, pods: usize) -> Quantity {
    Quantity::from_nanos(whole.nanos() / pods.max(1) as i128).in_thousandths()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STEP: i128 = 1_000_000;

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn an_autoscaler_gets_the_queue_back(queue in 0..100_000_u64, pods in 1..1_000_u64, target in 1..100_u64) {
            let each = portion(queue.to_string().parse().unwrap(), pods as usize).nanos();
            prop_assert_eq!(each % STEP, 0);
            prop_assert_eq!(((each / STEP) as u64 * pods).div_ceil(target * 1_000), queue.div_ceil(target));
        }
    }
}
