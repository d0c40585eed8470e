//! The recent changes of what nodemark owns on each Node, in a bounded amount of memory.
//!
//! Every replica takes them from its own watch, so a new leader knows what has changed and when.
//! Only the master that made a write knows why.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use xxhash_rust::xxh64::xxh64;

use crate::{
    rules::{
        filter::ItemKind,
        node::{NodeView, Tracking},
    },
    text::{shorten, showable},
};

/// How many bytes all nodes' lists of writes may take. Each node has an equal share.
const MAX_LIST_BYTES: usize = 8 << 20;
/// The most that one node has of those: about a thousand changes.
const MAX_NODE_BYTES: usize = 16 << 10;
/// What a write takes beside its changes.
const WRITE_BYTES: usize = size_of::<Write>() + 32;
/// How many bytes the distinct changes may take.
const MAX_CHANGE_BYTES: usize = 4 << 20;
const MAX_VALUE_BYTES: usize = 128;
const UNKNOWN_WRITER: &str = "an earlier leader, or a writer that left no field manager";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Change {
    pub kind: ItemKind,
    pub key: String,
    pub before: Option<String>,
    pub after: Option<String>,
    pub cause: String,
}

/// What is known of one node.
pub struct KnownChanges {
    /// The oldest first.
    pub changes: Vec<(Timestamp, Arc<Change>)>,
    pub complete_since: Timestamp,
}

struct Write {
    seen_at: Timestamp,
    /// The hash of the Node's version after it.
    version: u64,
    changes: Box<[Arc<Change>]>,
}

struct NodeHistory {
    writes: VecDeque<Write>,
    complete_since: Timestamp,
}

#[derive(Default)]
pub struct History(Mutex<HistoryState>);

#[derive(Default)]
struct HistoryState {
    nodes: HashMap<String, NodeHistory>,
    /// A rule makes the same change on thousands of nodes, so each is kept once.
    shared: HashSet<Arc<Change>>,
    shared_bytes: usize,
    /// The time of the last list, or of a later deletion. No change since then is missing from the
    /// history of a name that appears now.
    new_nodes_since: Timestamp,
}

impl History {
    pub fn of(&self, node: &str) -> KnownChanges {
        let state = self.0.lock();
        let history = state.nodes.get(node);
        let writes = history.iter().flat_map(|it| &it.writes);
        KnownChanges {
            changes: writes
                .flat_map(|write| write.changes.iter().map(|it| (write.seen_at, it.clone())))
                .collect(),
            complete_since: history.map_or_else(Timestamp::now, |it| it.complete_since),
        }
    }

    /// Notes that the Nodes were listed at `time`.
    pub fn listed(&self, time: Timestamp) {
        self.0.lock().new_nodes_since = time;
    }

    /// Starts the history of a Node that this master has just seen.
    pub fn begin(&self, node: &str) {
        let state = &mut *self.0.lock();
        let history = NodeHistory {
            writes: VecDeque::new(),
            complete_since: state.new_nodes_since,
        };
        state.nodes.insert(node.into(), history);
    }

    pub(super) fn remove(&self, node: &str, now: Timestamp) {
        let state = &mut *self.0.lock();
        state.nodes.remove(node);
        state.new_nodes_since = now;
    }

    pub fn record(&self, node: &str, version: &str, mut changes: Vec<Change>, now: Timestamp) {
        if changes.is_empty() {
            return;
        }
        let state = &mut *self.0.lock();
        let limit = (MAX_LIST_BYTES / state.nodes.len().max(1)).min(MAX_NODE_BYTES);
        // If not all fit, the removals matter most.
        changes.sort_by_key(|it| it.after.is_some());
        let room = limit.saturating_sub(WRITE_BYTES) / size_of::<Arc<Change>>();
        let is_cut = changes.len() > room;
        let changes = changes
            .into_iter()
            .take(room)
            .map(|it| state.share(it))
            .collect();
        let Some(history) = state.nodes.get_mut(node) else {
            return;
        };
        // Doubling the capacity would leave up to half of it unused.
        history.writes.reserve_exact(1);
        history.writes.push_back(Write {
            seen_at: now,
            version: hash(version),
            changes,
        });
        while history.bytes() > limit {
            history.drop_oldest(1);
        }
        if is_cut {
            history.complete_since = now;
        }
        state.shrink();
    }

    /// Gives the changes of the write that led to `version` the causes that its author knows.
    pub fn attribute(
        &self,
        node: &str,
        version: &str,
        cause_of: impl Fn(ItemKind, &str) -> Option<String>,
    ) {
        let state = &mut *self.0.lock();
        let Some(changes) = state
            .write_mut(node, version)
            .map(|it| std::mem::take(&mut it.changes))
        else {
            return;
        };
        let with_cause = |change: Arc<Change>| match cause_of(change.kind, &change.key) {
            Some(cause) => state.share(Change {
                cause,
                ..Change::clone(&change)
            }),
            None => change,
        };
        let changes = changes.into_iter().map(with_cause).collect();
        if let Some(write) = state.write_mut(node, version) {
            write.changes = changes;
        }
        state.shrink();
    }
}

