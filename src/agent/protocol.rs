//! What an agent and a replica say to each other, outside the requests that are relayed.
//!
//! An agent upgrades a connection, and the replica names itself. From then on the replica is the
//! client, and tells the agent which other replicas to look for.

use std::time::Duration;

use http::{HeaderMap, Method, Request, header};

use super::websocket::{self, Upgraded};
use crate::client::Client;
use crate::client::access::Access;
use crate::model::failure::Failure;
use crate::model::text::url_escaped;

/// The WebSocket subprotocol, or in a plain upgrade the value of the `Upgrade` header.
pub const PROTOCOL: &str = "fleet-metrics.v1";
pub const WEBSOCKET: &str = "websocket";
/// Holds the names of replicas, separated by commas.
pub const REPLICAS_HEADER: &str = "fleet-metrics-replicas";
/// Where a replica tells an agent of all that it knows.
pub const REPLICAS_PATH: &str = "/replicas";
pub const MAX_REPLICAS: usize = 64;
/// A replica ends a tunnel after this long, so that the agent has to prove its identity again.
pub const LONGEST_TUNNEL: Duration = Duration::from_secs(3600);

/// Calls `agents/NAME` on whichever replica a new connection leads to, and returns that one's name. One
/// that is among `known` answers 409.
///
/// Every installation routes `metrics.k8s.io` to us, and the subresource `proxy` is exempt from
/// the API server's limit of a minute.
pub async fn dial(
    client: &Client,
    name: &str,
    known: &[String],
) -> Result<(String, Upgraded), Failure> {
    let path: String = format!("/apis/metrics.k8s.io/v1beta1/agents/{}/proxy", url_escaped(name));
    let request = |method: Method| {
        Request::builder().method(method).uri(&path).header(REPLICAS_HEADER, known.join(","))
    };
    let handshake = request(Method::GET)
        .header(header::SEC_WEBSOCKET_VERSION, "13")
        .header(header::SEC_WEBSOCKET_KEY, websocket::new_key())
        .header(header::SEC_WEBSOCKET_PROTOCOL, PROTOCOL);
    let (headers, socket): (HeaderMap, Upgraded) = match client.upgrade(handshake, WEBSOCKET).await
    {
        Ok((headers, socket)) => (headers, websocket::as_client(Box::new(socket))),
        // An older server, or a role that allows only `create`, needs the plain upgrade.
        Err(refusal) if refusal.has_code(400) || refusal.has_code(403) => {
            match client.upgrade(request(Method::POST), PROTOCOL).await {
                Ok((headers, socket)) => (headers, Box::new(socket)),
                Err(Failure::Status { code: code @ (400 | 403), message }) => {
                    return Err(Failure::Status {
                        code,
                        message: format!("{message}; and over WebSocket: {refusal}"),
                    });
                }
                Err(other) => return Err(other),
            }
        }
        Err(other) => return Err(other),
    };
    let replica: Option<String> = replicas_in(&headers).pop();
    Ok((replica.ok_or_else(|| Failure::invalid("it is not a fleet-metrics"))?, socket))
}

/// Has no connection yet, so its first request may reach any replica.
pub fn dialler(access: &Access) -> Client {
    Client::new(Ok(&Access { is_for_upgrade: true, ..access.clone() }))
}

pub fn is_replica_name(name: &str) -> bool {
    name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn replicas_in(headers: &HeaderMap) -> Vec<String> {
    let list: &str = headers.get(REPLICAS_HEADER).and_then(|it| it.to_str().ok()).unwrap_or("");
    list.split(',').filter(|it| is_replica_name(it)).take(MAX_REPLICAS).map(str::to_owned).collect()
}
