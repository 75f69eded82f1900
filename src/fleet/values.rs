//! Merges the members' custom and external metrics.

use std::collections::BTreeMap;

use super::config::Policy;
use super::shares::{Answer, QueryError, Share, Shares};
use super::verdict::Verdict;
use crate::model::labels::Labels;
use crate::model::quantity::QuantityError;
use crate::model::query::{Pick, Query, Series};
use crate::model::value::{CustomValue, ExternalValue, Merge, Reading};

/// One value for each object name, in name order. Finding none is an error.
pub fn merge_custom(
    query: &Query,
    shares: Shares,
    policy: Policy<'_>,
) -> Result<Answer<Vec<CustomValue>>, QueryError> {
    if query.kind().is_none() && !policy.allows_partial {
        shares.require_whole(|_| false)?;
    }
    let count: usize = shares.views().map(|(_, view)| view.rows.len()).sum();
    let mut values: Vec<&CustomValue> = Vec::with_capacity(count);
    for (_, view) in shares.views() {
        values.extend(view.rows.iter().map(|row| &view.readings.custom[*row as usize]));
    }
    // The sort is stable, so namesakes stay in member order.
    values.sort_by(|a, b| a.name.cmp(&b.name));
    let mut merged: Vec<CustomValue> = Vec::with_capacity(count);
    for namesakes in values.chunk_by(|a, b| a.name == b.name) {
        let reading: Reading = policy
            .merge_for(&namesakes[0].context)
            .apply(namesakes[0].reading, namesakes[1..].iter().map(|value| value.reading))?;
        merged.push(CustomValue { reading, ..namesakes[0].clone() });
    }
    let is_list: bool = query.kind().is_some() && !matches!(query.pick, Pick::Named(_));
    if is_list && merged.is_empty() && !shares.warnings().is_empty() {
        // With a member out of reach, "not found" would claim too much.
        return shares.into_list(merged, true);
    }
    shares.into_found(Some(merged).filter(|merged| !merged.is_empty()))
}

/// One value for each set of labels. Finding none is an error.
///
/// The items' own metric names tell nothing apart: some adapters leave them empty.
pub fn merge_external(
    query: &Query,
    shares: Shares,
    policy: Policy<'_>,
) -> Result<Answer<Vec<ExternalValue>>, QueryError> {
    let mut series: BTreeMap<Labels, (&ExternalValue, Vec<Reading>)> = BTreeMap::new();
    for (_, view) in shares.views() {
        for (labels, (value, reading)) in series_of(&view.readings.external, policy)? {
            let (first, readings) = series.entry(labels).or_insert((value, Vec::new()));
            readings.push(reading);
            if first.metric.is_empty() && !value.metric.is_empty() {
                *first = value;
            }
        }
    }
    let is_read_elsewhere = |share: &Share| {
        let Verdict::Missing(_, last) = &share.verdict else { return false };
        let mut gave = last.iter().flat_map(|view| &view.readings.external);
        !series.is_empty()
            && gave.all(|value| series.contains_key(&identity(value, policy.ignored_labels)))
    };
    if !policy.allows_partial {
        shares.require_whole(|share| policy.is_shared_source() && is_read_elsewhere(share))?;
    }
    let asked: &str = if let Series::External { metric } = &query.series { metric } else { "" };
    let merge = |(first, readings): (&ExternalValue, Vec<Reading>)| {
        Ok(ExternalValue {
            metric: if first.metric.is_empty() { asked } else { &first.metric }.to_owned(),
            labels: first.labels.without(|key| policy.ignored_labels.iter().any(|it| it == key)),
            reading: policy.merge.apply(readings[0], readings[1..].iter().copied())?,
        })
    };
    let merged = series.into_values().map(merge).collect::<Result<Vec<_>, QueryError>>()?;
    shares.into_found(Some(merged).filter(|merged| !merged.is_empty()))
}

/// The labels that tell a series from others. prometheus-adapter passes the metric's name on as one.
fn identity(value: &ExternalValue, ignored: &[String]) -> Labels {
    value.labels.without(|key| key == "__name__" || ignored.iter().any(|it| it == key))
}

type MemberSeries<'a> = BTreeMap<Labels, (&'a ExternalValue, Reading)>;

