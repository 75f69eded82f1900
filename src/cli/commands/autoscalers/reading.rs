//! Reads autoscalers with their workloads, from clusters or from a file.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::Value;

use crate::autoscaler::manifest;
use crate::autoscaler::spec::{Autoscaler, AutoscalerKind, Placement, ScaleTarget, Unreadable};
use crate::autoscaler::want::{Want, entries, selector_text};
use crate::cli::backend::Backend;
use crate::client::objects::{name_of, text_at};
use crate::client::reply::Limits;
use crate::client::{Client, JSON};
use crate::cluster::status::{ClusterReport, ClusterState};
use crate::model::failure::Failure;
use crate::model::text::url_escaped;
use crate::reload::Files;
use crate::terminal::{remark, with_progress};

pub const CONCURRENCY: usize = 8;
const LIMITS: Limits = Limits { bytes: 256 << 20, ..Limits::CONTROL_PLANE };

/// One cluster that may hold autoscalers.
struct Reader<'a> {
    member: Option<&'a String>,
    client: &'a Client,
    /// The fleet, as far as the caller may know it.
    clusters: &'a [ClusterReport],
    /// The discovery document of each API version.
    resources: Mutex<HashMap<String, Value>>,
}

/// All autoscalers, or the `only` one, in every namespace if none is given.
pub async fn find(
    backend: &Backend,
    namespace: Option<&str>,
    only: Option<(AutoscalerKind, &str)>,
) -> anyhow::Result<Vec<Autoscaler>> {
    let (mut found, mut problems): (Vec<Autoscaler>, Vec<String>) = Default::default();
    let mut has_read: bool = false;
    for (member, client) in &backend.api_servers {
        let reader = Reader::new(member.as_ref(), client, backend);
        for kind in
            AutoscalerKind::ALL.into_iter().filter(|it| only.is_none_or(|only| only.0 == *it))
        {
            let one: String =
                only.iter().map(|(_, name)| format!("/{}", url_escaped(name))).collect();
            let path: String = kind.collection(namespace) + &one;
            let mut objects: Vec<Value> =
                match with_progress("Reading autoscalers", reader.get(&path)).await {
                    Ok(object) if only.is_some() => vec![object],
                    Ok(mut list) => {
                        list["items"].as_array_mut().map(std::mem::take).unwrap_or_default()
                    }
                    Err(failure) if failure.has_code(404) => continue,
                    Err(failure) => {
                        let place: &str = member.as_deref().unwrap_or("the control plane");
                        problems.push(format!(
                            "cannot read each {} in {place}: {failure}",
                            kind.name()
                        ));
                        continue;
                    }
                };
            has_read = true;
            let owners = || found.iter().filter_map(|it| it.scaled_object.as_ref());
            objects.retain(|object| {
                owners().all(|it| it["metadata"]["uid"] != object["metadata"]["uid"])
            });
            let reads = futures_util::stream::iter(objects).map(|object| reader.read(kind, object));
            let reads = reads.buffered(CONCURRENCY).collect::<Vec<Autoscaler>>();
            found.extend(with_progress("Reading their workloads", reads).await);
        }
    }
    if let Some(problem) = problems.first().filter(|_| !has_read) {
        return Err(anyhow!("{problem}"));
    }
    problems.iter().for_each(|problem| remark(&format!("Warning: {problem}")));
    Ok(found)
}

