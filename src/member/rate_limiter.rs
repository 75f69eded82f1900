//! A member's rate limiter: a token bucket at which the namespaces take turns.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Mutex as Line;

use crate::pacing::Bucket;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Somebody is waiting for it.
    Urgent,
    /// All of these together get the turns of one namespace.
    Background,
}

/// Each line is held by its head. Tokio's mutex is first come, first served.
pub struct RateLimiter {
    qps: f64,
    bucket: Mutex<Bucket>,
    /// Has at most the head of each other line, which makes those take turns.
    last_line: Line<()>,
    background: Line<()>,
    /// Each has a reference for each request that waits in it.
    namespaces: Mutex<HashMap<String, Arc<Line<()>>>>,
}

impl RateLimiter {
    pub fn new(qps: f64, burst: u32) -> Self {
        Self {
            qps,
            bucket: Mutex::new(Bucket::full(qps, burst.max(1).into())),
            last_line: Line::default(),
            background: Line::default(),
            namespaces: Mutex::default(),
        }
    }

    /// Waits until one request may be sent that is no namespace's own.
    pub async fn take(&self, priority: Priority) {
        if self.qps <= 0.0 {
            return;
        }
        let _turn = match priority {
            Priority::Background => Some(self.background.lock().await),
            Priority::Urgent => None,
        };
        let _last_turn = self.last_line.lock().await;
        loop {
            let Err(wait) = self.bucket.lock().take() else { return };
            tokio::time::sleep(wait).await;
        }
    }

    pub async fn take_for(&self, namespace: &str, priority: Priority) {
        if priority == Priority::Background {
            return self.take(priority).await;
        }
        let line: Arc<Line<()>> = {
            let mut lines = self.namespaces.lock();
            lines.retain(|_, line| Arc::strong_count(line) > 1);
            lines.entry(namespace.to_owned()).or_default().clone()
        };
        let _turn = line.lock().await;
        self.take(priority).await;
    }

    /// Whether the requests that this namespace has waiting would take more than half of `patience`.
    pub fn is_crowded(&self, namespace: &str, patience: Duration) -> bool {
        let lines = self.namespaces.lock();
        let waiting: usize = lines.get(namespace).map_or(0, |line| Arc::strong_count(line) - 1);
        let turns = || waiting * lines.values().filter(|line| Arc::strong_count(line) > 1).count();
        waiting > 1 && turns() as f64 > self.qps * patience.as_secs_f64() / 2.0
    }

    /// Whether a query is waiting for its turn.
    pub fn is_spent(&self) -> bool {
        self.bucket.lock().is_empty()
            && self.namespaces.lock().values().any(|line| Arc::strong_count(line) > 1)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_keeps_the_rate_and_a_long_line_delays_only_its_own_namespace() {
        let (budget, start) = (&RateLimiter::new(1.0, 1), Instant::now());
        let arrivals = [&["greedy"; 6][..], &["ahead"; 2], &["modest"]].concat();
        let served = join_all(arrivals.into_iter().map(|namespace| async move {
            let priority =
                if namespace == "ahead" { Priority::Background } else { Priority::Urgent };
            budget.take_for(namespace, priority).await;
            start.elapsed().as_secs()
        }));
        let crowded = async {
            ["greedy", "modest"]
                .map(|namespace| budget.is_crowded(namespace, Duration::from_secs(2)))
        };
        let (served, crowded) = tokio::join!(biased; served, crowded);
        assert_eq!((served, crowded), (vec![0, 1, 4, 6, 7, 8, 2, 5, 3], [true, false]));
        assert!(!budget.is_spent());
    }
}
