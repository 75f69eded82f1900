//! What is decided about one query. The answer, its warnings, `explain` and the log all follow from this.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::request::{Answer, QueryError};
use super::result::{Reason, View};
use super::steps::Verdict;
use crate::checkpoint::last_known::LastKnown;
use crate::model::labels::Labels;
use crate::model::quantity::Quantity;
use crate::model::sum::Sum;
use crate::model::value::{Nature, Reading};

/// A merged number for each series.
pub type Numbers = BTreeMap<Labels, Reading>;

#[derive(Debug, Default)]
pub struct Decision {
    /// In name order.
    pub members: Vec<MemberDecision>,
    pub warnings: Vec<String>,
    /// Set if there is to be no answer.
    pub refusal: Option<QueryError>,
    /// What to say in place of an answer that has no items.
    pub if_empty: Option<QueryError>,
    /// Only for values and totals.
    pub numbers: Numbers,
    pub nature: Nature,
    /// Whether those hold an estimate for a member or a pod that cannot be read.
    pub is_estimate: bool,
    /// What to remember for the next time.
    pub last_known: Option<LastKnown>,
}

#[derive(Debug)]
pub struct MemberDecision {
    pub name: Arc<str>,
    pub verdict: Verdict,
    /// `None` if it is fresh.
    pub reason: Option<Reason>,
    pub view: Option<View>,
    /// Whether it is cause for a warning.
    pub is_troubled: bool,
    /// What its pods give, where they are what counts and not its samples.
    pub sum: Option<Sum>,
    /// What it counts for, if that is not just what was read.
    pub estimate: Option<Quantity>,
    /// In Unix milliseconds.
    pub unknown_since: Option<i64>,
}

impl MemberDecision {
    /// Whether it is known, or has to be presumed, that samples of it are lacking.
    pub fn is_lacking(&self) -> bool {
        let mut missing = self.view.iter().flat_map(|view| &view.samples.missing);
        self.verdict == Verdict::Missing || missing.any(|sample| sample.stale_for.is_none())
    }
}

impl Decision {
    /// What was read, each with its member's name.
    pub fn views(&self) -> impl Iterator<Item = (&Arc<str>, &View)> {
        self.members.iter().filter_map(|member| Some((&member.name, member.view.as_ref()?)))
    }

    pub fn take_views(&mut self) -> Vec<(Arc<str>, View)> {
        let take = |member: &mut MemberDecision| Some((member.name.clone(), member.view.take()?));
        self.members.iter_mut().filter_map(take).collect()
    }

    pub fn rows(&self) -> usize {
        self.views().map(|(_, view)| view.samples.rows.len()).sum()
    }

    /// `count` is the number of items in `value`.
    pub fn answer<T>(self, value: T, count: usize) -> Result<Answer<T>, QueryError> {
        match self.if_empty.filter(|_| count == 0) {
            Some(error) => Err(error),
            None => Ok(Answer { value, warnings: self.warnings }),
        }
    }
}
