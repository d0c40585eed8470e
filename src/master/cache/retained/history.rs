//! Tracks which objects of one kind exist, and whether each that is gone was deleted or went with
//! its CRD. It does no I/O, and takes the time as an argument.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::master::key::ObjectKey;

/// How long a deleted object stays in force, so that deleting and recreating it changes no Node.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// What is stored about an object for the next leader.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectRecord {
    pub uid: String,
    /// The UID of the CRD that it was made under, once that is known.
    pub crd: Option<String>,
    /// The object was deleted along with its CRD.
    pub lost: bool,
}

/// An object that the cluster no longer has, and that is still in force.
#[derive(Debug)]
struct AbsentObject {
    record: ObjectRecord,
    since: Instant,
    /// Only an earlier leader has read the object, so this one has a placeholder for its content.
    is_placeholder: bool,
    /// A watch or a list has shown that it is gone. Otherwise its kind only cannot be listed.
    is_confirmed: bool,
}

/// The objects' CRD, as the API server has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CrdState {
    Present {
        uid: String,
    },
    /// The CRD does not exist, or is being deleted.
    Gone,
}

/// The objects of one kind that are in force, whether the cluster still has them or not.
#[derive(Debug, Default)]
pub struct ObjectHistory {
    present: BTreeMap<ObjectKey, ObjectRecord>,
    absent: BTreeMap<ObjectKey, AbsentObject>,
}

impl ObjectHistory {
    pub fn mark_present(&mut self, key: &ObjectKey, uid: &str) {
        let absent = self.absent.remove(key).map(|absent| absent.record);
        let same = (self.present.remove(key).or(absent)).filter(|record| record.uid == uid);
        let record = ObjectRecord {
            uid: uid.into(),
            crd: same.and_then(|record| record.crd),
            lost: false,
        };
        self.present.insert(key.clone(), record);
    }

    /// Notes that the cluster no longer has the object. Returns whether the history tracks it.
    pub fn mark_absent(&mut self, key: &ObjectKey, is_confirmed: bool, now: Instant) -> bool {
        if let Some(record) = self.present.remove(key) {
            let absent = AbsentObject {
                record,
                since: now,
                is_placeholder: false,
                is_confirmed,
            };
            self.absent.insert(key.clone(), absent);
        }
        let Some(absent) = self.absent.get_mut(key) else {
            return false;
        };
        absent.is_confirmed |= is_confirmed;
        true
    }

    pub fn forget(&mut self, key: &ObjectKey) {
        self.present.remove(key);
        self.absent.remove(key);
    }

    /// Whether reading the CRD could decide anything.
    pub fn needs_crd(&self) -> bool {
        self.next_deadline().is_some() || self.present.values().any(|record| record.crd.is_none())
    }

    /// When the earliest grace period ends.
    pub fn next_deadline(&self) -> Option<Instant> {
        let undecided = self.absent.values().filter(|absent| !absent.record.lost);
        undecided.map(|absent| absent.since + GRACE_PERIOD).min()
    }

    /// Applies a read of the CRD: an absent object is lost if its own CRD is gone or was replaced.
    /// The read began at `read_at`, so it says nothing of an object that went later. Returns the
    /// objects that were simply deleted, which can be told only while the kind `is_listed`.
    pub fn apply_crd_state(
        &mut self,
        crd: &CrdState,
        read_at: Instant,
        is_listed: bool,
    ) -> Vec<ObjectKey> {
        let live_crd = match crd {
            CrdState::Present { uid } => Some(uid),
            CrdState::Gone => None,
        };
        for record in self.present.values_mut().filter(|it| it.crd.is_none()) {
            record.crd = live_crd.cloned();
        }
        let mut deleted = Vec::new();
        for (key, AbsentObject { record, since, .. }) in &mut self.absent {
            let is_own = |uid| record.crd.as_ref().is_none_or(|own| own == uid);
            record.lost |= *since <= read_at && !live_crd.is_some_and(is_own);
            if !record.lost && is_listed && *since + GRACE_PERIOD <= read_at {
                deleted.push(key.clone());
            }
        }
        for key in &deleted {
            self.forget(key);
        }
        deleted
    }

    pub fn absent(&self) -> BTreeSet<ObjectKey> {
        self.select(|_| true)
    }

    pub fn lost(&self) -> BTreeSet<ObjectKey> {
        self.select(|absent| absent.record.lost)
    }

    /// The absent objects that are not known to have gone with their CRD.
    pub fn being_deleted(&self) -> BTreeSet<ObjectKey> {
        self.select(|absent| !absent.record.lost)
    }

    /// Whether the object is one of [`Self::being_deleted`], and a watch or a list has shown that it is gone. An
    /// object that is absent only because its kind cannot be listed may still exist.
    pub fn is_deleted(&self, key: &ObjectKey) -> bool {
        let absent = self.absent.get(key);
        absent.is_some_and(|absent| absent.is_confirmed && !absent.record.lost)
    }

    /// The objects whose output may still be on the Nodes, and for which the master cannot tell
    /// whether it should stay.
    pub fn unknown(&self) -> BTreeSet<ObjectKey> {
        self.select(|absent| absent.record.lost || absent.is_placeholder)
    }

