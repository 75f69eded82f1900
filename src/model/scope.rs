//! The part of a cluster that a member answers for.

use super::query::Query;

/// The default is the whole cluster, watched from the start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// `None` stands for all.
    pub namespaces: Option<Vec<String>>,
    /// Whether a member limited to some namespaces still answers for nodes and the like.
    pub has_cluster_objects: bool,
    /// Whether a namespace is watched only while it is being asked about.
    pub is_lazy: bool,
}

impl Scope {
    pub fn only(mut namespaces: Vec<String>) -> Self {
        namespaces.sort();
        namespaces.dedup();
        Self { namespaces: Some(namespaces), has_cluster_objects: false, is_lazy: true }
    }

    /// The queries that stand for `query` here; `None` if it applies as it is.
    pub fn restrict(&self, query: &Query) -> Option<Vec<Query>> {
        let namespaces: &[String] = self.namespaces.as_ref()?;
        match query.home_namespace() {
            Some(asked) if namespaces.iter().any(|own| own == asked) => None,
            None if query.is_whole_cluster() => Some(
                namespaces
                    .iter()
                    .map(|own| Query { namespace: Some(own.clone()), ..query.clone() })
                    .collect(),
            ),
            None if self.has_cluster_objects => None,
            _ => Some(Vec::new()),
        }
    }
}
