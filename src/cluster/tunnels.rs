//! The tunnels that members' agents have open to this replica.

use std::collections::HashMap;

use tokio::sync::watch;

use crate::client::tunnel::Tunnel;

/// Enough for a few agents in a rolling update, each renewing its tunnel.
const MAX_TUNNELS: usize = 8;

/// By member, the oldest first.
pub(super) type TunnelMap = HashMap<String, Vec<Tunnel>>;

#[derive(Default)]
pub struct Agents(pub(super) watch::Sender<TunnelMap>);

/// Its tunnel may be used until this is dropped.
pub struct Attachment<'a> {
    agents: &'a Agents,
    member: &'a str,
    tunnel: Tunnel,
}

impl Agents {
    pub fn has_room_for(&self, member: &str) -> bool {
        self.0.borrow().get(member).is_none_or(|tunnels| tunnels.len() < MAX_TUNNELS)
    }

    /// `None` if the member has too many.
    pub fn attach<'a>(&'a self, member: &'a str, tunnel: Tunnel) -> Option<Attachment<'a>> {
        let add = |all: &mut TunnelMap| {
            let tunnels: &mut Vec<Tunnel> = all.entry(member.to_owned()).or_default();
            (tunnels.len() < MAX_TUNNELS).then(|| tunnels.push(tunnel.clone())).is_some()
        };
        self.0.send_if_modified(add).then(|| Attachment { agents: self, member, tunnel })
    }

    /// The newest tunnel, whose agent is the one that a rolling update leaves.
    pub(super) fn current(&self, member: &str) -> Option<Tunnel> {
        self.0.borrow().get(member)?.last().cloned()
    }
}

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        self.agents.0.send_modify(|all| {
            all.get_mut(self.member).into_iter().for_each(|it| it.retain(|it| *it != self.tunnel));
            all.retain(|_, tunnels| !tunnels.is_empty());
        });
    }
}
