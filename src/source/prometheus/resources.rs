//! Which label stands for which Kubernetes resource. A store may be all that can be reached, so this
//! does not ask a member's discovery.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, ensure};
use gotmpl::Value;
use serde::Deserialize;

use super::promql::is_quotable;
use super::template::go_template;

/// Each resource's `apiVersion` and kind, and whether it is namespaced.
const BUILT_IN: [(&str, &str, bool); 17] = [
    ("v1", "Pod", true),
    ("v1", "Service", true),
    ("v1", "Namespace", false),
    ("v1", "Node", false),
    ("v1", "PersistentVolume", false),
    ("v1", "PersistentVolumeClaim", true),
    ("v1", "ConfigMap", true),
    ("v1", "Secret", true),
    ("v1", "ReplicationController", true),
    ("apps/v1", "Deployment", true),
    ("apps/v1", "ReplicaSet", true),
    ("apps/v1", "StatefulSet", true),
    ("apps/v1", "DaemonSet", true),
    ("batch/v1", "Job", true),
    ("batch/v1", "CronJob", true),
    ("networking.k8s.io/v1", "Ingress", true),
    ("autoscaling/v2", "HorizontalPodAutoscaler", true),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupResource {
    pub plural: String,
    pub group: String,
    /// Both are empty for a resource that is not built in.
    pub api_version: &'static str,
    pub kind: &'static str,
    pub is_namespaced: bool,
}

fn plural_of(name: &str) -> String {
    match name.strip_suffix('y').filter(|stem| !stem.ends_with(['a', 'e', 'o'])) {
        Some(stem) => format!("{stem}ies"),
        None if name.ends_with("ss") => format!("{name}es"),
        None if name.ends_with('s') => name.to_owned(),
        None => format!("{name}s"),
    }
}

static RESOURCES: LazyLock<[GroupResource; BUILT_IN.len()]> = LazyLock::new(|| {
    BUILT_IN.map(|(api_version, kind, is_namespaced)| GroupResource {
        plural: plural_of(&kind.to_ascii_lowercase()),
        group: api_version.split_once('/').map_or("", |(group, _)| group).to_owned(),
        api_version,
        kind,
        is_namespaced,
    })
});

impl GroupResource {
    /// `name` may be singular, and a built-in one needs no group.
    pub fn new(name: &str, group: &str) -> Self {
        let plural: String = plural_of(&name.to_ascii_lowercase());
        let is_meant =
            |it: &Self| it.plural == plural && ["", "extensions", &it.group].contains(&group);
        let known: Option<Self> = RESOURCES.iter().find(|it| is_meant(it)).cloned();
        known.unwrap_or(Self {
            plural,
            group: group.to_owned(),
            api_version: "",
            kind: "",
            is_namespaced: true,
        })
    }

    /// As a request's path has it, such as `deployments.apps`.
    pub fn of_path(segment: &str) -> Self {
        let (name, group): (&str, &str) = segment.split_once('.').unwrap_or((segment, ""));
        Self::new(name, group)
    }

    /// The name of one of its metrics in discovery.
    pub fn entry(&self, metric: &str) -> String {
        let dot: &str = if self.group.is_empty() { "" } else { "." };
        format!("{}{dot}{}/{metric}", self.plural, self.group)
    }
}

/// A rule's `resources`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeclaredMapping {
    template: Option<String>,
    overrides: Option<BTreeMap<String, Override>>,
    pub namespaced: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Override {
    group: Option<String>,
    resource: String,
}

/// Labels with their resources. For either, the first pair counts.
pub struct Mapping(Vec<(String, GroupResource)>);

impl Mapping {
    pub fn new(declared: DeclaredMapping) -> anyhow::Result<Self> {
        let mut pairs: Vec<(String, GroupResource)> = Vec::new();
        for (label, Override { group, resource }) in declared.overrides.into_iter().flatten() {
            ensure!(is_quotable(&label), "resources.overrides: {label:?} is no label's name");
            pairs.push((label, GroupResource::new(&resource, &group.unwrap_or_default())));
        }
        let Some(template) = declared.template.filter(|it| !it.is_empty()) else {
            return Ok(Self(pairs));
        };
        let template: gotmpl::Template =
            go_template(template.trim()).context("resources.template")?;
        for resource in RESOURCES.iter().cloned() {
            let kind: String = resource.kind.to_ascii_lowercase();
            let fields =
                [("Resource", kind.clone()), ("Group", resource.group.replace(['.', '-'], "_"))];
            let fields =
                Value::from_entries(fields.map(|(name, text)| (name.to_owned(), text.into())));
            let label: String = template.execute_to_string(&fields).unwrap_or_default();
            ensure!(
                is_quotable(&label) && label.contains(&kind),
                "resources.template has to make a label's name from <<.Resource>>, and may use <<.Group>>"
            );
            if pairs.iter().all(|(known, _)| *known != label) {
                pairs.push((label, resource));
            }
        }
        Ok(Self(pairs))
    }

    pub fn resource(&self, label: &str) -> Option<&GroupResource> {
        self.0.iter().find(|(own, _)| own == label).map(|(_, resource)| resource)
    }

    pub fn label(&self, plural: &str, group: &str) -> Option<&str> {
        let found = self.0.iter().find(|(_, own)| own.plural == plural && own.group == group);
        found.map(|(label, _)| label.as_str())
    }

    pub fn namespace_label(&self) -> Option<&str> {
        self.label("namespaces", "")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_and_resources_find_each_other() {
        let declared = "{template: 'kube_<< .Resource >>', overrides: {svc: {resource: Service}, \
            ing: {group: extensions, resource: ingress}, gw: {group: x.io, resource: gateway}}}";
        let mapping = Mapping::new(serde_saphyr::from_str(declared).unwrap()).unwrap();
        for (label, path) in [
            ("kube_pod", "pods"),
            ("kube_deployment", "deployments.apps"),
            ("svc", "services"),
            ("ing", "ingresses.networking.k8s.io"),
            ("gw", "gateways.x.io"),
        ] {
            let GroupResource { plural, group, .. } = GroupResource::of_path(path);
            assert_eq!(mapping.label(&plural, &group), Some(label));
            assert_eq!(mapping.resource(label).unwrap().entry("m"), format!("{path}/m"));
        }
        assert!(mapping.resource("pod").is_none());
    }
}
