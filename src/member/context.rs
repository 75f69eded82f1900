//! What a member's caches share with whatever reaches its cluster.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use super::budget::Budget;
use super::health::Health;
use crate::model::memory::{Account, Ledger};

/// The flags that apply to every member.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub max_age: Duration,
    pub max_stale: Duration,
    pub max_hold: Duration,
    pub member_timeout: Duration,
    /// Requests a second to one member; zero or less lifts the limit.
    pub qps: f64,
    pub burst: u32,
}

/// How `--memory-limit` is divided.
#[derive(Debug)]
pub struct Allotment {
    /// Each member's index, readings and replies in flight.
    pub members: Arc<Ledger>,
    /// The cache entries of each namespace's queries.
    pub queries: Arc<Ledger>,
    /// The bytes for the queries' recent answers.
    pub journal: usize,
}

impl Allotment {
    /// Where neither the flag nor a container gives a limit.
    pub const USUAL_LIMIT: usize = 1 << 30;

    pub fn new(limit: usize) -> Self {
        Self {
            // The largest shares fit the largest reply, and a hundred thousand entries.
            members: Ledger::new(limit / 16 * 12, 256 << 20),
            queries: Ledger::new(limit / 16 * 3, 96 << 20),
            journal: limit / 16,
        }
    }
}

impl Default for Allotment {
    fn default() -> Self {
        Self::new(Self::USUAL_LIMIT)
    }
}

pub struct Context {
    pub name: Arc<str>,
    pub settings: Settings,
    pub budget: Budget,
    pub health: Health,
    pub account: Arc<Account>,
    span: Span,
    stop: CancellationToken,
}

impl Context {
    pub fn new(name: &str, settings: Settings, memory: &Allotment) -> Self {
        Self {
            name: name.into(),
            settings,
            budget: Budget::new(settings.qps, settings.burst),
            health: Health::new(name),
            account: memory.members.open(),
            // At this level the span shows in every line that is logged at all.
            span: tracing::error_span!(parent: None, "member", name),
            stop: CancellationToken::new(),
        }
    }

    /// Runs `task` in the member's span, until the member stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Boxed, since the wrapper would hold it twice.
        let task = self.stop.clone().run_until_cancelled_owned(Box::pin(task));
        tokio::spawn(task.instrument(self.span.clone()));
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }
}

#[cfg(test)]
impl Settings {
    /// The flags' defaults.
    pub const USUAL: Self = Self {
        max_age: Duration::from_secs(10),
        max_stale: Duration::from_secs(60),
        max_hold: Duration::from_secs(900),
        member_timeout: Duration::from_secs(2),
        qps: 40.0,
        burst: 60,
    };
}
