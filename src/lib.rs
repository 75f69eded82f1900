//! An aggregated API server that answers the Kubernetes metrics APIs for a fleet of clusters.
//!
//! The library offers [`run`] and nothing else. The hidden modules are internal: they are public
//! for this project's own tests, benchmark and fuzz targets, and change without notice.

#[doc(hidden)]
pub mod agent;
mod autoscaler;
#[doc(hidden)]
pub mod checkpoint;
mod cli;
#[doc(hidden)]
pub mod client;
mod cluster;
mod config;
mod informer;
mod install;
mod inventory;
mod join;
#[cfg(test)]
mod layout;
mod logging;
mod member;
#[doc(hidden)]
pub mod model;
mod pacing;
#[doc(hidden)]
pub mod pki;
mod query;
mod reload;
#[doc(hidden)]
pub mod server;
#[doc(hidden)]
pub mod sim;
#[cfg(test)]
mod simulation;
#[doc(hidden)]
pub mod source;
mod switch;
mod terminal;

/// Runs the `fleet-metrics` command with the arguments of this process.
pub fn run() -> std::process::ExitCode {
    cli::run()
}
