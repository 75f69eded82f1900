//! What one member has to say to one query. `docs/failures.md` has the same table in words.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::member::details::{CoreObject, Sizes};
use crate::member::outcome::{Denial, Earlier, Outcome, Samples};
use crate::model::failure::Failure;
use crate::model::pod::PodDetails;
use crate::model::readings::Interruption;

#[derive(Debug)]
pub enum MemberResult {
    Fresh(View),
    /// It cannot be read now, and its last samples are younger than `--max-stale`.
    Stale(View, Reason),
    /// It has no part in the answer, or nothing suggests that it has.
    Absent(Reason),
    /// It may have a part that cannot be read.
    Unknown(Reason),
}

/// What was read of one member. Besides the samples, it holds only what the fan-out was asked for.
#[derive(Debug)]
pub struct View {
    pub samples: Samples,
    pub pods: Vec<Arc<PodDetails>>,
    pub sizes: Option<Box<Sizes>>,
    pub objects: Vec<CoreObject>,
}

/// Each is worded for any caller.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Reason {
    #[error("the config file excludes it")]
    Excluded,
    #[error("the selector does not pick it")]
    NotSelected,
    #[error("it is not among the rule's members")]
    NotInRule,
    #[error("it is a member only for other namespaces")]
    OutOfScope,
    #[error("it is the same cluster as {0}")]
    DuplicateOf(Arc<str>),
    #[error("it has no matching {0}")]
    NoObjects(&'static str),
    #[error("it does not serve {0}")]
    Unserved(&'static str),
    /// An adapter that has just restarted says so of everything, and is not trusted.
    #[error("it has no such series")]
    NoSeries { is_trusted: bool },
    #[error("it has no such series, which the rule counts as 0")]
    Zero,
    #[error("it now says that it has no such series, as a restarted adapter does")]
    Denied,
    #[error("it gave this series before, and its adapter now lists no metrics")]
    OffersNothing,
    /// With the inventory's words, and for how long.
    #[error("{0}")]
    NotReady(String, Duration),
    #[error("{}", .0.summary())]
    NoRoute(Failure),
    #[error("{}", .0.summary())]
    Failed(Failure),
    /// With the number of its matching pods that are Ready.
    #[error("{}", .0.summary())]
    PodsUnsampled(Failure, usize),
    #[error("its pods cannot be listed: {}", .0.summary())]
    PodsUnlisted(Failure),
    #[error("no inventory that could be read lists it")]
    Unlisted,
}

/// All that one fan-out found.
#[derive(Debug)]
pub struct Results {
    /// In name order. A member that is limited to some namespaces has one for each.
    pub members: Vec<(Arc<str>, MemberResult)>,
    /// Some member's index shows that it has nothing to add. Those are too many to list.
    pub has_ruled_out: bool,
    /// Warnings about inventories that have never been read, whose members nobody knows.
    pub unread: Vec<String>,
    /// Other warnings that are about no one member.
    pub notes: Vec<String>,
    /// When it ended, and the same in Unix milliseconds.
    pub ended: (Instant, i64),
}

impl Reason {
    /// Whether the member itself has said that it has nothing.
    pub fn is_an_answer(&self) -> bool {
        matches!(self, Self::NoSeries { .. } | Self::Zero | Self::Unserved(_))
    }

    pub fn cure(&self) -> Option<&'static str> {
        match self {
            Self::NotReady(..) => Some("mend it, or move its replicas"),
            Self::NoRoute(_) => Some("run an agent in it, or exclude it"),
            Self::Denied => Some("check its metrics adapter, or the pods that are scraped"),
            Self::OffersNothing => Some("check its metrics adapter"),
            Self::Failed(failure)
            | Self::PodsUnsampled(failure, _)
            | Self::PodsUnlisted(failure) => failure.cure(),
            _ => None,
        }
    }
}

impl From<Samples> for View {
    fn from(samples: Samples) -> Self {
        Self { samples, pods: Vec::new(), sizes: None, objects: Vec::new() }
    }
}

impl MemberResult {
    pub fn view(&self) -> Option<&View> {
        if let Self::Fresh(view) | Self::Stale(view, _) = self { Some(view) } else { None }
    }

    /// Whether it rests on an answer, and not on a failure.
    pub fn is_sound(&self) -> bool {
        matches!(
            self,
            Self::Fresh(_)
                | Self::Absent(
                    Reason::NoSeries { .. }
                        | Reason::Zero
                        | Reason::Unserved(_)
                        | Reason::NoObjects(_)
                )
        )
    }

    pub fn view_mut(&mut self) -> Option<&mut View> {
        if let Self::Fresh(view) | Self::Stale(view, _) = self { Some(view) } else { None }
    }
}

