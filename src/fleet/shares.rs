//! The verdicts of one fan-out, and whether they allow an answer.

use std::sync::Arc;

use super::verdict::{Absence, Verdict};
use super::warnings::{Effect, Warnings};
use crate::member::evidence::View;
use crate::model::quantity::QuantityError;

/// A merged answer. Without warnings it is complete and fresh.
#[derive(Debug)]
pub struct Answer<T> {
    pub value: T,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    #[error("{0}")]
    Unavailable(String),
    /// Unavailable only because its namespace asks too much.
    #[error("{0}")]
    Crowded(String),
    /// With the warnings that an answer would have carried.
    #[error("not found")]
    NotFound(Vec<String>),
    /// The name exists in each of these members.
    #[error("ambiguous")]
    Ambiguous(Vec<String>),
    /// The pods do not allow what is asked.
    #[error("{0}")]
    Unfit(String),
    #[error("the merged value cannot be represented: {0}")]
    Arithmetic(#[from] QuantityError),
}

/// One member's part of an answer.
#[derive(Debug)]
pub struct Share {
    pub member: Arc<str>,
    pub verdict: Verdict,
}

#[derive(Debug, Default)]
pub struct Shares {
    /// In member name order. A member that is limited to some namespaces has one for each.
    pub list: Vec<Share>,
    /// Some member has shown that it has nothing to add. Those are too many to list.
    pub has_voucher: bool,
    /// Warnings about inventories that have never been read, whose members nobody knows.
    pub unread: Vec<String>,
    /// Other warnings that are about no one member.
    pub notes: Vec<String>,
    /// Some member was not asked, since the query's namespace is past its share.
    pub is_crowded: bool,
}

impl Share {
    /// Whether it is known, or has to be presumed, that readings of its member are lacking.
    pub fn is_lacking(&self) -> bool {
        let has_hole = |view: &View| view.gaps.iter().any(|gap| gap.stale_for.is_none());
        matches!(self.verdict, Verdict::Missing(..)) || self.verdict.view().is_some_and(has_hole)
    }

    /// Whether it is cause for a warning.
    pub fn is_troubled(&self) -> bool {
        match &self.verdict {
            Verdict::Fresh(view) => !view.gaps.is_empty(),
            Verdict::Absent(_) => false,
            _ => true,
        }
    }

    fn is_unreadable(&self) -> bool {
        matches!(self.verdict, Verdict::Missing(..) | Verdict::LeftOut(_))
    }
}

impl Shares {
    pub fn add(&mut self, member: &Arc<str>, verdict: Verdict) {
        match verdict {
            Verdict::Absent(Absence::NoObjects) => self.has_voucher = true,
            verdict => self.list.push(Share { member: member.clone(), verdict }),
        }
    }

    pub fn is_untroubled(&self) -> bool {
        self.unread.is_empty() && self.notes.is_empty() && !self.list.iter().any(Share::is_troubled)
    }

    /// The readings that go into the answer, each with its member's name.
    pub fn views(&self) -> impl Iterator<Item = (&Arc<str>, &View)> {
        self.list.iter().filter_map(|share| Some((&share.member, share.verdict.view()?)))
    }

    /// A list may be partial, but is never empty just because members failed.
    pub fn into_list<T>(self, value: T, is_empty: bool) -> Result<Answer<T>, QueryError> {
        let warnings: Vec<String> = self.warnings();
        let has_spoken = |share: &Share| {
            matches!(share.verdict, Verdict::Absent(Absence::NoSeries))
                || share.verdict.view().is_some()
        };
        let is_vouched_for: bool = self.has_voucher || self.list.iter().any(has_spoken);
        let is_in_doubt: bool =
            self.list.iter().any(Share::is_lacking) || !is_vouched_for && !warnings.is_empty();
        if is_empty && is_in_doubt {
            return Err(self.unavailable());
        }
        Ok(Answer { value, warnings })
    }

    /// "Not found" is only said when every member that has a route could be asked.
    pub fn into_found<T>(self, value: Option<T>) -> Result<Answer<T>, QueryError> {
        let is_open = |share: &Share| {
            share.is_unreadable()
                || share.is_lacking()
                || matches!(share.verdict, Verdict::Stale(..))
        };
        match value {
            Some(value) => Ok(Answer { value, warnings: self.warnings() }),
            None if !self.unread.is_empty() || self.list.iter().any(is_open) => {
                Err(self.unavailable())
            }
            None => Err(QueryError::NotFound(self.into_list((), true)?.warnings)),
        }
    }

