//! Finds the series that a query has lost because their targets cannot be scraped, while the member's
//! other targets can. An overloaded pod is just the one whose scrapes time out.

use std::collections::{BTreeSet, HashSet};

use futures_util::future::try_join_all;
use promql_parser::label::{METRIC_NAME, Matcher};
use promql_parser::parser::{Expr, VectorSelector};
use tokio::time::timeout;

use super::analysis::{keeps_label, name_matchers, parse, selectors};
use super::catalog::NAMESPACE_LABEL;
use super::liveness::{lost_series_query, milliseconds};
use super::reply::VectorPoint;
use super::view::{MemberView, Observation, Promql};
use crate::model::failure::Failure;
use crate::model::labels::Labels;

/// Each costs a request.
const MAX_METRICS: usize = 8;

pub struct LostSeries {
    pub labels: Labels,
    /// Of its last sample, in Unix milliseconds.
    pub time: i64,
}

/// Its job and its instance.
type JobAndInstance<'a> = [Option<&'a str>; 2];

fn target(point: &VectorPoint) -> JobAndInstance<'_> {
    ["job", "instance"].map(|label| point.labels.get(label))
}

/// Only the results with the `wanted` labels are of interest.
pub async fn find(
    view: &MemberView,
    promql: &Promql,
    seen: &Observation<'_>,
    wanted: &[(&str, &str)],
) -> Result<Vec<LostSeries>, Failure> {
    if seen.interruption.is_some() {
        return Ok(Vec::new());
    }
    let targets =
        view.server().down_targets(&seen.points.evaluated, &view.objects.api.context).await?;
    let Some(down) = targets.get(seen.name).and_then(|it| it.get("")) else {
        return Ok(Vec::new());
    };
    let metrics: &Vec<String> = seen.points.evaluated.metrics.get_or_init(|| {
        let query: Option<Expr> = parse(&promql.own);
        let names: BTreeSet<String> = query.iter().flat_map(selectors).map(name_matchers).collect();
        names.into_iter().filter(|it| !it.is_empty()).take(MAX_METRICS).collect()
    });
    let found = try_join_all(
        metrics.iter().map(|it| view.look_back(lost_series_query(it, down), seen.name)),
    )
    .await?;
    let has_any: bool = found.iter().flatten().any(|it| it.all().next().is_some());
    let Some(query) = has_any.then(|| parse(&promql.own)).flatten() else { return Ok(Vec::new()) };
    // A label that the query rewrites says nothing about where a series ends up.
    let wanted: Vec<&(&str, &str)> =
        wanted.iter().filter(|(label, _)| keeps_label(&query, label)).collect();
    let down: HashSet<JobAndInstance<'_>> = down.iter().map(target).collect();
    let mut lost: Vec<LostSeries> = Vec::new();
    for (metric, points) in metrics.iter().zip(&found) {
        let own: Vec<&VectorSelector> =
            selectors(&query).into_iter().filter(|it| name_matchers(it) == *metric).collect();
        for point in points.iter().flat_map(|it| it.all()).filter(|it| down.contains(&target(it))) {
            let value = |label: &str| point.labels.get(label).unwrap_or_default();
            let holds = |it: &Matcher| {
                it.name == METRIC_NAME
                    || Some(&*it.name) == view.cluster_label()
                    || it.is_match(value(&it.name))
            };
            if own.iter().any(|it| it.matchers.matchers.iter().all(holds))
                && wanted.iter().all(|(label, own)| value(label) == *own)
            {
                lost.extend(
                    milliseconds(point)
                        .map(|time| LostSeries { labels: point.labels.clone(), time }),
                );
            }
        }
    }
    Ok(lost)
}

/// Drops the series of pods that are gone or not Ready, which take no load.
pub async fn of_ready_pods(view: &MemberView, lost: Vec<LostSeries>) -> Vec<LostSeries> {
    let (objects, mut kept) = (&view.objects, Vec::new());
    let mut can_ask: bool = true;
    for series in lost {
        let pod: Option<(&str, &str)> =
            series.labels.get(NAMESPACE_LABEL).zip(series.labels.get("pod"));
        if let Some((namespace, name)) = pod.filter(|_| can_ask) {
            let store = timeout(objects.patience(), objects.pods.open(Some(namespace))).await;
            let key: (String, String) = (namespace.to_owned(), name.to_owned());
            match store.ok().and_then(Result::ok) {
                Some(store)
                    if store.rows().get(&key).is_none_or(|pod| pod.ready_since().is_none()) =>
                {
                    continue;
                }
                store => can_ask = store.is_some(),
            }
        }
        kept.push(series);
    }
    kept
}
