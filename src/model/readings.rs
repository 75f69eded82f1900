//! What one member has to say to one query.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::failure::Failure;
use super::labels::Labels;
use super::quantity::Quantity;
use super::query::{Api, Pick, Query};
use super::quota::Reservation;
use super::usage::UsageSet;
use super::value::{CustomValue, ExternalValue, Nature};

/// Of the three lists, only the one of the query's API is filled. A *row* is a position in it.
#[derive(Debug, Default)]
pub struct Readings {
    pub usage: Arc<UsageSet>,
    /// Sorted by name.
    pub custom: Vec<CustomValue>,
    pub external: Vec<ExternalValue>,
    pub missing: Vec<MissingSample>,
    pub nature: Nature,
    /// Whether it has the series but no value, as with the latency of no requests.
    pub is_idle: bool,
    /// Whether a value depends on which other objects were asked for, so that no narrower query can use it.
    pub is_indivisible: bool,
    pub interruption: Option<Box<Interruption>>,
    /// A warning for every answer that uses them.
    pub note: Option<&'static str>,
    /// Set by the cache. It lasts while any answer still uses the readings.
    pub reservation: Reservation,
}

/// The source answers, but the member's samples no longer reach it. The readings are from before.
#[derive(Debug)]
pub struct Interruption {
    pub since: Instant,
    pub cause: Failure,
}

/// An object whose reading is missing or old, while the rest of its member's are good.
#[derive(Clone, Debug, Default)]
pub struct MissingSample {
    pub namespace: Box<str>,
    pub name: Box<str>,
    pub labels: Labels,
    pub cause: String,
    /// Where the cause tells what to do.
    pub cure: Option<&'static str>,
    /// Set if an old reading is used instead.
    pub stale_for: Option<Duration>,
    /// What its object's reading probably lacks, where that is a sum over pods.
    pub stand_in: Quantity,
}

impl MissingSample {
    pub fn missing(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), ..Self::default() }
    }

    /// Names the pod or node at fault.
    pub fn blaming(self, culprit: &str) -> Self {
        Self { cause: format!("{culprit}: {}", self.cause), ..self }
    }

    /// Says whose reading it is.
    pub fn at(self, namespace: &str, name: &str, labels: &Labels) -> Self {
        Self { namespace: namespace.into(), name: name.into(), labels: labels.clone(), ..self }
    }
}

impl Readings {
    pub fn is_empty(&self) -> bool {
        self.usage.count() + self.custom.len() + self.external.len() + self.missing.len() == 0
            && !self.is_idle
            && self.interruption.is_none()
    }

    /// Roughly the bytes held.
    pub fn weight(&self) -> usize {
        let custom = self.custom.iter().map(|value| size_of_val(value) + value.name.weight());
        let contexts = self.custom.chunk_by(|a, b| Arc::ptr_eq(&a.context, &b.context));
        let contexts = contexts.map(|run| run[0].context.weight());
        let missing = self
            .missing
            .iter()
            .map(|sample| size_of_val(sample) + sample.name.len() + sample.cause.len());
        let external = self
            .external
            .iter()
            .map(|value| size_of_val(value) + value.metric.len() + value.labels.weight());
        self.usage.weight() + custom.chain(contexts).chain(external).chain(missing).sum::<usize>()
    }

    /// The rows in the namespace of `query` that `pick` admits. External series are all kept.
    pub fn select(&self, query: &Query, pick: &Pick) -> Vec<u32> {
        match query.api() {
            Api::Resource => self.usage.select(query.namespace.as_deref(), pick),
            Api::Custom => self.select_custom(pick),
            Api::External => (0..self.external.len() as u32).collect(),
        }
    }

    /// No selector admits unknown labels.
    fn select_custom<'a>(&'a self, pick: &Pick) -> Vec<u32> {
        let rows = 0..self.custom.len() as u32;
        match pick {
            Pick::All => rows.collect(),
            Pick::Named(name) => {
                rows.filter(|row| *self.custom[*row as usize].name == **name).collect()
            }
            Pick::Matching(selector) => {
                // Replicas are neighbours and share their labels, so one match serves a whole run.
                let mut last: Option<(&Labels, bool)> = None;
                let mut matches = |labels: &'a Labels| match last {
                    Some((known, matched)) if known.is_shared_with(labels) => matched,
                    _ => last.insert((labels, selector.matches(labels))).1,
                };
                let labels_at = |row: u32| self.custom[row as usize].labels.as_ref();
                let mut picked: Vec<u32> = Vec::with_capacity(rows.len().min(64));
                picked.extend(rows.filter(|row| labels_at(*row).is_some_and(&mut matches)));
                picked
            }
        }
    }

    /// The namespace and name of a row's pod or node.
    pub fn key_at<'a>(&'a self, query: &'a Query, row: u32) -> (&'a str, &'a str) {
        match self.custom.get(row as usize) {
            Some(value) => (query.namespace.as_deref().unwrap_or_default(), &value.name),
            None => self.usage.key_at(row),
        }
    }

    /// Adds the labels that the member left out, from what `labels_of` knows for a namespace and
    /// a name. Returns whether every object now has its labels.
    pub fn fill_labels(
        &mut self,
        query: &Query,
        labels_of: impl Fn(&str, &str) -> Option<Labels>,
    ) -> bool {
        let mut is_complete: bool =
            Arc::get_mut(&mut self.usage).is_some_and(|set| set.fill_labels(&labels_of));
        for value in self.custom.iter_mut().filter(|value| value.labels.is_none()) {
            value.labels = labels_of(query.namespace.as_deref().unwrap_or_default(), &value.name);
            is_complete &= value.labels.is_some();
        }
        for sample in self.missing.iter_mut().filter(|sample| sample.labels.is_empty()) {
            match labels_of(&sample.namespace, &sample.name) {
                Some(labels) => sample.labels = labels,
                None => is_complete = false,
            }
        }
        is_complete
    }
}
