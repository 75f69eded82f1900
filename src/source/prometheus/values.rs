//! Custom and external metrics: which PromQL answers a query, and what stands in for lost series.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::catalog::{MetricNames, NAMESPACE_LABEL, Origin};
use super::items::{ResultForm, ResultItems};
use super::liveness::Pulse;
use super::losses::{self, LostSeries};
use super::metric_query::MetricQuery;
use super::promql::Matchers;
use super::resources::GroupResource;
use super::rules::{AdapterRule, NamedQuery};
use super::template::{Arguments, Sharing};
use super::view::{Observation, Promql, is_too_much, stopped};
use crate::member::source::{FetchProgress, Fetched};
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::query::{Api, Pick};
use crate::model::readings::{Interruption, MissingSample, Readings};
use crate::model::value::Nature;

const TARGET_DOWN: &str = "Prometheus cannot scrape a target that had this metric";

impl<'a> MetricQuery<'a> {
    fn named(&self) -> Option<&'a NamedQuery> {
        self.view.rules().named(self.query.api(), self.metric)
    }

    /// Its name in discovery.
    fn entry(&self) -> String {
        self.resource.as_ref().map_or_else(|| self.metric.to_owned(), |it| it.entry(self.metric))
    }

    pub fn is_listed(&self) -> bool {
        let is_in = |catalog: &MetricNames| {
            catalog.origin(&self.view.names, self.query.api(), &self.entry()).is_some()
        };
        self.named().is_some() || self.view.lister.catalog().is_some_and(|it| is_in(&it))
    }

    pub fn can_batch(&self) -> bool {
        let origin =
            || self.view.lister.catalog()?.origin(&self.view.names, Api::Custom, &self.entry());
        let sharing = || self.sharing(self.view.rules().discovered.get(origin()?.0)?);
        self.named().is_some() || sharing().is_some_and(|(_, it)| it.is_by_object)
    }

    /// With the label that names the objects.
    fn sharing(&self, rule: &'a AdapterRule) -> Option<(Option<&'a str>, Sharing)> {
        let label: Option<&str> = match &self.resource {
            Some(GroupResource { plural, group, .. }) => Some(rule.mapping.label(plural, group)?),
            None => None,
        };
        Some((
            label,
            rule.template.sharing(label.as_slice(), label.as_slice(), self.view.cluster_label()),
        ))
    }

    pub async fn fetch(&self, progress: &FetchProgress) -> Fetched {
        let reader = |form: ResultForm<'a>, promql: &Promql| {
            let nature = Nature { merge: promql.traits.merge, is_fleet_wide: promql.is_fleet_wide };
            ResultItems { asked: self, form, nature, rule: progress.rule }
        };
        if let Some(NamedQuery { query, is_fleet_wide, traits, .. }) = self.named() {
            let is_shared: bool = self.view.cluster_label().is_some()
                && !is_fleet_wide
                && (traits.is_by_member || !traits.is_parsed);
            let promql = Promql {
                own: query.clone(),
                shared: is_shared.then(|| query.clone()),
                traits: *traits,
                is_fleet_wide: *is_fleet_wide,
                namespace_label: NAMESPACE_LABEL.to_owned(),
                party: String::new(),
            };
            return self.read(&promql, reader(ResultForm::Named, &promql), progress).await;
        }
        let Some((rule, series, matchers)) = self.find_rule().await? else { return Ok(None) };
        let Some((label, Sharing { traits, is_by_object })) = self.sharing(rule) else {
            return Ok(None);
        };
        let render = |matchers: &Matchers| {
            let arguments = Arguments { series: &series, matchers, group_by: label.as_slice() };
            self.view.render(
                &rule.template,
                &arguments,
                traits,
                [rule.mapping.namespace_label().unwrap_or_default(), self.query.party()],
            )
        };
        let form = ResultForm::Rule(label);
        // A namespace is named by its matcher already.
        let objects = self
            .resource
            .as_ref()
            .zip(label)
            .filter(|(it, _)| it.is_namespaced || self.query.home_namespace().is_none());
        let Some((resource, label)) = objects else {
            let promql: Promql = render(&matchers)?;
            return self.read(&promql, reader(form, &promql), progress).await;
        };
        if is_by_object {
            let promql: Promql = render(&matchers.clone().having(label))?;
            match self.read(&promql, reader(form, &promql), progress).await {
                Err(failure) if is_too_much(&failure) => {}
                other => return other,
            }
        }
        let names = self.view.objects.names(resource, self.query).await?;
        let Some(matchers) = matchers.among(label, names.iter().map(|(_, name)| name.as_str()))
        else {
            return Ok(None);
        };
        let promql: Promql = render(&matchers)?;
        let readings: Option<Readings> =
            self.read(&promql, reader(form, &promql), progress).await?;
        Ok(readings.map(|it| Readings { is_indivisible: !is_by_object, ..it }))
    }

    /// The rule that gives the metric, the name of its series, and the matchers for the selector and the namespace.
    async fn find_rule(&self) -> Result<Option<(&'a AdapterRule, Arc<str>, Matchers)>, Failure> {
        let rules: &[AdapterRule] = &self.view.rules().discovered;
        if !rules.iter().any(|rule| rule.api == self.query.api()) {
            return Ok(None);
        }
        let catalog = self.view.lister.first_catalog().await?;
        let Some((position, series)) = self.origin(&catalog).await? else { return Ok(None) };
        let rule: &AdapterRule = &rules[position];
        let matchers: Option<Matchers> = match &self.selector {
            Some(selector) => Matchers::of(selector, |key| catalog.quoted_labels.contains(key))?,
            None => Some(Matchers::default()),
        };
        let matchers: Option<Matchers> =
            match self.query.home_namespace().filter(|_| rule.is_namespaced) {
                Some(namespace) => {
                    let cause = || {
                        Failure::unaskable("its rule's `resources` name no label for the namespace")
                    };
                    let label: &str = rule.mapping.namespace_label().ok_or_else(cause)?;
                    matchers.and_then(|it| it.among(label, [namespace]))
                }
                None => matchers,
            };
        Ok(matchers.map(|matchers| (rule, series, matchers)))
    }

    /// A metric that is not listed for the member is absent only if it would have been.
    async fn origin(&self, catalog: &MetricNames) -> Result<Option<Origin>, Failure> {
        let (api, entry): (Api, String) = (self.query.api(), self.entry());
        if let Some(origin) = catalog.origin(&self.view.names, api, &entry) {
            return Ok(Some(origin));
        }
        for (position, cause) in catalog.unlisted.iter().filter(|(_, cause)| !cause.has_code(400)) {
            let rule: &AdapterRule = &self.view.rules().discovered[*position];
            if rule.api == api && rule.may_give(self.metric) {
                return Err(cause.clone());
            }
        }
        match (self.view.current_pulse().await, catalog.origin_anywhere(api, &entry)) {
            (Ok(Pulse::Stopped { .. }), elsewhere) => elsewhere.map(Some).ok_or_else(stopped),
            (Ok(_), _) => Ok(None),
            (Err(cause), None) if cause == self.view.unknown_name() => Ok(None),
            (Err(cause), _) => Err(cause),
        }
    }

    async fn read(
        &self,
        promql: &Promql,
        items: ResultItems<'_>,
        progress: &FetchProgress,
    ) -> Fetched {
        let seen: Observation<'_> = self.view.observe(promql, progress).await?;
        let label: Option<&str> = items.object_label();
        let mut wanted: Vec<(&str, &str)> = Vec::new();
        wanted.extend(
            self.query
                .home_namespace()
                .filter(|_| items.form == ResultForm::Named)
                .map(|it| (NAMESPACE_LABEL, it)),
        );
        if let (Some(label), Pick::Named(name)) = (label, &self.query.pick) {
            wanted.push((label, name));
        }
        let lost: Vec<LostSeries> = losses::find(self.view, promql, &seen, &wanted).await?;
        let mut readings: Readings = items.of(&seen.points).await?;
        backdate(&mut readings, seen.lag);
        readings.interruption = seen.interruption;
        match (&self.resource, label.filter(|_| self.query.kind().is_some())) {
            _ if lost.is_empty() => {}
            (Some(resource), Some(label)) => {
                self.mark_missing(&mut readings, resource, label, &lost).await
            }
            _ => {
                // Where nothing is left, a pod that is not Ready may be the exporter.
                let is_all: bool = readings.is_empty();
                let lost: Vec<LostSeries> =
                    if is_all { lost } else { losses::of_ready_pods(self.view, lost).await };
                if let Some(time) = lost.iter().map(|it| it.time).min() {
                    let before: Readings = items
                        .of(&self.view.evaluate(promql, seen.name, time, false).await?)
                        .await?;
                    let age: i64 = if is_all { seen.scrapes.age_of(time) } else { 0 };
                    hold(&mut readings, before, Duration::from_millis(age.unsigned_abs()));
                }
            }
        }
        Ok(Some(readings).filter(|it| !it.is_empty()))
    }

    /// What is left of a lost pod's or node's rate is fading.
    async fn mark_missing(
        &self,
        readings: &mut Readings,
        resource: &GroupResource,
        label: &str,
        lost: &[LostSeries],
    ) {
        let namespace: &str = self.query.namespace.as_deref().unwrap_or_default();
        let mut names: Vec<&str> = lost.iter().filter_map(|it| it.labels.get(label)).collect();
        names.sort_unstable();
        names.dedup();
        readings.custom.retain(|value| names.binary_search(&&*value.name).is_err());
        let keys = names.into_iter().map(|name| ((namespace, name), ())).collect();
        for ((_, name), labels, ()) in self.view.objects.pick(self.query, resource, keys).await.0 {
            let labels: Labels = labels.unwrap_or_default();
            readings.missing.push(MissingSample::missing(TARGET_DOWN).at(namespace, name, &labels));
        }
    }
}

