//! `scrape` in the config file.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use super::endpoint::scrape_path;
use crate::model::pattern::{matches_any, matches_pattern};
use crate::model::pod::PodDetails;
use crate::model::selector::Selector;

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct ScrapeConfig {
    /// Patterns of the names to keep.
    metrics: Option<Vec<String>>,
    pods: Option<Vec<NamedPods>>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(try_from = "DeclaredPods")]
struct NamedPods {
    namespace: String,
    selector: Selector,
    /// Those that the pods would need otherwise.
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeclaredPods {
    /// A pattern.
    namespace: String,
    #[serde(deserialize_with = "selector")]
    selector: Selector,
    port: Option<u16>,
    path: Option<String>,
    scheme: Option<String>,
}

fn selector<'de, D: Deserializer<'de>>(input: D) -> Result<Selector, D::Error> {
    let text: String = Deserialize::deserialize(input)
        .map_err(|_| serde::de::Error::custom("selector: expected text such as app=vllm"))?;
    text.parse().map_err(|cause| serde::de::Error::custom(format!("selector: {cause}")))
}

impl TryFrom<DeclaredPods> for NamedPods {
    type Error = String;

    fn try_from(
        DeclaredPods { namespace, selector, port, path, scheme }: DeclaredPods,
    ) -> Result<Self, String> {
        let given = [
            ("scrape", Some("true".to_owned())),
            ("port", port.map(|it| it.to_string())),
            ("path", path),
            ("scheme", scheme),
        ];
        let annotations: BTreeMap<String, String> = given
            .into_iter()
            .filter_map(|(key, value)| Some((format!("prometheus.io/{key}"), value?)))
            .collect();
        match scrape_path(["n", "p"], &annotations, Some(80)) {
            Some(Err(cause)) => Err(cause.replace("prometheus.io/", "")),
            _ => Ok(Self { namespace: namespace.trim().to_owned(), selector, annotations }),
        }
    }
}

impl ScrapeConfig {
    /// `metric` is the name under which it is served.
    pub fn keeps(&self, metric: &str) -> bool {
        self.metrics.as_ref().is_none_or(|patterns| matches_any(patterns, [metric].into_iter()))
    }

    pub fn names_pods(&self) -> bool {
        self.pods.as_ref().is_some_and(|all| !all.is_empty())
    }

    /// What stands in for the pod's own annotations, if an entry names it.
    pub fn annotations_for(
        &self,
        namespace: &str,
        pod: &PodDetails,
    ) -> Option<&BTreeMap<String, String>> {
        let names_it = |it: &&NamedPods| {
            it.selector.matches(&pod.labels) && matches_pattern(&it.namespace, namespace)
        };
        self.pods.iter().flatten().find(names_it).map(|it| &it.annotations)
    }
}
