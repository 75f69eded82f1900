//! One member's part of what a Prometheus holds.

use std::sync::Arc;

use super::catalog::Lister;
use super::objects::ObjectPicker;
use super::promql::Matchers;
use super::reply::{Namespaces, Vector, VectorPoint};
use super::rules::Rules;
use super::template::{Arguments, Template};
use crate::member::source::FetchProgress;
use crate::model::failure::Failure;

pub struct MemberView {
    pub lister: Arc<Lister>,
    /// The values of the cluster label that mean this member.
    pub names: Vec<String>,
    pub objects: ObjectPicker,
}

/// The result of one evaluation, as far as it is this member's.
pub struct MemberPoints<'a> {
    vector: Arc<Vector>,
    names: &'a [String],
}

impl MemberPoints<'_> {
    fn namespaces(&self) -> Option<&Namespaces> {
        self.names.iter().find_map(|name| self.vector.get(name))
    }

    /// Those whose namespace label is `namespace`, or all.
    pub fn within(&self, namespace: Option<&str>) -> impl Iterator<Item = &VectorPoint> {
        let one = self.namespaces().zip(namespace).and_then(|(all, wanted)| all.get(wanted));
        let all = self
            .namespaces()
            .filter(|_| namespace.is_none())
            .into_iter()
            .flat_map(Namespaces::values);
        one.into_iter().chain(all).flatten()
    }

    /// For a query that was limited to `namespace`, and so need not keep that label.
    pub fn limited_to(&self, namespace: Option<&str>) -> impl Iterator<Item = &VectorPoint> {
        self.within(namespace).chain(namespace.into_iter().flat_map(|_| self.within(Some(""))))
    }
}

impl MemberView {
    pub fn rules(&self) -> &Rules {
        &self.lister.rules
    }

    pub async fn evaluate(
        &self,
        query: &str,
        namespace_label: &str,
        party: &str,
        progress: &FetchProgress,
    ) -> Result<MemberPoints<'_>, Failure> {
        let (vector, sent_at) = self.lister.server.evaluate(query, namespace_label, party).await?;
        progress.backdate(sent_at);
        Ok(MemberPoints { vector, names: &self.names })
    }

    /// A rule's query. In a store it keeps the clusters apart, and is the same for all members.
    pub fn render(
        &self,
        template: &Template,
        series: &str,
        matchers: &Matchers,
        group_by: &[&str],
    ) -> Result<String, Failure> {
        let group_by: Vec<&str> =
            group_by.iter().copied().chain(self.lister.server.cluster_label.as_deref()).collect();
        template.render(&Arguments { series, matchers, group_by: &group_by })
    }
}
