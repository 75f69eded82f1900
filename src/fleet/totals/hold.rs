//! Keeps a total from falling for any reason but a fall in load.
//!
//! The autoscaler that reads a total sees no pods, and we do not know its target. So whatever is in
//! doubt is given the value that moves the total least: a pod counts for anything between nothing and
//! the busiest pod, and a lost member for anything at all.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::quantity::Quantity;
use crate::model::value::Reading;

/// A pod has this long to give a sample. After that the total has to be able to fall again.
const POD_DOUBT: Duration = Duration::from_secs(300);
/// An answer that nobody has asked for again in this time says little about the present.
const MEMORY: Duration = Duration::from_secs(300);
/// Past this, new totals are not remembered. Those in use are never pushed out.
const MAX_REMEMBERED: usize = 100_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// Why a sum may be too small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// A pod that does not count.
    Pod {
        is_like_others: bool,
    },
    /// A failing member, whose last data is in the sum.
    Stale,
    /// A failing member without usable data.
    Missing,
    NotReady {
        has_been_member: bool,
    },
}

/// What could be read just now.
#[derive(Clone, Debug)]
pub struct Tally {
    pub sum: Reading,
    /// The pods in the sum.
    pub counted: usize,
    /// The largest of their values, in billionths.
    pub busiest: i128,
    /// Each under a hash of its pod or member.
    pub doubts: Vec<(u64, Doubt)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A lost member's share was never known.
    UnknownShare,
    /// A member has been failing for longer than `--max-hold`.
    HeldTooLong,
    /// There are pods, and none has a usable sample.
    NoSamples,
}

#[derive(Clone, Copy, Debug)]
struct Noted {
    /// The last time at which it was not in doubt; `None` if it was never worth waiting for.
    since: Option<Instant>,
    /// The busiest pod's value then.
    busiest: i128,
}

/// The last answer to one total.
#[derive(Debug)]
struct Last {
    answer: Reading,
    answered_at: Instant,
    asked_at: Instant,
    busiest: i128,
    doubts: HashMap<u64, Noted>,
}

pub struct Holds {
    pub max_hold: Duration,
    /// By a hash of the total, with the time of the next sweep.
    remembered: Mutex<(HashMap<u64, Last>, Instant)>,
}

impl Holds {
    pub fn new(max_hold: Duration) -> Self {
        Self { max_hold, remembered: Mutex::new((HashMap::default(), Instant::now())) }
    }

    /// The answer to the total with this `key`, which is remembered for the next.
    pub fn settle(&self, key: u64, tally: &Tally, now: Instant) -> Result<Reading, Refusal> {
        let is_recent = |last: &Last| now.duration_since(last.asked_at) <= MEMORY;
        let (totals, next_sweep) = &mut *self.remembered.lock();
        if now >= *next_sweep {
            totals.retain(|_, last| is_recent(last));
            *next_sweep = now + SWEEP_INTERVAL;
        }
        let last: Option<&mut Last> = totals.get_mut(&key).filter(|last| is_recent(last));
        let last: Option<&Last> = last.map(|last| {
            last.asked_at = now;
            &*last
        });
        let next: Last = self.follow(last, tally, now)?;
        let answer: Reading = next.answer;
        if totals.len() < MAX_REMEMBERED || totals.contains_key(&key) {
            totals.insert(key, next);
        }
        Ok(answer)
    }

