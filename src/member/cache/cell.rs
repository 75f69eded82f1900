//! A slot with its lock and its task. One task to a slot makes equal fetches share a request.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::{Instant, sleep_until};

use super::circuit_breaker::{CircuitBreaker, Pass, Sent};
use super::slot::{Due, Slot, Stored};
use crate::member::context::{Context, Settings};
use crate::member::index::Indexes;
use crate::member::rate_limiter::Priority;
use crate::member::source::{FetchProgress, Fetched, Sources};
use crate::model::failure::Failure;
use crate::model::query::{Api, Query};
use crate::model::readings::Readings;
use crate::model::rule::ReadingRule;
use crate::pacing::next_change;

/// What the cells of one cache share.
pub struct CacheState {
    pub api: Api,
    pub breaker: CircuitBreaker,
    pub context: Arc<Context>,
    pub indexes: Arc<Indexes>,
    pub sources: Arc<Sources>,
}

pub struct SlotCell {
    query: Arc<Query>,
    rule: ReadingRule,
    shared: Arc<CacheState>,
    slot: Mutex<Slot>,
    /// Queries wake only the task, and only the task wakes queries, so they cannot wake each other.
    wanted: Notify,
    changed: Notify,
}

impl Drop for SlotCell {
    fn drop(&mut self) {
        self.shared.context.shared.cache_entries.fetch_sub(1, Ordering::Relaxed);
    }
}

impl SlotCell {
    pub fn new(query: Arc<Query>, rule: ReadingRule, shared: Arc<CacheState>) -> Arc<Self> {
        shared.context.shared.cache_entries.fetch_add(1, Ordering::Relaxed);
        let (slot, wanted, changed) = Default::default();
        Arc::new(Self { query, rule, shared, slot, wanted, changed })
    }

