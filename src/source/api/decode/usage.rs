//! Reads pod and node metrics, from protobuf or JSON.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;

use super::fields::{Amount, expect_kind, parse_timestamp, protobuf_timestamp};
use crate::model::duration::GoDuration;
use crate::model::failure::Failure;
use crate::model::labels::{Borrowed, Labels};
use crate::model::protobuf::{self, Field, Fields, Malformed};
use crate::model::quantity::Quantity;
use crate::model::query::Kind;
use crate::model::readings::MissingSample;
use crate::model::usage::{BodyWriter, Sample, UsageSet, UsageSetBuilder};

pub struct UsageDecoder {
    kind: Kind,
    builder: UsageSetBuilder,
    body: Vec<u8>,
    has_nan: bool,
    unreadable: Vec<MissingSample>,
}

impl UsageDecoder {
    pub fn new(kind: Kind) -> Self {
        let builder = UsageSetBuilder::default();
        Self { kind, builder, body: Vec::new(), has_nan: false, unreadable: Vec::new() }
    }

    /// Reads a list or one object. A sample that holds a NaN becomes a missing sample.
    pub fn decode(
        mut self,
        body: &[u8],
        is_protobuf: bool,
    ) -> Result<(UsageSet, Vec<MissingSample>), Failure> {
        if is_protobuf { self.read_protobuf(body) } else { self.read_json(body) }?;
        Ok((self.builder.finish(), self.unreadable))
    }

    fn is_list(&self, found_kind: &str) -> Result<bool, Failure> {
        let item_kind: Option<&str> = found_kind.strip_suffix("List");
        expect_kind(item_kind.unwrap_or(found_kind), self.kind.metrics_kind())?;
        Ok(item_kind.is_some())
    }

    fn keep(&mut self, namespace: &str, name: &str, labels: &Labels) -> Result<(), Failure> {
        if name.is_empty() {
            return Err(Failure::invalid("a sample has no name"));
        }
        if std::mem::take(&mut self.has_nan) {
            let missing_sample = MissingSample::missing(Failure::NotANumber.summary());
            self.unreadable.push(missing_sample.at(namespace, name, labels));
        } else {
            self.builder.push(Sample { namespace, name, labels, body: &self.body });
        }
        Ok(())
    }

    fn read_protobuf(&mut self, body: &[u8]) -> Result<(), Failure> {
        let (found_kind, message) = protobuf::open_envelope(body)?;
        let mut scratch = Scratch::default();
        if !self.is_list(found_kind)? {
            return self.read_protobuf_item(message, &mut scratch);
        }
        self.builder.reserve(message.len());
        for field in Fields(message) {
            if let (2, item) = field? {
                self.read_protobuf_item(item.bytes()?, &mut scratch)?;
            }
        }
        Ok(())
    }

    fn read_protobuf_item<'b>(
        &mut self,
        item: &'b [u8],
        scratch: &mut Scratch<'b>,
    ) -> Result<(), Failure> {
        let (mut namespace, mut name, mut timestamp, mut window) = ("", "", None, None);
        scratch.parts.clear();
        for field in Fields(item) {
            match field? {
                (1, metadata) => (namespace, name) = scratch.read_metadata(metadata.bytes()?)?,
                (2, time) => timestamp = protobuf_timestamp(time)?,
                (3, duration) => window = duration.wrapped_number()?,
                (4, container) if self.kind == Kind::Pod => scratch.parts.push(container.bytes()?),
                _ => {}
            }
        }
        let usage_field: u64 = if self.kind == Kind::Pod { 2 } else { 4 };
        if self.kind == Kind::Node {
            scratch.parts.push(item);
        }
        let mut writer =
            BodyWriter::new(&mut self.body, timestamp, GoDuration(window.unwrap_or_default()));
        for part in &scratch.parts {
            if self.kind == Kind::Pod && check_plain_container(part).is_some() {
                writer.container(part);
                continue;
            }
            let mut part_name: &[u8] = b"";
            scratch.usage.clear();
            for field in Fields(part) {
                match field? {
                    (1, text) if self.kind == Kind::Pod => part_name = text.utf8()?,
                    (number, entry) if number == usage_field => {
                        let (resource, quantity) = entry.pair()?;
                        let amount: &[u8] = quantity.pair()?.0.bytes()?;
                        self.has_nan |= is_nan(amount)?;
                        scratch.usage.push((resource.utf8()?, amount));
                    }
                    _ => {}
                }
            }
            writer.part(self.kind, part_name, &scratch.usage);
        }
        self.keep(namespace, name, scratch.labels.as_ref().unwrap_or(&scratch.no_labels))
    }

    fn read_json(&mut self, body: &[u8]) -> Result<(), Failure> {
        let document: JsonItem<'_> = serde_json::from_slice(body).map_err(Failure::invalid_json)?;
        if !self.is_list(&document.kind)? {
            return self.read_json_item(document);
        }
        document.items.into_iter().flatten().try_for_each(|item| self.read_json_item(item))
    }

    fn read_json_item(&mut self, mut item: JsonItem<'_>) -> Result<(), Failure> {
        let window = GoDuration::parse(item.window.as_ref().map_or("0", |text| &text.0))
            .ok_or_else(|| Failure::invalid("a window is malformed"))?;
        let timestamp: Option<i64> = parse_timestamp(item.timestamp.as_ref().map(|text| &*text.0))?;
        let parts: Vec<JsonPart<'_>> = match self.kind {
            Kind::Pod => item.containers.take().unwrap_or_default(),
            Kind::Node => vec![JsonPart { name: "".into(), usage: item.usage.take() }],
        };
        let mut writer = BodyWriter::new(&mut self.body, timestamp, window);
        for part in parts {
            let mut usage: Vec<(&str, &str)> = Vec::new();
            for (resource, amount) in part.usage.iter().flatten() {
                self.has_nan |= is_nan(amount.0.as_bytes())?;
                usage.push((&resource.0, &amount.0));
            }
            writer.part(self.kind, &*part.name, &usage);
        }
        let JsonMetadata { namespace, name, labels } = item.metadata;
        self.keep(&namespace, &name, &labels.unwrap_or_default())
    }
}

