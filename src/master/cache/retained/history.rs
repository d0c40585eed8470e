//! Which objects of one kind there have been, and what has become of each. Pure: time is an argument.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::master::key::ObjectKey;

/// How long a deleted object goes on counting, so that deleting it and making it again changes nothing.
const GRACE: Duration = Duration::from_secs(10);

/// What a later leader must know of an object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub uid: String,
    /// The UID of the CRD that it was made under, once that is known.
    pub crd: Option<String>,
    /// It went with its CRD.
    pub lost: bool,
}

#[derive(Debug)]
struct Absent {
    entry: Entry,
    since: Instant,
    /// Only an earlier leader has read it.
    is_unread: bool,
}

/// The objects' CRD, as the API server has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Crd {
    Sound {
        uid: String,
    },
    /// Or being deleted.
    Gone,
}

#[derive(Debug, Default)]
pub struct ObjectHistory {
    present: BTreeMap<ObjectKey, Entry>,
    absent: BTreeMap<ObjectKey, Absent>,
}

impl ObjectHistory {
    pub fn mark_present(&mut self, key: &ObjectKey, uid: &str) {
        let absent = self.absent.remove(key).map(|absent| absent.entry);
        let same = (self.present.remove(key).or(absent)).filter(|entry| entry.uid == uid);
        let entry = Entry {
            uid: uid.into(),
            crd: same.and_then(|entry| entry.crd),
            lost: false,
        };
        self.present.insert(key.clone(), entry);
    }

    /// Returns whether the object is remembered.
    pub fn mark_absent(&mut self, key: &ObjectKey, now: Instant) -> bool {
        if let Some(entry) = self.present.remove(key) {
            let absent = Absent {
                entry,
                since: now,
                is_unread: false,
            };
            self.absent.insert(key.clone(), absent);
        }
        self.absent.contains_key(key)
    }

    pub fn forget(&mut self, key: &ObjectKey) {
        self.present.remove(key);
        self.absent.remove(key);
    }

    /// Whether a look at the CRD would tell anything.
    pub fn needs_crd(&self) -> bool {
        self.next_deadline().is_some() || self.present.values().any(|entry| entry.crd.is_none())
    }

    /// When the first grace ends.
    pub fn next_deadline(&self) -> Option<Instant> {
        let undecided = self.absent.values().filter(|absent| !absent.entry.lost);
        undecided.map(|absent| absent.since + GRACE).min()
    }