/// Prometheus stamps a result with the time of its evaluation. No sample is newer than the newest scrape.
fn backdate(readings: &mut Readings, seconds: i64) {
    let custom = readings.custom.iter_mut().map(|it| &mut it.reading);
    for reading in custom.chain(readings.external.iter_mut().map(|it| &mut it.reading)) {
        reading.timestamp = reading.timestamp.map(|time| time - seconds);
    }
}

/// Keeps each value from falling below what it was `before` its series were lost.
fn hold(now: &mut Readings, before: Readings, age: Duration) {
    if before.custom.is_empty() && before.external.is_empty() {
        return;
    }
    now.custom.extend(before.custom);
    now.custom.sort_by(|a, b| {
        (&a.name, b.reading.value.nanos()).cmp(&(&b.name, a.reading.value.nanos()))
    });
    now.custom.dedup_by(|a, b| a.name == b.name);
    now.external.extend(before.external);
    now.external.sort_by(|a, b| {
        (&a.labels, b.reading.value.nanos()).cmp(&(&b.labels, a.reading.value.nanos()))
    });
    now.external.dedup_by(|a, b| a.labels == b.labels);
    let since: Instant = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
    now.interruption =
        Some(Box::new(Interruption { since, cause: Failure::NoSamples(TARGET_DOWN.to_owned()) }));
}
