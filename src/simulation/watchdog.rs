//! Notices tasks that keep each other busy while time stands still. Each task runs in a span, so
//! every poll shows as an entry into one.

use std::cell::Cell;
use std::sync::Once;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Far more than the largest crowd of callers needs in one millisecond.
const MAX_POLLS: u32 = 10_000;

#[derive(Clone, Copy)]
struct Count {
    since: Instant,
    polls: u32,
    most: u32,
    poll_time: Duration,
}

thread_local!(static COUNT: Cell<Option<Count>> = const { Cell::new(None) });

struct Watchdog;

/// Watches this thread's tasks. A `poll_time` shows the loops that feed on a real clock's advance.
pub fn start(poll_time: Duration) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Watchdog).unwrap());
    COUNT.set(Some(Count { since: Instant::now(), polls: 0, most: 0, poll_time }));
}

pub fn finish(seed: u64) {
    let most: u32 = COUNT.take().unwrap().most;
    assert!((1..MAX_POLLS).contains(&most), "seed {seed}: {most} polls in one millisecond");
}

impl Subscriber for Watchdog {
    fn enter(&self, _: &Id) {
        let Some(mut count) = COUNT.get() else { return };
        if count.since.elapsed() >= Duration::from_millis(1) {
            (count.since, count.polls) = (Instant::now(), 0);
        }
        count.polls += 1;
        COUNT.set(Some(Count { most: count.most.max(count.polls), ..count }));
        // This ends the task, and with it the loop.
        assert!(count.polls != MAX_POLLS, "a task is polled without bound");
        if !count.poll_time.is_zero() {
            tokio::time::advance(count.poll_time).now_or_never();
        }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span()
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn exit(&self, _: &Id) {}
}
