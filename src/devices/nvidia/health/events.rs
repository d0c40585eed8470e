//! Which NVML events become faults, and when a fault is over. Pure: time is an argument.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};

use super::{
    HealthPolicy, ProbeResults,
    xid::{self, Remedy},
};
use crate::devices::{
    faults::{Fault, Faults},
    nvidia::{
        inventory::{Gpu, Inventory},
        nvml::protocol::{GpuEvent, Recovery},
    },
};

/// How long a fault's event must not recur, for the remedies that need a quiet minute.
const QUIET_PERIOD: SignedDuration = SignedDuration::from_secs(60);

/// Describes an Xid, or with `None` a double-bit ECC error.
pub fn describe(xid: Option<u64>) -> String {
    match xid {
        Some(xid) => format!("Xid {xid}: {}", xid::look_up(xid).1),
        None => "double-bit ECC error".to_owned(),
    }
}

/// What clears `fault`, other than `gpu clear`. `None` if `policy` ignores it.
pub fn cleared_by(fault: &Fault, policy: &HealthPolicy) -> Option<&'static str> {
    Some(match policy.remedy(fault.code)? {
        Remedy::QuietMinute => "a quiet minute",
        Remedy::DriverAgrees => "a quiet minute if the driver agrees, or a reboot",
        Remedy::Reset => "a GPU reset that the driver asked for, or a reboot",
        Remedy::Reboot => "a reboot",
    })
}

/// Records `event` for the MIG devices that it names, or else for its GPU. Returns false, and
/// records nothing, if `policy` does not count it as a fault.
pub fn record(
    faults: &mut Faults,
    event: &GpuEvent,
    gpu: Option<&Gpu>,
    policy: &HealthPolicy,
    (boot_id, now): (Option<&str>, Timestamp),
) -> bool {
    let Some(remedy) = policy.remedy(event.xid) else {
        return false;
    };
    let mig_devices = gpu.iter().flat_map(|gpu| gpu.mig_devices());
    let mut devices: Vec<_> = mig_devices
        .filter(|mig| event.gpu_instance == Some(mig.gpu_instance))
        .filter(|mig| {
            event
                .compute_instance
                .is_none_or(|id| id == mig.compute_instance)
        })
        .map(|mig| &mig.uuid)
        .collect();
    if devices.is_empty() || remedy == Remedy::Reboot {
        devices = vec![&event.gpu];
    }
    for device in devices {
        faults.record(Fault {
            gpu: event.gpu.clone(),
            device: device.clone(),
            code: event.xid,
            boot_id: boot_id.map(str::to_owned),
            first_seen: now,
            last_seen: now,
            reset_requested: false,
        });
    }
    true
}

/// Drops the faults whose remedy the probes show to have happened.
pub fn drop_resolved(
    faults: &mut Faults,
    inventory: &Inventory,
    probes: &ProbeResults,
    policy: &HealthPolicy,
    now: Timestamp,
) {
    faults.faults.retain_mut(
        |fault| match (policy.remedy(fault.code), probes.get(&fault.gpu)) {
            (Some(remedy), Some(probe)) => !is_resolved(fault, remedy, probe.recovery, now),
            _ => true,
        },
    );
    (faults.cleared).retain(|uuid, _| !probes.contains_key(uuid) && inventory.gpu(uuid).is_some());
}

/// `recovery` is from a probe that the GPU has just answered.
fn is_resolved(
    fault: &mut Fault,
    remedy: Remedy,
    recovery: Option<Recovery>,
    now: Timestamp,
) -> bool {
    if matches!(recovery, Some(Recovery::Reset | Recovery::Reboot)) {
        fault.reset_requested = true;
        return false;
    }
    let quiet = now.duration_since(fault.last_seen) >= QUIET_PERIOD;
    let was_reset = fault.reset_requested && recovery == Some(Recovery::Nothing);
    match remedy {
        Remedy::QuietMinute => was_reset || quiet,
        Remedy::DriverAgrees => was_reset || (quiet && recovery.is_some()),
        Remedy::Reset => was_reset,
        Remedy::Reboot => false,
    }
}

/// The faults of `gpu` that `policy` counts.
pub fn most_severe_first<'a>(
    faults: &'a Faults,
    gpu: &str,
    policy: &HealthPolicy,
) -> Vec<&'a Fault> {
    let mut faults: Vec<_> = faults.faults.iter().collect();
    faults.retain(|fault| fault.gpu == gpu && policy.remedy(fault.code).is_some());
    faults.sort_by_key(|fault| (Reverse(policy.remedy(fault.code)), fault.first_seen));
    faults
}
