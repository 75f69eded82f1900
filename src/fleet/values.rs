//! Merges the members' custom and external metrics.

use std::collections::BTreeMap;

use super::config::Policy;
use super::shares::{Answer, QueryError, Share, Shares};
use super::verdict::Verdict;
use crate::model::labels::Labels;
use crate::model::query::Query;
use crate::model::value::{CustomValue, ExternalValue, Merge, Reading};

/// One value for each object name, in name order. Finding none is an error.
pub fn merge_custom(
    query: &Query,
    shares: Shares,
    policy: &Policy,
) -> Result<Answer<Vec<CustomValue>>, QueryError> {
    if query.kind().is_none() && !policy.allows_partial {
        shares.require_whole(|_| false)?;
    }
    let mut values: Vec<&CustomValue> = Vec::new();
    for (_, view) in shares.views() {
        values.extend(view.rows.iter().map(|row| &view.readings.custom[*row as usize]));
    }
    // The sort is stable, so namesakes stay in member order.
    values.sort_by(|a, b| a.name.cmp(&b.name));
    let merge = |namesakes: &[&CustomValue]| {
        let reading: Reading = policy
            .merge_for(&namesakes[0].context)
            .apply(namesakes[0].reading, namesakes[1..].iter().map(|value| value.reading))?;
        Ok(CustomValue { reading, ..namesakes[0].clone() })
    };
    let merged: Vec<CustomValue> =
        values.chunk_by(|a, b| a.name == b.name).map(merge).collect::<Result<_, QueryError>>()?;
    shares.into_found(Some(merged).filter(|merged| !merged.is_empty()))
}

/// One value for each set of labels. Finding none is an error.
pub fn merge_external(
    shares: Shares,
    policy: &Policy,
) -> Result<Answer<Vec<ExternalValue>>, QueryError> {
    let mut series: BTreeMap<(String, &Labels), (&ExternalValue, Vec<Reading>)> = BTreeMap::new();
    for (_, view) in shares.views() {
        // An autoscaler adds up a member's items, also those that it cannot tell apart.
        let mut own: BTreeMap<(String, &Labels), (&ExternalValue, Reading)> = BTreeMap::new();
        for value in &view.readings.external {
            let key = (value.metric.to_ascii_lowercase(), &value.labels);
            let earlier: Option<Reading> = own.get(&key).map(|(_, reading)| *reading);
            own.insert(key, (value, Merge::Sum.apply(value.reading, earlier)?));
        }
        for (key, (value, reading)) in own {
            series.entry(key).or_insert((value, Vec::new())).1.push(reading);
        }
    }
    let is_read_elsewhere = |share: &Share| {
        let Verdict::Missing(_, last) = &share.verdict else { return false };
        let mut gave = last.iter().flat_map(|view| &view.readings.external);
        !series.is_empty()
            && gave.all(|value| {
                series.contains_key(&(value.metric.to_ascii_lowercase(), &value.labels))
            })
    };
    if !policy.allows_partial {
        shares.require_whole(|share| policy.is_shared_source() && is_read_elsewhere(share))?;
    }
    let merge = |(first, readings): (&ExternalValue, Vec<Reading>)| {
        let reading: Reading = policy.merge.apply(readings[0], readings[1..].iter().copied())?;
        Ok(ExternalValue { reading, ..first.clone() })
    };
    let merged = series.into_values().map(merge).collect::<Result<Vec<_>, QueryError>>()?;
    shares.into_found(Some(merged).filter(|merged| !merged.is_empty()))
}
