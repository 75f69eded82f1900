//! Knows when one of a member's APIs is down as a whole. It then gets one probe a second, and
//! nothing at all during a `Retry-After`.
//!
//! A hang may be one slow metric or one large namespace, so it is held only against the queries
//! that are like those that hung.

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

use super::tuning::{FAILURE_MEMORY, FAILURE_THRESHOLD, PROBE_INTERVAL};
use crate::member::identity::hash;
use crate::model::failure::Failure;
use crate::model::query::{Query, Series};
use crate::pacing::next_change;

#[derive(Debug)]
enum Circuit {
    /// Requests pass. This many queries have failed since the last answer.
    Closed { failures: u32 },
    /// Requests are held.
    Open(Outage),
    /// A probe is under way, whose answer would close the circuit.
    HalfOpen(Outage),
}

#[derive(Clone, Debug)]
struct Outage {
    cause: Failure,
    next_probe: Instant,
    confirmed_at: Instant,
    /// The hashes of the namespace and of the metric that all failed requests share, where they do.
    common: [Option<u64>; 2],
}

#[derive(Debug)]
struct BreakerState {
    circuit: Circuit,
    last_answer: Option<Instant>,
    /// The end of the latest `Retry-After`.
    quiet_until: Option<Instant>,
    /// Grows whenever the passes that were handed out become void.
    openings: u64,
}

/// Leave to send one request, unless the circuit opens first.
#[derive(Clone, Copy, Debug)]
pub struct Pass(u64);

/// One request, as far as the breaker cares.
#[derive(Clone, Copy, Debug)]
pub struct Sent<'a> {
    pub query: &'a Query,
    pub at: Instant,
    /// False if its failure says nothing about the API: a batch is our own idea, and a query that
    /// failed last time may be broken alone.
    pub is_witness: bool,
}

pub struct CircuitBreaker {
    state: Mutex<BreakerState>,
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
            | Failure::Untrusted(_)
            | Failure::Timeout
            | Failure::Status { code: 401 | 502..=504, .. }
    )
}

fn traits(query: &Query) -> [Option<u64>; 2] {
    let metric: &str = match &query.series {
        Series::Usage(kind) => kind.resource(),
        Series::Custom { metric, .. } | Series::External { metric } => metric,
    };
    [query.party(), metric].map(|name| Some(hash(name)))
}

impl Outage {
    fn concerns(&self, query: &Query) -> bool {
        let mut pairs = self.common.into_iter().zip(traits(query));
        self.cause != Failure::Timeout
            || pairs.all(|(common, own)| common.is_none() || common == own)
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        let circuit = Circuit::Closed { failures: 0 };
        let state = BreakerState { circuit, last_answer: None, quiet_until: None, openings: 0 };
        Self { state: Mutex::new(state), changed: Notify::new(), line: Default::default() }
    }
}

impl CircuitBreaker {
    pub fn is_open(&self) -> bool {
        self.state.lock().outage().is_some()
    }

    /// Why it is open for `query`, or for any, if the evidence is recent.
    pub fn outage(&self, query: Option<&Query>, now: Instant) -> Option<Failure> {
        let state = self.state.lock();
        let outage: &Outage =
            state.outage().filter(|it| query.is_none_or(|own| it.concerns(own)))?;
        (now < outage.confirmed_at + FAILURE_MEMORY || Some(now) < state.quiet_until)
            .then(|| outage.cause.clone())
    }

    /// Whether it is closed, or may be at any moment.
    pub fn may_close(&self) -> bool {
        !matches!(self.state.lock().circuit, Circuit::Open(_))
    }

    /// Completes at the first news after this call.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// A pass, or else the cause and the time of the next probe.
    pub fn admit(&self, query: &Query, now: Instant) -> Result<Pass, (Failure, Instant)> {
        let mut state = self.state.lock();
        if let Some(outage) = state.outage().filter(|outage| outage.concerns(query)).cloned() {
            if now < outage.next_probe {
                return Err((outage.cause, outage.next_probe));
            }
            state.circuit =
                Circuit::HalfOpen(Outage { next_probe: now + PROBE_INTERVAL, ..outage });
        }
        Ok(Pass(state.openings))
    }

