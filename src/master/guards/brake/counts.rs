//! Counts the nodes that get each change, and decides which must wait. It does no I/O, and takes
//! the time as an argument.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    master::config::MaxRemovals,
    rules::{
        filter::{ItemKeys, ItemKind},
        holds::{Eviction, ItemChange},
    },
};

/// How long a node counts against the limit, and how long an unused approval lasts.
const WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// While an approval is in use, its time is stored again this often.
const APPROVAL_RENEWAL: SignedDuration = SignedDuration::from_mins(1);
const FORMAT_VERSION: u32 = 1;
/// Limits the record, since a ConfigMap holds 1 MiB. Tripped keys are stored first, then those with
/// the highest counts.
const MAX_STORED_KEYS: usize = 1000;

/// The kind and key of a label, annotation, resource or taint. Each has its own count.
pub type BrakeKey = (ItemKind, String);
/// A version of the counts. It grows with each change that the next leader must know of.
pub type Revision = u64;

/// The brake's state for one key.
#[derive(Clone, Debug, Default)]
struct KeyCount {
    /// The nodes that were let through in this window. A retry does not count again.
    admitted: BTreeMap<String, (Timestamp, Revision)>,
    /// How many nodes earlier leaders let through, and when they let the last one through.
    earlier_count: Option<(usize, Timestamp)>,
    /// How many nodes had the key before any was let through. A percentage is taken of this.
    nodes_with_key_at_start: Option<usize>,
    /// When the limit was hit. From then on, no held node is released just because time passes.
    tripped: Option<Timestamp>,
    /// The nodes on which the change waits.
    held: BTreeSet<String>,
    evictions: BTreeSet<Eviction>,
    /// The held change sets a value, and does not remove the key.
    changes_value: bool,
    /// When an approval was last used. Each use extends it, so it lasts as long as the rollout that
    /// it was given for.
    approved: Option<Timestamp>,
}

impl KeyCount {
    fn total(&self) -> usize {
        self.admitted.len() + self.earlier_count.map_or(0, |(count, _)| count)
    }

    /// Whether one more node may get `change`. `nodes_with_key` counts the nodes that have its key
    /// now.
    fn has_room(
        &mut self,
        change: &ItemChange,
        max: MaxRemovals,
        nodes_with_key: impl Fn() -> usize,
    ) -> bool {
        let total = self.total();
        // It is not known in advance how many nodes would get a taint, so the limit grows with each
        // node that asks for it.
        if change.kind == ItemKind::Taint {
            return total < max.of(total + self.held.len() + 1);
        }
        if self.tripped.is_some() {
            return false;
        }
        let gone = if change.after.is_none() { total } else { 0 };
        let base = *self
            .nodes_with_key_at_start
            .get_or_insert_with(|| nodes_with_key() + gone);
        total < max.of(base)
            || total
                < max.of(*self
                    .nodes_with_key_at_start
                    .insert(base.max(nodes_with_key())))
    }
}

/// The brake's state for all keys.
#[derive(Clone, Debug, Default)]
pub struct BrakeCounts {
    by_key: BTreeMap<BrakeKey, KeyCount>,
    /// The keys that are held on each node.
    held_by_node: BTreeMap<String, ItemKeys>,
    /// The keys that tripped under an earlier leader. Only that leader knew which nodes were held.
    inherited: ItemKeys,
    /// The nodes that this leader has yet to check, any of which may be held for an `inherited`
    /// key. `None` until the Nodes are listed.
    unchecked: Option<BTreeSet<String>>,
    /// When the last leader's counts were found unreadable. Any key may have been at its limit, so
    /// for one window no change is let through.
    unreadable_since: Option<Timestamp>,
    pub revision: Revision,
}

/// Whether one change may be written.
#[derive(Debug, PartialEq)]
pub enum BrakeDecision {
    /// The change may be written once the counts are stored up to this revision.
    Admitted(Revision),
    /// The change must wait. `is_first` is set if this node tripped the brake for its key.
    Held { is_first: bool },
}

