//! Puts what went wrong in a fan-out into few words.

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Estimated,
    /// Left out, though it may have a part.
    Missing,
    LeftOut,
    /// Some of its objects are left out.
    Incomplete,
    /// Its last data, of this age, is used.
    Stale(Duration),
}

/// `notes` are about no one member.
pub fn of<'a>(
    members: &[MemberDecision],
    notes: impl Iterator<Item = &'a String>,
    now: Instant,
) -> Vec<String> {
    let mut warnings = Warnings::default();
    for member in members.iter().filter(|member| member.is_troubled) {
        let is_estimated: bool = member.estimate.and(member.unknown_since).is_some();
        let effect: Effect = match (member.verdict, &member.view) {
            _ if is_estimated => Effect::Estimated,
            (Verdict::Missing, _) => Effect::Missing,
            (_, Some(view)) => Effect::Stale(now - view.samples.sent_at),
            (_, None) => Effect::LeftOut,
        };
        match &member.reason {
            Some(Reason::NotReady(..)) => warnings.add(&member.name, effect, "it is not Ready"),
            Some(reason) => warnings.add(&member.name, effect, &reason.to_string()),
            None => {}
        }
        for sample in member.view.iter().flat_map(|view| &view.samples.missing) {
            let own: Effect = sample.stale_for.map_or(Effect::Incomplete, Effect::Stale);
            warnings.add(&member.name, if is_estimated { effect } else { own }, &sample.cause);
        }
    }
    warnings.into_lines(notes)
}

/// For each pair of effect and cause: the members, and the age of the oldest data in use.
#[derive(Debug, Default)]
struct Warnings<'a>(BTreeMap<(Effect, String), (Vec<&'a str>, Duration)>);

impl<'a> Warnings<'a> {
    /// Members have to come in name order.
    fn add(&mut self, member: &'a str, effect: Effect, cause: &str) {
        let (effect, age): (Effect, Duration) = match effect {
            Effect::Stale(age) => (Effect::Stale(Duration::ZERO), age),
            other => (other, Duration::ZERO),
        };
        let (members, oldest) = self.0.entry((effect, cause.to_owned())).or_default();
        // A member may have been asked more than once.
        if members.last() != Some(&member) {
            members.push(member);
        }
        *oldest = age.max(*oldest);
    }

    /// The `notes`, and then one line for each pair of effect and cause, the gravest first.
    fn into_lines<'b>(self, notes: impl Iterator<Item = &'b String>) -> Vec<String> {
        let Self(groups) = self;
        let mut lines: Vec<String> =
            notes.take(MAX_NOTES).map(|note| printable(note, 2 * MAX_CAUSE_LENGTH)).collect();
        for ((effect, cause), (members, oldest)) in groups.iter().take(MAX_CAUSES) {
            let what: String = match effect {
                Effect::Estimated => "estimated".to_owned(),
                Effect::Missing | Effect::LeftOut => "left out".to_owned(),
                Effect::Incomplete => "partly left out".to_owned(),
                Effect::Stale(_) => format!("answered from data {}s old", oldest.as_secs()),
            };
            lines.push(format!(
                "{} {what}: {}",
                name_members(members),
                printable(cause, MAX_CAUSE_LENGTH)
            ));
        }
        let others: BTreeSet<&str> =
            groups.values().skip(MAX_CAUSES).flat_map(|(members, _)| members).copied().collect();
        if !others.is_empty() {
            lines.push(format!(
                "{} failing for other reasons",
                name_members(&Vec::from_iter(others))
            ));
        }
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
        failing.iter().for_each(|(name, cause)| warnings.add(name, Effect::LeftOut, cause));
        let lines = warnings.into_lines(std::iter::empty());
        assert!(lines.concat().len() < 4096 && !lines.concat().contains('\n'));
        assert!(lines[0].contains("and 25 more left out: 0"), "{}", lines[0]);
        assert!(lines[5].ends_with("and 745 more failing for other reasons"));
    }
}
