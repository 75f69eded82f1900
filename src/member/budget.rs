//! A member's request budget: a token bucket that serves waiting queries before refreshes.

use std::time::Duration;

use tokio::sync::Mutex as Queue;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Urgent,
    Background,
}

pub struct Budget {
    qps: f64,
    burst: f64,
    /// The tokens left, and when they were counted.
    bucket: parking_lot::Mutex<(f64, Instant)>,
    /// Each is held by the head of its line. Tokio's mutex is first come, first served.
    urgent: Queue<()>,
    background: Queue<()>,
}

impl Budget {
    pub fn new(qps: f64, burst: u32) -> Self {
        let burst = f64::from(burst.max(1));
        let bucket = parking_lot::Mutex::new((burst, Instant::now()));
        Self { qps, burst, bucket, urgent: Queue::default(), background: Queue::default() }
    }

    /// Waits until one request may be sent.
    pub async fn take(&self, priority: Priority) {
        if self.qps <= 0.0 {
            return;
        }
        let line: &Queue<()> =
            if priority == Priority::Urgent { &self.urgent } else { &self.background };
        let _turn = line.lock().await;
        loop {
            if priority == Priority::Background {
                // Lets everyone who is in the urgent line go first.
                while self.urgent.try_lock().is_err() {
                    drop(self.urgent.lock().await);
                }
            }
            match self.take_token() {
                Ok(()) => return,
                Err(wait) => tokio::time::sleep(wait).await,
            }
        }
    }

    /// Whether a query is waiting for its turn.
    pub fn is_spent(&self) -> bool {
        self.urgent.try_lock().is_err() && self.bucket.lock().0 < 1.0
    }

    fn take_token(&self) -> Result<(), Duration> {
        let (tokens, counted_at) = &mut *self.bucket.lock();
        let now = Instant::now();
        *tokens = (*tokens + (now - *counted_at).as_secs_f64() * self.qps).min(self.burst);
        *counted_at = now;
        if *tokens < 1.0 {
            return Err(Duration::from_secs_f64(((1.0 - *tokens) / self.qps).clamp(0.001, 60.0)));
        }
        *tokens -= 1.0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::future::join_all;

    #[tokio::test(start_paused = true)]
    async fn keeps_the_rate_and_serves_queries_first() {
        let (budget, start) = (&Budget::new(1.0, 2), Instant::now());
        let arrivals = [[Priority::Background; 4], [Priority::Urgent; 4]].concat();
        let served = join_all(arrivals.into_iter().map(|priority| async move {
            budget.take(priority).await;
            start.elapsed().as_secs()
        }));
        assert_eq!(served.await, [0, 0, 5, 6, 1, 2, 3, 4]);
    }
}
