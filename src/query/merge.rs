//! Makes one answer of the readings that a decision lets through.

pub mod collisions;
pub mod core_objects;
pub mod groups;
pub mod measure;
pub mod split;
pub mod totals;
pub mod usage;
pub mod values;
