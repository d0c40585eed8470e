//! The answers to `nodemark gpu status` and `nodemark gpu clear`.

use jiff::Timestamp;

use super::{
    health::{self, HealthPolicy, ProbeResults},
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
    probes: &ProbeResults,
    cordons: &CordonedGpus,
    policy: &HealthPolicy,
) -> Result<GpuStatus, String> {
    let inventory: Option<&Inventory> = match &observed.gpus {
        GpuPresence::Found(inventory) => Some(inventory),
        GpuPresence::Absent => None,
        GpuPresence::Unknown(reason) => return Err(format!("the GPUs are unknown: {reason}")),
    };
    let gpus = inventory.iter().flat_map(|inventory| &inventory.gpus);
    let is_present =
        |fault: &&Fault| inventory.is_some_and(|it| health::device_of(fault, it).is_some());
    let faults = faults
        .iter()
        .filter(is_present)
        .map(|fault| fault_status(fault, policy));
    Ok(GpuStatus {
        vendors: vec!["NVIDIA"],
        driver_version: inventory.map(|inventory| inventory.driver_version.clone()),
        devices: gpus
            .flat_map(|gpu| {
                devices(
                    gpu,
                    &observed.unhealthy,
                    probes,
                    cordons.contains(&gpu.uuid),
                )
            })
            .collect(),
        faults: faults.filter(|fault| fault.cleared_by.is_some()).collect(),
        warnings: observed.warnings,
    })
}

/// The GPU, and then its MIG devices.
fn devices(
    gpu: &Gpu,
    unhealthy: &UnhealthyReasons,
    probes: &ProbeResults,
    cordoned: bool,
) -> Vec<DeviceStatus> {
    let device = |index, uuid: &str, memory_mib| {
        let reason = unhealthy.get(&gpu.uuid).or(unhealthy.get(uuid));
        DeviceStatus {
            index,
            uuid: uuid.into(),
            name: gpu.name.clone(),
            bus_id: gpu.bus_id.clone(),
            memory_mib,
            healthy: reason.is_none(),
            reason: reason.map(|it| it.reason.clone()),
            cordoned,
            readings: probes
                .get(uuid)
                .map(|probe| serde_json::json!(probe.readings)),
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
    let diagnosis = health::diagnose(fault, policy, Timestamp::now());
    FaultStatus {
        repair: diagnosis.as_ref().map(|it| it.repair.name()),
        cleared_by: diagnosis.map(|it| it.cleared_by),
        ..FaultStatus::new(fault, health::describe(fault))
    }
}
