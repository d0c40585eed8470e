//! The cache of a kind whose objects go on counting after they have gone: NodeFeatureRules and
//! NodeFeatures.
//!
//! Deleting a CRD deletes its objects one by one, and a watch of the CRD may lag behind theirs. So an
//! object that goes stays in force until a fresh read, some seconds later, shows its CRD alive and
//! well. If the CRD went too, the object is *lost*, and nothing is removed from any Node.

mod crd;
mod history;

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

pub use self::history::Entry;
use self::history::{Crd, ObjectHistory};
use super::table::{Edit, Row, Table, WatchUpdate};
use crate::{
    master::key::ObjectKey,
    rules::{
        OutputHistory,
        holds::{Hold, HoldReason, HoldScope},
    },
    text::some_of,
};

pub trait RetainedRow: Row + Sized {
    const KIND: &str;
    const CRD: &str;

    /// `None` for an object that need not be retained.
    fn retained_uid(&self) -> Option<&str>;

    /// Stands for an object that only an earlier leader has read.
    fn unread(key: &ObjectKey, why: String) -> Self;

    /// The keys that this and earlier versions of the object could give, if that can be told.
    fn output_history(&self) -> OutputHistory {
        OutputHistory::new()
    }

    /// This row as the successor of one with that history, if that makes a difference.
    fn after(&self, _: &OutputHistory) -> Option<Self> {
        None
    }

    /// What an object that has not been read holds, beside every removal and what its row holds.
    fn unread_scope() -> Option<HoldScope> {
        None
    }
}

/// What a change came to.
pub struct Applied<V> {
    pub edits: Vec<Edit<V>>,
    pub holds_changed: bool,
}

pub struct Retained<V> {
    /// All that count, be they in the cluster or not. Only this module changes them.
    pub rows: Table<V>,
    /// Held while `rows` change, so that the two agree.
    known: Mutex<Known>,
    crd_wanted: Notify,
    /// Tells of changes to what [`Self::entries`] gives.
    pub changes: watch::Sender<()>,
}

#[derive(Default)]
struct Known {
    history: ObjectHistory,
    /// Why the kind cannot be listed, if it cannot.
    unlisted: Option<String>,
    /// As last read, or why it could not be.
    crd: Option<Result<Crd, String>>,
}

impl<V> Default for Retained<V> {
    fn default() -> Self {
        Self {
            rows: Table::default(),
            known: Mutex::default(),
            crd_wanted: Notify::new(),
            changes: watch::Sender::default(),
        }
    }
}

impl Known {
    /// Why objects may exist that the master cannot see. Without a CRD there are none.
    fn unlisted(&self) -> Option<&str> {
        (self.unlisted.as_deref()).filter(|_| self.crd != Some(Ok(Crd::Gone)))
    }

