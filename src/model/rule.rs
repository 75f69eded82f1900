//! The part of a config file's rule that bears on how a metric is read from one member.

use std::time::Duration;

use super::value::{Merge, Nature};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ReadingRule {
    /// In place of `--max-age`.
    pub max_age: Option<Duration>,
    pub merge: Option<Merge>,
    /// Whether all pods report one shared thing, so that the largest counts and not their sum.
    pub is_shared_by_pods: bool,
    pub is_absent_zero: bool,
}

impl ReadingRule {
    /// How several series merge, where one number is wanted for all.
    pub fn merge_within(self, nature: Nature) -> Merge {
        match nature.merge {
            _ if self.is_shared_by_pods => Merge::Max,
            own => own.map_or(Merge::Sum, |own| self.merge.unwrap_or(own)),
        }
    }
}
