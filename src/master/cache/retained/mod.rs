//! The cache of a kind whose objects stay in force for a while after they are gone:
//! NodeFeatureRules and NodeFeatures.
//!
//! Deleting a CRD deletes its objects one by one, and a watch of the CRD may lag behind theirs. So
//! a deleted object stays in force until a fresh read, some seconds later, shows that its CRD still
//! exists. Meanwhile it only keeps what it gave. If the CRD went too, the object is *lost*, and nothing
//! is removed from any Node.

mod crd;
mod history;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

pub use self::history::ObjectRecord;
use self::history::{CrdState, ObjectHistory};
use super::table::{ObjectTable, Row, RowChange, WatchUpdate};
use crate::{
    master::key::ObjectKey,
    rules::{
        OutputHistory,
        holds::{Hold, HoldReason, HoldScope},
    },
    text::some_of,
};

/// A row of a [`RetainedTable`].
pub trait RetainedRow: Row + Sized {
    const KIND: &str;
    const CRD: &str;

    /// The object's UID; `None` if the object need not be retained.
    fn retained_uid(&self) -> Option<&str>;

    /// A row in place of an object that only an earlier leader has read. `why` is the reason for
    /// its holds.
    fn placeholder(key: &ObjectKey, why: String) -> Self;

    /// The keys that this and earlier versions of the object could give, if that can be told.
    fn output_history(&self) -> OutputHistory {
        OutputHistory::new()
    }

    /// This row with the output history of its earlier versions; `None` if the kind keeps no
    /// history.
    fn with_history(&self, _: &OutputHistory) -> Option<Self> {
        None
    }

    /// The scope of an extra hold that applies while this kind has a placeholder. All removals are
    /// held in any case.
    fn placeholder_scope() -> Option<HoldScope> {
        None
    }
}

/// The effect of one change on a [`RetainedTable`].
pub struct RetainedChange<V> {
    pub edits: Vec<RowChange<V>>,
    pub holds_changed: bool,
}

/// Some rows of a [`RetainedTable`] at one moment.
pub struct RetainedRows<V> {
    pub rows: Vec<Arc<V>>,
    /// The keys of those that have been deleted, and are not known to have gone with their CRD.
    pub deleted: BTreeSet<ObjectKey>,
}

/// A table whose rows outlive their objects, until it is known why those went.
pub struct RetainedTable<V> {
    /// All objects that are in force, in the cluster or not. Only this module changes them.
    pub rows: ObjectTable<V>,
    /// Locked while `rows` change, so that the two agree.
    state: Mutex<RetainedState>,
    crd_read_requested: Notify,
    /// Signals each change to what [`Self::records`] returns.
    pub changes: watch::Sender<()>,
}

#[derive(Default)]
struct RetainedState {
    history: ObjectHistory,
    /// Why the kind cannot be listed, if it cannot.
    list_error: Option<String>,
    /// The CRD as it was last read, or why that failed.
    crd: Option<Result<CrdState, String>>,
}

impl<V> Default for RetainedTable<V> {
    fn default() -> Self {
        Self {
            rows: ObjectTable::default(),
            state: Mutex::default(),
            crd_read_requested: Notify::new(),
            changes: watch::Sender::default(),
        }
    }
}

impl RetainedState {
    /// Why objects may exist that the master cannot see. Without a CRD there are none.
    fn why_unknown(&self) -> Option<&str> {
        (self.list_error.as_deref()).filter(|_| self.crd != Some(Ok(CrdState::Gone)))
    }

    fn holds<V: RetainedRow>(&self, assumed_known: &BTreeSet<ObjectKey>) -> Vec<Hold> {
        let (kind, crd) = (V::KIND, V::CRD);
        let unlisted = self
            .why_unknown()
            .map(|cause| format!("{kind}s cannot be listed: {cause}"));
        let missing = &self.history.unknown() - assumed_known;
        let names = some_of(missing.iter());
        let missing = (!missing.is_empty()).then(|| {
            if self.history.lost().is_empty() {
                format!("{kind}s that an earlier master knew are missing ({names})")
            } else {
                format!(
                    "{kind}s that went with their CRD are missing ({names}); apply the CRD and these objects again, or run `nodemark admin approve {crd}`"
                )
            }
        });
        let mut holds = Vec::new();
        for (why, is_placeholder) in [(unlisted, false), (missing, self.history.has_placeholder())]
        {
            let scopes = [
                Some(HoldScope::Removals),
                V::placeholder_scope().filter(|_| is_placeholder),
            ];
            holds.extend(scopes.into_iter().filter_map(|scope| {
                Some(Hold {
                    scope: scope?,
                    reason: HoldReason::UnknownObjects(why.clone()?),
                })
            }));
        }
        holds
    }
}

