//! The links that members' agents have open to this replica.

use std::collections::HashMap;

use tokio::sync::watch;

use crate::client::link::Link;

/// Enough for a few agents in a rolling update, each renewing its link.
const MAX_LINKS: usize = 8;

/// By member, the oldest first.
pub(super) type Links = HashMap<String, Vec<Link>>;

#[derive(Default)]
pub struct Agents(pub(super) watch::Sender<Links>);

/// Its link may be used until this is dropped.
pub struct Attachment<'a> {
    agents: &'a Agents,
    member: &'a str,
    link: Link,
}

impl Agents {
    pub fn has_room_for(&self, member: &str) -> bool {
        self.0.borrow().get(member).is_none_or(|links| links.len() < MAX_LINKS)
    }

    /// `None` if the member has too many.
    pub fn attach<'a>(&'a self, member: &'a str, link: Link) -> Option<Attachment<'a>> {
        let add = |all: &mut Links| {
            let links: &mut Vec<Link> = all.entry(member.to_owned()).or_default();
            (links.len() < MAX_LINKS).then(|| links.push(link.clone())).is_some()
        };
        self.0.send_if_modified(add).then(|| Attachment { agents: self, member, link })
    }

    /// The newest link, whose agent is the one that a rolling update leaves.
    pub(super) fn current(&self, member: &str) -> Option<Link> {
        self.0.borrow().get(member)?.last().cloned()
    }
}

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        self.agents.0.send_modify(|all| {
            all.get_mut(self.member).into_iter().for_each(|it| it.retain(|it| *it != self.link));
            all.retain(|_, links| !links.is_empty());
        });
    }
}
