//! A cached Node, the record of what nodemark owns on it, and the patch that brings it up to date.

mod comparison;
mod conditions;
mod diff;
mod past_provenance;
mod shared_map;
#[cfg(test)]
pub mod tests;
mod tracking;
mod view;

pub use comparison::{Comparison, WriteConstraints};
pub use conditions::{condition_patch, owned_conditions};
#[cfg(any(test, fuzzing))]
pub use diff::Target;
pub use diff::{Endpoint, Patch, ReportSource, diff, is_prunable, prune, values_equal};
pub use shared_map::SharedMap;
pub use tracking::{Tracking, WorkerHistory, format_taint};
pub use view::{NodeCondition, NodeView};