/// A key for which the brake is on.
#[derive(Debug, PartialEq)]
pub struct TrippedKey {
    pub key: BrakeKey,
    pub since: Timestamp,
    pub nodes: usize,
    pub evictions: BTreeSet<Eviction>,
    pub changes_value: bool,
}

impl BrakeCounts {
    /// Clears the holds of `node`, before its changes are admitted again. The node stays held for a
    /// key in `undecided`, since too little is known to say that its change is no longer wanted.
    pub fn reset_node(&mut self, node: &str, undecided: &ItemKeys) {
        if let Some(unchecked) = &mut self.unchecked {
            unchecked.remove(node);
        }
        let before = self.held_by_node.remove(node).unwrap_or_default();
        for key in &before {
            if let Some(count) = self.by_key.get_mut(key) {
                count.held.remove(node);
            }
        }
        for key in undecided {
            if before.contains(key) || self.inherited.contains(key) {
                self.hold(node, key.clone());
            }
        }
    }

    /// Counts `change` on `node` if the limit allows it, and otherwise holds it.
    pub fn admit(
        &mut self,
        node: &str,
        (change, eviction): (&ItemChange, &Eviction),
        max: MaxRemovals,
        nodes_with_key: impl Fn() -> usize,
        now: Timestamp,
    ) -> BrakeDecision {
        let key = (change.kind, change.key.clone());
        let is_open = self.unreadable_since.is_none() && !self.inherited.contains(&key);
        let count = self.by_key.entry(key.clone()).or_default();
        if let Some(used) = &mut count.approved {
            if now.duration_since(*used) > APPROVAL_RENEWAL {
                *used = now;
                self.revision += 1;
            }
            return BrakeDecision::Admitted(0);
        }
        if let Some(&(_, revision)) = count.admitted.get(node) {
            return BrakeDecision::Admitted(revision);
        }
        if is_open && count.has_room(change, max, nodes_with_key) {
            self.revision += 1;
            count.admitted.insert(node.into(), (now, self.revision));
            return BrakeDecision::Admitted(self.revision);
        }
        let is_first = count.tripped.is_none();
        count.tripped.get_or_insert(now);
        count.evictions.insert(eviction.clone());
        count.changes_value = change.after.is_some();
        self.revision += u64::from(is_first);
        self.hold(node, key);
        BrakeDecision::Held { is_first }
    }

    fn hold(&mut self, node: &str, key: BrakeKey) {
        let count = self.by_key.entry(key.clone()).or_default();
        count.held.insert(node.into());
        self.held_by_node
            .entry(node.into())
            .or_default()
            .insert(key);
    }

    /// Lets all changes of `key` through. Returns the nodes that were held for it.
    pub fn approve(&mut self, key: &BrakeKey, now: Timestamp) -> BTreeSet<String> {
        let approved = KeyCount {
            approved: Some(now),
            ..KeyCount::default()
        };
        let before = self.by_key.insert(key.clone(), approved);
        self.held_by_node.retain(|_, keys| {
            keys.remove(key);
            !keys.is_empty()
        });
        self.inherited.remove(key);
        self.revision += 1;
        before.unwrap_or_default().held
    }

    /// Drops the counts and approvals that are older than the window, and releases the brake for
    /// each key on which no node is held any more.
    pub fn expire(&mut self, now: Timestamp) {
        if self.unchecked.as_ref().is_some_and(BTreeSet::is_empty) {
            self.inherited.clear();
        }
        let is_recent = |time: &Timestamp| now.duration_since(*time) < WINDOW;
        self.unreadable_since.take_if(|time| !is_recent(time));
        let mut changed = false;
        self.by_key.retain(|key, count| {
            if count.held.is_empty() && !self.inherited.contains(key) {
                changed |= count.tripped.take().is_some();
                count.evictions.clear();
            }
            let total = count.total();
            if count.tripped.is_none() {
                count.admitted.retain(|_, (time, _)| is_recent(time));
                count.earlier_count.take_if(|(_, time)| !is_recent(time));
            }
            if count.total() < total {
                count.nodes_with_key_at_start = None;
            }
            count.approved.take_if(|time| !is_recent(time));
            let matters = count.total() > 0 || count.tripped.is_some() || count.approved.is_some();
            changed |= !matters;
            matters
        });
        self.revision += u64::from(changed);
    }

