//! Merges the members' custom and external metrics.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::gather::Share;
use super::warnings::Effect;
use super::{Answer, Fleet, QueryError, Question};
use crate::client::failure::Failure;
use crate::member::{CustomValues, ExternalValues};
use crate::model::labels::Labels;
use crate::model::query::{Pick, Query};
use crate::model::value::{CustomValue, ExternalValue, Merge, Reading};

impl Fleet {
    /// One value for each object name, in name order. Finding none is an error.
    pub async fn custom_values(
        &self,
        question: &Question,
    ) -> Result<Answer<Vec<CustomValue>>, QueryError> {
        let (shares, mut troubles) = self.gather::<CustomValues>(question).await;
        let policy = self.config().policy(&question.query);
        if !policy.allows_partial {
            troubles.require_whole()?;
        }
        let mut values: Vec<&CustomValue> = Vec::new();
        for share in &shares {
            let mut selected: Vec<&CustomValue> = select(&question.query, share);
            if selected.extract_if(.., |value| value.reading.value.is_adapter_nan()).count() > 0 {
                troubles.add(
                    share.member.name(),
                    Failure::NotANumber.summary(),
                    Effect::Incomplete,
                    true,
                );
            }
            values.append(&mut selected);
        }
        // The sort is stable, so namesakes stay in member order.
        values.sort_by(|a, b| a.name.cmp(&b.name));
        let merge = |namesakes: &[&CustomValue]| {
            let reading = policy
                .merge
                .apply(namesakes[0].reading, namesakes[1..].iter().map(|v| v.reading))?;
            Ok(CustomValue { reading, ..namesakes[0].clone() })
        };
        let merged = values
            .chunk_by(|a, b| a.name == b.name)
            .map(merge)
            .collect::<Result<Vec<_>, QueryError>>()?;
        troubles.into_found(Some(merged).filter(|merged| !merged.is_empty()))
    }

    /// One value for each set of labels. Finding none is an error.
    pub async fn external_values(
        &self,
        question: &Question,
    ) -> Result<Answer<Vec<ExternalValue>>, QueryError> {
        let (shares, troubles) = self.gather::<ExternalValues>(question).await;
        let policy = self.config().policy(&question.query);
        if !policy.allows_partial {
            troubles.require_whole()?;
        }
        let mut series: BTreeMap<(String, &Labels), (&ExternalValue, Vec<Reading>)> =
            BTreeMap::new();
        for share in &shares {
            // An autoscaler adds up a member's items, also those that it cannot tell apart.
            let mut own: BTreeMap<(String, &Labels), (&ExternalValue, Reading)> = BTreeMap::new();
            for value in &share.view.readings.values {
                let key = (value.metric.to_ascii_lowercase(), &value.labels);
                let earlier: Option<Reading> = own.get(&key).map(|(_, reading)| *reading);
                own.insert(key, (value, Merge::Sum.apply(value.reading, earlier)?));
            }
            for (key, (value, reading)) in own {
                series.entry(key).or_insert((value, Vec::new())).1.push(reading);
            }
        }
        let merge = |(first, readings): (&ExternalValue, Vec<Reading>)| {
            Ok(ExternalValue {
                reading: policy.merge.apply(readings[0], readings[1..].iter().copied())?,
                ..first.clone()
            })
        };
        let merged = series.into_values().map(merge).collect::<Result<Vec<_>, QueryError>>()?;
        troubles.into_found(Some(merged).filter(|merged| !merged.is_empty()))
    }
}

/// The values of one share that the query asks for.
fn select<'a>(query: &'a Query, share: &'a Share<CustomValues>) -> Vec<&'a CustomValue> {
    // Replicas are neighbours and share their labels, so one verdict serves a whole run.
    let mut last_verdict: Option<(&Labels, bool)> = None;
    let is_wanted = |value: &&'a CustomValue| match (&query.pick, &value.labels) {
        (Pick::Named(name), _) => **name == *value.name,
        (Pick::All, _) => true,
        (Pick::Matching(_), _) if !share.view.is_wider => true,
        (Pick::Matching(_), None) => false,
        (Pick::Matching(selector), Some(labels)) => match last_verdict {
            Some((known, verdict)) if known.is_shared_with(labels) => verdict,
            _ => last_verdict.insert((labels, selector.matches(labels))).1,
        },
    };
    let mut selected: Vec<&CustomValue> =
        share.view.readings.values.iter().filter(is_wanted).collect();
    if let Some(kind) = query.kind() {
        let namespace: &str = query.namespace.as_deref().unwrap_or_default();
        let key = |value: &&'a CustomValue| (namespace, &*value.name);
        share.member.index_of(kind).drop_deleted(
            &mut selected,
            share.view.asked_at,
            Instant::now(),
            key,
        );
    }
    selected
}
