//! What a member's caches share with whatever reaches its cluster.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use super::budget::Budget;
use super::health::Health;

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

pub struct Context {
    pub name: Arc<str>,
    pub settings: Settings,
    pub budget: Budget,
    pub health: Health,
    span: Span,
    stop: CancellationToken,
}

impl Context {
    pub fn new(name: &str, settings: Settings) -> Self {
        Self {
            name: name.into(),
            settings,
            budget: Budget::new(settings.qps, settings.burst),
            health: Health::new(name),
            // At this level the span shows in every line that is logged at all.
            span: tracing::error_span!(parent: None, "member", name),
            stop: CancellationToken::new(),
        }
    }

    /// Runs `task` in the member's span, until the member stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = self.stop.clone().run_until_cancelled_owned(task);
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