/// What a result depends on besides the cache's outcome.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances {
    /// Whether the query is about pods or nodes, which are listed and not merged into one number.
    pub is_list: bool,
    /// For pods and nodes: whether its index knows any that the query picks. For other things:
    /// whether it runs pods in the query's namespace, or may. `None` where that cannot be said.
    pub has_objects: Option<bool>,
    /// Whether the checkpoint tells where it had pods.
    pub was_read: bool,
    /// False for a member that was never reached and that need not be reachable.
    pub has_route: bool,
    pub group: &'static str,
    pub max_stale: Duration,
    /// How long a number may rest on the readings from before an interruption.
    pub max_interruption: Duration,
    /// Whether a NaN is just no reading, as it is to a maximum, a minimum or a mean.
    pub skips_nan: bool,
    pub is_absent_zero: bool,
    pub now: Instant,
}

impl Circumstances {
    pub fn result_of(self, outcome: Outcome) -> MemberResult {
        use MemberResult::{Absent, Stale, Unknown};
        let has_objects: bool = self.has_objects == Some(true);
        match outcome {
            Outcome::Fresh(samples) => self.result_of_samples(samples),
            Outcome::Failed(Failure::NotANumber, _) if self.skips_nan && !self.is_list => {
                Absent(Reason::NoSeries { is_trusted: true })
            }
            Outcome::NoSeries(Earlier {
                denial: Some(Denial { is_credible: true, .. }), ..
            }) if self.is_absent_zero => Absent(Reason::Zero),
            Outcome::NoSeries(Earlier { last, denial }) => {
                let is_credible: bool = denial.is_none_or(|denial| denial.is_credible);
                let is_trusted: bool = is_credible || self.has_objects == Some(false);
                self.despite_denial(last, is_credible)
                    .unwrap_or(Absent(Reason::NoSeries { is_trusted }))
            }
            Outcome::Unserved(Earlier { last, .. }) => {
                self.despite_denial(last, true).unwrap_or(Absent(Reason::Unserved(self.group)))
            }
            Outcome::Unreached(failure) if !self.has_route => Unknown(Reason::NoRoute(failure)),
            Outcome::Unreached(failure) if (self.is_list || self.was_read) && !has_objects => {
                Absent(Reason::Failed(failure))
            }
            Outcome::Unreached(failure) => Unknown(Reason::Failed(failure)),
            Outcome::Failed(failure, Earlier { last, denial }) => {
                // A NaN shows that the series is the member's own.
                let (is_own, reason) = (failure == Failure::NotANumber, Reason::Failed(failure));
                match (denial, last) {
                    (Some(Denial { sent_at, is_credible }), last)
                        if self.is_usable(sent_at) && !is_own =>
                    {
                        self.despite_denial(last, is_credible).unwrap_or(Absent(reason))
                    }
                    (_, Some(last)) if self.is_usable(last.sent_at) => Stale(last.into(), reason),
                    (_, last) if has_objects || is_own || last.as_ref().is_some_and(has_any) => {
                        Unknown(reason)
                    }
                    _ => Absent(reason),
                }
            }
        }
    }

    fn result_of_samples(self, samples: Samples) -> MemberResult {
        let Some(Interruption { since, cause }) = samples.readings.interruption.as_deref() else {
            return MemberResult::Fresh(samples.into());
        };
        let (sent_at, reason) = (*since, Reason::Failed(cause.clone()));
        let limit: Duration = if self.is_list { self.max_stale } else { self.max_interruption };
        match has_any(&samples) || self.has_objects == Some(true) {
            false => MemberResult::Absent(reason),
            true if self.now - sent_at >= limit => MemberResult::Unknown(reason),
            true => MemberResult::Stale(Samples { sent_at, ..samples }.into(), reason),
        }
    }

    /// The pods settle whether a member has a part, which its metrics alone can only suggest.
    /// Without an `outcome`, they are all that is asked for.
    pub fn result_with_pods(
        self,
        pods: Result<Vec<Arc<PodDetails>>, Failure>,
        outcome: Option<Outcome>,
    ) -> MemberResult {
        use MemberResult::{Absent, Fresh, Stale, Unknown};
        let pods: Vec<Arc<PodDetails>> = match pods {
            Err(failure) if !self.has_route => return Unknown(Reason::NoRoute(failure)),
            Err(failure) if self.has_objects == Some(false) => {
                return Absent(Reason::Failed(failure));
            }
            Err(failure) => return Unknown(Reason::PodsUnlisted(failure)),
            Ok(pods) if pods.is_empty() => return Absent(Reason::NoObjects("pods")),
            Ok(pods) => pods,
        };
        let outcome: Outcome = outcome.unwrap_or_else(|| Outcome::Fresh(Samples::none()));
        match (Self { has_objects: Some(true), is_list: false, skips_nan: false, ..self })
            .result_of(outcome)
        {
            Fresh(view) => Fresh(View { pods, ..view }),
            Stale(view, reason) => Stale(View { pods, ..view }, reason),
            Absent(Reason::Failed(failure)) | Unknown(Reason::Failed(failure)) => {
                let ready: usize = pods.iter().filter(|pod| pod.ready_since().is_some()).count();
                Unknown(Reason::PodsUnsampled(failure, ready))
            }
            Unknown(reason) => Unknown(reason),
            Absent(_) => Fresh(View { pods, ..Samples::none().into() }),
        }
    }

    fn is_usable(self, sent_at: Instant) -> bool {
        self.now < sent_at + self.max_stale
    }

