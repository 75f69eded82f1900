//! What an agent and a replica say to each other, outside the requests that are relayed.
//!
//! An agent upgrades a connection, and the replica names itself. From then on the replica is the
//! client, and tells the agent which other replicas to look for.

use http::Request;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use std::time::Duration;

use crate::client::Client;
use crate::client::access::Access;
use crate::model::failure::Failure;
use crate::model::text::url_escaped;

/// The value of the `Upgrade` header.
pub const PROTOCOL: &str = "fleet-metrics.v1";
/// Holds the names of replicas, separated by commas.
pub const REPLICAS_HEADER: &str = "fleet-metrics-replicas";
/// Where a replica tells an agent of all that it knows.
pub const REPLICAS_PATH: &str = "/replicas";
pub const MAX_REPLICAS: usize = 64;
/// A replica ends a tunnel after this long, so that the agent has to prove its identity again.
pub const LONGEST_TUNNEL: Duration = Duration::from_secs(3600);

/// Calls `agents/NAME` or `replicas/NAME` on whichever replica a new connection leads to, and
/// returns that one's name. One that is among `known` answers 409.
///
/// Every installation routes `metrics.k8s.io` to us, and the subresource `proxy` is exempt from
/// the API server's limit of a minute.
pub async fn dial(
    client: &Client,
    [resource, name]: [&str; 2],
    known: &[String],
) -> Result<(String, TokioIo<Upgraded>), Failure> {
    let path: String =
        format!("/apis/metrics.k8s.io/v1beta1/{resource}/{}/proxy", url_escaped(name));
    let request = Request::post(path).header(REPLICAS_HEADER, known.join(","));
    let (headers, socket) = client.upgrade(request, PROTOCOL).await?;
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

pub fn replicas_in(headers: &http::HeaderMap) -> Vec<String> {
    let list: &str = headers.get(REPLICAS_HEADER).and_then(|it| it.to_str().ok()).unwrap_or("");
    list.split(',').filter(|it| is_replica_name(it)).take(MAX_REPLICAS).map(str::to_owned).collect()
}
