//! The resource usage of many pods or nodes, packed for a long stay in memory.
//!
//! A sample's timestamp, window and usage are kept as fields 2 to 4 of its protobuf message.
//! That is the smallest form, and the one that autoscalers ask for.

use std::ops::Range;

use foldhash::HashMap;

use super::duration::GoDuration;
use super::labels::Labels;
use super::protobuf::{Append, Field, Fields};
use super::query::{Kind, Pick};

/// Samples sorted by namespace and name.
#[derive(Clone, Debug, Default)]
pub struct UsageSet {
    rows: Vec<Row>,
    /// Where each is in `namespace_names`, and its rows.
    namespaces: Vec<(Range<u32>, Range<u32>)>,
    namespace_names: String,
    label_sets: Vec<Labels>,
    names: String,
    bodies: Vec<u8>,
}

/// Positions in the other fields of a [`UsageSet`]. Replies are capped far below 4 GiB.
#[derive(Clone, Debug)]
struct Row {
    namespace: u32,
    labels: u32,
    /// Each begins where that of the row before ends.
    name_end: u32,
    body_end: u32,
}

fn span(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl UsageSet {
    pub fn count(&self) -> usize {
        self.rows.len()
    }

    pub fn share_namespace(&self, first: u32, second: u32) -> bool {
        self.rows[first as usize].namespace == self.rows[second as usize].namespace
    }

    /// Equal only for samples of one namespace and set of labels.
    pub fn likeness_at(&self, position: u32) -> (u32, u32) {
        let Row { namespace, labels, .. } = self.rows[position as usize];
        (namespace, labels)
    }

    /// Roughly the bytes held.
    pub fn weight(&self) -> usize {
        let labels: usize = self.label_sets.iter().map(Labels::weight).sum();
        size_of_val(self.rows.as_slice()) + self.names.len() + self.bodies.len() + labels
    }

    /// A sample's namespace and name.
    pub fn key_at(&self, position: u32) -> (&str, &str) {
        let (row, (name_start, _)) = (&self.rows[position as usize], self.starts(position));
        (
            &self.namespace_names[span(&self.namespaces[row.namespace as usize].0)],
            &self.names[span(&(name_start..row.name_end))],
        )
    }

    pub fn sample(&self, position: u32) -> Sample<'_> {
        let row: &Row = &self.rows[position as usize];
        let (namespace, name) = self.key_at(position);
        let labels: &Labels = &self.label_sets[row.labels as usize];
        Sample {
            namespace,
            name,
            labels,
            body: &self.bodies[span(&(self.starts(position).1..row.body_end))],
        }
    }

    /// The positions of the samples in `namespace`, or in all, that `pick` admits.
    pub fn select(&self, namespace: Option<&str>, pick: &Pick) -> Vec<u32> {
        let range: Range<usize> = namespace.map_or(0..self.rows.len(), |wanted| {
            let found = self
                .namespaces
                .binary_search_by(|(name, _)| self.namespace_names[span(name)].cmp(wanted));
            found.map_or(0..0, |position| span(&self.namespaces[position].1))
        });
        pick.select(
            range.start as u32..range.end as u32,
            |position| self.key_at(position).1,
            |position| Some(&self.label_sets[self.rows[position as usize].labels as usize]),
        )
    }

    /// Gives the samples that have no labels those that `labels_of` knows for their namespace and
    /// name. Returns whether it knew them all.
    pub fn fill_labels(&mut self, labels_of: impl Fn(&str, &str) -> Option<Labels>) -> bool {
        let mut knew_all: bool = true;
        for position in 0..self.rows.len() {
            let sample: Sample<'_> = self.sample(position as u32);
            if !sample.labels.is_empty() {
                continue;
            }
            let Some(labels) = labels_of(sample.namespace, sample.name) else {
                knew_all = false;
                continue;
            };
            if self.label_sets.last() != Some(&labels) {
                self.label_sets.push(labels);
            }
            self.rows[position].labels = self.label_sets.len() as u32 - 1;
        }
        knew_all
    }

    /// Where a row's name and its body begin.
    fn starts(&self, position: u32) -> (u32, u32) {
        let before: Option<&Row> = position.checked_sub(1).map(|at| &self.rows[at as usize]);
        before.map_or((0, 0), |row| (row.name_end, row.body_end))
    }

    /// Counts the next row into its namespace, and returns that namespace's position.
    fn enter_namespace(&mut self, name: &str) -> u32 {
        if self.namespaces.last().is_none_or(|(last, _)| self.namespace_names[span(last)] != *name)
        {
            let (start, row) = (self.namespace_names.len() as u32, self.rows.len() as u32);
            self.namespace_names.push_str(name);
            self.namespaces.push((start..self.namespace_names.len() as u32, row..row));
        }
        let last: usize = self.namespaces.len() - 1;
        self.namespaces[last].1.end += 1;
        last as u32
    }
}

