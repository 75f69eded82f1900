//! What every request passes through: authentication, limits and authorization, in that order.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::response::Response;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use tokio::time::{Instant, timeout_at};

use super::app::App;
use super::auth::Peer;
use super::auth::user::{ANONYMOUS, User};
use super::call::Call;
use super::encode::status::render;
use super::in_flight::Place;
use super::negotiate::negotiate;
use super::request::RequestInfo;
use super::routes;
use super::status::ApiError;
use crate::model::query::MEMBER_READ_HEADER;

/// Lets a handler that stopped waiting at the deadline still send what it has.
const WRAP_UP: Duration = Duration::from_millis(500);

static AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");

/// No route reads a request's body.
pub async fn guard(app: Arc<App>, mut request: Parts, peer: Arc<Peer>) -> Response {
    let began = Instant::now();
    let mut audit_id: HeaderValue =
        request.headers.get(&AUDIT_ID).cloned().unwrap_or_else(new_audit_id);
    // This keeps it out of HTTP/2's table, where it would push out the headers that repeat.
    audit_id.set_sensitive(true);
    let accept: Option<HeaderValue> = request.headers.get(header::ACCEPT).cloned();
    let mut response: Response = admit(&app, &mut request, &peer).await.unwrap_or_else(|error| {
        let accepted: HeaderMap = accept.into_iter().map(|it| (header::ACCEPT, it)).collect();
        render(&error, negotiate(&accepted, &[]).unwrap_or_default().encoding)
    });
    let Parts { method, uri, .. } = &request;
    if method == Method::HEAD {
        let length: Option<u64> =
            std::mem::replace(response.body_mut(), Body::empty()).size_hint().exact();
        response.headers_mut().extend(length.map(|it| (header::CONTENT_LENGTH, it.into())));
    }
    let headers: &mut HeaderMap = response.headers_mut();
    headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-cache, private"));
    headers.insert(&AUDIT_ID, audit_id);
    app.telemetry.record(uri.path(), &response, began.elapsed());
    // The query string stays out of the log: careless clients put tokens there.
    tracing::debug!(%method, path = uri.path(), code = response.status().as_u16(), took = ?began.elapsed(), "request");
    response
}

async fn admit(app: &Arc<App>, request: &mut Parts, peer: &Peer) -> Result<Response, ApiError> {
    if request.headers.contains_key(&MEMBER_READ_HEADER) {
        return Err(ApiError::new(
            StatusCode::LOOP_DETECTED,
            "this is a fleet's merged view, and cannot be a member of a fleet",
        ));
    }
    let info = RequestInfo::parse(&request.method, &request.uri)?;
    let deadline: Instant = info.deadline + WRAP_UP;
    let headers: HeaderMap = std::mem::take(&mut request.headers);
    let answer = async {
        let (user, place): (Arc<User>, Option<Place>) = if app.access.is_open_path(&info) {
            (User::anonymous(), None)
        } else {
            let caller: Arc<User> = app.access.authenticate(peer, &headers).await?;
            if caller.name() != ANONYMOUS {
                peer.seat.keep();
            }
            // Refusing its check would make the aggregator turn away every request.
            let is_exempt: bool = info.target.is_none() && caller.is_aggregator();
            let place = (!is_exempt)
                .then(|| app.in_flight.enter(&caller).ok_or_else(too_many))
                .transpose()?;
            (app.access.admit(caller, &headers, &info).await?, place)
        };
        if ![Method::GET, Method::HEAD].contains(&request.method) && info.target.is_none() {
            return Err(ApiError::not_allowed(request.method.as_str()));
        }
        let upgrade = request.extensions.remove();
        let call = Call { info, user, headers, upgrade, _place: place };
        routes::serve(app, Arc::new(call)).await
    };
    let timed_out = |_| {
        ApiError::new(StatusCode::GATEWAY_TIMEOUT, "the request did not finish within its timeout")
    };
    timeout_at(deadline, answer).await.map_err(timed_out)?
}

fn too_many() -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many requests in flight; try again shortly")
}

fn new_audit_id() -> HeaderValue {
    let bits: u128 = fastrand::u128(..);
    let (a, b, c, d, e) = (
        (bits >> 96) as u32,
        (bits >> 80) as u16,
        (bits >> 64) as u16 >> 4,
        (bits >> 48) as u16 >> 4,
        bits as u64 >> 16,
    );
    HeaderValue::try_from(format!("{a:08x}-{b:04x}-4{c:03x}-8{d:03x}-{e:012x}"))
        .unwrap_or(HeaderValue::from_static(""))
}
