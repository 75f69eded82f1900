//! Merges the members' pod and node metrics into one sorted list.

use std::sync::Arc;

use super::shares::Shares;
use crate::model::field_selector::FieldSelector;
use crate::model::query::Kind;
use crate::model::selector::Selector;
use crate::model::usage::{Sample, UsageSet};

/// Conditions that are applied here and never sent to a member.
#[derive(Clone, Debug, Default)]
pub struct Refinement {
    pub fields: FieldSelector,
    pub labels: Selector,
}

/// A member's name, and samples from it.
type Origin = (Arc<str>, Arc<UsageSet>);

/// Samples in order of namespace, name and member. It points into the members' cached sets, so it
/// costs eight bytes a sample and holds no lock.
#[derive(Debug)]
pub struct UsageList {
    pub kind: Kind,
    pub(super) origins: Vec<Origin>,
    /// A position in `origins`, and a position in that origin's set.
    pub(super) order: Vec<(u32, u32)>,
}

impl UsageList {
    pub fn count(&self) -> usize {
        self.order.len()
    }

    /// A sample with the name of its member.
    #[inline]
    pub fn get(&self, position: usize) -> (&str, Sample<'_>) {
        let (origin, row) = self.order[position];
        let (cluster, set) = &self.origins[origin as usize];
        (cluster, set.sample(row))
    }

    /// Equal only for samples of one member, namespace and set of labels.
    pub fn likeness_at(&self, position: usize) -> (u32, u32) {
        let (origin, row) = self.order[position];
        (origin, self.origins[origin as usize].1.likeness_at(row))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Sample<'_>)> {
        (0..self.count()).map(|position| self.get(position))
    }

    /// Sorts one namespace at a time, which keeps both the comparisons and the scratch space small.
    pub(super) fn merge(kind: Kind, origins: Vec<Origin>, rows: &[Vec<u32>]) -> Self {
        let mut runs: Vec<(&str, u32, &[u32])> = Vec::new();
        for (origin, ((_, set), rows)) in origins.iter().zip(rows).enumerate() {
            let by_namespace = rows.chunk_by(|a, b| set.share_namespace(*a, *b));
            runs.extend(by_namespace.map(|run| (set.key_at(run[0]).0, origin as u32, run)));
        }
        runs.sort_by_key(|(namespace, ..)| *namespace);
        let mut order: Vec<(u32, u32)> = Vec::with_capacity(rows.iter().map(Vec::len).sum());
        let mut named: Vec<(&str, u32, u32)> = Vec::new();
        for namespace in runs.chunk_by(|a, b| a.0 == b.0) {
            named.reserve(namespace.iter().map(|(.., run)| run.len()).sum());
            for (_, origin, run) in namespace {
                let set: &UsageSet = &origins[*origin as usize].1;
                named.extend(run.iter().map(|row| (set.name_at(*row), *origin, *row)));
            }
            named.sort_by_key(|(name, ..)| *name);
            order.extend(named.drain(..).map(|(_, origin, row)| (origin, row)));
        }
        Self { kind, origins, order }
    }
}

impl Refinement {
    pub(super) fn apply(&self, shares: &mut Shares) {
        let Self { fields, labels } = self;
        if fields.is_empty() && labels.is_empty() {
            return;
        }
        for view in shares.list.iter_mut().filter_map(|share| share.verdict.view_mut()) {
            view.rows.retain(|row| {
                let sample: Sample<'_> = view.readings.usage.sample(*row);
                fields.matches(sample.namespace, sample.name) && labels.matches(sample.labels)
            });
        }
    }
}

/// Takes the rows out of `shares`, and leaves their verdicts.
pub fn assemble(kind: Kind, shares: &mut Shares) -> UsageList {
    let (mut origins, mut rows): (Vec<Origin>, Vec<Vec<u32>>) = Default::default();
    for share in &mut shares.list {
        let Some(view) = share.verdict.view_mut() else { continue };
        origins.push((share.member.clone(), view.readings.usage.clone()));
        rows.push(std::mem::take(&mut view.rows));
    }
    UsageList::merge(kind, origins, &rows)
}
