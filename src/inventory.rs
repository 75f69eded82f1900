//! Where the fleet is listed. Every source yields the same description of its members.

pub mod admiralty;
pub mod argocd;
pub mod cluster_api;
pub mod cluster_profile;
pub mod config_map;
pub mod karmada;
pub mod kubeconfig_file;
pub mod mirror;
pub mod names;
mod secrets;
pub mod untrusted;

use std::sync::Arc;

use kube::api::DynamicObject;
use tokio::sync::{Notify, watch};

use crate::client::Client;
use crate::client::access::Access;
use crate::model::scope::Scope;
use admiralty::ProxyPods;
use mirror::Progress;
use secrets::{Secrets, Unusable};
use untrusted::ExecPolicy;

pub const BEING_DELETED: &str = "it is being deleted";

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
}

impl MemberSpec {
    fn new(name: &str, presence: Presence) -> Self {
        Self {
            name: name.to_owned(),
            origin: name.to_owned(),
            presence,
            scope: Scope::default(),
            virtual_node: None,
        }
    }
}

/// What the inventories of a control plane are read with.
#[derive(Clone)]
pub struct Sources {
    pub control_plane: Client,
    /// Cluster API's management cluster.
    pub management: Client,
    /// Our own access to the control plane, lent only to a Target that says `self`.
    pub own_access: watch::Receiver<Access>,
    pub exec_policy: ExecPolicy,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Presence {
    /// It should be asked. An error says why it cannot be.
    Wanted(Result<Arc<Access>, String>),
    /// Its credentials are being read, which takes a moment at most.
    Pending,
    /// It is left out without a warning, for this reason.
    NotReady(String),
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

pub struct Inventory {
    pub name: &'static str,
    pub listings: watch::Receiver<Listing>,
    /// Whether its members' names end in its own, to keep them apart from an earlier inventory's.
    pub qualifies_names: bool,
    pub proxy_pods: Option<Arc<ProxyPods>>,
}

impl Inventory {
    fn new(name: &'static str, listings: watch::Receiver<Listing>) -> Self {
        Self { name, listings, qualifies_names: false, proxy_pods: None }
    }

    /// Members that never change.
    pub fn fixed(name: &'static str, members: impl Iterator<Item = (String, Access)>) -> Self {
        let members = members.map(|(name, access)| MemberSpec::new(&name, Ok(access).into()));
        Self::new(
            name,
            watch::channel(Listing { members: members.collect(), progress: Progress::LISTED }).1,
        )
    }

    /// Calls `list` again whenever `changed` is notified. The Secrets that it looks at are
    /// followed until it stops looking at them.
    fn run(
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
fn require_condition(object: &DynamicObject, wanted: &str) -> Result<(), String> {
    if object.metadata.deletion_timestamp.is_some() {
        return Err(BEING_DELETED.to_owned());
    }
    let conditions: &serde_json::Value = &object.data["status"]["conditions"];
    let found = conditions.as_array().into_iter().flatten().find(|entry| entry["type"] == wanted);
    match found {
        Some(condition) if condition["status"] == "True" => Ok(()),
        Some(condition) => Err(format!(
            "not {wanted}: {}",
            condition["reason"].as_str().unwrap_or("no reason given")
        )),
        None => Err(format!("it has no {wanted} condition")),
    }
}
