//! The members that run at one moment, and the other clusters that the inventories list.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::directory::Directory;
use super::duplicates::Duplicates;
use crate::member::Member;
use crate::member::index::Indexes;
use crate::model::failure::Failure;
use crate::model::scope::Scope;
use crate::source::Remote;

/// Everything is in name order.
#[derive(Default)]
pub struct Registry {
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
    /// Where in `listed` the clusters are that are not running.
    pub stopped: Vec<usize>,
    pub duplicates: Arc<Duplicates>,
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
    pub remote: Result<Arc<dyn Remote>, Stopped>,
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
    /// With the reason, and a lapse unless it is leaving its inventory.
    NotReady(String, Option<Lapse>),
    Excluded,
}

/// One cluster's time of not being Ready.
#[derive(Clone, Debug)]
pub struct Lapse {
    pub noticed: Instant,
    /// How long it had lasted by then.
    pub earlier: Duration,
    pub scope: Scope,
    /// As they were when it stopped; `None` if it has not been a member since the server started.
    pub indexes: Option<Arc<Indexes>>,
    /// Whether it was added to its inventory after the server started.
    pub is_new: bool,
}

impl Stopped {
    pub fn reason(&self) -> &str {
        match self {
            Self::NotReady(reason, _) => reason,
            Self::Excluded => "excluded",
        }
    }
}

impl Listed {
    pub fn member(&self) -> Option<&Arc<Member>> {
        self.remote.as_ref().ok().map(|remote| remote.member())
    }

    pub fn lapse(&self) -> Option<&Lapse> {
        match &self.remote {
            Err(Stopped::NotReady(_, lapse)) => lapse.as_ref(),
            _ => None,
        }
    }

    /// The names by which the config file can mean it.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        [self.name.as_str()].into_iter().chain(self.context.as_deref())
    }
}

impl Registry {
    /// Whether every member is known, and has answered or failed.
    pub fn is_settled(&self) -> bool {
        !self.has_pending && self.members.iter().all(|member| member.is_settled())
    }

    pub fn member(&self, name: &str) -> Option<&Arc<Member>> {
        let position = self.members.binary_search_by(|member| member.name().cmp(name));
        self.members.get(position.ok()?)
    }

    pub fn find(&self, name: &str) -> Option<&Listed> {
        self.listed.get(self.listed.binary_search_by(|it| it.name.as_str().cmp(name)).ok()?)
    }

    /// The cluster that an agent means: Karmada's of that name, or else the member.
    pub fn claimed_as(&self, name: &str) -> Option<&Listed> {
        let karmadas = self.listed.iter().find(|it| it.karmada_name.as_deref() == Some(name));
        karmadas.or_else(|| self.find(name))
    }

    pub fn unread_warnings(&self) -> Vec<String> {
        let warn = |(name, cause): &(&str, String)| {
            format!(
                "inventory {name} has not been read ({cause}), so its members are left out; check --inventory and its RBAC"
            )
        };
        self.unread.iter().map(warn).collect()
    }
}
