//! Where the fleet is listed. Every inventory yields the same description of its members.

pub mod admiralty;
pub mod argocd;
mod clients;
pub mod cluster_api;
pub mod cluster_profile;
pub mod config_map;
pub mod karmada;
pub mod kubeconfig_file;
pub mod kubeconfigs;
pub mod labelled_secrets;
mod listing;
pub mod names;
pub mod ocm;
pub mod rancher;
mod secret_readers;
mod secrets;
pub mod untrusted;

pub use clients::Clients;
pub use listing::{
    Inventory, Listing, MemberSpec, Presence, ProxyPod, ProxyPods, Unready, notify_on_change,
};
