//! Adds up usage by cluster, namespace, workload or label, and sets it against requests and limits, or
//! against what nodes can allocate.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::labels::is_label_key;
use crate::model::pod::Size;
use crate::model::quantity::Quantity;
use crate::model::query::Kind;
use crate::model::sum::Sum;
use crate::query::result::View;

/// Stands for the value of a label that is not there, as in kubectl.
const NO_LABEL: &str = "<none>";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grouping {
    Cluster,
    Namespace,
    Workload,
    /// Each pod or node by itself.
    Name,
    /// By the value of the label with this key.
    Label(String),
}

impl Grouping {
    /// Reads a value of `groupBy`.
    pub fn parse(text: &str) -> Option<Self> {
        Some(match text {
            "cluster" => Self::Cluster,
            "namespace" => Self::Namespace,
            "workload" => Self::Workload,
            "name" => Self::Name,
            _ => {
                Self::Label(text.strip_prefix("label:").filter(|key| is_label_key(key))?.to_owned())
            }
        })
    }

    pub fn applies_to(&self, kind: Kind) -> bool {
        kind == Kind::Pod || !matches!(self, Self::Namespace | Self::Workload)
    }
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
    /// The label's value, which may be empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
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
    /// Requested and not used. A pod that uses more than it requests does not make up for another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unused: Option<String>,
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
    unused: i128,
}

impl Sums {
    fn add(&mut self, usage: Quantity, bounds: [i128; 2]) {
        self.usage = self.usage.saturating_add(usage.nanos());
        self.unused = self.unused.saturating_add(bounds[0].saturating_sub(usage.nanos()).max(0));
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
        let unused: Option<String> = requests.as_ref().map(|_| text(self.unused));
        Standing { usage: text(self.usage), requests, limits, allocatable, unused }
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
        if groups.grouping == Grouping::Name {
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
            label: match &self.grouping {
                Grouping::Label(key) => Some(sample.labels.get(key).unwrap_or(NO_LABEL).to_owned()),
                _ => None,
            },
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_busy_pod_does_not_hide_an_idle_one(pods in prop::collection::vec((0..500_i128, 0..500_i128), 1..9)) {
            let mut sums = Sums::default();
            for (usage, request) in &pods {
                sums.add(Quantity::from_nanos(*usage), [*request, 0]);
            }
            let idle = pods.iter().filter(|(usage, request)| usage < request);
            prop_assert_eq!(sums.unused, idle.map(|(usage, request)| request - usage).sum::<i128>());
            let unused = sums.standing(Kind::Pod, std::convert::identity).unused;
            prop_assert_eq!(unused.is_some(), pods.iter().any(|(_, request)| *request > 0));
        }
    }

    #[test]
    fn a_label_needs_a_valid_key() {
        let key = "app.kubernetes.io/part-of";
        assert_eq!(Grouping::parse(&format!("label:{key}")), Some(Grouping::Label(key.to_owned())));
        assert_eq!(
            ["label", "label:", "label:a b", "team"].map(Grouping::parse),
            [const { None }; 4]
        );
    }
}
