//! When to try again after a failure, and what to do about slow work.

use std::time::Duration;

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
pub async fn if_slow<T>(
    work: impl Future<Output = T>,
    patience: Duration,
    on_slow: impl FnOnce(),
) -> T {
    let mut work = std::pin::pin!(work);
    match tokio::time::timeout(patience, &mut work).await {
        Ok(output) => output,
        Err(_) => {
            on_slow();
            work.await
        }
    }
}
