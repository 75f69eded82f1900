//! Which members exist: the controller, its registry, duplicate clusters and their status.

pub mod checkpointer;
pub mod controller;
mod directory;
pub mod duplicates;
pub mod registry;
pub mod status;
pub mod tunnels;
