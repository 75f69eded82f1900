//! The state of one cached query. It has no lock, no task and no clock: callers tell it the time.
//!
//! ```text
//!          wake        queue          send          go_overdue
//! Idle ◀────────▶ Planned ────▶ Queued ────▶ Sent ────────────▶ Overdue
//!          plan      ▲           ▲ │ hold     │                    │
//!                    │     queue │ ▼          │                    │
//!                    ├────────── Held         │                    │
//!                    └── abandon, finish ─────┴────────────────────┘
//! ```

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::prefetch::Prefetch;
use super::tuning::{
    DEMAND_MEMORY, FAILURE_MEMORY, LONGEST_BATCH_PAUSE, LONGEST_PERIOD, PROBE_INTERVAL,
    SHORTEST_REFRESH,
};
use crate::member::context::Settings;
use crate::member::rate_limiter::Priority;
use crate::model::failure::Failure;
use crate::model::readings::Readings;
use crate::pacing::{backoff, jittered};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Phase {
    /// No fetch is due, and no task runs.
    #[default]
    Idle,
    /// Its task waits until the next fetch is due.
    Planned,
    /// Waiting for the member's rate limiter.
    Queued,
    /// Waiting for the open circuit.
    Held(Failure),
    Sent,
    /// Sent, and unanswered for so long that queries no longer wait.
    Overdue,
}

/// Readings as they are kept.
#[derive(Clone, Debug)]
pub struct Stored {
    pub readings: Arc<Readings>,
    pub sent_at: Instant,
    /// Whether every object's labels are known, so that a selector can be applied.
    pub is_labelled: bool,
}

impl Stored {
    pub fn is_divisible(&self) -> bool {
        !self.readings.is_indivisible
    }
}

/// The first and the latest request of a run that were answered with "no such series".
#[derive(Clone, Copy, Debug)]
pub struct Denied {
    pub since: Instant,
    pub sent_at: Instant,
}

/// How the latest fetch ended.
#[derive(Debug)]
struct Ending {
    sent_at: Instant,
    at: Instant,
    took: Duration,
    failure: Option<Failure>,
    /// The fetches in a row that failed or brought nothing.
    misses: u32,
    /// The earliest time for a fetch that no query waits for.
    rest_until: Instant,
}

/// The newest query that wants a fetch.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub arrived: Instant,
    /// When it stops waiting for the fetch to be sent.
    pub until: Instant,
    /// How long the member may take before it counts as failing.
    pub patience: Duration,
}

/// The next fetch. It is dropped if it cannot be sent by `until`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Due {
    pub at: Instant,
    pub until: Instant,
    pub priority: Priority,
}

/// What a slot has for a query.
#[derive(Debug)]
pub enum Fresh<'a> {
    Readings(&'a Stored),
    NoSeries,
}

#[derive(Debug, Default)]
pub struct Slot {
    phase: Phase,
    /// When the task of a planned fetch wakes by itself.
    alarm: Option<Instant>,
    /// The last readings. They stay through denials and failures.
    stored: Option<Stored>,
    denied: Option<Denied>,
    ending: Option<Ending>,
    need: Option<Need>,
    prefetch: Option<Prefetch>,
    /// When a caller last asked for exactly this query, and when it last stood in for any.
    asked_at: Option<Instant>,
    used_at: Option<Instant>,
}

/// What queries read.
impl Slot {
    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn stored(&self) -> Option<&Stored> {
        self.stored.as_ref()
    }

    pub fn denied(&self) -> Option<Denied> {
        self.denied
    }

