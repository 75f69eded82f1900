//! Which metrics the rules and queries give for each cluster.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::promql::{is_label_name, is_quotable};
use super::reply::{Namespaces, Shapes, VectorPoint};
use super::resources::GroupResource;
use super::rules::AdapterRule;
use crate::model::failure::Failure;
use crate::model::query::Api;
use crate::model::quota::Reservation;
use crate::model::text::{is_path_segment, printable};

const MAX_NAMES: usize = 500_000;
pub const NAMESPACE_LABEL: &str = "namespace";

/// A rule's position, and the name of the series that it is applied to.
pub type Origin = (usize, Arc<str>);

#[derive(Clone)]
struct CatalogEntry {
    is_namespaced: bool,
    /// `None` for a named query.
    origin: Option<Origin>,
    /// False for the lower-case name by which clients ask for an external metric.
    is_advertised: bool,
}

/// The custom and the external metrics, under their names in discovery.
type ClusterEntries = [HashMap<String, CatalogEntry>; 2];

#[derive(Default)]
pub struct MetricNames {
    clusters: HashMap<String, ClusterEntries>,
    anywhere: ClusterEntries,
    /// The labels of series that PromQL has to quote.
    pub quoted_labels: HashSet<String>,
    /// The rules whose series could not be listed, by position.
    pub unlisted: Vec<(usize, Failure)>,
    /// One of the series whose names cannot be served.
    pub dropped: Option<String>,
    size: usize,
    reservation: Reservation,
}

/// What a named query's result is about: its resource, and the object's name.
pub fn subject(point: &VectorPoint) -> Option<(&'static str, &str)> {
    let [mut namespace, mut pod, mut service, mut node]: [Option<&str>; 4] = [None; 4];
    for (key, value) in point.labels.iter() {
        match key {
            NAMESPACE_LABEL => namespace = Some(value),
            "pod" => pod = Some(value),
            "service" => service = Some(value),
            "node" => node = Some(value),
            _ => {}
        }
    }
    let named = [
        ("pods", namespace.and(pod)),
        ("services", namespace.and(service)),
        ("nodes", node),
        ("namespaces", namespace),
    ];
    named.into_iter().find_map(|(resource, name)| Some((resource, name?)))
}

fn slot(api: Api) -> usize {
    usize::from(api == Api::External)
}

fn find(entries: &ClusterEntries, api: Api, wanted: &str) -> Option<Origin> {
    let own: &HashMap<String, CatalogEntry> = &entries[slot(api)];
    let similar = || own.get(&wanted.to_ascii_lowercase()).filter(|_| api == Api::External);
    own.get(wanted).or_else(similar)?.origin.clone()
}

impl MetricNames {
    pub fn new(reservation: Reservation) -> Self {
        Self { reservation, ..Self::default() }
    }

    fn add(
        &mut self,
        cluster: &str,
        api: Api,
        name: &str,
        entry: &CatalogEntry,
    ) -> Result<(), Failure> {
        let own: &mut ClusterEntries = self.clusters.entry(cluster.to_owned()).or_default();
        for names in
            [own, &mut self.anywhere].into_iter().take(1 + usize::from(entry.origin.is_some()))
        {
            let (names, lower_case) = (&mut names[slot(api)], name.to_ascii_lowercase());
            let before: usize = names.len();
            names.insert(name.to_owned(), entry.clone());
            if api == Api::External {
                names
                    .entry(lower_case)
                    .or_insert(CatalogEntry { is_advertised: false, ..entry.clone() });
            }
            self.size += names.len() - before;
            self.reservation.grow(
                (names.len() - before) * 2 * (size_of::<(String, CatalogEntry)>() + name.len()),
            )?;
        }
        match self.size > MAX_NAMES {
            true => Err(Failure::PastLimit("metric names", MAX_NAMES)),
            false => Ok(()),
        }
    }

    pub fn add_rule(
        &mut self,
        position: usize,
        rule: &AdapterRule,
        shapes: &Shapes,
    ) -> Result<(), Failure> {
        for (cluster, series, keys) in shapes {
            let Some(metric) = rule.metric_name(series) else { continue };
            if !is_quotable(series) || !is_path_segment(&metric) {
                self.dropped = Some(printable(series, 100));
                continue;
            }
            for key in keys.iter().filter(|key| !is_label_name(key)) {
                if self.quoted_labels.insert(key.clone()) {
                    self.reservation.grow(2 * size_of::<String>() + key.len())?;
                }
            }
            let origin: Option<Origin> = Some((position, series.as_str().into()));
            let entry = |is_namespaced: bool| CatalogEntry {
                is_namespaced,
                origin: origin.clone(),
                is_advertised: true,
            };
            if rule.api == Api::External {
                self.add(cluster, rule.api, &metric, &entry(true))?;
                continue;
            }
            for resource in keys.iter().filter_map(|key| rule.mapping.resource(key)) {
                self.add(
                    cluster,
                    rule.api,
                    &resource.entry(&metric),
                    &entry(resource.is_namespaced),
                )?;
            }
        }
        Ok(())
    }

    /// Takes over what an earlier listing found for one rule.
    pub fn keep_rule(&mut self, position: usize, api: Api, earlier: &Self) -> Result<(), Failure> {
        self.quoted_labels.extend(earlier.quoted_labels.iter().cloned());
        for (cluster, entries) in &earlier.clusters {
            let is_own = |entry: &CatalogEntry| {
                entry.is_advertised && entry.origin.as_ref().is_some_and(|it| it.0 == position)
            };
            for (name, entry) in entries[slot(api)].iter().filter(|(_, entry)| is_own(entry)) {
                self.add(cluster, api, name, entry)?;
            }
        }
        Ok(())
    }

    /// Adds what the `results` of a named query are about.
    pub fn add_query(
        &mut self,
        cluster: &str,
        name: &str,
        results: &Namespaces,
    ) -> Result<(), Failure> {
        let subjects: HashSet<&str> =
            results.values().flatten().filter_map(|it| Some(subject(it)?.0)).collect();
        let entry =
            |is_namespaced: bool| CatalogEntry { is_namespaced, origin: None, is_advertised: true };
        for resource in subjects.into_iter().map(GroupResource::of_path) {
            self.add(cluster, Api::Custom, &resource.entry(name), &entry(resource.is_namespaced))?;
            if resource.kind == "Namespace" {
                self.add(cluster, Api::External, name, &entry(true))?;
            }
        }
        Ok(())
    }

    /// Series without the cluster label count for everyone, so that their evaluation is refused aloud.
    fn of<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = &'a ClusterEntries> {
        let clusters = names.iter().map(String::as_str).filter(|name| !name.is_empty()).chain([""]);
        clusters.filter_map(|name| self.clusters.get(name))
    }

    pub fn visit(&self, names: &[String], api: Api, visit: &mut dyn FnMut(&str, bool)) {
        let entries = self.of(names).filter(|_| api != Api::Resource).flat_map(|it| &it[slot(api)]);
        entries
            .filter(|(_, it)| it.is_advertised)
            .for_each(|(name, it)| visit(name, it.is_namespaced));
    }

    pub fn origin(&self, names: &[String], api: Api, wanted: &str) -> Option<Origin> {
        self.of(names).find_map(|entries| find(entries, api, wanted))
    }

    pub fn origin_anywhere(&self, api: Api, wanted: &str) -> Option<Origin> {
        find(&self.anywhere, api, wanted)
    }
}
