//! Merges the members' pod and node metrics into one sorted list.

use std::sync::Arc;

use crate::model::query::Kind;
use crate::model::usage::{Sample, UsageSet};
use crate::query::result::View;

/// A member's name, and samples from it.
type MemberSamples = (Arc<str>, Arc<UsageSet>);

/// Samples in order of namespace, name and member. It points into the members' cached sets, so it
/// costs eight bytes a sample and holds no lock.
#[derive(Debug)]
pub struct UsageList {
    pub kind: Kind,
    pub(super) origins: Vec<MemberSamples>,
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
    pub(super) fn merge(kind: Kind, origins: Vec<MemberSamples>, rows: &[Vec<u32>]) -> Self {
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

pub fn assemble(kind: Kind, views: Vec<(Arc<str>, View)>) -> UsageList {
    let split = |(member, View { samples, .. }): (Arc<str>, View)| {
        ((member, samples.readings.usage.clone()), samples.rows)
    };
    let (origins, rows): (Vec<MemberSamples>, Vec<Vec<u32>>) = views.into_iter().map(split).unzip();
    UsageList::merge(kind, origins, &rows)
}
