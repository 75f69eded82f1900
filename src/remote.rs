//! Everything that talks to one member's cluster: it feeds that member's indexes, finds out what
//! the cluster serves, and hands the member its sources.

pub mod adapter;
mod choice;
mod connection;
mod details;
mod discovery;
mod indexing;
mod objects;
pub mod prometheus;
pub mod scrape;
pub mod sizes;
mod tables;
mod watch;

use std::sync::Arc;

use crate::client::JSON;
use crate::client::access::Access;
use crate::client::reply::Reply;
use crate::member::{Member, identity};
use crate::model::failure::Failure;
use crate::model::pod::PodDetails;
use crate::model::query::{Kind, Pick, Query};
use crate::model::text::url_escaped;
use choice::Candidates;
pub use choice::SourceOptions;
use connection::{Connection, METADATA_LIST, collection_path};
use details::DetailsRow;
use tables::Tables;

/// Dropping it ends the member's tasks and closes its connections.
pub struct Remote {
    pub member: Arc<Member>,
    connection: Arc<Connection>,
    candidates: Arc<Candidates>,
    details: Arc<Tables<DetailsRow>>,
}

impl Remote {
    pub fn start(
        member: Arc<Member>,
        access: Result<&Access, &String>,
        options: &SourceOptions,
    ) -> Self {
        let connection = Arc::new(Connection::new(member.context.clone()));
        let candidates = Arc::new(Candidates::new(&connection, &member, options));
        let details: Arc<Tables<DetailsRow>> = Tables::new(&connection);
        let remote =
            Self { member: member.clone(), connection: connection.clone(), candidates, details };
        remote.replace_access(access);
        indexing::start(&connection, &member);
        remote.member.context.spawn(discovery::follow(
            connection,
            member,
            remote.candidates.clone(),
        ));
        remote
    }

    /// `names` are those by which a shared store may know the member.
    pub fn set_prometheus<'a>(
        &self,
        setup: Option<&Arc<prometheus::Setup>>,
        names: impl Iterator<Item = &'a str>,
    ) {
        self.candidates.set_prometheus(setup, names);
    }

    /// Takes on new credentials for the same cluster, and keeps the index and the caches.
    pub fn replace_access(&self, access: Result<&Access, &String>) {
        if let Ok(access) = access {
            let Access { token, basic, identity, exec, headers, .. } = access;
            let mut own = self.member.identity.lock();
            own.address = access.link.is_none().then(|| address_of(access));
            own.credentials = identity::hash((token, basic, identity, exec, headers));
        }
        self.connection.set_access(access);
        self.candidates.bypass.forget();
        self.member.retry_now();
    }

    /// Those pods of a namespace that are wanted, from a watch that lasts while they are asked for.
    pub async fn pod_details(
        &self,
        namespace: &str,
        is_wanted: impl Fn(&PodDetails) -> bool,
    ) -> Result<Vec<Arc<PodDetails>>, Failure> {
        if let Some(failure) = self.member.sources.failure() {
            return Err(failure);
        }
        let table = self.details.open("/api/v1", Some(namespace), Kind::Pod.resource()).await?;
        let rows = table.rows();
        rows.values().filter(|row| row.as_deref().map_or(true, &is_wanted)).cloned().collect()
    }

    pub async fn sizes(&self, query: &Query) -> Result<sizes::Sizes, Failure> {
        sizes::list(&self.connection, query).await
    }

    /// Lists the pods or nodes themselves, past the cache. Of pods it reads only the metadata.
    pub async fn list_live(&self, query: &Query) -> Result<Reply, Failure> {
        if let Some(failure) = self.member.sources.failure() {
            return Err(failure);
        }
        let kind: Kind = query.kind().unwrap_or(Kind::Pod);
        let selector: String = match &query.pick {
            Pick::Matching(selector) => selector.to_string(),
            _ => String::new(),
        };
        let path: String = format!(
            "{}?resourceVersion=0&labelSelector={}",
            collection_path("/api/v1", query.namespace.as_deref(), kind.resource()),
            url_escaped(&selector)
        );
        let reply =
            self.connection.get(&path, if kind == Kind::Pod { METADATA_LIST } else { JSON });
        let timely = tokio::time::timeout(self.member.context.settings.member_timeout, reply);
        timely.await.unwrap_or(Err(Failure::Timeout))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.member.context.stop();
    }
}

/// One URL can lead to different clusters through different proxies or server names.
fn address_of(access: &Access) -> u64 {
    let url: String = access.server.to_ascii_lowercase();
    let plain: &str =
        url.trim_start_matches("https://").trim_end_matches('/').trim_end_matches(":443");
    identity::hash((plain, &access.proxy_url, &access.proxy_headers, &access.server_name))
}
