//! The checkpoint as it is stored: JSON in gzip. Every later release has to read this version.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::sync::Arc;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use super::last_known::{LIFETIME, LastKnown, MemberPart, ObjectKind, PodRecord, ValueKey};
use crate::model::failure::Failure;
use crate::model::labels::{Labels, is_label_value};
use crate::model::quantity::Quantity;
use crate::model::value::{Nature, Reading};

pub const VERSION: u32 = 1;
/// In base64 this is just under the 1 MiB of a ConfigMap.
const MAX_STORED_BYTES: usize = 750 << 10;
const MAX_JSON_BYTES: usize = 8 << 20;

/// The members that have been Ready, each with the namespaces of its pods where those are known.
pub type SeenMembers = BTreeMap<String, Option<BTreeSet<String>>>;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub members: SeenMembers,
    pub values: BTreeMap<ValueKey, Arc<LastKnown>>,
}

#[derive(Deserialize, Serialize)]
struct StoredSnapshot<V> {
    members: SeenMembers,
    /// By namespace, and by the query's hash in hexadecimal.
    values: BTreeMap<String, BTreeMap<String, V>>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct StoredValue {
    whole_at: i64,
    asked_at: i64,
    /// A member, its series, and its reading as a quantity.
    parts: Vec<(Arc<str>, Labels, String)>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pod_counts: BTreeMap<Arc<str>, u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    object: Option<ObjectKind>,
    #[serde(default, skip_serializing_if = "Nature::is_plain")]
    nature: Nature,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    unknown_since: BTreeMap<Arc<str>, i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pods: Option<StoredPods>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct StoredPods {
    sums: BTreeMap<Arc<str>, String>,
    busiest: String,
    all_sampled: bool,
}

impl From<&LastKnown> for StoredValue {
    fn from(last: &LastKnown) -> Self {
        let part =
            |it: &MemberPart| (it.member.clone(), it.series.clone(), it.reading.value.to_string());
        Self {
            whole_at: last.whole_at,
            asked_at: last.asked_at,
            parts: last.parts.iter().map(part).collect(),
            pod_counts: last.pod_counts.iter().cloned().collect(),
            object: last.object.clone(),
            nature: last.nature,
            unknown_since: last.unknown_since.iter().cloned().collect(),
            pods: last.pods.as_ref().map(|pods| StoredPods {
                sums: pods
                    .sums
                    .iter()
                    .map(|(member, sum)| (member.clone(), sum.to_string()))
                    .collect(),
                busiest: pods.busiest.to_string(),
                all_sampled: pods.is_all_sampled,
            }),
        }
    }
}

impl StoredValue {
    fn read(self, now: i64) -> Result<LastKnown, Failure> {
        // A replica whose clock is ahead must not win for good.
        let time = |at: i64| at.clamp(0, now);
        let quantity = |text: &str| text.parse::<Quantity>().map_err(Failure::invalid);
        let part = |(member, series, value): (Arc<str>, Labels, String)| {
            let timestamp: Option<i64> = Some(time(self.whole_at) / 1_000);
            let reading = Reading { value: quantity(&value)?, timestamp, window_seconds: None };
            match is_label_value(&member) {
                true => Ok(MemberPart { member, series, reading }),
                false => Err(Failure::invalid("a member's name is not valid")),
            }
        };
        let pods = |StoredPods { sums, busiest, all_sampled }| {
            let sums = sums.into_iter().map(|(member, sum)| Ok((member, quantity(&sum)?)));
            let (sums, busiest) = (sums.collect::<Result<_, Failure>>()?, quantity(&busiest)?);
            Ok::<_, Failure>(PodRecord { sums, busiest, is_all_sampled: all_sampled, known: None })
        };
        Ok(LastKnown {
            whole_at: time(self.whole_at),
            asked_at: time(self.asked_at),
            parts: self.parts.into_iter().map(part).collect::<Result<_, _>>()?,
            pod_counts: self.pod_counts.into_iter().collect(),
            object: self.object,
            nature: self.nature,
            unknown_since: self.unknown_since.into_iter().map(|(it, at)| (it, time(at))).collect(),
            pods: self.pods.map(pods).transpose()?,
        })
    }
}

impl Snapshot {
    /// `now` is in Unix milliseconds.
    pub fn decode(stored: &[u8], now: i64) -> Result<Self, Failure> {
        let mut json: Vec<u8> = Vec::new();
        let mut reader = GzDecoder::new(stored).take(MAX_JSON_BYTES as u64);
        reader.read_to_end(&mut json).map_err(Failure::invalid)?;
        Self::from_json(&json, now)
    }

    pub fn from_json(json: &[u8], now: i64) -> Result<Self, Failure> {
        let StoredSnapshot::<StoredValue> { members, values } =
            serde_json::from_slice(json).map_err(Failure::invalid_json)?;
        let mut snapshot = Self { members, values: BTreeMap::new() };
        for (namespace, own) in values {
            for (hash, value) in own {
                let hash: u64 = u64::from_str_radix(&hash, 16).map_err(Failure::invalid)?;
                let key = ValueKey { namespace: namespace.clone(), hash };
                snapshot.values.insert(key, Arc::new(value.read(now)?));
            }
        }
        snapshot.values.retain(|_, value| now - value.asked_at < LIFETIME);
        Ok(snapshot)
    }

    /// Leaves out what does not fit, from the namespaces that have most, and returns the rest.
    pub fn encode(&mut self) -> std::io::Result<Vec<u8>> {
        let mut room: usize = MAX_JSON_BYTES / 8 * 7;
        loop {
            let json: Vec<u8> = self.trim_to(room)?;
            let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
            encoder.write_all(&json)?;
            let stored: Vec<u8> = encoder.finish()?;
            match room {
                _ if stored.len() <= MAX_STORED_BYTES && json.len() <= MAX_JSON_BYTES => {
                    return Ok(stored);
                }
                0 => return Err(std::io::ErrorKind::FileTooLarge.into()),
                _ => room = room.min(json.len()) / 4 * 3,
            }
        }
    }

    fn trim_to(&mut self, room: usize) -> serde_json::Result<Vec<u8>> {
        let weigh = |names: &BTreeSet<String>| names.iter().map(|it| it.len() + 3).sum::<usize>();
        let mut lists: Vec<&mut Option<BTreeSet<String>>> = self.members.values_mut().collect();
        lists.sort_by_cached_key(|list| list.as_ref().map(weigh));
        let mut used: usize = 0;
        for list in lists {
            list.take_if(|names| used + weigh(names) > room / 4);
            used += list.as_ref().map_or(0, weigh);
        }
        // Each value has a place in its namespace's line, by the bytes of those asked for more lately.
        let mut values: Vec<(&ValueKey, &Arc<LastKnown>)> = self.values.iter().collect();
        values.sort_by_key(|(key, value)| (&key.namespace, -value.asked_at / 300_000));
        let mut places: Vec<(usize, &ValueKey, Box<serde_json::value::RawValue>)> = Vec::new();
        let size = |key: &ValueKey, json: &str| key.namespace.len() + json.len() + 24;
        for (key, value) in values {
            let json = serde_json::value::to_raw_value(&StoredValue::from(&**value))?;
            let ahead =
                places.last().filter(|it| it.1.namespace == key.namespace).map_or(0, |it| it.0);
            places.push((ahead + size(key, json.get()), key, json));
        }
        places.sort_by_key(|(place, ..)| *place);
        let mut stored = StoredSnapshot { members: self.members.clone(), values: BTreeMap::new() };
        let mut left_out: Vec<ValueKey> = Vec::new();
        for (_, key, json) in places {
            used += size(key, json.get());
            match used <= room {
                true => {
                    _ = stored
                        .values
                        .entry(key.namespace.clone())
                        .or_default()
                        .insert(format!("{:x}", key.hash), json)
                }
                false => left_out.push(key.clone()),
            }
        }
        left_out.iter().for_each(|key| _ = self.values.remove(key));
        serde_json::to_vec(&stored)
    }

    /// Of two records of one value, the newer stays.
    pub fn add_values(&mut self, other: &Self) {
        for (key, theirs) in &other.values {
            if self.values.get(key).is_none_or(|own| theirs.is_newer_than(own)) {
                self.values.insert(key.clone(), theirs.clone());
            }
        }
    }

    /// Whether it has anything that `stored` lacks.
    pub fn is_newer_than(&self, stored: &Self) -> bool {
        let is_newer = |(key, own): (&ValueKey, &Arc<LastKnown>)| {
            stored.values.get(key).is_none_or(|old| own.is_newer_than(old))
        };
        self.members != stored.members || self.values.iter().any(is_newer)
    }

    /// Whether a number has moved by more than a tenth, or anything else has changed that matters.
    pub fn differs_much_from(&self, stored: &Self) -> bool {
        let is_near = |a: Quantity, b: Quantity| {
            a.nanos().abs_diff(b.nanos()) <= b.nanos().unsigned_abs() / 10
        };
        let is_alike = |own: &LastKnown, old: &LastKnown| {
            let mut parts = own.parts.iter().zip(&old.parts);
            let mut sums =
                own.pods.iter().zip(&old.pods).flat_map(|(a, b)| a.sums.iter().zip(&b.sums));
            // One that is still asked for must not expire in the other replicas.
            own.asked_at - old.asked_at < LIFETIME / 2
                && (own.parts.len(), &own.unknown_since) == (old.parts.len(), &old.unknown_since)
                && parts.all(|(a, b)| {
                    (&a.member, &a.series) == (&b.member, &b.series)
                        && is_near(a.reading.value, b.reading.value)
                })
                && sums.all(|(a, b)| is_near(a.1, b.1))
        };
        self.members != stored.members
            || self
                .values
                .iter()
                .any(|(key, own)| !stored.values.get(key).is_some_and(|old| is_alike(own, old)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::query::{Kind, Pick, Query, Series};

    const NOW: i64 = 1_800_000_000_000;
    const RELEASED: &str = include_str!("../../tests/released/checkpoint-1.json");

    fn value(random: &mut fastrand::Rng) -> Arc<LastKnown> {
        let part = |member: &str| {
            let value = Quantity::from_nanos(random.i128(0..1 << 60));
            let reading = Reading { value, timestamp: None, window_seconds: None };
            MemberPart { member: member.into(), series: Labels::default(), reading }
        };
        Arc::new(LastKnown {
            whole_at: NOW,
            asked_at: NOW,
            parts: ["a", "b", "c"].map(part).into(),
            ..Default::default()
        })
    }

    #[test]
    fn the_first_version_is_read_whole_and_found_by_its_queries() {
        let mut snapshot = Snapshot::from_json(RELEASED.as_bytes(), NOW).unwrap();
        let mut written = String::new();
        GzDecoder::new(&snapshot.encode().unwrap()[..]).read_to_string(&mut written).unwrap();
        let [written, released] =
            [&written, RELEASED].map(|it| it.parse::<serde_json::Value>().unwrap());
        assert_eq!(written, released);
        let mut selector: crate::model::selector::Selector =
            "tier!=x,app=web,fleet-metrics/cluster in (b,a)".parse().unwrap();
        let clusters = selector.take_cluster_filter();
        let hits = Series::Custom {
            resource: "services".into(),
            metric: "hits".into(),
            selector: selector.clone(),
        };
        for (series, pick, total, first) in [
            (
                Series::Usage(Kind::Pod),
                Pick::Matching(selector),
                "fleet-total:memory\0app\0",
                "60Mi",
            ),
            (hits, Pick::Named("web".into()), "", "1500m"),
            (Series::External { metric: "jobs".into() }, Pick::All, "", "100"),
        ] {
            let key = ValueKey::new(
                &Query { series, namespace: Some("shop".into()), pick },
                &clusters,
                total,
            );
            let found = snapshot.values.get(&key).map(|it| it.parts[0].reading.value.to_string());
            assert_eq!(found.as_deref(), Some(first), "{:x}", key.hash);
        }
    }

    #[test]
    fn a_namespace_with_endless_values_crowds_out_no_other() {
        let (mut snapshot, mut random) = (Snapshot::default(), fastrand::Rng::with_seed(23));
        for (namespace, count) in [("flood", 20_000), ("large", 3_000), ("small", 2)] {
            for _ in 0..count {
                let key = ValueKey { namespace: namespace.to_owned(), hash: random.u64(..) };
                snapshot.values.insert(key, value(&mut random));
            }
        }
        let stored: Vec<u8> = snapshot.encode().unwrap();
        let read = Snapshot::decode(&stored, NOW).unwrap();
        let count = |name: &str| read.values.keys().filter(|key| key.namespace == name).count();
        assert!(stored.len() <= MAX_STORED_BYTES && (3_000..20_000).contains(&count("flood")));
        assert_eq!([count("large"), count("small")], [3_000, 2]);
        assert!(!snapshot.is_newer_than(&read) && !snapshot.differs_much_from(&read));
    }

    #[test]
    fn only_a_change_of_more_than_a_tenth_is_worth_writing() {
        let stored = Snapshot::from_json(RELEASED.as_bytes(), NOW).unwrap();
        for (from, to, is_worth) in [
            (r#""100""#, r#""110""#, false),
            (r#""100""#, r#""111""#, true),
            (r#""100""#, r#""89""#, true),
            ("orders", "others", true),
            (r#""lab""#, r#""dev""#, true),
        ] {
            let changed = Snapshot::from_json(RELEASED.replace(from, to).as_bytes(), NOW).unwrap();
            assert_eq!(changed.differs_much_from(&stored), is_worth, "{to}");
        }
        assert!(
            Snapshot::from_json(RELEASED.as_bytes(), NOW + LIFETIME).unwrap().values.is_empty()
        );
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn damage_is_refused_or_can_be_written_back(at in 0..RELEASED.len(), length in 0..20_usize, text in "[-0-9e\"a{}\\[\\],]{0,22}") {
            let damaged = [&RELEASED[..at], &text, RELEASED.get(at + length..).unwrap_or_default()].concat();
            if let Ok(mut read) = Snapshot::from_json(damaged.as_bytes(), NOW) {
                let again = Snapshot::decode(&read.encode().unwrap(), NOW).unwrap();
                prop_assert!(!read.is_newer_than(&again));
            }
            prop_assert!(Snapshot::decode(damaged.as_bytes(), NOW).is_err());
        }
    }
}
