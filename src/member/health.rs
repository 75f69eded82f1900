//! A member's state as an operator sees it, logged when it changes.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::client::failure::Failure;

/// A recovery is announced only after this long without a failure, so that a member that flaps
/// does not fill the log.
const CALM: Duration = Duration::from_secs(10);

#[derive(Default)]
struct State {
    /// The parts that are failing, such as a watch or an API group.
    failing: BTreeMap<String, Failure>,
    /// Set from the announcement of a failure until that of the recovery.
    last_failure: Option<Instant>,
}

pub struct Health {
    member: String,
    state: Mutex<State>,
}

impl Health {
    pub fn new(member: &str) -> Self {
        Self { member: member.to_owned(), state: Mutex::default() }
    }

    pub fn fail(&self, part: &str, cause: &Failure) {
        let mut state = self.state.lock();
        if state.last_failure.replace(Instant::now()).is_none() {
            tracing::warn!(member = self.member, part, %cause, "member is failing");
        }
        state.failing.insert(part.to_owned(), cause.clone());
    }

    pub fn recover(&self, part: &str) {
        self.state.lock().failing.remove(part);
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
