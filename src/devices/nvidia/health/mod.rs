//! Which devices are out of service, and why.
//!
//! A device can be unhealthy for two reasons. A probe gives its present state, which the next probe
//! replaces. An event such as an Xid leaves a fault, which stays until it is cleared. Everything
//! here is pure.

mod events;
mod policy;
#[cfg(test)]
mod tests;
mod xid;

use std::collections::BTreeMap;

use super::{inventory::Inventory, nvml::protocol::Recovery};
use crate::devices::{faults::Faults, health::UnhealthyReasons};

pub use self::{
    events::{cleared_by, describe, drop_resolved, record},
    policy::HealthPolicy,
};

/// What the probe says of the GPUs that answer it, by UUID.
pub type ProbeResults = BTreeMap<String, ProbeResult>;

#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeResult {
    pub recovery: Option<Recovery>,
    pub cannot_subscribe: bool,
}

/// Why each unhealthy device is so. The reasons contain no time or count, so that they change only
/// when health does.
pub fn unhealthy_reasons(
    inventory: &Inventory,
    probes: &ProbeResults,
    faults: &Faults,
    policy: &HealthPolicy,
) -> UnhealthyReasons {
    let mut unhealthy = UnhealthyReasons::new();
    for gpu in &inventory.gpus {
        for fault in events::most_severe_first(faults, &gpu.uuid, policy) {
            // If the faulty MIG device no longer exists, the fault moves to its GPU: repartitioning
            // does not repair hardware.
            let device = if gpu.has(&fault.device) {
                &fault.device
            } else {
                &gpu.uuid
            };
            unhealthy
                .entry(device.clone())
                .or_insert_with(|| describe(fault.code));
        }
        let reason = match probes.get(&gpu.uuid) {
            None if probes.is_empty() => "NVML does not answer",
            None => "the GPU does not answer",
            Some(_) if policy.is_off() => continue,
            Some(probe) => match probe.recovery {
                Some(Recovery::Reset) => "the driver asks for a reset",
                Some(Recovery::Reboot) => "the driver asks for a reboot",
                _ if probe.cannot_subscribe => "cannot listen for Xids",
                _ => continue,
            },
        };
        unhealthy
            .entry(gpu.uuid.clone())
            .or_insert_with(|| reason.to_owned());
    }
    unhealthy
}
