//! Estimates the parts of members that cannot be read, from the last whole answer. For a sum:
//!
//! ```text
//! growth   = read ÷ (the same members' part of the last whole answer), at least 1
//! estimate = last × growth, at most max(last, read)
//! answer   = read + estimate, at least the last whole answer
//! ```
//!
//! The number of replicas is no input, so an autoscaler's own steps cannot feed it.

use std::collections::{BTreeMap, BTreeSet};

use super::decision::{MemberDecision, Numbers};
use crate::checkpoint::last_known::MemberPart;
use crate::model::labels::Labels;
use crate::model::quantity::{Quantity, QuantityError};
use crate::model::value::{Merge, Reading};

const THOUSANDTH: f64 = 1e6;

pub fn merge_parts<'a>(
    merge: Merge,
    parts: impl IntoIterator<Item = &'a MemberPart>,
) -> Result<Numbers, QuantityError> {
    let mut by_series: BTreeMap<&Labels, Vec<Reading>> = BTreeMap::new();
    for part in parts {
        by_series.entry(&part.series).or_default().push(part.reading);
    }
    let apply = |(series, readings): (&Labels, Vec<Reading>)| {
        Ok((series.clone(), merge.apply(readings[0], readings[1..].iter().copied())?))
    };
    by_series.into_iter().map(apply).collect()
}

/// `value` times `to ÷ from`, to the nearest thousandth.
fn scaled(value: i128, to: i128, from: i128) -> i128 {
    let thousandths: f64 = (value as f64 * (to as f64 / from as f64) / THOUSANDTH).round();
    if to == from { value } else { (thousandths as i128).saturating_mul(THOUSANDTH as i128) }
}

/// What the unknown members count for in a sum. They gave `last` when the others gave `before`.
fn estimate_of_sum(read: i128, before: i128, last: i128) -> i128 {
    let grown: i128 = match read > before && last > 0 {
        true => scaled(last, read, before.max(0)).clamp(last, last.max(read)),
        false => last,
    };
    grown.max(last.saturating_add(before).saturating_sub(read))
}

/// Members that are gone strand their share of the replicas, which is more than their share of the load
/// if their pods were the less busy ones. That counts as far as their load has turned up in the others.
fn estimate_of_stranded(read: i128, before: i128, last: i128, [lost, left]: [i128; 2]) -> i128 {
    match last > 0 && left > 0 {
        true => scaled(
            scaled(read, lost.min(left), left),
            read.saturating_sub(before).clamp(0, last),
            last,
        ),
        false => i128::MIN,
    }
}

fn sum<'a>(parts: impl Iterator<Item = &'a MemberPart>) -> i128 {
    parts.fold(0, |sum, part| sum.saturating_add(part.reading.value.nanos()))
}

fn with_value(part: &MemberPart, nanos: i128) -> Result<MemberPart, QuantityError> {
    // Adding to the old value keeps its notation.
    let more: i128 =
        nanos.checked_sub(part.reading.value.nanos()).ok_or(QuantityError::OutOfRange)?;
    let value: Quantity = part.reading.value.checked_add(Quantity::from_nanos(more))?;
    Ok(MemberPart { reading: Reading { value, ..part.reading }, ..part.clone() })
}

pub struct Estimator<'a> {
    pub merge: Merge,
    /// Only if the unknown members may be gone: how many pods they ran, and how many the others.
    pub pods: Option<[i128; 2]>,
    pub read: &'a [MemberPart],
    /// What the unknown members have given since, or give in part.
    pub seen: &'a [MemberPart],
    /// Of the last whole answer: the parts of the members that are read now, and of the unknown ones.
    pub read_before: Vec<&'a MemberPart>,
    pub lost: Vec<&'a MemberPart>,
}

