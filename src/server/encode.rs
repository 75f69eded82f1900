//! Writes answers as JSON, YAML or protobuf. Lists are written item by item, so a large one
//! streams and never exists whole in memory.

mod document;
mod groups;
mod json;
mod list;
pub mod status;
mod stream;
pub mod table;
pub mod usage;
pub mod values;

pub use document::{Document, Rendered, respond, with_warnings};
pub use list::single;
pub use stream::list;