impl HistoryState {
    fn write_mut(&mut self, node: &str, version: &str) -> Option<&mut Write> {
        self.nodes
            .get_mut(node)?
            .writes
            .iter_mut()
            .rfind(|it| it.version == hash(version))
    }

    fn share(&mut self, change: Change) -> Arc<Change> {
        if let Some(shared) = self.shared.get(&change) {
            return shared.clone();
        }
        self.shared_bytes += change.bytes();
        let change = Arc::new(change);
        self.shared.insert(change.clone());
        change
    }

    /// Frees the changes that no write has, and then drops old writes until a quarter of the limit
    /// is free, so that this is seldom needed.
    fn shrink(&mut self) {
        if self.shared_bytes <= MAX_CHANGE_BYTES {
            return;
        }
        loop {
            self.shared.retain(|it| Arc::strong_count(it) > 1);
            self.shared_bytes = self.shared.iter().map(|it| it.bytes()).sum();
            let longest = self
                .nodes
                .values()
                .map(|it| it.writes.len())
                .max()
                .unwrap_or(0);
            if self.shared_bytes <= MAX_CHANGE_BYTES / 4 * 3 || longest == 0 {
                return;
            }
            for history in self.nodes.values_mut() {
                history.drop_oldest(history.writes.len().saturating_sub(longest / 2));
            }
        }
    }
}

fn hash(version: &str) -> u64 {
    xxh64(version.as_bytes(), 0)
}

impl NodeHistory {
    fn bytes(&self) -> usize {
        self.writes
            .iter()
            .map(|it| WRITE_BYTES + size_of_val(&*it.changes))
            .sum()
    }

    fn drop_oldest(&mut self, count: usize) {
        let dropped = self.writes.drain(..count).map(|it| it.seen_at).max();
        self.complete_since = dropped
            .unwrap_or(self.complete_since)
            .max(self.complete_since);
    }
}

impl Change {
    /// With the overhead of its allocations.
    fn bytes(&self) -> usize {
        let texts = [&self.key, &self.cause]
            .into_iter()
            .chain(&self.before)
            .chain(&self.after);
        size_of::<Self>() + 48 + texts.map(|it| it.len() + 16).sum::<usize>()
    }
}

/// How the items that were or are nodemark's differ between two versions of a Node.
pub(super) fn changes_between(
    before: &NodeView,
    after: &NodeView,
    tracking: &Tracking,
) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut writers = after
        .other_writers
        .iter()
        .filter(|it| !before.other_writers.contains(it));
    let cause = writers.next().map_or(UNKNOWN_WRITER.into(), |(name, _)| {
        format!("field manager \"{}\"", showable(name, 128))
    });
    for kind in ItemKind::ALL {
        let keys: BTreeSet<_> = after.keys_that_differ(before, kind);
        if keys.is_empty() {
            continue;
        }
        let listed = [before, after].map(|view| tracking.listed(view, kind));
        let owned = keys
            .into_iter()
            .filter(|key| listed.iter().any(|it| it.contains(key)));
        changes.extend(owned.map(|key| {
            let [before, after] = [before, after].map(|view| {
                view.value(kind, &key)
                    .map(|it| shorten(it, MAX_VALUE_BYTES))
            });
            Change {
                kind,
                key,
                before,
                after,
                cause: cause.clone(),
            }
        }));
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(value: impl std::fmt::Display) -> Change {
        Change {
            kind: ItemKind::Label,
            key: "k".repeat(100),
            before: None,
            after: Some(format!("{value}")),
            cause: String::new(),
        }
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_node_that_flaps_loses_only_its_own_oldest_changes_and_says_since_when_it_has_all() {
        let history = History::default();
        for node in ["quiet", "flapping"] {
            history.begin(node);
        }
        history.record("quiet", "1", vec![change("a")], at(1));
        for second in 1..=1000 {
            history.record("flapping", "2", vec![change(second % 2)], at(second));
        }
        let [quiet, flapping] = ["quiet", "flapping"].map(|it| history.of(it));
        assert_eq!((quiet.changes.len(), quiet.complete_since), (1, at(0)));
        assert!((100..1000).contains(&flapping.changes.len()));
        assert_eq!(
            flapping.complete_since.as_second() + 1,
            flapping.changes[0].0.as_second()
        );
    }

    #[test]
    fn a_node_that_joins_later_is_known_as_far_back_as_the_last_list_or_deletion() {
        let history = History::default();
        history.listed(at(5));
        history.begin("early");
        history.remove("late", at(9));
        history.begin("late");
        let since = ["early", "late"].map(|it| history.of(it).complete_since);
        assert_eq!(since, [at(5), at(9)]);
    }

    #[test]
    fn changes_that_no_two_nodes_share_stay_within_the_limit() {
        let history = History::default();
        let nodes: Vec<_> = (0..100).map(|it| it.to_string()).collect();
        for node in &nodes {
            history.begin(node);
        }
        for second in 1..=20 {
            for node in &nodes {
                let changes = (0..30)
                    .map(|it| change(format!("{node} {second} {it}")))
                    .collect();
                history.record(node, "1", changes, at(second));
                assert!(history.0.lock().shared_bytes <= MAX_CHANGE_BYTES);
            }
        }
        let known = history.of("0");
        assert!(known.complete_since > at(0) && known.changes.last().unwrap().0 == at(20));
    }
}
