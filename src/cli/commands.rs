//! One file for each subcommand.

pub mod agent;
pub mod autoscalers;
pub mod clusters;
pub mod compare;
pub mod demo;
pub mod explain;
pub mod install;
pub mod metrics;
pub mod top;
