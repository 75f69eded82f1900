//! Reads custom metrics of either version, and external metrics.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Deserialize;

use super::fields::{Amount, expect_kind, parse_timestamp};
use crate::model::failure::Failure;
use crate::model::labels::{Borrowed, Labels};
use crate::model::value::{CustomValue, ExternalValue, Reading, SeriesSelector, ValueContext};

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct List<'a> {
    kind: String,
    items: Option<Vec<Item<'a>>>,
}

/// The fields of all three item types. The custom versions differ only in names.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Item<'a> {
    #[serde(default)]
    described_object: Described<'a>,
    metric: Option<Metric<'a>>,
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
struct Metric<'a> {
    #[serde(borrow, default)]
    name: Cow<'a, str>,
    selector: Option<SeriesSelector>,
}

impl Item<'_> {
    fn reading(&self) -> Result<Reading, Failure> {
        Ok(Reading {
            value: self.value.0.parse().map_err(Failure::invalid)?,
            timestamp: parse_timestamp(self.timestamp.as_ref().map(|text| &*text.0))?,
            window_seconds: self.window,
        })
    }
}

fn items<'a>(body: &'a [u8], kind: &str) -> Result<Vec<Item<'a>>, Failure> {
    let list: List<'a> = serde_json::from_slice(body).map_err(Failure::invalid_json)?;
    expect_kind(&list.kind, kind)?;
    Ok(list.items.unwrap_or_default())
}

/// The values come sorted by object name, and without labels.
pub fn custom(body: &[u8]) -> Result<Vec<CustomValue>, Failure> {
    let items: Vec<Item<'_>> = items(body, "MetricValueList")?;
    let mut values: Vec<CustomValue> = Vec::with_capacity(items.len());
    for item in items {
        let reading: Reading = item.reading()?;
        let (metric, selector) = match item.metric {
            Some(metric) => (metric.name, metric.selector),
            None => (item.metric_name.unwrap_or_default().0, item.selector),
        };
        let object: Described<'_> = item.described_object;
        let is_same = |known: &&Arc<ValueContext>| {
            known.metric == metric
                && known.selector == selector
                && known.kind == object.kind.0
                && known.namespace == object.namespace.0
                && known.uid == object.uid.0
                && known.api_version == object.api_version.0
                && known.resource_version == object.resource_version.0
                && known.field_path == object.field_path.0
        };
        let context: Arc<ValueContext> =
            match values.last().map(|last| &last.context).filter(is_same) {
                Some(shared) => shared.clone(),
                None => Arc::new(ValueContext {
                    kind: object.kind.0.into(),
                    namespace: object.namespace.0.into(),
                    uid: object.uid.0.into(),
                    api_version: object.api_version.0.into(),
                    resource_version: object.resource_version.0.into(),
                    field_path: object.field_path.0.into(),
                    metric: metric.into(),
                    selector,
                    is_mean: false,
                }),
            };
        values.push(CustomValue { name: object.name.0.into(), labels: None, context, reading });
    }
    values.sort_by(|a, b| a.name.cmp(&b.name));
    if values.windows(2).any(|pair| pair[0].name == pair[1].name) {
        return Err(Failure::invalid("one object has two values"));
    }
    Ok(values)
}

pub fn external(body: &[u8]) -> Result<Vec<ExternalValue>, Failure> {
    let convert = |item: Item<'_>| {
        Ok(ExternalValue {
            reading: item.reading()?,
            metric: item.metric_name.unwrap_or_default().0.into(),
            labels: item.metric_labels.unwrap_or_default(),
        })
    };
    items(body, "ExternalMetricValueList")?.into_iter().map(convert).collect()
}
