//! Adds up usage by cluster, namespace or workload, and sets it against requests and limits, or
//! against what nodes can allocate.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout_at;

use super::fan_out::FleetQuery;
use super::roster::Roster;
use super::usage::UsageList;
use super::warnings::name_members;
use crate::model::failure::Failure;
use crate::model::quantity::Quantity;
use crate::model::query::Kind;
use crate::model::sum::Sum;
use crate::remote::sizes::{Size, Sizes};

/// Whole pods are large, so only this many members send theirs at once.
const CONCURRENT_LISTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    Cluster,
    Namespace,
    Workload,
    /// Each pod or node by itself.
    Name,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(default)]
pub struct GroupKey {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cluster: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// Such as `Deployment/web`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub workload: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Group {
    #[serde(flatten)]
    pub key: GroupKey,
    pub count: usize,
    pub cpu: Standing,
    pub memory: Standing,
}

/// One resource of a group. All amounts are quantities.
#[derive(Debug, Deserialize, Serialize)]
pub struct Standing {
    pub usage: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests: Option<Bound>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Bound>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocatable: Option<Bound>,
}

/// Covers only the pods or nodes that have such a bound.
#[derive(Debug, Deserialize, Serialize)]
pub struct Bound {
    pub amount: String,
    pub percent: i64,
}

/// One resource's sums, in billionths.
#[derive(Default)]
struct Sums {
    usage: i128,
    /// For requests and for limits: their sum, and the usage of those that have one.
    bounds: [[i128; 2]; 2],
}

impl Sums {
    fn add(&mut self, usage: Quantity, bounds: [Option<Quantity>; 2]) {
        self.usage = self.usage.saturating_add(usage.nanos());
        for ([amount, used], bound) in self.bounds.iter_mut().zip(bounds) {
            let Some(bound) = bound.filter(|bound| bound.nanos() > 0) else { continue };
            (*amount, *used) =
                (amount.saturating_add(bound.nanos()), used.saturating_add(usage.nanos()));
        }
    }

    fn standing(self, kind: Kind, spell: fn(Quantity) -> Quantity) -> Standing {
        let text = |nanos: i128| spell(Quantity::from_nanos(nanos)).to_string();
        let [requests, limits] = self.bounds.map(|[amount, used]| {
            let percent: i128 = used.saturating_mul(100).checked_div(amount)?;
            Some(Bound { amount: text(amount), percent: percent.try_into().ok()? })
        });
        let (limits, allocatable) = if kind == Kind::Pod { (limits, None) } else { (None, limits) };
        Standing { usage: text(self.usage), requests, limits, allocatable }
    }
}

/// Adds to `notes` if a member's specs cannot be read.
pub(super) async fn group(
    roster: &Roster,
    asked: &FleetQuery,
    list: &UsageList,
    grouping: Grouping,
    notes: &mut Vec<String>,
) -> Vec<Group> {
    let names: BTreeSet<&str> = list.origins.iter().map(|(name, _)| &**name).collect();
    let listed = roster.listed.iter().filter(|listed| names.contains(listed.name.as_str()));
    // Leaves time to answer with what has come.
    let until = asked.deadline - asked.deadline.duration_since(tokio::time::Instant::now()) / 10;
    let mut reads = Vec::new();
    for remote in listed.filter_map(|listed| listed.remote.as_ref().ok()) {
        reads.push(async move {
            let sizes = timeout_at(until, remote.sizes(&asked.query)).await;
            (remote.member.name(), sizes.unwrap_or(Err(Failure::Timeout)))
        });
    }
    let read: BTreeMap<&str, Result<Sizes, Failure>> =
        futures_util::stream::iter(reads).buffer_unordered(CONCURRENT_LISTS).collect().await;
    let failed: Vec<&str> = read.iter().filter(|it| it.1.is_err()).map(|it| *it.0).collect();
    if let Some(cause) = read.values().find_map(|sizes| sizes.as_ref().err()) {
        let (members, cause) = (name_members(&failed), cause.for_callers());
        notes.push(format!("the specs of {members} cannot be read, so only usage counts: {cause}"));
    }
    let mut groups: BTreeMap<GroupKey, (usize, [Sums; 2])> = BTreeMap::new();
    for (position, (cluster, sample)) in list.iter().enumerate() {
        let sizes: Option<&Sizes> = read.get(cluster).and_then(|sizes| sizes.as_ref().ok());
        let size: Option<&Size> = sizes.and_then(|all| all.get(sample.namespace)?.get(sample.name));
        let part = |text: &str, grouped_by: &[Grouping]| {
            let is_kept: bool = grouping == Grouping::Name || grouped_by.contains(&grouping);
            if is_kept { text.to_owned() } else { String::new() }
        };
        let key = GroupKey {
            cluster: part(cluster, &[Grouping::Cluster]),
            namespace: part(sample.namespace, &[Grouping::Namespace, Grouping::Workload]),
            name: part(sample.name, &[]),
            workload: part(size.map_or("", |size| &size.workload), &[Grouping::Workload]),
        };
        let (usage, (count, sums)) =
            (Sum::of_samples(list.kind, [sample].into_iter()), groups.entry(key).or_default());
        *count += 1;
        for (at, usage) in [usage.value, usage.memory.unwrap_or_default()].into_iter().enumerate() {
            sums[at].add(usage, size.map_or([None; 2], |it| [it.requests[at], it.limits[at]]));
        }
        if position % 1_000 == 999 {
            tokio::task::yield_now().await;
        }
    }
    let finish = |(key, (count, [cpu, memory])): (GroupKey, (usize, [Sums; 2]))| Group {
        key,
        count,
        cpu: cpu.standing(list.kind, std::convert::identity),
        memory: memory.standing(list.kind, Quantity::as_bytes),
    };
    groups.into_iter().map(finish).collect()
}
