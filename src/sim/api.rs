//! A simulated member's routing, access checks and discovery.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::response::Response;
use http::header;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::adapter::Adapter;
use super::fault::is_metrics_request;
use super::reply::{SimRequest, json, status};
use super::shared::MemberState;
use super::world::World;
use super::{core, exporters, metrics, prometheus};
use crate::model::protobuf;
use crate::model::query::{Api, Kind};

const WHOLE_LIST: &str = "/apis/metrics.k8s.io/v1beta1/pods?";
const KEPT_REQUESTS: usize = 256;

pub(super) async fn answer(shared: Arc<MemberState>, request: Parts) -> Response {
    let credentials = request.headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let routed: Option<Arc<MemberState>> =
        credentials.and_then(|it| shared.routes.lock().get(it).cloned());
    let shared: Arc<MemberState> = routed.unwrap_or(shared);
    let path: String = percent_decode_str(request.uri.path()).decode_utf8_lossy().into_owned();
    let query: &str = request.uri.query().unwrap_or_default();
    let target: String = format!("{path}?{}", percent_decode_str(query).decode_utf8_lossy());
    note(&shared, &target);
    if !shared.round_trip.is_zero() {
        tokio::time::sleep(shared.round_trip).await;
    }
    let fault = shared.fault.borrow().clone().filter(|(_, reach)| reach.covers(&target));
    if let Some((fault, _)) = fault
        && let Some(response) = fault.response(&target).await
    {
        return response;
    }
    let header = |name: header::HeaderName| {
        request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    };
    let parameters: HashMap<String, String> =
        form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    let Ok(selector) = parameters.get("labelSelector").map_or("", String::as_str).parse() else {
        return status(400, "bad selector");
    };
    let accepts_gzip: bool =
        header(header::ACCEPT_ENCODING).contains("gzip") && shared.world.read().compresses;
    let asked = SimRequest {
        target,
        accept: header(header::ACCEPT).to_owned(),
        selector,
        parameters,
        accepts_gzip,
    };
    let presented: &str = header(header::AUTHORIZATION);
    let is_refused =
        |token: &str| !token.is_empty() && presented.strip_prefix("Bearer ") != Some(token);
    if shared.world.read().token.as_deref().is_some_and(is_refused) {
        // Echoing the credential is the worst that a server can do with it.
        return status(401, &format!("refused {presented}"));
    }
    let is_whole_list: bool = asked.target == WHOLE_LIST
        && header(header::ACCEPT_ENCODING).contains("gzip")
        && asked.accept.starts_with(protobuf::MEDIA_TYPE);
    let edits: u64 = shared.edits.load(Ordering::SeqCst);
    // Real members have processors of their own, so their largest reply is made once and kept.
    if let Some((_, kept)) =
        shared.whole_list.lock().as_ref().filter(|(made_at, _)| is_whole_list && *made_at == edits)
    {
        return kept.clone().map(Body::from);
    }
    let response: Response = route(
        &shared,
        &shared.world.read(),
        asked,
        &path.trim_matches('/').split('/').collect::<Vec<&str>>(),
    );
    if !is_whole_list {
        return response;
    }
    let (head, body) = response.into_parts();
    let kept = http::Response::from_parts(
        head,
        axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default(),
    );
    *shared.whole_list.lock() = Some((edits, kept.clone()));
    kept.map(Body::from)
}

fn note(shared: &MemberState, target: &str) {
    shared.requests.fetch_add(1, Ordering::Relaxed);
    shared.metrics_requests.fetch_add(is_metrics_request(target).into(), Ordering::Relaxed);
    let mut log = shared.log.lock();
    if log.len() == KEPT_REQUESTS {
        log.pop_front();
    }
    log.push_back(target.to_owned());
}

