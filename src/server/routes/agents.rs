//! Takes the connections of agents, and the calls by which older replicas make themselves known.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::time::{sleep, timeout};

use super::asking::Handled;
use crate::agent::protocol::{
    LONGEST_TUNNEL, PROTOCOL, REPLICAS_HEADER, REPLICAS_PATH, WEBSOCKET, is_replica_name,
    replicas_in,
};
use crate::agent::replicas::Replicas;
use crate::agent::websocket::{self, Upgraded};
use crate::client::tunnel::Tunnel;
use crate::model::failure::Failure;
use crate::pacing::jittered;
use crate::server::app::App;
use crate::server::auth::user::User;
use crate::server::call::Call;
use crate::server::request::Target;
use crate::server::status::ApiError;

/// With the ten seconds for which a review is remembered, a revoked right lasts under a minute.
const REVIEW_INTERVAL: Duration = Duration::from_secs(40);

/// An agent's claim to speak for a member.
struct Claim {
    app: Arc<App>,
    user: Arc<User>,
    /// As the agent gave it.
    name: String,
    /// What the guard has authorized.
    target: Target,
    is_websocket: bool,
}

pub async fn serve(app: &Arc<App>, call: &Call, target: &Target) -> Handled {
    let replicas: &Arc<Replicas> = app.replicas.as_ref().ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "this server was started without --accept-agents")
    })?;
    let has = |name: HeaderName, value: &str| {
        call.headers
            .get(name)
            .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
    };
    let websocket_key: Option<&HeaderValue> =
        call.headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| {
            call.info.verb == "get"
                && target.resource == "agents"
                && has(header::UPGRADE, WEBSOCKET)
                && has(header::SEC_WEBSOCKET_PROTOCOL, PROTOCOL)
        });
    let is_websocket: bool = websocket_key.is_some();
    let is_upgrade: bool = target.namespace.is_empty()
        && (is_websocket || call.info.verb == "create" && has(header::UPGRADE, PROTOCOL));
    let upgrade: OnUpgrade = call.upgrade.clone().filter(|_| is_upgrade).ok_or_else(|| {
        ApiError::bad_request(format!(
            "expected a WebSocket with the subprotocol {PROTOCOL}, or a POST that upgrades to it"
        ))
    })?;
    if app.draining.is_cancelled() {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "shutting down"));
    }
    if target.resource == "agents" {
        let (app, user, name) = (app.clone(), call.user.clone(), target.name.clone());
        Claim { app, user, name, target: target.clone(), is_websocket }
            .accept(call, replicas, upgrade)
            .await?;
    } else if is_replica_name(&target.name) {
        replicas.meet(&target.name);
        // The aggregator passes on no other success, and the connection then closes.
        tokio::spawn(upgrade);
    } else {
        return Err(ApiError::no_such_path());
    }
    let response = Response::builder()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .header(header::CONNECTION, "Upgrade")
        .header(REPLICAS_HEADER, &replicas.own_name);
    let response = match websocket_key {
        None => response.header(header::UPGRADE, PROTOCOL),
        Some(key) => response
            .header(header::UPGRADE, WEBSOCKET)
            .header(header::SEC_WEBSOCKET_PROTOCOL, PROTOCOL)
            .header(header::SEC_WEBSOCKET_ACCEPT, websocket::accept_key(key.as_bytes())),
    };
    Ok(response.body(Body::empty()).unwrap_or_default())
}

