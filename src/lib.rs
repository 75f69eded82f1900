//! An aggregated API server that answers the Kubernetes metrics APIs for a fleet of clusters.
//!
//! The library offers [`run`] and nothing else. The hidden modules are internal: they are public
//! for this project's own tests, benchmark and fuzz targets, and change without notice.

#[doc(hidden)]
pub mod agent;
mod cli;
#[doc(hidden)]
pub mod client;
mod fleet;
mod install;
mod inventory;
mod join;
#[cfg(test)]
mod layout;
mod member;
mod mirror;
#[doc(hidden)]
pub mod model;
mod pacing;
#[doc(hidden)]
pub mod pki;
mod reload;
#[doc(hidden)]
pub mod remote;
#[doc(hidden)]
pub mod server;
#[doc(hidden)]
pub mod sim;
mod switch;

/// Runs the `fleet-metrics` command with the arguments of this process.
pub fn run() -> std::process::ExitCode {
    cli::run()
}