    fn follow(&self, last: Option<&Last>, tally: &Tally, now: Instant) -> Result<Last, Refusal> {
        let sum: i128 = tally.sum.value.nanos();
        let mean: i128 = sum / tally.counted.max(1) as i128;
        // The least that the total is taken to be, and how much more it may be.
        let (mut least, mut leeway): (i128, Option<i128>) = (sum, None);
        let (mut doubts, mut has_pods): (HashMap<u64, Noted>, bool) = Default::default();
        for (key, doubt) in tally.doubts.iter().copied() {
            let noted: Noted = match last {
                Some(last) => last
                    .doubts
                    .get(&key)
                    .copied()
                    .unwrap_or(Noted { since: Some(last.answered_at), busiest: last.busiest }),
                None => {
                    let is_awaited: bool = doubt != Doubt::Pod { is_like_others: false };
                    Noted { since: is_awaited.then_some(now), busiest: tally.busiest }
                }
            };
            doubts.insert(key, noted);
            let is_within =
                |limit: Duration| noted.since.is_some_and(|at| now.duration_since(at) < limit);
            let is_held: bool = last.is_some() && is_within(self.max_hold);
            let room: Option<i128> = match doubt {
                Doubt::Pod { .. } if last.is_some() && is_within(POD_DOUBT) => {
                    Some(noted.busiest.max(tally.busiest))
                }
                Doubt::Pod { is_like_others } => {
                    least = least.saturating_add(if is_like_others { mean } else { 0 });
                    None
                }
                Doubt::Missing if last.is_none() => return Err(Refusal::UnknownShare),
                Doubt::Missing if !is_held => return Err(Refusal::HeldTooLong),
                Doubt::Missing | Doubt::Stale => is_held.then_some(i128::MAX),
                Doubt::NotReady { .. } if last.is_none() => return Err(Refusal::UnknownShare),
                // One that has never been a member had no share in the last answer.
                Doubt::NotReady { has_been_member } => {
                    (has_been_member && is_held).then_some(i128::MAX)
                }
            };
            leeway = room.map(|room| room.saturating_add(leeway.unwrap_or(0))).or(leeway);
            has_pods |= matches!(doubt, Doubt::Pod { .. });
        }
        if has_pods && tally.counted == 0 && leeway.is_none() {
            return Err(Refusal::NoSamples);
        }
        let most: i128 = least.saturating_add(leeway.unwrap_or(0));
        let at = |nanos: i128| match nanos == sum {
            true => tally.sum,
            false => Reading { value: Quantity::from_nanos(nanos), ..tally.sum },
        };
        let answer: Reading = match last.map(|last| last.answer) {
            Some(before) if before.value.nanos() > most => at(most),
            Some(before) if before.value.nanos() > least => before,
            _ => at(least),
        };
        Ok(Last { answer, answered_at: now, asked_at: now, busiest: tally.busiest, doubts })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A number is a pod's value. `?` is a pod like the others that has no sample, and `-` one that
    /// is not. The words are members, and `out` or `new` is one that is not Ready.
    fn tally(words: &str) -> Tally {
        let values: Vec<i128> = words.split_whitespace().filter_map(|it| it.parse().ok()).collect();
        let doubt = |(position, word): (usize, &str)| {
            Some(match word {
                "?" | "-" => (1 + position as u64, Doubt::Pod { is_like_others: word == "?" }),
                "stale" => (0, Doubt::Stale),
                "missing" => (0, Doubt::Missing),
                "out" | "new" => (0, Doubt::NotReady { has_been_member: word == "out" }),
                _ => return None,
            })
        };
        let value = Quantity::from_nanos(values.iter().sum());
        Tally {
            sum: Reading { value, timestamp: None, window_seconds: None },
            counted: values.len(),
            busiest: values.iter().copied().max().unwrap_or(0),
            doubts: words.split_whitespace().enumerate().filter_map(doubt).collect(),
        }
    }

    /// The answers to tallies that are parted by `|` and come 100 s apart, with a hold of 250 s.
    fn answers(history: &str) -> String {
        let (holds, start) = (Holds::new(Duration::from_secs(250)), Instant::now());
        let answer = |(step, words): (usize, &str)| match holds.settle(
            1,
            &tally(words),
            start + Duration::from_secs(100 * step as u64),
        ) {
            Ok(reading) => reading.value.nanos().to_string(),
            Err(refusal) => format!("{refusal:?}"),
        };
        history.split('|').enumerate().map(answer).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_pod_without_a_sample_moves_nothing() {
        for (history, expected) in [
            ("200 200 | 200 200 ? ? | 100 100 ? ? | 100 100 100 100", "400 400 400 400"),
            ("60 40 | ? 40 | ? 70", "100 100 100"),
            ("60 40 | ? 10 | ? 150", "100 70 150"),
            ("60 40 | 60 ? | 60 ? | 60 ? | 10 ?", "100 100 100 120 20"),
            ("60 40 | 60 - | 60 - | 60 -", "100 100 100 60"),
            ("60 40 ? | 60 40 ? | 60 40 20", "150 150 120"),
            ("60 40 - | 30 20 -", "100 50"),
            ("? ?", "NoSamples"),
            ("60 40 | - - | - - | - - | 5", "100 100 100 NoSamples 5"),
            ("60 40 | | 9", "100 0 9"),
        ] {
            assert_eq!(answers(history), expected, "{history}");
        }
    }

    #[test]
    fn a_lost_member_holds_the_total_for_a_while() {
        for (history, expected) in [
            ("60 40 | 60 missing | 10 missing | 10 missing | 10 5", "100 100 100 HeldTooLong 15"),
            ("60 40 | 130 missing | 60 missing", "100 130 130"),
            ("60 40 | 10 40 stale | 10 out | 10 out", "100 100 100 10"),
            ("60 40 | 60 out | out | 60 out | 50 out", "100 100 100 60 50"),
            ("60 missing | 60 missing | 60 40", "UnknownShare UnknownShare 100"),
            ("60 new | 60", "UnknownShare 60"),
            ("60 40 | 30 20 new", "100 50"),
            (
                "9 1 | missing | missing | missing | missing | missing | missing | 9 out",
                "10 10 10 HeldTooLong HeldTooLong HeldTooLong HeldTooLong 9",
            ),
            ("60 40 stale | 60 missing", "100 100"),
        ] {
            assert_eq!(answers(history), expected, "{history}");
        }
    }

    #[test]
    fn a_flood_of_totals_pushes_out_none() {
        let (holds, now) = (Holds::new(Duration::from_secs(900)), Instant::now());
        let (whole, partial) = (tally("60 40"), tally("60 missing"));
        let last: u64 = MAX_REMEMBERED as u64;
        (0..=last).for_each(|key| assert!(holds.settle(key, &whole, now).is_ok()));
        assert_eq!(holds.settle(0, &partial, now).unwrap().value.nanos(), 100);
        assert_eq!(holds.settle(last, &partial, now).unwrap_err(), Refusal::UnknownShare);
        holds.settle(0, &whole, now + Duration::from_secs(901)).unwrap();
        assert_eq!(holds.remembered.lock().0.len(), 1);
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn doubt_neither_lowers_nor_raises_a_total(
            steps in prop::collection::vec("([0-9]{1,3} |[?-] ){0,6}(missing|stale|out)?", 1..20),
        ) {
            let (holds, now) = (Holds::new(Duration::from_secs(900)), Instant::now());
            let mut before = holds.settle(1, &tally("50"), now).unwrap().value.nanos();
            for words in steps {
                let tally = tally(&words);
                let (sum, answer) = (tally.sum.value.nanos(), holds.settle(1, &tally, now).unwrap().value.nanos());
                prop_assert!((sum..=sum.max(before)).contains(&answer));
                prop_assert!(!tally.doubts.is_empty() || answer == sum);
                prop_assert!(!words.ends_with(char::is_alphabetic) || answer >= before);
                before = answer;
            }
        }
    }
}