/// `Some` if a container holds its name, plain amounts and nothing else, and so can be copied.
/// Every pod passes here in each refresh.
#[inline]
fn check_plain_container(message: &[u8]) -> Option<()> {
    let mut fields = Fields(message);
    let mut is_plain: bool = fields.short(1)?.is_ascii();
    while !fields.0.is_empty() {
        let mut entry = Fields(fields.short(2)?);
        let (resource, mut quantity) = (entry.short(1)?, Fields(entry.short(2)?));
        is_plain &= resource.is_ascii() && Quantity::is_plain(quantity.short(1)?);
        is_plain &= entry.0.is_empty() && quantity.0.is_empty();
    }
    is_plain.then_some(())
}

#[inline]
fn is_nan(amount: &[u8]) -> Result<bool, Failure> {
    Quantity::from_utf8(amount).map(Quantity::is_adapter_nan).map_err(Failure::invalid)
}

/// Buffers that are reused from item to item.
#[derive(Default)]
struct Scratch<'a> {
    parts: Vec<&'a [u8]>,
    usage: Vec<(&'a [u8], &'a [u8])>,
    namespace: &'a str,
    /// The fields from the first label to the last, as they were sent.
    label_fields: &'a [u8],
    labels: Option<Labels>,
    no_labels: Labels,
}

impl<'a> Scratch<'a> {
    /// Returns the namespace and the name, and leaves the labels in `self`.
    fn read_metadata(&mut self, metadata: &'a [u8]) -> Result<(&'a str, &'a str), Malformed> {
        let (mut namespace, mut name): (&[u8], &str) = (b"", "");
        let (mut fields, mut labels): (Fields<'a>, Option<Range<usize>>) = (Fields(metadata), None);
        loop {
            let start: usize = metadata.len() - fields.0.len();
            match fields.next().transpose()? {
                Some((1, text)) => name = text.text()?,
                Some((3, text)) => namespace = text.bytes()?,
                Some((11, _)) => {
                    labels.get_or_insert(start..start).end = metadata.len() - fields.0.len()
                }
                Some(_) => {}
                None => break,
            }
        }
        // Replicas are neighbours, so most items repeat the namespace and labels of the one before.
        if namespace != self.namespace.as_bytes() {
            self.namespace = Field::Bytes(namespace).text()?;
        }
        let label_fields: &[u8] = &metadata[labels.unwrap_or_default()];
        if std::mem::replace(&mut self.label_fields, label_fields) != label_fields {
            let entries = Fields(label_fields).flatten().filter(|(number, _)| *number == 11);
            let pairs = entries.map(|(_, entry)| {
                let (key, value) = entry.pair()?;
                Ok((key.text()?, value.text()?))
            });
            self.labels =
                Some(Labels::new(pairs.collect::<Result<Vec<_>, Malformed>>()?).ok_or(Malformed)?);
        }
        Ok((self.namespace, name))
    }
}

/// A list or an item: the kind tells which.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct JsonItem<'a> {
    kind: String,
    items: Option<Vec<JsonItem<'a>>>,
    metadata: JsonMetadata<'a>,
    timestamp: Option<Borrowed<'a>>,
    window: Option<Borrowed<'a>>,
    containers: Option<Vec<JsonPart<'a>>>,
    usage: Option<BTreeMap<Borrowed<'a>, Amount<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JsonMetadata<'a> {
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    labels: Option<Labels>,
}

#[derive(Deserialize)]
struct JsonPart<'a> {
    #[serde(borrow, default)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    usage: Option<BTreeMap<Borrowed<'a>, Amount<'a>>>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::protobuf::Append;
    use crate::model::query::Pick;
    use proptest::prelude::*;

