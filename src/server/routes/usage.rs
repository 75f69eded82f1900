//! `metrics.k8s.io`: pods and nodes, listed and by name.

use std::sync::Arc;

use super::asking::{Handled, fleet_query, object_refusal, require_read};
use super::explaining;
use crate::model::field_selector::{FieldSelector, MetadataField};
use crate::model::query::{Kind, Series};
use crate::model::text::is_path_segment;
use crate::query::merge::groups::Grouping;
use crate::query::request::Answer;
use crate::query::request::FleetQuery;
use crate::server::app::App;
use crate::server::call::Call;
use crate::server::encode::table::{RowObject, Table};
use crate::server::encode::usage::UsageItems;
use crate::server::encode::{self, with_warnings};
use crate::server::negotiate::{Encoding, Form, Format, negotiate};
use crate::server::request::Target;
use crate::server::status::ApiError;

/// The kind that a path is about, if the path is one of those that pods and nodes have.
pub fn routed_kind(call: &Call, target: &Target) -> Result<Kind, ApiError> {
    let fits = |kind: &Kind| match kind {
        Kind::Pod => call.info.verb != "get" || !target.namespace.is_empty(),
        Kind::Node => target.namespace.is_empty(),
    };
    let kind = Kind::of_resource(&target.resource)
        .filter(|kind| fits(kind) && target.subresource.is_empty());
    let kind: Kind = kind.ok_or_else(ApiError::no_such_path)?;
    require_read(call).map(|()| kind)
}

pub async fn serve(app: &App, call: &Arc<Call>, target: &Target) -> Handled {
    let kind: Kind = routed_kind(call, target)?;
    let is_list: bool = call.info.verb == "list";
    let format: Format = negotiate(
        &call.headers,
        &[Form::Table, if is_list { Form::MetadataList } else { Form::Metadata }],
    )?;
    let row_object = (format.shape == Form::Table)
        .then(|| RowObject::parse(call.info.parameter("includeObject")))
        .transpose()?;
    let explainer = explaining::explainer(app, call).await;
    let (answer, asked) = if is_list {
        call.info.check_list_options()?;
        let fields: FieldSelector = call.info.selector("fieldSelector")?;
        // What the fields pin is asked for directly, so that one pod does not pull in a cluster.
        let pinned_namespace = fields
            .pinned(MetadataField::Namespace)
            .filter(|name| kind == Kind::Pod && is_path_segment(name));
        let namespace: &str = if target.namespace.is_empty() {
            pinned_namespace.unwrap_or_default()
        } else {
            &target.namespace
        };
        let name = Some(target.name.as_str())
            .filter(|name| !name.is_empty() && (kind == Kind::Node || !namespace.is_empty()));
        let mut asked = fleet_query(call, Series::Usage(kind), namespace, name, explainer)?;
        asked.refinement.fields = fields;
        if let Some(grouping) = call.info.parameter("groupBy") {
            return Box::pin(grouped(app, call, target, &asked, grouping)).await;
        }
        (app.fleet.list_usage(&asked).await, asked)
    } else {
        let asked = fleet_query(
            call,
            Series::Usage(kind),
            &target.namespace,
            Some(&target.name),
            explainer,
        )?;
        (app.fleet.get_usage(&asked).await, asked)
    };
    let outcome = answer.map_err(|error| object_refusal(error, target));
    if let Some(explanation) = explaining::conclude(app, call, &asked, &outcome)? {
        return Ok(explanation);
    }
    let Answer { value: list, warnings } = outcome?;
    let api_version: &'static str = match format.shape {
        Form::Metadata | Form::MetadataList => format.api_version,
        _ if target.version == "v1" => "metrics.k8s.io/v1",
        _ => "metrics.k8s.io/v1beta1",
    };
    let items = UsageItems::new(list, api_version);
    let response = match row_object {
        Some(row_object) => encode::list(
            Table::new(items, format.api_version, row_object),
            format.encoding,
            call.clone(),
        ),
        None if is_list => encode::list(items, format.encoding, call.clone()),
        None => encode::single(&items, items.item_kind(), format.encoding),
    };
    Ok(with_warnings(response, &warnings))
}

/// This shows parts of the specs, so the caller also needs the right to list the objects themselves.
async fn grouped(
    app: &App,
    call: &Arc<Call>,
    target: &Target,
    asked: &FleetQuery,
    grouping: &str,
) -> Handled {
    let kind: Kind = asked.query.kind().unwrap_or(Kind::Pod);
    let grouping: Grouping = Grouping::parse(grouping).filter(|it| it.applies_to(kind)).ok_or_else(|| {
        ApiError::bad_request("groupBy must be cluster or name, label:KEY, or for pods also namespace or workload")
    })?;
    let objects = Target { group: String::new(), version: "v1".to_owned(), ..target.clone() };
    app.access.authorize(&call.user, "list", &objects).await?;
    let answer = app.fleet.group_usage(asked, grouping).await;
    let Answer { value: groups, warnings } =
        answer.map_err(|error| object_refusal(error, target))?;
    // Groups have no protobuf form, and clients go by the content type.
    let is_yaml: bool = negotiate(&call.headers, &[])?.encoding == Encoding::Yaml;
    let encoding: Encoding = if is_yaml { Encoding::Yaml } else { Encoding::Json };
    Ok(with_warnings(encode::list(groups, encoding, call.clone()), &warnings))
}
