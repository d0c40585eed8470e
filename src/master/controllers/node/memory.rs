//! What a leader remembers of each node from one update to the next.

use std::{collections::HashSet, hash::Hash, sync::Arc};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::exemptions::Reboot;
use crate::{
    master::{cache::StoredReport, guards::contention::RecentWrites},
    rules::{
        holds::{Hold, HoldScope},
        node::{Comparison, NodeView},
        provenance::Provenance,
    },
};

#[derive(Clone, Default)]
pub struct NodeMemory {
    /// Of the Node that all this is about.
    pub uid: String,
    /// Who has been seen to give its keys.
    pub seen: Arc<Provenance>,
    /// As of its last update, each with the number of changes that it kept back.
    pub holds: Vec<(Arc<Hold>, usize)>,
    /// This leader has found nothing due on it at least once.
    pub has_settled: bool,
    /// The report in force when that was last so.
    pub settled_report: Option<Arc<StoredReport>>,
    /// What the inputs that were unknown then could give.
    pub awaited: Vec<HoldScope>,
    pub reboot: Option<Reboot>,
    pub writes: RecentWrites,
    /// When a timer will queue it again.
    pub wakes_at: Option<Instant>,
    /// A shadow would change it.
    pub differs: bool,
}

impl NodeMemory {
    /// The Node is as `comparison` wants it, under `report`.
    pub(super) fn settle(&mut self, comparison: &Comparison, report: Option<Arc<StoredReport>>) {
        (self.has_settled, self.settled_report) = (true, report);
        let unknown = (comparison.holds().iter()).filter(|it| it.reason.is_unknown());
        self.awaited = unknown.map(|hold| hold.scope.clone()).collect();
        if let Some(reboot) = &mut self.reboot {
            reboot.has_settled = true;
        }
    }
}

/// Only the updater that has a node changes its memory.
#[derive(Default)]
pub struct NodeMemories {
    nodes: DashMap<String, NodeMemory>,
    provenances: Interner<Provenance>,
    holds: Interner<Hold>,
}

impl NodeMemories {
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
        memory.seen = self.provenances.intern(memory.seen);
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

    /// Frees what is no longer needed.
    pub fn sweep(&self) {
        for mut memory in self.nodes.iter_mut() {
            memory.writes.expire(Instant::now());
        }
        self.provenances.sweep();
        self.holds.sweep();
    }
}

/// Keeps one copy of a value that thousands of nodes have.
struct Interner<T>(Mutex<HashSet<Arc<T>>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Eq + Hash> Interner<T> {
    fn intern(&self, value: Arc<T>) -> Arc<T> {
        let mut known = self.0.lock();
        known.get(&value).cloned().unwrap_or_else(|| {
            known.insert(value.clone());
            value
        })
    }

    fn sweep(&self) {
        self.0.lock().retain(|value| Arc::strong_count(value) > 1);
    }
}
