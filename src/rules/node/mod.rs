//! A cached Node, the record of what nodemark owns on it, and the patch that brings it up to date.

mod comparison;
mod diff;
mod pairs;
mod seen;
#[cfg(test)]
pub mod tests;
mod tracking;
mod view;

pub use comparison::{Comparison, WriteConstraints};
pub use diff::{Endpoint, Patch, ReportSource, Target, diff, is_prunable, prune, same};
pub use pairs::SharedMap;
pub use tracking::{Tracking, WorkerHistory, format_taint};
pub use view::{NodeView, Owned};
