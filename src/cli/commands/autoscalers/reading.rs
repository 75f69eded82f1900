//! Reads autoscalers, and works out the requests that their controllers send.

use std::collections::HashMap;

use anyhow::anyhow;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::autoscaler::spec::{Autoscaler, AutoscalerKind, Want};
use crate::cli::backend::{Backend, in_members};
use crate::client::objects::{name_of, text_at};
use crate::client::reply::Limits;
use crate::client::{Client, JSON};
use crate::model::failure::Failure;
use crate::model::text::url_escaped;
use crate::terminal::{remark, with_progress};

const CUSTOM: &str = "/apis/custom.metrics.k8s.io/v1beta2";
pub const CONCURRENCY: usize = 8;
const LIMITS: Limits = Limits { bytes: 256 << 20, ..Limits::CONTROL_PLANE };

/// One cluster that may hold autoscalers.
struct Reader<'a> {
    member: Option<&'a String>,
    client: &'a Client,
    /// The discovery document of each API version.
    resources: Mutex<HashMap<String, Value>>,
}

/// The autoscalers of these kinds, in every namespace if none is given.
pub async fn find(
    backend: &Backend,
    kinds: &[AutoscalerKind],
    namespace: Option<&str>,
    name: Option<&str>,
) -> anyhow::Result<Vec<Autoscaler>> {
    let (mut found, mut problems): (Vec<Autoscaler>, Vec<String>) = Default::default();
    let mut has_read: bool = false;
    for (member, client) in &backend.api_servers {
        let reader = Reader { member: member.as_ref(), client, resources: Mutex::default() };
        for kind in kinds.iter().copied() {
            let one: String = name.iter().map(|name| format!("/{}", url_escaped(name))).collect();
            let path: String = kind.collection(namespace) + &one;
            let objects: Vec<Value> = match with_progress("Reading autoscalers", reader.get(&path))
                .await
            {
                Ok(only) if name.is_some() => vec![only],
                Ok(mut list) => {
                    list["items"].as_array_mut().map(std::mem::take).unwrap_or_default()
                }
                Err(failure) if failure.has_code(404) => continue,
                Err(failure) => {
                    let place: &str = member.as_deref().unwrap_or("the control plane");
                    problems
                        .push(format!("cannot read each {} in {place}: {failure}", kind.name()));
                    continue;
                }
            };
            has_read = true;
            let reads =
                futures_util::stream::iter(&objects).map(|object| reader.read(kind, object));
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

impl Reader<'_> {
    async fn get(&self, path: &str) -> Result<Value, Failure> {
        self.client.get(path, JSON, LIMITS).await?.json().await
    }

    async fn read(&self, kind: AutoscalerKind, object: &Value) -> Autoscaler {
        let namespace: &str = text_at(object, "/metadata/namespace");
        let selector: Result<String, String> =
            self.selector(namespace, &object["spec"]["scaleTargetRef"]).await;
        let mut sees_pods: Option<bool> = None;
        if let (AutoscalerKind::Stock, Ok(selector)) = (kind, &selector) {
            let (namespace, selector) = (url_escaped(namespace), url_escaped(selector));
            let pods = self
                .get(&format!(
                    "/api/v1/namespaces/{namespace}/pods?limit=1&labelSelector={selector}"
                ))
                .await;
            sees_pods = pods.ok().map(|list| list["items"][0].is_object());
        }
        let usual: Value = json!([{"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 80}}}]);
        let metrics = [&object["spec"]["metrics"], &usual].into_iter().filter_map(Value::as_array);
        let mut wants: Vec<Want> = Vec::new();
        for metric in metrics.into_iter().find(|all| !all.is_empty()).into_iter().flatten() {
            let mut want: Want = self.want(namespace, &selector, metric).await;
            // An autoscaler inside a member gets that member's own metrics.
            if let Some(member) =
                self.member.filter(|_| kind == AutoscalerKind::Stock && !want.is_derived())
            {
                want.path = want.path.map(|path| in_members(&path, std::slice::from_ref(member)));
            }
            wants.push(want);
        }
        Autoscaler {
            kind,
            member: self.member.cloned(),
            namespace: namespace.to_owned(),
            name: name_of(object).to_owned(),
            sees_pods,
            has_status: object["status"]["conditions"][0].is_object(),
            wants,
        }
    }

    /// The path of a reference's API version, and its resource there.
    async fn locate(&self, reference: &Value) -> Result<(String, String), String> {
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
                .map_err(|cause| format!("cannot look up {version}: {cause}"))?,
        };
        let resources = listed["resources"].as_array().into_iter().flatten();
        let plural = resources
            .filter(|it| it["kind"] == kind)
            .map(|it| text_at(it, "/name"))
            .find(|it| !it.contains('/'));
        let plural: String =
            plural.ok_or_else(|| format!("{version} has no kind {kind}"))?.to_owned();
        self.resources.lock().insert(root.clone(), listed);
        Ok((root, plural))
    }

    /// Picks the workload's pods.
    async fn selector(&self, namespace: &str, workload: &Value) -> Result<String, String> {
        let ((root, plural), name) = (self.locate(workload).await?, text_at(workload, "/name"));
        let [namespace, plural, escaped] = [namespace, &plural, name].map(url_escaped);
        let scale =
            self.get(&format!("{root}/namespaces/{namespace}/{plural}/{escaped}/scale")).await;
        let scale: Value =
            scale.map_err(|cause| format!("cannot read the scale of {name}: {cause}"))?;
        let selector: &str = text_at(&scale, "/status/selector");
        (!selector.is_empty())
            .then(|| selector.to_owned())
            .ok_or(format!("the scale of {name} has no selector"))
    }

    async fn want(&self, namespace: &str, pods: &Result<String, String>, metric: &Value) -> Want {
        let source: &str = text_at(metric, "/type");
        let spec: &Value = match source {
            "ContainerResource" => &metric["containerResource"],
            other => &metric[other.to_ascii_lowercase()],
        };
        let name: &str = spec["metric"]["name"].as_str().unwrap_or(text_at(spec, "/name"));
        let (object, series) =
            (&spec["describedObject"], selector_text(&spec["metric"]["selector"]));
        let [space, escaped, series] = [namespace, name, &series].map(url_escaped);
        let pods = || pods.as_ref().map(|selector| url_escaped(selector)).map_err(String::clone);
        let path: Result<String, String> = match source {
            "Resource" | "ContainerResource" => pods().map(|pods| {
                format!("/apis/metrics.k8s.io/v1beta1/namespaces/{space}/pods?labelSelector={pods}")
            }),
            "Pods" => pods().map(|pods| {
                format!("{CUSTOM}/namespaces/{space}/pods/*/{escaped}?labelSelector={pods}&metricLabelSelector={series}")
            }),
            "External" => Ok(format!(
                "/apis/external.metrics.k8s.io/v1beta1/namespaces/{space}/{}?labelSelector={series}",
                url_escaped(&name.to_ascii_lowercase())
            )),
            "Object" if object["kind"] == "Namespace" => {
                Ok(format!("{CUSTOM}/namespaces/{space}/metrics/{escaped}?metricLabelSelector={series}"))
            }
            "Object" => self.locate(object).await.map(|(root, plural)| {
                let group: String = root.strip_prefix("/apis/").and_then(|it| it.split('/').next()).iter().map(|it| format!(".{it}")).collect();
                let (plural, own) = (url_escaped(&plural), url_escaped(text_at(object, "/name")));
                format!("{CUSTOM}/namespaces/{space}/{plural}{group}/{own}/{escaped}?metricLabelSelector={series}")
            }),
            _ => Err(format!("{source:?} is no type of metric")),
        };
        let subject: String = match source {
            "Object" => format!(" {}/{}", text_at(object, "/kind"), text_at(object, "/name")),
            "ContainerResource" => format!(" {}", text_at(spec, "/container")),
            _ => String::new(),
        };
        let (target, target_type) = (&spec["target"], text_at(spec, "/target/type"));
        let amount = |key: &str| target[key].to_string().replace('"', "");
        Want {
            source: source.to_owned(),
            name: name.to_owned(),
            metric: format!("{source}{subject} {name}"),
            target_type: target_type.to_owned(),
            target: match target_type {
                "Utilization" => format!("{}%", amount("averageUtilization")),
                "AverageValue" => format!("{} a pod", amount("averageValue")),
                _ => amount("value"),
            },
            path,
        }
    }
}

/// A `LabelSelector` object as it is written in a URL.
fn selector_text(selector: &Value) -> String {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let labels = labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default()));
    let expressions = selector["matchExpressions"].as_array().into_iter().flatten().map(|it| {
        let values = it["values"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let (key, values) = (text_at(it, "/key"), values.collect::<Vec<&str>>().join(","));
        match text_at(it, "/operator") {
            "Exists" => key.to_owned(),
            "DoesNotExist" => format!("!{key}"),
            operator => format!("{key} {} ({values})", operator.to_ascii_lowercase()),
        }
    });
    labels.chain(expressions).collect::<Vec<String>>().join(",")
}
