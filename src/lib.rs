#[doc(hidden)]
pub mod model;
