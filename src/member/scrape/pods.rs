//! Custom metrics of pods, Services and namespaces, from scraped pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::families::{Families, PodValue};
use super::tables::{PodFacts, Rows};
use super::targets::{Offer, Target};
use crate::client::failure::Failure;
use crate::member::Link;
use crate::member::fetch::{CustomValues, Flaw, Gap};
use crate::model::labels::Labels;
use crate::model::query::{Query, Series};
use crate::model::selector::Selector;
use crate::model::value::{CustomValue, Reading, ValueContext};

/// An object to describe, and the names of the pods whose values are added for it.
type Subject = (String, Labels, BTreeSet<String>);

pub async fn custom_values(link: &Arc<Link>, query: &Query) -> Result<CustomValues, Failure> {
    let (asked_at, scraper) = (Instant::now(), &link.scraper);
    let (Series::Custom { resource, metric, selector }, Some(namespace)) =
        (&query.series, query.home_namespace())
    else {
        return Ok(CustomValues::default());
    };
    let kind: &str = match resource.as_str() {
        _ if !(link.settings.scrape.keeps)(metric) => return Ok(CustomValues::default()),
        "pods" => "Pod",
        "services" => "Service",
        "namespaces" => "Namespace",
        _ => return Ok(CustomValues::default()),
    };
    let pods = scraper.pods.open(link, "/api/v1", Some(namespace), "pods").await?;
    let subjects: Vec<Subject> = match kind {
        "Service" => services(link, query).await?,
        "Namespace" => vec![(
            namespace.to_owned(),
            Labels::default(),
            pods.rows().keys().map(|(_, name)| name.clone()).collect(),
        )],
        _ => {
            let picked = |((_, name), pod): (&(String, String), &PodFacts)| {
                query
                    .pick
                    .admits(name, &pod.labels)
                    .then(|| (name.clone(), pod.labels.clone(), [name.clone()].into()))
            };
            pods.rows().iter().filter_map(picked).collect()
        }
    };
    // Every scrape is set going before any is waited for.
    let targets: BTreeMap<&str, Result<Arc<Target<Families>>, Flaw>> = {
        let rows = pods.rows();
        let names = subjects.iter().flat_map(|(.., pods)| pods);
        names
            .filter_map(|name| Some((name.as_str(), want(link, &rows, namespace, name)?)))
            .collect()
    };
    let mut answer = CustomValues::default();
    let context = ValueContext {
        kind: kind.to_owned(),
        namespace: query.namespace.clone().unwrap_or_default(),
        api_version: "v1".to_owned(),
        metric: metric.clone(),
        ..ValueContext::default()
    };
    for (name, labels, pods) in &subjects {
        let mut total = Total::default();
        let mut report = |pod: &str, flaw: Flaw| {
            answer.gaps.push(Gap::new(namespace, name, labels, flaw.of(&format!("pod {pod}"))))
        };
        for (pod, target) in pods.iter().filter_map(|pod| Some((pod, targets.get(pod.as_str())?))) {
            let flaw: Option<Flaw> = match target {
                Ok(target) => {
                    total.add(target.offer(&link.settings, asked_at).await, metric, selector)
                }
                Err(flaw) => Some(flaw.clone()),
            };
            flaw.into_iter().for_each(|flaw| report(pod, flaw));
        }
        match total.reading() {
            Some(Ok(reading)) => {
                let context =
                    Arc::new(ValueContext { is_mean: total.count.is_some(), ..context.clone() });
                answer.values.push(CustomValue {
                    name: name.as_str().into(),
                    labels: Some(labels.clone()),
                    context,
                    reading,
                });
            }
            Some(Err(error)) => answer.gaps.push(Gap::new(
                namespace,
                name,
                labels,
                Flaw::missing(error.to_string()),
            )),
            None => {}
        }
    }
    Ok(answer)
}

/// `None` for a pod that is not running, or that does not ask to be scraped.
fn want(
    link: &Arc<Link>,
    pods: &Rows<PodFacts>,
    namespace: &str,
    name: &str,
) -> Option<Result<Arc<Target<Families>>, Flaw>> {
    let Some(pod) = pods.get(&(namespace.to_owned(), name.to_owned())) else {
        return Some(Err(Flaw::missing("a ready endpoint is not a known pod")));
    };
    Some(match pod.scrape_path.as_ref().filter(|_| pod.is_running)? {
        Ok(path) => link.scraper.pod_targets.want(link, &pod.uid, path),
        Err(cause) => Err(Flaw::missing(*cause)),
    })
}

async fn services(link: &Arc<Link>, query: &Query) -> Result<Vec<Subject>, Failure> {
    let (namespace, scraper) = (query.namespace.as_deref(), &link.scraper);
    let (services, slices) = tokio::try_join!(
        scraper.services.open(link, "/api/v1", namespace, "services"),
        scraper.endpoint_slices.open(
            link,
            "/apis/discovery.k8s.io/v1",
            namespace,
            "endpointslices"
        ),
    )?;
    let (services, slices) = (services.rows(), slices.rows());
    let picked = services.iter().filter(|((_, name), labels)| query.pick.admits(name, labels));
    // A set, because a dual-stack Service lists each pod in two slices.
    let ready = |service: &str| {
        slices
            .values()
            .filter(|slice| slice.service == service)
            .flat_map(|slice| slice.ready_pods.clone())
            .collect()
    };
    Ok(picked.map(|((_, name), labels)| (name.clone(), labels.clone(), ready(name))).collect())
}

/// The values of one object's pods, added up.
#[derive(Default)]
struct Total {
    sum: Option<f64>,
    /// For a mean: the observations a second that `sum` is to be divided by.
    count: Option<f64>,
    /// The oldest pod's timestamp and window.
    oldest: Option<(i64, Option<i64>)>,
}

impl Total {
    /// Returns what is wrong with this pod's part, if anything.
    fn add(&mut self, offer: Offer<Families>, metric: &str, selector: &Selector) -> Option<Flaw> {
        let Some(latest) = &offer.latest else { return offer.flaw };
        let previous = offer
            .earlier
            .first()
            .map(|previous| (&previous.content, (latest.at - previous.at).as_secs_f64()));
        let window: Option<i64> = previous.map(|(_, seconds)| seconds.round() as i64);
        let (part, window): (f64, Option<i64>) =
            match latest.content.value(metric, selector, previous) {
                PodValue::Absent => return offer.flaw,
                PodValue::Unknown(cause) => return Some(Flaw::missing(cause)),
                PodValue::Gauge(value) => (value, None),
                PodValue::Rate(value) => (value, window),
                PodValue::Mean { total, count } => {
                    *self.count.get_or_insert(0.0) += count;
                    (total, window)
                }
            };
        *self.sum.get_or_insert(0.0) += part;
        self.oldest = self.oldest.into_iter().chain([(latest.timestamp, window)]).min();
        offer.flaw
    }

    /// `None` if no pod has the metric, or if it is the mean of no observations.
    fn reading(&self) -> Option<Result<Reading, crate::model::quantity::QuantityError>> {
        let value: f64 = self.sum.filter(|_| self.count != Some(0.0))? / self.count.unwrap_or(1.0);
        let (timestamp, window_seconds) = self.oldest?;
        Some(format!("{value:.9}").parse().map(|value| Reading {
            value,
            timestamp: Some(timestamp),
            window_seconds,
        }))
    }
}
