//! One query's way through a cache: which slot answers it, which is kept warm, and how long it waits.
//!
//! A batch is our own idea. It serves a query only if it has a reading for every object that
//! the index knows for it. Where it has not, fails or is slow, the query's own fetch decides.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use tokio::time::Instant;

use super::cell::{CacheState, SlotCell};
use super::slot::{Fresh, Need, Phase, Slot, Stored};
use super::tuning::{BATCH_WAIT_DIVISOR, PATIENCE_PER_POD};
use crate::member::index::Index;
use crate::member::outcome::{Denial, Earlier, Outcome, Samples};
use crate::model::failure::Failure;
use crate::model::query::{Pick, Query};
use crate::model::readings::{MissingSample, Readings};
use crate::pacing::next_change;

/// A slot whose query contains the one that is asked.
pub struct Batch {
    pub cell: Arc<SlotCell>,
    /// Whether fetching it is cheaper than fetching its parts.
    pub pays: bool,
    /// The objects that it holds, if it is a list of a whole cluster.
    pub cluster_size: usize,
}

pub struct Lookup<'a> {
    pub shared: &'a CacheState,
    /// By the query's rule, or else `--max-age`.
    pub max_age: Duration,
    pub query: &'a Query,
    pub arrived: Instant,
    /// The query's own slot, which need not exist while a batch serves it.
    pub own: Option<Arc<SlotCell>>,
    /// The widest first.
    pub batches: Vec<Batch>,
}

/// What the batches' slots can do for a query.
enum Prospect {
    Serving(Samples),
    Coming,
    Nothing,
}

