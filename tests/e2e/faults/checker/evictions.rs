//! Promise 9: no single mistake evicts pods from more than 10% of the nodes that it concerns.

use std::collections::{BTreeMap, BTreeSet};

use crate::faults::oracle::{self, GENERATION, Items, Mistake};

#[derive(Default)]
pub struct Evictions {
    /// How many nodes one mistake may reach.
    pub limit: usize,
    /// The most that one has reached.
    pub most: usize,
    /// The mistakes of this round, each with the nodes that it has reached under any leader.
    reached: BTreeMap<Mistake, BTreeSet<usize>>,
}

impl Evictions {
    pub fn new(nodes: usize) -> Self {
        Self {
            limit: (oracle::pool(nodes).count() / 10).max(1),
            ..Self::default()
        }
    }

    pub fn begin(&mut self, mistake: Mistake) {
        self.reached.insert(mistake, BTreeSet::new());
    }

    pub fn end_all(&mut self) {
        self.reached.clear();
    }

    /// The keys that a write has set as some mistake asks. They are not judged as losses.
    pub fn explained_keys(&self, node: usize, after: &Items) -> Vec<&'static str> {
        let changes = self.reached.keys().flat_map(|mistake| mistake.changes());
        let made = changes.filter(|change| oracle::is_in_pool(node) && change.is_in(after));
        made.map(|change| change.key).collect()
    }

    /// Counts one write of nodemark's. Describes each mistake that it takes past the limit.
    pub fn count(&mut self, node: usize, before: &Items, after: &Items) -> Vec<String> {
        // A Node that gets its first labels has no pods to lose.
        if !oracle::is_in_pool(node) || !before.contains_key(GENERATION) {
            return Vec::new();
        }
        let mut excesses = Vec::new();
        for (mistake, nodes) in &mut self.reached {
            let change = mistake.evicting_change();
            if change.is_in(after) && !change.is_in(before) && nodes.insert(node) {
                self.most = self.most.max(nodes.len());
                if nodes.len() > self.limit {
                    let (count, limit) = (nodes.len(), self.limit);
                    excesses.push(format!(
                        "{mistake:?} has reached {count} nodes, and may reach {limit}"
                    ));
                }
            }
        }
        excesses
    }
}
