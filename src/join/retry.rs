//! Tries a step of joining until it works.

use std::time::Duration;

use crate::pacing::backoff;

/// Logs each new cause once.
pub async fn retry<T, F: Future<Output = anyhow::Result<T>>>(
    what: &str,
    attempt: impl Fn() -> F,
) -> T {
    let (mut failures, mut last_cause): (u32, String) = (0, String::new());
    loop {
        match attempt().await.map_err(|error| format!("{error:#}")) {
            Ok(value) => return value,
            Err(cause) if cause == last_cause => {}
            Err(cause) => {
                tracing::warn!(cause, "cannot {what}; will keep trying");
                last_cause = cause;
            }
        }
        failures += 1;
        tokio::time::sleep(backoff(failures, Duration::from_secs(30))).await;
    }
}
