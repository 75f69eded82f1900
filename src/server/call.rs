//! A request that has passed the guard.

use std::sync::Arc;

use http::HeaderMap;

use super::auth::user::User;
use super::in_flight::Place;
use super::request::RequestInfo;

/// It counts as in flight for as long as this lives.
pub struct Call {
    pub info: RequestInfo,
    pub user: Arc<User>,
    pub headers: HeaderMap,
    /// Gives the connection itself, once the answer is 101.
    pub upgrade: Option<hyper::upgrade::OnUpgrade>,
    pub _place: Option<Place>,
}
