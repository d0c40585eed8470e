//! The work of one term as leader.

use std::{fmt, sync::Arc};

use tokio::sync::Notify;

use super::key::ObjectKey;
use crate::queue::{Priority, Queue};

/// What is queued. Everything that the pool writes is one of these, so a pause, the rate limit and
/// the retries hold for all.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Job {
    Node(String),
    /// The status of a NodeFeatureGroup.
    Group(ObjectKey),
    /// A NodeFeature whose Node may be gone.
    Collect(ObjectKey),
    /// The NodeResourceTopology of this name.
    Topology(String),
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => write!(formatter, "Node {name}"),
            Self::Group(key) => write!(formatter, "NodeFeatureGroup {key}"),
            Self::Collect(key) => write!(formatter, "NodeFeature {key}"),
            Self::Topology(name) => write!(formatter, "NodeResourceTopology {name}"),
        }
    }
}

#[derive(Clone, Default)]
pub struct Jobs {
    pub queue: Arc<Queue<Job>>,
    /// Every group is computed from every node, so changes are gathered before groups are queued.
    pub groups_outdated: Arc<Notify>,
}

impl Jobs {
    pub fn add(&self, job: Job, priority: Priority) {
        self.queue.add(job, priority);
    }

    /// Queues the node and the groups. To be called after the store has the change.
    pub fn inputs_changed(&self, node: String, priority: Priority) {
        self.add(Job::Node(node), priority);
        self.groups_outdated.notify_one();
    }

    /// Queues `nodes` in name order, behind urgent work. Returns how many they are.
    pub fn all_changed(&self, mut nodes: Vec<String>) -> usize {
        nodes.sort_unstable();
        let count = nodes.len();
        for name in nodes {
            self.inputs_changed(name, Priority::Low);
        }
        count
    }
}
