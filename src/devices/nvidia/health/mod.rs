//! Which devices are out of service, and why. Everything here is pure.
//!
//! The driver's [`events`], which also come through the kernel [`log`], and [`polled`] state both
//! leave faults. Each stays until its own test ends it. The [`diagnosis`] of a fault says which
//! repair it needs. What is less than a fault is one of the [`warnings`].

mod check;
mod diagnosis;
mod events;
mod fabric;
pub mod log;
mod policy;
pub mod polled;
#[cfg(test)]
mod tests;
mod warnings;
mod xid;

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::{SignedDuration, Timestamp};

pub use self::{
    check::Check,
    diagnosis::{check_of, describe, diagnose},
    events::{describe_xid, drop_resolved, new_check_fault, record, record_recovery_action},
    policy::HealthPolicy,
    warnings::WarningTracker,
    xid::FELL_OFF_THE_BUS,
};
use super::{
    inventory::Inventory,
    nvml::protocol::{HealthReadings, Recovery},
};
use crate::devices::{
    faults::{Fault, Faults},
    health::{Unhealthy, UnhealthyReasons},
};

/// What the probe says of the GPUs that answer it, by UUID.
pub type ProbeResults = BTreeMap<String, ProbeResult>;

#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeResult {
    /// When it was received.
    pub at: Timestamp,
    pub recovery: Option<Recovery>,
    pub cannot_subscribe: bool,
    pub readings: HealthReadings,
}

impl ProbeResult {
    /// Whether the probe began after `time`. It is allowed a second for its queries.
    fn is_after(&self, time: Timestamp) -> bool {
        self.at.duration_since(time) >= SignedDuration::from_secs(1)
    }
}

/// The device that `fault` takes out of service, if that is still in the machine.
pub fn device_of<'a>(fault: &'a Fault, inventory: &Inventory) -> Option<&'a str> {
    match inventory.gpu(&fault.parent) {
        Some(gpu) if gpu.has(&fault.device) => Some(&fault.device),
        // If the faulty MIG device no longer exists, the fault moves to its GPU: repartitioning
        // does not repair hardware.
        Some(_) => Some(&fault.parent),
        None => (check_of(fault) == Some(Check::Unlisted)).then_some(&fault.parent),
    }
}

/// Why each unhealthy device is so.
pub fn unhealthy_reasons(
    inventory: &Inventory,
    probes: &ProbeResults,
    faults: &Faults,
    policy: &HealthPolicy,
    now: Timestamp,
) -> UnhealthyReasons {
    let diagnosed = |fault| {
        Some((
            fault,
            device_of(fault, inventory)?,
            diagnose(fault, policy, now)?,
        ))
    };
    let mut faults: Vec<_> = faults.faults.iter().filter_map(diagnosed).collect();
    faults.sort_by_key(|(fault, _, diagnosis)| {
        let is_symptom = check_of(fault).is_some_and(Check::is_symptom);
        (is_symptom, Reverse(diagnosis.repair), fault.first_seen)
    });
    let missing = faults
        .iter()
        .filter(|it| check_of(it.0) == Some(Check::Missing))
        .count();
    let all = inventory.gpus.len();

    let mut unhealthy = UnhealthyReasons::new();
    for (fault, device, diagnosis) in faults {
        let entry = unhealthy.entry(device.into()).or_insert_with(|| Unhealthy {
            reason: match check_of(fault) {
                Some(Check::Missing) => {
                    format!(
                        "{}, which has {} of {all} GPUs",
                        diagnosis.reason,
                        all.saturating_sub(missing)
                    )
                }
                Some(Check::Unresponsive) if probes.is_empty() => "NVML does not answer".into(),
                _ => diagnosis.reason,
            },
            repair: diagnosis.repair,
            since: Some(fault.first_seen),
        });
        entry.repair = entry.repair.max(diagnosis.repair);
    }
    for gpu in &inventory.gpus {
        let reason = match probes.get(&gpu.uuid) {
            None if probes.is_empty() => "NVML does not answer",
            None => "the GPU does not answer",
            Some(probe) if probe.cannot_subscribe && !policy.is_off() => "cannot listen for Xids",
            Some(_) => continue,
        };
        unhealthy
            .entry(gpu.uuid.clone())
            .or_insert_with(|| Unhealthy::not_ready(reason));
    }
    unhealthy
}