    fn holds<V: RetainedRow>(&self, settled: &BTreeSet<ObjectKey>) -> Vec<Hold> {
        let (kind, crd) = (V::KIND, V::CRD);
        let unlisted = self
            .unlisted()
            .map(|cause| format!("{kind}s cannot be listed: {cause}"));
        let missing = &self.history.unknown() - settled;
        let names = some_of(missing.iter());
        let missing = (!missing.is_empty()).then(|| {
            if self.history.lost().is_empty() {
                format!("{kind}s that an earlier master knew are missing ({names})")
            } else {
                format!(
                    "{kind}s that went with their CRD are missing ({names}); apply the CRD and them again, or run `nodemark admin approve {crd}`"
                )
            }
        });
        let mut holds = Vec::new();
        for (why, is_unread) in [(unlisted, false), (missing, self.history.has_unread())] {
            let scopes = [
                Some(HoldScope::Removals),
                V::unread_scope().filter(|_| is_unread),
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

impl<V: RetainedRow> Retained<V> {
    /// Takes in what the watch brings. An object that has gone is retained only if it `matters`.
    pub(super) fn apply(&self, change: WatchUpdate<V>, matters: impl Fn(&V) -> bool) -> Applied<V> {
        let applied = self.edit(|known| {
            let (rows, gone) = match change {
                WatchUpdate::Put(key, row) => (vec![(key, row)], Vec::new()),
                WatchUpdate::Delete(key) => (Vec::new(), vec![key]),
                WatchUpdate::Replace(rows) => {
                    known.unlisted = None;
                    let listed: BTreeSet<_> = rows.iter().map(|(key, _)| key).collect();
                    let mut gone = self.rows.keys();
                    gone.retain(|key| !listed.contains(key));
                    (rows, gone)
                }
                WatchUpdate::Unlisted(cause) => {
                    known.unlisted = Some(cause);
                    // If the CRD has gone, so have they, though the watch may have missed it.
                    (Vec::new(), self.rows.keys())
                }
            };
            let mut edits = Vec::new();
            for (key, row) in rows {
                match row.retained_uid() {
                    Some(uid) => known.history.mark_present(&key, uid),
                    None => known.history.forget(&key),
                }
                let history = self.rows.get(&key).map(|before| before.output_history());
                let row = history.and_then(|it| row.after(&it)).unwrap_or(row);
                edits.push((key, Some(row)));
            }
            for key in gone {
                let is_remembered = known.history.mark_absent(&key, Instant::now());
                let is_unread = known.history.is_unread(&key);
                let stays = self.rows.get(&key).is_some_and(|row| matters(&row));
                // What cannot be listed is not known to have gone.
                if known.unlisted.is_none() && !is_unread && !(is_remembered && stays) {
                    known.history.forget(&key);
                    edits.push((key, None));
                }
            }
            edits
        });
        self.crd_wanted.notify_one();
        applied
    }

    /// Takes up what the last leader knew.
    pub fn resume(&self, stored: BTreeMap<ObjectKey, (Entry, OutputHistory)>) -> Applied<V> {
        let mut given_up = self.awaiting_approval();
        given_up.retain(|key| !stored.contains_key(key));
        let applied = self.edit(|known| {
            given_up = &given_up & &known.history.absent();
            for key in &given_up {
                known.history.forget(key);
            }
            let mut edits: Vec<_> = given_up.into_iter().map(|key| (key, None)).collect();
            for (key, (entry, history)) in stored {
                let row = if known.history.resume(&key, entry, Instant::now()) {
                    let row = V::unread(&key, format!("{} {key} is missing", V::KIND));
                    Some(row.after(&history).unwrap_or(row))
                } else {
                    let row = self.rows.get(&key).filter(|_| !history.is_empty());
                    row.and_then(|row| row.after(&history))
                };
                edits.extend(row.map(|row| (key, Some(row))));
            }
            edits
        });
        self.crd_wanted.notify_one();
        applied
    }

    /// Counts as deleted, at once, each of `keys` that the cluster no longer has.
    pub fn give_up(&self, keys: &BTreeSet<ObjectKey>) -> Applied<V> {
        self.edit(|known| {
            let gone = &known.history.absent() & keys;
            for key in &gone {
                known.history.forget(key);
            }
            gone.into_iter().map(|key| (key, None)).collect()
        })
    }

    fn edit(&self, edit: impl FnOnce(&mut Known) -> Vec<(ObjectKey, Option<V>)>) -> Applied<V> {
        let mut known = self.known.lock();
        let before = known.holds::<V>(&BTreeSet::new());
        let edits = self.rows.edit(edit(&mut known));
        self.changes.send_replace(());
        Applied {
            edits,
            holds_changed: before != known.holds::<V>(&BTreeSet::new()),
        }
    }

    /// The holds on every node, and what `read` makes of the rows at the same moment. The objects
    /// in `settled` count as known.
    pub fn holds_with<T>(
        &self,
        settled: &BTreeSet<ObjectKey>,
        read: impl FnOnce(&Table<V>) -> T,
    ) -> (Vec<Hold>, T) {
        let known = self.known.lock();
        (known.holds::<V>(settled), read(&self.rows))
    }

    pub fn holds(&self) -> Vec<Hold> {
        self.holds_with(&BTreeSet::new(), |_| ()).0
    }

    /// The objects that have been deleted, and whose grace will end by itself.
    pub fn being_deleted(&self) -> BTreeSet<ObjectKey> {
        let known = self.known.lock();
        if known.unlisted.is_some() || matches!(known.crd, Some(Err(_))) {
            return BTreeSet::new();
        }
        known.history.being_deleted()
    }

    /// The objects that go on counting until they are back, or an admin gives them up.
    pub fn awaiting_approval(&self) -> BTreeSet<ObjectKey> {
        let being_deleted = self.being_deleted();
        &self.known.lock().history.absent() - &being_deleted
    }

    /// Why deleted objects cannot be told from lost ones, if they cannot.
    pub fn trouble(&self) -> Option<String> {
        let cause = self.known.lock().crd.clone()?.err()?;
        Some(format!(
            "{}s that are deleted stay in force, since their CRD cannot be read; apply deploy/rbac, or run `nodemark admin approve {}`: {cause}",
            V::KIND,
            V::CRD
        ))
    }

    /// What the next leader must know.
    pub fn entries(&self) -> BTreeMap<ObjectKey, (Entry, OutputHistory)> {
        let known = self.known.lock();
        let with_history = |(key, entry): (&ObjectKey, &Entry)| {
            let history = self.rows.get(key).map(|row| row.output_history());
            (key.clone(), (entry.clone(), history.unwrap_or_default()))
        };
        known.history.entries().map(with_history).collect()
    }
}
