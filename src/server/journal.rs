//! Remembers each query's recent answers, and tells when one turns flagged, refused or whole.

pub mod history;

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use history::{History, Point, State};

/// What one remembered query may come to.
const ENTRY_BYTES: usize = History::MAX_BYTES + 64;
/// At most [`LINES`] turns are logged in this time, and then one line that counts the rest.
const WINDOW: Duration = Duration::from_secs(10);
const LINES: usize = 20;
/// How long a query is remembered after its last ask, in seconds.
const MEMORY: u32 = 24 * 3600;
/// The same while there is no room, and for a query that was asked only once.
const SHORT_MEMORY: u32 = 120;

pub struct Journal {
    capacity: usize,
    contents: Mutex<Contents>,
}

struct Contents {
    /// By a hash of the query.
    histories: HashMap<u64, History>,
    window_end: Instant,
    /// The turns in this window, in the order of [`State`]: all, and those that were not logged.
    turns: usize,
    unlogged: [usize; 3],
}

/// A change of state that is to be logged.
pub struct Turn {
    pub last: Option<Point>,
}

impl Journal {
    pub fn new(max_bytes: usize) -> Self {
        let contents = Contents {
            histories: HashMap::default(),
            window_end: Instant::now(),
            turns: 0,
            unlogged: [0; 3],
        };
        Self { capacity: max_bytes / ENTRY_BYTES, contents: Mutex::new(contents) }
    }

    pub fn history(&self, key: u64) -> Vec<Point> {
        self.contents.lock().histories.get(&key).cloned().unwrap_or_default().0
    }

    /// A query that is not known yet is taken in only if `is_worth_keeping`, and while there is room.
    pub fn record(&self, key: u64, point: Point, is_worth_keeping: bool) -> Option<Turn> {
        let mut contents = self.contents.lock();
        if Instant::now() >= contents.window_end {
            contents.end_window(point.time, self.capacity);
        }
        let has_room: bool = contents.histories.len() < self.capacity;
        let history: &mut History = match is_worth_keeping && has_room {
            true => contents.histories.entry(key).or_default(),
            false => contents.histories.get_mut(&key)?,
        };
        let last: Option<Point> = history.0.last().copied();
        history.add(point);
        if last.map_or(State::Whole, |last| last.state) == point.state {
            return None;
        }
        contents.turns += 1;
        contents.unlogged[point.state as usize] += usize::from(contents.turns > LINES);
        (contents.turns <= LINES).then_some(Turn { last })
    }
}

impl Contents {
    fn end_window(&mut self, now: u32, capacity: usize) {
        let [recovered, flagged, refused] = std::mem::take(&mut self.unlogged);
        if std::mem::take(&mut self.turns) > LINES {
            tracing::warn!(flagged, refused, recovered, "more queries turned than were logged");
        }
        self.window_end = Instant::now() + WINDOW;
        let is_full: bool = self.histories.len() >= capacity;
        self.histories.retain(|_, History(points)| {
            let memory: u32 = if is_full || points.len() == 1 { SHORT_MEMORY } else { MEMORY };
            points.last().is_some_and(|last| now.saturating_sub(last.time) < memory)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(time: u32, state: State) -> Point {
        Point { time, state, items: 1, value: 1.0, memory: 0.0 }
    }

    #[tokio::test(start_paused = true)]
    async fn only_turns_are_logged_and_only_a_few_of_a_thousand() {
        let journal = Journal::new(1 << 24);
        let logged = |time, state| {
            (0..1_000).filter_map(|key| journal.record(key, point(time, state), true)).count()
        };
        assert_eq!(logged(0, State::Whole), 0);
        assert_eq!([logged(1, State::Flagged), logged(2, State::Refused)], [LINES, 0]);
        assert_eq!(journal.contents.lock().unlogged, [0, 1_000 - LINES, 1_000]);
        tokio::time::sleep(WINDOW).await;
        assert_eq!([logged(11, State::Refused), logged(12, State::Whole)], [0, LINES]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_queries_takes_no_history_that_is_in_use() {
        let journal = Journal::new(10 * ENTRY_BYTES);
        for round in 0..20 {
            journal.record(0, point(round * 15, State::Whole), true);
            for key in 1..100 {
                journal.record(u64::from(round * 100 + key), point(round * 15, State::Whole), true);
            }
            assert!(journal.contents.lock().histories.len() <= 10);
            tokio::time::sleep(Duration::from_secs(15)).await;
        }
        assert_eq!(journal.history(0).len(), 20);
    }
}