impl<V: RetainedRow> RetainedTable<V> {
    /// Applies an update from the watch. A deleted object is retained only if `should_retain` says
    /// so.
    pub fn apply(
        &self,
        change: WatchUpdate<V>,
        should_retain: impl Fn(&V) -> bool,
    ) -> RetainedChange<V> {
        let mut returned = BTreeSet::new();
        let mut applied = self.edit(|state| {
            let (rows, gone) = match change {
                WatchUpdate::Put(key, row) => (vec![(key, row)], Vec::new()),
                WatchUpdate::Delete(key) => (Vec::new(), vec![key]),
                WatchUpdate::Replace(rows) => {
                    state.list_error = None;
                    let listed: BTreeSet<_> = rows.iter().map(|(key, _)| key).collect();
                    let mut gone = self.rows.keys();
                    gone.retain(|key| !listed.contains(key));
                    (rows, gone)
                }
                WatchUpdate::Unlisted(cause) => {
                    state.list_error = Some(cause);
                    // Treat all as absent: if the CRD is gone, so are they, though the watch may
                    // have missed that.
                    (Vec::new(), self.rows.keys())
                }
            };
            let mut edits = Vec::new();
            for (key, row) in rows {
                returned.extend(state.history.is_deleted(&key).then(|| key.clone()));
                match row.retained_uid() {
                    Some(uid) => state.history.mark_present(&key, uid),
                    None => state.history.forget(&key),
                }
                let history = self.rows.get(&key).map(|before| before.output_history());
                let row = history.and_then(|it| row.with_history(&it)).unwrap_or(row);
                edits.push((key, Some(row)));
            }
            // While the kind cannot be listed, no object is known to be deleted.
            let is_confirmed = state.list_error.is_none();
            for key in gone {
                let is_tracked = state
                    .history
                    .mark_absent(&key, is_confirmed, Instant::now());
                let is_placeholder = state.history.is_placeholder(&key);
                let stays = self.rows.get(&key).is_some_and(|row| should_retain(&row));
                if is_confirmed && !is_placeholder && !(is_tracked && stays) {
                    state.history.forget(&key);
                    edits.push((key, None));
                }
            }
            edits
        });
        // After a restore of etcd, an object can be back with no change to its row.
        for edit in &applied.edits {
            returned.remove(&edit.key);
        }
        applied.holds_changed |= !returned.is_empty();
        self.crd_read_requested.notify_one();
        applied
    }

    /// Replaces those of `rows` that are still in force, and keeps their output history.
    pub fn replace(&self, rows: Vec<(ObjectKey, V)>) -> RetainedChange<V> {
        let with_history = |(key, row): (ObjectKey, V)| {
            let history = self.rows.get(&key)?.output_history();
            Some((key, Some(row.with_history(&history).unwrap_or(row))))
        };
        self.edit(|_| rows.into_iter().filter_map(with_history).collect())
    }

    /// Restores the last leader's records. A lost object that they leave out was approved under
    /// that leader, and is dropped.
    pub fn restore(
        &self,
        stored: BTreeMap<ObjectKey, (ObjectRecord, OutputHistory)>,
    ) -> RetainedChange<V> {
        let mut approved = self.awaiting_approval();
        approved.retain(|key| !stored.contains_key(key));
        let applied = self.edit(|state| {
            approved = &approved & &state.history.absent();
            for key in &approved {
                state.history.forget(key);
            }
            let mut edits: Vec<_> = approved.into_iter().map(|key| (key, None)).collect();
            for (key, (entry, history)) in stored {
                let row = if state.history.restore(&key, entry, Instant::now()) {
                    let row = V::placeholder(&key, format!("{} {key} is missing", V::KIND));
                    Some(row.with_history(&history).unwrap_or(row))
                } else {
                    let row = self.rows.get(&key).filter(|_| !history.is_empty());
                    row.and_then(|row| row.with_history(&history))
                };
                edits.extend(row.map(|row| (key, Some(row))));
            }
            edits
        });
        self.crd_read_requested.notify_one();
        applied
    }

