//! Counts the nodes that get each change, and decides which must wait. Pure: time is an argument.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    master::config::MaxRemovals,
    rules::{
        filter::ItemKind,
        holds::{Eviction, ItemChange},
        node::Owned,
    },
};

const WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// An approval that is in use is stored anew this often.
const RENEWAL: SignedDuration = SignedDuration::from_mins(1);
const FORMAT: u32 = 1;
/// A ConfigMap holds 1 MiB. Those that are tripped come first, then those that are nearest to it.
const MAX_STORED_KEYS: usize = 1000;

pub type Key = (ItemKind, String);
/// Grows with each change that the next leader must know of.
pub type Revision = u64;

/// What is counted of one key.
#[derive(Clone, Debug, Default)]
struct Count {
    /// The nodes that were let through in this window. A retry does not count again.
    passed: BTreeMap<String, (Timestamp, Revision)>,
    /// How many earlier leaders let through, and when the last of them went.
    inherited: Option<(usize, Timestamp)>,
    /// How many nodes had the key before those were let through.
    base: Option<usize>,
    /// Once set, time alone releases nothing.
    tripped: Option<Timestamp>,
    held: BTreeSet<String>,
    evictions: BTreeSet<Eviction>,
    changes_value: bool,
    /// When an approval was last used. It lasts as long as the rollout that it was given for.
    approved: Option<Timestamp>,
}

impl Count {
    fn total(&self) -> usize {
        self.passed.len() + self.inherited.map_or(0, |(count, _)| count)
    }

