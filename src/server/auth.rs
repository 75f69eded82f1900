//! Who is calling, and whether they may. Both questions are delegated to the control plane, and
//! any doubt is a refusal.

mod certificate;
mod impersonation;
mod memo;
mod review;
pub mod trust;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use http::{HeaderMap, StatusCode, header};
use ring::digest::{Digest, SHA256, digest};
use tokio::sync::watch;

use super::request::{RequestInfo, Target};
use super::status::ApiError;
pub use certificate::Peer;
use certificate::Untrusted;
use review::{Action, Verdict};
pub use review::{Lifetimes, Reviewer};
use trust::Trust;

const MASTERS: &str = "system:masters";
const ANONYMOUS: &str = "system:anonymous";
const AUTHENTICATED: &str = "system:authenticated";
const UNAUTHENTICATED: &str = "system:unauthenticated";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    name: String,
    uid: String,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

impl User {
    pub fn anonymous() -> Arc<Self> {
        static USER: LazyLock<Arc<User>> = LazyLock::new(|| {
            Arc::new(User {
                name: ANONYMOUS.into(),
                groups: vec![UNAUTHENTICATED.into()],
                ..User::default()
            })
        });
        USER.clone()
    }

    fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }

    /// Adds the group that every known user belongs to.
    fn authenticated(mut self) -> Arc<Self> {
        if self.name != ANONYMOUS && !self.is_in(AUTHENTICATED) && !self.is_in(UNAUTHENTICATED) {
            self.groups.push(AUTHENTICATED.to_owned());
        }
        Arc::new(self)
    }
}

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

    /// The part of authentication that needs no request to the control plane.
    pub(super) fn identify_by_certificate(
        &self,
        peer: &Peer,
        headers: &HeaderMap,
    ) -> Result<Option<Arc<User>>, Untrusted> {
        let Mode::Delegated { trust, .. } = &self.mode else { return Ok(None) };
        let trust: Arc<Trust> = trust.borrow().clone();
        peer.identify(&trust, headers)
    }

    /// Finishes authentication, applies impersonation and authorizes the request.
    pub(super) async fn admit(
        &self,
        certified: Result<Option<Arc<User>>, Untrusted>,
        headers: &HeaderMap,
        info: &RequestInfo,
    ) -> Result<Arc<User>, ApiError> {
        let user: Option<Arc<User>> = match (certified, bearer_token(headers)) {
            (Ok(Some(user)), _) => Some(user),
            (_, Some(token)) => self.identify_by_token(token).await?,
            (Ok(None), None) if !self.is_standalone() => Some(User::anonymous()),
            (_, None) => None,
        };
        let mut user: Arc<User> =
            user.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, "Unauthorized"))?;
        if let Some((wanted, needs)) = impersonation::requested(headers)? {
            for target in &needs {
                self.authorize(&user, "impersonate", target).await?;
            }
            user = wanted;
        }
        match &info.target {
            Some(target) => self.authorize(&user, &info.verb, target).await?,
            None => self.decide(&user, Action::Path { verb: &info.verb, path: &info.path }).await?,
        }
        Ok(user)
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
            Mode::Delegated { reviewer, .. } => reviewer.identify(token).await.map_err(|cause| {
                ApiError::new(
                    StatusCode::UNAUTHORIZED,
                    format!("the token cannot be checked: {}", cause.summary()),
                )
            }),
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
        let verdict: Verdict = match &self.mode {
            _ if user.is_in(MASTERS) => Verdict::Allowed,
            Mode::Standalone { .. } => Verdict::Denied(String::new()),
            Mode::Delegated { reviewer, .. } => {
                reviewer.decide(user, action).await.map_err(|cause| {
                    ApiError::new(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        format!("access cannot be checked: {}", cause.summary()),
                    )
                })?
            }
        };
        let Verdict::Denied(reason) = verdict else { return Ok(()) };
        let separator: &str = if reason.is_empty() { "" } else { ": " };
        Err(ApiError::new(
            StatusCode::FORBIDDEN,
            format!("forbidden: User {:?} cannot {action}{separator}{reason}", user.name),
        ))
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) =
        headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// The non-empty values of one header, each line whole.
fn header_lines<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = String> + use<'a> {
    let lines = headers.get_all(name).into_iter().filter(|value| !value.is_empty());
    lines.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

/// Adds the headers whose names begin with `prefix`, which must be in lower case.
fn collect_extra(headers: &HeaderMap, prefix: &str, extra: &mut BTreeMap<String, Vec<String>>) {
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix(prefix) {
            let key = percent_encoding::percent_decode_str(key).decode_utf8().unwrap_or(key.into());
            extra
                .entry(key.into_owned())
                .or_default()
                .push(String::from_utf8_lossy(value.as_bytes()).into_owned());
        }
    }
}
