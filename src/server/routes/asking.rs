//! What the handlers share: from a request to a query, and from a query's error to a status.

use axum::response::Response;
use http::StatusCode;

use crate::model::query::{Pick, Query, Series};
use crate::model::selector::{CLUSTER_KEY, Selector};
use crate::query::request::FleetQuery;
use crate::query::request::{QueryError, Refinement};
use crate::query::steps::Explainer;
use crate::query::warnings::name_members;
use crate::server::call::Call;
use crate::server::request::Target;
use crate::server::status::ApiError;

pub type Handled = Result<Response, ApiError>;

pub fn require_read(call: &Call) -> Result<(), ApiError> {
    match &*call.info.verb {
        "get" | "list" => Ok(()),
        "" => Err(ApiError::not_allowed("this method")),
        other => Err(ApiError::not_allowed(other)),
    }
}

/// The query that a request asks. With a `name`, `labelSelector` can only pick members.
pub fn fleet_query(
    call: &Call,
    series: Series,
    namespace: &str,
    name: Option<&str>,
    explainer: Explainer,
) -> Result<FleetQuery, ApiError> {
    let mut selector: Selector = call.info.selector("labelSelector")?;
    let clusters = selector.take_cluster_filter();
    let pick: Pick = match name {
        Some(name) => Pick::Named(name.to_owned()),
        None => Pick::matching(std::mem::take(&mut selector)),
    };
    let query =
        Query { series, namespace: (!namespace.is_empty()).then(|| namespace.to_owned()), pick };
    // Only a list, in which a field selector gave the name, still applies the other labels.
    let labels: Selector = if call.info.verb == "list" { selector } else { Selector::default() };
    let refinement = Refinement { labels, ..Refinement::default() };
    Ok(FleetQuery { query, clusters, refinement, deadline: call.info.deadline, explainer })
}

/// `what` describes the thing that was asked for.
pub fn refusal(error: QueryError, what: &str) -> ApiError {
    match error {
        QueryError::NotFound(warnings) => {
            let notes: String = warnings.iter().map(|warning| format!("; {warning}")).collect();
            ApiError::new(StatusCode::NOT_FOUND, format!("{what} not found in any member{notes}"))
        }
        QueryError::Unavailable(message) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message),
        QueryError::Crowded(message) => ApiError::new(StatusCode::TOO_MANY_REQUESTS, message),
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

pub fn object_refusal(error: QueryError, target: &Target) -> ApiError {
    // `kubectl top` refuses a name together with a selector, and from 1.37 keeps a field selector to itself.
    let advice: String = match &error {
        QueryError::Ambiguous(members) if target.resource == "pods" => format!(
            ", or use kubectl get podmetrics -n {} -l {CLUSTER_KEY}={} --field-selector metadata.name={}",
            target.namespace, members[0], target.name
        ),
        QueryError::Ambiguous(members) => {
            format!(", or use kubectl top node -l {CLUSTER_KEY}={}", members[0])
        }
        _ => String::new(),
    };
    let plain: ApiError = refusal(error, &format!("{} {:?}", target.resource, target.name));
    ApiError::new(plain.code, plain.message + &advice).about(
        &target.name,
        &target.group,
        &target.resource,
    )
}