impl Claim {
    async fn accept(
        self,
        call: &Call,
        replicas: &Arc<Replicas>,
        upgrade: OnUpgrade,
    ) -> Result<(), ApiError> {
        if replicas_in(&call.headers).contains(&replicas.own_name) {
            return Err(ApiError::new(
                StatusCode::CONFLICT,
                "the agent has a tunnel to this replica",
            ));
        }
        let member: String = self.check().await?;
        if !self.app.fleet.clusters.agents.has_room_for(&member) {
            return Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the member has too many agents",
            ));
        }
        let replicas: Arc<Replicas> = replicas.clone();
        tokio::spawn(async move {
            let kept = timeout(LONGEST_TUNNEL, self.keep(&member, &replicas, upgrade)).await;
            let reason: String = kept.map_or_else(
                |_| "it has been replaced".to_owned(),
                |ended| ended.unwrap_or_else(|failure| failure.to_string()),
            );
            tracing::info!(member, reason, "agent disconnected");
        });
        Ok(())
    }

    /// The member that the caller may speak for.
    ///
    /// The right lies outside the metrics groups, in which common roles allow every verb.
    /// karmada-agent's right to report its cluster's status shows the same.
    async fn check(&self) -> Result<String, ApiError> {
        // With whether that is the name of its Karmada `Cluster`.
        let listed: Option<(String, bool)> =
            (self.app.fleet.clusters.registry.load().claimed_as(&self.name))
                .map(|it| (it.name.clone(), it.karmada_name.as_ref() == Some(&self.name)));
        let require = async |verb: &str, [group, resource, subresource]: [&str; 3]| {
            let target = Target {
                group: group.to_owned(),
                resource: resource.to_owned(),
                subresource: subresource.to_owned(),
                name: self.name.clone(),
                ..Target::default()
            };
            self.app.access.authorize(&self.user, verb, &target).await
        };
        let relay = || require("relay", ["fleet-metrics", "members", ""]);
        if listed.as_ref().is_some_and(|(_, is_karmadas)| !is_karmadas) {
            relay().await?;
        } else if let Err(first) =
            require("update", ["cluster.karmada.io", "clusters", "status"]).await
        {
            // A review that failed might have allowed it.
            relay().await.map_err(|second| if is_denial(&first) { second } else { first })?;
        }
        listed.map(|(member, _)| member).ok_or_else(|| {
            ApiError::new(StatusCode::NOT_FOUND, format!("no inventory lists {:?}", self.name))
        })
    }

    /// Lends the tunnel to the member until it ends, and returns why it did.
    async fn keep(
        &self,
        member: &str,
        replicas: &Replicas,
        upgrade: OnUpgrade,
    ) -> Result<String, Failure> {
        let upgraded = upgrade.await.map_err(|error| Failure::unreachable(&error))?;
        let socket: Upgraded = Box::new(TokioIo::new(upgraded));
        let (tunnel, connection) =
            Tunnel::open(if self.is_websocket { websocket::as_server(socket) } else { socket })
                .await?;
        let Some(_attachment) = self.app.fleet.clusters.agents.attach(member, tunnel.clone())
        else {
            return Ok("the member has too many agents".to_owned());
        };
        tracing::info!(member, user = self.user.name(), "agent connected");
        Ok(tokio::select! {
            () = connection => "the connection ended".to_owned(),
            () = tell_of_replicas(&tunnel, replicas) => "the connection ended".to_owned(),
            reason = self.until_revoked(member) => reason,
        })
    }

    async fn until_revoked(&self, member: &str) -> String {
        loop {
            sleep(jittered(REVIEW_INTERVAL, 0.6, 1.0)).await;
            let verb: &str = if self.is_websocket { "get" } else { "create" };
            let may_connect = self.app.access.authorize(&self.user, verb, &self.target).await;
            match may_connect.and(self.check().await) {
                Ok(current) if current == member => {}
                Ok(_) => return "its name now means another member".to_owned(),
                Err(error) if is_denial(&error) => return error.message,
                // An outage of the control plane must not cut off every member. The tunnel ends within the hour anyway.
                Err(_) => {}
            }
        }
    }
}

fn is_denial(error: &ApiError) -> bool {
    matches!(error.code, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)
}

async fn tell_of_replicas(tunnel: &Tunnel, replicas: &Replicas) {
    let mut changes = replicas.met.subscribe();
    loop {
        let request = Request::get(format!("http://agent{REPLICAS_PATH}"))
            .header(REPLICAS_HEADER, replicas.names())
            .body(Default::default());
        if tunnel.send(request.unwrap_or_default()).await.is_err()
            || changes.changed().await.is_err()
        {
            return;
        }
    }
}
