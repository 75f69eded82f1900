//! The members that run at one moment, and the other clusters that the inventories list.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::directory::Directory;
use super::twins::Twins;
use crate::member::Member;
use crate::member::index::Indexes;
use crate::model::failure::Failure;
use crate::model::scope::Scope;
use crate::remote::Remote;

/// Everything is in name order.
#[derive(Default)]
pub struct Roster {
    pub members: Vec<Arc<Member>>,
    /// The members that need not be reachable, and have not been reached.
    pub unrouted: HashSet<String>,
    /// The inventories that have never been read, each with the cause.
    pub unread: Vec<(&'static str, String)>,
    /// Whether an inventory, or the credentials of some cluster, are still being read.
    pub has_pending: bool,
    /// Why inventories may be out of date.
    pub problems: BTreeMap<&'static str, Failure>,
    pub listed: Vec<Listed>,
    /// The listed clusters that are not Ready, and may come back.
    pub lapses: BTreeMap<String, Lapse>,
    pub twins: Arc<Twins>,
    pub directory: Directory,
    /// Admiralty's virtual node of each member that has one.
    pub virtual_nodes: HashMap<String, String>,
}

/// A cluster that an inventory lists.
pub struct Listed {
    pub name: String,
    pub inventory: &'static str,
    /// The name of the kubeconfig context that it comes from.
    pub context: Option<String>,
    pub remote: Result<Arc<Remote>, Stopped>,
    pub route: Route,
    /// The name of its `Cluster`, if Karmada lists it.
    pub karmada_name: Option<String>,
}

/// How a member is reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    #[default]
    None,
    Direct,
    /// It is in Pull mode, so its address, if it has one, need not work from here.
    Pull,
    Agent,
    /// Its agent has gone, and it has no other.
    LostAgent,
}

/// Why a cluster is not running as a member.
#[derive(Clone, Debug)]
pub enum Stopped {
    /// With the reason.
    NotReady(String),
    Excluded,
}

/// One cluster's time of not being Ready.
#[derive(Clone)]
pub struct Lapse {
    pub noticed: Instant,
    /// How long it had lasted by then.
    pub earlier: Duration,
    pub scope: Scope,
    /// As they were when it stopped; `None` if it has not been a member since the server started.
    pub indexes: Option<Arc<Indexes>>,
}

impl Listed {
    /// The names by which the config file can mean it.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        [self.name.as_str()].into_iter().chain(self.context.as_deref())
    }
}

impl Roster {
    /// Whether every member is known, and has answered or failed.
    pub fn is_settled(&self) -> bool {
        !self.has_pending && self.members.iter().all(|member| member.is_settled())
    }

    pub fn member(&self, name: &str) -> Option<&Arc<Member>> {
        let position = self.members.binary_search_by(|member| member.name().cmp(name));
        self.members.get(position.ok()?)
    }

    /// The cluster that an agent means: Karmada's of that name, or else the member.
    pub fn claimed_as(&self, name: &str) -> Option<&Listed> {
        let find = |test: &dyn Fn(&Listed) -> bool| self.listed.iter().find(|it| test(it));
        find(&|it| it.karmada_name.as_deref() == Some(name)).or_else(|| find(&|it| it.name == name))
    }

    pub fn unread_warnings(&self) -> Vec<String> {
        let warn =
            |(name, cause): &(&str, String)| format!("inventory {name} has not been read: {cause}");
        self.unread.iter().map(warn).collect()
    }
}
