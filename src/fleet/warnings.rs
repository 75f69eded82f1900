//! Decides what members' failures mean for an answer, and puts them into few words.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Answer, QueryError};
use crate::member::Gap;
use crate::model::query::Query;
use crate::model::text::printable;

/// With these, the warnings of one answer stay under 4 KiB however many members fail.
const MAX_NAMES: usize = 5;
const MAX_CAUSES: usize = 5;
const MAX_CAUSE_LENGTH: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Left out, though it may hold a share of a merged value.
    ShareMissing,
    LeftOut,
    /// Some of its objects are left out.
    Incomplete,
    /// Its last data, of this age, is used.
    Stale(Duration),
}

#[derive(Debug)]
struct Trouble {
    member: String,
    cause: String,
    effect: Effect,
}

/// What went wrong in one fan-out.
#[derive(Debug, Default)]
pub struct Troubles {
    troubles: Vec<Trouble>,
    notes: Vec<String>,
    has_answer: bool,
    /// Some member's index shows that it has nothing to add.
    has_voucher: bool,
    /// A member known or presumed to have something to add was left out.
    lacks_concerned: bool,
    lacks_inventory: bool,
}

impl Troubles {
    pub fn note_unread(&mut self, inventories: &[(&'static str, String)]) {
        if !std::mem::replace(&mut self.lacks_inventory, !inventories.is_empty()) {
            self.notes.extend(
                inventories
                    .iter()
                    .map(|(name, cause)| format!("inventory {name} has not been read: {cause}")),
            );
        }
    }

    pub fn add(&mut self, member: &str, cause: String, effect: Effect, is_concerned: bool) {
        self.lacks_concerned |= is_concerned && effect <= Effect::LeftOut;
        self.troubles.push(Trouble { member: member.to_owned(), cause, effect });
    }

    /// Adds the gaps that bear on `query`. `is_wider` says that they come from a wider one.
    pub fn add_gaps(&mut self, member: &str, query: &Query, is_wider: bool, gaps: &[Gap]) {
        let missing: Effect =
            if query.kind().is_some() { Effect::Incomplete } else { Effect::ShareMissing };
        for Gap { namespace, name, labels, flaw } in gaps {
            if !is_wider
                || query.namespace.as_ref().is_none_or(|asked| asked == namespace)
                    && query.pick.admits(name, labels)
            {
                self.add(
                    member,
                    flaw.cause.clone(),
                    flaw.stale_for.map_or(missing, Effect::Stale),
                    true,
                );
            }
        }
    }

    pub fn note(&mut self, warning: String) {
        self.notes.push(warning);
    }

    pub fn note_answer(&mut self) {
        self.has_answer = true;
    }

    pub fn note_voucher(&mut self) {
        self.has_voucher = true;
    }

    fn has(&self, effect: Effect) -> bool {
        self.troubles.iter().any(|trouble| trouble.effect == effect)
    }

    /// A list may be partial, but is never empty just because members failed.
    pub fn into_list<T>(self, value: T, is_empty: bool) -> Result<Answer<T>, QueryError> {
        let nobody_spoke: bool = !self.has_answer && !self.has_voucher && self.has(Effect::LeftOut);
        let is_doubtful: bool =
            self.lacks_concerned || self.lacks_inventory || self.has(Effect::Incomplete);
        if is_empty && (is_doubtful || nobody_spoke) {
            return Err(self.unavailable());
        }
        Ok(Answer { value, warnings: self.describe() })
    }

    /// "Not found" is only said when every member could be asked.
    pub fn into_found<T>(self, value: Option<T>) -> Result<Answer<T>, QueryError> {
        match value {
            Some(value) => Ok(Answer { value, warnings: self.describe() }),
            None if self.troubles.is_empty() && !self.lacks_inventory => Err(QueryError::NotFound),
            None => Err(self.unavailable()),
        }
    }

    /// A number with a share missing would look like a fall in load, so it is refused.
    pub fn require_whole(&self) -> Result<(), QueryError> {
        if !self.has(Effect::ShareMissing) {
            return Ok(());
        }
        Err(QueryError::Unavailable(format!(
            "refusing to answer with a partial value: {}",
            self.describe().join("; ")
        )))
    }

    fn unavailable(&self) -> QueryError {
        QueryError::Unavailable(format!("no member could answer: {}", self.describe().join("; ")))
    }

    /// One line for each pair of effect and cause, the gravest first.
    fn describe(&self) -> Vec<String> {
        let mut groups: BTreeMap<(Effect, &str), (Vec<&str>, Duration)> = BTreeMap::new();
        for Trouble { member, cause, effect } in &self.troubles {
            let (effect, age) = match effect {
                Effect::Stale(age) => (Effect::Stale(Duration::ZERO), *age),
                other => (*other, Duration::ZERO),
            };
            let (members, oldest) = groups.entry((effect, cause)).or_default();
            // A member may have been asked more than once.
            if !members.contains(&member.as_str()) {
                members.push(member);
            }
            *oldest = age.max(*oldest);
        }
        let mut lines: Vec<String> =
            self.notes.iter().map(|note| printable(note, 2 * MAX_CAUSE_LENGTH)).collect();
        for ((effect, cause), (members, oldest)) in groups.iter().take(MAX_CAUSES) {
            let what: String = match effect {
                Effect::ShareMissing | Effect::LeftOut => "left out".to_owned(),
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
        let mut troubles = Troubles::default();
        for number in 0..900 {
            let cause = format!("{}{}", number % 30, "\r\n\"x".repeat(200));
            troubles.add(&format!("{number:063}"), cause, Effect::LeftOut, true);
        }
        let lines = troubles.describe();
        assert!(lines.concat().len() < 4096 && !lines.concat().contains('\n'));
        assert!(lines[0].contains("and 25 more left out: 0"), "{}", lines[0]);
        assert!(lines[5].ends_with("and 745 more failing for other reasons"));
    }
}
