//! What every inventory yields.

use std::sync::Arc;

use kube::api::DynamicObject;
use tokio::sync::{Notify, watch};

use super::secrets::{Secrets, Unusable};
use crate::client::access::Access;
use crate::informer::{Informer, Progress};
use crate::model::labels::Labels;
use crate::model::scope::Scope;

/// One cluster as an inventory describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberSpec {
    /// Any text. The controller makes it unique, and valid as a label value.
    pub name: String,
    /// What tells this entry from the others of its inventory, such as an object's name.
    pub origin: String,
    pub presence: Presence,
    pub scope: Scope,
    /// The node that stands for this cluster in an Admiralty source.
    pub virtual_node: Option<String>,
    /// The name of the kubeconfig context that it comes from.
    pub context: Option<String>,
    /// Whether it is Ready without anyone having reached it from here, as in Karmada's Pull mode.
    pub may_lack_route: bool,
    /// Whether it may still be under construction, and so counts as Ready only once it has answered.
    pub is_unproven: bool,
}

impl MemberSpec {
    pub fn new(name: &str, presence: Presence) -> Self {
        Self {
            name: name.to_owned(),
            origin: name.to_owned(),
            presence,
            scope: Scope::default(),
            virtual_node: None,
            context: None,
            may_lack_route: false,
            is_unproven: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Presence {
    /// It should be asked. An error says why it cannot be.
    Wanted(Result<Arc<Access>, String>),
    /// Its credentials are being read, which takes a moment at most.
    Pending,
    /// It is not asked.
    NotReady(Unready),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Unready {
    pub reason: String,
    /// Where the inventory says.
    pub since: Option<jiff::Timestamp>,
    /// Whether it is on its way out of the inventory.
    pub is_leaving: bool,
}

impl Unready {
    pub fn because(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), since: None, is_leaving: false }
    }

    pub fn leaving() -> Self {
        Self { is_leaving: true, ..Self::because("it is being deleted") }
    }
}

impl From<Result<Access, Unusable>> for Presence {
    fn from(access: Result<Access, Unusable>) -> Self {
        match access {
            Ok(access) => Self::Wanted(Ok(Arc::new(access))),
            Err(Unusable::Because(reason)) => Self::Wanted(Err(reason)),
            Err(Unusable::Pending) => Self::Pending,
        }
    }
}

/// All that one inventory lists at the moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub members: Vec<MemberSpec>,
    pub progress: Progress,
}

/// A pod of an Admiralty source that stands for a delegate in some target.
#[derive(Debug, PartialEq)]
pub struct ProxyPod {
    pub uid: String,
    pub labels: Labels,
    pub containers: Vec<String>,
    /// The virtual node, which tells the target.
    pub node: String,
}

pub type ProxyPods = Informer<Arc<ProxyPod>>;

pub struct Inventory {
    pub name: &'static str,
    pub listings: watch::Receiver<Listing>,
    /// Whether its members' names end in its own, to keep them apart from an earlier inventory's.
    pub qualifies_names: bool,
    pub proxy_pods: Option<Arc<ProxyPods>>,
}

impl Inventory {
    pub fn new(name: &'static str, listings: watch::Receiver<Listing>) -> Self {
        Self { name, listings, qualifies_names: false, proxy_pods: None }
    }

    /// Members that never change. An error says why one cannot be dialled.
    pub fn fixed(
        name: &'static str,
        members: impl Iterator<Item = (String, Result<Access, String>)>,
    ) -> Self {
        let members = members
            .map(|(name, access)| MemberSpec::new(&name, Presence::Wanted(access.map(Arc::new))));
        Self::new(
            name,
            watch::channel(Listing { members: members.collect(), progress: Progress::LISTED }).1,
        )
    }

    /// Calls `list` again whenever `changed` is notified. The Secrets that it looks at are
    /// followed until it stops looking at them.
    pub(super) fn run(
        name: &'static str,
        client: kube::Client,
        changed: Arc<Notify>,
        mut list: impl FnMut(&mut Secrets) -> Listing + Send + 'static,
    ) -> Self {
        let (sender, listings) = watch::channel(Listing::default());
        tokio::spawn(async move {
            let mut secrets = Secrets::new(client, changed.clone());
            while sender.send(list(&mut secrets)).is_ok() {
                secrets.drop_unused();
                // A burst of changes becomes one listing.
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                changed.notified().await;
            }
        });
        Self::new(name, listings)
    }
}

pub fn notify_on_change<T: Send + Sync + 'static>(
    mut values: watch::Receiver<T>,
    changed: Arc<Notify>,
) {
    tokio::spawn(async move {
        while values.changed().await.is_ok() {
            changed.notify_one();
        }
    });
}

/// Whether an object has the condition `wanted` and is not being deleted. The error says why not.
pub fn require_condition(object: &DynamicObject, wanted: &str) -> Result<(), Unready> {
    if object.metadata.deletion_timestamp.is_some() {
        return Err(Unready::leaving());
    }
    let conditions: &serde_json::Value = &object.data["status"]["conditions"];
    let found = conditions.as_array().into_iter().flatten().find(|entry| entry["type"] == wanted);
    match found {
        Some(condition) if condition["status"] == "True" => Ok(()),
        Some(condition) => Err(Unready {
            reason: format!(
                "not {wanted}: {}",
                condition["reason"].as_str().unwrap_or("no reason given")
            ),
            since: condition["lastTransitionTime"].as_str().and_then(|time| time.parse().ok()),
            is_leaving: false,
        }),
        None => Err(Unready::because(format!("it has no {wanted} condition"))),
    }
}
