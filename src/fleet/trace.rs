//! Keeps the verdicts behind one answer, for `explain` and the log.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::config::Policy;
use super::roster::{Listed, Roster, Stopped};
use super::shares::{Share, Shares};
use super::twins::Kinship;
use super::verdict::{Absence, Verdict};
use crate::member::evidence::View;
use crate::model::query::{Api, Kind, Query, Series};
use crate::model::selector::ClusterFilter;
use crate::model::sum::Sum;

/// How much of a fan-out is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detail {
    /// The members with a share, and only if something is wrong.
    #[default]
    Trouble,
    Shares,
    /// Also each cluster that has no share.
    Everything,
}

/// Clones write to the same steps.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub detail: Detail,
    steps: Arc<Mutex<Vec<Step>>>,
}

/// One fan-out, and how its shares were merged.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub subject: String,
    /// The pattern of the config file's rule.
    pub rule: Option<String>,
    pub merge: String,
    pub allows_partial: bool,
    pub members: Vec<Account>,
}

/// One member's part.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Account {
    pub name: String,
    /// `fresh`, `stale`, `absent` or `missing`.
    pub verdict: String,
    /// The sum of its items.
    pub value: Option<String>,
    pub items: Option<usize>,
    pub age_seconds: Option<f64>,
    pub source: Option<String>,
    pub reason: Option<String>,
    /// Whether the answer's warnings name it.
    pub is_troubled: bool,
}

/// What was asked, and of whom.
#[derive(Clone, Copy)]
pub struct Asking<'a> {
    pub roster: &'a Roster,
    pub query: &'a Query,
    pub clusters: &'a ClusterFilter,
    pub policy: Option<Policy<'a>>,
}

impl Trace {
    pub fn new(detail: Detail) -> Self {
        Self { detail, steps: Arc::default() }
    }

    pub fn take_steps(&self) -> Vec<Step> {
        std::mem::take(&mut self.steps.lock())
    }

    pub(super) fn record(&self, asking: Asking<'_>, shares: &Shares, merge: &str) {
        self.record_with(asking, shares, merge, |share| {
            Some(sum_of(asking.query, share.verdict.view()?))
        });
    }

    /// `part` gives what a share adds to the answer.
    pub(super) fn record_with(
        &self,
        asking: Asking<'_>,
        shares: &Shares,
        merge: &str,
        part: impl Fn(&Share) -> Option<Sum>,
    ) {
        if self.detail == Detail::Trouble && shares.is_untroubled() {
            return;
        }
        let mut members: Vec<Account> =
            shares.list.iter().map(|share| asking.account(share, part(share))).collect();
        if self.detail == Detail::Everything {
            let has_share = |name: &str| shares.list.iter().any(|it| *it.member == *name);
            let others = asking.roster.listed.iter().filter(|listed| !has_share(&listed.name));
            members.extend(others.map(|listed| Account {
                name: listed.name.clone(),
                verdict: "absent".to_owned(),
                reason: Some(asking.absence(listed, shares)),
                ..Account::default()
            }));
            members.sort_by(|a, b| a.name.cmp(&b.name));
        } else {
            members.retain(|account| account.is_troubled || account.value.is_some());
        }
        self.steps.lock().push(Step {
            subject: match &asking.query.series {
                Series::Usage(kind) => format!("usage of {}", kind.resource()),
                Series::Custom { resource, metric, .. } => format!("{metric} of {resource}"),
                Series::External { metric } => format!("external metric {metric}"),
            },
            rule: asking.policy.and_then(|policy| policy.rule).map(str::to_owned),
            merge: merge.to_owned(),
            allows_partial: asking.policy.is_some_and(|policy| policy.allows_partial),
            members,
        });
    }
}

fn sum_of(query: &Query, View { readings, rows, .. }: &View) -> Sum {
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

impl Asking<'_> {
    fn account(&self, share: &Share, part: Option<Sum>) -> Account {
        let (verdict, reason): (&str, Option<String>) = match &share.verdict {
            Verdict::Fresh(view) => {
                ("fresh", view.gaps.first().map(|it| format!("partly: {}", it.cause)))
            }
            Verdict::Stale(_, cause) => ("stale", Some(cause.clone())),
            Verdict::Missing(cause, _) => ("missing", Some(cause.clone())),
            Verdict::NoRoute(cause) => ("absent", Some(format!("it has no route: {cause}"))),
            Verdict::LeftOut(cause) => {
                ("absent", Some(format!("it is failing, and shows no sign of a share: {cause}")))
            }
            Verdict::Absent(Absence::Unserved) => {
                ("absent", Some(format!("it does not serve {}", self.query.api().group())))
            }
            Verdict::Absent(_) => ("absent", Some("it has no such series".to_owned())),
        };
        let member = self.roster.member(&share.member);
        let source = member.and_then(|member| member.sources.current(self.query.api()));
        Account {
            name: share.member.to_string(),
            verdict: verdict.to_owned(),
            value: part.map(|sum| sum.to_string()),
            items: part.map(|sum| sum.items),
            age_seconds: share.verdict.view().map(|view| view.sent_at.elapsed().as_secs_f64()),
            source: source.map(|source| match source.name() {
                version if version.starts_with("v1") => format!("its API, {version}"),
                other => other.to_owned(),
            }),
            reason,
            is_troubled: share.is_troubled(),
        }
    }

    /// Why a cluster was not judged at all.
    fn absence(&self, listed: &Listed, shares: &Shares) -> String {
        let member = match &listed.remote {
            Ok(remote) => &remote.member,
            Err(Stopped::Excluded) => return "the config file excludes it".to_owned(),
            Err(Stopped::NotReady(reason)) => return reason.clone(),
        };
        let mut counted = shares.list.iter().filter_map(|it| self.roster.member(&it.member));
        let home: Option<&str> = self.query.home_namespace();
        if !self.clusters.admits(&listed.name) {
            "the selector does not pick it".to_owned()
        } else if self.policy.is_some_and(|policy| !policy.includes(listed.names())) {
            "it is not among the rule's members".to_owned()
        } else if member.scope.restrict(self.query).is_some_and(|parts| parts.is_empty()) {
            "it is a member only for other namespaces".to_owned()
        } else if let Some(twin) =
            counted.find(|it| self.roster.twins.kinship(it, member, home) == Kinship::Same)
        {
            format!("it is the same cluster as {}", twin.name())
        } else {
            format!("it has no matching {}", self.query.kind().unwrap_or(Kind::Pod).resource())
        }
    }
}
