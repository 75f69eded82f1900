//! Quantities, selectors, queries, readings and failures. Nothing here does I/O.

pub mod duration;
pub mod exposition;
pub mod failure;
pub mod field_selector;
pub mod labels;
pub mod name;
pub mod objects;
pub mod pattern;
pub mod pod;
mod pod_json;
pub mod protobuf;
pub mod quantity;
pub mod query;
pub mod quota;
pub mod readings;
pub mod rule;
pub mod scope;
pub mod selector;
pub mod sum;
pub mod text;
pub mod usage;
pub mod value;

/// Property tests draw the same cases on every run, so a failure can be repeated.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(20_261_225),
        failure_persistence: None,
        ..Default::default()
    }
}