/// The autoscalers in a file, as they would be on a control plane without pods. A workload that is not
/// in the file is looked up in `backend`, where there is one.
pub async fn from_file(
    path: &Path,
    namespace: &str,
    backend: Option<&Backend>,
) -> anyhow::Result<Vec<Autoscaler>> {
    let mut objects: Vec<Value> = manifest::objects(&Files::default().read(path)?)
        .map_err(|problem| anyhow!(problem))
        .with_context(|| path.display().to_string())?;
    for metadata in objects.iter_mut().filter_map(|it| it["metadata"].as_object_mut()) {
        metadata.entry("namespace").or_insert(namespace.into());
    }
    let reader = backend.and_then(|it| Some(Reader::new(None, &it.api_servers.first()?.1, it)));
    let mut found: Vec<Autoscaler> = Vec::new();
    for object in &objects {
        let Some(kind) = AutoscalerKind::named(text_at(object, "/kind")) else { continue };
        let scaled_object = (kind == AutoscalerKind::ScaledObject).then(|| object.clone());
        let object: Value = scaled_object
            .as_ref()
            .map_or_else(|| manifest::upgraded(object.clone()), manifest::of_scaled_object);
        let (own, reference) =
            (text_at(&object, "/metadata/namespace"), &object["spec"]["scaleTargetRef"]);
        let is_meant = |it: &&Value| {
            it["kind"] == reference["kind"]
                && reference["name"] == name_of(it)
                && it["metadata"]["namespace"] == own
        };
        let selector =
            objects.iter().find(is_meant).map(|it| selector_text(&it["spec"]["selector"]));
        let workload: Result<ScaleTarget, Unreadable> =
            match (selector.filter(|it| !it.is_empty()), &reader) {
                (Some(selector), _) => Ok(ScaleTarget { selector, ..ScaleTarget::default() }),
                (None, Some(reader)) => reader.workload(own, reference).await,
                (None, None) => Err(fatal("no cluster can be asked".to_owned())),
            };
        let workload: Result<ScaleTarget, Unreadable> =
            workload.map_err(|Unreadable { cause, .. }| {
                fatal(format!("its workload's selector is not in the file, and {cause}"))
            });
        let workload = workload.map(|it| ScaleTarget { has_pods: Some(false), ..it });
        let resources = std::iter::repeat(Ok(String::new()));
        found.push(assemble(
            Autoscaler { kind, member: None, object, scaled_object, workload, wants: Vec::new() },
            resources,
        ));
    }
    ensure!(
        !found.is_empty(),
        "{} holds no HorizontalPodAutoscaler, FederatedHPA or ScaledObject",
        path.display()
    );
    Ok(found)
}

/// Fills in `wants`. `resources` has that of each metric's object.
fn assemble(
    mut autoscaler: Autoscaler,
    resources: impl IntoIterator<Item = Result<String, String>>,
) -> Autoscaler {
    let pods: Result<&str, &str> =
        autoscaler.workload.as_ref().map(|it| &*it.selector).map_err(|it| &*it.cause);
    let want = |(entry, resource): (Value, Result<String, String>)| {
        let mut want = Want::new(autoscaler.namespace(), entry, pods, resource);
        autoscaler.scaled_object.as_ref().and_then(|owner| want.follow(owner));
        want
    };
    autoscaler.wants = entries(&autoscaler.object).into_iter().zip(resources).map(want).collect();
    autoscaler
}

fn fatal(cause: String) -> Unreadable {
    Unreadable { cause, stops_controller: true }
}

fn unreadable(what: String, failure: &Failure) -> Unreadable {
    Unreadable { cause: format!("{what}: {failure}"), stops_controller: failure.has_code(404) }
}

impl<'a> Reader<'a> {
    fn new(member: Option<&'a String>, client: &'a Client, backend: &'a Backend) -> Self {
        Self { member, client, clusters: &backend.clusters, resources: Mutex::default() }
    }

    async fn get(&self, path: &str) -> Result<Value, Failure> {
        self.client.get(path, JSON, LIMITS).await?.json().await
    }

    async fn sibling(&self, of: &Value, kind: AutoscalerKind, name: Option<&str>) -> Option<Value> {
        let collection: String = kind.collection(Some(text_at(of, "/metadata/namespace")));
        self.get(&format!("{collection}/{}", url_escaped(name?))).await.ok()
    }

    async fn read(&self, kind: AutoscalerKind, object: Value) -> Autoscaler {
        let (kind, object, scaled_object) = if kind == AutoscalerKind::ScaledObject {
            match self
                .sibling(&object, AutoscalerKind::Stock, object["status"]["hpaName"].as_str())
                .await
            {
                Some(made) => (AutoscalerKind::Stock, made, Some(object)),
                None => (kind, manifest::of_scaled_object(&object), Some(object)),
            }
        } else {
            let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
            let owner: Option<&str> =
                owners.find(|it| it["kind"] == "ScaledObject").map(|it| text_at(it, "/name"));
            let owner: Option<Value> =
                self.sibling(&object, AutoscalerKind::ScaledObject, owner).await;
            (kind, object, owner)
        };
        let workload = self
            .workload(text_at(&object, "/metadata/namespace"), &object["spec"]["scaleTargetRef"])
            .await;
        let mut resources: Vec<Result<String, String>> = Vec::new();
        for entry in entries(&object) {
            resources.push(match &entry["object"]["describedObject"] {
                Value::Null => Ok(String::new()),
                described => {
                    self.locate(described).await.map_err(|it| it.cause).map(|(_, plural)| {
                        let group = text_at(described, "/apiVersion")
                            .split_once('/')
                            .map(|it| format!(".{}", it.0));
                        url_escaped(&(plural + &group.unwrap_or_default())).to_string()
                    })
                }
            });
        }
        let member: Option<String> = self.member.cloned();
        assemble(
            Autoscaler { kind, member, object, scaled_object, workload, wants: Vec::new() },
            resources,
        )
    }

