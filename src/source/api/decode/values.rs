//! Reads custom metrics of either version, and external metrics.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Deserialize;

use super::fields::{Amount, expect_kind, parse_timestamp, protobuf_timestamp};
use crate::model::failure::Failure;
use crate::model::labels::{Borrowed, Labels};
use crate::model::protobuf::{self, Field, Fields, Malformed};
use crate::model::quantity::Quantity;
use crate::model::value::{
    CustomValue, ExternalValue, Reading, SeriesExpression, SeriesSelector, ValueContext,
};

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct ValueList<'a> {
    kind: String,
    items: Option<Vec<ValueItem<'a>>>,
}

/// The fields of all three item types. The custom versions differ only in names.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct ValueItem<'a> {
    #[serde(default)]
    described_object: Described<'a>,
    metric: Option<MetricIdentifier<'a>>,
    metric_name: Option<Borrowed<'a>>,
    metric_labels: Option<Labels>,
    selector: Option<SeriesSelector>,
    timestamp: Option<Borrowed<'a>>,
    #[serde(alias = "windowSeconds")]
    window: Option<i64>,
    value: Amount<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Described<'a> {
    kind: Borrowed<'a>,
    namespace: Borrowed<'a>,
    name: Borrowed<'a>,
    uid: Borrowed<'a>,
    api_version: Borrowed<'a>,
    resource_version: Borrowed<'a>,
    field_path: Borrowed<'a>,
}

#[derive(Deserialize)]
struct MetricIdentifier<'a> {
    #[serde(borrow, default)]
    name: Cow<'a, str>,
    selector: Option<SeriesSelector>,
}

impl ValueItem<'_> {
    fn reading(&self) -> Result<Reading, Failure> {
        Ok(Reading {
            value: self.value.0.parse().map_err(Failure::invalid)?,
            timestamp: parse_timestamp(self.timestamp.as_ref().map(|text| &*text.0))?,
            window_seconds: self.window,
        })
    }
}

fn items<'a>(body: &'a [u8], kind: &str) -> Result<Vec<ValueItem<'a>>, Failure> {
    let list: ValueList<'a> = serde_json::from_slice(body).map_err(Failure::invalid_json)?;
    expect_kind(&list.kind, kind)?;
    Ok(list.items.unwrap_or_default())
}

/// The values come sorted by object name, and without labels.
pub fn custom(body: &[u8]) -> Result<Vec<CustomValue>, Failure> {
    let items: Vec<ValueItem<'_>> = items(body, "MetricValueList")?;
    let mut values: Vec<CustomValue> = Vec::with_capacity(items.len());
    for item in items {
        let reading: Reading = item.reading()?;
        let (metric, selector) = match item.metric {
            Some(metric) => (metric.name, metric.selector),
            None => (item.metric_name.unwrap_or_default().0, item.selector),
        };
        let Described { kind, namespace, name, uid, api_version, resource_version, field_path } =
            &item.described_object;
        let object = [kind, namespace, name, uid, api_version, resource_version, field_path];
        push(&mut values, object.map(|text| &*text.0), &metric, selector, reading);
    }
    sorted(values)
}

/// The same from protobuf, which is half as long.
pub fn custom_protobuf(body: &[u8]) -> Result<Vec<CustomValue>, Failure> {
    let (api_version, kind, message) = protobuf::open_typed_envelope(body)?;
    expect_kind(kind, "MetricValueList")?;
    let is_v1beta1: bool = api_version.ends_with("/v1beta1");
    let mut values: Vec<CustomValue> = Vec::with_capacity(Fields(message).count().min(10_000));
    for field in Fields(message) {
        let (2, item) = field? else { continue };
        let (mut object, mut metric, mut selector): ([&str; 7], &str, _) = Default::default();
        let (mut amount, mut timestamp, mut window_seconds): (&[u8], _, _) = (b"", None, None);
        for field in Fields(item.bytes()?) {
            match field? {
                (1, reference) => {
                    for part in Fields(reference.bytes()?) {
                        if let (number @ 1..=7, text) = part? {
                            object[number as usize - 1] = text.text()?;
                        }
                    }
                }
                (2, name) if is_v1beta1 => metric = name.text()?,
                (2, identifier) => {
                    for part in Fields(identifier.bytes()?) {
                        match part? {
                            (1, name) => metric = name.text()?,
                            (2, message) => selector = Some(read_selector(message)?),
                            _ => {}
                        }
                    }
                }
                (3, time) => timestamp = protobuf_timestamp(time)?,
                (4, Field::Number(seconds)) => window_seconds = Some(seconds as i64),
                (5, quantity) => amount = quantity.pair()?.0.bytes()?,
                (6, message) if is_v1beta1 => selector = Some(read_selector(message)?),
                _ => {}
            }
        }
        let value = Quantity::from_utf8(amount).map_err(Failure::invalid)?;
        push(&mut values, object, metric, selector, Reading { value, timestamp, window_seconds });
    }
    sorted(values)
}

