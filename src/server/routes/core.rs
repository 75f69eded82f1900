//! The core API of standalone mode: just what `kubectl top` reads.

use serde_json::{Value, json};

use super::asking::{Handled, fleet_query, object_refusal};
use super::discovery::{ApiResource, resource_list};
use super::usage::routed_kind;
use crate::model::query::{Kind, Series};
use crate::query::merge::core_objects::PlacedObject;
use crate::query::request::Answer;
use crate::server::app::App;
use crate::server::call::Call;
use crate::server::encode::usage::CLUSTER_ANNOTATION;
use crate::server::encode::{Document, with_warnings};
use crate::server::negotiate::negotiate;
use crate::server::request::Target;

pub fn versions(call: &Call) -> Handled {
    let document = Document::new(
        "v1",
        "APIVersions",
        json!({"versions": ["v1"], "serverAddressByClientCIDRs": []}),
    );
    Ok(document.render(negotiate(&call.headers, &[])?.encoding))
}

pub fn resources(call: &Call) -> Handled {
    let resources =
        [ApiResource::listable("nodes", false, "Node"), ApiResource::listable("pods", true, "Pod")];
    Ok(resource_list("v1", &resources).render(negotiate(&call.headers, &[])?.encoding))
}

pub async fn serve(app: &App, call: &Call, target: &Target) -> Handled {
    let kind: Kind = routed_kind(call, target)?;
    let encoding = negotiate(&call.headers, &[])?.encoding;
    let name: Option<&str> = (call.info.verb == "get").then_some(&target.name);
    let mut asked =
        fleet_query(call, Series::Usage(kind), &target.namespace, name, Default::default())?;
    asked.refinement.fields = call.info.selector("fieldSelector")?;
    let answer = app.fleet.core_objects(&asked).await;
    let Answer { value: objects, warnings } =
        answer.map_err(|error| object_refusal(error, target))?;
    let annotated = |(member, object): &PlacedObject| {
        let mut metadata: Value = json!({
            "name": object.name, "creationTimestamp": object.created, "labels": object.labels,
            "annotations": {CLUSTER_ANNOTATION: member},
        });
        if !object.namespace.is_empty() {
            metadata["namespace"] = object.namespace.as_str().into();
        }
        json!({"metadata": metadata, "status": object.status})
    };
    let mut items: Vec<Value> = objects.iter().map(annotated).collect();
    let item_kind: &str = if kind == Kind::Pod { "Pod" } else { "Node" };
    let document = match name.and_then(|_| items.pop()) {
        Some(only) => Document::new("v1", item_kind, only),
        None => Document::new(
            "v1",
            &format!("{item_kind}List"),
            json!({"metadata": {}, "items": items}),
        ),
    };
    Ok(with_warnings(document.render(encoding), &warnings))
}
