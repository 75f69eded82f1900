//! Counts a cluster that is listed twice only once. Both entries are asked, so that either can
//! stand in for the other, and because a new member's identity arrives with its first answer.

use std::sync::Arc;

use super::verdict::Verdict;
use crate::member::Member;

/// One member's verdict on one namespace, or on all.
pub struct Judged {
    pub member: Arc<Member>,
    pub namespace: Option<String>,
    pub verdict: Verdict,
}

pub fn are_twins(a: &Member, b: &Member) -> bool {
    let own = *a.identity.lock();
    !std::ptr::eq(a, b) && own.is_same(*b.identity.lock())
}

pub fn count_once(judged: &mut Vec<Judged>) {
    let identities = judged.iter().map(|share| *share.member.identity.lock());
    let mut marks: Vec<u64> = identities.flat_map(|it| [it.uid, it.address]).flatten().collect();
    marks.sort_unstable();
    if marks.windows(2).all(|pair| pair[0] != pair[1]) {
        return;
    }
    let rank = |Judged { namespace, verdict, .. }: &Judged| {
        (
            verdict.view().is_none(),
            namespace.is_some(),
            !matches!(verdict, Verdict::Fresh(_) | Verdict::Absent(_)),
        )
    };
    judged.sort_by(|a, b| (rank(a), a.member.name()).cmp(&(rank(b), b.member.name())));
    for candidate in std::mem::take(judged) {
        let covers = |kept: &Judged| {
            (kept.namespace.is_none() || kept.namespace == candidate.namespace)
                && are_twins(&kept.member, &candidate.member)
        };
        if !judged.iter().any(covers) {
            judged.push(candidate);
        }
    }
}
