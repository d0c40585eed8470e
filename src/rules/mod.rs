//! Turns a node's features into the labels, annotations, resources and taints that its Node should
//! have. Nothing here does I/O, so the master, the worker and the offline commands get the same
//! result.
//!
//! Each module imports only from those before it: `quantity`, `error`, `budget`, `filter`,
//! `provenance`, `holds`, `engine`, `custom`, `desired`, `explain`, `node`.

pub mod budget;
pub mod custom;
pub mod desired;
mod engine;
mod error;
pub mod explain;
pub mod filter;
pub mod holds;
pub mod node;
pub mod provenance;
pub mod quantity;
#[cfg(test)]
mod tests;

pub use engine::{
    Conditions, FailedTerm, GroupMatch, OutputHistory, RuleSet, expressions, membership,
};
pub use error::RuleError;