impl Estimator<'_> {
    /// Whether each lost series is still read by a member that gave about as much or more for it.
    /// Then they all read one thing, such as a queue.
    pub fn is_read_elsewhere(&self) -> bool {
        let is_read = |old: &&&MemberPart| {
            self.read.iter().any(|it| it.member == old.member && it.series == old.series)
        };
        let mut highest: BTreeMap<&Labels, i128> = BTreeMap::new();
        for part in self.read_before.iter().filter(is_read) {
            let known: &mut i128 = highest.entry(&part.series).or_insert(i128::MIN);
            *known = part.reading.value.nanos().max(*known);
        }
        self.lost.iter().all(|lost| {
            highest.get(&lost.series).is_some_and(|it| *it >= lost.reading.value.nanos() / 10 * 9)
        })
    }

    /// The numbers, and the parts that stand in for the unknown members. Objects and ratios are estimated
    /// one by one. Other external series are estimated together, since an autoscaler adds them up.
    pub fn run(
        &self,
        is_one_by_one: bool,
        members: &[MemberDecision],
    ) -> Result<(Numbers, Vec<MemberPart>), QuantityError> {
        let before = || self.read_before.iter().chain(&self.lost).copied();
        let all_series: BTreeSet<&Labels> = before().map(|part| &part.series).collect();
        // External series that no two members share are added up, whatever the merge.
        let is_sum: bool =
            self.merge == Merge::Sum || !is_one_by_one && all_series.len() == before().count();
        let mut estimates: Vec<MemberPart> = Vec::new();
        match (is_sum, is_one_by_one) {
            (true, true) => {
                for object in all_series {
                    estimates.extend(self.grow(|part| part.series == *object, members)?);
                }
            }
            (true, false) => estimates = self.grow(|_| true, members)?,
            _ => estimates.extend(self.lost.iter().copied().cloned()),
        }
        for seen in self.seen {
            match estimates
                .iter_mut()
                .find(|it| it.member == seen.member && it.series == seen.series)
            {
                Some(it) if is_sum && it.reading.value.nanos() > seen.reading.value.nanos() => {}
                Some(it) => *it = seen.clone(),
                None => estimates.push(seen.clone()),
            }
        }
        let mut numbers: Numbers = merge_parts(self.merge, self.read.iter().chain(&estimates))?;
        if !is_sum {
            for (series, floor) in merge_parts(self.merge, before())? {
                let lower =
                    numbers.get_mut(&series).filter(|it| it.value.nanos() < floor.value.nanos());
                lower.into_iter().for_each(|reading| *reading = floor);
            }
        }
        Ok((numbers, estimates))
    }

    /// Estimates one sum, and spreads that over its lost parts.
    fn grow(
        &self,
        is_in_sum: impl Fn(&MemberPart) -> bool,
        members: &[MemberDecision],
    ) -> Result<Vec<MemberPart>, QuantityError> {
        let lost: Vec<&MemberPart> = self.lost.iter().copied().filter(|it| is_in_sum(it)).collect();
        let before = || self.read_before.iter().copied().filter(|it| is_in_sum(it));
        let (read, last) =
            (sum(self.read.iter().filter(|it| is_in_sum(it))), sum(lost.iter().copied()));
        let stranded: Option<i128> =
            self.pods.map(|it| estimate_of_stranded(read, sum(before()), last, it));
        let estimate: i128 =
            stranded.into_iter().fold(estimate_of_sum(read, sum(before()), last), i128::max);
        let Some((first, others)) = lost.split_first() else {
            // A member that had no part adds nothing, and keeps the answer from falling.
            let unknown = members.iter().find(|member| member.unknown_since.is_some());
            let Some(old) = before().next().filter(|_| estimate != 0) else {
                return Ok(Vec::new());
            };
            let member = unknown.map_or_else(|| "".into(), |member| member.name.clone());
            return Ok(vec![with_value(&MemberPart { member, ..old.clone() }, estimate)?]);
        };
        let share = |part: &&MemberPart| {
            let own: i128 = part.reading.value.nanos();
            with_value(part, if last > 0 { scaled(own, estimate, last) } else { own })
        };
        let mut parts: Vec<MemberPart> = others.iter().map(share).collect::<Result<_, _>>()?;
        parts.insert(0, with_value(first, estimate.saturating_sub(sum(parts.iter())))?);
        Ok(parts)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
            #![proptest_config(crate::model::seeded())]

            #[test]
            fn an_estimate_follows_a_rise_and_invents_nothing(
                [read, more, before, last] in prop::array::uniform4(0..100_000_i128).prop_map(|all| all.map(|it| it * 1_000_000)),
            ) {
                let answer = |read: i128| read + estimate_of_sum(read, before, last);
                prop_assert!(answer(read) >= (before + last).max(read + last));
                prop_assert!(answer(read) <= (before + last).max(read + last).max(2 * read));
                prop_assert!(answer(read + more) >= answer(read));
                prop_assert_eq!(answer(before), before + last);
                prop_assert!(last > before || answer(3 * before) == 3 * (before + last));
            }

            #[test]
            fn no_numbers_make_it_panic(read: i128, before: i128, last: i128) {
                prop_assert!(estimate_of_sum(read, before, last) >= last);
    prop_assert!(estimate_of_stranded(read, before, last, [3, 2]) <= read.saturating_abs().saturating_mul(2));
            }
        }
}
