//! What a member's caches share with whatever reaches its cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use super::health::Health;
use super::rate_limiter::RateLimiter;
use crate::model::quota::{Pool, Quota};
use crate::model::rule::ReadingRule;
use crate::pacing::next_change;

/// The flags that apply to every member.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub max_age: Duration,
    pub max_stale: Duration,
    /// `None` unless it was given.
    pub max_hold: Option<Duration>,
    pub member_timeout: Duration,
    /// Requests a second to one member; zero or less lifts the limit.
    pub qps: f64,
    pub burst: u32,
}

impl Settings {
    pub fn under(self, rule: ReadingRule) -> Self {
        Self { max_age: rule.max_age.unwrap_or(self.max_age), ..self }
    }
}

/// What all members share.
#[derive(Debug, Default)]
pub struct Shared {
    pub cache_entries: AtomicUsize,
    pub cache_hits: AtomicU64,
    pub cache_misses: AtomicU64,
    pub memory: Pools,
    /// Notified when a member is reached or begins to fail, or has listed its objects or metrics.
    pub status_changed: Arc<Notify>,
}

impl Shared {
    /// Waits until `holds`, which has to depend on the members' status alone, or `until` then.
    pub async fn wait_for_status(&self, until: Instant, holds: impl Fn() -> bool) {
        loop {
            let changed = self.status_changed.notified();
            if holds() || Instant::now() >= until {
                return;
            }
            next_change(changed, until).await;
        }
    }
}

/// How `--memory-limit` is divided.
#[derive(Debug)]
pub struct Pools {
    /// Each member's index, readings and replies in flight.
    pub members: Arc<Pool>,
    /// The cache entries of each namespace's queries.
    pub queries: Arc<Pool>,
    /// The recent answers to each namespace's queries.
    pub history: Arc<Pool>,
    /// The last whole answers, from which each namespace's values are estimated.
    pub last_known: Arc<Pool>,
}

impl Pools {
    /// Where neither the flag nor a container gives a limit.
    pub const USUAL_LIMIT: usize = 1 << 30;

    pub fn new(limit: usize) -> Self {
        Self {
            // The largest shares fit the largest reply, and a hundred thousand entries.
            members: Pool::new(limit / 32 * 23, 256 << 20),
            queries: Pool::new(limit / 32 * 6, 96 << 20),
            history: Pool::new(limit / 32 * 2, usize::MAX),
            last_known: Pool::new(limit / 32, usize::MAX),
        }
    }
}

impl Default for Pools {
    fn default() -> Self {
        Self::new(Self::USUAL_LIMIT)
    }
}

pub struct Context {
    pub name: Arc<str>,
    pub settings: Settings,
    pub rate_limiter: RateLimiter,
    pub health: Health,
    pub quota: Arc<Quota>,
    pub shared: Arc<Shared>,
    span: Span,
    stop: CancellationToken,
}

impl Context {
    pub fn new(name: &str, settings: Settings, shared: &Arc<Shared>) -> Self {
        Self {
            name: name.into(),
            settings,
            rate_limiter: RateLimiter::new(settings.qps, settings.burst),
            health: Health::new(name, shared.status_changed.clone()),
            quota: shared.memory.members.open(),
            shared: shared.clone(),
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

    pub fn announce_status(&self) {
        self.shared.status_changed.notify_waiters();
    }

    /// Whether one more request of that namespace would wait too long for the rate limiter.
    pub fn is_crowded(&self, namespace: &str) -> bool {
        self.rate_limiter.is_crowded(namespace, self.settings.member_timeout)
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
        max_hold: None,
        member_timeout: Duration::from_secs(2),
        qps: 40.0,
        burst: 60,
    };
}