    /// `crd` was asked for at `asked`, so it says nothing of an object that went later. Returns the
    /// objects that were simply deleted, of which there are none unless the kind `is_listed`.
    pub fn judge(&mut self, crd: &Crd, asked: Instant, is_listed: bool) -> Vec<ObjectKey> {
        let sound = match crd {
            Crd::Sound { uid } => Some(uid),
            Crd::Gone => None,
        };
        for entry in self.present.values_mut().filter(|it| it.crd.is_none()) {
            entry.crd = sound.cloned();
        }
        let mut deleted = Vec::new();
        for (key, Absent { entry, since, .. }) in &mut self.absent {
            let is_own = |uid| entry.crd.as_ref().is_none_or(|own| own == uid);
            entry.lost |= *since <= asked && !sound.is_some_and(is_own);
            if !entry.lost && is_listed && *since + GRACE <= asked {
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
        self.select(|absent| absent.entry.lost)
    }

    /// Those that have gone and still count, though nothing says that they went with their CRD.
    pub fn being_deleted(&self) -> BTreeSet<ObjectKey> {
        self.select(|absent| !absent.entry.lost)
    }

    /// Those whose output may be on the Nodes, and is not known to be either wanted or unwanted.
    pub fn unknown(&self) -> BTreeSet<ObjectKey> {
        self.select(|absent| absent.entry.lost || absent.is_unread)
    }

    pub fn is_unread(&self, key: &ObjectKey) -> bool {
        self.absent.get(key).is_some_and(|absent| absent.is_unread)
    }

    pub fn has_unread(&self) -> bool {
        self.absent.values().any(|absent| absent.is_unread)
    }

    fn select(&self, test: impl Fn(&Absent) -> bool) -> BTreeSet<ObjectKey> {
        let found = self.absent.iter().filter(|(_, absent)| test(absent));
        found.map(|(key, _)| key.clone()).collect()
    }

    pub fn entries(&self) -> impl Iterator<Item = (&ObjectKey, &Entry)> {
        let absent = self.absent.iter().map(|(key, absent)| (key, &absent.entry));
        self.present.iter().chain(absent)
    }

    /// Takes up what the last leader knew of one object. Returns whether this master has not read it.
    pub fn resume(&mut self, key: &ObjectKey, stored: Entry, now: Instant) -> bool {
        let absent = self.absent.get_mut(key).map(|absent| &mut absent.entry);
        if let Some(entry) = self.present.get_mut(key).or(absent) {
            if entry.uid == stored.uid && stored.crd.is_some() {
                entry.crd = stored.crd;
            }
            return false;
        }
        let absent = Absent {
            entry: stored,
            since: now,
            is_unread: true,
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

    fn sound(uid: &str) -> Crd {
        Crd::Sound { uid: uid.into() }
    }

    /// One object went at `gone`: under a running master, and before a new one started.
    fn histories(gone: Instant) -> [ObjectHistory; 2] {
        let (mut running, mut restarted) = (ObjectHistory::default(), ObjectHistory::default());
        running.mark_present(&key(), "1");
        running.judge(&sound("first"), gone, true);
        assert!(!running.needs_crd());
        for (key, entry) in running.entries() {
            assert!(restarted.resume(key, entry.clone(), gone));
        }
        running.mark_absent(&key(), gone);
        assert_eq!((running.unknown().len(), restarted.unknown().len()), (0, 1));
        [running, restarted]
    }

    #[test]
    fn an_object_is_deleted_only_if_its_own_crd_has_outlived_it_and_can_be_listed() {
        let gone = Instant::now();
        for (crd, is_listed, is_deleted, is_lost) in [
            (sound("first"), true, true, false),
            (sound("first"), false, false, false),
            (sound("second"), true, false, true),
            (Crd::Gone, false, false, true),
        ] {
            for mut history in histories(gone) {
                let deleted = history.judge(&crd, gone + GRACE, is_listed);
                assert_eq!(
                    (deleted.len() == 1, history.lost().len() == 1),
                    (is_deleted, is_lost)
                );
                assert_eq!(history.absent().is_empty(), is_deleted);
            }
        }
    }

    #[test]
    fn a_deleted_object_counts_until_its_grace_ends_and_for_good_if_it_comes_back() {
        let gone = Instant::now();
        for mut history in histories(gone) {
            assert!(
                history
                    .judge(&sound("first"), gone + GRACE / 2, true)
                    .is_empty()
            );
            assert_eq!(history.next_deadline(), Some(gone + GRACE));
            history.mark_present(&key(), "2");
            assert!(
                history
                    .judge(&sound("first"), gone + GRACE, true)
                    .is_empty()
            );
            assert!(history.absent().is_empty());
        }
    }

    #[test]
    fn a_look_at_the_crd_says_nothing_of_an_object_that_went_after_it() {
        let asked = Instant::now();
        for mut history in histories(asked + Duration::from_secs(1)) {
            history.judge(&Crd::Gone, asked, true);
            assert!(history.lost().is_empty() && history.needs_crd());
        }
    }

    #[test]
    fn a_lost_object_stays_lost_under_a_new_crd_until_it_is_back() {
        let gone = Instant::now();
        for mut history in histories(gone) {
            history.judge(&Crd::Gone, gone, false);
            assert!(
                history
                    .judge(&sound("first"), gone + GRACE, true)
                    .is_empty()
            );
            assert_eq!(history.unknown().len(), 1);
            history.mark_present(&key(), "2");
            assert!(history.unknown().is_empty());
        }
    }
}
