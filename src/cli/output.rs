//! Stores, plots and names, as the commands print them.

pub mod explanation;
pub mod naming;
pub mod plot;
pub mod sheet;
