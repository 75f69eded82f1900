//! Who is calling, and whether they may. Both questions are delegated to the control plane, and
//! any doubt is a refusal.

mod cache;
mod certificate;
mod impersonation;
mod review;
pub mod trust;
pub(super) mod user;

use std::sync::Arc;

use aws_lc_rs::digest::{Digest, SHA256, digest};
use http::{HeaderMap, StatusCode, header};
use tokio::sync::watch;

use super::request::{RequestInfo, Target};
use super::status::ApiError;
use crate::model::failure::Failure;
pub use certificate::Peer;
use certificate::Untrusted;
use review::{Action, Authorization};
pub use review::{Lifetimes, Reviewer};
use trust::Trust;
use user::{MASTERS, User};

enum Mode {
    Delegated {
        trust: watch::Receiver<Arc<Trust>>,
        reviewer: Box<Reviewer>,
    },
    /// One generated token may read everything. Digests are compared, which hides timing.
    Standalone {
        token: Digest,
    },
}

pub struct AccessControl {
    mode: Mode,
    /// Paths that anyone may read; a trailing `*` makes a prefix.
    open_paths: Vec<String>,
}

impl AccessControl {
    pub fn delegated(
        trust: watch::Receiver<Arc<Trust>>,
        reviewer: Reviewer,
        open_paths: Vec<String>,
    ) -> Self {
        Self { mode: Mode::Delegated { trust, reviewer: Box::new(reviewer) }, open_paths }
    }

    pub fn standalone(token: &str, open_paths: Vec<String>) -> Self {
        Self { mode: Mode::Standalone { token: digest(&SHA256, token.as_bytes()) }, open_paths }
    }

    pub fn is_standalone(&self) -> bool {
        matches!(self.mode, Mode::Standalone { .. })
    }

    pub(super) fn is_open_path(&self, info: &RequestInfo) -> bool {
        let path: &str = info.path.trim_start_matches('/');
        let covers = |open: &String| {
            let open: &str = open.trim_start_matches('/');
            open.strip_suffix('*').map_or(open == path, |prefix| path.starts_with(prefix))
        };
        info.target.is_none() && self.open_paths.iter().any(covers)
    }

    pub(super) async fn authenticate(
        &self,
        peer: &Peer,
        headers: &HeaderMap,
    ) -> Result<Arc<User>, ApiError> {
        let certified: Result<Option<Arc<User>>, Untrusted> = match &self.mode {
            Mode::Delegated { trust, .. } => peer.identify(&{ trust.borrow().clone() }, headers),
            Mode::Standalone { .. } => Ok(None),
        };
        let user: Option<Arc<User>> = match (certified, bearer_token(headers)) {
            (Ok(Some(user)), _) => Some(user),
            (_, Some(token)) => self.identify_by_token(token).await?,
            (Ok(None), None) if !self.is_standalone() => Some(User::anonymous()),
            (_, None) => None,
        };
        user.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, "Unauthorized"))
    }

    /// Applies impersonation, and authorizes the request.
    pub(super) async fn admit(
        &self,
        mut user: Arc<User>,
        headers: &HeaderMap,
        info: &RequestInfo,
    ) -> Result<Arc<User>, ApiError> {
        if let Some((wanted, needs)) = impersonation::requested(headers)? {
            for target in &needs {
                self.authorize(&user, "impersonate", target).await?;
            }
            user = wanted;
        }
        match &info.target {
            Some(target) if self.may_everywhere(&user, &info.verb, target).await => {}
            Some(target) => self.authorize(&user, &info.verb, target).await?,
            None => self.decide(&user, Action::Path { verb: &info.verb, path: &info.path }).await?,
        }
        Ok(user)
    }

    /// An autoscaler's controller asks in every namespace, and one review then serves them all.
    /// The control plane has checked this very request already, so no narrower denial is missed.
    async fn may_everywhere(&self, user: &User, verb: &str, target: &Target) -> bool {
        let everywhere =
            || Target { namespace: String::new(), name: String::new(), ..target.clone() };
        user.is_proxied
            && !target.namespace.is_empty()
            && self.decide(user, Action::Resource { verb, target: &everywhere() }).await.is_ok()
    }

    pub(super) async fn authorize(
        &self,
        user: &User,
        verb: &str,
        target: &Target,
    ) -> Result<(), ApiError> {
        let decision = self.decide(user, Action::Resource { verb, target }).await;
        decision.map_err(|error| error.about(&target.name, &target.group, &target.resource))
    }

    async fn identify_by_token(&self, token: &str) -> Result<Option<Arc<User>>, ApiError> {
        match &self.mode {
            Mode::Delegated { reviewer, .. } => (reviewer.identify(token).await)
                .map_err(|cause| unchecked("the token", &cause, StatusCode::UNAUTHORIZED)),
            Mode::Standalone { token: expected } => {
                let owner = || User {
                    name: "owner".into(),
                    groups: vec![MASTERS.into()],
                    ..User::default()
                };
                Ok((digest(&SHA256, token.as_bytes()).as_ref() == expected.as_ref())
                    .then(|| owner().authenticated()))
            }
        }
    }

    async fn decide(&self, user: &User, action: Action<'_>) -> Result<(), ApiError> {
        let decision: Authorization = match &self.mode {
            _ if user.is_in(MASTERS) => Authorization::Allowed,
            Mode::Standalone { .. } => Authorization::Denied(String::new()),
            Mode::Delegated { reviewer, .. } => {
                let decision = reviewer.decide(user, action).await;
                decision.map_err(|cause| {
                    unchecked("access", &cause, StatusCode::INTERNAL_SERVER_ERROR)
                })?
            }
        };
        let Authorization::Denied(reason) = decision else { return Ok(()) };
        let separator: &str = if reason.is_empty() { "" } else { ": " };
        Err(ApiError::new(
            StatusCode::FORBIDDEN,
            format!("forbidden: User {:?} cannot {action}{separator}{reason}", user.name),
        ))
    }
}

fn unchecked(what: &str, cause: &Failure, code: StatusCode) -> ApiError {
    match cause {
        Failure::Crowded => ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too many requests of unknown callers; try again shortly",
        ),
        _ => ApiError::new(code, format!("{what} cannot be checked: {}", cause.summary())),
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) =
        headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
