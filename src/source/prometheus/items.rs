//! From the results of an evaluation to the values of objects, or to external series.

use std::collections::HashSet;
use std::sync::Arc;

use super::catalog::subject;
use super::metric_query::MetricQuery;
use super::objects::ObjectName;
use super::reply::VectorPoint;
use super::resources::GroupResource;
use super::view::MemberPoints;
use crate::model::failure::Failure;
use crate::model::query::Pick;
use crate::model::readings::{MissingSample, Readings};
use crate::model::rule::ReadingRule;
use crate::model::value::{CustomValue, ExternalValue, Merge, Nature, Reading, ValueContext};

const SEVERAL_RESULTS: &str = "the rule's query gives several results for one object, so they are added (prometheus-adapter takes just one); group the query by <<.GroupBy>>";

#[derive(Clone, Copy, PartialEq)]
pub enum ResultForm<'a> {
    /// Of a named query, whose results say themselves what they are about.
    Named,
    /// Of an adapter's rule, with the label that names the objects.
    Rule(Option<&'a str>),
}

pub struct ResultItems<'a> {
    pub asked: &'a MetricQuery<'a>,
    pub form: ResultForm<'a>,
    pub nature: Nature,
    pub rule: ReadingRule,
}

impl ResultItems<'_> {
    pub fn object_label(&self) -> Option<&str> {
        match self.form {
            ResultForm::Rule(label) => label,
            ResultForm::Named => self.asked.resource.as_ref()?.plural.strip_suffix('s'),
        }
    }

    pub async fn of(&self, points: &MemberPoints) -> Result<Readings, Failure> {
        let mut found: Vec<(&str, &VectorPoint)> = match self.form {
            ResultForm::Named => self.of_named_query(points)?,
            ResultForm::Rule(Some(label)) => self.of_objects(points, label),
            // Which namespaces it reads is up to the rule.
            ResultForm::Rule(None) => points.all().map(|point| ("", point)).collect(),
        };
        // Only a sum needs every part.
        let skips_nan: bool =
            self.rule.merge.or(self.nature.merge).is_some_and(|it| it != Merge::Sum);
        let is_picked =
            |name: &str| !matches!(&self.asked.query.pick, Pick::Named(own) if own != name);
        found.retain(|(name, _)| is_picked(name));
        let is_idle: bool =
            found.extract_if(.., |(_, point)| point.is_nan && skips_nan).count() > 0;
        let readings = Readings { nature: self.nature, is_idle, ..Readings::default() };
        let Some(resource) = &self.asked.resource else {
            let value = |(_, point): (&str, &VectorPoint)| {
                let reading: Reading = self.reading(point).ok_or(Failure::NotANumber)?;
                Ok(ExternalValue {
                    metric: self.asked.metric.to_owned(),
                    labels: point.labels.clone(),
                    reading,
                })
            };
            return Ok(Readings {
                external: found.into_iter().map(value).collect::<Result<_, Failure>>()?,
                ..readings
            });
        };
        self.describe(readings, resource, found).await
    }

    fn of_named_query<'p>(
        &self,
        points: &'p MemberPoints,
    ) -> Result<Vec<(&'p str, &'p VectorPoint)>, Failure> {
        if points.all().next().is_some()
            && points.all().all(|point| subject(point).is_none() && !point.labels.is_empty())
        {
            return Err(Failure::invalid("no result of the query has the label namespace or node"));
        }
        let MetricQuery { query, resource, selector, .. } = self.asked;
        let is_wanted = |own: &str| {
            resource
                .as_ref()
                .map_or(own == "namespaces", |it| it.plural == own && it.group.is_empty())
        };
        let matching = points
            .within(query.home_namespace())
            .into_iter()
            .filter(|it| selector.as_ref().is_none_or(|own| own.matches(&it.labels)));
        Ok(matching
            .filter_map(|point| {
                subject(point).filter(|(own, _)| is_wanted(own)).map(|(_, name)| (name, point))
            })
            .collect())
    }

    /// Like the adapter, this goes by the object's name alone and skips a result without one. But an
    /// object's own namespace comes before another's.
    fn of_objects<'p>(
        &self,
        points: &'p MemberPoints,
        label: &str,
    ) -> Vec<(&'p str, &'p VectorPoint)> {
        let named = |point: &'p VectorPoint| Some((point.labels.get(label)?, point));
        let mut found: Vec<(&str, &VectorPoint)> = points
            .within(self.asked.query.home_namespace())
            .into_iter()
            .filter_map(named)
            .collect();
        let own: HashSet<&str> = found.iter().map(|(name, _)| *name).collect();
        found.extend(points.all().filter_map(named).filter(|(name, _)| !own.contains(name)));
        found
    }

    /// The adapter cuts off what is below a thousandth.
    fn reading(&self, point: &VectorPoint) -> Option<Reading> {
        let cut = |reading: Reading| Reading { value: reading.value.in_thousandths(), ..reading };
        if self.form == ResultForm::Named { point.reading } else { point.reading.map(cut) }
    }

    /// Merges the series of each object that the query picks.
    async fn describe(
        &self,
        mut readings: Readings,
        resource: &GroupResource,
        found: Vec<(&str, &VectorPoint)>,
    ) -> Result<Readings, Failure> {
        let MetricQuery { view, query, metric, .. } = *self.asked;
        if found.is_empty() {
            return Ok(readings);
        }
        let namespace: &str = query.namespace.as_deref().unwrap_or_default();
        let found: Vec<(ObjectName<'_>, Option<Reading>)> =
            found.into_iter().map(|(name, it)| ((namespace, name), self.reading(it))).collect();
        let (mut picked, missing_sample) = view.objects.pick(query, resource, found).await;
        picked.sort_by_key(|(key, ..)| *key);
        readings.missing.extend(missing_sample);
        let context = Arc::new(ValueContext {
            kind: resource.kind.to_owned(),
            namespace: namespace.to_owned(),
            api_version: resource.api_version.to_owned(),
            metric: metric.to_owned(),
            ..ValueContext::default()
        });
        let merge: Merge = self.rule.merge_within(self.nature);
        for series in picked.chunk_by(|a, b| a.0 == b.0) {
            let ((_, name), labels, first) = &series[0];
            let others: Option<Vec<Reading>> =
                series[1..].iter().map(|(.., reading)| *reading).collect();
            if self.form != ResultForm::Named && merge == Merge::Sum && series.len() > 1 {
                readings.note = Some(SEVERAL_RESULTS);
            }
            match first.zip(others).and_then(|(first, others)| merge.apply(first, others).ok()) {
                Some(reading) => readings.custom.push(CustomValue {
                    name: (*name).into(),
                    labels: labels.clone(),
                    context: context.clone(),
                    reading,
                }),
                None if query.kind().is_none() => return Err(Failure::NotANumber),
                None => {
                    let missing = MissingSample::missing(Failure::NotANumber.to_string());
                    readings.missing.push(missing.at(
                        namespace,
                        name,
                        &labels.clone().unwrap_or_default(),
                    ));
                }
            }
        }
        Ok(readings)
    }
}