fn route(
    shared: &Arc<MemberState>,
    world: &World,
    asked: SimRequest,
    segments: &[&str],
) -> Response {
    let document = |value: Value| json(value.to_string());
    let (api, version, rest): (Option<Api>, &str, &[&str]) = match segments {
        ["version"] => {
            return document(json!({"major": "1", "minor": "34", "gitVersion": "v1.34.0"}));
        }
        ["api"] => return document(json!({"kind": "APIVersions", "versions": ["v1"]})),
        ["apis"] => return document(groups(world)),
        ["api", "v1", rest @ ..] | ["apis", "discovery.k8s.io", "v1", rest @ ..] => {
            (None, "v1", rest)
        }
        ["apis", group, version, rest @ ..]
            if world.apis.contains(&&*format!("{group}/{version}")) =>
        {
            (Api::of_group(group), version, rest)
        }
        _ => return status(404, "no such path"),
    };
    let (namespace, rest): (Option<&str>, &[&str]) = match rest {
        [] => return document(resources(world, api, version)),
        ["namespaces", namespace, rest @ ..] => (Some(namespace), rest),
        _ => (None, rest),
    };
    if world
        .allowed_namespaces
        .as_ref()
        .is_some_and(|allowed| !allowed.iter().any(|name| Some(name.as_str()) == namespace))
    {
        return status(403, "forbidden");
    }
    let kind: Option<Kind> = match rest.first() {
        // There are none of these, just as there are no nodes in any namespace.
        Some(&"services" | &"endpointslices") if api.is_none() => Some(Kind::Node),
        resource => resource.and_then(|resource| Kind::of_resource(resource)),
    };
    let exposed = |text: Option<String>| {
        text.map_or_else(|| status(404, "no such target"), |text| asked.reply("text/plain", text))
    };
    match (api, kind, rest) {
        (None, _, []) => document(
            json!({"kind": "Namespace", "apiVersion": "v1", "metadata": {"name": namespace, "uid": world.uid}}),
        ),
        (None, _, ["nodes", node, "proxy", "metrics", "resource"]) => {
            exposed(exporters::kubelet(world, node))
        }
        (None, _, ["services", _, "proxy", "api", "v1", endpoint]) => {
            prometheus::answer(world, &asked, endpoint)
        }
        (None, _, ["pods", pod, "proxy", "metrics"]) => exposed(exporters::pod(
            world,
            namespace.unwrap_or_default(),
            pod.trim_end_matches(":9090"),
        )),
        (None, Some(kind), [_]) if asked.parameter("watch") == "true" => {
            core::watch(shared.clone(), world, asked, kind, namespace)
        }
        (None, Some(kind), [_]) => core::list(world, &asked, kind, namespace),
        (Some(Api::Resource), Some(kind), [_] | [_, _]) => {
            metrics::usage(world, &asked, version, kind, namespace, rest.get(1).copied())
        }
        (Some(Api::Custom), _, ["metrics", metric]) => metrics::custom(
            world,
            &asked,
            version,
            ["", "namespaces", namespace.unwrap_or_default(), metric],
        ),
        (Some(Api::Custom), _, [resource, name, metric]) => metrics::custom(
            world,
            &asked,
            version,
            [namespace.unwrap_or_default(), resource, name, metric],
        ),
        (Some(Api::External), _, [metric]) => {
            metrics::external(world, &asked, namespace.unwrap_or_default(), metric)
        }
        _ => status(404, "no such path"),
    }
}

fn groups(world: &World) -> Value {
    let groups = Api::ALL.into_iter().filter_map(|api| {
        let served = world.apis.iter().filter_map(|served| Some((served, served.strip_prefix(api.group())?.strip_prefix('/')?)));
        let versions: Vec<Value> = served.map(|(whole, version)| json!({"groupVersion": whole, "version": version})).collect();
        Some(json!({"name": api.group(), "preferredVersion": versions.first()?, "versions": versions}))
    });
    json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": groups.collect::<Vec<Value>>()})
}

fn resources(world: &World, api: Option<Api>, version: &str) -> Value {
    let keys = || world.series.iter().map(|series| series.key.split('/').collect::<Vec<&str>>());
    let mut entries: BTreeSet<(String, bool, &str)> = BTreeSet::new();
    match api {
        None => entries.extend(
            [
                ("pods", true, "Pod"),
                ("nodes", false, "Node"),
                ("namespaces", false, "Namespace"),
                ("services", true, "Service"),
            ]
            .map(|(n, s, k)| (n.to_owned(), s, k)),
        ),
        Some(Api::Resource) => entries.extend(
            [Kind::Pod, Kind::Node]
                .map(|kind| (kind.resource().to_owned(), kind == Kind::Pod, kind.metrics_kind())),
        ),
        Some(_) if world.adapter == Adapter::RestartedPrometheus => {}
        Some(Api::Custom) => {
            for kind in [Kind::Pod, Kind::Node] {
                // A sample of the workloads is enough, and keeps discovery cheap in a large world.
                let names: BTreeSet<&str> = world
                    .list(kind, None)
                    .take(50)
                    .flat_map(|(.., w)| &w.metrics)
                    .map(|(name, _)| *name)
                    .collect();
                entries.extend(names.iter().map(|name| {
                    (format!("{}/{name}", kind.resource()), kind == Kind::Pod, "MetricValueList")
                }));
            }
            entries.extend(keys().filter(|key| key.len() == 4).map(|key| {
                (format!("{}/{}", key[1], key[3]), !key[0].is_empty(), "MetricValueList")
            }));
        }
        Some(Api::External) if world.hides_external_names || world.adapter.hides_names() => {
            entries.extend([("externalmetrics".to_owned(), true, "ExternalMetricValueList")])
        }
        Some(Api::External) => entries.extend(
            keys()
                .filter(|key| key.len() == 2)
                .map(|key| (key[1].to_owned(), true, "ExternalMetricValueList")),
        ),
    }
    let resources = entries.iter().map(|(name, namespaced, kind)| {
        json!({"name": name, "singularName": "", "namespaced": namespaced, "kind": kind, "verbs": ["get", "list"]})
    });
    let group_version: String =
        api.map_or("v1".to_owned(), |api| format!("{}/{version}", api.group()));
    json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": group_version, "resources": resources.collect::<Vec<Value>>()})
}
