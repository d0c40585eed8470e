//! The inputs of a decision that do not depend on the node.

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::master::{
    cache::{Cache, Rules},
    guards::brake::Counts,
};

/// What is the same for every node.
pub struct Context<'a> {
    pub cache: &'a Cache,
    pub rules: &'a Rules,
    /// The brake's own for an updater, and a copy for anyone who only asks.
    pub counts: &'a Mutex<Counts>,
    pub now: Timestamp,
    pub instant: Instant,
}
