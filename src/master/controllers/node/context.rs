//! The inputs of a decision that do not depend on the node.

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::master::{
    cache::{Cache, RuleSnapshot},
    guards::brake::BrakeCounts,
};

/// What a decision needs beside the node's own inputs and memory.
pub struct DecisionContext<'a> {
    pub cache: &'a Cache,
    pub rules: &'a RuleSnapshot,
    /// The brake's counts. An updater passes the real ones, and `explain` and `plan` pass a copy.
    pub counts: &'a Mutex<BrakeCounts>,
    pub now: Timestamp,
    pub instant: Instant,
}