    pub fn slot(&self) -> MutexGuard<'_, Slot> {
        self.slot.lock()
    }

    /// Completes at the task's first news after this call.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Applies `change`. If that reports news, the task is started or told.
    pub fn update(self: &Arc<Self>, change: impl FnOnce(&mut Slot) -> bool) {
        let mut slot = self.slot();
        if !change(&mut slot) {
            return;
        }
        let now = Instant::now();
        if slot.may_sleep_on(now, &self.settings()) {
            return;
        }
        let needs_task: bool = slot.wake(now, &self.settings());
        drop(slot);
        self.wanted.notify_waiters();
        if needs_task {
            self.shared.context.spawn(self.clone().run());
        }
    }

    fn settings(&self) -> Settings {
        self.shared.context.settings.under(self.rule)
    }

    /// A step of the task that waiting queries have to hear of.
    fn announce(&self, step: impl FnOnce(&mut Slot)) {
        step(&mut self.slot());
        self.changed.notify_waiters();
    }

    async fn run(self: Arc<Self>) {
        loop {
            let (wanted, now) = (self.wanted.notified(), Instant::now());
            let due: Option<Due> = self.slot().plan(now, &self.settings());
            // A query that still waits has to ask again.
            let Some(due) = due else { return self.changed.notify_waiters() };
            if due.at > now {
                next_change(wanted, due.at).await;
                continue;
            }
            // Boxed, so that the many tasks that are only sleeping stay small.
            Box::pin(async {
                tokio::select! {
                    biased;
                    () = self.until_not_due(due.priority) => {}
                    may_send = self.wait_for_turn(due.priority) => if may_send { self.fetch(due.priority).await },
                }
            })
            .await;
        }
    }

    /// Completes when nobody wants the fetch any more, or it belongs in the rate limiter's other line.
    async fn until_not_due(&self, priority: Priority) {
        loop {
            let (wanted, now) = (self.wanted.notified(), Instant::now());
            let due = self.slot().next_fetch(now, &self.settings());
            let Some(due) = due.filter(|due| due.at <= now && due.priority == priority) else {
                return;
            };
            next_change(wanted, due.until).await;
        }
    }

    /// Passes the circuit breaker and then the rate limiter. Returns whether to send.
    async fn wait_for_turn(&self, priority: Priority) -> bool {
        let breaker: &CircuitBreaker = &self.shared.breaker;
        loop {
            // A batch makes a poor probe: it may fail where every real query works.
            if breaker.is_open() && !self.slot().is_asked(Instant::now()) {
                self.announce(|slot| _ = slot.stand_down());
                return false;
            }
            let pass: Pass = match breaker.admit(&self.query, Instant::now()) {
                Ok(pass) => pass,
                Err((cause, _)) => {
                    self.announce(|slot| slot.hold(cause));
                    breaker.wait_for_pass(&self.query).await
                }
            };
            if self.shared.sources.of(&self.query).is_some_and(|it| it.shares_requests()) {
                return true;
            }
            self.slot().queue();
            tokio::select! {
                biased;
                () = breaker.until_void(pass) => {}
                () = self.shared.context.rate_limiter.take_for(self.query.party(), priority) => return true,
            }
        }
    }

    async fn fetch(&self, priority: Priority) {
        let CacheState { api, breaker, context, sources, .. } = &*self.shared;
        let sent_at = Instant::now();
        let (is_asked, has_failed, patience): (bool, bool, Duration) = {
            let mut slot = self.slot();
            slot.send();
            (slot.is_asked(sent_at), slot.has_failed(), slot.patience(priority, &self.settings()))
        };
        let report = |failure: Option<&Failure>| {
            let sent =
                Sent { query: &self.query, at: sent_at, is_witness: is_asked && !has_failed };
            breaker.record(sent, failure, Instant::now());
            match failure {
                None => context.health.answered(sent_at, true),
                Some(cause) if is_asked => context.health.fail(api.group(), cause),
                Some(cause) => tracing::debug!(%cause, "a batch failed"),
            }
        };
        let (source, progress) = (sources.of(&self.query), FetchProgress::new(sent_at, self.rule));
        let mut fetching = match &source {
            Some(source) => source.fetch(&self.query, &progress),
            None => Box::pin(std::future::ready(Ok(None))),
        };
        let fetched: Fetched = tokio::select! {
            biased;
            fetched = &mut fetching => fetched,
            () = self.until_overdue(&progress, sent_at, patience) => {
                // Queries stop waiting now. The fetch goes on, so a slow member still fills the cache.
                report(Some(&Failure::Timeout));
                self.announce(Slot::go_overdue);
                fetching.await
            }
        };
        report(fetched.as_ref().err());
        let (took, sent_at) = (sent_at.elapsed().max(progress.took()), progress.sent_at());
        let result = fetched.map(|readings| self.to_stored(readings?, sent_at));
        self.announce(|slot| {
            slot.finish(result, (sent_at, took), Instant::now(), &self.settings())
        });
    }

    /// A list of a whole cluster may take as long as the member keeps sending.
    async fn until_overdue(&self, progress: &FetchProgress, sent_at: Instant, patience: Duration) {
        while let Some(heard_at) = progress.silent_since() {
            let since: Instant = if self.query.is_whole_cluster() { heard_at } else { sent_at };
            if Instant::now() >= since + patience {
                return;
            }
            sleep_until(since + patience).await;
        }
        std::future::pending().await
    }

    /// An empty list of pods is an answer, while no value for a single thing is "no such series".
    fn to_stored(&self, mut readings: Readings, sent_at: Instant) -> Option<Stored> {
        let is_labelled: bool = match self.query.kind() {
            Some(kind) => self.shared.indexes.of(kind).read(|objects| {
                readings
                    .fill_labels(&self.query, |space, name| objects.labels(space, name).cloned())
            }),
            None if readings.is_empty() => return None,
            None => false,
        };
        readings.reservation = self.shared.context.quota.reserve(readings.weight());
        Some(Stored { readings: Arc::new(readings), sent_at, is_labelled })
    }
}
