//! Discovery, answered from memory. If it waited on a member, one hung cluster would make the
//! APIs unavailable and keep namespaces on the control plane from being deleted.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use super::asking::Handled;
use crate::model::protobuf::Append;
use crate::model::query::{Api, Kind};
use crate::model::text::{hex, is_path_segment};
use crate::query::catalog;
use crate::server::app::App;
use crate::server::call::Call;
use crate::server::encode::{Document, Rendered, respond};
use crate::server::negotiate::{Form, negotiate};
use crate::server::status::ApiError;

/// Listed when no member advertises a metric, because clients report an empty list as an error.
const PLACEHOLDER: &str = "fleet_metrics_placeholder";

pub struct ApiResource {
    name: String,
    namespaced: bool,
    kind: &'static str,
    verbs: &'static [&'static str],
}

impl ApiResource {
    pub fn listable(name: &str, namespaced: bool, kind: &'static str) -> Self {
        Self { name: name.to_owned(), namespaced, kind, verbs: &["get", "list"] }
    }
}

pub fn serve(app: &App, call: &Call) -> Handled {
    let segments: Vec<&str> = call.info.path.trim_matches('/').split('/').collect();
    let api = |group: &str| Api::of_group(group).ok_or_else(ApiError::no_such_path);
    let document: Document = match segments[..] {
        ["apis"] => {
            let format = negotiate(&call.headers, &[Form::Discovery])?;
            if format.shape == Form::Discovery {
                let build = || aggregated(app, format.api_version);
                return Ok(remembered(app, call, "apis".to_owned(), format.api_version, build));
            }
            let mut message: Vec<u8> = Vec::new();
            Api::ALL.into_iter().for_each(|api| message.bytes_field(1, group(api).1));
            Document::new("v1", "APIGroupList", json!({"groups": Api::ALL.map(|api| group(api).0)}))
                .with_protobuf(message)
        }
        ["apis", name] => {
            let (json, message) = group(api(name)?);
            Document::new("v1", "APIGroup", json).with_protobuf(message)
        }
        ["apis", name, version] if api(name)?.versions().contains(&version) => {
            let (api, path) = (api(name)?, format!("{name}/{version}"));
            let encoding = negotiate(&call.headers, &[])?.encoding;
            let build = || resource_list(&path, &resources(app, api)).encode(encoding);
            return Ok(remembered(app, call, path.clone(), encoding.media_type(), build));
        }
        _ => return Err(ApiError::no_such_path()),
    };
    Ok(document.render(negotiate(&call.headers, &[])?.encoding))
}

/// Builds a document again only when the members' metric names have changed.
fn remembered(
    app: &App,
    call: &Call,
    path: String,
    form: &'static str,
    build: impl FnOnce() -> Rendered,
) -> Response {
    let digest = |api: Api| catalog::advertised_digest(&app.fleet.clusters, api);
    let (key, digest) = ((path, form), digest(Api::Custom) ^ digest(Api::External).rotate_left(1));
    let known = app.discovery.lock().get(&key).filter(|(own, _)| *own == digest).cloned();
    let (_, rendered) = known.unwrap_or_else(|| {
        let built: (u64, Rendered) = (digest, build());
        app.discovery.lock().insert(key, built.clone());
        built
    });
    send(call, rendered)
}

/// An `APIGroup`, as JSON and as a protobuf message.
fn group(api: Api) -> (Value, Vec<u8>) {
    let group_version = |version: &str| format!("{}/{version}", api.group());
    let entries: Vec<Value> = api
        .versions()
        .iter()
        .map(|v| json!({"groupVersion": group_version(v), "version": v}))
        .collect();
    let mut message: Vec<u8> = Vec::new();
    message.bytes_field(1, api.group());
    api.versions()
        .iter()
        .for_each(|version| message.entry_field(2, &group_version(version), version));
    message.entry_field(3, &group_version(api.versions()[0]), api.versions()[0]);
    (json!({"name": api.group(), "preferredVersion": entries[0], "versions": entries}), message)
}

fn resources(app: &App, api: Api) -> Vec<ApiResource> {
    let (kind, segments, placeholder): (&'static str, usize, String) = match api {
        Api::Resource => {
            return [Kind::Node, Kind::Pod]
                .map(|kind| {
                    ApiResource::listable(kind.resource(), kind == Kind::Pod, kind.metrics_kind())
                })
                .into();
        }
        Api::Custom => ("MetricValueList", 2, format!("pods/{PLACEHOLDER}")),
        Api::External => ("ExternalMetricValueList", 1, PLACEHOLDER.to_owned()),
    };
    let mut names: BTreeMap<String, bool> = catalog::advertised(&app.fleet.clusters, api);
    names.retain(|name, _| {
        name.split('/').count() == segments && name.split('/').all(is_path_segment)
    });
    if names.is_empty() {
        names.insert(placeholder, true);
    }
    // One resource with two scopes makes the aggregator mark the whole version stale.
    let mut scopes: BTreeMap<String, bool> = BTreeMap::new();
    let entry = |(name, namespaced): (String, bool)| {
        let parent: &str = name.split('/').next().unwrap_or_default();
        ApiResource {
            namespaced: *scopes.entry(parent.to_owned()).or_insert(namespaced),
            name,
            kind,
            verbs: &["get"],
        }
    };
    names.into_iter().map(entry).collect()
}

