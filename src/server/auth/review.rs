//! TokenReviews and SubjectAccessReviews against the control plane.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use k8s_openapi::api::authentication::v1::TokenReview;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::cache::{Loaded, ReviewCache, ReviewKey};
use super::user::{ANONYMOUS, User};
use crate::client::Client;
use crate::client::reply::Limits;
use crate::model::failure::Failure;
use crate::pacing::Bucket;
use crate::server::request::Target;

const LIMITS: Limits =
    Limits { silence: Duration::from_secs(10), total: Duration::from_secs(10), bytes: 1 << 20 };
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(500)];

/// Reviews a second, and at once, for callers who turn out to have no identity or no right.
const STRANGERS: (f64, f64) = (20.0, 100.0);

/// How long each kind of answer is remembered.
#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub token: Duration,
    pub allowed: Duration,
    pub denied: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Authorization {
    Allowed,
    Denied(String),
}

#[derive(Clone, Copy)]
pub enum Action<'a> {
    Resource { verb: &'a str, target: &'a Target },
    Path { verb: &'a str, path: &'a str },
}

impl fmt::Display for Action<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path { verb, path } => write!(out, "{verb} path {path:?}"),
            Self::Resource {
                verb,
                target: Target { group, namespace, resource, subresource, .. },
            } => {
                let slash: &str = if subresource.is_empty() { "" } else { "/" };
                write!(
                    out,
                    "{verb} resource \"{resource}{slash}{subresource}\" in API group {group:?} "
                )?;
                if namespace.is_empty() {
                    write!(out, "at the cluster scope")
                } else {
                    write!(out, "in the namespace {namespace:?}")
                }
            }
        }
    }
}

/// One review API of the control plane.
struct Endpoint {
    client: Client,
    path: &'static str,
    is_failing: AtomicBool,
}

impl Endpoint {
    async fn post<T: DeserializeOwned + Send + 'static>(&self, body: Bytes) -> Result<T, Failure> {
        let mut pauses = RETRY_PAUSES.into_iter();
        let outcome: Result<T, Failure> = loop {
            match (self.client.post(self.path, body.clone(), LIMITS).await, pauses.next()) {
                (Ok(reply), _) => break reply.json().await,
                (
                    Err(
                        Failure::Unreachable(_)
                        | Failure::Throttled(_)
                        | Failure::Status { code: 500.., .. },
                    ),
                    Some(pause),
                ) => {
                    tokio::time::sleep(pause).await;
                }
                (Err(failure), _) => break Err(failure),
            }
        };
        match (&outcome, self.is_failing.swap(outcome.is_err(), Ordering::Relaxed)) {
            // The summary leaves out the server's words, which could quote a caller's token.
            (Err(cause), false) => tracing::warn!(
                path = self.path,
                cause = cause.summary(),
                "reviews are failing; callers are refused"
            ),
            (Ok(_), true) => tracing::info!(path = self.path, "reviews work again"),
            _ => {}
        }
        outcome
    }

    async fn review_access(&self, body: Bytes, lifetimes: Lifetimes) -> Loaded<Authorization> {
        let status = self.post::<SubjectAccessReview>(body).await?.status.unwrap_or_default();
        Ok(match status.allowed {
            true => (Authorization::Allowed, lifetimes.allowed),
            false => (Authorization::Denied(status.reason.unwrap_or_default()), lifetimes.denied),
        })
    }
}

pub struct Reviewer {
    tokens: Endpoint,
    access: Arc<Endpoint>,
    lifetimes: Lifetimes,
    users: ReviewCache<Option<Arc<User>>>,
    decisions: ReviewCache<Authorization>,
    strangers: Mutex<Bucket>,
}

impl Reviewer {
    pub fn new(authentication: Client, authorization: Client, lifetimes: Lifetimes) -> Self {
        let endpoint = |client: Client, path: &'static str| Endpoint {
            client,
            path,
            is_failing: false.into(),
        };
        Self {
            tokens: endpoint(authentication, "/apis/authentication.k8s.io/v1/tokenreviews"),
            access: Arc::new(endpoint(
                authorization,
                "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            )),
            lifetimes,
            users: ReviewCache::default(),
            decisions: ReviewCache::default(),
            strangers: Mutex::new(Bucket::full(STRANGERS.0, STRANGERS.1)),
        }
    }

    pub(super) async fn identify(&self, token: &str) -> Result<Option<Arc<User>>, Failure> {
        let load = async || {
            let body: Value = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}});
            let status = self
                .tokens
                .post::<TokenReview>(body.to_string().into())
                .await?
                .status
                .unwrap_or_default();
            let user =
                status.user.filter(|_| status.authenticated == Some(true)).map(|info| User {
                    name: info.username.unwrap_or_default(),
                    uid: info.uid.unwrap_or_default(),
                    groups: info.groups.unwrap_or_default(),
                    extra: info.extra.unwrap_or_default(),
                    is_proxied: false,
                });
            Ok((user.map(User::authenticated), self.lifetimes.token))
        };
        let mut key = KeyBuilder::default();
        key.add([token]);
        let key: ReviewKey = key.finish();
        let review = async { self.users.entry(key).good_at(Instant::now(), load).await };
        self.as_stranger(self.users.last(&key), Option::is_some, review).await
    }

    /// Runs `review` within the strangers' limit, unless its `last` answer was a welcome one or is
    /// still good. A welcome answer does not count against that limit.
    async fn as_stranger<T>(
        &self,
        last: Option<(T, bool)>,
        is_welcome: fn(&T) -> bool,
        review: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        if last.is_some_and(|(answer, is_good)| is_good || is_welcome(&answer)) {
            return review.await;
        }
        self.strangers.lock().take().map_err(|_| Failure::Crowded)?;
        let outcome: Result<T, Failure> = review.await;
        if outcome.as_ref().is_ok_and(is_welcome) {
            self.strangers.lock().give_back();
        }
        outcome
    }

    pub(super) async fn decide(
        &self,
        user: &User,
        action: Action<'_>,
    ) -> Result<Authorization, Failure> {
        let key: ReviewKey = access_key(user, action);
        if user.name != ANONYMOUS {
            return self.review(key, user, action).await;
        }
        let review = Box::pin(self.review(key, user, action));
        self.as_stranger(self.decisions.last(&key), |it| *it == Authorization::Allowed, review)
            .await
    }

    async fn review(
        &self,
        key: ReviewKey,
        user: &User,
        action: Action<'_>,
    ) -> Result<Authorization, Failure> {
        let (entry, now, lifetimes) = (self.decisions.entry(key), Instant::now(), self.lifetimes);
        let load = || self.access.review_access(access_review(user, action), lifetimes);
        let decision: Authorization = entry.good_at(now, load).await?;
        // A permission that is used shortly before its end is renewed off the callers' path. None
        // is used for longer than its lifetime.
        let soon: Instant = now + lifetimes.allowed / 5;
        if decision == Authorization::Allowed && entry.needs_renewal(soon) {
            let (access, body) = (self.access.clone(), access_review(user, action));
            tokio::spawn(async move {
                entry.good_at(soon, || access.review_access(body, lifetimes)).await
            });
        }
        Ok(decision)
    }
}