    pub fn is_placeholder(&self, key: &ObjectKey) -> bool {
        self.absent
            .get(key)
            .is_some_and(|absent| absent.is_placeholder)
    }

    pub fn has_placeholder(&self) -> bool {
        self.absent.values().any(|absent| absent.is_placeholder)
    }

    fn select(&self, test: impl Fn(&AbsentObject) -> bool) -> BTreeSet<ObjectKey> {
        let found = self.absent.iter().filter(|(_, absent)| test(absent));
        found.map(|(key, _)| key.clone()).collect()
    }

    pub fn records(&self) -> impl Iterator<Item = (&ObjectKey, &ObjectRecord)> {
        let absent = self
            .absent
            .iter()
            .map(|(key, absent)| (key, &absent.record));
        self.present.iter().chain(absent)
    }

    /// Restores the last leader's record of one object. Returns true if this master has never read
    /// the object, and so needs a placeholder for it.
    pub fn restore(&mut self, key: &ObjectKey, stored: ObjectRecord, now: Instant) -> bool {
        let absent = self.absent.get_mut(key).map(|absent| &mut absent.record);
        if let Some(record) = self.present.get_mut(key).or(absent) {
            if record.uid == stored.uid && stored.crd.is_some() {
                record.crd = stored.crd;
            }
            return false;
        }
        let absent = AbsentObject {
            record: stored,
            since: now,
            is_placeholder: true,
            is_confirmed: false,
        };
        self.absent.insert(key.clone(), absent);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key() -> ObjectKey {
        "gpu".into()
    }

    fn live_crd(uid: &str) -> CrdState {
        CrdState::Present { uid: uid.into() }
    }

    /// Two histories of an object that went at `gone`: that of a running master, and that of one
    /// which started afterwards.
    fn histories(gone: Instant) -> [ObjectHistory; 2] {
        let (mut running, mut restarted) = (ObjectHistory::default(), ObjectHistory::default());
        running.mark_present(&key(), "1");
        running.apply_crd_state(&live_crd("first"), gone, true);
        assert!(!running.needs_crd());
        for (key, record) in running.records() {
            assert!(restarted.restore(key, record.clone(), gone));
        }
        running.mark_absent(&key(), true, gone);
        assert_eq!((running.unknown().len(), restarted.unknown().len()), (0, 1));
        [running, restarted]
    }

    #[test]
    fn an_object_is_deleted_only_if_its_own_crd_has_outlived_it_and_can_be_listed() {
        let gone = Instant::now();
        for (crd, is_listed, is_deleted, is_lost) in [
            (live_crd("first"), true, true, false),
            (live_crd("first"), false, false, false),
            (live_crd("second"), true, false, true),
            (CrdState::Gone, false, false, true),
        ] {
            for mut history in histories(gone) {
                let deleted = history.apply_crd_state(&crd, gone + GRACE_PERIOD, is_listed);
                assert_eq!(
                    (deleted.len() == 1, history.lost().len() == 1),
                    (is_deleted, is_lost)
                );
                assert_eq!(history.absent().is_empty(), is_deleted);
            }
        }
    }

    #[test]
    fn a_deleted_object_stays_in_force_if_it_comes_back_within_its_grace_period() {
        let gone = Instant::now();
        for mut history in histories(gone) {
            assert!(
                history
                    .apply_crd_state(&live_crd("first"), gone + GRACE_PERIOD / 2, true)
                    .is_empty()
            );
            assert_eq!(history.next_deadline(), Some(gone + GRACE_PERIOD));
            history.mark_present(&key(), "2");
            assert!(
                history
                    .apply_crd_state(&live_crd("first"), gone + GRACE_PERIOD, true)
                    .is_empty()
            );
            assert!(history.absent().is_empty());
        }
    }

    #[test]
    fn a_list_that_fails_neither_shows_a_deletion_nor_undoes_one() {
        let mut history = ObjectHistory::default();
        history.mark_present(&key(), "1");
        let is_deleted = [false, true, false].map(|is_confirmed| {
            history.mark_absent(&key(), is_confirmed, Instant::now());
            history.is_deleted(&key())
        });
        assert_eq!(is_deleted, [false, true, true]);
    }

    #[test]
    fn a_read_of_the_crd_says_nothing_of_an_object_that_went_after_it() {
        let read_at = Instant::now();
        for mut history in histories(read_at + Duration::from_secs(1)) {
            history.apply_crd_state(&CrdState::Gone, read_at, true);
            assert!(history.lost().is_empty() && history.needs_crd());
        }
    }

    #[test]
    fn a_lost_object_stays_lost_under_a_new_crd_until_it_is_back() {
        let gone = Instant::now();
        for mut history in histories(gone) {
            history.apply_crd_state(&CrdState::Gone, gone, false);
            assert!(
                history
                    .apply_crd_state(&live_crd("first"), gone + GRACE_PERIOD, true)
                    .is_empty()
            );
            assert_eq!(history.unknown().len(), 1);
            history.mark_present(&key(), "2");
            assert!(history.unknown().is_empty());
        }
    }
}
