//! A query as its caller puts it to the whole fleet, and what can come of it.

use std::hash::Hash;

use tokio::time::Instant;

use super::steps::Explainer;
use crate::member::identity::hash;
use crate::model::field_selector::FieldSelector;
use crate::model::quantity::QuantityError;
use crate::model::query::Query;
use crate::model::selector::{ClusterFilter, Selector};

#[derive(Clone, Debug)]
pub struct FleetQuery {
    pub query: Query,
    pub clusters: ClusterFilter,
    pub refinement: Refinement,
    pub deadline: Instant,
    pub explainer: Explainer,
}

/// Conditions on pods and nodes that are applied here and never sent to a member.
#[derive(Clone, Debug, Default)]
pub struct Refinement {
    pub fields: FieldSelector,
    pub labels: Selector,
}

impl FleetQuery {
    /// To every member.
    pub fn new(query: Query, deadline: Instant) -> Self {
        let (clusters, refinement, explainer) = Default::default();
        Self { query, clusters, refinement, deadline, explainer }
    }

    /// Equal for two queries that ask the same, however they were spelt, and have an equal `more`.
    pub fn key(&self, more: impl Hash) -> u64 {
        hash((&self.query, &self.clusters, more))
    }
}

/// A merged answer. Without warnings it is complete and fresh.
#[derive(Debug)]
pub struct Answer<T> {
    pub value: T,
    pub warnings: Vec<String>,
}

impl<T> Answer<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Answer<U> {
        Answer { value: change(self.value), warnings: self.warnings }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    #[error("{0}")]
    Unavailable(String),
    /// Unavailable only because its namespace asks too much.
    #[error("{0}")]
    Crowded(String),
    /// With the warnings that an answer would have carried.
    #[error("not found")]
    NotFound(Vec<String>),
    /// The name exists in each of these members.
    #[error("ambiguous")]
    Ambiguous(Vec<String>),
    /// The pods do not allow what is asked.
    #[error("{0}")]
    Unfit(String),
    #[error("the merged value cannot be represented: {0}")]
    Arithmetic(#[from] QuantityError),
}
