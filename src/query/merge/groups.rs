//! Adds up usage by cluster, namespace or workload, and sets it against requests and limits, or
//! against what nodes can allocate.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::pod::Size;
use crate::model::quantity::Quantity;
use crate::model::query::Kind;
use crate::model::sum::Sum;
use crate::query::result::View;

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
#[derive(Clone, Copy, Default)]
struct Sums {
    usage: i128,
    /// For requests and for limits: their sum, and the usage of those that have one.
    bounds: [[i128; 2]; 2],
}

impl Sums {
    fn add(&mut self, usage: Quantity, bounds: [i128; 2]) {
        self.usage = self.usage.saturating_add(usage.nanos());
        for ([amount, used], bound) in self.bounds.iter_mut().zip(bounds) {
            if bound > 0 {
                (*amount, *used) =
                    (amount.saturating_add(bound), used.saturating_add(usage.nanos()));
            }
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

/// A group's count, and its sums for CPU and for memory.
type GroupSums = (usize, [Sums; 2]);

/// Groups in order. Those of one pod each are made only as they are read, since they may be millions.
pub struct Groups {
    kind: Kind,
    grouping: Grouping,
    /// Each with the position of its first sample.
    views: Vec<(usize, Arc<str>, View)>,
    summed: Vec<(GroupKey, GroupSums)>,
    count: usize,
}

impl Groups {
    pub fn new(kind: Kind, grouping: Grouping, views: Vec<(Arc<str>, View)>) -> Self {
        let mut groups = Self { kind, grouping, views: Vec::new(), summed: Vec::new(), count: 0 };
        for (member, view) in views {
            let first: usize = groups.count;
            groups.count += view.samples.rows.len();
            groups.views.push((first, member, view));
        }
        if grouping == Grouping::Name {
            return groups;
        }
        let mut summed: BTreeMap<GroupKey, GroupSums> = BTreeMap::new();
        for position in 0..groups.count {
            let (key, add) = groups.sample(position);
            add(summed.entry(key).or_default());
        }
        Self {
            count: summed.len(),
            summed: summed.into_iter().collect(),
            views: Vec::new(),
            ..groups
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn get(&self, position: usize) -> Group {
        let (key, (count, [cpu, memory])) =
            self.summed.get(position).cloned().unwrap_or_else(|| {
                let ((key, add), mut sums) = (self.sample(position), GroupSums::default());
                add(&mut sums);
                (key, sums)
            });
        let cpu: Standing = cpu.standing(self.kind, std::convert::identity);
        Group { key, count, cpu, memory: memory.standing(self.kind, Quantity::as_bytes) }
    }

    /// A sample's group, and how to add it to that.
    fn sample(&self, position: usize) -> (GroupKey, impl FnOnce(&mut GroupSums)) {
        let (first, member, view) =
            &self.views[self.views.partition_point(|it| it.0 <= position) - 1];
        let row: u32 = view.samples.rows[position - first];
        let sample = view.samples.readings.usage.sample(row);
        let size: Option<&Size> = view.sizes.as_ref().and_then(|sizes| sizes.of(row));
        let is_by = |groupings: &[Grouping]| {
            self.grouping == Grouping::Name || groupings.contains(&self.grouping)
        };
        let part = |text: &str, groupings: &[Grouping]| {
            if is_by(groupings) { text } else { "" }.to_owned()
        };
        let workload = size.filter(|_| self.kind == Kind::Pod && is_by(&[Grouping::Workload]));
        let key = GroupKey {
            cluster: part(member, &[Grouping::Cluster]),
            namespace: part(sample.namespace, &[Grouping::Namespace, Grouping::Workload]),
            name: part(sample.name, &[]),
            workload: workload.map_or_else(String::new, |size| {
                size.workload.clone().unwrap_or_else(|| format!("Pod/{}", sample.name))
            }),
        };
        let usage: Sum = Sum::of_samples(self.kind, [sample].into_iter());
        (key, move |(count, sums): &mut GroupSums| {
            *count += 1;
            for (at, usage) in
                [usage.value, usage.memory.unwrap_or_default()].into_iter().enumerate()
            {
                sums[at].add(usage, size.map_or([0; 2], |it| [it.requests[at], it.limits[at]]));
            }
        })
    }
}
