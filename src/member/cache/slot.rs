//! One cached unit and the task that fetches it. One task to a unit makes equal fetches share a
//! request; the task ends when no further ask is expected.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Shared, Unit};
use crate::client::failure::Failure;
use crate::member::budget::Priority;
use crate::member::gate::FAILURE_MEMORY;
use crate::member::{Link, Readings, Settings, fetch};
use crate::model::query::{Kind, Pick, Series};
use crate::pacing::{AUTOSCALER_PERIOD, Rhythm, backoff, jittered};

const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(4);
/// How long a failed wide unit is passed over in favour of narrow ones.
const WIDENING_PAUSE: Duration = Duration::from_secs(60);
/// However small `--max-age` is, refreshes ahead of time come no faster than this.
const SHORTEST_REFRESH: Duration = Duration::from_millis(100);

/// Whether a narrower query might succeed where a wider one failed like this.
pub fn rules_out_widening(failure: &Failure) -> bool {
    !failure.is_general() && *failure != Failure::OverBudget
}

/// When the member was last heard from during a fetch.
#[derive(Debug, Default)]
pub struct Progress(Mutex<Option<Instant>>);

impl Progress {
    pub fn heard(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    /// The reply is complete, so further delay is ours and not the member's.
    pub fn finish(&self) {
        *self.0.lock() = None;
    }

    fn silent_since(&self) -> Option<Instant> {
        *self.0.lock()
    }
}

struct Failed {
    cause: Failure,
    at: Instant,
    in_a_row: u32,
}

#[derive(Default)]
struct State<T> {
    /// The readings, and when the request for them was sent.
    data: Option<(Arc<T>, Instant)>,
    failed: Option<Failed>,
    /// The earliest time for the next refresh or retry.
    not_before: Option<Instant>,
    /// When the fetch that is under way was sent.
    sent_at: Option<Instant>,
    /// When the newest query arrived that waits for a fetch not yet sent.
    needed_at: Option<Instant>,
    /// How long the member may stay silent before it counts as failing.
    patience: Duration,
    rhythm: Option<Rhythm>,
    /// When narrower queries were last pointed at this unit.
    last_covering: Option<Instant>,
    has_task: bool,
}

pub struct Slot<T> {
    unit: Unit,
    /// The slots that could make this one unnecessary.
    wider: Vec<Arc<Slot<T>>>,
    shared: Arc<Shared>,
    settings: Arc<Settings>,
    /// How long before an expected ask the refresh is sent.
    lead: Duration,
    state: Mutex<State<T>>,
    progress: Progress,
    wake_task: Notify,
    wake_queries: Notify,
}

pub struct Kept {
    pub bytes: usize,
    pub is_in_use: bool,
    pub is_failing: bool,
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        self.settings.cache_entries.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What queries call.
impl<T: Readings> Slot<T> {
    pub fn new(
        unit: Unit,
        wider: Vec<Arc<Self>>,
        shared: Arc<Shared>,
        settings: Arc<Settings>,
    ) -> Self {
        settings.cache_entries.fetch_add(1, Ordering::Relaxed);
        let state = Mutex::new(State { patience: settings.member_timeout, ..State::default() });
        let (progress, wake_task, wake_queries) = Default::default();
        Self {
            unit,
            wider,
            shared,
            lead: jittered(settings.max_age, 0.45, 0.55),
            settings,
            state,
            progress,
            wake_task,
            wake_queries,
        }
    }

    pub fn is_whole_cluster(&self) -> bool {
        self.unit.query.series == Series::Usage(Kind::Pod) && self.unit.query.namespace.is_none()
    }

    pub fn data(&self) -> Option<(Arc<T>, Instant)> {
        self.state.lock().data.clone()
    }

    /// Why the last fetch failed, if it did so after data asked for at `asked_at`.
    pub fn failure_after(&self, asked_at: Option<Instant>) -> Option<Failure> {
        let state = self.state.lock();
        state
            .failed
            .as_ref()
            .filter(|failed| Some(failed.at) > asked_at)
            .map(|failed| failed.cause.clone())
    }

    pub fn can_serve_narrower(&self, now: Instant) -> bool {
        let state = self.state.lock();
        let is_ruled_out =
            |failed: &Failed| rules_out_widening(&failed.cause) && now < failed.at + WIDENING_PAUSE;
        !state.failed.as_ref().is_some_and(is_ruled_out)
    }

    /// Notes an ask, so that the next one finds fresh data. `is_covering` says that the ask was
    /// for something narrower.
    pub fn note_ask(self: &Arc<Self>, link: &Arc<Link>, is_covering: bool, now: Instant) {
        let mut state = self.state.lock();
        if is_covering {
            state.last_covering = Some(now);
        }
        let has_changed: bool = match &mut state.rhythm {
            Some(rhythm) => rhythm.record(now),
            None => {
                // Autoscalers come back. A person who lists a whole cluster may not.
                let query = &self.unit.query;
                let is_survey: bool = matches!(query.series, Series::Usage(_))
                    && query.namespace.is_none()
                    && !matches!(query.pick, Pick::Named(_));
                state.rhythm = Some(Rhythm::new(
                    now,
                    (is_covering || !is_survey).then_some(AUTOSCALER_PERIOD),
                ));
                true
            }
        };
        if has_changed {
            self.rouse(&mut state, link);
        }
    }

