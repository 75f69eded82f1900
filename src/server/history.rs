//! Remembers each query's recent answers, and tells when one turns flagged, refused or whole.

pub mod points;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::quota::{Pool, Reservation};
use points::{AnswerState, Point, Points};

/// What one remembered query may come to.
const ENTRY_BYTES: usize = Points::MAX_BYTES + 64;
/// At most [`LINES`] turns are logged in this time, and then one line that counts the rest.
const WINDOW: Duration = Duration::from_secs(10);
const LINES: usize = 20;
/// How long a query is remembered after its last ask, in seconds.
const MEMORY: u32 = 24 * 3600;
/// The same while its namespace has no room, and for a query that was asked only once.
const SHORT_MEMORY: u32 = 120;

pub struct History {
    pool: Arc<Pool>,
    contents: Mutex<Histories>,
}

struct Histories {
    /// By a hash of the query. Each counts against its namespace.
    histories: HashMap<u64, (Points, Reservation)>,
    window_end: Instant,
    /// The turns in this window, in the order of [`AnswerState`]: all, and those that were not logged.
    turns: usize,
    unlogged: [usize; 3],
}

/// A change of state that is to be logged.
pub struct Turn {
    pub last: Option<Point>,
}

impl History {
    pub fn new(pool: Arc<Pool>) -> Self {
        let contents = Histories {
            histories: HashMap::default(),
            window_end: Instant::now(),
            turns: 0,
            unlogged: [0; 3],
        };
        Self { pool, contents: Mutex::new(contents) }
    }

    pub fn history(&self, key: u64) -> Vec<Point> {
        self.contents.lock().histories.get(&key).map(|it| it.0.0.clone()).unwrap_or_default()
    }

    /// A query that is not known yet is taken in only if a `namespace` is given that has room for it.
    pub fn record(&self, key: u64, point: Point, namespace: Option<&str>) -> Option<Turn> {
        let mut contents = self.contents.lock();
        if Instant::now() >= contents.window_end {
            contents.end_window(point.time);
        }
        let (history, _): &mut (Points, Reservation) = match contents.histories.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let mut reservation: Reservation = self.pool.of(namespace?).reserve(0);
                reservation.grow(ENTRY_BYTES).ok()?;
                new.insert((Points::default(), reservation))
            }
        };
        let last: Option<Point> = history.0.last().copied();
        history.add(point);
        if last.map_or(AnswerState::Whole, |last| last.state) == point.state {
            return None;
        }
        contents.turns += 1;
        contents.unlogged[point.state as usize] += usize::from(contents.turns > LINES);
        (contents.turns <= LINES).then_some(Turn { last })
    }
}

impl Histories {
    fn end_window(&mut self, now: u32) {
        let [recovered, flagged, refused] = std::mem::take(&mut self.unlogged);
        if std::mem::take(&mut self.turns) > LINES {
            tracing::warn!(flagged, refused, recovered, "more queries turned than were logged");
        }
        self.window_end = Instant::now() + WINDOW;
        self.histories.retain(|_, (Points(points), reservation)| {
            let is_full: bool = !reservation.has_room_for(ENTRY_BYTES);
            let memory: u32 = if is_full || points.len() == 1 { SHORT_MEMORY } else { MEMORY };
            points.last().is_some_and(|last| now.saturating_sub(last.time) < memory)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(history: &History, key: u64, time: u32, state: AnswerState) -> Option<Turn> {
        history.record(key, Point { time, state, items: 1, value: 1.0, memory: 0.0 }, Some("shop"))
    }

    #[tokio::test(start_paused = true)]
    async fn only_turns_are_logged_and_only_a_few_of_a_thousand() {
        let history = History::new(Pool::new(1 << 26, usize::MAX));
        let logged =
            |time, state| (0..1_000).filter_map(|key| record(&history, key, time, state)).count();
        assert_eq!(logged(0, AnswerState::Whole), 0);
        assert_eq!([logged(1, AnswerState::Flagged), logged(2, AnswerState::Refused)], [LINES, 0]);
        assert_eq!(history.contents.lock().unlogged, [0, 1_000 - LINES, 1_000]);
        tokio::time::sleep(WINDOW).await;
        assert_eq!([logged(11, AnswerState::Refused), logged(12, AnswerState::Whole)], [0, LINES]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_queries_takes_no_history_that_is_in_use_and_leaves_room_for_other_namespaces()
     {
        let history = History::new(Pool::new(10 * ENTRY_BYTES, usize::MAX));
        for round in 0..20 {
            record(&history, 0, round * 15, AnswerState::Whole);
            for key in 1..100 {
                record(&history, u64::from(round * 100 + key), round * 15, AnswerState::Whole);
            }
            assert!(history.contents.lock().histories.len() <= 10);
            tokio::time::sleep(Duration::from_secs(15)).await;
        }
        assert_eq!(history.history(0).len(), 20);
        history.record(u64::MAX, history.history(0)[19], Some("other"));
        assert_eq!(history.history(u64::MAX).len(), 1);
    }
}