    pub async fn wait_for_pass(&self, query: &Query) -> Pass {
        let _turn = self.line.lock().await;
        loop {
            let changed = self.changed.notified();
            match self.admit(query, Instant::now()) {
                Ok(pass) => return pass,
                Err((_, next_probe)) => next_change(changed, next_probe).await,
            }
        }
    }

    pub async fn until_void(&self, pass: Pass) {
        loop {
            let changed = self.changed.notified();
            if self.state.lock().openings != pass.0 {
                return;
            }
            changed.await;
        }
    }

    /// Takes in how a request ended.
    pub fn record(&self, sent: Sent<'_>, failure: Option<&Failure>, now: Instant) {
        let mut state = self.state.lock();
        let is_news: bool = match failure {
            Some(cause @ Failure::Throttled(wait)) => {
                let until: Instant = state.quiet_until.unwrap_or(now).max(now + *wait);
                state.quiet_until = Some(until);
                state.open(cause, sent, until, now)
            }
            // What an earlier request brings does not lift a `Retry-After`.
            _ if Some(now) < state.quiet_until => false,
            Some(cause) if is_outage(cause) => state.fail(cause, sent, now),
            _ => {
                state.last_answer = Some(now);
                state.close()
            }
        };
        if is_news {
            self.changed.notify_waiters();
        }
    }

    /// Forgets every failure, because the credentials have changed.
    pub fn reset(&self) {
        let mut state = self.state.lock();
        state.quiet_until = None;
        state.close();
        self.changed.notify_waiters();
    }
}

/// Each transition returns whether there is news for those who wait.
impl BreakerState {
    fn outage(&self) -> Option<&Outage> {
        match &self.circuit {
            Circuit::Closed { .. } => None,
            Circuit::Open(outage) | Circuit::HalfOpen(outage) => Some(outage),
        }
    }

    fn close(&mut self) -> bool {
        let old: Circuit = std::mem::replace(&mut self.circuit, Circuit::Closed { failures: 0 });
        !matches!(old, Circuit::Closed { .. })
    }

    fn open(&mut self, cause: &Failure, sent: Sent<'_>, next_probe: Instant, now: Instant) -> bool {
        let (cause, common) = (cause.clone(), traits(sent.query));
        self.circuit = Circuit::Open(Outage { cause, next_probe, confirmed_at: now, common });
        self.openings += 1;
        true
    }

