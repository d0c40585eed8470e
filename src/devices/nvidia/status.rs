//! The answers to `nodemark gpu status` and `nodemark gpu clear`. Pure.

use super::{
    health::{self, HealthPolicy},
    inventory::{Gpu, Inventory},
    observed::{GpuPresence, ObservedGpus},
};
use crate::devices::{
    cordons::CordonedGpus,
    faults::Fault,
    health::UnhealthyReasons,
    status::{DeviceStatus, FaultStatus, GpuStatus},
};

pub fn gpu_status(
    observed: ObservedGpus,
    faults: &[Fault],
    cordons: &CordonedGpus,
    policy: &HealthPolicy,
) -> Result<GpuStatus, String> {
    let inventory: Option<&Inventory> = match &observed.gpus {
        GpuPresence::Found(inventory) => Some(inventory),
        GpuPresence::Absent => None,
        GpuPresence::Unknown(reason) => return Err(format!("the GPUs are unknown: {reason}")),
    };
    let gpus = inventory.iter().flat_map(|inventory| &inventory.gpus);
    let faults = faults.iter().map(|fault| fault_status(fault, policy));
    Ok(GpuStatus {
        vendors: vec!["NVIDIA"],
        driver_version: inventory.map(|inventory| inventory.driver_version.clone()),
        devices: gpus
            .flat_map(|gpu| devices(gpu, &observed.unhealthy, cordons.contains(&gpu.uuid)))
            .collect(),
        faults: faults.filter(|fault| fault.cleared_by.is_some()).collect(),
        warnings: observed.warnings,
    })
}

/// The GPU, and then its MIG devices.
fn devices(gpu: &Gpu, unhealthy: &UnhealthyReasons, cordoned: bool) -> Vec<DeviceStatus> {
    let device = |index, uuid: &str, memory_mib| {
        let reason = unhealthy.get(&gpu.uuid).or(unhealthy.get(uuid));
        DeviceStatus {
            index,
            uuid: uuid.into(),
            name: gpu.name.clone(),
            bus_id: gpu.bus_id.clone(),
            memory_mib,
            healthy: reason.is_none(),
            reason: reason.cloned(),
            cordoned,
        }
    };
    let memory_mib = gpu.memory_bytes.map(|bytes| bytes >> 20);
    let whole = device(gpu.index.to_string(), &gpu.uuid, memory_mib);
    let parts = gpu.mig_devices().iter().map(|mig| {
        let index = format!("{}:{}", gpu.index, mig.index);
        device(index, &mig.uuid, Some(mig.attributes.memory_mib))
    });
    [whole].into_iter().chain(parts).collect()
}

pub fn fault_status(fault: &Fault, policy: &HealthPolicy) -> FaultStatus {
    FaultStatus {
        device: fault.device.clone(),
        code: fault.code,
        reason: health::describe(fault.code),
        first_seen: fault.first_seen,
        last_seen: fault.last_seen,
        cleared_by: health::cleared_by(fault, policy),
    }
}
