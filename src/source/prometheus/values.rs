//! Custom and external metrics, from named queries and from prometheus-adapter's rules.

use std::sync::Arc;

use super::catalog::{NAMESPACE_LABEL, subject};
use super::objects::ObjectName;
use super::promql::Matchers;
use super::reply::VectorPoint;
use super::resources::GroupResource;
use super::rules::AdapterRule;
use super::view::{MemberPoints, MemberView};
use crate::member::source::{FetchProgress, Fetched};
use crate::model::failure::Failure;
use crate::model::query::{Pick, Query, Series};
use crate::model::readings::{MissingSample, Readings};
use crate::model::selector::Selector;
use crate::model::value::{CustomValue, ExternalValue, Merge, Reading, ValueContext};

/// A series' reading under its object's key.
type Found<'a> = (ObjectName<'a>, Option<Reading>);

pub async fn custom(view: &MemberView, query: &Query, progress: &FetchProgress) -> Fetched {
    let Series::Custom { resource, metric, selector } = &query.series else { return Ok(None) };
    let resource = GroupResource::of_path(resource);
    if resource.is_namespaced != query.namespace.is_some() {
        return Ok(None);
    }
    let (namespace, home) =
        (query.namespace.as_deref().unwrap_or_default(), query.home_namespace());
    if let Some(named) = view.rules().queries.iter().find(|named| named.name == *metric) {
        let points: MemberPoints<'_> = evaluate_named(view, &named.query, progress).await?;
        let found = points.within(home).filter(|point| selector.matches(&point.labels)).filter_map(
            |point| {
                let (_, name) = subject(point)
                    .filter(|(own, _)| *own == resource.plural && resource.group.is_empty())?;
                Some(((namespace, name), point.reading))
            },
        );
        return describe(view, query, &resource, metric, found.collect()).await;
    }
    let Some((rule, series)) = find_rule(view, query, &resource.entry(metric)).await? else {
        return Ok(None);
    };
    let Some(label) = rule.mapping.label(&resource.plural, &resource.group) else {
        return Ok(None);
    };
    let Some(mut matchers) = matchers(rule, selector, home)? else { return Ok(None) };
    if home.is_none() || resource.is_namespaced {
        matchers = matchers.having(label);
    }
    let promql: String = view.render(&rule.template, &series, &matchers, &[label])?;
    let points: MemberPoints<'_> = view
        .evaluate(
            &promql,
            rule.mapping.namespace_label().unwrap_or_default(),
            query.party(),
            progress,
        )
        .await?;
    let found = points.limited_to(home).map(|point| {
        let cause = || {
            Failure::invalid(format!(
                "a result lacks the label {label}; group the rule's query by <<.GroupBy>>"
            ))
        };
        Ok(((namespace, point.labels.get(label).ok_or_else(cause)?), as_the_adapter_reads(point)))
    });
    describe(view, query, &resource, metric, found.collect::<Result<_, Failure>>()?).await
}

pub async fn external(view: &MemberView, query: &Query, progress: &FetchProgress) -> Fetched {
    let Series::External { metric } = &query.series else { return Ok(None) };
    let selector: Selector = if let Pick::Matching(selector) = &query.pick {
        selector.clone()
    } else {
        Selector::default()
    };
    let value = |point: &VectorPoint, reading: Option<Reading>| {
        let reading: Reading = reading.ok_or(Failure::NotANumber)?;
        Ok(ExternalValue { metric: metric.clone(), labels: point.labels.clone(), reading })
    };
    let external: Result<Vec<ExternalValue>, Failure> = if let Some(named) =
        view.rules().queries.iter().find(|named| named.name.eq_ignore_ascii_case(metric))
    {
        let points: MemberPoints<'_> = evaluate_named(view, &named.query, progress).await?;
        let is_wanted = |point: &&VectorPoint| {
            subject(point).is_some_and(|(own, _)| own == "namespaces")
                && selector.matches(&point.labels)
        };
        points
            .within(query.namespace.as_deref())
            .filter(is_wanted)
            .map(|it| value(it, it.reading))
            .collect()
    } else {
        let Some((rule, series)) = find_rule(view, query, metric).await? else { return Ok(None) };
        let namespace: Option<&str> = query.namespace.as_deref().filter(|_| rule.is_namespaced);
        let Some(matchers) = matchers(rule, &selector, namespace)? else { return Ok(None) };
        let promql: String = view.render(&rule.template, &series, &matchers, &[])?;
        let points: MemberPoints<'_> = view
            .evaluate(
                &promql,
                rule.mapping.namespace_label().unwrap_or_default(),
                query.party(),
                progress,
            )
            .await?;
        points.limited_to(namespace).map(|it| value(it, as_the_adapter_reads(it))).collect()
    };
    Ok(Some(Readings { external: external?, ..Readings::default() }))
}

