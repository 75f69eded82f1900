//! What came of asking one member's cache.

use std::sync::Arc;

use tokio::time::Instant;

use crate::model::failure::Failure;
use crate::model::readings::{MissingSample, Readings};

/// The part of some cached readings that a query asks for.
#[derive(Clone, Debug)]
pub struct Samples {
    pub readings: Arc<Readings>,
    pub rows: Vec<u32>,
    pub missing: Vec<MissingSample>,
    /// When the request that brought them was sent.
    pub sent_at: Instant,
}

impl Samples {
    pub fn none() -> Self {
        let (readings, rows, missing) = Default::default();
        Self { readings, rows, missing, sent_at: Instant::now() }
    }
}

#[derive(Clone, Debug)]
pub enum Outcome {
    /// Within `--max-age`.
    Fresh(Samples),
    /// It says that the series is not its own.
    NoSeries(Earlier),
    /// It has no source for this API.
    Unserved(Earlier),
    Failed(Failure, Earlier),
    /// It has not been reached since it became a member.
    Unreached(Failure),
}

/// What the cache remembers of earlier answers.
#[derive(Clone, Debug, Default)]
pub struct Earlier {
    /// The last samples, of any age.
    pub last: Option<Samples>,
    pub denial: Option<Denial>,
}

/// The member's latest answer was "no such series".
#[derive(Clone, Copy, Debug)]
pub struct Denial {
    /// When it was last asked and said so.
    pub sent_at: Instant,
    /// Whether its source has offered any metric since it began to say so.
    pub is_credible: bool,
}