    const LIST: &str = r#"{"kind":"PodMetricsList","items":[
        {"metadata":{"name":"b","namespace":"n","labels":{"app":"x"}},"timestamp":"1970-01-01T01:01:40.5+01:00",
         "window":"1m","containers":[{"name":"c","usage":{"memory":1024,"cpu":" 5m "}},{"name":"d","usage":null}]},
        {"metadata":{"name":"nan","namespace":"n"},"containers":[{"usage":{"cpu":"-9223372036854775808m"}}]},
        {"metadata":{"name":"a","namespace":"n"},"timestamp":null,"containers":null}]}"#;

    fn decode(body: &[u8], is_protobuf: bool) -> Result<(UsageSet, Vec<MissingSample>), Failure> {
        UsageDecoder::new(Kind::Pod).decode(body, is_protobuf)
    }

    fn as_protobuf(sample: Sample<'_>) -> Vec<u8> {
        let mut item: Vec<u8> = Vec::new();
        item.message_field(1, |metadata| {
            metadata.bytes_field(1, sample.name);
            sample.labels.iter().for_each(|(key, value)| metadata.entry_field(11, key, value));
        });
        item.extend_from_slice(sample.body);
        let mut body: Vec<u8> = Vec::new();
        body.envelope_head("metrics.k8s.io/v1", "PodMetrics", item.len());
        [body, item].concat()
    }

    #[test]
    fn reads_every_spelling_that_go_allows() {
        let (mut set, unreadable) = decode(LIST.as_bytes(), false).unwrap();
        assert!(set.fill_labels(|_, _| Labels::new([("app", "indexed")])));
        assert_eq!((set.select(None, &Pick::All).len(), unreadable.len()), (2, 1));
        assert_eq!((set.sample(0).name, set.sample(0).labels.get("app")), ("a", Some("indexed")));
        let sample = set.sample(1);
        assert_eq!((sample.timestamp(), sample.window().to_string()), (Some(100), "1m0s".into()));
        let usage: Vec<Vec<_>> =
            sample.parts(Kind::Pod).map(|part| part.usage().collect()).collect();
        assert_eq!(usage, [vec![("cpu", "5m"), ("memory", "1024")], vec![]]);

        let (again, _) = decode(&as_protobuf(sample), true).unwrap();
        assert_eq!((again.sample(0).body, again.sample(0).labels), (sample.body, sample.labels));
    }

    #[test]
    fn other_documents_are_not_empty_lists() {
        for body in [
            "{}",
            r#"{"kind":"Status"}"#,
            r#"{"kind":"NodeMetricsList"}"#,
            &LIST.replace("5m", "5x"),
        ] {
            assert!(decode(body.as_bytes(), false).is_err(), "{body}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_copied_container_is_what_would_be_written(
            usage in prop::collection::vec(("cpu|memory|é", "-?[0-9]{1,19}(n|m|Ki|Gi|x)?"), 0..3),
            damage: Option<(prop::sample::Index, u8)>,
        ) {
            let mut container: Vec<u8> = Vec::new();
            container.bytes_field(1, "app");
            for (resource, amount) in &usage {
                container.message_field(2, |entry| {
                    entry.bytes_field(1, resource);
                    entry.message_field(2, |quantity| quantity.bytes_field(1, amount));
                });
            }
            if let Some((position, byte)) = damage {
                *position.get_mut(&mut container) = byte;
            }
            // An unknown field in front rules out the copy, and changes nothing else.
            let [copied, written] = [&[][..], &[15 << 3, 0]].map(|unknown| {
                let mut body: Vec<u8> = Vec::new();
                body.bytes_field(4, [unknown, &container].concat());
                let sample = Sample { namespace: "", name: "a", labels: &Labels::default(), body: &body };
                let (set, _) = decode(&as_protobuf(sample), true).ok()?;
                Some((set.count() == 1).then(|| set.sample(0).body.to_vec()))
            });
            prop_assert_eq!(copied, written);
        }

        #[test]
        fn damaged_protobuf_is_refused_or_readable(position: prop::sample::Index, byte: u8) {
            let mut body = as_protobuf(decode(LIST.as_bytes(), false).unwrap().0.sample(1));
            *position.get_mut(&mut body) = byte;
            if let Ok((set, _)) = decode(&body, true) {
                for (_, amount) in set.sample(0).parts(Kind::Pod).flat_map(|part| part.usage()) {
                    prop_assert!(amount.parse::<Quantity>().is_ok());
                }
            }
        }
    }
}