    fn fail(&mut self, cause: &Failure, sent: Sent<'_>, now: Instant) -> bool {
        match &mut self.circuit {
            Circuit::Open(old) | Circuit::HalfOpen(old) => {
                let own: [Option<u64>; 2] = traits(sent.query);
                let common = [0, 1].map(|at| old.common[at].filter(|it| Some(*it) == own[at]));
                let outage = Outage { cause: cause.clone(), confirmed_at: now, common, ..*old };
                self.circuit = Circuit::Open(outage);
                true
            }
            // A request that fails while others are answered says nothing about the API.
            Circuit::Closed { .. } if !sent.is_witness || self.last_answer > Some(sent.at) => false,
            Circuit::Closed { failures } => {
                *failures += 1;
                // Further proof of a hang would cost each query its whole timeout.
                (*failures >= FAILURE_THRESHOLD || *cause == Failure::Timeout)
                    && self.open(cause, sent, now, now)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::query::Pick;

    const SECOND: Duration = Duration::from_secs(1);

    /// From `NAMESPACE/METRIC`.
    fn query(names: &str) -> Query {
        let (namespace, metric) = names.split_once('/').unwrap();
        let series = Series::External { metric: metric.to_owned() };
        Query { series, namespace: Some(namespace.to_owned()), pick: Pick::All }
    }

    #[test]
    fn only_witnesses_of_an_outage_open_it() {
        let (at, query) = (Instant::now(), &query("n/m"));
        for (failure, is_witness, times, opens) in [
            (Failure::status(503, ""), true, 2, false),
            (Failure::status(503, ""), true, 3, true),
            (Failure::status(503, ""), false, 9, false),
            (Failure::status(500, ""), true, 9, false),
            (Failure::Unreachable(String::new()), true, 3, true),
            (Failure::Timeout, true, 1, true),
            (Failure::Timeout, false, 9, false),
            (Failure::Throttled(SECOND), false, 1, true),
        ] {
            let (breaker, sent) = (CircuitBreaker::default(), Sent { query, at, is_witness });
            (0..times).for_each(|_| breaker.record(sent, Some(&failure), at));
            assert_eq!(breaker.is_open(), opens, "{times} times {failure}, {is_witness}");
        }
    }

    #[test]
    fn a_hang_is_held_only_against_queries_like_it() {
        let at = Instant::now();
        for (hung, held) in [
            ("a/x a/x", "a/x"),
            ("a/x b/x", "a/x c/x"),
            ("a/x a/y", "a/x a/z"),
            ("a/x b/y", "a/x a/z c/x c/z"),
        ] {
            let breaker = CircuitBreaker::default();
            for query in &hung.split(' ').map(query).collect::<Vec<_>>() {
                breaker.record(Sent { query, at, is_witness: true }, Some(&Failure::Timeout), at);
            }
            assert!(breaker.admit(&query("a/x"), at).is_ok(), "the first probe");
            for asked in ["a/x", "a/z", "c/x", "c/z"] {
                let (own, is_held) = (query(asked), held.contains(asked));
                assert_eq!(breaker.outage(Some(&own), at).is_some(), is_held, "{hung}: {asked}");
                assert_eq!(breaker.admit(&own, at).is_err(), is_held, "{hung}: {asked}");
            }
        }
    }

    #[test]
    fn a_hang_beside_answers_is_no_outage() {
        let (breaker, now) = (CircuitBreaker::default(), Instant::now());
        let sent = Sent { query: &query("n/m"), at: now, is_witness: true };
        breaker.record(sent, None, now + SECOND);
        breaker.record(sent, Some(&Failure::Timeout), now + 2 * SECOND);
        assert!(!breaker.is_open());
    }

    #[test]
    fn an_open_circuit_admits_one_probe_a_second_and_closes_at_an_answer() {
        let (breaker, now, query) = (CircuitBreaker::default(), Instant::now(), &query("n/m"));
        let sent = Sent { query, at: now, is_witness: true };
        breaker.record(sent, Some(&Failure::Timeout), now);
        let is_admitted = |tenth: &u32| breaker.admit(query, now + SECOND * *tenth / 10).is_ok();
        assert_eq!((0..50).filter(is_admitted).count(), 5);
        assert_eq!(breaker.outage(None, now + FAILURE_MEMORY), None);
        breaker.record(sent, Some(&Failure::status(500, "")), now);
        assert!(!breaker.is_open());
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_voids_passes_and_outlasts_earlier_answers() {
        let (breaker, now, query) = (CircuitBreaker::default(), Instant::now(), &query("n/m"));
        let (sent, pass) =
            (Sent { query, at: now, is_witness: true }, breaker.admit(query, now).unwrap());
        breaker.record(sent, Some(&Failure::Throttled(10 * SECOND)), now);
        breaker.record(sent, Some(&Failure::Throttled(SECOND)), now);
        breaker.record(sent, None, now + SECOND);
        tokio::time::timeout(SECOND, breaker.until_void(pass)).await.unwrap();
        breaker.wait_for_pass(query).await;
        assert_eq!(now.elapsed().as_secs(), 10);
    }
}
