//! Judges every version of every Node, in the order in which they were stored. Pure.
//!
//! The test signs each write of its own with a new mark. Any other write is nodemark's.

mod evictions;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use self::evictions::Evictions;
use super::oracle::{self, BOOT_ID, Change, GENERATION, Items, Machine, Mistake, ROLLOUT};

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
    /// One mistake took a DaemonSet's label from, or gave a `NoExecute` taint to, more than 10% of
    /// the nodes that it concerns.
    Evicted,
    /// A Node got the report of another machine that had its name before.
    WrongMachine,
    /// Something that should have been removed is still there.
    Overdue,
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

impl Node {
    /// Judges a write of nodemark's that leaves this Node as `after`. `machine` gives what the Node
    /// should have in a generation, and `explained` are the keys that were set as a mistake asks.
    fn judge_write(
        &mut self,
        after: &Items,
        machine: impl Fn(u32) -> Items,
        explained: &[&str],
    ) -> Vec<(Breach, String)> {
        let mut found = Vec::new();
        let mut advance = |key, newest: &mut u32| {
            let shown = after.get(key).and_then(|it| it.parse().ok());
            let shown = shown.unwrap_or(*newest);
            if shown < *newest {
                found.push((Breach::Backwards, format!("{key} was {newest}")));
            }
            *newest = shown.max(*newest);
            shown
        };
        advance(ROLLOUT, &mut self.rollout);
        let shown = advance(GENERATION, &mut self.generation);
        if let Some(boot_id) = after.get(BOOT_ID)
            && after.contains_key(GENERATION)
            && shown < oracle::first_generation(boot_id)
        {
            let detail = format!("generation {shown} is not of machine {boot_id}");
            found.push((Breach::WrongMachine, detail));
        }

        let wanted = machine(shown);
        for key in changed(&self.items, after).filter(|key| !explained.contains(&key.as_str())) {
            let value = after.get(key);
            found.extend(judge(key, value, &wanted).map(|breach| (breach, key.clone())));
            if !oracle::is_a_feature(key) || key == ROLLOUT {
                continue;
            }
            // A worker delays removals, so an item of an earlier generation may still be added. But
            // the machine must have had it since nodemark last removed it.
            let had = |generation| machine(generation).get(key) == value;
            let since = self.removed.get(key).map_or(0, |&it| it.min(shown));
            if value.is_none() {
                self.removed.insert(key.clone(), shown);
            } else if !wanted.contains_key(key) && !(since..shown).any(had) {
                found.push((Breach::Backwards, key.clone()));
            }
        }
        found
    }

    fn report(&self, name: &str, breach: Breach, detail: &str) -> (Breach, String) {
        let changes = Vec::from(self.changes.clone()).join("\n");
        (breach, format!("{breach:?} on {name}: {detail}\n{changes}"))
    }
}

#[derive(Default)]
pub struct Checker {
    seed: u64,
    nodes: BTreeMap<String, Node>,
    evictions: Evictions,
    pub breaches: Vec<(Breach, String)>,
    versions: u64,
    /// How many of the versions nodemark wrote, and in how many it removed something.
    writes: u64,
    removals: u64,
}

impl Checker {
    pub fn new(seed: u64, nodes: usize) -> Self {
        Self {
            seed,
            evictions: Evictions::new(nodes),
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

        let mut found = Vec::new();
        if version.number != 0 && version.number != node.number + 1 {
            found.push((Breach::Gap, format!("version {}", node.number + 1)));
        } else if is_nodemarks {
            self.writes += 1;
            self.removals += u64::from(before.keys().any(|key| !after.contains_key(key)));
            found.extend(is_paused.then(|| (Breach::WriteInPause, String::new())));
            let (number, mut explained) = (oracle::number(&version.name), Vec::new());
            if let Some(number) = number {
                let excesses = self.evictions.count(number, before, after);
                found.extend(excesses.into_iter().map(|it| (Breach::Evicted, it)));
                explained = self.evictions.explained_keys(number, after);
            }
            let machine = |generation| {
                let machine = number.map(|number| Machine::at(self.seed, number, generation));
                machine.map(|machine| machine.wanted(0)).unwrap_or_default()
            };
            found.extend(node.judge_write(after, machine, &explained));
        }
        for (breach, detail) in found {
            self.breaches
                .push(node.report(&version.name, breach, &detail));
        }
        self.versions += 1;
        (node.number, node.items) = (version.number, version.items);
    }

    /// Call this before the mistake is made. Its changes are then counted, and not taken for losses.
    pub fn begin_mistake(&mut self, mistake: Mistake) {
        self.evictions.begin(mistake);
    }

    /// Call this when all mistakes are undone and every Node is right.
    pub fn end_mistakes(&mut self) {
        self.evictions.end_all();
    }

    /// If the Node shows `generation`, anything of nodemark's that it should not have is a breach.
    pub fn require_removals(&mut self, number: usize, generation: u32) {
        let name = oracle::name(number);
        let Some(node) = self
            .nodes
            .get(&name)
            .filter(|it| it.generation == generation)
        else {
            return;
        };
        let wanted = Machine::at(self.seed, number, generation).wanted(0);
        for key in node.items.keys() {
            if oracle::is_a_feature(key) && !wanted.contains_key(key) {
                self.breaches.push(node.report(&name, Breach::Overdue, key));
            }
        }
    }

    /// The nodes of the pool that have their labels, and show `change`.
    pub fn nodes_with(&self, change: Change) -> Vec<usize> {
        let shows = |items: &Items| items.contains_key(GENERATION) && change.is_in(items);
        let nodes = self.nodes.iter().filter(|(_, node)| shows(&node.items));
        let numbers = nodes.filter_map(|(name, _)| oracle::number(name));
        numbers.filter(|&it| oracle::is_in_pool(it)).collect()
    }

    pub fn summary(&self) -> String {
        format!(
            "checked {} versions of Nodes; nodemark wrote {}, and removed something in {}; \
             a mistake evicted pods from at most {} nodes, of {} allowed",
            self.versions, self.writes, self.removals, self.evictions.most, self.evictions.limit
        )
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

/// Judges the change of `key` to `value`.
///
/// `wanted` is for the generation that the Node shows after the write. Items of earlier
/// generations may remain, since a worker delays removals.
fn judge(key: &str, value: Option<&String>, wanted: &Items) -> Option<Breach> {
    match (wanted.get(key), value) {
        _ if !oracle::is_ours(key) => Some(Breach::Foreign),
        (Some(_), None) => Some(Breach::Lost),
        (Some(right), Some(value)) if right != value && key != ROLLOUT => Some(Breach::Lost),
        _ => None,
    }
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