    /// A member that gave the series and still runs pods there is not believed at once.
    fn despite_denial(self, last: Option<Samples>, is_credible: bool) -> Option<MemberResult> {
        match last.filter(|last| has_any(last) && self.has_objects != Some(false))? {
            last if self.is_usable(last.sent_at) => {
                Some(MemberResult::Stale(last.into(), Reason::Denied))
            }
            _ => (!is_credible).then_some(MemberResult::Unknown(Reason::OffersNothing)),
        }
    }
}

fn has_any(samples: &Samples) -> bool {
    !samples.rows.is_empty() || !samples.missing.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::readings::Readings;

    #[test]
    fn each_row_of_the_table() {
        let now = Instant::now() + Duration::from_secs(999);
        let ago = |seconds: u64| now - Duration::from_secs(seconds);
        let samples = |age: u64| Samples { rows: vec![0], sent_at: ago(age), ..Samples::none() };
        let (pods, no_pods) = (Some(true), Some(false));
        // The age of its last value, and the age and credibility of its last denial.
        for (outcome, gave, denied, has_objects, traits, expected) in [
            ("fresh", None, None, pods, "", "Fresh"),
            ("unserved", None, None, pods, "", "Absent(Unserved"),
            ("unserved", Some(59), None, pods, "", "Stale"),
            ("unserved", Some(61), None, pods, "", "Absent(Unserved"),
            ("denies", None, Some((0, false)), pods, "", "Absent(NoSeries { is_trusted: false"),
            ("denies", Some(59), Some((0, true)), pods, "", "Stale"),
            ("denies", Some(59), Some((0, true)), None, "", "Stale"),
            (
                "denies",
                Some(59),
                Some((0, false)),
                no_pods,
                "",
                "Absent(NoSeries { is_trusted: true",
            ),
            ("denies", Some(61), Some((0, true)), pods, "", "Absent(NoSeries { is_trusted: true"),
            ("denies", Some(61), Some((0, false)), pods, "", "Unknown"),
            ("denies", Some(9), Some((0, true)), pods, "zero", "Absent(Zero"),
            ("denies", Some(9), Some((0, false)), pods, "zero", "Stale"),
            ("fails", Some(59), None, no_pods, "", "Stale"),
            ("fails", Some(61), None, no_pods, "", "Unknown"),
            ("fails", None, None, pods, "", "Unknown"),
            ("fails", None, None, no_pods, "", "Absent(Failed"),
            ("fails", None, None, None, "", "Absent(Failed"),
            ("fails", None, Some((59, true)), pods, "", "Absent(Failed"),
            ("fails", None, Some((61, true)), pods, "", "Unknown"),
            ("fails", Some(99), Some((59, false)), pods, "", "Unknown"),
            ("NaN", None, Some((9, true)), no_pods, "", "Unknown"),
            ("NaN", Some(9), None, pods, "maximum", "Absent(NoSeries { is_trusted: true"),
            ("interrupted", Some(599), None, no_pods, "", "Stale"),
            ("interrupted", Some(601), None, no_pods, "", "Unknown"),
            ("interrupted", Some(59), None, pods, "list", "Stale"),
            ("interrupted", Some(61), None, pods, "list", "Unknown"),
            ("unreached", None, None, no_pods, "", "Unknown(Failed"),
            ("unreached", None, None, no_pods, "was read", "Absent(Failed"),
            ("unreached", None, None, pods, "was read", "Unknown(Failed"),
            ("unreached", None, None, None, "list", "Absent(Failed"),
            ("unreached", None, None, pods, "list", "Unknown(Failed"),
            ("unreached", None, None, pods, "no route", "Unknown(NoRoute"),
        ] {
            let row = format!("{outcome}, {gave:?}, {denied:?}, {has_objects:?}, {traits}");
            let denial = denied.map(|(age, is_credible)| Denial { sent_at: ago(age), is_credible });
            let earlier = Earlier { last: gave.map(samples), denial };
            let outcome = match outcome {
                "fresh" => Outcome::Fresh(samples(1)),
                "interrupted" => {
                    let since = ago(gave.unwrap());
                    let interruption =
                        Some(Box::new(Interruption { since, cause: Failure::Timeout }));
                    let readings = Arc::new(Readings { interruption, ..Default::default() });
                    Outcome::Fresh(Samples { readings, ..samples(1) })
                }
                "unserved" => Outcome::Unserved(earlier),
                "denies" => Outcome::NoSeries(earlier),
                "fails" => Outcome::Failed(Failure::Timeout, earlier),
                "NaN" => Outcome::Failed(Failure::NotANumber, earlier),
                _ => Outcome::Unreached(Failure::Timeout),
            };
            let circumstances = Circumstances {
                is_list: traits == "list",
                has_objects,
                was_read: traits == "was read",
                has_route: traits != "no route",
                group: "",
                max_stale: Duration::from_secs(60),
                max_interruption: Duration::from_secs(600),
                skips_nan: traits == "maximum",
                is_absent_zero: traits == "zero",
                now,
            };
            let result = circumstances.result_of(outcome);
            assert!(format!("{result:?}").starts_with(expected), "{row}: {result:?}");
        }
    }
}
