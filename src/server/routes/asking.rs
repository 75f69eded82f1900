//! What the handlers share: from a request to a query, and from a query's error to a status.

use axum::response::Response;
use http::StatusCode;

use crate::fleet::{FleetQuery, QueryError, name_members};
use crate::model::query::{Pick, Query, Series};
use crate::model::selector::{CLUSTER_KEY, Selector};
use crate::server::call::Call;
use crate::server::request::Target;
use crate::server::status::ApiError;

pub type Handled = Result<Response, ApiError>;

pub fn require_read(call: &Call) -> Result<(), ApiError> {
    match call.info.verb.as_str() {
        "get" | "list" => Ok(()),
        "" => Err(ApiError::not_allowed("this method")),
        other => Err(ApiError::not_allowed(other)),
    }
}

/// The query that a request asks. With a `name`, `labelSelector` can only pick members, and
/// the rest of it is returned.
pub fn fleet_query(
    call: &Call,
    series: Series,
    namespace: &str,
    name: Option<&str>,
) -> Result<(FleetQuery, Selector), ApiError> {
    let mut selector: Selector = call.info.selector("labelSelector")?;
    let clusters = selector.take_cluster_filter();
    let pick: Pick = match name {
        Some(name) => Pick::Named(name.to_owned()),
        None => Pick::matching(std::mem::take(&mut selector)),
    };
    let query =
        Query { series, namespace: (!namespace.is_empty()).then(|| namespace.to_owned()), pick };
    Ok((FleetQuery { query, clusters, deadline: call.info.deadline }, selector))
}

/// `what` describes the thing that was asked for.
pub fn explain(error: QueryError, what: &str) -> ApiError {
    match error {
        QueryError::NotFound(warnings) => {
            let notes: String = warnings.iter().map(|warning| format!("; {warning}")).collect();
            ApiError::new(StatusCode::NOT_FOUND, format!("{what} not found in any member{notes}"))
        }
        QueryError::Unavailable(message) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message),
        QueryError::Unfit(message) => ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message),
        QueryError::Arithmetic(_) => {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
        }
        QueryError::Ambiguous(members) => ApiError::new(
            StatusCode::CONFLICT,
            format!(
                "{what} exists in {}; pick one with labelSelector={CLUSTER_KEY}={}",
                name_members(&members),
                members[0]
            ),
        ),
    }
}

pub fn explain_object(error: QueryError, target: &Target) -> ApiError {
    explain(error, &format!("{} {:?}", target.resource, target.name)).about(
        &target.name,
        &target.group,
        &target.resource,
    )
}
