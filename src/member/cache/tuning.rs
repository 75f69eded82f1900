//! Every constant of the cache, with its reason. `docs/architecture.md` has what each heuristic is for.

use std::time::Duration;

// The forecast of the next ask.

/// Asks this close together count as one, like an autoscaler's for CPU and then for memory.
pub const SAME_ASK: Duration = Duration::from_secs(1);
/// A longer gap between two asks is a new start and not a period.
pub const LONGEST_PERIOD: Duration = Duration::from_secs(150);
/// How long past its expected time an ask is still prepared for: one period of an autoscaler.
pub const GRACE: Duration = Duration::from_secs(15);
/// However small `--max-age` is, refreshes ahead of time come no faster than this.
pub const SHORTEST_REFRESH: Duration = Duration::from_millis(100);

// Widening.

/// How long an ask counts as demand: a few periods of an autoscaler.
pub const DEMAND_MEMORY: Duration = Duration::from_secs(70);
/// A request costs a member about as much as this many objects in a reply.
pub const REQUEST_PRICE: usize = 10;
/// Its price while queries are queueing for the member's rate limiter, when a request costs an answer.
pub const SCARCE_REQUEST_PRICE: usize = 1_000;
/// A query waits this fraction of `--member-timeout` for a batch, and then sends its own.
pub const BATCH_WAIT_DIVISOR: u32 = 8;
/// A batch that brings nothing is tried ever less often, down to this.
pub const LONGEST_BATCH_PAUSE: Duration = Duration::from_secs(60);

// Failures.

/// A failing query, or an API that is down as a whole, gets one request in this time.
pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// This many queries failing in a row mean that the API is down. One or two may be broken alone.
pub const FAILURE_THRESHOLD: u32 = 3;
/// How long a failure is believed without fresh evidence. It outlasts one hung request.
pub const FAILURE_MEMORY: Duration = Duration::from_secs(20);
/// The time that a member may take for each pod before a list of all of them begins to arrive.
pub const PATIENCE_PER_POD: Duration = Duration::from_micros(250);

// Bounds.

/// How long after the last ask a member is remembered to have given a merged value. It outlasts
/// any pause of an autoscaler's controller, such as a change of leader.
pub const SERIES_MEMORY: Duration = Duration::from_secs(15 * 60);
/// What an entry takes besides its query and its readings: the slot, its task and its place.
pub const ENTRY_BYTES: usize = 900;
/// A cache this small is never trimmed, so that a flood elsewhere cannot empty it.
pub const PROTECTED_ENTRIES: usize = 16;
/// The most narrower queries that one entry counts. Far fewer make any batch pay.
pub const MAX_DEMANDS: usize = 20_000;
