//! What the autoscalers ask for, and what they make of an answer. Nothing here does I/O.

pub mod arithmetic;
pub mod comparison;
#[cfg(test)]
mod fixtures;
pub mod judgement;
pub mod manifest;
pub mod observation;
pub mod pitfalls;
pub mod spec;
pub mod stabilizer;
pub mod suggestion;
pub mod want;
