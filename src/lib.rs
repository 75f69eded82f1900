#[doc(hidden)]
pub mod client;
#[doc(hidden)]
pub mod fleet;
#[doc(hidden)]
pub mod inventory;
#[doc(hidden)]
pub mod member;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod pacing;
#[doc(hidden)]
pub mod pki;
#[doc(hidden)]
pub mod reload;
#[doc(hidden)]
pub mod server;
