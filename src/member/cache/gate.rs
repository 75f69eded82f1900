//! Knows when one of a member's APIs is down as a whole. It then gets one probe a second, and
//! nothing at all during a `Retry-After`.

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

use super::tuning::{FAILURE_MEMORY, PROBE_INTERVAL, STRIKES};
use crate::model::failure::Failure;
use crate::pacing::next_change;

#[derive(Debug)]
enum Position {
    /// With the number of queries that have failed since the last answer.
    Open {
        strikes: u32,
    },
    Closed {
        cause: Failure,
        next_probe: Instant,
        confirmed_at: Instant,
        is_probing: bool,
    },
}

#[derive(Debug)]
struct State {
    position: Position,
    last_answer: Option<Instant>,
    /// The end of the latest `Retry-After`.
    quiet_until: Option<Instant>,
    /// Grows whenever the passes that were handed out become void.
    closings: u64,
}

/// Leave to send one request, unless the gate closes first.
#[derive(Clone, Copy, Debug)]
pub struct Pass(u64);

/// One request, as far as the gate cares.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at: Instant,
    /// False if its failure says nothing about the API: a wider fetch is our own idea, and a query
    /// that failed last time may be broken alone.
    pub is_witness: bool,
}

pub struct Gate {
    state: Mutex<State>,
    changed: Notify,
    /// Held by the next to probe. Tokio's mutex is first come, first served, so that one broken
    /// query cannot take every probe.
    line: tokio::sync::Mutex<()>,
}

/// Whether other requests to the same API would fare no better. An adapter's 500 is about one
/// metric, while 502 to 504 are the aggregator's words for an adapter that is down.
fn is_outage(failure: &Failure) -> bool {
    matches!(
        failure,
        Failure::Settings(_)
            | Failure::Unreachable(_)
            | Failure::Timeout
            | Failure::Status { code: 401 | 502..=504, .. }
    )
}

impl Default for Gate {
    fn default() -> Self {
        let position = Position::Open { strikes: 0 };
        let state = State { position, last_answer: None, quiet_until: None, closings: 0 };
        Self { state: Mutex::new(state), changed: Notify::new(), line: Default::default() }
    }
}

impl Gate {
    pub fn is_closed(&self) -> bool {
        matches!(self.state.lock().position, Position::Closed { .. })
    }

    /// Why it is closed, if the evidence is recent.
    pub fn outage(&self, now: Instant) -> Option<Failure> {
        let state = self.state.lock();
        let Position::Closed { cause, confirmed_at, .. } = &state.position else { return None };
        (now < *confirmed_at + FAILURE_MEMORY || Some(now) < state.quiet_until)
            .then(|| cause.clone())
    }

    /// Whether it is open, or a probe is under way that may open it at any moment.
    pub fn may_open(&self) -> bool {
        !matches!(self.state.lock().position, Position::Closed { is_probing: false, .. })
    }

    /// Completes at the first news after this call.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// A pass, or else the cause and the time of the next probe.
    pub fn admit(&self, now: Instant) -> Result<Pass, (Failure, Instant)> {
        let mut state = self.state.lock();
        if let Position::Closed { cause, next_probe, is_probing, .. } = &mut state.position {
            if now < *next_probe {
                return Err((cause.clone(), *next_probe));
            }
            (*next_probe, *is_probing) = (now + PROBE_INTERVAL, true);
        }
        Ok(Pass(state.closings))
    }

    pub async fn wait_for_pass(&self) -> Pass {
        let _turn = self.line.lock().await;
        loop {
            let changed = self.changed.notified();
            match self.admit(Instant::now()) {
                Ok(pass) => return pass,
                Err((_, next_probe)) => next_change(changed, next_probe).await,
            }
        }
    }

    pub async fn until_void(&self, pass: Pass) {
        loop {
            let changed = self.changed.notified();
            if self.state.lock().closings != pass.0 {
                return;
            }
            changed.await;
        }
    }

