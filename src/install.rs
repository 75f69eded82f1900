//! Installs the server, checks on it, and removes it.

pub mod agent;
mod api_services;
mod certificate;
pub mod disable;
pub mod enable;
pub mod manifests;
mod namespaces;
mod site;
pub mod status;

pub use site::Site;
