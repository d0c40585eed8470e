//! How GPUs are joined to each other.

use super::{
    error::{INVALID_ARGUMENT, Result, optional},
    ffi::NvmlDevice,
    protocol::GpuLink,
};
use crate::devices::nvidia::inventory::{Ancestor, Link};

/// `NVML_NVLINK_MAX_LINKS` of the newest drivers.
pub const MAX_NVLINKS: u32 = 36;

/// A GPU that has answered a probe.
#[derive(Clone)]
pub struct ProbedGpu {
    pub device: NvmlDevice,
    pub uuid: String,
    pub bus_id: String,
}

/// Leaves out the pairs about which a query fails.
pub fn between(gpus: &[ProbedGpu]) -> Vec<GpuLink> {
    let mut between = Vec::new();
    for from in gpus {
        let Ok(peers) = nvlink_peers(from.device) else {
            continue;
        };
        for to in gpus.iter().filter(|to| to.uuid != from.uuid) {
            let Ok(level) = optional(from.device.common_ancestor(to.device), &[]) else {
                continue;
            };
            let link = Link {
                nvlinks: peers.iter().map(|peer| u32::from(*peer == to.bus_id)).sum(),
                ancestor: level.and_then(ancestor),
            };
            between.push(GpuLink {
                from: from.uuid.clone(),
                to: to.uuid.clone(),
                link,
            });
        }
    }
    between
}

/// The bus ID at the far end of each active link.
fn nvlink_peers(gpu: NvmlDevice) -> Result<Vec<String>> {
    let mut peers = Vec::new();
    for link in 0..MAX_NVLINKS {
        if optional(gpu.is_nvlink_active(link), &[INVALID_ARGUMENT])? == Some(true) {
            peers.extend(optional(gpu.nvlink_peer(link), &[INVALID_ARGUMENT])?);
        }
    }
    Ok(peers)
}

/// From an `nvmlGpuTopologyLevel_t`.
fn ancestor(level: u32) -> Option<Ancestor> {
    Some(match level {
        0 => Ancestor::Board,
        10 => Ancestor::OneSwitch,
        20 => Ancestor::SeveralSwitches,
        30 => Ancestor::HostBridge,
        40 => Ancestor::NumaNode,
        50 => Ancestor::System,
        _ => return None,
    })
}
