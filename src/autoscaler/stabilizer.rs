//! How the controllers go from one recommendation to the next, with their default settings.

use std::collections::VecDeque;
use std::time::Duration;

pub const SYNC_PERIOD: Duration = Duration::from_secs(15);
pub const STABILIZATION: Duration = Duration::from_secs(300);

/// What a controller remembers of one autoscaler.
#[derive(Debug, Default)]
pub struct Stabilizer {
    /// Each with the time since the start.
    recommendations: VecDeque<(Duration, usize)>,
}

impl Stabilizer {
    /// The highest recommendation of the last five minutes, at most twice the current count or 4.
    pub fn replicas(&mut self, now: Duration, current: usize, recommended: usize) -> usize {
        if self.recommendations.is_empty() {
            self.recommendations.push_back((now, current));
        }
        self.recommendations.retain(|(at, _)| *at + STABILIZATION >= now);
        self.recommendations.push_back((now, recommended));
        let highest = self.recommendations.iter().map(|(_, count)| *count).max();
        highest.unwrap_or(current).clamp(1, (2 * current).max(4))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_scales_up_in_steps_and_down_after_five_minutes() {
        let mut memory = Stabilizer::default();
        let steps = [(0, 2, 9), (15, 4, 9), (30, 8, 3), (316, 9, 3)];
        assert_eq!(
            steps.map(|(at, from, to)| memory.replicas(Duration::from_secs(at), from, to)),
            [4, 8, 9, 3]
        );
    }
}