pub fn resource_list(group_version: &str, resources: &[ApiResource]) -> Document {
    let mut message: Vec<u8> = Vec::new();
    message.bytes_field(1, group_version);
    let mut entries: Vec<Value> = Vec::new();
    for ApiResource { name, namespaced, kind, verbs } in resources {
        entries.push(json!({"name": name, "singularName": "", "namespaced": namespaced, "kind": kind, "verbs": verbs}));
        message.message_field(2, |resource| {
            resource.bytes_field(1, name);
            resource.number_field(2, (*namespaced).into());
            resource.bytes_field(3, kind);
            resource
                .message_field(4, |list| verbs.iter().for_each(|verb| list.bytes_field(1, verb)));
        });
    }
    Document::new(
        "v1",
        "APIResourceList",
        json!({"groupVersion": group_version, "resources": entries}),
    )
    .with_protobuf(message)
}

fn aggregated(app: &App, api_version: &str) -> Rendered {
    let groups = Api::ALL.map(|api| {
        let resources: Vec<ApiResource> = resources(app, api);
        let versions = api.versions().iter().map(|version| {
            json!({"version": version, "freshness": "Current", "resources": aggregated_resources(api, version, &resources)})
        });
        json!({"metadata": {"name": api.group()}, "versions": versions.collect::<Vec<Value>>()})
    });
    let document = json!({"kind": "APIGroupDiscoveryList", "apiVersion": api_version, "metadata": {}, "items": groups});
    let media_type: &'static str = match api_version.ends_with("beta1") {
        true => "application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList",
        false => "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList",
    };
    tagged(media_type, &document)
}

/// `pods/qps` becomes the subresource `qps` of a parent with no kind, which clients hide.
fn aggregated_resources(api: Api, version: &str, resources: &[ApiResource]) -> Vec<Value> {
    let mut parents: BTreeMap<&str, (Value, Vec<Value>)> = BTreeMap::new();
    for ApiResource { name, namespaced, kind, verbs } in resources {
        let response_kind: Value = json!({"group": api.group(), "version": version, "kind": kind});
        let (parent, metric) = name
            .split_once('/')
            .map_or((name.as_str(), None), |(parent, metric)| (parent, Some(metric)));
        let (entry, subresources) = parents.entry(parent).or_insert_with(|| {
            let scope: &str = if *namespaced { "Namespaced" } else { "Cluster" };
            let no_kind: Value = json!({"group": "", "version": "", "kind": ""});
            (json!({"resource": parent, "scope": scope, "singularResource": "", "responseKind": no_kind, "verbs": []}), Vec::new())
        });
        match metric {
            Some(metric) => subresources.push(
                json!({"subresource": metric, "responseKind": response_kind, "verbs": verbs}),
            ),
            None => (entry["responseKind"], entry["verbs"]) = (response_kind, json!(verbs)),
        }
    }
    let finish = |(mut entry, subresources): (Value, Vec<Value>)| {
        if !subresources.is_empty() {
            entry["subresources"] = subresources.into();
        }
        entry
    };
    parents.into_values().map(finish).collect()
}

pub fn fingerprint(body: &str) -> String {
    hex(digest(&SHA256, body.as_bytes()).as_ref())
}

fn tagged(media_type: &'static str, document: &Value) -> Rendered {
    let body: String = document.to_string();
    Rendered { media_type, tag: Some(format!("\"{}\"", fingerprint(&body))), body: body.into() }
}

/// Sends `document` with an ETag, or 304 if the client has it already.
pub fn cacheable(call: &Call, media_type: &'static str, document: &Value) -> Response {
    send(call, tagged(media_type, document))
}

fn send(call: &Call, Rendered { media_type, body, tag }: Rendered) -> Response {
    let Some(tag) = tag else { return respond(media_type, body) };
    let is_known: bool = call.headers.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag);
    let mut response: Response =
        if is_known { StatusCode::NOT_MODIFIED.into_response() } else { respond(media_type, body) };
    response.headers_mut().extend(HeaderValue::try_from(tag).map(|tag| (header::ETAG, tag)));
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("Accept"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("public"));
    response
}
