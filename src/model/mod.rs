//! Kubernetes' types, quantities, selectors, defaults and validation. No I/O.
//!
//! An object is its compact JSON. The structs here are views of the fields that coracle acts on.

#[macro_use]
pub mod view;

mod container;
pub mod cron;
pub mod defaults;
pub mod fields;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod gaps;
pub mod gates;
mod json;
mod label_selector;
mod normal;
mod object;
mod pod;
pub mod protobuf;
mod quantity;
pub mod rollback;
mod scheduling;
mod selector;
mod service;
mod status;
#[cfg(test)]
mod tests;
pub mod validate;
mod volume;

pub use container::*;
pub use json::*;
pub use label_selector::LabelSelector;
pub use normal::normalise;
pub use object::*;
pub use pod::*;
pub use quantity::{IntOrString, Quantity, ResourceList};
pub use scheduling::*;
pub use selector::*;
pub use service::*;
pub use status::*;
pub use validate::FieldError;
pub use view::{FromJson, ToJson};
pub use volume::*;

/// On each object that the manifest folder has applied.
pub const MANIFEST_LABEL: &str = "coracle/manifest";

pub type StringMap = std::collections::BTreeMap<String, String>;
