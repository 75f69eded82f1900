//! Knows when one of a member's APIs is down as a whole, so that queries do not wait for it and
//! it gets one probe a second instead of every refresh.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::client::failure::Failure;

/// How long a failure is believed without fresh evidence. It outlasts one hung request.
pub const FAILURE_MEMORY: Duration = Duration::from_secs(20);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Gate(Mutex<State>);

#[derive(Default)]
struct State {
    outage: Option<Outage>,
    last_answer: Option<Instant>,
    last_recovery: Option<Instant>,
}

struct Outage {
    cause: Failure,
    closed_until: Instant,
    next_probe: Instant,
    believed_until: Instant,
}

impl State {
    fn outage(&mut self, now: Instant) -> Option<&mut Outage> {
        self.outage.as_mut().filter(|outage| now < outage.believed_until)
    }
}

impl Gate {
    pub fn outage(&self, now: Instant) -> Option<Failure> {
        self.0.lock().outage(now).map(|outage| outage.cause.clone())
    }

    pub fn has_recovered_since(&self, time: Instant) -> bool {
        self.0.lock().last_recovery >= Some(time)
    }

    /// Takes in how a request sent at `sent` ended. `is_repeat` says that the same request failed
    /// last time too.
    pub fn record(
        &self,
        outcome: Result<(), &Failure>,
        sent: Instant,
        is_repeat: bool,
        now: Instant,
    ) {
        match outcome {
            Err(cause) if cause.is_general() => self.failed(cause, sent, is_repeat, now),
            _ => self.answered(now),
        }
    }

    /// Whether a request may be sent now.
    pub fn admit(&self, now: Instant) -> Result<(), Failure> {
        match self.0.lock().outage(now) {
            Some(outage) if now < outage.next_probe => return Err(outage.cause.clone()),
            Some(outage) => outage.next_probe = now + PROBE_INTERVAL,
            None => {}
        }
        Ok(())
    }

    /// Records that the API answered a request, well or badly.
    fn answered(&self, now: Instant) {
        let mut state = self.0.lock();
        state.last_answer = Some(now);
        // An answer to an earlier request does not lift a `Retry-After`.
        let is_over = |outage: &mut Outage| match outage.cause {
            Failure::Throttled(_) => now >= outage.closed_until,
            _ => true,
        };
        if state.outage.take_if(is_over).is_some() {
            state.last_recovery = Some(now);
        }
    }

    fn failed(&self, cause: &Failure, sent: Instant, is_repeat: bool, now: Instant) {
        let mut state = self.0.lock();
        let wait: Duration = match (cause, state.outage(now)) {
            (Failure::Throttled(wait), _) => *wait,
            (_, Some(outage)) => {
                outage.believed_until = outage.believed_until.max(now + FAILURE_MEMORY);
                return;
            }
            // One request that hangs while others are answered says nothing about the API.
            (_, None) => {
                if is_repeat || state.last_answer > Some(sent) {
                    return;
                }
                Duration::ZERO
            }
        };
        let next_probe: Instant = now + wait;
        state.outage = Some(Outage {
            cause: cause.clone(),
            closed_until: next_probe,
            next_probe,
            believed_until: next_probe + FAILURE_MEMORY,
        });
    }

    pub fn reopen(&self, now: Instant) {
        *self.0.lock() = State { last_recovery: Some(now), ..State::default() };
    }
}