    /// Its latest answer, if that is young enough for a query that `arrived` then.
    pub fn fresh(&self, arrived: Instant, max_age: Duration) -> Option<Fresh<'_>> {
        let (sent_at, answer): (Instant, Fresh<'_>) = match (self.denied, &self.stored) {
            (Some(denied), _) => (denied.sent_at, Fresh::NoSeries),
            (None, stored) => stored.as_ref().map(|it| (it.sent_at, Fresh::Readings(it)))?,
        };
        (arrived <= sent_at + max_age).then_some(answer)
    }

    /// Why a query that `arrived` then should not wait.
    pub fn failure(&self, arrived: Instant) -> Option<Failure> {
        match &self.phase {
            Phase::Held(cause) => Some(cause.clone()),
            Phase::Overdue => Some(Failure::Timeout),
            _ => self.recent_failure(arrived).cloned(),
        }
    }

    fn recent_failure(&self, arrived: Instant) -> Option<&Failure> {
        self.ending.as_ref().filter(|end| arrived < end.at + PROBE_INTERVAL)?.failure.as_ref()
    }

    pub fn is_fetching(&self) -> bool {
        !matches!(self.phase, Phase::Idle | Phase::Planned)
    }

    pub fn has_failed(&self) -> bool {
        self.ending.as_ref().is_some_and(|end| end.failure.is_some())
    }

    /// Whether narrower queries can count on its next fetch.
    pub fn is_promising(&self) -> bool {
        !matches!(self.phase, Phase::Held(_) | Phase::Overdue)
            && self.ending.as_ref().is_none_or(|end| end.misses == 0)
    }

    /// Whether a batch that brought nothing deserves another try.
    pub fn has_rested(&self, now: Instant) -> bool {
        self.phase != Phase::Overdue && self.ending.as_ref().is_none_or(|end| now >= end.rest_until)
    }

    /// False if it is fetched only in the place of narrower queries.
    pub fn is_asked(&self, now: Instant) -> bool {
        self.asked_at.is_some_and(|at| now < at + DEMAND_MEMORY)
    }

    /// Whether somebody is missing readings because of it.
    pub fn is_failing(&self, now: Instant) -> bool {
        let has_just_failed = |end: &Ending| end.failure.is_some() && now < end.at + FAILURE_MEMORY;
        self.is_asked(now)
            && (self.phase == Phase::Overdue || self.ending.as_ref().is_some_and(has_just_failed))
    }

    /// How long a fetch may take before its member counts as failing. Nobody waits for one that is
    /// sent ahead, so a slow member has the time that it usually needs.
    pub fn patience(&self, priority: Priority, settings: &Settings) -> Duration {
        let usual = self
            .ending
            .as_ref()
            .filter(|end| end.failure.is_none() && priority == Priority::Background);
        let least: Duration = self.need.map_or(settings.member_timeout, |need| need.patience);
        usual.map_or(least, |end| least.max(end.lead(settings)))
    }
}

/// What queries change. Each returns whether that can bear on the next fetch.
impl Slot {
    /// Notes a caller's ask for exactly this query.
    pub fn note_ask(&mut self, now: Instant) -> bool {
        self.asked_at = self.asked_at.max(Some(now));
        self.note_use(now)
    }

    /// Notes an ask that it serves, so that the next one finds fresh readings.
    pub fn note_use(&mut self, now: Instant) -> bool {
        self.used_at = self.used_at.max(Some(now));
        self.prefetch.get_or_insert(Prefetch::new(now)).record(now)
    }

    pub fn request(&mut self, need: Need) -> bool {
        self.used_at = self.used_at.max(Some(need.arrived));
        let is_news: bool =
            self.need.is_none_or(|old| old.arrived < need.arrived || old.until < need.until);
        if is_news {
            let old: Need = self.need.unwrap_or(need);
            let (arrived, until) = (old.arrived.max(need.arrived), old.until.max(need.until));
            self.need = Some(Need { arrived, until, ..need });
        }
        is_news
    }

    /// Plans no more fetches, until it is asked for again.
    pub fn stand_down(&mut self) -> bool {
        self.asked_at = None;
        self.need.take().is_some() | self.prefetch.take().is_some()
    }

    /// Frees its readings if a batch's slot has some that were sent for later, at `sent_at`.
    pub fn supersede(&mut self, sent_at: Instant) {
        self.stored.take_if(|stored| stored.sent_at < sent_at);
        self.denied.take_if(|denied| denied.sent_at < sent_at);
    }

    pub fn forget_failure(&mut self) -> bool {
        self.ending.take_if(|end| end.failure.is_some()).is_some()
    }

