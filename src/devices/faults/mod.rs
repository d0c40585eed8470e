//! Faults: hardware errors that keep a device out of service until something clears them.
//!
//! A provider decides which events are faults, and what clears them. This module holds the records,
//! which are pure, their [`mod@file`], and the [`cache`] that keeps a worker in step with that file.

pub mod cache;
pub mod file;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Further causes are not recorded for a device that has this many.
const MAX_FAULTS_PER_DEVICE: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faults {
    /// One for each device and cause.
    pub faults: Vec<Fault>,
    /// When `gpu clear` last named each GPU. An entry stays until its GPU answers or leaves the
    /// inventory.
    #[serde(default)]
    pub cleared: BTreeMap<String, Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fault {
    pub gpu: String,
    /// The GPU's UUID again, or that of one of its partitions.
    pub device: String,
    /// The vendor's number for the error, if it has one.
    #[serde(rename = "xid")]
    pub code: Option<u64>,
    pub boot_id: Option<String>,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    /// The driver has asked for a reset since the fault began.
    #[serde(default)]
    pub reset_requested: bool,
}

/// The newest fault of a GPU or of one of its partitions. It may have been cleared since.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastFault {
    pub reason: String,
    pub began: Timestamp,
}

impl Faults {
    /// Adds `fault`, or if its device has one with that code already, moves that one's `last_seen`.
    pub fn record(&mut self, fault: Fault) {
        let of_device: Vec<_> = (self.faults.iter_mut())
            .filter(|it| it.device == fault.device)
            .collect();
        let has_room = of_device.len() < MAX_FAULTS_PER_DEVICE;
        if let Some(known) = of_device.into_iter().find(|it| it.code == fault.code) {
            known.last_seen = fault.last_seen;
        } else if has_room {
            self.faults.push(fault);
        }
    }

    /// Drops the faults from before a reboot. If either boot ID could not be read, the fault stays.
    pub fn forget_earlier_boots(&mut self, boot_id: Option<&str>) {
        self.faults.retain_mut(|fault| {
            boot_id.is_none_or(|now| fault.boot_id.get_or_insert_with(|| now.to_owned()) == now)
        });
    }

    /// Removes and returns the faults of one device, or of all. A GPU stands for its partitions too.
    /// `gpus` has the UUIDs in the inventory.
    pub fn clear<'a>(
        &mut self,
        device: Option<&str>,
        gpus: impl IntoIterator<Item = &'a str>,
        now: Timestamp,
    ) -> Vec<Fault> {
        let is_named = |uuid: &str| device.is_none_or(|device| device == uuid);
        for gpu in gpus.into_iter().filter(|gpu| is_named(gpu)) {
            self.cleared.insert(gpu.into(), now);
        }
        self.faults
            .extract_if(.., |fault| is_named(&fault.gpu) || is_named(&fault.device))
            .collect()
    }

    /// A three-way merge: `theirs`, with the changes that lead from `base` to `self`.
    pub fn merged_onto(&self, base: &Self, theirs: &Self) -> Self {
        let keyed = |faults: &Self| -> BTreeMap<_, _> {
            let faults = faults.faults.iter();
            faults
                .map(|fault| ((fault.device.clone(), fault.code), fault.clone()))
                .collect()
        };
        Self {
            faults: merge(&keyed(base), &keyed(self), &keyed(theirs))
                .into_values()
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