impl Lookup<'_> {
    fn index(&self) -> Option<&Index> {
        self.query.kind().map(|kind| self.shared.indexes.of(kind))
    }

    fn patience(&self, cluster_size: usize) -> Duration {
        self.shared.context.settings.member_timeout + PATIENCE_PER_POD * cluster_size as u32
    }

    /// The answer, if it is in memory. Either way, the right slot is kept warm.
    pub fn answer_now(&self) -> Option<Outcome> {
        self.step().ok()
    }

    /// Waits for a fetch. `cluster_size` counts the pods if all of them are asked for.
    pub async fn wait(
        &self,
        own: &Arc<SlotCell>,
        cluster_size: usize,
        deadline: Instant,
    ) -> Result<Outcome, Failure> {
        let patience: Duration = self.patience(cluster_size);
        let batch_until: Instant =
            self.arrived + (deadline - self.arrived).min(patience) / BATCH_WAIT_DIVISOR;
        let mut until: Instant = deadline.min(self.arrived + patience);
        // This never changes. One that followed the clock would be news at every look.
        let last_moment: Instant = if self.query.is_whole_cluster() { deadline } else { until };
        let need = Need { arrived: self.arrived, until: last_moment, patience };
        let mut is_sent: bool = false;
        loop {
            let cells = self.batches.iter().map(|batch| &batch.cell).chain([own]);
            let changes = cells.map(|cell| cell.changed()).chain([self.shared.breaker.changed()]);
            let changes = select_all(changes.map(Box::pin));
            let now = Instant::now();
            let wake_at: Instant = match self.step() {
                Ok(outcome) => return Ok(outcome),
                Err(Prospect::Coming) if now < batch_until => batch_until,
                Err(_) => {
                    let was_sent: bool = is_sent;
                    is_sent = *own.slot().phase() == Phase::Sent;
                    // A list of a whole cluster is waited for until its fetch turns overdue.
                    if (is_sent || was_sent) && self.query.is_whole_cluster() {
                        until = deadline.min(now + patience);
                    }
                    own.update(|slot| slot.note_ask(self.arrived) | slot.request(need));
                    if let Some(failure) = self.known_failure(own, now, now < until) {
                        return Err(failure);
                    }
                    if now >= until {
                        let cause = if is_sent { Failure::Timeout } else { Failure::RateLimited };
                        return Err(cause);
                    }
                    until
                }
            };
            next_change(changes, wake_at).await;
        }
    }

    /// Why waiting any longer is of no use.
    fn known_failure(&self, own: &SlotCell, now: Instant, has_time: bool) -> Option<Failure> {
        let (breaker, slot) = (&self.shared.breaker, own.slot());
        let may_close: bool =
            has_time && matches!(slot.phase(), Phase::Held(_)) && breaker.may_close();
        // A probe of an API that hangs is sent, but not waited for.
        let hang =
            || breaker.outage(Some(self.query), now).filter(|cause| *cause == Failure::Timeout);
        slot.failure(self.arrived).filter(|_| !may_close).or_else(hang)
    }

    /// The newest fresh answer, or else what can be hoped for from the batches' slots.
    fn step(&self) -> Result<Outcome, Prospect> {
        let prospect: Prospect = self.consult_batches();
        let own_answer = self.own.as_ref().and_then(|own| {
            own.update(|slot| match &prospect {
                Prospect::Serving(view) => {
                    slot.supersede(view.sent_at);
                    slot.stand_down()
                }
                Prospect::Coming if slot.fresh(self.arrived, self.max_age).is_none() => false,
                Prospect::Coming | Prospect::Nothing => slot.note_ask(self.arrived),
            });
            match own.slot().fresh(self.arrived, self.max_age)? {
                Fresh::Readings(stored) => Some(Some(stored.clone())),
                Fresh::NoSeries => Some(None),
            }
        });
        match (own_answer, prospect) {
            (Some(Some(stored)), _) => Ok(Outcome::Fresh(self.view(&stored, false))),
            (Some(None), _) => Ok(Outcome::NoSeries(self.earlier())),
            (None, Prospect::Serving(view)) => Ok(Outcome::Fresh(view)),
            (None, prospect) => Err(prospect),
        }
    }

    /// Finds a batch's slot that serves the query, and keeps the widest useful one that pays warm.
    fn consult_batches(&self) -> Prospect {
        let mut prospect = Prospect::Nothing;
        let mut needs_warming: bool = !self.batches.is_empty() && !self.shared.breaker.is_open();
        for Batch { cell, pays, cluster_size } in &self.batches {
            let (fresh, is_promising): (Option<Stored>, bool) = {
                let mut slot = cell.slot();
                let max_age: Duration = self.max_age;
                // What a namespace's slot held before the whole cluster's took over is a second copy.
                if let Prospect::Serving(view) = &prospect
                    && !slot.is_asked(self.arrived)
                    && slot.fresh(self.arrived, max_age).is_none()
                {
                    slot.supersede(view.sent_at);
                }
                match slot.fresh(self.arrived, max_age) {
                    Some(Fresh::Readings(stored)) if stored.is_divisible() => {
                        (Some(stored.clone()), false)
                    }
                    Some(_) => (None, false),
                    None => (None, slot.is_promising()),
                }
            };
            let view: Option<Samples> = fresh.as_ref().and_then(|stored| self.whole_view(stored));
            let is_useful: bool = is_promising || view.is_some();
            if *pays && needs_warming {
                let patience: Duration = self.patience(*cluster_size);
                let need = Need { arrived: self.arrived, until: self.arrived + patience, patience };
                cell.update(|slot| {
                    let is_worth_a_try: bool = is_promising || slot.has_rested(self.arrived);
                    (is_useful && slot.note_use(self.arrived))
                        | (fresh.is_none() && is_worth_a_try && slot.request(need))
                });
                needs_warming = !is_useful;
                if is_promising && matches!(prospect, Prospect::Nothing) {
                    prospect = Prospect::Coming;
                }
            }
            match (view, &prospect) {
                (Some(view), Prospect::Serving(known)) if view.sent_at <= known.sent_at => {}
                (Some(view), _) => prospect = Prospect::Serving(view),
                (None, _) => {}
            }
        }
        prospect
    }

    /// What is left of earlier answers. Readings that are usable and whole come first.
    pub fn earlier(&self) -> Earlier {
        let stored = |cell: &SlotCell| cell.slot().stored().cloned();
        let own = self.own.as_deref().and_then(stored).map(|it| (self.view(&it, false), true));
        let batches = self
            .batches
            .iter()
            .filter_map(|batch| stored(&batch.cell))
            .filter(Stored::is_divisible)
            .filter_map(|it| {
                let view: Samples = self.view(&it, true);
                let is_whole: bool = self.is_whole(&it, &view);
                (!view.rows.is_empty()).then_some((view, is_whole))
            });
        let best = batches.chain(own).max_by_key(|(view, is_whole)| {
            (
                view.sent_at.elapsed() <= self.shared.context.settings.max_stale,
                *is_whole,
                view.sent_at,
            )
        });
        let denial = self.own.as_ref().and_then(|own| denial(self.shared, self.query, &own.slot()));
        Earlier { last: best.map(|(view, _)| view), denial }
    }

    /// The part of a batch's readings that answers the query, if nothing is lacking there.
    fn whole_view(&self, stored: &Stored) -> Option<Samples> {
        Some(self.view(stored, true)).filter(|view| self.is_whole(stored, view))
    }

    fn is_whole(&self, stored: &Stored, view: &Samples) -> bool {
        let rows = view.rows.iter().map(|row| view.readings.key_at(self.query, *row));
        let missing = view
            .missing
            .iter()
            .map(|missing_sample| (&*missing_sample.namespace, &*missing_sample.name));
        (stored.is_labelled || !matches!(self.query.pick, Pick::Matching(_)))
            && self
                .index()
                .is_some_and(|index| index.is_covered_by(self.query, rows.chain(missing)))
    }

    fn view(&self, stored: &Stored, is_batch: bool) -> Samples {
        let (query, readings): (&Query, &Readings) = (self.query, &stored.readings);
        // The member has applied the selector of a query that it was sent.
        let is_applied: bool = !is_batch && matches!(query.pick, Pick::Matching(_));
        let mut rows: Vec<u32> =
            readings.select(query, if is_applied { &Pick::All } else { &query.pick });
        let is_asked_for = |missing_sample: &&MissingSample| {
            !is_batch
                || query.namespace.as_ref().is_none_or(|asked| **asked == *missing_sample.namespace)
                    && query.pick.admits(&missing_sample.name, &missing_sample.labels)
        };
        let mut missing: Vec<&MissingSample> =
            readings.missing.iter().filter(is_asked_for).collect();
        if let Some(index) = self.index() {
            index.drop_deleted(&mut rows, stored.sent_at, |row| readings.key_at(query, *row));
            index.drop_deleted(&mut missing, stored.sent_at, |&missing_sample| {
                (&missing_sample.namespace, &missing_sample.name)
            });
        }
        let missing: Vec<MissingSample> = missing.into_iter().cloned().collect();
        Samples { readings: stored.readings.clone(), rows, missing, sent_at: stored.sent_at }
    }
}

pub fn denial(shared: &CacheState, query: &Query, slot: &Slot) -> Option<Denial> {
    let denied = slot.denied()?;
    let source = shared.sources.of(query);
    let is_credible: bool = source.is_none_or(|it| it.has_offered_metrics_since(denied.since));
    Some(Denial { sent_at: denied.sent_at, is_credible })
}
