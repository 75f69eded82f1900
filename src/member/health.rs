//! A member's state as an operator sees it, logged when it changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::model::failure::Failure;

/// A recovery is announced only after this long without a failure, so that a member that flaps
/// does not fill the log.
const CALM: Duration = Duration::from_secs(10);

#[derive(Default)]
struct HealthState {
    /// The parts that are failing, such as a watch or an API group.
    failing: BTreeMap<String, Failure>,
    /// Set from the announcement of a failure until that of the recovery.
    last_failure: Option<Instant>,
    latency: Option<Duration>,
    /// When its newest metrics were asked for.
    newest_data: Option<Instant>,
}

pub struct HealthReport {
    pub problem: Option<String>,
    pub latency: Option<Duration>,
    pub data_age: Option<Duration>,
}

pub struct Health {
    member: String,
    state: Mutex<HealthState>,
    status_changed: Arc<Notify>,
}

impl Health {
    pub fn new(member: &str, status_changed: Arc<Notify>) -> Self {
        Self { member: member.to_owned(), state: Mutex::default(), status_changed }
    }

    pub fn fail(&self, part: &str, cause: &Failure) {
        let mut state = self.state.lock();
        if state.last_failure.replace(Instant::now()).is_none() {
            tracing::warn!(member = self.member, part, %cause, "member is failing");
        }
        if state.failing.insert(part.to_owned(), cause.clone()).is_none() {
            self.status_changed.notify_waiters();
        }
    }

    /// Whether it has failed since it last counted as recovered.
    pub fn is_failing(&self) -> bool {
        self.state.lock().last_failure.is_some()
    }

    pub fn recover(&self, part: &str) {
        self.state.lock().failing.remove(part);
    }

    /// Records a good answer to a request sent at `sent_at`.
    pub fn answered(&self, sent_at: Instant, has_metrics: bool) {
        let mut state = self.state.lock();
        state.latency = Some(sent_at.elapsed());
        state.newest_data = state.newest_data.max(has_metrics.then_some(sent_at));
    }

    pub fn report(&self) -> HealthReport {
        let state = self.state.lock();
        let problem = state
            .failing
            .first_key_value()
            .map(|(part, cause)| format!("{part}: {}", cause.with_cure()));
        HealthReport {
            problem,
            latency: state.latency,
            data_age: state.newest_data.map(|at| at.elapsed()),
        }
    }

    pub fn announce_recovery(&self) {
        let mut state = self.state.lock();
        if state.failing.is_empty()
            && state.last_failure.take_if(|at| at.elapsed() >= CALM).is_some()
        {
            tracing::info!(member = self.member, "member has recovered");
        }
    }
}