    /// Takes in how a request ended.
    pub fn record(&self, sent: Sent, failure: Option<&Failure>, now: Instant) {
        let mut state = self.state.lock();
        let is_news: bool = match failure {
            Some(cause @ Failure::Throttled(wait)) => {
                let until: Instant = state.quiet_until.unwrap_or(now).max(now + *wait);
                state.quiet_until = Some(until);
                state.close(cause, until, now)
            }
            // What an earlier request brings does not lift a `Retry-After`.
            _ if Some(now) < state.quiet_until => false,
            Some(cause) if is_outage(cause) => state.strike(cause, sent, now),
            _ => {
                state.last_answer = Some(now);
                state.open()
            }
        };
        if is_news {
            self.changed.notify_waiters();
        }
    }

    /// Forgets every failure, because the credentials have changed.
    pub fn reopen(&self) {
        let mut state = self.state.lock();
        state.quiet_until = None;
        state.open();
        self.changed.notify_waiters();
    }
}

/// Each returns whether there is news for those who wait.
impl State {
    fn open(&mut self) -> bool {
        let old: Position = std::mem::replace(&mut self.position, Position::Open { strikes: 0 });
        matches!(old, Position::Closed { .. })
    }

    fn close(&mut self, cause: &Failure, next_probe: Instant, now: Instant) -> bool {
        self.position = Position::Closed {
            cause: cause.clone(),
            next_probe,
            confirmed_at: now,
            is_probing: false,
        };
        self.closings += 1;
        true
    }

    fn strike(&mut self, failure: &Failure, sent: Sent, now: Instant) -> bool {
        match &mut self.position {
            Position::Closed { cause, confirmed_at, is_probing, .. } => {
                (*cause, *confirmed_at, *is_probing) = (failure.clone(), now, false);
                true
            }
            // A request that fails while others are answered says nothing about the API.
            Position::Open { .. } if !sent.is_witness || self.last_answer > Some(sent.at) => false,
            Position::Open { strikes } => {
                *strikes += 1;
                // Further proof of a hang would cost each query its whole timeout.
                (*strikes >= STRIKES || *failure == Failure::Timeout)
                    && self.close(failure, now, now)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn only_witnesses_of_an_outage_close_it() {
        let now = Instant::now();
        for (failure, is_witness, times, closes) in [
            (Failure::status(503, ""), true, 2, false),
            (Failure::status(503, ""), true, 3, true),
            (Failure::status(503, ""), false, 9, false),
            (Failure::status(500, ""), true, 9, false),
            (Failure::Unreachable(String::new()), true, 3, true),
            (Failure::Timeout, true, 1, true),
            (Failure::Timeout, false, 9, false),
            (Failure::Throttled(SECOND), false, 1, true),
        ] {
            let gate = Gate::default();
            (0..times).for_each(|_| gate.record(Sent { at: now, is_witness }, Some(&failure), now));
            assert_eq!(gate.is_closed(), closes, "{times} times {failure}, {is_witness}");
        }
    }

    #[test]
    fn a_hang_beside_answers_is_no_outage() {
        let (gate, now) = (Gate::default(), Instant::now());
        let sent = Sent { at: now, is_witness: true };
        gate.record(sent, None, now + SECOND);
        gate.record(sent, Some(&Failure::Timeout), now + 2 * SECOND);
        assert!(!gate.is_closed());
    }

    #[test]
    fn a_closed_gate_admits_one_probe_a_second_and_opens_at_an_answer() {
        let (gate, now) = (Gate::default(), Instant::now());
        let sent = Sent { at: now, is_witness: true };
        gate.record(sent, Some(&Failure::Timeout), now);
        let admitted = (0..50).filter(|tenth| gate.admit(now + SECOND * *tenth / 10).is_ok());
        assert_eq!(admitted.count(), 5);
        assert_eq!(gate.outage(now + FAILURE_MEMORY), None);
        gate.record(sent, Some(&Failure::status(500, "")), now);
        assert!(!gate.is_closed());
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_voids_passes_and_outlasts_earlier_answers() {
        let (gate, now) = (Gate::default(), Instant::now());
        let (sent, pass) = (Sent { at: now, is_witness: true }, gate.admit(now).unwrap());
        gate.record(sent, Some(&Failure::Throttled(10 * SECOND)), now);
        gate.record(sent, Some(&Failure::Throttled(SECOND)), now);
        gate.record(sent, None, now + SECOND);
        tokio::time::timeout(SECOND, gate.until_void(pass)).await.unwrap();
        gate.wait_for_pass().await;
        assert_eq!(now.elapsed().as_secs(), 10);
    }
}
