//! Words the trouble of a fan-out: what happened, what was done about it, and the cure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::decision::MemberDecision;
use super::result::Reason;
use super::steps::Verdict;
use crate::model::text::printable;

/// With these, the warnings of one answer stay under 4 KiB however many members fail.
const MAX_NAMES: usize = 5;
const MAX_CAUSES: usize = 5;
const MAX_NOTES: usize = 8;
const MAX_CAUSE_LENGTH: usize = 160;

/// The cure where the cause does not tell one.
pub const SEE_CLUSTERS: &str = "run `fleet-metrics clusters` for details";

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Estimated,
    /// Left out, though it may have a part.
    Missing,
    LeftOut,
    /// Its last data is used.
    Stale,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Symptom {
    NotReady,
    Unreadable(String),
    /// Some of its objects have no sample.
    Incomplete(String),
}

/// Members with the same symptom share one warning.
#[derive(Debug, Default)]
struct Affected<'a> {
    members: Vec<&'a str>,
    /// The age of the oldest data in use.
    oldest: Duration,
    cure: Option<&'static str>,
}

#[derive(Debug, Default)]
pub struct Warnings<'a> {
    symptoms: BTreeMap<(Effect, Symptom), Affected<'a>>,
    /// About no one member.
    notes: Vec<String>,
}

impl<'a> Warnings<'a> {
    pub fn new<'b>(
        members: &'a [MemberDecision],
        notes: impl Iterator<Item = &'b String>,
        now: Instant,
    ) -> Self {
        let notes = notes.take(MAX_NOTES).map(|note| printable(note, 2 * MAX_CAUSE_LENGTH));
        let mut warnings = Self { notes: notes.collect(), ..Self::default() };
        for member in members.iter().filter(|member| member.is_troubled) {
            let is_estimated: bool = member.estimate.and(member.unknown_since).is_some();
            let effect: Effect = match (member.verdict, &member.view) {
                _ if is_estimated => Effect::Estimated,
                (Verdict::Missing, _) => Effect::Missing,
                (_, Some(_)) => Effect::Stale,
                (_, None) => Effect::LeftOut,
            };
            if let Some(reason) = &member.reason {
                let symptom: Symptom = match reason {
                    Reason::NotReady(..) => Symptom::NotReady,
                    other => Symptom::Unreadable(other.to_string()),
                };
                let age = member.view.as_ref().map(|view| now - view.samples.sent_at);
                warnings.add(&member.name, (effect, symptom), age).cure = reason.cure();
            }
            for sample in member.view.iter().flat_map(|view| &view.samples.missing) {
                // A total estimates single pods of a member that is read.
                let own: Effect = match (sample.stale_for, member.estimate) {
                    (Some(_), _) => Effect::Stale,
                    (None, Some(_)) => Effect::Estimated,
                    (None, None) => Effect::LeftOut,
                };
                let key = (
                    if is_estimated { effect } else { own },
                    Symptom::Incomplete(sample.cause.clone()),
                );
                warnings.add(&member.name, key, sample.stale_for).cure =
                    sample.cure.or(Some("if this lasts, check those pods or nodes"));
            }
        }
        warnings
    }

    /// Members have to come in name order.
    fn add(
        &mut self,
        member: &'a str,
        key: (Effect, Symptom),
        age: Option<Duration>,
    ) -> &mut Affected<'a> {
        let affected: &mut Affected<'a> = self.symptoms.entry(key).or_default();
        // A member may have been asked more than once.
        if affected.members.last() != Some(&member) {
            affected.members.push(member);
        }
        affected.oldest = affected.oldest.max(age.unwrap_or_default());
        affected
    }

    pub fn for_answer(&self) -> Vec<String> {
        self.lines(true)
    }

    /// Where there is no answer, nothing was estimated or left out.
    pub fn for_error(&self) -> Vec<String> {
        self.lines(false)
    }

    fn lines(&self, tells_effect: bool) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        for ((effect, symptom), Affected { members, oldest, cure }) in
            self.symptoms.iter().take(MAX_CAUSES)
        {
            let [is, has, its, it] = match members.len() {
                1 => ["is", "has", "its", "it is"],
                _ => ["are", "have", "their", "they are"],
            };
            let short = |cause: &str| printable(cause, MAX_CAUSE_LENGTH);
            let happened: String = match symptom {
                Symptom::NotReady => format!("{is} not Ready"),
                Symptom::Unreadable(cause) => format!("cannot be read ({})", short(cause)),
                Symptom::Incomplete(cause) => format!("{has} samples missing ({})", short(cause)),
            };
            let done: String = match (effect, symptom) {
                _ if !tells_effect => String::new(),
                (Effect::Estimated, _) => format!(", so {its} part is estimated"),
                (Effect::Stale, _) => format!(", so data {}s old is used", oldest.as_secs()),
                (_, Symptom::Incomplete(_)) => ", so those are left out".to_owned(),
                (Effect::Missing | Effect::LeftOut, _) => format!(", so {it} left out"),
            };
            lines.push(format!(
                "{} {happened}{done}; {}",
                name_members(members),
                cure.unwrap_or(SEE_CLUSTERS)
            ));
        }
        let others = self.symptoms.values().skip(MAX_CAUSES).flat_map(|it| &it.members);
        let others: Vec<&str> = Vec::from_iter(BTreeSet::from_iter(others.copied()));
        if !others.is_empty() {
            lines.push(format!(
                "{} cannot be read, for other reasons; {SEE_CLUSTERS}",
                name_members(&others)
            ));
        }
        lines.extend(self.notes.iter().cloned());
        lines
    }
}

