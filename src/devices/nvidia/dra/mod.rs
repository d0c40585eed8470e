//! NVIDIA GPUs as DRA devices. Their names and attributes are those of NVIDIA's own driver, so that
//! claims written for it work unchanged.

mod attributes;
mod configs;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use xxhash_rust::xxh64::xxh64;

pub use self::configs::NvidiaClaimConfigs;
use super::{
    cdi::CLAIM_VENDOR,
    inventory::Inventory,
    plan::{GpuUnit, has_mig_on, usable},
};
use crate::devices::{
    dra::{DeviceState, DraDevice, HardwareId},
    holders::{ListedDevice, Route, Routes},
};

pub const DRIVER: &str = "gpu.nvidia.com";

/// Each GPU, or with MIG on, each of its instances. Also returns why some are left out.
pub fn units(inventory: &Inventory) -> (Vec<GpuUnit<'_>>, Vec<String>) {
    let (mut units, mut warnings) = (Vec::new(), Vec::new());
    for gpu in usable(inventory) {
        let whole = (!has_mig_on(gpu)).then(|| GpuUnit::whole(gpu));
        if whole.is_none() && gpu.mig_devices().is_empty() {
            warnings.push(format!(
                "GPU {} is not offered: it has MIG on, and no MIG devices",
                gpu.index
            ));
        }
        for unit in whole.into_iter().chain(GpuUnit::parts(gpu)) {
            match usual_name(&unit) {
                Ok(_) => units.push(unit),
                Err(reason) => {
                    warnings.push(format!("GPU {} is not offered: {reason}", unit.index()));
                }
            }
        }
    }
    (units, warnings)
}

pub fn routes(inventory: &Inventory) -> Routes {
    let mut routes = Routes::new();
    for unit in units(inventory).0 {
        routes
            .entry(unit.gpu.uuid.clone())
            .or_default()
            .push(Route::dra(DRIVER, unit.uuid()));
    }
    routes
}

/// The units for which `state_of` gives a state. `bound_names` has the UUID behind each name that a
/// claim holds.
pub fn devices(
    inventory: &Inventory,
    bound_names: &BTreeMap<String, String>,
    state_of: impl Fn(&GpuUnit) -> Option<DeviceState>,
) -> Vec<DraDevice> {
    let device = |unit: GpuUnit| {
        Some(DraDevice {
            state: state_of(&unit)?,
            spec: attributes::device(name(&unit, bound_names)?, &unit, inventory),
            hardware: hardware_id(&unit),
            cdi_name: format!("{CLAIM_VENDOR}/gpu={}", unit.uuid()),
        })
    };
    units(inventory).0.into_iter().filter_map(device).collect()
}

/// The hardware behind a device that the kubelet lists. Of a name that is not in use here, such as
/// one of an older driver, only the GPU is known.
pub fn identify(inventory: &Inventory, device: &ListedDevice) -> Option<HardwareId> {
    let prefix = format!("{CLAIM_VENDOR}/gpu=");
    let (units, _) = units(inventory);
    if let Some(uuid) = device
        .cdi_names
        .iter()
        .find_map(|it| it.strip_prefix(&prefix))
    {
        let gpu = inventory.gpus.iter().find(|gpu| gpu.has(uuid));
        return Some(HardwareId {
            gpu: gpu.map_or(uuid, |it| &it.uuid).into(),
            uuid: uuid.into(),
        });
    }
    let named = units
        .into_iter()
        .find(|unit| usual_name(unit).as_ref() == Ok(&device.name));
    let parent = || {
        let minor = device.name.split('-').nth(1)?.parse().ok()?;
        inventory
            .gpus
            .iter()
            .find(|gpu| gpu.minor == Some(minor))
            .map(GpuUnit::whole)
    };
    named.or_else(parent).as_ref().map(hardware_id)
}

fn hardware_id(unit: &GpuUnit) -> HardwareId {
    HardwareId {
        gpu: unit.gpu.uuid.clone(),
        uuid: unit.uuid().into(),
    }
}

/// Minor numbers can change with a reboot, but an allocation stays. So a name that a claim holds
/// stays with its hardware, and the device that would have it now gets another.
fn name(unit: &GpuUnit, bound_names: &BTreeMap<String, String>) -> Option<String> {
    if let Some((name, _)) = bound_names.iter().find(|(_, uuid)| *uuid == unit.uuid()) {
        return Some(name.clone());
    }
    let usual = usual_name(unit).ok()?;
    Some(if bound_names.contains_key(&usual) {
        format!("{usual}-{:08x}", xxh64(unit.uuid().as_bytes(), 0) >> 32)
    } else {
        usual
    })
}

/// As in `gpu-0`, or `gpu-0-mig-1g20gb-15-6`.
fn usual_name(unit: &GpuUnit) -> Result<String, &'static str> {
    let minor = unit.gpu.minor.ok_or("NVML does not name its device node")?;
    let Some((mig, profile)) = unit.mig.zip(attributes::profile(unit)) else {
        return Ok(format!("gpu-{minor}"));
    };
    if mig.attributes.compute_slices != mig.attributes.gpu_slices {
        return Err("DRA has no name for a part of a GPU instance");
    }
    let placement = mig
        .placement
        .ok_or("the NVML helper is too old to say where it is placed")?;
    let profile = profile.replace('.', "").replace('+', "-");
    Ok(format!(
        "gpu-{minor}-mig-{profile}-{}-{}",
        placement.profile_id, placement.start
    ))
}