    /// Asks for data that is fresh for a query arriving `now`. An error says that the member is
    /// known to be failing, and that the query should not wait.
    pub fn request(
        self: &Arc<Self>,
        link: &Arc<Link>,
        patience: Duration,
        now: Instant,
    ) -> Result<(), Failure> {
        let mut state = self.state.lock();
        state.patience = patience;
        let gate = &self.shared.gate;
        let is_current = |failed: &&Failed| {
            now < failed.at + FAILURE_MEMORY
                && !(failed.cause.is_general() && gate.has_recovered_since(failed.at))
        };
        let waiting_since: Option<Instant> =
            if self.is_whole_cluster() { self.progress.silent_since() } else { state.sent_at };
        let is_overdue: bool = waiting_since.is_some_and(|since| now >= since + patience);
        let own_failure: Option<Failure> =
            state.failed.as_ref().filter(is_current).map(|failed| failed.cause.clone());
        let is_pausing: bool = own_failure.is_some() && state.not_before > Some(now);
        let is_under_way: bool =
            state.sent_at.is_some_and(|sent| now < sent + self.settings.max_age);
        if !is_pausing && !is_under_way && !is_overdue {
            state.needed_at = Some(now);
            self.rouse(&mut state, link);
        }
        gate.outage(now)
            .or(own_failure)
            .or(is_overdue.then_some(Failure::Timeout))
            .map_or(Ok(()), Err)
    }

    /// Waits for the fetch that [`Slot::request`] set going. A patient query waits for as long as
    /// the member keeps sending.
    pub async fn fetched(
        &self,
        arrived: Instant,
        max_age: Duration,
        deadline: Instant,
        is_patient: bool,
    ) -> Result<(Arc<T>, Instant), Failure> {
        loop {
            let changed = self.wake_queries.notified();
            let now = Instant::now();
            let mut until: Instant = deadline;
            {
                let state = self.state.lock();
                match (&state.data, &state.failed) {
                    (Some(data), _) if data.1 + max_age >= arrived => return Ok(data.clone()),
                    (_, Some(failed)) if failed.at >= arrived => return Err(failed.cause.clone()),
                    _ => {}
                }
                if is_patient {
                    let waiting_since = if state.sent_at.is_some() {
                        self.progress.silent_since()
                    } else {
                        Some(arrived)
                    };
                    until = until.min(waiting_since.unwrap_or(now) + state.patience);
                }
                if now >= until {
                    return Err(if state.sent_at.is_some() {
                        Failure::Timeout
                    } else {
                        Failure::OverBudget
                    });
                }
            }
            let _ = timeout_at(until, changed).await;
        }
    }

    pub fn forget_failure(&self) {
        let mut state = self.state.lock();
        if state.failed.take().is_some() {
            state.not_before = None;
            self.wake_task.notify_one();
        }
    }

    /// Stops refreshing.
    pub fn retire(&self) {
        self.state.lock().rhythm = None;
        self.wake_task.notify_one();
    }

    /// Frees data that is too old for any use, or that a wider unit has newer.
    pub fn sweep(self: &Arc<Self>, now: Instant) -> Kept {
        let wider_data = self
            .wider
            .iter()
            .filter_map(|wider| wider.data())
            .filter(|(readings, _)| readings.has_labels());
        let superseded_at: Option<Instant> = wider_data.map(|(_, asked_at)| asked_at).max();
        let mut state = self.state.lock();
        let useful_for: Duration =
            self.settings.max_stale.max(self.settings.max_age).max(FAILURE_MEMORY);
        state.data.take_if(|(_, asked_at)| {
            now > *asked_at + useful_for || Some(*asked_at) < superseded_at
        });
        Kept {
            bytes: state.data.as_ref().map_or(0, |(readings, _)| readings.weight()),
            // A query that has just found this slot has not started its task yet.
            is_in_use: state.has_task || state.data.is_some() || Arc::strong_count(self) > 1,
            is_failing: state.has_task && state.failed.is_some(),
        }
    }

    fn rouse(self: &Arc<Self>, state: &mut State<T>, link: &Arc<Link>) {
        if std::mem::replace(&mut state.has_task, true) {
            self.wake_task.notify_one();
        } else {
            link.spawn(self.clone().keep_warm(link.clone()));
        }
    }
}

/// The task.
impl<T: Readings> Slot<T> {
    async fn keep_warm(self: Arc<Self>, link: Arc<Link>) {
        while let Some((at, priority)) = self.next_fetch() {
            if at > Instant::now() {
                let _ = timeout_at(at, self.wake_task.notified()).await;
            } else {
                // Boxed, so that the many tasks that are only sleeping stay small.
                Box::pin(self.fetch_once(&link, priority)).await;
            }
        }
    }

