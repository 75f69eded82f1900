//! Puts a decision into the words of `explain` and the log.

use jiff::Timestamp;

use super::decision::{Decision, MemberDecision};
use super::request::FleetQuery;
use super::result::Reason;
use super::steps::{Detail, MemberRow, Step, Verdict};
use crate::cluster::registry::Registry;
use crate::config::Policy;
use crate::member::outcome::Samples;
use crate::member::source::SourceKind;
use crate::model::query::{Api, Kind, Query, Series};
use crate::model::sum::Sum;

/// No autoscaler asks for more, and adding them up for the log would hold up other requests.
pub const MAX_RECORDED_ITEMS: usize = 20_000;

/// `merge` says what becomes of the members' parts.
pub fn record(
    asked: &FleetQuery,
    registry: &Registry,
    decision: &Decision,
    policy: Option<Policy<'_>>,
    merge: &str,
) {
    let (query, detail): (&Query, Detail) = (&asked.query, asked.explainer.detail);
    if detail == Detail::Trouble
        && (decision.warnings.is_empty() || decision.rows() > MAX_RECORDED_ITEMS)
    {
        return;
    }
    let is_shown =
        |it: &&MemberDecision| detail == Detail::Everything || it.is_troubled || it.view.is_some();
    let members = decision.members.iter().filter(is_shown);
    asked.explainer.add(Step {
        subject: match &query.series {
            Series::Usage(kind) => format!("usage of {}", kind.resource()),
            Series::Custom { resource, metric, .. } => format!("{metric} of {resource}"),
            Series::External { metric } => format!("external metric {metric}"),
        },
        rule: policy.and_then(|policy| policy.rule).map(str::to_owned),
        merge: merge.to_owned(),
        allows_partial: policy.is_some_and(|policy| policy.allows_partial),
        members: members.map(|member| row(member, query, registry)).collect(),
    });
}

fn row(member: &MemberDecision, query: &Query, registry: &Registry) -> MemberRow {
    let samples: Option<&Samples> = member.view.as_ref().map(|view| &view.samples);
    let reason: Option<String> = match (&member.reason, member.verdict) {
        (Some(reason @ Reason::NoRoute(_)), _) => Some(format!("it has no route: {reason}")),
        (Some(reason), Verdict::Absent) if member.is_troubled => {
            Some(format!("it is failing, and shows no sign of a part: {reason}"))
        }
        (Some(reason), _)
            if member.is_troubled
                && let Some(cure) = reason.cure() =>
        {
            Some(format!("{reason}; {cure}"))
        }
        (Some(reason), _) => Some(reason.to_string()),
        (None, _) => samples.and_then(|it| it.missing.first()).map(|first| match first.cure {
            Some(cure) => format!("partly: {}; {cure}", first.cause),
            None => format!("partly: {}", first.cause),
        }),
    };
    let was_asked: bool =
        member.is_troubled || member.reason.as_ref().is_none_or(Reason::is_an_answer);
    let source = registry.member(&member.name).and_then(|it| it.sources.of(query));
    let sum: Option<Sum> = member.sum.or_else(|| Some(sum_of(query, samples?)));
    let since = member.unknown_since.and_then(|since| Timestamp::from_millisecond(since).ok());
    MemberRow {
        name: member.name.to_string(),
        verdict: member.verdict,
        value: sum.map(|sum| sum.to_string()),
        items: sum.map(|sum| sum.items),
        age_seconds: samples.map(|samples| samples.sent_at.elapsed().as_secs_f64()),
        source: source.filter(|_| was_asked).map(|source| match source.kind() {
            SourceKind::Api(version) => format!("its API, {version}"),
            other => other.name().to_owned(),
        }),
        reason,
        is_troubled: member.is_troubled,
        estimate: member.estimate.map(|value| value.to_string()),
        estimated_since: member.estimate.and(since).map(|since| format!("{since:.0}")),
    }
}

fn sum_of(query: &Query, Samples { readings, rows, .. }: &Samples) -> Sum {
    let at = rows.iter().map(|row| *row as usize);
    match query.api() {
        Api::Resource => {
            let samples = rows.iter().map(|row| readings.usage.sample(*row));
            Sum::of_samples(query.kind().unwrap_or(Kind::Pod), samples)
        }
        Api::Custom => Sum::of_values(at.map(|row| readings.custom[row].reading.value)),
        Api::External => Sum::of_values(at.map(|row| readings.external[row].reading.value)),
    }
}