/// Selectors are left out, so that all the autoscalers of a namespace share one decision. That can
/// only make an authorizer stricter.
fn access_review(user: &User, action: Action<'_>) -> Bytes {
    let mut spec: Value =
        json!({"user": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra});
    match action {
        Action::Path { verb, path } => {
            spec["nonResourceAttributes"] = json!({"verb": verb, "path": path})
        }
        Action::Resource { verb, target } => {
            spec["resourceAttributes"] = json!({
                "verb": verb, "group": target.group, "version": target.version, "namespace": target.namespace,
                "resource": target.resource, "subresource": target.subresource, "name": target.name,
            });
        }
    }
    json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec})
        .to_string()
        .into()
}

/// Covers everything in [`access_review`].
fn access_key(user: &User, action: Action<'_>) -> ReviewKey {
    let mut key = KeyBuilder::default();
    match action {
        Action::Path { verb, path } => key.add([verb, path]),
        Action::Resource {
            verb,
            target: Target { group, version, namespace, resource, name, subresource, .. },
        } => {
            key.add([verb, group, version, namespace, resource, name, subresource]);
        }
    }
    key.add([&user.name, &user.uid]);
    key.add(&user.groups);
    user.extra.iter().for_each(|(name, values)| key.add([name].into_iter().chain(values)));
    key.finish()
}

/// Hashes lists of text. The separators are bytes that UTF-8 never holds, so no two different
/// inputs run together.
struct KeyBuilder(Vec<u8>);

impl Default for KeyBuilder {
    fn default() -> Self {
        Self(Vec::with_capacity(256))
    }
}

impl KeyBuilder {
    fn add(&mut self, list: impl IntoIterator<Item: AsRef<str>>) {
        for text in list {
            self.0.extend_from_slice(text.as_ref().as_bytes());
            self.0.push(0xff);
        }
        self.0.push(0xfe);
    }

    fn finish(self) -> ReviewKey {
        let mut key: ReviewKey = [0; 32];
        key.copy_from_slice(digest(&SHA256, &self.0).as_ref());
        key
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn reviews_that_differ_never_share_a_key() {
        let text = |word: &str| word.to_owned();
        type Change = fn(&mut User, &mut Target);
        let changes: [Change; 17] = [
            |_, _| {},
            |user, _| user.name.push('x'),
            |user, _| user.uid.push('x'),
            |user, _| user.groups.push("x".into()),
            |user, _| user.groups.push(String::new()),
            |user, _| user.groups = vec!["ab".into()],
            |user, _| (user.name, user.uid) = ("u".into(), "ser".into()),
            |user, _| _ = user.extra.insert("a".into(), vec!["b".into()]),
            |user, _| _ = user.extra.insert("a".into(), vec![]),
            |user, _| user.extra = [("a".into(), vec![]), ("b".into(), vec![])].into(),
            |user, _| (user.groups, user.extra) = (vec![], [("a".into(), vec!["b".into()])].into()),
            |_, target| target.group.push('x'),
            |_, target| target.version.push('x'),
            |_, target| target.namespace.push('x'),
            |_, target| target.resource.push('x'),
            |_, target| target.name.push('x'),
            |_, target| target.subresource.push('x'),
        ];
        let (mut keys, mut reviews) = (HashSet::new(), HashSet::new());
        for change in changes {
            let mut user =
                User { name: text("user"), groups: vec![text("a"), text("b")], ..User::default() };
            let mut target = Target::default();
            change(&mut user, &mut target);
            for verb in ["get", "list"] {
                let paths = ["", "/apis"].map(|path| Action::Path { verb, path });
                for action in paths.into_iter().chain([Action::Resource { verb, target: &target }])
                {
                    let is_new = reviews.insert(access_review(&user, action));
                    assert_eq!(keys.insert(access_key(&user, action)), is_new, "{user:?} {action}");
                }
            }
        }
        assert_eq!(keys.len(), 17 * 2 + 11 * 4);
    }
}
