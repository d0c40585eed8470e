//! What the worker knows of the node's GPUs at one moment.

use std::{collections::BTreeMap, sync::Arc};

use super::inventory::Inventory;
use crate::devices::{
    faults::LastFault,
    health::{Monitoring, UnhealthyReasons},
    publisher::ListedGpu,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObservedGpus {
    pub gpus: GpuPresence,
    /// Why each unhealthy device is so. While NVML does not answer, every GPU is listed.
    pub unhealthy: UnhealthyReasons,
    /// Why `gpus` may be only some of them. Labels made of those would be wrong.
    pub incomplete_reason: Option<String>,
    /// By GPU.
    pub last_faults: BTreeMap<String, LastFault>,
    /// NVML is still being opened, so a GPU that has not answered may well be healthy.
    pub is_starting: bool,
    /// NVML is closed, as an admin has asked.
    pub is_released: bool,
    pub monitoring: Monitoring,
    /// What an admin should know, such as that the inventory is a saved one.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuPresence {
    /// The machine has no NVIDIA GPU.
    Absent,
    /// It has one, but NVML has never answered, for this reason.
    Unknown(String),
    /// What NVML said last, in this run or an earlier one.
    Found(Arc<Inventory>),
}

impl ObservedGpus {
    pub fn inventory(&self) -> Option<&Arc<Inventory>> {
        match &self.gpus {
            GpuPresence::Found(inventory) => Some(inventory),
            GpuPresence::Absent | GpuPresence::Unknown(_) => None,
        }
    }

    /// The PCI addresses of the GPUs that NVML should find, and does not.
    pub fn unlisted(&self) -> impl Iterator<Item = &str> {
        let gpus = self.inventory().map_or(&[][..], |it| &it.gpus);
        let ids = self.unhealthy.keys().map(String::as_str);
        ids.filter(move |id| !gpus.iter().any(|gpu| gpu.has(id)))
    }

    /// The GPUs as the master's list shows them.
    pub fn listed(&self) -> Vec<ListedGpu<'_>> {
        let gpus = self.inventory().into_iter().flat_map(|it| &it.gpus);
        let known = gpus.map(|gpu| ListedGpu {
            uuid: &gpu.uuid,
            index: Some(gpu.index),
            model: &gpu.name,
            partitions: (gpu.mig_devices().iter())
                .map(|mig| (mig.uuid.as_str(), format!("MIG device {}", mig.index)))
                .collect(),
            last_fault: self.last_faults.get(&gpu.uuid),
        });
        let unlisted = self.unlisted().map(|uuid| ListedGpu {
            uuid,
            ..ListedGpu::default()
        });
        known.chain(unlisted).collect()
    }
}
