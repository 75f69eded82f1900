//! Where a member's readings come from: its own metrics APIs, Prometheus, or scraping. Each source
//! answers one query for one member.

pub mod api;
mod chain;
mod choice;
mod connection;
pub mod prometheus;
pub mod scrape;

use std::sync::Arc;

use crate::client::access::Access;
use crate::member::context::Context;
use crate::member::{Member, discovery, identity};
use crate::model::scope::Scope;
use choice::Candidates;
pub use choice::SourceOptions;
use connection::Connection;
use prometheus::Setup;

/// A running member with its sources. Dropping it ends the member's tasks.
pub trait Remote: Send + Sync {
    fn member(&self) -> &Arc<Member>;

    /// Takes on new credentials or another tunnel, and keeps the caches.
    fn replace_access(&self, _access: Result<&Access, &String>) {}

    /// `names` are those by which a shared store may know the member.
    fn apply_config(&self, _setup: Option<&Arc<Setup>>, _names: Vec<String>) {}
}

/// Starts members, so that the simulation can give its own.
pub trait Connect: Send + Sync {
    fn start(
        &self,
        context: Context,
        scope: Scope,
        access: Result<&Access, &String>,
    ) -> Arc<dyn Remote>;
}

impl Connect for SourceOptions {
    fn start(
        &self,
        context: Context,
        scope: Scope,
        access: Result<&Access, &String>,
    ) -> Arc<dyn Remote> {
        let connection = Arc::new(Connection::new(Arc::new(context)));
        let member: Arc<Member> = Member::new(connection.api(), scope);
        let candidates = Arc::new(Candidates::new(&connection, &member, self));
        let remote =
            NetworkMember { member: member.clone(), connection, candidates: candidates.clone() };
        remote.replace_access(access);
        member.start();
        let publish = move |offers: &discovery::Offers| candidates.set_offers(offers);
        member.context.spawn(discovery::follow(member.clone(), publish));
        Arc::new(remote)
    }
}

struct NetworkMember {
    member: Arc<Member>,
    connection: Arc<Connection>,
    candidates: Arc<Candidates>,
}

impl Remote for NetworkMember {
    fn member(&self) -> &Arc<Member> {
        &self.member
    }

    fn replace_access(&self, access: Result<&Access, &String>) {
        if let Ok(access) = access {
            let Access { token, basic, identity, exec, headers, .. } = access;
            let mut own = self.member.identity.lock();
            own.address = access.tunnel.is_none().then(|| address_of(access));
            own.credentials = identity::hash((token, basic, identity, exec, headers));
        }
        self.connection.set_access(access);
        self.candidates.bypass.forget();
        self.member.retry_now();
    }

    fn apply_config(&self, setup: Option<&Arc<Setup>>, names: Vec<String>) {
        self.candidates.apply_config(setup, names);
    }
}

impl Drop for NetworkMember {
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
