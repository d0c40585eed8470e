//! Faults: hardware errors that keep a device out of service until something clears them.
//!
//! A provider decides which events are faults, and what clears them. This module holds the records,
//! which are pure, their [`mod@file`], and the [`cache`] that keeps a worker in step with that file.

pub mod cache;
pub mod file;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// Further causes are not recorded for a device that has this many.
const MAX_FAULTS_PER_DEVICE: usize = 32;
/// A repeat that comes sooner is not recorded, so that a storm costs one write in this time.
const REPEAT_PRECISION: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredFaults", into = "StoredFaults")]
pub struct Faults {
    /// One for each device and cause, in that order.
    pub faults: Vec<Fault>,
    /// When `gpu clear` last named each GPU, by its UUID and by its PCI address. An entry stays
    /// until NVML has looked for its GPU again.
    pub cleared: BTreeMap<String, Timestamp>,
}

/// In the file, failed checks have a list of their own. A reader that knows only `faults` would take
/// them for Xids.
#[derive(Serialize, Deserialize)]
struct StoredFaults {
    faults: Vec<Fault>,
    #[serde(default)]
    checks: Vec<Fault>,
    #[serde(default)]
    cleared: BTreeMap<String, Timestamp>,
}

impl From<StoredFaults> for Faults {
    fn from(stored: StoredFaults) -> Self {
        let mut faults = [stored.faults, stored.checks].concat();
        faults.sort_by(|a, b| a.key().cmp(&b.key()));
        Self {
            faults,
            cleared: stored.cleared,
        }
    }
}

impl From<Faults> for StoredFaults {
    fn from(Faults { faults, cleared }: Faults) -> Self {
        let (checks, faults) = faults.into_iter().partition(|it| it.check.is_some());
        Self {
            faults,
            checks,
            cleared,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fault {
    /// The whole piece of hardware, such as a GPU by its UUID.
    #[serde(rename = "gpu")]
    pub parent: String,
    /// The same again, or one of its partitions.
    pub device: String,
    /// The name of the check that has failed. `None` for an event from the driver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
    /// The vendor's number for the error, or the number of the link that it is about.
    #[serde(rename = "xid")]
    pub code: Option<u64>,
    pub boot_id: Option<String>,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    /// The driver has asked for a reset since the fault began.
    #[serde(default)]
    pub reset_requested: bool,
    /// A reboot does not end it.
    #[serde(default)]
    pub persistent: bool,
}

impl Fault {
    /// A fault of the whole of `device` that begins `at` that time, as yet without a cause.
    pub fn new(device: &str, boot_id: Option<&str>, at: Timestamp) -> Self {
        Self {
            parent: device.into(),
            device: device.into(),
            check: None,
            code: None,
            boot_id: boot_id.map(Into::into),
            first_seen: at,
            last_seen: at,
            reset_requested: false,
            persistent: false,
        }
    }

    /// What tells it from other faults.
    fn key(&self) -> (&str, Option<&str>, Option<u64>) {
        (&self.device, self.check.as_deref(), self.code)
    }
}

/// The newest fault of a GPU or of one of its partitions. It may have been cleared since.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastFault {
    pub reason: String,
    pub began: Timestamp,
}

impl Faults {
    /// Adds `fault`, or if it is there already, moves its `last_seen`.
    pub fn record(&mut self, fault: Fault) {
        match self.faults.iter_mut().find(|it| it.key() == fault.key()) {
            Some(known) if fault.last_seen.duration_since(known.last_seen) < REPEAT_PRECISION => {}
            Some(known) => known.last_seen = fault.last_seen,
            None => self.add_if_new(fault),
        }
    }

    /// Adds `fault` unless it is there already, so that a state which lasts causes no write.
    pub fn add_if_new(&mut self, fault: Fault) {
        let of_device = self.faults.iter().filter(|it| it.device == fault.device);
        if of_device.count() < MAX_FAULTS_PER_DEVICE
            && let Err(at) = self
                .faults
                .binary_search_by(|it| it.key().cmp(&fault.key()))
        {
            self.faults.insert(at, fault);
        }
    }

    /// Drops the faults that a reboot has ended. If either boot ID could not be read, the fault
    /// stays.
    pub fn forget_earlier_boots(&mut self, boot_id: Option<&str>) {
        self.faults.retain_mut(|fault| {
            fault.persistent
                || boot_id
                    .is_none_or(|now| fault.boot_id.get_or_insert_with(|| now.to_owned()) == now)
        });
    }

    /// Removes and returns the faults of one device, or of all. A GPU stands for its partitions too.
    pub fn clear(&mut self, device: Option<&str>) -> Vec<Fault> {
        let is_named = |id: &str| device.is_none_or(|device| device == id);
        self.faults
            .extract_if(.., |fault| {
                is_named(&fault.parent) || is_named(&fault.device)
            })
            .collect()
    }

    /// A three-way merge: `theirs`, with the changes that lead from `base` to `self`.
    pub fn merged_onto(&self, base: &Self, theirs: &Self) -> Self {
        let [base_faults, ours, their_faults] = [base, self, theirs]
            .map(|it| -> BTreeMap<_, _> { it.faults.iter().map(|it| (it.key(), it)).collect() });
        Self {
            faults: merge(&base_faults, &ours, &their_faults)
                .into_values()
                .cloned()
                .collect(),
            cleared: merge(&base.cleared, &self.cleared, &theirs.cleared),
        }
    }
}

/// A three-way merge of maps. An entry that one side has removed and the other has changed is kept.
fn merge<K: Ord + Clone, V: PartialEq + Clone>(
    base: &BTreeMap<K, V>,
    ours: &BTreeMap<K, V>,
    theirs: &BTreeMap<K, V>,
) -> BTreeMap<K, V> {
    let keys: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
    let entry = |key: &K| {
        let value = match (base.get(key), ours.get(key), theirs.get(key)) {
            (base, ours, theirs) if ours == base => theirs,
            (base, ours, theirs) if theirs == base => ours,
            (_, ours, theirs) => ours.or(theirs),
        };
        Some((key.clone(), value?.clone()))
    };
    keys.into_iter().filter_map(entry).collect()
}
