//! Custom and external metrics: from a member's samples to series, and from merged series to items.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::checkpoint::last_known::ObjectKind;
use crate::config::Policy;
use crate::member::outcome::Samples;
use crate::model::labels::Labels;
use crate::model::quantity::QuantityError;
use crate::model::query::{Query, Series};
use crate::model::value::{CustomValue, ExternalValue, Merge, Reading, ValueContext};
use crate::query::decision::{Decision, Numbers};

/// The label under which an object's name stands for its series.
const NAME: &str = "name";

fn custom_rows(samples: &Samples) -> impl Iterator<Item = &CustomValue> {
    samples.rows.iter().filter_map(|row| samples.readings.custom.get(*row as usize))
}

/// One value for each pod or node name, in name order.
pub fn of_pods(decision: &Decision, policy: Policy<'_>) -> Result<Vec<CustomValue>, QuantityError> {
    let mut values: Vec<&CustomValue> = Vec::with_capacity(decision.rows());
    decision.views().for_each(|(_, view)| values.extend(custom_rows(&view.samples)));
    // The sort is stable, so equal names stay in member order.
    values.sort_by(|a, b| a.name.cmp(&b.name));
    let mut merged: Vec<CustomValue> = Vec::with_capacity(values.len());
    for same in values.chunk_by(|a, b| a.name == b.name) {
        let merge: Merge = policy.merge_for(decision.nature);
        let reading: Reading =
            merge.apply(same[0].reading, same[1..].iter().map(|it| it.reading))?;
        merged.push(CustomValue { reading, ..same[0].clone() });
    }
    Ok(merged)
}

/// The labels that tell a series from others. prometheus-adapter passes the metric's name on as one.
/// The items' own metric names tell nothing apart: some adapters leave them empty.
fn identity(labels: &Labels, ignored: &[String]) -> Labels {
    labels.without(|key| key == "__name__" || ignored.iter().any(|it| it == key))
}

pub fn series_of_object(name: &str) -> Option<Labels> {
    Labels::new([(NAME, name)])
}

/// One member's reading of each series.
pub fn series_of(samples: &Samples, policy: Policy<'_>) -> Result<Numbers, QuantityError> {
    let fold = |items: &mut dyn Iterator<Item = (Labels, Reading)>, merge: Merge| {
        let mut folded = Numbers::new();
        for (labels, reading) in items {
            let earlier: Option<Reading> = folded.get(&labels).copied();
            folded.insert(labels, merge.apply(reading, earlier)?);
        }
        Ok(folded)
    };
    if custom_rows(samples).next().is_some() {
        let named = |value: &CustomValue| {
            let mut reading: Reading = value.reading;
            for missing in samples.missing.iter().filter(|it| *it.name == *value.name) {
                // Whoever allows partial values wants no more than was read.
                if !policy.allows_partial {
                    reading.value = reading.value.checked_add(missing.stand_in).ok()?;
                }
            }
            Some((series_of_object(&value.name)?, reading))
        };
        return fold(
            &mut custom_rows(samples).filter_map(named),
            policy.merge_for(samples.readings.nature),
        );
    }
    // An autoscaler adds up a member's items, also those that it cannot tell apart. Those that
    // differ only in ignored labels are copies of one reading.
    let items = samples.readings.external.iter();
    let added: Numbers =
        fold(&mut items.map(|it| (identity(&it.labels, &[]), it.reading)), Merge::Sum)?;
    let ignoring =
        |(labels, reading): (Labels, Reading)| (identity(&labels, policy.ignored_labels), reading);
    fold(&mut added.into_iter().map(ignoring), Merge::Max)
}

pub fn object_kind(samples: &Samples) -> Option<ObjectKind> {
    let ValueContext { kind, api_version, .. } = &*custom_rows(samples).next()?.context;
    Some(ObjectKind { kind: kind.clone(), api_version: api_version.clone() })
}

fn metric_of(query: &Query) -> &str {
    match &query.series {
        Series::Custom { metric, .. } | Series::External { metric } => metric,
        Series::Usage(_) => "",
    }
}

/// An item is written as the first member gave it, or from the record if none did.
pub fn custom_items(query: &Query, decision: &Decision) -> Vec<CustomValue> {
    let mut given: BTreeMap<&str, &CustomValue> = BTreeMap::new();
    for value in decision.views().flat_map(|(_, view)| custom_rows(&view.samples)) {
        given.entry(&value.name).or_insert(value);
    }
    let from_record = |name: &str, reading: Reading| {
        let object = decision.last_known.as_ref().and_then(|last| last.object.clone());
        let ObjectKind { kind, api_version, .. } = object.unwrap_or_default();
        let (namespace, metric) =
            (query.namespace.clone().unwrap_or_default(), metric_of(query).to_owned());
        let context = ValueContext { kind, api_version, namespace, metric, ..Default::default() };
        CustomValue { name: name.into(), labels: None, context: Arc::new(context), reading }
    };
    let item = |(series, reading): (&Labels, &Reading)| {
        let (name, reading): (&str, Reading) = (series.get(NAME).unwrap_or_default(), *reading);
        given.get(name).map_or_else(
            || from_record(name, reading),
            |it| CustomValue { reading, ..(*it).clone() },
        )
    };
    let mut items: Vec<CustomValue> = decision.numbers.iter().map(item).collect();
    items.sort_by(|a, b| a.name.cmp(&b.name));
    items
}

pub fn external_items(
    query: &Query,
    decision: &Decision,
    policy: Policy<'_>,
) -> Vec<ExternalValue> {
    let mut given: BTreeMap<Labels, &ExternalValue> = BTreeMap::new();
    for value in decision.views().flat_map(|(_, view)| &view.samples.readings.external) {
        let first = given.entry(identity(&value.labels, policy.ignored_labels)).or_insert(value);
        if first.metric.is_empty() && !value.metric.is_empty() {
            *first = value;
        }
    }
    let item = |(series, reading): (&Labels, &Reading)| {
        let first: Option<&&ExternalValue> = given.get(series);
        let metric: Option<&str> = first.map(|it| &*it.metric).filter(|it| !it.is_empty());
        let labels: &Labels = first.map_or(series, |it| &it.labels);
        ExternalValue {
            metric: metric.unwrap_or(metric_of(query)).to_owned(),
            labels: labels.without(|key| policy.ignored_labels.iter().any(|it| it == key)),
            reading: *reading,
        }
    };
    decision.numbers.iter().map(item).collect()
}
