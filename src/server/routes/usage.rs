//! `metrics.k8s.io`: pods and nodes, listed and by name.

use std::sync::Arc;

use super::asking::{Handled, explain_object, fleet_query, require_read};
use crate::fleet::Answer;
use crate::fleet::Refinement;
use crate::model::field_selector::{Field, FieldSelector};
use crate::model::query::{Kind, Series};
use crate::model::text::is_path_segment;
use crate::server::app::App;
use crate::server::call::Call;
use crate::server::encode::table::{RowObject, Table};
use crate::server::encode::usage::UsageItems;
use crate::server::encode::{self, with_warnings};
use crate::server::negotiate::{Format, Shape, negotiate};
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
        &[Shape::Table, if is_list { Shape::MetadataList } else { Shape::Metadata }],
    )?;
    let row_object = (format.shape == Shape::Table)
        .then(|| RowObject::parse(call.info.parameter("includeObject")))
        .transpose()?;
    let answer = if is_list {
        call.info.check_list_options()?;
        let fields: FieldSelector = call.info.selector("fieldSelector")?;
        // What the fields pin is asked for directly, so that one pod does not pull in a cluster.
        let pinned_namespace = fields
            .pinned(Field::Namespace)
            .filter(|name| kind == Kind::Pod && is_path_segment(name));
        let namespace: &str = if target.namespace.is_empty() {
            pinned_namespace.unwrap_or_default()
        } else {
            &target.namespace
        };
        let name = Some(target.name.as_str())
            .filter(|name| !name.is_empty() && (kind == Kind::Node || !namespace.is_empty()));
        let (asked, labels) = fleet_query(call, Series::Usage(kind), namespace, name)?;
        app.fleet.list_usage(&asked, Refinement { fields, labels }).await
    } else {
        let (asked, _) =
            fleet_query(call, Series::Usage(kind), &target.namespace, Some(&target.name))?;
        app.fleet.get_usage(&asked).await
    };
    let Answer { value: list, warnings } = answer.map_err(|error| explain_object(error, target))?;
    let api_version: &'static str = match format.shape {
        Shape::Metadata | Shape::MetadataList => format.api_version,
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
