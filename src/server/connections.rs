//! Bounds the open connections. Past the bound, the oldest one that never authenticated goes first.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const MAX_CONNECTIONS: usize = 900;
const LOG_PAUSE: Duration = Duration::from_secs(60);

/// One connection's place, until this is dropped.
#[derive(Default)]
pub struct Seat {
    is_known: AtomicBool,
    pub evicted: CancellationToken,
}

impl Seat {
    /// Notes that a request on it has authenticated.
    pub fn keep(&self) {
        self.is_known.store(true, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct Seats {
    /// The oldest first. Some may have closed.
    taken: VecDeque<Weak<Seat>>,
    logged_at: Option<Instant>,
}

impl Seats {
    /// `None` if all are taken by connections that have authenticated.
    pub fn take(&mut self) -> Option<Arc<Seat>> {
        if self.taken.len() >= MAX_CONNECTIONS {
            self.taken.retain(|seat| seat.strong_count() > 0);
        }
        if self.taken.len() >= MAX_CONNECTIONS {
            if self.logged_at.is_none_or(|at| at.elapsed() > LOG_PAUSE) {
                self.logged_at = Some(Instant::now());
                tracing::warn!(
                    limit = MAX_CONNECTIONS,
                    "too many connections; closing those that never authenticated, or else new ones"
                );
            }
            let is_stranger = |seat: &Weak<Seat>| {
                seat.upgrade().is_none_or(|it| !it.is_known.load(Ordering::Relaxed))
            };
            let oldest: usize = self.taken.iter().position(is_stranger)?;
            self.taken.remove(oldest)?.upgrade().into_iter().for_each(|seat| seat.evicted.cancel());
        }
        let seat: Arc<Seat> = Arc::default();
        self.taken.push_back(Arc::downgrade(&seat));
        Some(seat)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_connection_is_refused_only_when_every_other_has_authenticated() {
        let mut seats = Seats::default();
        let mut open: Vec<Arc<Seat>> =
            (0..MAX_CONNECTIONS).map(|_| seats.take().unwrap()).collect();
        open.iter().skip(1).for_each(|seat| seat.keep());
        let last = seats.take().unwrap();
        assert!(open[0].evicted.is_cancelled() && !open[1].evicted.is_cancelled());
        last.keep();
        assert!(seats.take().is_none());
        open.pop();
        assert!(seats.take().is_some());
    }
}