/// One member's reading of each series.
fn series_of<'a>(
    values: &'a [ExternalValue],
    policy: Policy<'_>,
) -> Result<MemberSeries<'a>, QuantityError> {
    let fold = |items: Vec<(&'a ExternalValue, Reading)>, ignored: &[String], merge: Merge| {
        let mut folded = MemberSeries::new();
        for (value, reading) in items {
            let labels: Labels = identity(value, ignored);
            let earlier: Option<Reading> = folded.get(&labels).map(|(_, earlier)| *earlier);
            folded.insert(labels, (value, merge.apply(reading, earlier)?));
        }
        Ok(folded)
    };
    // An autoscaler adds up a member's items, also those that it cannot tell apart. Those that
    // differ only in ignored labels are copies of one reading.
    let added: MemberSeries<'a> =
        fold(values.iter().map(|it| (it, it.reading)).collect(), &[], Merge::Sum)?;
    fold(added.into_values().collect(), policy.ignored_labels, Merge::Max)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::config::Config;
    use crate::fleet::shares::tests::{fresh, shares};
    use crate::model::readings::Readings;

    /// Members are parted by `|`. Items are `NAME:LABELS:VALUE`, and `missing` marks those of long ago.
    fn merged(series: Series, rule: &str, members: &str) -> String {
        let verdict = |member: &str| {
            let mut readings = Readings::default();
            for item in member.split_whitespace().filter(|word| *word != "missing") {
                let [name, labels, value] = item.split(':').collect::<Vec<_>>()[..] else {
                    panic!("{item}")
                };
                let labels =
                    Labels::new(labels.split(',').filter_map(|pair| pair.split_once('='))).unwrap();
                let reading = Reading {
                    value: value.parse().unwrap(),
                    timestamp: None,
                    window_seconds: None,
                };
                match series {
                    Series::External { .. } => readings.external.push(ExternalValue {
                        metric: name.into(),
                        labels,
                        reading,
                    }),
                    _ => readings.custom.push(CustomValue {
                        name: name.into(),
                        labels: None,
                        context: Default::default(),
                        reading,
                    }),
                }
            }
            match (fresh(readings), member.contains("missing")) {
                (Verdict::Fresh(view), true) => {
                    Verdict::Missing("down".into(), Some(view).filter(|it| !it.rows.is_empty()))
                }
                (verdict, _) => verdict,
            }
        };
        let config = Config::parse(
            format!("apiVersion: fleet-metrics/v1\nrules: [{{metric: '*', {rule}}}]").as_bytes(),
        )
        .unwrap();
        let query = Query { series: series.clone(), namespace: Some("n".into()), pick: Pick::All };
        let (shares, policy) = (shares(members.split('|').map(verdict)), config.policy(&query));
        let outcome = match series {
            Series::External { .. } => merge_external(&query, shares, policy).map(|answer| {
                let labels = |it: &ExternalValue| {
                    it.labels
                        .iter()
                        .map(|(key, value)| format!("{key}={value}"))
                        .collect::<Vec<_>>()
                        .join(",")
                };
                (
                    answer
                        .value
                        .iter()
                        .map(|it| format!("{}:{}:{}", it.metric, labels(it), it.reading.value))
                        .collect(),
                    answer.warnings,
                )
            }),
            _ => merge_custom(&query, shares, policy).map(|answer| {
                (
                    answer
                        .value
                        .iter()
                        .map(|it| format!("{}::{}", &*it.name, it.reading.value))
                        .collect::<Vec<_>>(),
                    answer.warnings,
                )
            }),
        };
        match outcome {
            Ok((items, warnings)) => items.join(" ") + if warnings.is_empty() { "" } else { " !" },
            Err(error) => error.to_string().rsplit('`').nth(1).unwrap_or("refused").to_owned(),
        }
    }

    #[test]
    fn custom_values_merge_by_their_object() {
        for (resource, rule, members, expected) in [
            ("services", "", "web::60 | web::40", "web::100"),
            ("services", "merge: min", "web::60 | web::40", "web::40"),
            ("pods", "", "b::1 db::60 | a::2 db::40", "a::2 b::1 db::50"),
            ("pods", "", "a::1 | missing b::1", "a::1 !"),
            ("services", "", "web::60 | missing web::40", "allowPartial"),
            ("services", "", "web::60 | missing", "members.exclude"),
            ("services", "allowPartial: true", "web::60 | missing", "web::60 !"),
        ] {
            let series = Series::Custom {
                resource: resource.into(),
                metric: "m".into(),
                selector: Default::default(),
            };
            assert_eq!(merged(series, rule, members), expected, "{resource}: {members}");
        }
    }

    #[test]
    fn external_values_merge_by_their_labels() {
        for (rule, members, expected) in [
            ("", ":q=1:100 | Jobs:q=1:100", "Jobs:q=1:100"),
            ("", ":q=1:100 | :__name__=x,q=1:90", "jobs:q=1:100"),
            ("", "j:q=1:10 j:q=1:20 | j:q=2:5", "j:q=1:30 j:q=2:5"),
            ("merge: sum", "j:q=1:60 | j:q=1:40", "j:q=1:100"),
            ("", "j:pod=a,q=1:100 | j:pod=b,q=1:100", "j:pod=a,q=1:100 j:pod=b,q=1:100"),
            ("ignoreLabels: [pod]", "j:pod=a,q=1:100 j:pod=b,q=1:99 | j:pod=c,q=1:98", "j:q=1:100"),
            ("ignoreLabels: [pod], merge: sum", "j:pod=a:60 j:pod=b:60 | j:pod=c:40", "j::100"),
            ("", "j:q=1:100 | missing j:q=1:100", "j:q=1:100 !"),
            ("", "j:q=1:100 | missing", "j:q=1:100 !"),
            ("", "j:q=1:100 | missing j:q=1:100 j:q=2:7", "allowPartial"),
            ("ignoreLabels: [pod]", "j:pod=a:100 | missing j:pod=b:100", "j::100 !"),
            ("merge: sum", "j:q=1:100 | missing j:q=1:100", "allowPartial"),
            ("", "missing j:q=1:100", "allowPartial"),
        ] {
            assert_eq!(
                merged(Series::External { metric: "jobs".into() }, rule, members),
                expected,
                "{rule}: {members}"
            );
        }
    }
}
