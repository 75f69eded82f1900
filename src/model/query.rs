//! What can be asked of one cluster. A query is also the key of a cache entry.

use http::HeaderName;

use super::labels::Labels;
use super::selector::Selector;

/// Marks each request to a member. Any fleet-metrics answers it with 508, so that no fleet's merged
/// answers are read as a member's.
pub static MEMBER_READ_HEADER: HeaderName = HeaderName::from_static("fleet-metrics-member-read");
pub const LOOP_DETECTED: u16 = 508;

/// The three metrics API groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Resource,
    Custom,
    External,
}

impl Api {
    pub const ALL: [Self; 3] = [Self::Resource, Self::Custom, Self::External];

    pub fn group(self) -> &'static str {
        match self {
            Self::Resource => "metrics.k8s.io",
            Self::Custom => "custom.metrics.k8s.io",
            Self::External => "external.metrics.k8s.io",
        }
    }

    /// The versions that are served and read, the preferred one first.
    pub fn versions(self) -> &'static [&'static str] {
        match self {
            Self::Resource => &["v1", "v1beta1"],
            Self::Custom => &["v1beta2", "v1beta1"],
            Self::External => &["v1beta1"],
        }
    }

    pub fn of_group(group: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|api| api.group() == group)
    }
}

/// The kinds of object that members index and that have resource metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Pod,
    Node,
}

impl Kind {
    pub fn resource(self) -> &'static str {
        match self {
            Self::Pod => "pods",
            Self::Node => "nodes",
        }
    }

    pub fn metrics_kind(self) -> &'static str {
        match self {
            Self::Pod => "PodMetrics",
            Self::Node => "NodeMetrics",
        }
    }

    pub fn of_resource(resource: &str) -> Option<Self> {
        [Self::Pod, Self::Node].into_iter().find(|kind| kind.resource() == resource)
    }
}

/// What is measured.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Series {
    Usage(Kind),
    Custom { resource: String, metric: String, selector: Selector },
    External { metric: String },
}

/// Which objects are meant; for an external metric, which series.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Pick {
    All,
    Matching(Selector),
    Named(String),
}

impl Pick {
    pub fn matching(selector: Selector) -> Self {
        if selector.is_empty() { Self::All } else { Self::Matching(selector) }
    }

    pub fn admits(&self, name: &str, labels: &Labels) -> bool {
        match self {
            Self::All => true,
            Self::Matching(selector) => selector.matches(labels),
            Self::Named(wanted) => wanted == name,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Query {
    pub series: Series,
    /// `None` for cluster-scoped objects, and for the pods of all namespaces.
    pub namespace: Option<String>,
    pub pick: Pick,
}

impl Query {
    pub fn api(&self) -> Api {
        match self.series {
            Series::Usage(_) => Api::Resource,
            Series::Custom { .. } => Api::Custom,
            Series::External { .. } => Api::External,
        }
    }

    /// Roughly the bytes held beyond its own size.
    pub fn weight(&self) -> usize {
        let series: usize = match &self.series {
            Series::Usage(_) => 0,
            Series::Custom { resource, metric, selector } => {
                resource.len() + metric.len() + selector.weight()
            }
            Series::External { metric } => metric.len(),
        };
        let pick: usize = match &self.pick {
            Pick::All => 0,
            Pick::Matching(selector) => selector.weight(),
            Pick::Named(name) => name.len(),
        };
        series + pick + self.namespace.as_ref().map_or(0, String::len)
    }

    /// The indexed kind that the query is about, if any.
    pub fn kind(&self) -> Option<Kind> {
        match &self.series {
            Series::Usage(kind) => Some(*kind),
            Series::Custom { resource, .. } => Kind::of_resource(resource)
                .filter(|kind| (*kind == Kind::Pod) == self.namespace.is_some()),
            Series::External { .. } => None,
        }
    }

    /// Whether it is about the pods of all namespaces, which can take a member long to send.
    pub fn is_whole_cluster(&self) -> bool {
        self.series == Series::Usage(Kind::Pod) && self.namespace.is_none()
    }

    /// The namespace in which running pods suggest that a cluster holds a share of the value.
    pub fn home_namespace(&self) -> Option<&str> {
        match (&self.series, &self.pick) {
            (Series::Custom { resource, .. }, Pick::Named(name)) if resource == "namespaces" => {
                Some(name)
            }
            _ => self.namespace.as_deref(),
        }
    }

    /// Whose share of the limits it uses. Queries outside namespaces have one together.
    pub fn party(&self) -> &str {
        self.home_namespace().unwrap_or_default()
    }

    /// The next larger query whose answer holds this one's: first the whole namespace, then the
    /// whole cluster. Only indexed kinds can be narrowed again afterwards.
    pub fn batch(&self) -> Option<Self> {
        self.kind()?;
        let namespace: Option<String> = match (&self.pick, &self.series) {
            (Pick::All, Series::Usage(_)) if self.namespace.is_some() => None,
            (Pick::All, _) => return None,
            _ => self.namespace.clone(),
        };
        Some(Self { series: self.series.clone(), namespace, pick: Pick::All })
    }
}
