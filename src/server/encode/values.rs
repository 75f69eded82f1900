//! `MetricValueList` in both versions, and `ExternalMetricValueList`.

use std::ops::Range;
use std::sync::Arc;

use super::json::{AppendJson, Repeated};
use super::list::Items;
use crate::model::protobuf::Append;
use crate::model::value::{CustomValue, ExternalValue, Reading, SeriesSelector};

pub struct CustomItems {
    values: Vec<CustomValue>,
    is_v1beta1: bool,
    /// The JSON before and after an item's name, by the address of its context.
    around_name: [Repeated<usize>; 2],
}

impl CustomItems {
    pub fn new(values: Vec<CustomValue>, is_v1beta1: bool) -> Self {
        Self { values, is_v1beta1, around_name: Default::default() }
    }
}

pub struct ExternalItems(pub Vec<ExternalValue>);

/// The fields of `describedObject`, in the order of their protobuf numbers.
fn described_object(value: &CustomValue) -> [(&'static str, &str); 7] {
    let context = &value.context;
    [
        ("kind", &context.kind),
        ("namespace", &context.namespace),
        ("name", &value.name),
        ("uid", &context.uid),
        ("apiVersion", &context.api_version),
        ("resourceVersion", &context.resource_version),
        ("fieldPath", &context.field_path),
    ]
}

fn write_json_reading(reading: &Reading, window_key: &str, out: &mut Vec<u8>) {
    out.raw(",\"timestamp\":").time(reading.timestamp);
    if let Some(seconds) = reading.window_seconds {
        out.raw(",").string(window_key).raw(":").value(&seconds);
    }
    out.raw(",\"value\":").printed(reading.value);
}

/// All three item types keep a reading in fields 3 to 5.
fn write_protobuf_reading(reading: &Reading, out: &mut Vec<u8>) {
    out.message_field(3, |time| {
        reading.timestamp.into_iter().for_each(|seconds| time.number_field(1, seconds))
    });
    reading.window_seconds.into_iter().for_each(|seconds| out.number_field(4, seconds));
    out.message_field(5, |quantity| quantity.bytes_field(1, reading.value.to_string()));
}

fn write_protobuf_selector(selector: Option<&SeriesSelector>, number: u8, out: &mut Vec<u8>) {
    let Some(selector) = selector else { return };
    out.message_field(number, |message| {
        selector
            .match_labels
            .iter()
            .flatten()
            .for_each(|(key, value)| message.entry_field(1, key, value));
        for expression in selector.match_expressions.iter().flatten() {
            message.message_field(2, |requirement| {
                requirement.bytes_field(1, &expression.key);
                requirement.bytes_field(2, &expression.operator);
                expression
                    .values
                    .iter()
                    .flatten()
                    .for_each(|value| requirement.bytes_field(3, value));
            });
        }
    });
}

impl Items for CustomItems {
    fn api_version(&self) -> &str {
        if self.is_v1beta1 {
            "custom.metrics.k8s.io/v1beta1"
        } else {
            "custom.metrics.k8s.io/v1beta2"
        }
    }

    fn kind(&self) -> &str {
        "MetricValueList"
    }

    fn count(&self) -> usize {
        self.values.len()
    }

    fn write_json(&self, position: usize, out: &mut Vec<u8>) {
        let value: &CustomValue = &self.values[position];
        let (metric, selector) = (&value.context.metric, &value.context.selector);
        let (context, [before, after]) = (Arc::as_ptr(&value.context).addr(), &self.around_name);
        let fields = |at: Range<usize>| {
            let all = described_object(value).into_iter().take(at.end).skip(at.start);
            all.filter(|(_, text)| !text.is_empty())
        };
        before.write(context, out, |out| {
            out.raw("\"describedObject\":{");
            fields(0..2).for_each(|(key, text)| _ = out.string(key).raw(":").string(text).raw(","));
        });
        after.write(context, out.raw("\"name\":").string(&*value.name), |out| {
            fields(3..7).for_each(|(key, text)| _ = out.raw(",").string(key).raw(":").string(text));
            if self.is_v1beta1 {
                out.raw("},\"metricName\":").string(metric).raw(",\"selector\":").value(selector);
            } else {
                out.raw("},\"metric\":{\"name\":").string(metric);
                out.raw(",\"selector\":").value(selector).raw("}");
            }
        });
        let window_key: &str = if self.is_v1beta1 { "window" } else { "windowSeconds" };
        write_json_reading(&value.reading, window_key, out);
    }

    fn write_protobuf(&self, position: usize, out: &mut Vec<u8>) {
        let value: &CustomValue = &self.values[position];
        let (metric, selector) = (&value.context.metric, value.context.selector.as_ref());
        out.message_field(1, |object| {
            let fields =
                (1..).zip(described_object(value)).filter(|(_, (_, text))| !text.is_empty());
            fields.for_each(|(number, (_, text))| object.bytes_field(number, text));
        });
        if self.is_v1beta1 {
            out.bytes_field(2, metric);
            write_protobuf_reading(&value.reading, out);
            write_protobuf_selector(selector, 6, out);
        } else {
            out.message_field(2, |identifier| {
                identifier.bytes_field(1, metric);
                write_protobuf_selector(selector, 2, identifier);
            });
            write_protobuf_reading(&value.reading, out);
        }
    }
}

impl Items for ExternalItems {
    fn api_version(&self) -> &str {
        "external.metrics.k8s.io/v1beta1"
    }

    fn kind(&self) -> &str {
        "ExternalMetricValueList"
    }

    fn count(&self) -> usize {
        self.0.len()
    }

    fn write_json(&self, position: usize, out: &mut Vec<u8>) {
        let ExternalValue { metric, labels, reading } = &self.0[position];
        write_json_reading(
            reading,
            "window",
            out.raw("\"metricName\":")
                .string(metric)
                .raw(",\"metricLabels\":")
                .object(labels.iter()),
        );
    }

    fn write_protobuf(&self, position: usize, out: &mut Vec<u8>) {
        let ExternalValue { metric, labels, reading } = &self.0[position];
        out.bytes_field(1, metric);
        labels.iter().for_each(|(key, value)| out.entry_field(2, key, value));
        write_protobuf_reading(reading, out);
    }
}
