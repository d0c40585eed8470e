//! The work queue of one term as leader.

use std::{fmt, sync::Arc};

use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::key::ObjectKey;
use crate::queue::{Priority, Queue};

/// A key of the work queue. Every write of the pool belongs to a job, so the pause, the rate limit
/// and the retries apply to all of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Job {
    /// The Node of this name.
    Node(String),
    /// The status of a NodeFeatureGroup.
    Group(ObjectKey),
    /// A NodeFeature to garbage-collect if its Node is gone.
    CollectGarbage(ObjectKey),
    /// The NodeResourceTopology of this name.
    Topology(String),
    /// The conditions of the Node of this name.
    Conditions(String),
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => write!(formatter, "Node {name}"),
            Self::Group(key) => write!(formatter, "NodeFeatureGroup {key}"),
            Self::CollectGarbage(key) => write!(formatter, "NodeFeature {key}"),
            Self::Topology(name) => write!(formatter, "NodeResourceTopology {name}"),
            Self::Conditions(name) => write!(formatter, "the conditions of Node {name}"),
        }
    }
}

/// A handle for queueing jobs.
#[derive(Clone, Default)]
pub struct Jobs {
    pub queue: Arc<Queue<Job>>,
    /// Signals that the NodeFeatureGroups need updating. Every group depends on every node, so
    /// changes are batched before the groups are queued.
    pub groups_outdated: Arc<Notify>,
}

impl Jobs {
    pub fn add(&self, job: Job, priority: Priority) {
        self.queue.add(job, priority);
    }

    /// Queues `job` at `time`, if the term lasts that long.
    pub fn add_at(&self, job: Job, time: Instant) {
        let queue = Arc::downgrade(&self.queue);
        tokio::spawn(async move {
            sleep_until(time).await;
            if let Some(queue) = queue.upgrade() {
                queue.add(job, Priority::High);
            }
        });
    }

    /// Queues the node, and marks the groups as outdated. Call this after the store has the change.
    pub fn inputs_changed(&self, node: String, priority: Priority) {
        self.add(Job::Node(node), priority);
        self.groups_outdated.notify_one();
    }

    /// Queues `nodes` in name order at low priority, and returns their number.
    pub fn all_changed(&self, mut nodes: Vec<String>) -> usize {
        nodes.sort_unstable();
        let count = nodes.len();
        for name in nodes {
            self.inputs_changed(name, Priority::Low);
        }
        count
    }
}
