//! How an answer came about, as `explain` and the log show it.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// How much of a decision is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detail {
    /// The members with a part, and only if something is wrong.
    #[default]
    Trouble,
    Parts,
    /// Also each cluster that has no part.
    Everything,
}

/// Clones write to the same steps.
#[derive(Clone, Debug, Default)]
pub struct Explainer {
    pub detail: Detail,
    steps: Arc<Mutex<Vec<Step>>>,
}

impl Explainer {
    pub fn new(detail: Detail) -> Self {
        Self { detail, steps: Arc::default() }
    }

    pub fn add(&self, step: Step) {
        self.steps.lock().push(step);
    }

    pub fn take_steps(&self) -> Vec<Step> {
        std::mem::take(&mut self.steps.lock())
    }
}

/// One fan-out, and how its results were merged.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub subject: String,
    /// The pattern of the config file's rule.
    pub rule: Option<String>,
    pub merge: String,
    pub allows_partial: bool,
    pub members: Vec<MemberRow>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
    Fresh,
    Stale,
    Absent,
    /// The released word for a member that is unknown.
    Missing,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberRow {
    pub name: String,
    pub verdict: Verdict,
    /// The sum of the items that were read.
    pub value: Option<String>,
    pub items: Option<usize>,
    pub age_seconds: Option<f64>,
    pub source: Option<String>,
    pub reason: Option<String>,
    /// Whether the answer's warnings name it.
    pub is_troubled: bool,
    /// What it counts for in place of `value`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<String>,
    /// In RFC 3339. It is not set where only some of its pods are estimated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimated_since: Option<String>,
}
