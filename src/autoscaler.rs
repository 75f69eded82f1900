//! What the autoscalers ask for, and what they make of an answer.

#[cfg(test)]
pub mod arithmetic;
pub mod pitfalls;
pub mod spec;