#[derive(Debug, Default)]
pub struct UsageSetBuilder {
    set: UsageSet,
    label_positions: HashMap<Labels, u32>,
    is_shuffled: bool,
}

impl UsageSetBuilder {
    /// Adds a sample whose body was written by a [`BodyWriter`].
    pub fn push(&mut self, sample: Sample<'_>) {
        let set: &mut UsageSet = &mut self.set;
        let is_in_order: bool = (set.count() as u32)
            .checked_sub(1)
            .is_none_or(|last| set.key_at(last) < (sample.namespace, sample.name));
        self.is_shuffled |= !is_in_order;
        let namespace: u32 = set.enter_namespace(sample.namespace);
        let labels: u32 = match set.label_sets.last() {
            Some(last) if last.is_shared_with(sample.labels) => set.label_sets.len() as u32 - 1,
            _ => *self.label_positions.entry(sample.labels.clone()).or_insert_with(|| {
                set.label_sets.push(sample.labels.clone());
                set.label_sets.len() as u32 - 1
            }),
        };
        set.names.push_str(sample.name);
        set.bodies.extend_from_slice(sample.body);
        set.rows.push(Row {
            namespace,
            labels,
            name_end: set.names.len() as u32,
            body_end: set.bodies.len() as u32,
        });
    }

    pub fn finish(self) -> UsageSet {
        let set: UsageSet = self.set;
        if self.is_shuffled {
            let mut order: Vec<u32> = (0..set.count() as u32).collect();
            order.sort_by_key(|position| set.key_at(*position));
            order.dedup_by_key(|position| set.key_at(*position));
            let mut sorted = Self::default();
            order.into_iter().for_each(|position| sorted.push(set.sample(position)));
            return sorted.finish();
        }
        // A copy fits exactly, while the allocator leaves a shrunk block up to twice too large.
        set.clone()
    }
}

/// Writes the body of one sample.
pub struct BodyWriter<'a>(&'a mut Vec<u8>);

impl<'a> BodyWriter<'a> {
    /// Starts afresh in `buffer`. The timestamp is in Unix seconds.
    pub fn new(buffer: &'a mut Vec<u8>, timestamp: Option<i64>, window: GoDuration) -> Self {
        buffer.clear();
        buffer.message_field(2, |time| timestamp.into_iter().for_each(|s| time.number_field(1, s)));
        buffer.message_field(3, |duration| duration.number_field(1, window.0));
        Self(buffer)
    }

    /// Adds a pod's container. For a node, call it once; `name` is then unused.
    pub fn part(&mut self, kind: Kind, name: &str, usage: &[(impl AsRef<str>, impl AsRef<str>)]) {
        let write_usage = |out: &mut Vec<u8>, number: u8| {
            for (resource, amount) in usage {
                out.message_field(number, |entry| {
                    entry.bytes_field(1, resource.as_ref());
                    entry.message_field(2, |quantity| quantity.bytes_field(1, amount.as_ref()));
                });
            }
        };
        match kind {
            Kind::Node => write_usage(self.0, 4),
            Kind::Pod => self.0.message_field(4, |container| {
                container.bytes_field(1, name);
                write_usage(container, 2);
            }),
        }
    }
}

/// One pod's or node's usage. A node's namespace is empty.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub labels: &'a Labels,
    pub body: &'a [u8],
}

/// A pod's container, or the whole of a node.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub name: &'a str,
    message: &'a [u8],
    usage_field: u64,
}

fn repeated(message: &[u8], wanted: u64) -> impl Iterator<Item = Field<'_>> {
    Fields(message).flatten().filter(move |(number, _)| *number == wanted).map(|(_, field)| field)
}

impl<'a> Sample<'a> {
    /// In Unix seconds.
    pub fn timestamp(self) -> Option<i64> {
        repeated(self.body, 2).next()?.wrapped_number().ok()?
    }

    pub fn window(self) -> GoDuration {
        let nanos = repeated(self.body, 3).next().and_then(|field| field.wrapped_number().ok()?);
        GoDuration(nanos.unwrap_or_default())
    }

    pub fn parts(self, kind: Kind) -> impl Iterator<Item = Part<'a>> {
        let node =
            (kind == Kind::Node).then_some(Part { name: "", message: self.body, usage_field: 4 });
        let containers = repeated(if kind == Kind::Pod { self.body } else { &[] }, 4);
        node.into_iter().chain(containers.filter_map(|field| {
            let message: &[u8] = field.bytes().ok()?;
            Some(Part { name: repeated(message, 1).next()?.text().ok()?, message, usage_field: 2 })
        }))
    }
}

impl<'a> Part<'a> {
    /// Each resource with its amount, in the member's own spelling.
    pub fn usage(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        repeated(self.message, self.usage_field).filter_map(|entry| {
            let (resource, quantity) = entry.pair().ok()?;
            Some((resource.text().ok()?, quantity.pair().ok()?.0.text().ok()?))
        })
    }
}