    /// Marks as deleted, with no grace period, each of `keys` that the cluster no longer has.
    pub fn mark_deleted(&self, keys: &BTreeSet<ObjectKey>) -> RetainedChange<V> {
        self.edit(|state| {
            let gone = &state.history.absent() & keys;
            for key in &gone {
                state.history.forget(key);
            }
            gone.into_iter().map(|key| (key, None)).collect()
        })
    }

    fn edit(
        &self,
        edit: impl FnOnce(&mut RetainedState) -> Vec<(ObjectKey, Option<V>)>,
    ) -> RetainedChange<V> {
        let mut state = self.state.lock();
        let before = state.holds::<V>(&BTreeSet::new());
        let edits = self.rows.edit(edit(&mut state));
        self.changes.send_replace(());
        RetainedChange {
            edits,
            holds_changed: before != state.holds::<V>(&BTreeSet::new()),
        }
    }

    /// Returns all rows, and the holds that apply to every node at the same moment. An object in
    /// `assumed_known` causes no hold, and does not count as deleted.
    pub fn snapshot(&self, assumed_known: &BTreeSet<ObjectKey>) -> (RetainedRows<V>, Vec<Hold>) {
        let state = self.state.lock();
        let mut deleted = &state.history.absent() - assumed_known;
        deleted.retain(|key| state.history.is_deleted(key));
        let rows = self.rows.values();
        (
            RetainedRows { rows, deleted },
            state.holds::<V>(assumed_known),
        )
    }

    /// The rows that describe `node`.
    pub fn for_node(&self, node: &str) -> RetainedRows<V> {
        let state = self.state.lock();
        let (mut deleted, rows): (BTreeSet<_>, _) = self.rows.for_node(node).into_iter().unzip();
        deleted.retain(|key| state.history.is_deleted(key));
        RetainedRows { rows, deleted }
    }

    /// The holds that apply to every node, because objects are missing or cannot be listed.
    pub fn holds(&self) -> Vec<Hold> {
        self.state.lock().holds::<V>(&BTreeSet::new())
    }

    /// The objects that have been deleted, and whose grace period will end by itself.
    pub fn being_deleted(&self) -> BTreeSet<ObjectKey> {
        let state = self.state.lock();
        if state.list_error.is_some() || matches!(state.crd, Some(Err(_))) {
            return BTreeSet::new();
        }
        state.history.being_deleted()
    }

    /// The absent objects that stay in force until they are back, or until an admin runs `approve`.
    pub fn awaiting_approval(&self) -> BTreeSet<ObjectKey> {
        let being_deleted = self.being_deleted();
        &self.state.lock().history.absent() - &being_deleted
    }

    /// A warning if the CRD cannot be read, since deleted objects then cannot be told from lost
    /// ones.
    pub fn warning(&self) -> Option<String> {
        let cause = self.state.lock().crd.clone()?.err()?;
        Some(format!(
            "{}s that are deleted keep what they gave, and new nodes that they would label keep the startup taint, since their CRD cannot be read; apply deploy/rbac, or run `nodemark admin approve {}`: {cause}",
            V::KIND,
            V::CRD
        ))
    }

    /// The records to store for the next leader.
    pub fn records(&self) -> BTreeMap<ObjectKey, (ObjectRecord, OutputHistory)> {
        let state = self.state.lock();
        let with_history = |(key, entry): (&ObjectKey, &ObjectRecord)| {
            let history = self.rows.get(key).map(|row| row.output_history());
            (key.clone(), (entry.clone(), history.unwrap_or_default()))
        };
        state.history.records().map(with_history).collect()
    }
}
