//! Pod and node metrics, from prometheus-adapter's `resourceRules`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::objects::ObjectName;
use super::promql::Matchers;
use super::resources::GroupResource;
use super::rules::{UsageRule, UsageRules};
use super::view::{MemberPoints, MemberView};
use crate::member::source::{FetchProgress, Fetched};
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::quantity::Quantity;
use crate::model::query::{Kind, Query};
use crate::model::readings::{MissingSample, Readings};
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};
use crate::model::value::Reading;

/// One pod's containers, or one node under the empty name.
#[derive(Default)]
struct PartUsage<'a> {
    /// CPU and memory.
    parts: BTreeMap<&'a str, [Option<Reading>; 2]>,
    has_no_number: bool,
}

/// One rule's result, with the labels that name its objects.
struct Evaluated<'a> {
    points: MemberPoints<'a>,
    object_label: &'a str,
    namespace_label: &'a str,
    container_label: &'a str,
}

pub async fn fetch(view: &MemberView, query: &Query, progress: &FetchProgress) -> Fetched {
    let (Some(UsageRules { rules: [cpu, memory], window }), Some(kind)) =
        (&view.rules().usage, query.kind())
    else {
        return Ok(None);
    };
    let (cpu, memory) = tokio::try_join!(
        evaluate(view, cpu, query, progress),
        evaluate(view, memory, query, progress)
    )?;
    let (Some(cpu), Some(memory)) = (cpu, memory) else { return Ok(Some(Readings::default())) };
    let objects: BTreeMap<ObjectName<'_>, PartUsage<'_>> =
        join([&cpu, &memory], query.namespace.as_deref())?;
    let (picked, missing_sample) = view
        .objects
        .pick(query, &GroupResource::of_path(kind.resource()), objects.into_iter().collect())
        .await;
    let (mut builder, mut body, mut missing) =
        (UsageSetBuilder::default(), Vec::new(), Vec::from_iter(missing_sample));
    for ((namespace, name), labels, PartUsage { parts, has_no_number }) in picked {
        let labels: Labels = labels.unwrap_or_default();
        if has_no_number {
            missing.push(
                MissingSample::missing(Failure::NotANumber.to_string())
                    .at(namespace, name, &labels),
            );
            continue;
        }
        // A new container has no rate yet, so its pod has no sample. One that has ended lingers in
        // the rate, and has no memory.
        if parts.values().any(|[cpu, _]| cpu.is_none())
            || parts.values().all(|[_, memory]| memory.is_none())
        {
            continue;
        }
        let timestamp: Option<i64> =
            parts.values().flatten().filter_map(|it| it.as_ref()?.timestamp).min();
        let mut writer = BodyWriter::new(&mut body, timestamp, *window);
        for (container, readings) in parts {
            let [cpu, memory]: [Quantity; 2] =
                readings.map(|it| it.map(|it| it.value.in_thousandths()).unwrap_or_default());
            writer.part(
                kind,
                container,
                &[("cpu", cpu.to_string()), ("memory", memory.as_bytes().to_string())],
            );
        }
        builder.push(Sample { namespace, name, labels: &labels, body: &body });
    }
    Ok(Some(Readings { usage: Arc::new(builder.finish()), missing, ..Readings::default() }))
}

/// `None` if there can be no such namespace.
async fn evaluate<'a>(
    view: &'a MemberView,
    rule: &'a UsageRule,
    query: &Query,
    progress: &FetchProgress,
) -> Result<Option<Evaluated<'a>>, Failure> {
    let label = |plural: &str| {
        let cause = || Failure::unaskable(format!("its resourceRules name no label for {plural}"));
        rule.mapping.label(plural, "").ok_or_else(cause)
    };
    let (object_label, namespace_label, container_label, template) = match query.kind() {
        Some(Kind::Node) => (label("nodes")?, "", "", &rule.node_query),
        _ => (
            label("pods")?,
            label("namespaces")?,
            rule.container_label.as_str(),
            &rule.container_query,
        ),
    };
    let mut group_by: Vec<&str> = vec![object_label, container_label];
    let matchers: Option<Matchers> = match &query.namespace {
        Some(namespace) => Matchers::default().in_namespace(namespace_label, namespace),
        None if query.is_whole_cluster() => {
            group_by.push(namespace_label);
            Some(Matchers::default().having(namespace_label))
        }
        None => Some(Matchers::default()),
    };
    let Some(matchers) = matchers else { return Ok(None) };
    group_by.retain(|label| !label.is_empty());
    let promql: String = view.render(template, "", &matchers.having(object_label), &group_by)?;
    let points: MemberPoints<'a> = view.evaluate(&promql, namespace_label, "", progress).await?;
    Ok(Some(Evaluated { points, object_label, namespace_label, container_label }))
}

fn join<'a>(
    both: [&'a Evaluated<'a>; 2],
    asked: Option<&'a str>,
) -> Result<BTreeMap<ObjectName<'a>, PartUsage<'a>>, Failure> {
    let mut objects: BTreeMap<ObjectName<'a>, PartUsage<'a>> = BTreeMap::new();
    for (position, Evaluated { points, object_label, namespace_label, container_label }) in
        both.into_iter().enumerate()
    {
        for point in points.limited_to(asked) {
            let required = |label: &str| {
                let cause = || {
                    Failure::invalid(format!(
                        "a result lacks the label {label}; group the rule's query by <<.GroupBy>>"
                    ))
                };
                if label.is_empty() { Ok("") } else { point.labels.get(label).ok_or_else(cause) }
            };
            let key: ObjectName<'a> =
                (asked.map_or_else(|| required(namespace_label), Ok)?, required(object_label)?);
            let object: &mut PartUsage<'a> = objects.entry(key).or_default();
            // A rate can dip below zero when it is worked out from idle time.
            let at_least_zero = |it: Reading| Reading {
                value: Quantity::from_nanos(it.value.nanos().max(0)),
                ..it
            };
            object.has_no_number |= point.reading.is_none();
            object
                .parts
                .entry(point.labels.get(container_label).unwrap_or_default())
                .or_default()[position] = point.reading.map(at_least_zero);
        }
    }
    Ok(objects)
}
