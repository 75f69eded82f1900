//! When to try again after a failure, and when to work ahead of a periodic caller.

use std::time::Duration;

use tokio::time::Instant;

/// A random duration between `low` and `high` times `base`, so that work spreads out.
pub fn jittered(base: Duration, low: f64, high: f64) -> Duration {
    base.mul_f64(low + fastrand::f64() * (high - low))
}

/// The pause after `failures` failures in a row: half a second, doubling up to `longest`.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    let doubled: Duration = Duration::from_millis(250) * (1 << failures.clamp(1, 10));
    jittered(doubled.min(longest), 0.75, 1.0)
}

/// How often autoscalers ask, unless they were set up otherwise.
pub const AUTOSCALER_PERIOD: Duration = Duration::from_secs(15);
/// Asks this close together count as one, like an autoscaler's for CPU and then memory.
const BURST: Duration = Duration::from_secs(1);
/// A longer gap is a new start and not a period.
const LONGEST_PERIOD: Duration = Duration::from_secs(150);
/// How long past its expected time an ask is still waited for.
const GRACE: Duration = Duration::from_secs(15);

/// Learns the period at which something is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Rhythm {
    last_ask: Instant,
    /// The last two gaps. Two callers out of step alternate between a short and a long one.
    gaps: [Option<Duration>; 2],
}

impl Rhythm {
    /// Begins with an ask at `now`. Without a `guess`, no second ask is expected.
    pub fn new(now: Instant, guess: Option<Duration>) -> Self {
        Self { last_ask: now, gaps: [guess, None] }
    }

    /// Returns whether this changed the forecast.
    pub fn record(&mut self, now: Instant) -> bool {
        let gap: Duration = now.saturating_duration_since(self.last_ask);
        if gap < BURST {
            return false;
        }
        self.gaps = if gap > LONGEST_PERIOD { [None, None] } else { [Some(gap), self.gaps[0]] };
        self.last_ask = now;
        true
    }

    /// From when until when the next ask is expected.
    pub fn forecast(&self) -> Option<(Instant, Instant)> {
        let gaps = || self.gaps.into_iter().flatten();
        Some((self.last_ask + gaps().min()?, self.last_ask + gaps().max()? + GRACE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rhythm_follows_the_caller() {
        let start = Instant::now();
        let at = |seconds: u64| start + Duration::from_secs(seconds);
        let mut rhythm = Rhythm::new(start, None);
        assert!(!rhythm.record(start + Duration::from_millis(20)));
        assert_eq!(rhythm.forecast(), None);
        rhythm.record(at(30));
        assert_eq!(rhythm.forecast(), Some((at(60), at(75))));
        rhythm.record(at(33));
        assert_eq!(rhythm.forecast(), Some((at(36), at(78))));
        rhythm.record(at(999));
        assert_eq!(rhythm.forecast(), None);
    }
}
