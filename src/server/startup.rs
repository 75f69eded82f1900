//! The server's flags, and how it starts and stops.

pub mod compatibility;
pub mod flags;
pub mod inventories;
pub mod memory;
mod readiness;
pub mod running;
pub mod serve;
pub mod standalone;
