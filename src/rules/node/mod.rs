//! A Node as nodemark sees it, what of it is ours, and the patch that puts it right.

mod comparison;
mod diff;
mod pairs;
#[cfg(test)]
pub mod tests;
mod tracking;
mod view;

pub use comparison::{Comparison, Limits};
pub use diff::{Endpoint, Patch, Speaker, Target, diff, is_prunable, prune, same};
pub use pairs::Pairs;
pub use tracking::{History, Owned, Tracking, format_taint};
pub use view::NodeView;
