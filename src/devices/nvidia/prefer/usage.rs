//! Chooses replicas and MIG devices by how much of their hardware is taken.

use std::collections::{BTreeMap, VecDeque};

use crate::devices::nvidia::config::AllocationPolicy;

/// The hardware behind one device ID. Replicas have equal slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HardwareSlot {
    /// The GPU's index.
    pub gpu: u32,
    /// The MIG device's index within it.
    pub mig: Option<u32>,
}

/// One GPU or MIG device.
#[derive(Default)]
struct DeviceUsage {
    /// Its GPU's place in the list of loads.
    parent: usize,
    free: VecDeque<usize>,
    taken: i64,
    picked: usize,
}

/// `required`, and then the best of `available` up to `size`. `slots` has every ID of the resource,
/// and the other lists hold positions in it. An ID that is not available counts as taken.
///
/// Devices rank by how many of their replicas are taken, then by how few this answer has, then by
/// how much of their GPU is taken: without that, MIG devices would all rank alike.
pub fn by_use(
    slots: &[HardwareSlot],
    available: &[usize],
    required: &[usize],
    size: usize,
    policy: AllocationPolicy,
) -> Vec<usize> {
    let mut is_free = vec![false; slots.len()];
    for (positions, free) in [(available, true), (required, false)] {
        for &position in positions {
            if let Some(is_free) = is_free.get_mut(position) {
                *is_free = free;
            }
        }
    }
    let mut devices = BTreeMap::<HardwareSlot, DeviceUsage>::new();
    for (position, &slot) in slots.iter().enumerate() {
        let device = devices.entry(slot).or_default();
        if is_free[position] {
            device.free.push_back(position);
        } else {
            device.taken += 1;
        }
    }
    let mut devices = Vec::from_iter(devices);
    let mut loads = Vec::<i64>::new();
    for siblings in devices.chunk_by_mut(|(one, _), (other, _)| one.gpu == other.gpu) {
        for (_, device) in &mut *siblings {
            device.parent = loads.len();
        }
        loads.push(siblings.iter().map(|(_, device)| device.taken).sum());
    }

    let sign = match policy {
        AllocationPolicy::Distributed => 1,
        AllocationPolicy::Packed => -1,
    };
    let mut chosen = required.to_vec();
    while chosen.len() < size {
        let open = devices.iter_mut().map(|(_, device)| device);
        let best = open
            .filter(|device| !device.free.is_empty())
            .min_by_key(|device| {
                (
                    sign * device.taken,
                    device.picked,
                    sign * loads[device.parent],
                )
            });
        let Some(device) = best else { break };
        chosen.extend(device.free.pop_front());
        device.taken += 1;
        device.picked += 1;
        loads[device.parent] += 1;
    }
    chosen
}
