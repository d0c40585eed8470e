//! From features to what a Node should carry. Nothing here does I/O, so the master, the worker and
//! the offline commands all reach the same result.

pub mod custom;
pub mod desired;
mod engine;
pub mod explain;
pub mod filter;
pub mod holds;
pub mod node;
pub mod provenance;
pub mod quantity;

pub use engine::{GroupMatch, OutputHistory, RuleError, RuleSet, expressions, membership};