    /// When to fetch next. `None` ends the task.
    fn next_fetch(&self) -> Option<(Instant, Priority)> {
        let now = Instant::now();
        let is_covered: bool = self.wider.iter().any(|wider| {
            wider.can_serve_narrower(now)
                && wider.state.lock().last_covering.is_some_and(|at| now < at + AUTOSCALER_PERIOD)
        });
        let mut state = self.state.lock();
        // A query that has given up no longer makes the fetch urgent.
        if state.needed_at.is_some_and(|at| now < at + state.patience) {
            return Some((now, Priority::Urgent));
        }
        let max_age: Duration = self.settings.max_age;
        let forecast = state.rhythm.and_then(|rhythm| rhythm.forecast()).filter(|_| !is_covered);
        let planned: Option<Instant> = forecast.and_then(|(expected, given_up)| {
            let earliest: Instant = state.not_before.unwrap_or(now).max(now);
            let at: Instant = match &state.failed {
                Some(_) => earliest,
                None if max_age.is_zero() => return None,
                // About half the allowed age ahead, so that the ask may come as much early as late.
                None => earliest.max(expected.checked_sub(self.lead).unwrap_or(now)),
            };
            (at < given_up).then_some(at)
        });
        state.has_task = planned.is_some();
        planned.map(|at| (at, Priority::Background))
    }

    async fn fetch_once(&self, link: &Arc<Link>, priority: Priority) {
        let gate = &self.shared.gate;
        if let Err(outage) = gate.admit(Instant::now()) {
            return self.store(Err(outage), Instant::now());
        }
        let patience: Duration = self.state.lock().patience;
        let is_needed = async {
            while self.state.lock().needed_at.is_none_or(|at| at.elapsed() >= patience) {
                self.wake_task.notified().await;
            }
        };
        tokio::select! {
            biased;
            turn = timeout(if priority == Priority::Urgent { patience } else { AUTOSCALER_PERIOD }, link.budget.take(priority)) => {
                if turn.is_err() {
                    return;
                }
            }
            // A query has begun to wait: join the other line.
            () = is_needed, if priority == Priority::Background => return,
        }
        let sent_at = Instant::now();
        let is_repeat: bool = {
            let mut state = self.state.lock();
            (state.sent_at, state.needed_at) = (Some(sent_at), None);
            state.failed.is_some()
        };
        self.progress.heard();
        let mut fetching =
            std::pin::pin!(fetch::fetch::<T>(link, &self.unit.query, &self.progress));
        let outcome: Result<T, Failure> = match timeout(patience, &mut fetching).await {
            Ok(outcome) => outcome,
            Err(_) => {
                // Other queries stop waiting for a silent member now; the fetch goes on.
                if self
                    .progress
                    .silent_since()
                    .is_some_and(|since| since.elapsed() >= patience.mul_f64(0.9))
                {
                    gate.record(Err(&Failure::Timeout), sent_at, is_repeat, Instant::now());
                    link.health.fail(T::API.group(), &Failure::Timeout);
                }
                fetching.await
            }
        };
        self.progress.finish();
        gate.record(outcome.as_ref().map(|_| ()), sent_at, is_repeat, Instant::now());
        match &outcome {
            Ok(_) => link.health.answered(sent_at, true),
            Err(cause) => link.health.fail(T::API.group(), cause),
        }
        self.store(outcome, sent_at);
    }

    fn store(&self, outcome: Result<T, Failure>, sent_at: Instant) {
        if self.unit.query.kind().is_none() {
            match &outcome {
                Ok(readings) => self.shared.remember(&self.unit, !readings.is_empty()),
                Err(Failure::NotANumber) => self.shared.remember(&self.unit, true),
                Err(_) => {}
            }
        }
        let now = Instant::now();
        let mut state = self.state.lock();
        state.sent_at = None;
        match outcome {
            Ok(readings) => {
                // The next reply should arrive before this one is too old, even if it is slower.
                let lifetime: Duration =
                    jittered(self.settings.max_age, 0.84, 0.92).saturating_sub((now - sent_at) * 2);
                state.not_before =
                    Some(sent_at + lifetime.max(self.settings.max_age / 3).max(SHORTEST_REFRESH));
                state.data = Some((Arc::new(readings), sent_at));
                state.failed = None;
            }
            Err(cause) => {
                let in_a_row: u32 =
                    state.failed.as_ref().map_or(1, |failed| failed.in_a_row.saturating_add(1));
                state.not_before = Some(now + backoff(in_a_row, LONGEST_RETRY_PAUSE));
                state.needed_at = None;
                state.failed = Some(Failed { cause, at: now, in_a_row });
            }
        }
        drop(state);
        self.wake_queries.notify_waiters();
    }
}
