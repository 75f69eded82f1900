//! The part of a decision that is about values and totals: what counts as read, what is estimated,
//! and when to refuse.

use std::sync::Arc;
use std::time::Duration;

use super::decision::{Decision, MemberDecision, Numbers};
use super::estimate::{Estimator, merge_parts};
use super::merge::measure::Total;
use super::merge::totals::{self, Tally};
use super::merge::values;
use super::request::QueryError;
use super::result::Reason;
use super::steps::Verdict;
use super::unsampled::{self, Filled, HANDOVER_SECONDS};
use crate::checkpoint::last_known::{LastKnown, MemberPart, ObjectKind, PodRecord};
use crate::config::Policy;
use crate::model::labels::Labels;
use crate::model::quantity::{Quantity, QuantityError};
use crate::model::sum::{Sum, readable};
use crate::model::value::{Merge, Reading};

/// Long enough for Karmada to have moved a lost member's replicas.
const USUAL_HOLD: Duration = Duration::from_secs(15 * 60);

/// What the operator has set for one value.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub policy: Policy<'a>,
    /// The one object that is asked about.
    pub object: Option<&'a str>,
    /// `None` unless `--max-hold` was given.
    pub max_hold: Option<Duration>,
}

impl Terms<'_> {
    /// How long a total counts a member that is not Ready.
    pub fn hold(self) -> Duration {
        self.max_hold.unwrap_or(USUAL_HOLD)
    }
}

#[derive(Debug)]
pub enum Refusal {
    /// That member, or else an inventory, cannot be read, and no whole answer is on record.
    NeverKnown(Option<Arc<str>>),
    /// The setting of this name has ended the estimate.
    TooLong(&'static str),
    /// There are pods, and none has a usable sample.
    NoSamples,
    Other(QueryError),
}

impl From<QuantityError> for Refusal {
    fn from(error: QuantityError) -> Self {
        Self::Other(error.into())
    }
}

impl Refusal {
    pub fn into_error(self, is_total: bool, warnings: &[String]) -> QueryError {
        let partial: &str = "or accept a smaller value with a rule's `allowPartial`";
        let unknown = || {
            "the value would be too low, and no complete value is on record to estimate from"
                .to_owned()
        };
        let (problem, cure): (String, String) = match self {
            Self::Other(error) => return error,
            Self::NeverKnown(None) => (unknown(), "if it cannot be mended, take it out of --inventory".into()),
            Self::NeverKnown(Some(member)) => {
                let wait: &str = if is_total { "; one that is not Ready is left out after --max-hold" } else { "" };
                let cure = "leave it out with a rule's `members` or with `members.exclude`";
                (unknown(), format!("if {member} cannot be mended, {cure}, {partial}{wait}"))
            }
            Self::TooLong(setting) => (
                format!("the value has been estimated for longer than {setting}"),
                format!("mend that member, mark it not Ready, {partial}"),
            ),
            Self::NoSamples => (
                "no matching pod has a usable sample".into(),
                "wait until one is Ready and sampled, or check the metric's name and the members' adapters".into(),
            ),
        };
        let causes: String = warnings.iter().map(|warning| format!("; {warning}")).collect();
        QueryError::Unavailable(format!("{problem}{causes}; {cure}"))
    }
}

pub struct Merging<'a> {
    pub terms: Terms<'a>,
    pub total: Option<&'a Total>,
    pub last: Option<&'a LastKnown>,
    /// Whether an inventory has never been read.
    pub has_unread: bool,
    /// In Unix milliseconds.
    pub now: i64,
}

/// What the members' views hold.
#[derive(Default)]
struct Parts {
    /// Of the members that count as read.
    read: Vec<MemberPart>,
    /// Of those that are estimated, and whose samples are old or lack some pods.
    seen: Vec<MemberPart>,
    object: Option<ObjectKind>,
    pods: Option<PodRecord>,
    /// Why a total cannot rest on its pods alone.
    pods_refusal: Option<Refusal>,
}