/// Such as "member a", or "members a, b, c, d, e and 95 more".
pub fn name_members(members: &[impl AsRef<str>]) -> String {
    let names: Vec<&str> = members.iter().take(MAX_NAMES).map(AsRef::as_ref).collect();
    match members.len() {
        1 => format!("member {}", names[0]),
        count if count <= MAX_NAMES => format!("members {}", names.join(", ")),
        count => format!("members {} and {} more", names.join(", "), count - MAX_NAMES),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hundreds_of_failures_stay_short() {
        let cause = |number: usize| format!("{}{}", number % 30, "\r\n\"x".repeat(200));
        let failing: Vec<_> = (0..900).map(|n| (format!("{n:063}"), cause(n))).collect();
        let mut warnings = Warnings::default();
        for (name, cause) in &failing {
            warnings.add(name, (Effect::LeftOut, Symptom::Unreadable(cause.clone())), None);
        }
        let lines = warnings.for_answer();
        assert!(lines.concat().len() < 4096 && !lines.concat().contains('\n'));
        assert!(lines[0].contains("and 25 more cannot be read (0"), "{}", lines[0]);
        assert!(lines[5].contains("and 745 more cannot be read, for other reasons"));
    }

    #[test]
    fn a_warning_says_what_happened_what_was_done_and_the_cure() {
        let mut warnings = Warnings::default();
        let forbidden = Symptom::Unreadable("HTTP 403 Forbidden".to_owned());
        warnings.add("us", (Effect::Estimated, forbidden), None).cure = Some("grant the role");
        for (name, age) in [("asia", 12), ("edge", 7)] {
            let key = (Effect::Stale, Symptom::Incomplete("no answer in time".to_owned()));
            warnings.add(name, key, Some(Duration::from_secs(age))).cure = Some("check those");
        }
        assert_eq!(
            warnings.for_answer(),
            [
                "member us cannot be read (HTTP 403 Forbidden), so its part is estimated; grant the role",
                "members asia, edge have samples missing (no answer in time), so data 12s old is used; check those"
            ]
        );
        assert_eq!(
            warnings.for_error()[0],
            "member us cannot be read (HTTP 403 Forbidden); grant the role"
        );
    }
}