    /// The path of a reference's API version, and its resource there.
    async fn locate(&self, reference: &Value) -> Result<(String, String), Unreadable> {
        let (version, kind) = (text_at(reference, "/apiVersion"), text_at(reference, "/kind"));
        let root: String = match version.split_once('/') {
            Some((group, version)) => {
                format!("/apis/{}/{}", url_escaped(group), url_escaped(version))
            }
            None => "/api/v1".to_owned(),
        };
        let known: Option<Value> = self.resources.lock().get(&root).cloned();
        let listed: Value = match known {
            Some(listed) => listed,
            None => self
                .get(&root)
                .await
                .map_err(|it| unreadable(format!("cannot look up {version}"), &it))?,
        };
        let resources = listed["resources"].as_array().into_iter().flatten();
        let plural = resources
            .filter(|it| it["kind"] == kind)
            .map(|it| text_at(it, "/name"))
            .find(|it| !it.contains('/'));
        let plural: String =
            plural.ok_or_else(|| fatal(format!("{version} has no kind {kind}")))?.to_owned();
        self.resources.lock().insert(root.clone(), listed);
        Ok((root, plural))
    }

    /// Only the scale is needed. The rest is left out if the caller may not read it.
    async fn workload(
        &self,
        namespace: &str,
        reference: &Value,
    ) -> Result<ScaleTarget, Unreadable> {
        let ((root, plural), name) = (self.locate(reference).await?, text_at(reference, "/name"));
        let binding: String =
            format!("{}-{}", name.replace(':', "."), text_at(reference, "/kind")).to_lowercase();
        let [namespace, plural, escaped, binding] =
            [namespace, &plural, name, &binding].map(url_escaped);
        let path: String = format!("{root}/namespaces/{namespace}/{plural}/{escaped}");
        let scale = self.get(&format!("{path}/scale")).await;
        let scale: Value =
            scale.map_err(|it| unreadable(format!("cannot read the scale of {name}"), &it))?;
        let selector: &str = text_at(&scale, "/status/selector");
        if selector.is_empty() {
            return Err(fatal(format!("the scale of {name} has no selector")));
        }
        let pods: String = format!(
            "/api/v1/namespaces/{namespace}/pods?limit=1&labelSelector={}",
            url_escaped(selector)
        );
        let binding: String = format!(
            "/apis/work.karmada.io/v1alpha2/namespaces/{namespace}/resourcebindings/{binding}"
        );
        let (pods, object, binding) =
            tokio::join!(self.get(&pods), self.get(&path), self.get(&binding));
        let count = |part: &str| scale[part]["replicas"].as_u64().unwrap_or_default() as usize;
        Ok(ScaleTarget {
            selector: selector.to_owned(),
            replicas: count("spec"),
            running: count("status"),
            has_pods: pods.ok().map(|list| list["items"][0].is_object()),
            pod_spec: object.unwrap_or_default()["spec"]["template"]["spec"].clone(),
            placement: self.placement(binding.ok()),
        })
    }

    fn placement(&self, binding: Option<Value>) -> Placement {
        let agents = || self.clusters.iter().filter(|it| it.route == "agent");
        let Some(binding) = binding else {
            return Placement {
                is_behind_agent: agents().next().is_some(),
                ..Placement::default()
            };
        };
        let listed = binding["spec"]["clusters"].as_array().into_iter().flatten();
        let share =
            |it: &Value| Some((text_at(it, "/name").to_owned(), it["replicas"].as_u64()? as usize));
        let mut shares: Vec<(String, usize)> =
            listed.filter_map(share).filter(|it| it.1 > 0).collect();
        let is_divided: bool =
            binding["spec"]["placement"]["replicaScheduling"]["replicaSchedulingType"] == "Divided";
        let duplicates: Option<usize> =
            Some(shares.len()).filter(|count| !is_divided && *count > 1);
        let is_behind_agent: bool =
            agents().any(|agent| shares.iter().any(|it| it.0 == agent.name));
        shares.retain(|(name, _)| {
            self.clusters.iter().any(|it| it.name == *name && it.state == ClusterState::NotReady)
        });
        Placement { duplicates, stranded: shares, is_behind_agent }
    }
}
