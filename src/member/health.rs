//! A member's state as an operator sees it, logged when it changes.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::client::failure::Failure;

pub struct Health {
    member: String,
    /// The parts that are failing, such as "pod watch" or an API group.
    failing: Mutex<BTreeMap<&'static str, Failure>>,
}

impl Health {
    pub fn new(member: &str) -> Self {
        Self { member: member.to_owned(), failing: Mutex::default() }
    }

    pub fn fail(&self, part: &'static str, cause: &Failure) {
        let mut failing = self.failing.lock();
        if failing.is_empty() {
            tracing::warn!(member = self.member, part, %cause, "member is failing");
        }
        failing.insert(part, cause.clone());
    }

    pub fn recover(&self, part: &'static str) {
        let mut failing = self.failing.lock();
        if failing.remove(part).is_some() && failing.is_empty() {
            tracing::info!(member = self.member, "member has recovered");
        }
    }
}
