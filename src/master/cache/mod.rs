//! Everything that an update reads. It is all in memory, so an update makes no GET before it
//! writes.
//!
//! Every replica keeps a [`Cache`] of the cluster's objects. The leader's [`Store`] adds what the
//! workers have reported in its term. A *row* is one cached object, reduced to the fields that the
//! master uses.

mod admission;
mod budgeted;
mod cluster;
mod connections;
pub mod daemon_sets;
pub mod devices;
pub mod history;
mod inputs;
mod json_object;
mod node_object;
mod nodes;
mod objects;
pub mod quota;
pub mod reflector;
mod reports;
pub mod retained;
mod rule_updates;
mod sets;
mod table;
mod taint_times;
pub mod topology;
pub mod watch;
mod watch_handlers;

pub use self::{
    admission::{ReportRejection, StoredReport, admit, bounded_gpus},
    budgeted::{BudgetedRow, fit, oldest_first, refuse},
    cluster::{Cache, CacheEvent, CacheListener},
    inputs::{GPU_RESOURCES, NodeInputs, RuleSnapshot, Store, is_difference},
    node_object::NodeObject,
    nodes::{NfdMasterActivity, NodeChange, find_node},
    objects::{FeatureRow, GroupRow, RuleRow},
    reports::{CommandRefusal, NodeIdentity, StreamId, Superseded},
    table::WatchUpdate,
};
#[cfg(any(test, fuzzing))]
pub use self::{node_object::message_of, sets::SetPool};
