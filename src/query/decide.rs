//! Decides what the members' results allow. It is pure, and nothing else reads meaning into a result.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use super::decision::{Decision, MemberDecision};
use super::merge::measure::Total;
use super::numbers::{Merging, Refusal, Terms};
use super::request::QueryError;
use super::result::{MemberResult, Reason, Results};
use super::steps::Verdict;
use super::warnings::Warnings;
use crate::checkpoint::last_known::LastKnown;
use crate::model::failure::Failure;
use crate::model::value::Nature;

#[derive(Clone, Copy)]
pub enum Shape<'a> {
    /// It may be partial, but is never empty just because members failed.
    List,
    /// "Not found" is only said when every member that has a route could be asked.
    One,
    /// One number for each series. A part that is lacking would look like a fall in load.
    Value(Terms<'a>),
    /// One number for all matching pods.
    Total(Terms<'a>, &'a Total),
}

impl<'a> Shape<'a> {
    pub fn terms(self) -> Option<Terms<'a>> {
        if let Self::Value(terms) | Self::Total(terms, _) = self { Some(terms) } else { None }
    }
}

pub fn decide(shape: Shape<'_>, results: Results, last: Option<&LastKnown>) -> Decision {
    let Results { mut members, has_ruled_out, unread, mut notes, ended } = results;
    if let Some(last) = last.filter(|_| !unread.is_empty()) {
        for part in &last.parts {
            if let Err(at) = members.binary_search_by(|(name, _)| name.cmp(&part.member)) {
                members.insert(at, (part.member.clone(), MemberResult::Unknown(Reason::Unlisted)));
            }
        }
    }
    // Of a cluster that is listed twice, another entry may be the one that counts now.
    let renamed: Option<LastKnown> = last.and_then(|last| with_originals(last, &members));
    let last: Option<&LastKnown> = renamed.as_ref().or(last);
    let members = members.into_iter().map(|(name, result)| judge(shape, name, result, last));
    let mut decision = Decision { members: members.collect(), ..Decision::default() };
    let readings = || decision.views().map(|(_, view)| &view.samples.readings);
    notes.extend(readings().find_map(|it| it.note).map(str::to_owned));
    // The member that told how the values merge may be one that cannot be read now.
    let is_whole: bool = decision.members.iter().all(|it| it.verdict != Verdict::Missing);
    let recorded: Option<Nature> = last.filter(|_| !is_whole).map(|it| it.nature);
    let nature: Option<Nature> =
        readings().map(|it| it.nature).find(|it| !it.is_plain()).or(recorded);
    decision.nature = nature.unwrap_or_default();
    let refusal: Option<Refusal> = shape.terms().and_then(|terms| {
        let total: Option<&Total> =
            if let Shape::Total(_, total) = shape { Some(total) } else { None };
        let merging = Merging { terms, total, last, has_unread: !unread.is_empty(), now: ended.1 };
        merging.apply(&mut decision, &mut notes).err()
    });
    let members: &[MemberDecision] = &decision.members;
    let troubles = Warnings::new(members, unread.iter().chain(&notes), ended.0);
    let warnings: Vec<String> = troubles.for_answer();
    let is_crowded = |it: &MemberDecision| {
        matches!(
            it.reason,
            Some(Reason::Failed(Failure::Crowded) | Reason::PodsUnsampled(Failure::Crowded, _))
        )
    };
    let unavailable = || {
        let message: String =
            format!("no member could answer: {}", troubles.for_error().join("; "));
        if members.iter().any(is_crowded) {
            QueryError::Crowded(message)
        } else {
            QueryError::Unavailable(message)
        }
    };
    let has_spoken = |it: &MemberDecision| {
        it.view.is_some()
            || matches!(it.reason, Some(Reason::NoSeries { .. } | Reason::NoObjects(_)))
    };
    let is_in_doubt: bool = members.iter().any(MemberDecision::is_lacking)
        || !warnings.is_empty() && !has_ruled_out && !members.iter().any(has_spoken);
    let has_failed = |it: &MemberDecision| {
        it.is_troubled && it.reason.as_ref().is_some_and(|it| !matches!(it, Reason::NoRoute(_)))
    };
    let if_empty: Option<QueryError> = match shape {
        _ if is_in_doubt => Some(unavailable()),
        Shape::List => None,
        _ if !unread.is_empty() || members.iter().any(has_failed) => Some(unavailable()),
        _ => Some(QueryError::NotFound(warnings.clone())),
    };
    let refusal: Option<QueryError> = refusal.map(|refusal| match refusal {
        Refusal::NeverKnown(_) if members.iter().any(is_crowded) => unavailable(),
        other => other.into_error(matches!(shape, Shape::Total(..)), &troubles.for_error()),
    });
    Decision { warnings, if_empty, refusal, ..decision }
}