    /// Drops all counts, for when the brake is switched off.
    pub fn clear(&mut self) {
        let revision = self.revision + u64::from(!self.by_key.is_empty());
        *self = Self {
            revision,
            ..Self::default()
        };
    }

    pub fn held_on(&self, node: &str) -> ItemKeys {
        self.held_by_node.get(node).cloned().unwrap_or_default()
    }

    pub fn held_nodes(&self) -> Vec<String> {
        self.held_by_node.keys().cloned().collect()
    }

    pub fn tripped(&self) -> Vec<TrippedKey> {
        let tripped = |(key, count): (&BrakeKey, &KeyCount)| {
            Some(TrippedKey {
                since: count.tripped?,
                key: key.clone(),
                nodes: count.held.len(),
                evictions: count.evictions.clone(),
                changes_value: count.changes_value,
            })
        };
        self.by_key.iter().filter_map(tripped).collect()
    }

    /// The nodes that must be checked before a key that tripped under an earlier leader can be
    /// released.
    pub fn unchecked(&self) -> Vec<String> {
        self.unchecked.iter().flatten().cloned().collect()
    }

    pub fn approved(&self) -> Vec<String> {
        let approved = (self.by_key.iter()).filter(|(_, count)| count.approved.is_some());
        approved.map(|((_, key), _)| key.clone()).collect()
    }

    /// Marks every node as unchecked. It must be called before any node has been through
    /// [`Self::reset_node`].
    pub fn set_unchecked(&mut self, nodes: Vec<String>) {
        self.unchecked = (!self.inherited.is_empty()).then(|| nodes.into_iter().collect());
    }

    pub fn record(&self) -> BrakeRecord {
        let stored = |((kind, key), count): (&BrakeKey, &KeyCount)| {
            let times = count.admitted.values().map(|&(time, _)| time);
            StoredCount {
                kind: kind.name().into(),
                key: key.clone(),
                count: count.total(),
                last: times.chain(count.earlier_count.map(|(_, time)| time)).max(),
                tripped: count.tripped,
                approved: count.approved,
            }
        };
        let mut keys: Vec<_> = self.by_key.iter().map(stored).collect();
        keys.sort_by_key(|it| (it.tripped.is_none(), std::cmp::Reverse(it.count)));
        keys.truncate(MAX_STORED_KEYS);
        BrakeRecord {
            version: FORMAT_VERSION,
            keys,
        }
    }

    /// Restores the counts that the last leader stored.
    pub fn restore(record: BrakeRecord) -> Self {
        let mut counts = Self::default();
        for stored in record.keys {
            let Some(kind) = ItemKind::named(&stored.kind) else {
                continue;
            };
            let key = (kind, stored.key);
            (counts.inherited).extend(stored.tripped.map(|_| key.clone()));
            let count = KeyCount {
                earlier_count: stored.last.map(|last| (stored.count, last)),
                tripped: stored.tripped,
                approved: stored.approved,
                ..KeyCount::default()
            };
            counts.by_key.insert(key, count);
        }
        counts
    }

    /// The counts to start with if the last leader's record cannot be read.
    pub fn unreadable(now: Timestamp) -> Self {
        Self {
            unreadable_since: Some(now),
            ..Self::default()
        }
    }
}

/// The counts as they are stored. The names of the nodes would not fit.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BrakeRecord {
    version: u32,
    pub keys: Vec<StoredCount>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoredCount {
    kind: String,
    key: String,
    count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    last: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tripped: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    approved: Option<Timestamp>,
}
