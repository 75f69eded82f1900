//! When to try again after a failure, how fast to go, and what to do about slow work.

use std::time::Duration;

use tokio::time::Instant;

/// The time of day.
#[cfg(not(test))]
pub fn now() -> jiff::Timestamp {
    jiff::Timestamp::now()
}

/// In tests it follows tokio's clock, from when this thread last called [`restart_clock`].
#[cfg(test)]
pub fn now() -> jiff::Timestamp {
    jiff::Timestamp::constant(1_800_000_000, 0) + CLOCK_START.get().elapsed()
}

#[cfg(test)]
thread_local!(static CLOCK_START: std::cell::Cell<Instant> = Instant::now().into());

#[cfg(test)]
pub fn restart_clock() {
    CLOCK_START.set(Instant::now());
}

/// A random duration between `low` and `high` times `base`, so that work spreads out.
pub fn jittered(base: Duration, low: f64, high: f64) -> Duration {
    base.mul_f64(low + fastrand::f64() * (high - low))
}

/// The pause after `failures` failures in a row: half a second, doubling up to `longest`.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    let doubled: Duration = Duration::from_millis(250) * (1 << failures.clamp(1, 10));
    jittered(doubled.min(longest), 0.75, 1.0)
}

/// Runs `work` to its end, and calls `on_slow` once it has taken longer than `patience`.
pub fn if_slow<T>(
    work: impl Future<Output = T>,
    patience: Duration,
    on_slow: impl FnOnce(),
) -> impl Future<Output = T> {
    // Otherwise each member's tasks would keep room for it twice, for as long as they live.
    let mut work = Box::pin(work);
    async move {
        match tokio::time::timeout(patience, &mut work).await {
            Ok(output) => output,
            Err(_) => {
                on_slow();
                work.await
            }
        }
    }
}

/// Waits for `change`, at most `until` then. A loop around this cannot keep its thread from other
/// tasks, even if a change is always there.
pub async fn next_change(change: impl Future, until: Instant) {
    let _ = tokio::time::timeout_at(until, tokio::task::coop::cooperative(change)).await;
}

/// Runs `work`; if it `is_long`, on a thread where it holds up no request.
pub async fn aside<T: Send + 'static>(
    is_long: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, tokio::task::JoinError> {
    if is_long { tokio::task::spawn_blocking(work).await } else { Ok(work()) }
}

/// A token bucket.
#[derive(Debug)]
pub struct Bucket {
    /// Tokens a second.
    rate: f64,
    size: f64,
    tokens: f64,
    counted_at: Instant,
}

impl Bucket {
    pub fn full(rate: f64, size: f64) -> Self {
        Self { rate, size, tokens: size, counted_at: Instant::now() }
    }

    /// An error says how long it is until the next token.
    pub fn take(&mut self) -> Result<(), Duration> {
        let now = Instant::now();
        self.tokens =
            (self.tokens + (now - self.counted_at).as_secs_f64() * self.rate).min(self.size);
        self.counted_at = now;
        if self.is_empty() {
            return Err(Duration::from_secs_f64(
                ((1.0 - self.tokens) / self.rate).clamp(0.001, 60.0),
            ));
        }
        self.tokens -= 1.0;
        Ok(())
    }

    pub fn give_back(&mut self) {
        self.tokens += 1.0;
    }

    /// As of the last [`Self::take`].
    pub fn is_empty(&self) -> bool {
        self.tokens < 1.0
    }
}