fn read_selector(message: Field<'_>) -> Result<SeriesSelector, Malformed> {
    let mut selector = SeriesSelector::default();
    for field in Fields(message.bytes()?) {
        match field? {
            (1, entry) => {
                let (key, value) = entry.pair()?;
                let labels = selector.match_labels.get_or_insert_default();
                labels.insert(key.text()?.to_owned(), value.text()?.to_owned());
            }
            (2, requirement) => {
                let ((key, operator), mut values) = (requirement.pair()?, None::<Vec<String>>);
                for part in Fields(requirement.bytes()?) {
                    if let (3, value) = part? {
                        values.get_or_insert_default().push(value.text()?.to_owned());
                    }
                }
                let (key, operator) = (key.text()?.to_owned(), operator.text()?.to_owned());
                let expression = SeriesExpression { key, operator, values };
                selector.match_expressions.get_or_insert_default().push(expression);
            }
            _ => {}
        }
    }
    Ok(selector)
}

/// The fields of `describedObject` come in the order of their protobuf numbers.
fn push(
    values: &mut Vec<CustomValue>,
    [kind, namespace, name, uid, api_version, resource_version, field_path]: [&str; 7],
    metric: &str,
    selector: Option<SeriesSelector>,
    reading: Reading,
) {
    let is_same = |known: &&Arc<ValueContext>| {
        known.metric == metric
            && known.selector == selector
            && known.kind == kind
            && known.namespace == namespace
            && known.uid == uid
            && known.api_version == api_version
            && known.resource_version == resource_version
            && known.field_path == field_path
    };
    let context: Arc<ValueContext> = match values.last().map(|last| &last.context).filter(is_same) {
        Some(shared) => shared.clone(),
        None => Arc::new(ValueContext {
            kind: kind.into(),
            namespace: namespace.into(),
            uid: uid.into(),
            api_version: api_version.into(),
            resource_version: resource_version.into(),
            field_path: field_path.into(),
            metric: metric.into(),
            selector,
        }),
    };
    values.push(CustomValue { name: name.into(), labels: None, context, reading });
}

fn sorted(mut values: Vec<CustomValue>) -> Result<Vec<CustomValue>, Failure> {
    values.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    if values.windows(2).any(|pair| pair[0].name == pair[1].name) {
        return Err(Failure::invalid("one object has two values"));
    }
    Ok(values)
}

pub fn external(body: &[u8]) -> Result<Vec<ExternalValue>, Failure> {
    let convert = |item: ValueItem<'_>| {
        Ok(ExternalValue {
            reading: item.reading()?,
            metric: item.metric_name.unwrap_or_default().0.into(),
            labels: item.metric_labels.unwrap_or_default(),
        })
    };
    items(body, "ExternalMetricValueList")?.into_iter().map(convert).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::protobuf::Append;

    fn as_protobuf(version: &str, name: &str, value: &str) -> Vec<u8> {
        let selector = |out: &mut Vec<u8>| {
            out.entry_field(1, "verb", "get");
            out.message_field(2, |it| {
                ["code", "In", "200"]
                    .into_iter()
                    .zip(1..)
                    .for_each(|(text, at)| it.bytes_field(at, text))
            });
        };
        let (mut body, mut list) = (Vec::new(), Vec::new());
        list.message_field(2, |item| {
            item.message_field(1, |it| {
                ["Pod", "shop", name, "", "/v1"]
                    .into_iter()
                    .zip(1..)
                    .for_each(|(text, at)| it.bytes_field(at, text))
            });
            if version == "v1beta1" {
                item.bytes_field(2, "qps");
                item.message_field(6, selector);
            } else {
                item.message_field(2, |metric| {
                    metric.bytes_field(1, "qps");
                    metric.message_field(2, selector);
                });
            }
            item.message_field(3, |time| time.number_field(1, 60));
            item.number_field(4, 30);
            item.message_field(5, |quantity| quantity.bytes_field(1, value));
        });
        body.envelope_head(
            &format!("custom.metrics.k8s.io/{version}"),
            "MetricValueList",
            list.len(),
        );
        [body, list].concat()
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn protobuf_reads_as_json_does_and_is_refused_when_cut(
            version in "v1beta[12]", name in "[a-z]{1,9}", value in "-?[0-9]{1,9}(m|Ki|)", cut in 1..90_usize,
        ) {
            let selector = serde_json::json!({"matchLabels": {"verb": "get"}, "matchExpressions": [{"key": "code", "operator": "In", "values": ["200"]}]});
            let json = serde_json::json!({"kind": "MetricValueList", "items": [{
                "describedObject": {"kind": "Pod", "namespace": "shop", "name": name, "apiVersion": "/v1"},
                "metric": {"name": "qps", "selector": selector}, "timestamp": "1970-01-01T00:01:00Z", "windowSeconds": 30, "value": value,
            }]});
            let body = as_protobuf(&version, &name, &value);
            prop_assert_eq!(format!("{:?}", custom_protobuf(&body).unwrap()), format!("{:?}", custom(json.to_string().as_bytes()).unwrap()));
            prop_assert!(custom_protobuf(&body[..body.len() - cut]).is_err());
        }
    }
}
