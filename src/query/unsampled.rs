//! What the pods that have no usable sample count for in a total.
//!
//! The autoscaler that reads a total sees no pods, and we do not know its target. So such a pod
//! counts for whatever moves the total least, up to the value of the busiest pod. A new pod may
//! count for nothing, since the others' samples still show the load that it is taking from them.
//! One whose samples have stopped counts for at least the mean of the others.

use super::merge::totals::{Tally, Uncounted, UncountedPod};
use crate::checkpoint::last_known::{KnownPod, LastKnown, PodRecord};
use crate::model::pod::START_SECONDS;
use crate::model::quantity::Quantity;

/// By then the samples of the older pods no longer show the load that a new one has taken.
pub const HANDOVER_SECONDS: i64 = 60;

pub struct Filled {
    /// For each tally, in billionths.
    pub additions: Vec<i128>,
    pub record: PodRecord,
    /// When the samples of the first Ready pod stopped, in Unix seconds.
    pub unknown_since: Option<i64>,
    /// There are pods, none counts, and no earlier answer stands in.
    pub is_baseless: bool,
}

/// Between which values a pod counts.
#[derive(Clone, Copy, PartialEq)]
enum Range {
    Nothing,
    Mean,
    UpToBusiest,
    MeanToBusiest,
}

/// `is_unknown` tells the members that are estimated as a whole. `now` is in Unix seconds.
pub fn fill(
    tallies: &[Tally],
    last: Option<&LastKnown>,
    is_unknown: impl Fn(&str) -> bool,
    now: i64,
) -> Filled {
    let before: Option<&PodRecord> = last.and_then(|last| last.pods.as_ref());
    let counted = tallies.iter().flat_map(|tally| &tally.counted);
    let mut known: Vec<KnownPod> =
        counted.map(|id| KnownPod { id: *id, had_sample: true, uncounted_since: None }).collect();
    let sum: i128 = tallies.iter().fold(0, |sum, it| sum.saturating_add(it.sum.value.nanos()));
    let (count, mean): (usize, i128) = (known.len(), sum / known.len().max(1) as i128);
    // When every pod starts anew, the load has not gone.
    let is_weighed = |pod: &&UncountedPod| pod.why != Uncounted::Idle || count == 0;
    let (mut unknown_since, mut is_all_sampled): (Option<i64>, bool) = (None, true);
    let mut weigh = |pod: &UncountedPod| {
        let (range, kept) = range_of(pod, last, now);
        let since: Option<i64> = kept.and_then(|it| it.uncounted_since).map(i64::from);
        if range == Range::MeanToBusiest {
            unknown_since = unknown_since.into_iter().chain(since).min();
        }
        is_all_sampled &= kept.is_some();
        known.extend(kept);
        range
    };
    let ranges: Vec<Vec<Range>> = tallies
        .iter()
        .map(|it| it.uncounted.iter().filter(is_weighed).map(&mut weigh).collect())
        .collect();
    let all = || ranges.iter().flatten();
    let is_open: bool =
        before.is_some() && all().any(|it| matches!(it, Range::UpToBusiest | Range::MeanToBusiest));
    let earlier: i128 = before.filter(|_| is_open).map_or(0, |it| it.busiest.nanos());
    let busiest: i128 = tallies.iter().map(|tally| tally.busiest).fold(earlier, i128::max);
    let [least, most] = all().fold([0; 2], |[least, most]: [i128; 2], range| {
        let [low, high]: [i128; 2] = match range {
            Range::Nothing => [0, 0],
            Range::Mean => [mean, mean],
            Range::UpToBusiest => [0, busiest],
            Range::MeanToBusiest => [mean, busiest],
        };
        [least.saturating_add(low), most.saturating_add(high)]
    });
    let previous: Option<i128> = before.map(|it| {
        let of_readable = it.sums.iter().filter(|(member, _)| !is_unknown(member));
        of_readable.fold(0, |sum: i128, (_, own)| sum.saturating_add(own.nanos()))
    });
    let mut left: i128 = previous.map_or(least, |it| it.saturating_sub(sum).min(most).max(least));
    let weight =
        |ranges: &[Range]| ranges.iter().filter(|it| **it != Range::Nothing).count() as i128;
    let mut pods_left: i128 = ranges.iter().map(|own| weight(own)).sum();
    let mut take_share = |own: &Vec<Range>| {
        let share: i128 =
            if weight(own) == pods_left { left } else { left / pods_left * weight(own) };
        (left, pods_left) = (left - share, pods_left - weight(own));
        share
    };
    let additions: Vec<i128> = ranges.iter().map(&mut take_share).collect();
    let sums = tallies.iter().zip(&additions).map(|(tally, addition)| {
        (
            tally.member.clone(),
            Quantity::from_nanos(tally.sum.value.nanos().saturating_add(*addition)),
        )
    });
    known.sort_unstable_by_key(|pod| pod.id);
    let (sums, busiest) = (sums.collect(), Quantity::from_nanos(busiest));
    Filled {
        record: PodRecord { sums, busiest, is_all_sampled, known: Some(known) },
        is_baseless: count == 0 && all().next().is_some() && !is_open,
        additions,
        unknown_since,
    }
}

/// Also gives what to remember of the pod; nothing, if it never had the metric and is not expected to.
fn range_of(pod: &UncountedPod, last: Option<&LastKnown>, now: i64) -> (Range, Option<KnownPod>) {
    let before: Option<&PodRecord> = last.and_then(|last| last.pods.as_ref());
    let prior: Option<KnownPod> = before.and_then(|it| {
        let known: &[KnownPod] = it.known.as_deref()?;
        known.get(known.binary_search_by_key(&pod.id, |it| it.id).ok()?).copied()
    });
    let since: u32 = prior.and_then(|it| it.uncounted_since).unwrap_or(now as u32);
    let keep =
        |had_sample: bool| Some(KnownPod { id: pod.id, had_sample, uncounted_since: Some(since) });
    let was_settled =
        |at: i64| pod.ready_since.is_some_and(|since| since.saturating_add(START_SECONDS) <= at);
    let is_like_others: bool = match pod.why {
        Uncounted::Unsampled { is_failing, is_due } if pod.ready_since.is_some() => {
            let had_sample: bool = match before.zip(last) {
                Some((PodRecord { known: None, is_all_sampled, .. }, last)) => {
                    *is_all_sampled && was_settled(last.asked_at / 1_000)
                }
                _ => prior.is_some_and(|it| it.had_sample),
            };
            if had_sample || is_failing && was_settled(now) {
                return (Range::MeanToBusiest, keep(true));
            }
            is_due || !was_settled(now)
        }
        _ => false,
    };
    let is_silent: bool = matches!(pod.why, Uncounted::Unsampled { .. }) && !is_like_others;
    // One that may never get this metric is not presumed busy so soon.
    let is_overdue: bool = matches!(pod.why, Uncounted::Unsampled { is_failing, is_due } if is_failing || is_due)
        && pod
            .ready_since
            .is_some_and(|at| at.max(since.into()).saturating_add(HANDOVER_SECONDS) <= now);
    match prior {
        _ if is_overdue => (Range::Mean, keep(false)),
        None if is_silent => (Range::Nothing, None),
        _ if before.is_some() && now < i64::from(since) + START_SECONDS => {
            (Range::UpToBusiest, keep(false))
        }
        _ if is_like_others => (Range::Mean, keep(false)),
        _ => (Range::Nothing, keep(false).filter(|_| !is_silent)),
    }
}
