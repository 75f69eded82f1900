//! Learns the period at which something is asked for.

use std::time::Duration;

use tokio::time::Instant;

use super::tuning::{GRACE, LONGEST_PERIOD, SAME_ASK};

#[derive(Clone, Copy, Debug)]
pub struct Prefetch {
    last_ask: Instant,
    /// The last two pauses. Two callers out of step alternate between a short and a long one.
    pauses: [Option<Duration>; 2],
}

impl Prefetch {
    /// Begins with one ask, which gives no reason to expect another.
    pub fn new(now: Instant) -> Self {
        Self { last_ask: now, pauses: [None; 2] }
    }

    /// Returns whether this changed the forecast.
    pub fn record(&mut self, now: Instant) -> bool {
        let pause: Duration = now.saturating_duration_since(self.last_ask);
        if pause < SAME_ASK {
            return false;
        }
        self.pauses =
            if pause > LONGEST_PERIOD { [None, None] } else { [Some(pause), self.pauses[0]] };
        self.last_ask = now;
        true
    }

    /// Stands in for a forecast after a single ask.
    pub fn guess(&self) -> (Instant, Instant) {
        (self.last_ask, self.last_ask + 2 * GRACE)
    }

    /// From when until when the next ask is expected.
    pub fn forecast(&self) -> Option<(Instant, Instant)> {
        let pauses = || self.pauses.into_iter().flatten();
        Some((self.last_ask + pauses().min()?, self.last_ask + pauses().max()? + GRACE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rhythm_follows_the_caller() {
        let start = Instant::now();
        let at = |seconds: u64| start + Duration::from_secs(seconds);
        let mut prefetch = Prefetch::new(start);
        assert!(!prefetch.record(start + Duration::from_millis(20)));
        assert_eq!(prefetch.forecast(), None);
        prefetch.record(at(30));
        assert_eq!(prefetch.forecast(), Some((at(60), at(75))));
        prefetch.record(at(33));
        assert_eq!(prefetch.forecast(), Some((at(36), at(78))));
        prefetch.record(at(999));
        assert_eq!(prefetch.forecast(), None);
    }
}
