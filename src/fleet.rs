//! The fleet as one cluster: the controller, the fan-out and the merge rules.

pub mod config;
mod controller;
pub mod core_objects;
mod delegates;
mod gather;
mod namesakes;
pub mod report;
pub mod usage;
mod values;
pub mod warnings;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::client::failure::Failure;
use crate::inventory::Inventory;
use crate::inventory::admiralty::ProxyPods;
use crate::member::{Member, Settings};
use crate::model::quantity::QuantityError;
use crate::model::query::{Api, Query};
use crate::model::selector::ClusterFilter;
use config::Config;

/// A query, with the members that it is put to and the time by which it must be answered.
#[derive(Clone, Debug)]
pub struct Question {
    pub query: Query,
    pub clusters: ClusterFilter,
    pub deadline: Instant,
}

/// A merged answer. Without warnings it is complete and fresh.
#[derive(Debug)]
pub struct Answer<T> {
    pub value: T,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    #[error("{0}")]
    Unavailable(String),
    #[error("not found")]
    NotFound,
    /// The name exists in each of these members.
    #[error("ambiguous")]
    Ambiguous(Vec<String>),
    #[error("the merged value cannot be represented: {0}")]
    Arithmetic(#[from] QuantityError),
}

/// The members that run at one moment, in name order.
#[derive(Default)]
struct Roster {
    members: Vec<Arc<Member>>,
    /// The inventories that have never been read, each with the cause.
    unread: Vec<(&'static str, String)>,
    /// Why inventories may be out of date.
    problems: BTreeMap<&'static str, Failure>,
    listed: Vec<Listed>,
    /// Admiralty's virtual node of each member that has one.
    virtual_nodes: Arc<HashMap<String, String>>,
}

/// A cluster that an inventory lists.
struct Listed {
    name: String,
    inventory: &'static str,
    /// The error says why it is not running.
    member: Result<Arc<Member>, String>,
}

pub struct Fleet {
    roster: ArcSwap<Roster>,
    config: watch::Receiver<Arc<Config>>,
    is_ready: watch::Sender<bool>,
    proxy_pods: Option<Arc<ProxyPods>>,
    inventories: Vec<&'static str>,
    settings: Arc<Settings>,
}

impl Fleet {
    pub fn start(
        inventories: Vec<Inventory>,
        settings: Settings,
        config: watch::Receiver<Arc<Config>>,
    ) -> Arc<Self> {
        let unread =
            inventories.iter().map(|inventory| (inventory.name, "starting".to_owned())).collect();
        let roster = ArcSwap::from_pointee(Roster { unread, ..Roster::default() });
        let proxy_pods = inventories.iter().find_map(|inventory| inventory.proxy_pods.clone());
        let fleet = Arc::new(Self {
            roster,
            config,
            proxy_pods,
            inventories: inventories.iter().map(|inventory| inventory.name).collect(),
            settings: Arc::new(settings),
            is_ready: watch::Sender::new(false),
        });
        tokio::spawn(controller::run(fleet.clone(), inventories));
        fleet
    }

    /// Once true, it stays true: a failing member must not take the server out of service.
    pub fn is_ready(&self) -> bool {
        *self.is_ready.borrow()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub async fn until_ready(&self) {
        let _ = self.is_ready.subscribe().wait_for(|is_ready| *is_ready).await;
    }

    /// The metric names that any member advertises, each once, with whether it is namespaced.
    pub fn advertised(&self, api: Api) -> BTreeMap<String, bool> {
        let mut names = BTreeMap::<String, bool>::new();
        for catalog in self.roster.load().members.iter().filter_map(|member| member.catalog()) {
            for entry in catalog.metrics(api) {
                if !names.contains_key(&*entry.name) {
                    names.insert(entry.name.to_string(), entry.namespaced);
                }
            }
        }
        if api == Api::Custom {
            let (config, roster) = (self.config(), self.roster.load());
            for name in roster
                .members
                .iter()
                .flat_map(|member| member.scraped_names())
                .filter(|name| config.keeps_scraped(name))
            {
                names.extend(
                    [("pods", true), ("services", true), ("namespaces", false)]
                        .map(|(resource, namespaced)| (format!("{resource}/{name}"), namespaced)),
                );
            }
        }
        names
    }

    fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }
}