    /// Frees readings that nobody has wanted for `idle` and that are too old for any use, or that
    /// a credible denial has outlasted. Returns whether anything is left that is worth keeping.
    pub fn expire(&mut self, idle: Duration, is_denied: bool, settings: &Settings) -> bool {
        let unused: Duration = self.used_at.map_or(Duration::MAX, |at| at.elapsed());
        let usable: Duration = settings.max_age.max(settings.max_stale);
        self.stored.take_if(|it| it.sent_at.elapsed() > usable && (unused > idle || is_denied));
        // Most slots of a cold start have since been replaced by a batch, and know nothing.
        let remembers: bool =
            self.prefetch.is_some() || self.denied.is_some() || !self.is_promising();
        self.phase != Phase::Idle
            || self.stored.is_some()
            || remembers && unused <= LONGEST_PERIOD.max(usable)
    }
}

/// The transitions.
impl Slot {
    pub fn next_fetch(&self, now: Instant, settings: &Settings) -> Option<Due> {
        let is_unmet = |need: &Need| {
            now < need.until
                && self.fresh(need.arrived, settings.max_age).is_none()
                && self.recent_failure(need.arrived).is_none()
        };
        if let Some(need) = self.need.filter(is_unmet) {
            return Some(Due { at: now, until: need.until, priority: Priority::Urgent });
        }
        // After a failure only an ask brings a new request, so a failing member gets no extra load.
        let end: &Ending = self.ending.as_ref().filter(|end| end.failure.is_none())?;
        // A member that is too slow to be waited for is ready for the second ask too.
        let is_slow: bool = end.took > self.patience(Priority::Urgent, settings);
        let prefetch: Prefetch = self.prefetch?;
        let (expected, until) =
            prefetch.forecast().or_else(|| is_slow.then(|| prefetch.guess()))?;
        let ahead: Instant = expected.checked_sub(end.lead(settings)).unwrap_or(now);
        let rested: Instant =
            if self.is_asked(now) { end.refresh_at(settings) } else { end.rest_until };
        let at: Instant = ahead.max(rested).max(end.at + SHORTEST_REFRESH).max(now);
        (at < until && !settings.max_age.is_zero()).then_some(Due {
            at,
            until,
            priority: Priority::Background,
        })
    }

    /// Whether the task sleeps, and wakes in time for the next fetch without being told.
    pub fn may_sleep_on(&self, now: Instant, settings: &Settings) -> bool {
        let is_in_time = |alarm: Instant| {
            now < alarm && self.next_fetch(now, settings).is_some_and(|due| alarm <= due.at)
        };
        self.phase == Phase::Planned && self.alarm.is_some_and(is_in_time)
    }

    /// Returns whether the caller has to start a task.
    pub fn wake(&mut self, now: Instant, settings: &Settings) -> bool {
        self.phase == Phase::Idle && self.plan(now, settings).is_some()
    }

    /// What the task is to do next; `None` ends it. This also abandons a fetch that is not sent.
    pub fn plan(&mut self, now: Instant, settings: &Settings) -> Option<Due> {
        let due: Option<Due> = self.next_fetch(now, settings);
        self.phase = if due.is_some() { Phase::Planned } else { Phase::Idle };
        self.alarm = due.map(|due| due.at);
        due
    }

    pub fn queue(&mut self) {
        self.phase = Phase::Queued;
    }

    pub fn hold(&mut self, cause: Failure) {
        self.phase = Phase::Held(cause);
    }

    pub fn send(&mut self) {
        self.phase = Phase::Sent;
    }

    pub fn go_overdue(&mut self) {
        self.phase = Phase::Overdue;
    }

    /// Takes in readings, `None` for "no such series", or a failure.
    pub fn finish(
        &mut self,
        result: Result<Option<Stored>, Failure>,
        (sent_at, took): (Instant, Duration),
        now: Instant,
        settings: &Settings,
    ) {
        let is_hit: bool = matches!(&result, Ok(Some(stored)) if !stored.readings.is_empty());
        let earlier_misses: u32 = self.ending.as_ref().map_or(0, |end| end.misses);
        let misses: u32 = if is_hit { 0 } else { earlier_misses.saturating_add(1) };
        let mut ending = Ending { sent_at, at: now, took, failure: None, misses, rest_until: now };
        match result {
            Ok(Some(stored)) => (self.stored, self.denied) = (Some(stored), None),
            Ok(None) => {
                let since: Instant = self.denied.map_or(sent_at, |denied| denied.since);
                self.denied = Some(Denied { since, sent_at });
            }
            Err(failure) => ending.failure = Some(failure),
        }
        ending.rest_until = match misses {
            // The spread keeps slots that began together from staying in step.
            0 => ending.refresh_at(settings) - jittered(settings.max_age, 0.0, 0.05),
            _ => now + backoff(misses.saturating_add(3), LONGEST_BATCH_PAUSE),
        };
        (self.ending, self.phase) = (Some(ending), Phase::Planned);
    }
}