    /// A number with a share missing would look like a fall in load, so it is refused, unless
    /// `is_made_up_for` says that other members stand in for that share.
    pub fn require_whole(&self, is_made_up_for: impl Fn(&Share) -> bool) -> Result<(), QueryError> {
        let lacking = self.list.iter().find(|share| share.is_lacking() && !is_made_up_for(share));
        let cure: String = match lacking {
            None if self.unread.is_empty() => return Ok(()),
            _ if self.is_crowded => return Err(self.unavailable()),
            None => "mend that inventory, or take it out of --inventory".to_owned(),
            Some(Share { member, verdict: Verdict::Missing(_, None) }) => format!(
                "mend {member}, or, if it does not hold this metric, name those that do in a rule's `members` or add it to `members.exclude`"
            ),
            Some(Share { member, .. }) => {
                format!("mend {member}, or accept a smaller value with a rule's `allowPartial`")
            }
        };
        let causes: String = self.warnings().join("; ");
        Err(QueryError::Unavailable(format!(
            "refusing to answer with a partial value: {causes}; {cure}"
        )))
    }

    fn unavailable(&self) -> QueryError {
        let message: String = format!("no member could answer: {}", self.warnings().join("; "));
        if self.is_crowded {
            QueryError::Crowded(message)
        } else {
            QueryError::Unavailable(message)
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Warnings::default();
        for Share { member, verdict } in &self.list {
            match verdict {
                Verdict::Missing(cause, _) => warnings.add(member, Effect::Missing, cause),
                Verdict::LeftOut(cause) | Verdict::NoRoute(cause) => {
                    warnings.add(member, Effect::LeftOut, cause);
                }
                Verdict::Stale(view, cause) => {
                    warnings.add(member, Effect::Stale(view.sent_at.elapsed()), cause);
                }
                Verdict::Fresh(_) | Verdict::Absent(_) => {}
            }
            for gap in verdict.view().iter().flat_map(|view| &view.gaps) {
                let effect: Effect = gap.stale_for.map_or(Effect::Incomplete, Effect::Stale);
                warnings.add(member, effect, &gap.cause);
            }
        }
        warnings.into_lines(self.unread.iter().chain(&self.notes))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::model::readings::{Gap, Readings};

    /// A fresh view of all of `readings`.
    pub fn fresh(readings: Readings) -> Verdict {
        let count = readings.usage.count() + readings.custom.len() + readings.external.len();
        let (rows, gaps) = ((0..count as u32).collect(), readings.gaps.clone());
        let sent_at = tokio::time::Instant::now();
        Verdict::Fresh(View { readings: Arc::new(readings), rows, gaps, sent_at })
    }

    /// The members are named a, b, c and so on.
    pub fn shares(verdicts: impl IntoIterator<Item = Verdict>) -> Shares {
        let mut shares = Shares::default();
        for (name, verdict) in ('a'..).zip(verdicts) {
            shares.add(&name.to_string().into(), verdict);
        }
        shares
    }

    fn named(words: &str) -> Shares {
        let cause = || "down".to_owned();
        shares(words.split_whitespace().map(|word| match word {
            "empty" => fresh(Readings::default()),
            "gap" => fresh(Readings { gaps: vec![Gap::missing("NaN")], ..Default::default() }),
            "ruled-out" => Verdict::Absent(Absence::NoObjects),
            "denies" => Verdict::Absent(Absence::NoSeries),
            "unserved" => Verdict::Absent(Absence::Unserved),
            "no-route" => Verdict::NoRoute(cause()),
            "left-out" => Verdict::LeftOut(cause()),
            "missing" => Verdict::Missing(cause(), None),
            _ => panic!("{word}"),
        }))
    }

    fn code<T>(outcome: Result<Answer<T>, QueryError>) -> &'static str {
        match outcome {
            Ok(answer) if answer.warnings.is_empty() => "200",
            Ok(_) => "200!",
            Err(QueryError::NotFound(_)) => "404",
            Err(_) => "503",
        }
    }

    #[test]
    fn when_an_answer_is_refused() {
        for (members, empty_list, not_found, is_whole) in [
            ("", "200", "404", true),
            ("unserved ruled-out denies", "200", "404", true),
            ("ruled-out left-out", "200!", "503", true),
            ("empty no-route", "200!", "404", true),
            ("denies no-route", "200!", "404", true),
            ("unserved left-out", "503", "503", true),
            ("no-route", "503", "503", true),
            ("ruled-out missing", "503", "503", false),
            ("empty gap", "503", "503", false),
        ] {
            assert_eq!(code(named(members).into_list((), true)), empty_list, "{members}");
            assert_eq!(code(named(members).into_found(None::<()>)), not_found, "{members}");
            assert_eq!(named(members).require_whole(|_| false).is_ok(), is_whole, "{members}");
            assert!(code(named(members).into_list((), false)).starts_with("200"), "{members}");
        }
    }
}
