//! What a leader remembers of each node from one update to the next.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use tokio::time::Instant;

use crate::{
    interner::Interner,
    master::{cache::StoredReport, guards::contention::RecentWrites},
    rules::{
        holds::{Hold, HoldScope},
        node::{Comparison, NodeView},
        provenance::Provenance,
    },
};

/// How long after a boot vendors' tools may take to put new values in `features.d`.
const BOOT_GRACE_PERIOD: Duration = Duration::from_mins(10);

/// What the leader remembers of one Node. A Node has *settled* when no write is due on it.
#[derive(Clone, Default)]
pub struct NodeMemory {
    /// The Node's UID. A new Node of the same name starts with an empty memory.
    pub uid: String,
    /// Which input has been seen to give each of the Node's keys.
    pub past_provenance: Arc<Provenance>,
    /// The holds at the last update, each with the number of changes that it kept back.
    pub holds: Vec<(Arc<Hold>, usize)>,
    /// The Node has settled at least once under this leader.
    pub has_settled: bool,
    /// The report that was in force when the Node last settled.
    pub settled_report: Option<Arc<StoredReport>>,
    /// The keys that could still come from the inputs which were unknown when the Node last
    /// settled.
    pub awaited_outputs: Vec<HoldScope>,
    pub reboot: Option<Reboot>,
    pub writes: RecentWrites,
    /// When a timer will queue the node again, because a backoff ends.
    pub requeue_at: Option<Instant>,
    /// The Node differs from what nodemark would write. Shadow mode reports this.
    pub has_differences: bool,
}

impl NodeMemory {
    /// Records that the Node has settled on `comparison`, with `report` in force.
    pub(super) fn settle(&mut self, comparison: &Comparison, report: Option<Arc<StoredReport>>) {
        (self.has_settled, self.settled_report) = (true, report);
        let unknown = (comparison.holds().iter()).filter(|it| it.reason.is_unknown());
        self.awaited_outputs = unknown.map(|hold| hold.scope.clone()).collect();
        if let Some(reboot) = &mut self.reboot {
            reboot.has_settled = true;
        }
    }
}

/// A reboot whose changes may not all have reached the Node.
#[derive(Clone)]
pub struct Reboot {
    /// The last report before the reboot, if this leader had one.
    pub before: Option<Arc<StoredReport>>,
    pub noticed: Instant,
    /// The Node has settled since the reboot.
    pub has_settled: bool,
}

impl Reboot {
    pub fn is_recent(&self, now: Instant) -> bool {
        now.duration_since(self.noticed) < BOOT_GRACE_PERIOD
    }
}

/// Every node's memory. Only the updater that is working on a node changes that node's memory.
#[derive(Default)]
pub struct NodeMemories {
    nodes: DashMap<String, NodeMemory>,
    provenances: Interner<Provenance>,
    holds: Interner<Hold>,
}

impl NodeMemories {
    /// A copy of the memory of `node`, which is empty if there is none for its UID.
    pub fn get(&self, name: &str, node: &NodeView) -> NodeMemory {
        let known = self.nodes.get(name).filter(|memory| memory.uid == node.uid);
        known.map_or_else(
            || NodeMemory {
                uid: node.uid.clone(),
                ..NodeMemory::default()
            },
            |memory| memory.clone(),
        )
    }

    pub fn put(&self, name: &str, mut memory: NodeMemory) {
        memory.past_provenance = self.provenances.intern(memory.past_provenance);
        for (hold, _) in &mut memory.holds {
            *hold = self.holds.intern(hold.clone());
        }
        self.nodes.insert(name.into(), memory);
    }

    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut NodeMemory)) {
        if let Some(mut memory) = self.nodes.get_mut(name) {
            edit(&mut memory);
        }
    }

    pub fn remove(&self, name: &str) {
        self.nodes.remove(name);
    }

    /// Frees expired backoffs, and the entries of shared values that no node uses any more.
    pub fn sweep(&self) {
        for mut memory in self.nodes.iter_mut() {
            memory.writes.expire(Instant::now());
        }
        self.provenances.sweep();
        self.holds.sweep();
    }
}
