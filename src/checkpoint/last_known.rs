//! What is remembered of one value. Times are in Unix milliseconds.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::model::labels::Labels;
use crate::model::quantity::Quantity;
use crate::model::query::{Pick, Query, Series};
use crate::model::selector::ClusterFilter;
use crate::model::value::{Nature, Reading};

/// A value that nobody asks for leaves after this long.
pub const LIFETIME: i64 = 3_600_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueKey {
    /// Whose share it uses. A query can collide only with those of its own namespace.
    pub namespace: String,
    pub hash: u64,
}

impl ValueKey {
    /// It is stored, so it must come out the same in every later release. `total` tells apart the
    /// totals that are made from one query.
    pub fn new(query: &Query, clusters: &ClusterFilter, total: &str) -> Self {
        let series: String = match &query.series {
            Series::Usage(kind) => format!("usage\0{}", kind.resource()),
            Series::Custom { resource, metric, selector } => {
                format!("custom\0{resource}\0{metric}\0{selector}")
            }
            Series::External { metric } => format!("external\0{metric}"),
        };
        let text: String = match &query.pick {
            Pick::All => format!("{series}\0{clusters}\0{total}"),
            Pick::Matching(selector) => {
                format!("{series}\0{clusters}\0{total}\0labels\0{selector}")
            }
            Pick::Named(name) => format!("{series}\0{clusters}\0{total}\0name\0{name}"),
        };
        let first: Option<[u8; 8]> =
            digest(&SHA256, text.as_bytes()).as_ref().first_chunk().copied();
        Self { namespace: query.party().to_owned(), hash: first.map_or(0, u64::from_be_bytes) }
    }
}

#[derive(Clone, Debug, Default)]
pub struct LastKnown {
    /// When no member was last unknown.
    pub whole_at: i64,
    pub asked_at: i64,
    /// Of the answer then.
    pub parts: Vec<MemberPart>,
    /// Only for a total: how many pods each member ran then.
    pub pod_counts: Vec<(Arc<str>, u32)>,
    /// Only for a custom metric.
    pub object: Option<ObjectKind>,
    pub nature: Nature,
    pub unknown_since: Vec<(Arc<str>, i64)>,
    /// Only for a total.
    pub pods: Option<PodRecord>,
}

/// One member's reading of one series.
#[derive(Clone, Debug)]
pub struct MemberPart {
    pub member: Arc<str>,
    /// An external series' labels, or an object's `name`. A total has none.
    pub series: Labels,
    pub reading: Reading,
}

/// What an answer needs to name its objects when no member can be read.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectKind {
    pub kind: String,
    pub api_version: String,
}

/// A total's latest answer, whole or not, as far as it came from members that could be read.
#[derive(Clone, Debug, Default)]
pub struct PodRecord {
    pub sums: Vec<(Arc<str>, Quantity)>,
    /// The largest value of one pod.
    pub busiest: Quantity,
    /// Whether every pod that was past its start had a sample, or had had one.
    pub is_all_sampled: bool,
    /// Sorted. They are too many to be stored, so another replica's record has none.
    pub known: Option<Vec<KnownPod>>,
}

#[derive(Clone, Copy, Debug)]
pub struct KnownPod {
    pub id: u32,
    /// Whether it has had a sample since it last turned Ready.
    pub had_sample: bool,
    /// Since when it does not count, in Unix seconds; `None` while it does.
    pub uncounted_since: Option<u32>,
}

impl LastKnown {
    /// A replica that has only been estimating does not replace a later whole answer.
    pub fn is_newer_than(&self, other: &Self) -> bool {
        (self.whole_at, self.asked_at) > (other.whole_at, other.asked_at)
    }

    pub fn has_part_of(&self, member: &str) -> bool {
        self.parts.iter().any(|part| *part.member == *member)
    }

    pub fn since(&self, member: &str) -> Option<i64> {
        self.unknown_since.iter().find(|(name, _)| **name == *member).map(|(_, since)| *since)
    }

    /// Roughly the bytes held, with its place in the table.
    pub fn weight(&self) -> usize {
        let parts = self.parts.iter().map(|it| size_of_val(it) + it.series.weight());
        let object = self.object.iter().map(|it| it.kind.len() + it.api_version.len());
        let pods = self
            .pods
            .iter()
            .map(|it| size_of_val(&it.sums[..]) + it.known.as_deref().map_or(0, size_of_val));
        2 * size_of::<Self>()
            + size_of_val(&self.pod_counts[..])
            + size_of_val(&self.unknown_since[..])
            + parts.chain(object).chain(pods).sum::<usize>()
    }
}