async fn evaluate_named<'a>(
    view: &'a MemberView,
    promql: &str,
    progress: &FetchProgress,
) -> Result<MemberPoints<'a>, Failure> {
    let points: MemberPoints<'a> = view.evaluate(promql, NAMESPACE_LABEL, "", progress).await?;
    if points.within(None).next().is_some()
        && points.within(None).all(|point| subject(point).is_none())
    {
        return Err(Failure::invalid("no result of the query has the label namespace or node"));
    }
    Ok(points)
}

/// The rule that gives `entry` of discovery, and the name of the series that it is applied to.
async fn find_rule<'a>(
    view: &'a MemberView,
    query: &Query,
    entry: &str,
) -> Result<Option<(&'a AdapterRule, Arc<str>)>, Failure> {
    let rules: &[AdapterRule] = &view.rules().discovered;
    if !rules.iter().any(|rule| rule.api == query.api()) {
        return Ok(None);
    }
    let origin = view.lister.first_catalog().await?.origin(&view.names, query.api(), entry);
    Ok(origin.and_then(|(position, series)| Some((rules.get(position)?, series))))
}

/// `None` if no series can match.
fn matchers(
    rule: &AdapterRule,
    selector: &Selector,
    namespace: Option<&str>,
) -> Result<Option<Matchers>, Failure> {
    let Some(namespace) = namespace else { return Matchers::of(selector) };
    let cause = || Failure::unaskable("its rule's `resources` name no label for the namespace");
    let label: &str = rule.mapping.namespace_label().ok_or_else(cause)?;
    Ok(Matchers::of(selector)?.and_then(|matchers| matchers.in_namespace(label, namespace)))
}

fn as_the_adapter_reads(point: &VectorPoint) -> Option<Reading> {
    point.reading.map(|reading| Reading { value: reading.value.in_thousandths(), ..reading })
}

/// Adds up the series of each object that the query picks.
async fn describe(
    view: &MemberView,
    query: &Query,
    resource: &GroupResource,
    metric: &str,
    found: Vec<Found<'_>>,
) -> Fetched {
    if found.is_empty() {
        return Ok(None);
    }
    let (mut picked, missing_sample) = view.objects.pick(query, resource, found).await;
    picked.sort_by_key(|(key, ..)| *key);
    let context = Arc::new(ValueContext {
        kind: resource.kind.to_owned(),
        namespace: query.namespace.clone().unwrap_or_default(),
        api_version: resource.api_version.to_owned(),
        metric: metric.to_owned(),
        ..ValueContext::default()
    });
    let mut readings =
        Readings { missing: missing_sample.into_iter().collect(), ..Readings::default() };
    for series in picked.chunk_by(|a, b| a.0 == b.0) {
        let ((namespace, name), labels, first) = &series[0];
        let others: Option<Vec<Reading>> =
            series[1..].iter().map(|(.., reading)| *reading).collect();
        match first.zip(others).and_then(|(first, others)| Merge::Sum.apply(first, others).ok()) {
            Some(reading) => readings.custom.push(CustomValue {
                name: (*name).into(),
                labels: labels.clone(),
                context: context.clone(),
                reading,
            }),
            None if query.kind().is_none() => return Err(Failure::NotANumber),
            None => {
                let missing_sample = MissingSample::missing(Failure::NotANumber.to_string());
                readings.missing.push(missing_sample.at(
                    namespace,
                    name,
                    &labels.clone().unwrap_or_default(),
                ));
            }
        }
    }
    Ok(Some(readings))
}
