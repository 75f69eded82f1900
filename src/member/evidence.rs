//! What is known of one member's share of one query, before it is judged.

use std::sync::Arc;

use tokio::time::Instant;

use crate::model::failure::Failure;
use crate::model::readings::{Gap, Readings};

/// The part of some cached readings that a query asks for.
#[derive(Clone, Debug)]
pub struct View {
    pub readings: Arc<Readings>,
    pub rows: Vec<u32>,
    pub gaps: Vec<Gap>,
    /// When the request that brought them was sent.
    pub sent_at: Instant,
}

/// What came of asking.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// Its live index has no object that the query picks, so it was not asked.
    RuledOut,
    /// Readings within `--max-age`.
    Fresh(View),
    /// It says that the series is not its own.
    NoSeries,
    /// It has no source for this API.
    Unserved,
    Failed(Failure),
    /// It has not been reached since it became a member.
    Unreached(Failure),
}

/// The member's latest answer was "no such series".
#[derive(Clone, Copy, Debug)]
pub struct Denial {
    /// When it was last asked and said so.
    pub sent_at: Instant,
    /// Whether its source has offered any metric since it began to say so.
    pub is_credible: bool,
}

/// What the cache remembers of earlier answers.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// The last readings, of any age.
    pub last: Option<View>,
    pub denial: Option<Denial>,
}

#[derive(Clone, Debug)]
pub struct Evidence {
    pub outcome: Outcome,
    /// Filled in only where the outcome has no readings.
    pub memory: Memory,
    /// For pods and nodes: whether its index knows any that the query picks. For other things:
    /// whether it runs pods in the query's namespace, or may. `None` where that cannot be said.
    pub has_objects: Option<bool>,
}
