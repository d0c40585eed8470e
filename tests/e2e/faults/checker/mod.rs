//! Judges every version of every Node, in the order in which they were stored. Pure.
//!
//! The test signs each write of its own with a new mark. Any other write is nodemark's.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
};

use super::oracle::{self, GENERATION, Items, Machine, ROLLOUT};

/// The annotation that signs a write of the test's.
pub const MARK: &str = "rival.example/mark";
/// A Node without a worker. The test writes to it to record where its own steps fall among the writes.
pub const MARKER_NODE: &str = "marker";
/// The marker Node has this annotation from after `pause` returns until before `resume` is called.
pub const PAUSED: &str = "rival.example/paused";
/// A kubelet's heartbeat changes nothing that the master looks at, so this is its signature.
const HEARTBEAT: &str = "condition Ready";
/// How many of a Node's last changes are shown with a breach.
const SHOWN_CHANGES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breach {
    /// Something that the machine has was removed, or given a wrong value.
    Lost,
    /// Something that is not nodemark's was added, changed or removed.
    Foreign,
    WriteInPause,
    /// An older report, or what older rules gave, was written over something newer.
    Backwards,
    /// The watch skipped a version, so it proves nothing.
    Gap,
}

/// A Node as one write left it.
pub struct Version {
    pub name: String,
    /// Counts the writes to all objects.
    pub revision: i64,
    /// Counts the writes to this Node, from 1. It is 0 for a deletion.
    pub number: i64,
    pub items: Items,
}

#[derive(Default)]
struct Node {
    number: i64,
    items: Items,
    /// The newest generation that the Node has shown. It is kept when the Node is deleted.
    generation: u32,
    rollout: u32,
    /// What nodemark has removed, and the generation that the Node then showed.
    removed: BTreeMap<String, u32>,
    changes: VecDeque<String>,
}

#[derive(Default)]
pub struct Seen {
    versions: u64,
    writes: u64,
    removals: u64,
}

impl fmt::Display for Seen {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "checked {} versions of Nodes; nodemark wrote {}, and removed something in {}",
            self.versions, self.writes, self.removals
        )
    }
}

#[derive(Default)]
pub struct Checker {
    seed: u64,
    nodes: BTreeMap<String, Node>,
    pub breaches: Vec<(Breach, String)>,
    pub seen: Seen,
}

impl Checker {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            ..Self::default()
        }
    }

    pub fn see(&mut self, version: Version) {
        let is_paused = self.annotation(MARKER_NODE, PAUSED).is_some();
        let node = self.nodes.entry(version.name.clone()).or_default();
        let (before, after) = (&node.items, &version.items);
        let is_signed = [&format!("annotation {MARK}"), HEARTBEAT]
            .into_iter()
            .any(|key| after.contains_key(key) && after.get(key) != before.get(key));
        let is_nodemarks = version.number > 1 && !is_signed;

        let mut found = Vec::new();
        if version.number != 0 && version.number != node.number + 1 {
            found.push((Breach::Gap, format!("version {}", node.number + 1)));
        } else if is_nodemarks {
            self.seen.writes += 1;
            self.seen.removals += u64::from(before.keys().any(|key| !after.contains_key(key)));
            let mut advance = |key, newest: &mut u32| {
                let shown = after.get(key).and_then(|it| it.parse().ok());
                let shown = shown.unwrap_or(*newest);
                if shown < *newest {
                    found.push((Breach::Backwards, format!("{key} was {newest}")));
                }
                *newest = shown.max(*newest);
                shown
            };
            advance(ROLLOUT, &mut node.rollout);
            let shown = advance(GENERATION, &mut node.generation);
            if is_paused {
                found.push((Breach::WriteInPause, String::new()));
            }
            let number = version
                .name
                .strip_prefix('n')
                .and_then(|it| it.parse().ok());
            let wanted = number.map(|number| Machine::at(self.seed, number, shown).wanted(0));
            let wanted = wanted.unwrap_or_default();
            found.extend(judge(before, after, &wanted));
            // A worker delays removals, so an item of an earlier generation may still be added. But
            // the machine must have had it since nodemark last removed it.
            for key in
                changed(before, after).filter(|&key| oracle::is_a_feature(key) && key != ROLLOUT)
            {
                let had = |generation| {
                    let machine = number.map(|number| Machine::at(self.seed, number, generation));
                    machine.is_some_and(|machine| machine.wanted(0).get(key) == after.get(key))
                };
                let since = node.removed.get(key).map_or(0, |&it| it.min(shown));
                if !after.contains_key(key) {
                    node.removed.insert(key.clone(), shown);
                } else if !wanted.contains_key(key) && !(since..shown).any(had) {
                    found.push((Breach::Backwards, key.clone()));
                }
            }
        }

        let writer = if is_nodemarks { "nodemark" } else { "the test" };
        if node.changes.len() == SHOWN_CHANGES {
            node.changes.pop_front();
        }
        node.changes.push_back(format!(
            "  revision {}, version {}, by {writer}: {}",
            version.revision,
            version.number,
            describe(before, after)
        ));
        for (breach, detail) in found {
            let changes = node.changes.make_contiguous().join("\n");
            let report = format!("{breach:?} on {}: {detail}\n{changes}", version.name);
            self.breaches.push((breach, report));
        }
        self.seen.versions += 1;
        (node.number, node.items) = (version.number, version.items);
    }

    pub fn annotation(&self, node: &str, key: &str) -> Option<&String> {
        self.nodes
            .get(node)?
            .items
            .get(&format!("annotation {key}"))
    }

    pub fn generation(&self, node: &str) -> u32 {
        self.nodes.get(node).map_or(0, |node| node.generation)
    }

    /// What would have to change for the Node to be right, if anything.
    pub fn wrong(&self, node: usize, generation: u32, rollout: u32) -> Option<String> {
        let name = oracle::name(node);
        let mut has = (self.nodes.get(&name)).map_or_else(Items::new, |node| node.items.clone());
        has.retain(|key, _| oracle::is_ours(key));
        let right = Machine::at(self.seed, node, generation).settled(rollout);
        (has != right).then(|| format!("{name} needs {}", describe(&has, &right)))
    }

    pub fn take_breaches(&mut self) -> Vec<Breach> {
        self.breaches.drain(..).map(|(breach, _)| breach).collect()
    }
}

/// `wanted` is for the generation that the Node shows after the write. Items of earlier
/// generations may remain, since a worker delays removals.
fn judge(before: &Items, after: &Items, wanted: &Items) -> Vec<(Breach, String)> {
    let breach = |key: &String| match (wanted.get(key), after.get(key)) {
        _ if !oracle::is_ours(key) => Some(Breach::Foreign),
        (Some(_), None) => Some(Breach::Lost),
        (Some(right), Some(value)) if right != value && key != ROLLOUT => Some(Breach::Lost),
        _ => None,
    };
    changed(before, after)
        .filter_map(|key| Some((breach(key)?, key.clone())))
        .collect()
}

fn changed<'a>(before: &'a Items, after: &'a Items) -> impl Iterator<Item = &'a String> {
    let keys: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    keys.into_iter()
        .filter(|&key| before.get(key) != after.get(key))
}

fn describe(before: &Items, after: &Items) -> String {
    let change = |key| match after.get(key) {
        Some(value) => format!("+{key}={value:.40}"),
        None => format!("-{key}"),
    };
    let changes: Vec<_> = changed(before, after).map(change).collect();
    changes.join(", ")
}
