//! Merges the members' custom and external metrics.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::delegates::{Delegation, Proxy};
use super::gather::Share;
use super::warnings::{Effect, Troubles};
use super::{Answer, Fleet, QueryError, Question};
use crate::client::failure::Failure;
use crate::member::{CustomValues, ExternalValues};
use crate::model::labels::Labels;
use crate::model::query::{Kind, Pick, Query};
use crate::model::value::{CustomValue, ExternalValue, Merge, Reading, ValueContext};

impl Fleet {
    /// One value for each object name, in name order. Finding none is an error.
    pub async fn custom_values(
        &self,
        question: &Question,
    ) -> Result<Answer<Vec<CustomValue>>, QueryError> {
        let (query, mut troubles): (&Query, Troubles) = (&question.query, Troubles::default());
        let shares: Vec<Share<CustomValues>> = self.gather(question, &mut troubles).await;
        let policy = self.config().policy(query);
        let (delegation, mut proxies): (Option<Delegation>, Vec<CustomValue>) =
            (self.delegation(query), Vec::new());
        if let Some(delegation) = &delegation {
            proxies = Box::pin(self.proxy_values(delegation, question, &mut troubles)).await;
        }
        let mut values: Vec<&CustomValue> = Vec::new();
        for share in &shares {
            let is_hidden = |value: &CustomValue| {
                delegation.as_ref().is_some_and(|known| {
                    labels_of(query, share, value)
                        .is_some_and(|labels| known.hides(&value.name, &labels))
                })
            };
            values.extend(
                select(query, share, &mut troubles).into_iter().filter(|value| !is_hidden(value)),
            );
        }
        values.extend(&proxies);
        if !policy.allows_partial {
            troubles.require_whole()?;
        }
        // The sort is stable, so namesakes stay in member order.
        values.sort_by(|a, b| a.name.cmp(&b.name));
        let merge = |namesakes: &[&CustomValue]| {
            let reading = policy
                .merge_for(&namesakes[0].context)
                .apply(namesakes[0].reading, namesakes[1..].iter().map(|v| v.reading))?;
            Ok(CustomValue { reading, ..namesakes[0].clone() })
        };
        let merged = values
            .chunk_by(|a, b| a.name == b.name)
            .map(merge)
            .collect::<Result<Vec<_>, QueryError>>()?;
        troubles.into_found(Some(merged).filter(|merged| !merged.is_empty()))
    }

    /// The values of Admiralty's delegates, under their proxies' names.
    async fn proxy_values(
        &self,
        delegation: &Delegation,
        question: &Question,
        troubles: &mut Troubles,
    ) -> Vec<CustomValue> {
        let Some(asked) = delegation.delegates_question(question) else { return Vec::new() };
        let shares: Vec<Share<CustomValues>> = self.gather(&asked, troubles).await;
        let mut candidates = Vec::new();
        for share in &shares {
            for value in select(&asked.query, share, troubles) {
                match labels_of(&asked.query, share, value) {
                    Some(labels) => candidates.push((
                        &*share.member,
                        asked.query.namespace.as_deref().unwrap_or_default(),
                        labels,
                        value,
                    )),
                    None => {
                        let cause = "its delegate pods are not known yet, or its credentials lack the role in manifests/member";
                        troubles.add(
                            share.member.name(),
                            cause.to_owned(),
                            Effect::Incomplete,
                            true,
                        );
                    }
                }
            }
        }
        let rename = |(proxy, _, value): (&Proxy, _, &CustomValue)| {
            let context = ValueContext {
                uid: String::new(),
                resource_version: String::new(),
                ..(*value.context).clone()
            };
            CustomValue {
                name: proxy.name.as_str().into(),
                labels: None,
                context: context.into(),
                reading: value.reading,
            }
        };
        delegation.assign(candidates.into_iter()).into_iter().map(rename).collect()
    }

    /// One value for each set of labels. Finding none is an error.
    pub async fn external_values(
        &self,
        question: &Question,
    ) -> Result<Answer<Vec<ExternalValue>>, QueryError> {
        let mut troubles = Troubles::default();
        let shares: Vec<Share<ExternalValues>> = self.gather(question, &mut troubles).await;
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

/// A pod's labels. The index may have learnt them since the value was fetched.
fn labels_of(query: &Query, share: &Share<CustomValues>, value: &CustomValue) -> Option<Labels> {
    let namespace: Option<&str> = query.namespace.as_deref();
    let indexed = || {
        share
            .member
            .index_of(Kind::Pod)
            .if_live(namespace, |pods| pods.labels(namespace?, &value.name).cloned())?
    };
    value.labels.clone().or_else(indexed)
}

/// The values of one share that the query asks for, without those that are no number.
fn select<'a>(
    query: &'a Query,
    share: &'a Share<CustomValues>,
    troubles: &mut Troubles,
) -> Vec<&'a CustomValue> {
    troubles.add_gaps(share.member.name(), query, share.view.is_wider, &share.view.readings.gaps);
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
            Some(namespace),
            share.view.asked_at,
            Instant::now(),
            key,
        );
    }
    if selected.extract_if(.., |value| value.reading.value.is_adapter_nan()).count() > 0 {
        troubles.add(share.member.name(), Failure::NotANumber.summary(), Effect::Incomplete, true);
    }
    selected
}
