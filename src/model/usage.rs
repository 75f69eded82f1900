//! The resource usage of many pods or nodes, packed for a long stay in memory.
//!
//! A sample's timestamp, window and usage are kept as fields 2 to 4 of its protobuf message.
//! That is the smallest form, and the one that autoscalers ask for.

use std::cmp::Ordering;
use std::ops::Range;

use foldhash::HashMap;

use super::duration::GoDuration;
use super::labels::Labels;
use super::protobuf::{Append, Field, Fields};
use super::query::{Kind, Pick};

/// Samples sorted by namespace and name.
#[derive(Clone, Debug, Default)]
pub struct UsageSet {
    rows: Vec<SampleRow>,
    runs: Vec<Run>,
    /// Where each is in `namespace_names`, and its runs.
    namespaces: Vec<(Range<u32>, Range<u32>)>,
    namespace_names: String,
    label_sets: Vec<Labels>,
    names: String,
    bodies: Vec<u8>,
}

/// Positions in the other fields of a [`UsageSet`]. Replies are capped far below 4 GiB.
#[derive(Clone, Debug)]
struct SampleRow {
    run: u32,
    /// Each begins where that of the row before ends.
    name_end: u32,
    body_end: u32,
}

/// Neighbouring rows of one namespace and set of labels, as replicas are. A selector is matched
/// once for each.
#[derive(Clone, Debug)]
struct Run {
    namespace: u32,
    labels: u32,
    rows: Range<u32>,
}

fn span(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl UsageSet {
    pub fn count(&self) -> usize {
        self.rows.len()
    }

    fn run_at(&self, position: u32) -> &Run {
        &self.runs[self.rows[position as usize].run as usize]
    }

    pub fn share_namespace(&self, first: u32, second: u32) -> bool {
        self.run_at(first).namespace == self.run_at(second).namespace
    }

    /// Equal only for samples of one namespace and set of labels.
    pub fn likeness_at(&self, position: u32) -> u32 {
        self.rows[position as usize].run
    }

    /// Roughly the bytes held.
    pub fn weight(&self) -> usize {
        let labels: usize = self.label_sets.iter().map(Labels::weight).sum();
        size_of_val(&self.rows[..])
            + size_of_val(&self.runs[..])
            + self.names.len()
            + self.bodies.len()
            + labels
    }

    /// A sample's namespace and name.
    #[inline]
    pub fn key_at(&self, position: u32) -> (&str, &str) {
        let (namespace, _) = &self.namespaces[self.run_at(position).namespace as usize];
        (&self.namespace_names[span(namespace)], self.name_at(position))
    }

    #[inline]
    pub fn name_at(&self, position: u32) -> &str {
        &self.names[span(&(self.starts(position).0..self.rows[position as usize].name_end))]
    }

    #[inline]
    pub fn sample(&self, position: u32) -> Sample<'_> {
        let (namespace, name) = self.key_at(position);
        let body: Range<u32> = self.starts(position).1..self.rows[position as usize].body_end;
        let labels: &Labels = &self.label_sets[self.run_at(position).labels as usize];
        Sample { namespace, name, labels, body: &self.bodies[span(&body)] }
    }

    pub fn position_of(&self, key: (&str, &str)) -> Option<usize> {
        let position = |row: &SampleRow| self.rows.element_offset(row).unwrap_or_default() as u32;
        self.rows.binary_search_by(|row| self.key_at(position(row)).cmp(&key)).ok()
    }

    /// The positions of the samples in `namespace`, or in all, that `pick` admits.
    pub fn select(&self, namespace: Option<&str>, pick: &Pick) -> Vec<u32> {
        let runs: Range<usize> = namespace.map_or(0..self.runs.len(), |wanted| {
            let found = self
                .namespaces
                .binary_search_by(|(name, _)| self.namespace_names[span(name)].cmp(wanted));
            found.map_or(0..0, |position| span(&self.namespaces[position].1))
        });
        let mut positions: Vec<u32> = Vec::new();
        for Run { labels, rows, .. } in &self.runs[runs] {
            match pick {
                Pick::Matching(it) if !it.matches(&self.label_sets[*labels as usize]) => {}
                Pick::Matching(_) | Pick::All => positions.extend(rows.clone()),
                Pick::Named(name) => {
                    positions.extend(rows.clone().filter(|at| self.name_at(*at) == name))
                }
            }
        }
        positions
    }

    /// Gives the samples that have no labels those that `labels_of` knows for their namespace and
    /// name. Returns whether it knew them all.
    pub fn fill_labels(&mut self, labels_of: impl Fn(&str, &str) -> Option<Labels>) -> bool {
        if !self.label_sets.iter().any(Labels::is_empty) {
            return true;
        }
        let (mut filled, mut knew_all) = (UsageSetBuilder::default(), true);
        for sample in (0..self.count() as u32).map(|position| self.sample(position)) {
            let known: Option<Labels> = match sample.labels.is_empty() {
                true => labels_of(sample.namespace, sample.name),
                false => Some(sample.labels.clone()),
            };
            knew_all &= known.is_some();
            filled.push(Sample { labels: known.as_ref().unwrap_or(sample.labels), ..sample });
        }
        *self = filled.finish();
        knew_all
    }

    /// Where a row's name and its body begin.
    #[inline]
    fn starts(&self, position: u32) -> (u32, u32) {
        let before: Option<&SampleRow> = position.checked_sub(1).map(|at| &self.rows[at as usize]);
        before.map_or((0, 0), |row| (row.name_end, row.body_end))
    }
}

