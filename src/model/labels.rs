//! A compact label set, shared between the objects that carry it.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One allocation, and cheap to clone.
#[derive(Clone, Debug, Default, Eq, PartialOrd, Ord)]
pub struct Labels {
    /// Keys and values in key order, each ended by a NUL.
    packed: Arc<str>,
    /// The [`pair_bits`] of every label. With them most selectors are turned down without a visit
    /// to `packed`, which would usually miss the processor's cache.
    bits: u64,
}

impl PartialEq for Labels {
    fn eq(&self, other: &Self) -> bool {
        self.is_shared_with(other) || self.bits == other.bits && self.packed == other.packed
    }
}

impl Hash for Labels {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.packed.hash(state);
    }
}

/// Two of 64 bits, chosen by a hash of one label.
pub fn pair_bits(key: &str, value: &str) -> u64 {
    let hash: u64 = foldhash::quality::FixedState::default().hash_one((key, value));
    1 << (hash % 64) | 1 << (hash / 64 % 64)
}

impl Labels {
    /// `None` if a key or value holds a NUL, which no Kubernetes label can.
    pub fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Option<Self> {
        let mut sorted: Vec<(&str, &str)> = pairs.into_iter().collect();
        sorted.sort_by_key(|(key, _)| *key);
        let mut packed = String::with_capacity(
            sorted.iter().map(|(key, value)| key.len() + value.len() + 2).sum(),
        );
        let (mut bits, mut separators): (u64, usize) = (0, 0);
        // Of two values for one key, the later counts.
        for (key, value) in sorted.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last) {
            packed.extend([*key, "\0", *value, "\0"]);
            (bits, separators) = (bits | pair_bits(key, value), separators + 2);
        }
        if packed.bytes().filter(|byte| *byte == 0).count() != separators {
            return None;
        }
        Some(Self { packed: packed.into(), bits })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut rest: &str = &self.packed;
        // Labels are short, so a plain scan beats the setup of a vectorised search.
        let mut next_part = move || {
            let end: usize = rest.bytes().position(|byte| byte == 0)?;
            let part: &str = &rest[..end];
            rest = &rest[end + 1..];
            Some(part)
        };
        std::iter::from_fn(move || Some((next_part()?, next_part()?)))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(candidate, _)| *candidate == key).map(|(_, value)| value)
    }

    pub fn without(&self, is_dropped: impl Fn(&str) -> bool) -> Self {
        if !self.iter().any(|(key, _)| is_dropped(key)) {
            return self.clone();
        }
        Self::new(self.iter().filter(|(key, _)| !is_dropped(key))).unwrap_or_default()
    }

    /// False only if it lacks one of the labels that `bits` was made from.
    pub fn may_have(&self, bits: u64) -> bool {
        self.bits & bits == bits
    }

    pub fn is_empty(&self) -> bool {
        self.bits == 0
    }

    pub fn weight(&self) -> usize {
        self.packed.len() + 40
    }

    /// Whether both are the same allocation: a quick "yes" for neighbours in a list.
    pub fn is_shared_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.packed, &other.packed)
    }
}

/// A JSON string that is borrowed from the input unless it holds an escape.
#[derive(Debug, Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Borrowed<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LabelsVisitor)
    }
}

/// Reads a map, or `null`.
struct LabelsVisitor;

impl<'de> Visitor<'de> for LabelsVisitor {
    type Value = Labels;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("labels")
    }

    fn visit_unit<E: Error>(self) -> Result<Labels, E> {
        Ok(Labels::default())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Labels, M::Error> {
        let mut pairs: Vec<(Borrowed<'de>, Borrowed<'de>)> = Vec::new();
        while let Some(pair) = map.next_entry()? {
            pairs.push(pair);
        }
        Labels::new(pairs.iter().map(|(key, value)| (&*key.0, &*value.0)))
            .ok_or_else(|| M::Error::custom("a label holds a NUL"))
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// Whether `text` may be a label's value.
pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_label_name(text)
}

/// Whether `text` may be a label's key: a name, with an optional DNS prefix.
pub fn is_label_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && is_label_name(name),
        None => is_label_name(text),
    }
}

pub fn is_dns_subdomain(text: &str) -> bool {
    let is_inner = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    text.len() <= 253
        && text.split('.').all(|part| has_alphanumeric_ends(part) && part.bytes().all(is_inner))
}

fn is_label_name(text: &str) -> bool {
    let is_inner = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    text.len() <= 63 && has_alphanumeric_ends(text) && text.bytes().all(is_inner)
}

fn has_alphanumeric_ends(text: &str) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.starts_with(is_alphanumeric) && text.ends_with(is_alphanumeric)
}