impl Ending {
    /// How long before an ask to send for its readings: time to take twice as long, and for the ask to
    /// come a little early. Never so long that they would be too old by then.
    fn lead(&self, settings: &Settings) -> Duration {
        (self.took * 2 + settings.max_age / 10).min((settings.max_age + self.took) / 2)
    }

    /// When to send for the next readings, so that they arrive before these are too old even if
    /// they take twice as long.
    fn refresh_at(&self, settings: &Settings) -> Instant {
        let lifetime: Duration = (settings.max_age * 9 / 10).saturating_sub(self.took * 2);
        self.sent_at + lifetime.max(settings.max_age / 3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::readings::MissingSample;

    const SECOND: Duration = Duration::from_secs(1);
    const SETTINGS: Settings = Settings::USUAL;

    fn some(sent_at: Instant) -> Result<Option<Stored>, Failure> {
        let readings =
            Arc::new(Readings { missing: vec![MissingSample::default()], ..Default::default() });
        Ok(Some(Stored { readings, sent_at, is_labelled: true }))
    }

    fn ask(slot: &mut Slot, now: Instant) -> Option<Priority> {
        slot.note_ask(now);
        slot.request(Need { arrived: now, until: now + 2 * SECOND, patience: 2 * SECOND });
        slot.plan(now, &SETTINGS).map(|due| due.priority)
    }

    #[test]
    fn one_ask_costs_one_fetch_and_two_make_a_forecast() {
        let (mut slot, start) = (Slot::default(), Instant::now());
        for now in [start, start + 15 * SECOND] {
            assert_eq!(slot.plan(now, &SETTINGS), None);
            assert_eq!(ask(&mut slot, now), Some(Priority::Urgent));
            slot.finish(some(now), (now, Duration::ZERO), now, &SETTINGS);
        }
        let due = slot.plan(start + 15 * SECOND, &SETTINGS).unwrap();
        assert_eq!((due.at - start, due.priority), (29 * SECOND, Priority::Background));
        assert_eq!(slot.plan(due.until, &SETTINGS), None);
        assert_eq!(slot.phase(), &Phase::Idle);
    }

    #[test]
    fn a_member_that_is_too_slow_to_wait_for_is_asked_ahead_from_the_second_ask_on() {
        let (mut slot, start) = (Slot::default(), Instant::now());
        ask(&mut slot, start);
        slot.finish(some(start), (start, 3 * SECOND), start + 3 * SECOND, &SETTINGS);
        let due = slot.plan(start + 3 * SECOND, &SETTINGS).unwrap();
        assert!(due.at + 3 * SECOND < start + 10 * SECOND && due.until >= start + 30 * SECOND);
        assert!(slot.patience(due.priority, &SETTINGS) > 6 * SECOND);
        assert_eq!(slot.patience(Priority::Urgent, &SETTINGS), 2 * SECOND);
    }

    #[test]
    fn a_sleeping_task_is_told_only_of_an_earlier_fetch_or_of_none() {
        let (mut slot, start) = (Slot::default(), Instant::now());
        let at = |seconds: u32| start + seconds * SECOND;
        for now in [at(0), at(30)] {
            ask(&mut slot, now);
            slot.finish(some(now), (now, Duration::ZERO), now, &SETTINGS);
        }
        assert_eq!(slot.plan(at(30), &SETTINGS).unwrap().at, at(59));
        assert!(slot.may_sleep_on(at(31), &SETTINGS) && !slot.may_sleep_on(at(59), &SETTINGS));
        slot.note_ask(at(32));
        assert!(!slot.may_sleep_on(at(32), &SETTINGS), "the period has shortened");
        slot.plan(at(32), &SETTINGS);
        slot.note_ask(at(34));
        assert!(slot.may_sleep_on(at(34), &SETTINGS));
        slot.stand_down();
        assert!(!slot.may_sleep_on(at(34), &SETTINGS));
    }

    #[test]
    fn standing_down_cancels_the_forecast_and_a_fetch_that_is_not_sent() {
        let (mut slot, start) = (Slot::default(), Instant::now());
        ask(&mut slot, start);
        slot.finish(some(start), (start, Duration::ZERO), start, &SETTINGS);
        ask(&mut slot, start + 15 * SECOND);
        slot.queue();
        assert!(slot.stand_down());
        assert_eq!(slot.plan(start + 15 * SECOND, &SETTINGS), None);
    }

    #[test]
    fn a_failure_is_retried_only_by_a_later_ask_and_keeps_the_readings() {
        let (mut slot, start) = (Slot::default(), Instant::now());
        ask(&mut slot, start);
        slot.finish(some(start), (start, Duration::ZERO), start, &SETTINGS);
        let now = start + 15 * SECOND;
        ask(&mut slot, now);
        slot.finish(Err(Failure::Timeout), (now, Duration::ZERO), now, &SETTINGS);
        assert_eq!(slot.plan(now + 9 * SECOND, &SETTINGS), None);
        assert_eq!(ask(&mut slot, now + SECOND / 2), None);
        assert_eq!(slot.failure(now + SECOND / 2), Some(Failure::Timeout));
        assert_eq!(ask(&mut slot, now + SECOND), Some(Priority::Urgent));
        assert!(slot.failure(now + SECOND).is_none() && slot.stored().is_some());
    }

    #[test]
    fn queries_wait_only_while_an_answer_can_come() {
        let (mut slot, now) = (Slot::default(), Instant::now());
        let down = Failure::status(503, "");
        slot.queue();
        assert_eq!(slot.failure(now), None);
        slot.hold(down.clone());
        assert_eq!(slot.failure(now), Some(down));
        slot.send();
        assert!(slot.failure(now).is_none() && slot.is_promising());
        slot.go_overdue();
        assert!(slot.failure(now) == Some(Failure::Timeout) && !slot.is_promising());
    }

    #[test]
    fn a_wider_fetch_that_brings_nothing_rests_ever_longer() {
        let (mut slot, now) = (Slot::default(), Instant::now());
        slot.finish(Ok(None), (now, Duration::ZERO), now, &SETTINGS);
        assert!(!slot.is_promising() && !slot.has_rested(now) && slot.has_rested(now + 4 * SECOND));
        (0..9).for_each(|_| slot.finish(Ok(None), (now, Duration::ZERO), now, &SETTINGS));
        assert!(!slot.has_rested(now + 40 * SECOND) && slot.has_rested(now + 60 * SECOND));
        slot.finish(some(now), (now, Duration::ZERO), now, &SETTINGS);
        assert!(slot.is_promising());
    }

    #[test]
    fn a_slot_that_a_wider_one_has_replaced_is_not_worth_keeping() {
        let (mut slot, now) = (Slot::default(), Instant::now());
        ask(&mut slot, now);
        slot.finish(some(now), (now, Duration::ZERO), now, &SETTINGS);
        slot.stand_down();
        slot.plan(now, &SETTINGS);
        assert!(slot.expire(DEMAND_MEMORY, false, &SETTINGS));
        slot.supersede(now + SECOND);
        assert!(!slot.expire(DEMAND_MEMORY, false, &SETTINGS));
    }

    #[tokio::test(start_paused = true)]
    async fn the_memory_of_a_series_ends_with_the_asks_or_with_a_credible_denial() {
        let idle = 900 * SECOND;
        for (wait, is_denied, is_kept) in
            [(800, false, true), (901, false, false), (59, true, true), (61, true, false)]
        {
            let (mut slot, now) = (Slot::default(), Instant::now());
            slot.note_ask(now);
            slot.finish(some(now), (now, Duration::ZERO), now, &SETTINGS);
            tokio::time::advance(wait * SECOND).await;
            slot.expire(idle, is_denied, &SETTINGS);
            assert_eq!(slot.stored().is_some(), is_kept, "{wait} s, {is_denied}");
        }
    }
}