#[derive(Debug, Default)]
pub struct UsageSetBuilder {
    set: UsageSet,
    label_positions: HashMap<Labels, u32>,
    is_shuffled: bool,
}

impl UsageSetBuilder {
    /// Makes room for the samples of a protobuf reply of this size.
    pub fn reserve(&mut self, reply_bytes: usize) {
        self.set.rows.reserve(reply_bytes / 160);
        self.set.names.reserve(reply_bytes / 6);
        self.set.bodies.reserve(reply_bytes / 2);
    }

    /// Adds a sample whose body was written by a [`BodyWriter`].
    pub fn push(&mut self, sample: Sample<'_>) {
        let set: &UsageSet = &self.set;
        let last: Option<Sample<'_>> = (set.count() as u32).checked_sub(1).map(|at| set.sample(at));
        let namespace: Ordering =
            last.map_or(Ordering::Less, |it| it.namespace.cmp(sample.namespace));
        let name = || last.map_or(Ordering::Less, |last| last.name.cmp(sample.name));
        self.is_shuffled |= namespace.then_with(name) != Ordering::Less;
        if namespace.is_ne() || last.is_none_or(|last| last.labels != sample.labels) {
            self.begin_run(sample, namespace.is_ne());
        }
        let set: &mut UsageSet = &mut self.set;
        let run: usize = set.runs.len() - 1;
        set.runs[run].rows.end += 1;
        set.names.push_str(sample.name);
        set.bodies.extend_from_slice(sample.body);
        set.rows.push(SampleRow {
            run: run as u32,
            name_end: set.names.len() as u32,
            body_end: set.bodies.len() as u32,
        });
    }

    fn begin_run(&mut self, first: Sample<'_>, begins_namespace: bool) {
        let set: &mut UsageSet = &mut self.set;
        let (row, run) = (set.rows.len() as u32, set.runs.len() as u32);
        if begins_namespace {
            let start: u32 = set.namespace_names.len() as u32;
            set.namespace_names.push_str(first.namespace);
            set.namespaces.push((start..set.namespace_names.len() as u32, run..run));
        }
        let namespace: usize = set.namespaces.len() - 1;
        set.namespaces[namespace].1.end += 1;
        let labels: u32 = *self.label_positions.entry(first.labels.clone()).or_insert_with(|| {
            set.label_sets.push(first.labels.clone());
            set.label_sets.len() as u32 - 1
        });
        set.runs.push(Run { namespace: namespace as u32, labels, rows: row..row });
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

    /// Adds a container's message that is already just what [`Self::part`] would write.
    pub fn container(&mut self, message: &[u8]) {
        self.0.bytes_field(4, message);
    }

    /// Adds a pod's container. For a node, call it once; `name` is then unused. All is UTF-8.
    pub fn part(
        &mut self,
        kind: Kind,
        name: impl AsRef<[u8]>,
        usage: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)],
    ) {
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
    pub name_utf8: &'a [u8],
    message: &'a [u8],
    usage_field: u64,
}

#[inline]
fn repeated(message: &[u8], wanted: u64) -> impl Iterator<Item = Field<'_>> {
    Fields(message).filter_map(move |field| Some(field.ok().filter(|(it, _)| *it == wanted)?.1))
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

    #[inline]
    pub fn parts(self, kind: Kind) -> impl Iterator<Item = Part<'a>> {
        let node = (kind == Kind::Node).then_some(Part {
            name_utf8: b"",
            message: self.body,
            usage_field: 4,
        });
        let containers = repeated(if kind == Kind::Pod { self.body } else { &[] }, 4);
        node.into_iter().chain(containers.filter_map(|field| {
            let message: &[u8] = field.bytes().ok()?;
            Some(Part {
                name_utf8: repeated(message, 1).next()?.bytes().ok()?,
                message,
                usage_field: 2,
            })
        }))
    }
}

impl<'a> Part<'a> {
    pub fn name(self) -> &'a str {
        str::from_utf8(self.name_utf8).unwrap_or_default()
    }

    /// Each resource with its amount, in the member's own spelling.
    pub fn usage(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let text = |bytes: &'a [u8]| str::from_utf8(bytes).unwrap_or_default();
        self.usage_utf8().map(move |(resource, amount)| (text(resource), text(amount)))
    }

    /// The same without checking the text again, for what every answer does.
    #[inline]
    pub fn usage_utf8(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        repeated(self.message, self.usage_field).filter_map(|entry| {
            let (resource, quantity) = entry.pair().ok()?;
            Some((resource.bytes().ok()?, quantity.pair().ok()?.0.bytes().ok()?))
        })
    }
}
