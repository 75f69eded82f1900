#[doc(hidden)]
pub mod client;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod reload;
