//! End-to-end tests of the built binary, on loopback. `make tools` installs the programs they run.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod access;
mod adapters;
mod admiralty;
mod agents;
mod aggregator;
mod apis;
mod autoscalers;
mod autoscaling;
mod caching;
mod certificates;
mod chaos;
mod checkpoint;
mod command_line;
mod comparing;
mod connections;
mod demo;
mod encodings;
mod explaining;
mod fairness;
mod faults;
mod fleets;
mod harness;
mod installing;
mod inventories;
mod joining;
mod kubeconfigs;
mod limits;
mod merging;
mod model_servers;
mod packaging;
mod prometheus;
mod relaying;
mod scraping;
mod seeing;
mod shares;
mod totals;
mod watching;
