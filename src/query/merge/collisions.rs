//! The opt-in treatments of pods and nodes that have the same name in several members.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::usage::UsageList;
use crate::config::NameCollisions;
use crate::model::quantity::Quantity;
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};
use crate::query::request::QueryError;

pub fn qualified(name: &str, member: &str) -> String {
    format!("{name}.{member}")
}

pub fn unqualified<'a>(name: &'a str, member: &str) -> Option<&'a str> {
    name.strip_suffix(member)?
        .strip_suffix('.')
        .filter(|plain| crate::model::text::is_path_segment(plain))
}

pub fn apply(list: UsageList, setting: NameCollisions) -> Result<UsageList, QueryError> {
    match setting {
        NameCollisions::Keep => Ok(list),
        NameCollisions::Qualify => Ok(qualify(&list, |group| group.len() > 1)),
        NameCollisions::Mean => average(&list),
    }
}

/// The runs of samples that have one namespace and name.
fn groups(list: &UsageList) -> impl Iterator<Item = Range<usize>> {
    let key = |position: usize| (list.get(position).1.namespace, list.get(position).1.name);
    let mut start: usize = 0;
    std::iter::from_fn(move || {
        let length: usize =
            (start..list.count()).take_while(|next| key(*next) == key(start)).count();
        start += length;
        (length > 0).then(|| start - length..start)
    })
}

/// A list in which some samples are replaced by new ones.
struct Rewrite<'a> {
    list: &'a UsageList,
    kept: Vec<Vec<u32>>,
    added: BTreeMap<String, UsageSetBuilder>,
}

impl<'a> Rewrite<'a> {
    fn new(list: &'a UsageList) -> Self {
        Self { list, kept: vec![Vec::new(); list.origins.len()], added: BTreeMap::new() }
    }

    fn keep(&mut self, group: Range<usize>) {
        self.list.order[group]
            .iter()
            .for_each(|(origin, row)| self.kept[*origin as usize].push(*row));
    }

    fn add(&mut self, cluster: String, sample: Sample<'_>) {
        self.added.entry(cluster).or_default().push(sample);
    }

    fn finish(mut self) -> UsageList {
        let mut origins = self.list.origins.clone();
        for (cluster, builder) in self.added {
            let set = builder.finish();
            self.kept.push((0..set.count() as u32).collect());
            origins.push((cluster.into(), Arc::new(set)));
        }
        UsageList::merge(self.list.kind, origins, &self.kept)
    }
}

/// Gives the samples of the chosen groups their member's name as a suffix.
pub fn qualify(list: &UsageList, is_chosen: impl Fn(&Range<usize>) -> bool) -> UsageList {
    let mut rewrite = Rewrite::new(list);
    for group in groups(list) {
        if !is_chosen(&group) {
            rewrite.keep(group);
            continue;
        }
        for (cluster, sample) in group.map(|position| list.get(position)) {
            rewrite.add(
                cluster.to_owned(),
                Sample { name: &qualified(sample.name, cluster), ..sample },
            );
        }
    }
    rewrite.finish()
}

/// Replaces samples of one name with one sample of their mean usage. A container that some of them lack
/// counts as zero there, so that the containers still add up to the mean of the whole pods.
fn average(list: &UsageList) -> Result<UsageList, QueryError> {
    let (mut rewrite, mut body) = (Rewrite::new(list), Vec::new());
    for group in groups(list) {
        let samples: Vec<(&str, Sample<'_>)> =
            group.clone().map(|position| list.get(position)).collect();
        let oldest =
            samples.iter().map(|(_, sample)| *sample).min_by_key(|sample| sample.timestamp());
        let Some(oldest) = oldest.filter(|_| samples.len() > 1) else {
            rewrite.keep(group);
            continue;
        };
        let mut totals: BTreeMap<&str, BTreeMap<&str, Quantity>> = BTreeMap::new();
        for part in samples.iter().flat_map(|(_, sample)| sample.parts(list.kind)) {
            for (resource, amount) in part.usage() {
                let total: &mut Quantity =
                    totals.entry(part.name()).or_default().entry(resource).or_default();
                *total = total.checked_add(amount.parse()?)?;
            }
        }
        // A sample with no containers is a missing reading, not a reading of zero.
        let readings: usize =
            samples.iter().filter(|(_, sample)| sample.parts(list.kind).next().is_some()).count();
        let mut writer = BodyWriter::new(&mut body, oldest.timestamp(), oldest.window());
        for (container, usage) in totals {
            let means: Vec<(&str, String)> =
                usage.iter().map(|(key, sum)| (*key, sum.divided(readings).to_string())).collect();
            writer.part(list.kind, container, &means);
        }
        let clusters: Vec<&str> = samples.iter().map(|(cluster, _)| *cluster).collect();
        rewrite.add(clusters.join(","), Sample { body: &body, ..oldest });
    }
    Ok(rewrite.finish())
}
