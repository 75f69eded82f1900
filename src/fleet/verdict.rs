//! Judges one member's share of one query. The answer and its warnings follow from these verdicts
//! alone. `docs/failures.md` has the same table in words.

use std::time::Duration;

use tokio::time::Instant;

use crate::member::evidence::{Denial, Evidence, Memory, Outcome, View};
use crate::model::failure::Failure;

const DENIED: &str = "it now says that it has no such series, as a restarted adapter does";
const OFFERS_NOTHING: &str = "it gave this series before, and its adapter now lists no metrics";

/// Each text is the cause, in words for any caller.
#[derive(Clone, Debug)]
pub enum Verdict {
    Fresh(View),
    /// Its last readings stand in.
    Stale(View, String),
    /// It has no share.
    Absent(Absence),
    /// It has no route, so it counts as having no share.
    NoRoute(String),
    /// It cannot be read, and nothing suggests that it has a share.
    LeftOut(String),
    /// It may have a share that cannot be read. Its readings of long ago come along, if any.
    Missing(String, Option<View>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    NoObjects,
    NoSeries,
    Unserved,
}

/// What a verdict depends on besides the evidence.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances {
    /// Whether the query is about pods or nodes, which are listed and not merged into one number.
    pub is_list: bool,
    /// False for a member that was never reached and that need not be reachable.
    pub has_route: bool,
    pub max_stale: Duration,
    pub now: Instant,
}

impl Verdict {
    /// The readings that go into the answer.
    pub fn view(&self) -> Option<&View> {
        match self {
            Self::Fresh(view) | Self::Stale(view, _) => Some(view),
            _ => None,
        }
    }

    pub fn view_mut(&mut self) -> Option<&mut View> {
        match self {
            Self::Fresh(view) | Self::Stale(view, _) => Some(view),
            _ => None,
        }
    }
}

pub fn judge(evidence: Evidence, circumstances: Circumstances) -> Verdict {
    let Evidence { outcome, memory: Memory { last, denial }, has_objects } = evidence;
    let Circumstances { is_list, has_route, max_stale, now } = circumstances;
    let is_usable = |sent_at: Instant| now < sent_at + max_stale;
    let has_readings = |view: &View| !view.rows.is_empty() || !view.gaps.is_empty();
    // A member that gave the series and still runs pods there is not believed at once.
    let weigh_denial = |last: Option<View>, is_credible: bool| match last
        .filter(|view| has_readings(view) && has_objects != Some(false))?
    {
        view if is_usable(view.sent_at) => Some(Verdict::Stale(view, DENIED.to_owned())),
        _ if is_credible => None,
        view => Some(Verdict::Missing(OFFERS_NOTHING.to_owned(), Some(view))),
    };
    match outcome {
        Outcome::Fresh(view) => Verdict::Fresh(view),
        Outcome::RuledOut => Verdict::Absent(Absence::NoObjects),
        Outcome::NoSeries => weigh_denial(last, denial.is_none_or(|denial| denial.is_credible))
            .unwrap_or(Verdict::Absent(Absence::NoSeries)),
        Outcome::Unserved => weigh_denial(last, true).unwrap_or(Verdict::Absent(Absence::Unserved)),
        Outcome::Unreached(failure) if !has_route => Verdict::NoRoute(failure.for_callers()),
        Outcome::Unreached(failure) if is_list && has_objects != Some(true) => {
            Verdict::LeftOut(failure.for_callers())
        }
        Outcome::Unreached(failure) => Verdict::Missing(failure.for_callers(), None),
        Outcome::Failed(failure) => {
            let cause: String = failure.for_callers();
            // A NaN shows that the series is the member's own.
            let is_own: bool = failure == Failure::NotANumber;
            match (denial, last) {
                (Some(Denial { sent_at, is_credible }), last) if is_usable(sent_at) && !is_own => {
                    weigh_denial(last, is_credible).unwrap_or(Verdict::LeftOut(cause))
                }
                (_, Some(view)) if is_usable(view.sent_at) => Verdict::Stale(view, cause),
                (_, last) => match last.filter(has_readings) {
                    None if has_objects != Some(true) && !is_own => Verdict::LeftOut(cause),
                    last => Verdict::Missing(cause, last),
                },
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_of_the_table() {
        let now = Instant::now() + Duration::from_secs(999);
        let ago = |seconds: u64| now - Duration::from_secs(seconds);
        let view = |age: u64| View {
            readings: Default::default(),
            rows: vec![0],
            gaps: Vec::new(),
            sent_at: ago(age),
        };
        let (failed, unreached) =
            (|| Outcome::Failed(Failure::Timeout), || Outcome::Unreached(Failure::Timeout));
        let (pods, no_pods) = (Some(true), Some(false));
        // The age of its last value, and the age and credibility of its last denial.
        for (outcome, gave, denied, has_objects, traits, expected) in [
            (Outcome::Fresh(view(1)), None, None, pods, "", "Fresh"),
            (Outcome::RuledOut, None, None, no_pods, "list", "Absent"),
            (Outcome::Unserved, None, None, pods, "", "Absent"),
            (Outcome::Unserved, Some(59), None, pods, "", "Stale"),
            (Outcome::Unserved, Some(61), None, pods, "", "Absent"),
            (Outcome::NoSeries, None, Some((0, false)), pods, "", "Absent"),
            (Outcome::NoSeries, Some(59), Some((0, true)), pods, "", "Stale"),
            (Outcome::NoSeries, Some(59), Some((0, true)), None, "", "Stale"),
            (Outcome::NoSeries, Some(59), Some((0, false)), no_pods, "", "Absent"),
            (Outcome::NoSeries, Some(61), Some((0, true)), pods, "", "Absent"),
            (Outcome::NoSeries, Some(61), Some((0, false)), pods, "", "Missing"),
            (failed(), Some(59), None, no_pods, "", "Stale"),
            (failed(), Some(61), None, no_pods, "", "Missing"),
            (failed(), None, None, pods, "", "Missing"),
            (failed(), None, None, no_pods, "", "LeftOut"),
            (failed(), None, None, None, "", "LeftOut"),
            (failed(), None, Some((59, true)), pods, "", "LeftOut"),
            (failed(), None, Some((61, true)), pods, "", "Missing"),
            (failed(), Some(99), Some((59, false)), pods, "", "Missing"),
            (Outcome::Failed(Failure::NotANumber), None, Some((9, true)), no_pods, "", "Missing"),
            (unreached(), None, None, no_pods, "", "Missing"),
            (unreached(), None, None, None, "list", "LeftOut"),
            (unreached(), None, None, pods, "list", "Missing"),
            (unreached(), None, None, pods, "no route", "NoRoute"),
        ] {
            let row = format!("{outcome:?}, {gave:?}, {denied:?}, {has_objects:?}, {traits}");
            let denial = denied.map(|(age, is_credible)| Denial { sent_at: ago(age), is_credible });
            let memory = Memory { last: gave.map(view), denial };
            let circumstances = Circumstances {
                is_list: traits == "list",
                has_route: traits != "no route",
                max_stale: Duration::from_secs(60),
                now,
            };
            let verdict = judge(Evidence { outcome, memory, has_objects }, circumstances);
            assert!(format!("{verdict:?}").starts_with(expected), "{row}: {verdict:?}");
        }
    }
}