impl Merging<'_> {
    /// Fills in the numbers, the estimates and what is to be remembered.
    pub fn apply(&self, decision: &mut Decision, notes: &mut Vec<String>) -> Result<(), Refusal> {
        let mut unknown: Vec<(Arc<str>, i64)> = Vec::new();
        for member in decision.members.iter_mut().filter(|member| self.is_unknown(member)) {
            let since: i64 = self.last.and_then(|it| it.since(&member.name)).unwrap_or(self.now);
            member.unknown_since = Some(since);
            unknown.push((member.name.clone(), since));
        }
        let is_whole: bool = unknown.is_empty() && !self.has_unread;
        decision.last_known = self.last.map(|last| LastKnown {
            asked_at: self.now,
            unknown_since: unknown,
            ..last.clone()
        });
        let Parts { read, seen, object, pods, pods_refusal } = match self.total {
            Some(total) => self.parts_of_total(total, decision, notes)?,
            None => self.parts_of_value(&decision.members)?,
        };
        let object: Option<ObjectKind> = object.or_else(|| self.last?.object.clone());
        let merge: Merge = match self.total {
            Some(_) => self.terms.policy.merge_of_total(),
            None => self.terms.policy.merge_for(decision.nature),
        };
        let estimates: Vec<MemberPart> = match is_whole {
            true => merge_parts(merge, &read)
                .map(|numbers| decision.numbers = numbers)
                .map(|()| Vec::new())?,
            false => self.estimate(merge, [&read, &seen], object.is_some(), decision)?,
        };
        if let Some(refusal) = pods_refusal.filter(|_| estimates.is_empty()) {
            return Err(refusal);
        }
        if self.total.is_some() && decision.numbers.is_empty() {
            decision.numbers.insert(Labels::default(), self.reading(Quantity::default()));
            notes.push("no pod matches the selector, so the total is 0; if pods should be running, check the selector".to_owned());
        }
        if decision.members.iter().any(|member| member.estimate.is_some()) {
            let of_members = decision.members.iter().filter(|it| it.unknown_since.is_none());
            let sum: Sum = match self.total {
                Some(_) if merge == Merge::Sum => {
                    Sum::of_values(of_members.filter_map(|it| Some(it.sum?.value)))
                }
                _ => Sum::of_values(merge_parts(merge, &read)?.into_values().map(|it| it.value)),
            };
            notes.push(format!(
                "the value is an estimate; what can be read now gives {}",
                readable(&sum.to_string())
            ));
        }
        if is_whole && (self.last.is_some() || !decision.numbers.is_empty()) {
            let (whole_at, asked_at, unknown_since) = (self.now, self.now, Vec::new());
            let views = decision.views().filter(|_| self.total.is_some());
            let pod_counts =
                views.map(|(name, view)| (name.clone(), view.pods.len() as u32)).collect();
            decision.last_known = Some(LastKnown {
                whole_at,
                asked_at,
                parts: read,
                pod_counts,
                object,
                nature: decision.nature,
                unknown_since,
                pods,
            });
        } else if let Some(next) = &mut decision.last_known {
            next.pods = pods;
        }
        Ok(())
    }

    /// With no record to estimate from, a failing member's last samples count as read.
    fn is_unknown(&self, member: &MemberDecision) -> bool {
        match member.verdict {
            Verdict::Absent => false,
            Verdict::Missing => true,
            Verdict::Stale if self.last.is_some() => true,
            // A total has its own way with pods that lack a sample.
            Verdict::Fresh | Verdict::Stale => self.total.is_none() && member.is_lacking(),
        }
    }

    fn reading(&self, value: Quantity) -> Reading {
        Reading { value, timestamp: Some(self.now / 1_000), window_seconds: None }
    }

    fn parts_of_value(&self, members: &[MemberDecision]) -> Result<Parts, Refusal> {
        let mut parts = Parts::default();
        for member in members {
            let Some(view) = &member.view else { continue };
            let own = values::series_of(&view.samples, self.terms.policy)?.into_iter();
            let own = own.map(|(series, reading)| MemberPart {
                member: member.name.clone(),
                series,
                reading,
            });
            if member.unknown_since.is_none() { &mut parts.read } else { &mut parts.seen }
                .extend(own);
            parts.object = parts.object.or_else(|| values::object_kind(&view.samples));
        }
        // An external series has no labels until it exists, so its zero must not stand beside a real one.
        if self.terms.object.is_some() || parts.read.is_empty() {
            parts.read.extend(members.iter().filter(|it| it.reason == Some(Reason::Zero)).map(
                |it| MemberPart {
                    member: it.name.clone(),
                    series:
                        self.terms.object.and_then(values::series_of_object).unwrap_or_default(),
                    reading: self.reading(Quantity::default()),
                },
            ));
        }
        Ok(parts)
    }

    fn parts_of_total(
        &self,
        total: &Total,
        decision: &mut Decision,
        notes: &mut Vec<String>,
    ) -> Result<Parts, Refusal> {
        totals::require_container(total, decision).map_err(Refusal::Other)?;
        let (mut parts, mut tallies): (Parts, Vec<Tally>) = Default::default();
        let within: Merge =
            if self.terms.policy.reading.is_shared_by_pods { Merge::Max } else { Merge::Sum };
        let part = |member: &Arc<str>, reading: Reading| MemberPart {
            member: member.clone(),
            series: Labels::default(),
            reading,
        };
        for member in &mut decision.members {
            let Some(view) = &member.view else { continue };
            let tally = totals::tally(total, within, &member.name, view, self.now / 1_000)
                .map_err(Refusal::Other)?;
            member.sum =
                Some(Sum { items: tally.counted.len(), value: tally.sum.value, memory: None });
            match member.unknown_since {
                Some(_) => parts.seen.push(part(&member.name, tally.sum)),
                None => tallies.push(tally),
            }
        }
        notes.extend(totals::warning(&tallies));
        let is_unknown =
            |name: &str| decision.last_known.as_ref().is_some_and(|it| it.since(name).is_some());
        let Filled { additions, record, unknown_since, is_baseless } =
            unsampled::fill(&tallies, self.last, is_unknown, self.now / 1_000);
        let read = decision
            .members
            .iter_mut()
            .filter(|it| it.view.is_some() && it.unknown_since.is_none());
        for ((member, tally), addition) in read.zip(&tallies).zip(additions) {
            // Any one pod can tell what they all share.
            let addition: i128 =
                if within == Merge::Max && !tally.counted.is_empty() { 0 } else { addition };
            let value: Quantity = tally.sum.value.checked_add(Quantity::from_nanos(addition))?;
            member.estimate = (addition != 0).then_some(value);
            parts.read.push(part(&member.name, Reading { value, ..tally.sum }));
        }
        decision.is_estimate = unknown_since.is_some();
        let is_blind: bool = tallies.iter().all(|tally| tally.counted.is_empty());
        let limit =
            unknown_since.filter(|_| is_blind).and_then(|since| self.limit(since * 1_000, false));
        parts.pods_refusal =
            is_baseless.then_some(Refusal::NoSamples).or(limit.map(|_| Refusal::NoSamples));
        Ok(Parts { pods: Some(record), ..parts })
    }

    /// The setting that ends an estimate which began then.
    fn limit(&self, since: i64, is_stale: bool) -> Option<&'static str> {
        let lasted = Duration::from_millis(self.now.saturating_sub(since).max(0).unsigned_abs());
        let Terms { policy, max_hold, .. } = self.terms;
        let hold: Option<Duration> =
            if policy.allows_partial { Some(self.terms.hold()) } else { max_hold };
        match policy.refuse_after {
            Some(limit) => (lasted >= limit).then_some("its rule's `refuseAfter`"),
            None => hold.filter(|limit| lasted >= *limit && !is_stale).map(|_| "--max-hold"),
        }
    }

    /// A member that has got its first pods since it began to fail has no part to be estimated from. Like
    /// any new pods without a sample, they soon count as the mean of the others.
    fn part_of_newcomer(
        &self,
        member: &MemberDecision,
        others: &[&MemberDecision],
    ) -> Option<MemberPart> {
        let Some(Reason::PodsUnsampled(_, pods)) = member.reason else { return None };
        let is_due: bool = self.now - member.unknown_since? >= HANDOVER_SECONDS * 1_000;
        if !is_due || self.last?.has_part_of(&member.name) {
            return None;
        }
        let sums = || others.iter().filter_map(|it| it.sum);
        let counted: usize = sums().map(|it| it.items).sum();
        let mean: i128 =
            Sum::of_values(sums().map(|it| it.value)).value.nanos().checked_div(counted as i128)?;
        let reading: Reading = self.reading(Quantity::from_nanos(mean * pods.min(counted) as i128));
        Some(MemberPart { member: member.name.clone(), series: Labels::default(), reading })
    }

    /// Sets the numbers where some member is unknown, and returns the parts that stand in for those.
    fn estimate(
        &self,
        merge: Merge,
        [read, seen]: [&[MemberPart]; 2],
        is_of_objects: bool,
        decision: &mut Decision,
    ) -> Result<Vec<MemberPart>, Refusal> {
        let policy: Policy<'_> = self.terms.policy;
        let (unknown, others): (Vec<&MemberDecision>, Vec<&MemberDecision>) =
            decision.members.iter().partition(|member| member.unknown_since.is_some());
        let never_known = || Refusal::NeverKnown(unknown.first().map(|member| member.name.clone()));
        let limit: Option<&'static str> = unknown.iter().find_map(|member| match member.reason {
            Some(Reason::NotReady(..)) => None,
            _ => self.limit(member.unknown_since?, member.verdict == Verdict::Stale),
        });
        let is_partial: bool = policy.allows_partial
            && (self.total.is_none() || self.last.is_none() || limit.is_some());
        if is_partial {
            decision.numbers = merge_parts(merge, read.iter().chain(seen))?;
            if self.total.is_some() {
                decision
                    .numbers
                    .entry(Labels::default())
                    .or_insert(self.reading(Quantity::default()));
            }
            return Ok(seen.to_vec());
        }
        let last: &LastKnown = self.last.ok_or_else(never_known)?;
        let parts_of = |members: &[&MemberDecision]| {
            let is_among = |part: &&MemberPart| {
                members.iter().any(|it| it.name == part.member && it.verdict != Verdict::Absent)
            };
            last.parts.iter().filter(is_among).collect::<Vec<&MemberPart>>()
        };
        let is_gone = |it: &&MemberDecision| {
            matches!(it.reason, Some(Reason::NotReady(..) | Reason::PodsUnlisted(_)))
        };
        let pods_of = |members: &[&MemberDecision]| -> i128 {
            let own = last
                .pod_counts
                .iter()
                .filter(|(name, _)| members.iter().any(|it| it.name == *name));
            own.map(|(_, count)| i128::from(*count)).sum()
        };
        let newcomers = unknown.iter().filter_map(|it| self.part_of_newcomer(it, &others));
        let seen: &[MemberPart] = &seen.iter().cloned().chain(newcomers).collect::<Vec<_>>();
        let estimator = Estimator {
            merge,
            pods: unknown.iter().all(is_gone).then(|| [pods_of(&unknown), pods_of(&others)]),
            read,
            seen,
            read_before: parts_of(&others),
            lost: parts_of(&unknown),
        };
        let has_parts: bool =
            !self.has_unread && unknown.iter().all(|it| last.has_part_of(&it.name));
        if policy.is_shared_source(decision.nature) && has_parts && estimator.is_read_elsewhere() {
            decision.numbers = merge_parts(merge, read)?;
            return Ok(Vec::new());
        }
        limit.map_or(Ok(()), |setting| Err(Refusal::TooLong(setting)))?;
        let (numbers, mut estimates): (Numbers, Vec<MemberPart>) = estimator.run(
            is_of_objects || self.terms.object.is_some() || decision.nature.merge.is_some(),
            &decision.members,
        )?;
        if numbers.is_empty() {
            return Err(never_known());
        }
        (decision.numbers, decision.is_estimate) = (numbers, true);
        for member in decision.members.iter_mut().filter(|member| member.unknown_since.is_some()) {
            let own = estimates.iter().filter(|part| part.member == member.name);
            member.estimate = Some(Sum::of_values(own.map(|part| part.reading.value)).value);
        }
        estimates.retain(|part| last.has_part_of(&part.member));
        Ok(estimates)
    }
}