    /// Whether one more node may get `change`. `having` counts the nodes that have its key now.
    fn has_room(
        &mut self,
        change: &ItemChange,
        max: MaxRemovals,
        having: impl Fn() -> usize,
    ) -> bool {
        let total = self.total();
        // How many nodes would get a taint shows only as they come, so its limit grows with them.
        if change.kind == ItemKind::Taint {
            return total < max.of(total + self.held.len() + 1);
        }
        if self.tripped.is_some() {
            return false;
        }
        let gone = if change.after.is_none() { total } else { 0 };
        let base = *self.base.get_or_insert_with(|| having() + gone);
        total < max.of(base) || total < max.of(*self.base.insert(base.max(having())))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Counts {
    by_key: BTreeMap<Key, Count>,
    /// The keys that are held on each node.
    held: BTreeMap<String, Owned>,
    /// Tripped under an earlier leader, which alone knew the nodes that they held.
    inherited: Owned,
    /// Which may be any of these, until this leader has looked at them. `None` until they are listed.
    unseen: Option<BTreeSet<String>>,
    /// When it was found that the last leader's counts cannot be read. Any may have been at the limit.
    unreadable_since: Option<Timestamp>,
    pub revision: Revision,
}

/// What becomes of one change.
#[derive(Debug, PartialEq)]
pub enum Admission {
    /// It may be written once this is stored.
    Passed(Revision),
    /// `is_first` if no node was held for this key before.
    Held { is_first: bool },
}

/// A key for which the brake is on.
#[derive(Debug, PartialEq)]
pub struct Tripped {
    pub key: Key,
    pub since: Timestamp,
    pub nodes: usize,
    pub evictions: BTreeSet<Eviction>,
    pub changes_value: bool,
}

impl Counts {
    /// Starts afresh on `node`. It stays held for a key that is `undecided`: there too little is known
    /// to say that the change is no longer wanted.
    pub fn review(&mut self, node: &str, undecided: &Owned) {
        if let Some(unseen) = &mut self.unseen {
            unseen.remove(node);
        }
        let before = self.held.remove(node).unwrap_or_default();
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

    pub fn admit(
        &mut self,
        node: &str,
        (change, eviction): (&ItemChange, &Eviction),
        max: MaxRemovals,
        having: impl Fn() -> usize,
        now: Timestamp,
    ) -> Admission {
        let key = (change.kind, change.key.clone());
        let is_open = self.unreadable_since.is_none() && !self.inherited.contains(&key);
        let count = self.by_key.entry(key.clone()).or_default();
        if let Some(used) = &mut count.approved {
            if now.duration_since(*used) > RENEWAL {
                *used = now;
                self.revision += 1;
            }
            return Admission::Passed(0);
        }
        if let Some(&(_, revision)) = count.passed.get(node) {
            return Admission::Passed(revision);
        }
        if is_open && count.has_room(change, max, having) {
            self.revision += 1;
            count.passed.insert(node.into(), (now, self.revision));
            return Admission::Passed(self.revision);
        }
        let is_first = count.tripped.is_none();
        count.tripped.get_or_insert(now);
        count.evictions.insert(eviction.clone());
        count.changes_value = change.after.is_some();
        self.revision += u64::from(is_first);
        self.hold(node, key);
        Admission::Held { is_first }
    }

    fn hold(&mut self, node: &str, key: Key) {
        let count = self.by_key.entry(key.clone()).or_default();
        count.held.insert(node.into());
        self.held.entry(node.into()).or_default().insert(key);
    }

    /// Returns the nodes that were held.
    pub fn approve(&mut self, key: &Key, now: Timestamp) -> BTreeSet<String> {
        let approved = Count {
            approved: Some(now),
            ..Count::default()
        };
        let before = self.by_key.insert(key.clone(), approved);
        self.held.retain(|_, keys| {
            keys.remove(key);
            !keys.is_empty()
        });
        self.inherited.remove(key);
        self.revision += 1;
        before.unwrap_or_default().held
    }

    /// Forgets what is past the window, and ends the holds whose cause is undone.
    pub fn expire(&mut self, now: Timestamp) {
        if self.unseen.as_ref().is_some_and(BTreeSet::is_empty) {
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
                count.passed.retain(|_, (time, _)| is_recent(time));
                count.inherited.take_if(|(_, time)| !is_recent(time));
            }
            if count.total() < total {
                count.base = None;
            }
            count.approved.take_if(|time| !is_recent(time));
            let matters = count.total() > 0 || count.tripped.is_some() || count.approved.is_some();
            changed |= !matters;
            matters
        });
        self.revision += u64::from(changed);
    }

    /// The brake has been switched off.
    pub fn clear(&mut self) {
        let revision = self.revision + u64::from(!self.by_key.is_empty());
        *self = Self {
            revision,
            ..Self::default()
        };
    }

    pub fn held_on(&self, node: &str) -> Owned {
        self.held.get(node).cloned().unwrap_or_default()
    }

    pub fn held_nodes(&self) -> Vec<String> {
        self.held.keys().cloned().collect()
    }

    pub fn tripped(&self) -> Vec<Tripped> {
        let tripped = |(key, count): (&Key, &Count)| {
            Some(Tripped {
                since: count.tripped?,
                key: key.clone(),
                nodes: count.held.len(),
                evictions: count.evictions.clone(),
                changes_value: count.changes_value,
            })
        };
        self.by_key.iter().filter_map(tripped).collect()
    }

    /// The nodes that keep a hold of an earlier leader's from ending.
    pub fn unseen(&self) -> Vec<String> {
        self.unseen.iter().flatten().cloned().collect()
    }

    pub fn approved(&self) -> Vec<String> {
        let approved = (self.by_key.iter()).filter(|(_, count)| count.approved.is_some());
        approved.map(|((_, key), _)| key.clone()).collect()
    }

    /// These are all the nodes, of which none has been through [`Self::review`] yet.
    pub fn expect(&mut self, nodes: Vec<String>) {
        self.unseen = (!self.inherited.is_empty()).then(|| nodes.into_iter().collect());
    }

    pub fn record(&self) -> Record {
        let stored = |((kind, key), count): (&Key, &Count)| {
            let times = count.passed.values().map(|&(time, _)| time);
            StoredCount {
                kind: kind.name().into(),
                key: key.clone(),
                count: count.total(),
                last: times.chain(count.inherited.map(|(_, time)| time)).max(),
                tripped: count.tripped,
                approved: count.approved,
            }
        };
        let mut keys: Vec<_> = self.by_key.iter().map(stored).collect();
        keys.sort_by_key(|it| (it.tripped.is_none(), std::cmp::Reverse(it.count)));
        keys.truncate(MAX_STORED_KEYS);
        Record {
            version: FORMAT,
            keys,
        }
    }

    /// Goes on from where the last leader stopped.
    pub fn resume(record: Record) -> Self {
        let mut counts = Self::default();
        for stored in record.keys {
            let Some(kind) = ItemKind::named(&stored.kind) else {
                continue;
            };
            let key = (kind, stored.key);
            (counts.inherited).extend(stored.tripped.map(|_| key.clone()));
            let count = Count {
                inherited: stored.last.map(|last| (stored.count, last)),
                tripped: stored.tripped,
                approved: stored.approved,
                ..Count::default()
            };
            counts.by_key.insert(key, count);
        }
        counts
    }

    /// In place of [`Self::resume`], if the record cannot be read.
    pub fn unreadable(now: Timestamp) -> Self {
        Self {
            unreadable_since: Some(now),
            ..Self::default()
        }
    }
}

/// The counts as they are stored. The names of the nodes would not fit.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Record {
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
