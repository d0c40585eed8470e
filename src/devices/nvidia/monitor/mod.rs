//! Keeps the inventory and the health of the node's GPUs up to date.
//!
//! [`pci`] says whether the machine has a GPU. The [`supervisor`] keeps an NVML helper running, and
//! the [`tracker`] merges each [`session`]'s answers into the known inventory. So a GPU that NVML
//! cannot reach is unhealthy, and never absent.

mod follow;
mod once;
mod pci;
mod prober;
mod recorder;
mod session;
mod supervisor;
#[cfg(test)]
mod tests;
mod tracker;

use std::{path::Path, time::Duration};

use super::{health::HealthPolicy, inventory::Inventory, nvml::HelperSource};
use crate::{devices::faults::file::FaultFile, files::state::StateFile};

pub use self::{
    follow::follow,
    once::{clear, once, once_with_longest_timeout, status},
};

const INVENTORY_FILE: &str = "gpus.json";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MonitorSettings {
    pub nvml: HelperSource,
    pub health: HealthPolicy,
    pub mode: ProbeMode,
    /// An admin wants NVML closed, so that the GPUs can be reset.
    pub is_released: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProbeMode {
    /// NVML stays open, for its events.
    #[default]
    Watch,
    /// NVML is open only while it is read: once in each `interval`, if there is one, and when the
    /// PCI bus changes.
    LabelsOnly { interval: Option<Duration> },
}

/// The GPUs that the worker has saved, including those that no longer answer.
pub async fn saved_inventory(state_dir: &Path) -> Inventory {
    let (_, saved) =
        StateFile::<tracker::SavedInventory>::open(state_dir.join(INVENTORY_FILE)).await;
    saved.inventory
}

/// Whether a worker has kept anything about GPUs in this folder.
pub fn has_state(state_dir: &Path) -> bool {
    state_dir.join(INVENTORY_FILE).exists() || fault_file(state_dir).path().exists()
}

fn fault_file(state_dir: &Path) -> FaultFile {
    FaultFile::new(state_dir.join("gpu-faults.json"))
}