fn judge(
    shape: Shape<'_>,
    name: Arc<str>,
    result: MemberResult,
    last: Option<&LastKnown>,
) -> MemberDecision {
    let had_part = || last.is_some_and(|last| last.has_part_of(&name));
    // FederatedHPA makes up for the replicas that it cannot see. The stock autoscaler does not.
    let (counts_lost, is_split): (bool, bool) = match shape {
        Shape::Total(_, total) => (!total.is_split, total.is_split),
        _ => (false, false),
    };
    let is_unknown = |reason: &Reason, is_suspected: bool| match reason {
        Reason::NotReady(_, lasted) => {
            is_suspected && counts_lost && shape.terms().is_some_and(|it| *lasted < it.hold())
        }
        Reason::NoRoute(_) | Reason::PodsUnlisted(_) | Reason::Unlisted if is_split => false,
        Reason::NoRoute(_) => counts_lost || had_part(),
        Reason::Failed(_) | Reason::NoSeries { is_trusted: false } => {
            is_suspected || had_part() && !is_split
        }
        _ => is_suspected,
    };
    let (verdict, reason, view) = match result {
        MemberResult::Fresh(view) => (Verdict::Fresh, None, Some(view)),
        MemberResult::Stale(view, reason) => (Verdict::Stale, Some(reason), Some(view)),
        MemberResult::Unknown(reason) if is_unknown(&reason, true) => {
            (Verdict::Missing, Some(reason), None)
        }
        MemberResult::Absent(reason) if is_unknown(&reason, false) => {
            let is_denial: bool = reason.is_an_answer();
            (Verdict::Missing, Some(if is_denial { Reason::OffersNothing } else { reason }), None)
        }
        MemberResult::Absent(reason) | MemberResult::Unknown(reason) => {
            (Verdict::Absent, Some(reason), None)
        }
    };
    let is_troubled: bool = match (verdict, &reason) {
        (Verdict::Fresh, _) => view.as_ref().is_some_and(|view| !view.samples.missing.is_empty()),
        (Verdict::Absent, reason) => {
            matches!(reason, Some(Reason::Failed(_) | Reason::NoRoute(_) | Reason::PodsUnlisted(_)))
        }
        (Verdict::Stale | Verdict::Missing, _) => true,
    };
    MemberDecision {
        name,
        verdict,
        reason,
        view,
        is_troubled,
        sum: None,
        estimate: None,
        unknown_since: None,
    }
}

/// `None` if no part is a duplicate's.
fn with_originals(last: &LastKnown, results: &[(Arc<str>, MemberResult)]) -> Option<LastKnown> {
    let mut renamed: Option<LastKnown> = None;
    for (name, result) in results {
        if let MemberResult::Absent(Reason::DuplicateOf(original)) = result
            && !last.has_part_of(original)
        {
            let parts = renamed.get_or_insert_with(|| last.clone()).parts.iter_mut();
            parts.filter(|it| it.member == *name).for_each(|it| it.member = original.clone());
        }
    }
    renamed
}
