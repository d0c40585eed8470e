//! What admins can ask and do. Answers are worked out from the store, by the updaters' own functions.

pub mod commands;
mod explain;
pub mod fleet;
mod format;
pub mod gpus;
mod history;
mod holds;
pub mod inspector;
mod misspelt_sets;
pub mod nodes;
pub mod outages;
mod plan;
mod plan_summary;
mod proposal;
pub mod states;
pub mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::format::count;
use self::{
    commands::Commands, gpus::Gpus, inspector::Inspector, nodes::NodeQueries, status::StatusBuilder,
};

/// The admin services of one term as leader.
pub struct Admin {
    pub status_builder: StatusBuilder,
    pub nodes: Arc<NodeQueries>,
    pub inspector: Inspector,
    pub gpus: Gpus,
    pub commands: Commands,
}
