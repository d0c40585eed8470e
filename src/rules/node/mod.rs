//! A Node as nodemark sees it, what of it is ours, and the patch that puts it right.

mod comparison;
mod diff;
mod pairs;
#[cfg(test)]
pub mod tests;
mod tracking;
mod view;

pub use comparison::{Comparison, WriteConstraints};
pub use diff::{Endpoint, Patch, ReportSource, Target, diff, is_prunable, prune, same};
pub use pairs::SharedMap;
pub use tracking::{Owned, Tracking, WorkerHistory, format_taint};
pub use view::NodeView;
