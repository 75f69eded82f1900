//! OpenAPI v2 and v3, for the aggregator and for `kubectl explain`.

use serde_json::{Map, Value, json};

use super::asking::Handled;
use super::discovery::{cacheable, fingerprint};
use crate::client::JSON;
use crate::model::query::Api;
use crate::server::call::Call;
use crate::server::status::ApiError;

/// Each kind's description and fields, by API group and version.
const SCHEMAS: &str = include_str!("openapi.json");

#[derive(Clone, Copy, PartialEq, Eq)]
enum Dialect {
    V2,
    V3,
}

fn versions() -> impl Iterator<Item = (Api, &'static str)> {
    Api::ALL.into_iter().flat_map(|api| api.versions().iter().map(move |version| (api, *version)))
}

/// Each route's path, Kubernetes action, and the kinds of its resource and its answer.
fn routes(api: Api) -> &'static [(&'static str, &'static str, &'static str, &'static str)] {
    match api {
        Api::Resource => &[
            ("nodes", "list", "NodeMetrics", "NodeMetricsList"),
            ("nodes/{name}", "get", "NodeMetrics", "NodeMetrics"),
            ("pods", "list", "PodMetrics", "PodMetricsList"),
            ("namespaces/{namespace}/pods", "list", "PodMetrics", "PodMetricsList"),
            ("namespaces/{namespace}/pods/{name}", "get", "PodMetrics", "PodMetrics"),
        ],
        Api::Custom => &[
            ("{resource}/{name}/{metric}", "get", "MetricValue", "MetricValueList"),
            ("namespaces/{namespace}/metrics/{metric}", "get", "MetricValue", "MetricValueList"),
            (
                "namespaces/{namespace}/{resource}/{name}/{metric}",
                "get",
                "MetricValue",
                "MetricValueList",
            ),
        ],
        Api::External => &[(
            "namespaces/{namespace}/{metric}",
            "list",
            "ExternalMetricValue",
            "ExternalMetricValueList",
        )],
    }
}

/// Adds one group version's paths and schemas.
fn describe(
    api: Api,
    version: &str,
    dialect: Dialect,
    paths: &mut Map<String, Value>,
    schemas: &mut Map<String, Value>,
) {
    let group: &str = api.group();
    let known: Value = serde_json::from_str(SCHEMAS).unwrap_or_default();
    let schema_name = |kind: &str| {
        format!(
            "io.k8s.metrics.pkg.apis.{}.{version}.{kind}",
            group.trim_end_matches(".k8s.io").replace('.', "_")
        )
    };
    let folder: &str = if dialect == Dialect::V2 { "definitions" } else { "components/schemas" };
    let reference = |kind: &str| json!({"$ref": format!("#/{folder}/{}", schema_name(kind))});
    let type_of = |kind: &str| json!({"group": group, "version": version, "kind": kind});
    for (number, (path, action, kind, answer)) in routes(api).iter().enumerate() {
        let own: &Value = known.get(format!("{kind}.{version}")).unwrap_or(&known[kind]);
        let items: Value = json!({"type": "array", "items": reference(kind)});
        let list: Value = json!({"description": format!("A list of {kind}."), "properties": {"items": items, "metadata": {"type": "object"}}});
        for (name, mut schema) in [((*kind).to_owned(), own.clone()), (format!("{kind}List"), list)]
        {
            schema["type"] = "object".into();
            schema["properties"]["apiVersion"] =
                json!({"type": "string", "description": "The group and version of this object."});
            schema["properties"]["kind"] =
                json!({"type": "string", "description": "The kind of this object."});
            schema["x-kubernetes-group-version-kind"] = json!([type_of(&name)]);
            schemas.insert(schema_name(&name), schema);
        }
        let parameters = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}')).map(|name| match dialect {
            Dialect::V2 => json!({"name": name, "in": "path", "required": true, "type": "string"}),
            Dialect::V3 => json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}),
        });
        let success: Value = match dialect {
            Dialect::V2 => json!({"description": "OK", "schema": reference(answer)}),
            Dialect::V3 => {
                json!({"description": "OK", "content": {JSON: {"schema": reference(answer)}}})
            }
        };
        let operation: Value = json!({
            "operationId": format!("{action}{kind}{}{number}", version.to_uppercase()),
            "responses": {"200": success},
            "x-kubernetes-action": action,
            "x-kubernetes-group-version-kind": type_of(kind),
        });
        paths.insert(
            format!("/apis/{group}/{version}/{path}"),
            json!({"get": operation, "parameters": parameters.collect::<Vec<Value>>()}),
        );
    }
}

fn info() -> Value {
    json!({"title": "fleet-metrics", "version": env!("CARGO_PKG_VERSION")})
}

fn v3_document(api: Api, version: &str) -> Value {
    let (mut paths, mut schemas) = (Map::new(), Map::new());
    describe(api, version, Dialect::V3, &mut paths, &mut schemas);
    json!({"openapi": "3.0.0", "info": info(), "paths": paths, "components": {"schemas": schemas}})
}

pub fn v2(call: &Call) -> Handled {
    let (mut paths, mut schemas) = (Map::new(), Map::new());
    versions()
        .for_each(|(api, version)| describe(api, version, Dialect::V2, &mut paths, &mut schemas));
    Ok(cacheable(
        call,
        JSON,
        &json!({"swagger": "2.0", "info": info(), "paths": paths, "definitions": schemas}),
    ))
}

pub fn v3_index(call: &Call) -> Handled {
    let entries = versions().map(|(api, version)| {
        let path: String = format!("apis/{}/{version}", api.group());
        let url: String = format!(
            "/openapi/v3/{path}?hash={}",
            fingerprint(&v3_document(api, version).to_string())
        );
        (path, json!({"serverRelativeURL": url}))
    });
    Ok(cacheable(call, JSON, &json!({"paths": entries.collect::<Map<String, Value>>()})))
}

pub fn v3(call: &Call, group_version: &str) -> Handled {
    let asked =
        versions().find(|(api, version)| group_version == format!("{}/{version}", api.group()));
    let (api, version) = asked.ok_or_else(ApiError::no_such_path)?;
    Ok(cacheable(call, JSON, &v3_document(api, version)))
}
