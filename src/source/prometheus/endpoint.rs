//! The way to one Prometheus: through a member's API server, or straight to a URL.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use parking_lot::Mutex;

use super::login::{Login, Signer};
use crate::client::Client;
use crate::client::access::Access;
use crate::client::reply::{Limits, Meter, Reply};
use crate::member::context::Context;
use crate::member::rate_limiter::RateLimiter;
use crate::model::failure::Failure;
use crate::model::quota::Reservation;
use crate::source::connection::Connection;

const LONGEST_REQUEST: Duration = Duration::from_secs(60);

/// A URL with all that its files held.
#[derive(Clone, PartialEq)]
pub struct StoreAccess {
    pub access: Access,
    pub login: Option<Login>,
}

pub enum QueryEndpoint {
    /// Under this path.
    Proxy(Arc<Connection>, String),
    Direct(Box<DirectEndpoint>),
}

pub struct DirectEndpoint {
    client: Client,
    rate_limiter: RateLimiter,
    current: Mutex<(StoreAccess, Option<Signer>)>,
}

impl QueryEndpoint {
    /// It has the limits of a member of its own.
    pub fn direct(credentials: &StoreAccess, Context { settings, quota, .. }: &Context) -> Self {
        Self::Direct(Box::new(DirectEndpoint {
            client: Client::new(Ok(&credentials.access)).metered(Some(Meter::new(quota.sibling()))),
            rate_limiter: RateLimiter::new(settings.qps, settings.burst),
            current: Mutex::new((credentials.clone(), credentials.login.as_ref().map(Signer::new))),
        }))
    }

    /// Requests that are under way go on with the old ones.
    pub fn renew(&self, credentials: &StoreAccess) {
        let Self::Direct(direct) = self else { return };
        let (old, signer) = &mut *direct.current.lock();
        if old.access != credentials.access {
            direct.client.replace(Ok(&credentials.access));
        }
        if old.login != credentials.login {
            *signer = credentials.login.as_ref().map(Signer::new);
        }
        *old = credentials.clone();
    }

    pub fn is_direct(&self) -> bool {
        matches!(self, Self::Direct(_))
    }

    pub fn rate_limiter(&self) -> &RateLimiter {
        match self {
            Self::Proxy(connection, _) => &connection.context.rate_limiter,
            Self::Direct(direct) => &direct.rate_limiter,
        }
    }

    fn client(&self) -> &Client {
        match self {
            Self::Proxy(connection, _) => &connection.client,
            Self::Direct(direct) => &direct.client,
        }
    }

    pub fn reserve(&self, bytes: usize) -> Reservation {
        self.client().meter.as_ref().map(|meter| meter.quota.reserve(bytes)).unwrap_or_default()
    }

    pub async fn get(&self, request: &str, bytes: usize) -> Result<Reply, Failure> {
        let limits = Limits { silence: LONGEST_REQUEST, total: LONGEST_REQUEST, bytes };
        let (root, signing): (&str, Option<(Signer, String)>) = match self {
            Self::Proxy(_, root) => (root, None),
            Self::Direct(direct) => {
                let (credentials, signer) = &*direct.current.lock();
                ("", signer.clone().map(|it| (it, credentials.access.server.clone())))
            }
        };
        let path: String = format!("{root}/api/v1/{request}");
        let Some((signer, server)) = signing else {
            return self.client().get_with(&path, HeaderMap::new(), limits).await;
        };
        let headers: HeaderMap =
            signer.headers_for(&format!("{}{path}", server.trim_end_matches('/'))).await?;
        self.client().get_with(&path, headers, limits).await.map_err(|failure| match failure {
            // Amazon's refusal quotes the request, with its session token.
            Failure::Status { code: code @ (401 | 403), .. } => Failure::status(code, ""),
            other => other,
        })
    }
}
