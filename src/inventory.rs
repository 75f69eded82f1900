//! Where the fleet is listed. Every source yields the same description of its members.

pub mod karmada;
pub mod kubeconfig_file;
pub mod mirror;
mod names;
mod secrets;

use std::sync::Arc;

use tokio::sync::{Notify, watch};

use crate::client::access::Access;
use mirror::Progress;
use secrets::{Secrets, Unusable};

/// One cluster as an inventory describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberSpec {
    /// A valid label value, so that a selector can pick it.
    pub name: String,
    /// What tells this entry from the others of its inventory, such as an object's name.
    pub origin: String,
    pub presence: Presence,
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
}

impl Inventory {
    /// Members that never change.
    pub fn fixed(name: &'static str, members: impl Iterator<Item = (String, Access)>) -> Self {
        let describe = |(name, access): (String, Access)| MemberSpec {
            origin: name.clone(),
            name,
            presence: Ok(access).into(),
        };
        let listing = Listing {
            members: members.map(describe).collect(),
            progress: Progress { is_listed: true, problem: None },
        };
        Self { name, listings: watch::channel(listing).1 }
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
        Self { name, listings }
    }
}

/// Whether `conditions`, in the usual Kubernetes shape, has `wanted` set to true. The error names
/// the condition and its reason.
fn require_condition(conditions: &serde_json::Value, wanted: &str) -> Result<(), String> {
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
