//! What a node's GPUs are, as plain data. NVML fills it in, and all else is computed from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Inventory {
    /// As in `550.54.15`.
    pub driver_version: String,
    /// As in `12040` for 12.4.
    pub cuda_version: Option<u32>,
    /// In NVML's order.
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Gpu {
    pub index: u32,
    pub uuid: String,
    /// Of `/dev/nvidia<minor>`.
    pub minor: Option<u32>,
    pub name: String,
    /// As sysfs names it: `0000:07:00.0`.
    pub bus_id: String,
    /// From sysfs, as in `0x030200`.
    pub pci_class: Option<u32>,
    pub numa_node: Option<u32>,
    /// `None` where the GPU shares the machine's memory, and NVML does not say.
    pub memory_bytes: Option<u64>,
    /// Major and minor.
    pub compute_capability: Option<(u32, u32)>,
    /// NVML's numbers for these three.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub brand: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub architecture: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub addressing_mode: Option<u32>,
    /// From sysfs, as in `pci0000:00`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_root: Option<String>,
    pub mig: Mig,
    /// `<cluster UUID>.<clique ID>`, if the GPU is attached to a fabric.
    pub clique: Option<String>,
    /// How it is joined to each other GPU, by that one's UUID.
    pub links: BTreeMap<String, Link>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Mig {
    #[default]
    Unsupported,
    Disabled,
    Enabled(Vec<MigDevice>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MigDevice {
    /// Within its GPU.
    pub index: u32,
    pub uuid: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    /// NVML's `NVML_GPU_INSTANCE_PROFILE_*` constant, which gives a profile's name its suffix.
    pub profile_constant: u32,
    pub attributes: MigAttributes,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<MigPlacement>,
}

/// Which of its GPU's memory slices a GPU instance has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MigPlacement {
    /// As `nvidia-smi mig -lgip` shows it.
    pub profile_id: u32,
    pub start: u32,
    pub size: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MigAttributes {
    pub memory_mib: u64,
    pub multiprocessors: u32,
    pub gpu_slices: u32,
    pub compute_slices: u32,
    pub copy_engines: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg_engines: u32,
    pub ofa_engines: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Link {
    /// Active links straight to the other GPU.
    pub nvlinks: u32,
    pub ancestor: Option<Ancestor>,
}

/// The nearest thing on the PCI tree that two GPUs share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Ancestor {
    Board,
    OneSwitch,
    SeveralSwitches,
    HostBridge,
    NumaNode,
    System,
}

impl Inventory {
    pub fn uuids(&self) -> impl Iterator<Item = &str> {
        self.gpus.iter().map(|gpu| gpu.uuid.as_str())
    }

    pub fn gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }
}

impl Gpu {
    pub fn mig_devices(&self) -> &[MigDevice] {
        match &self.mig {
            Mig::Enabled(devices) => devices,
            Mig::Disabled | Mig::Unsupported => &[],
        }
    }

    /// Whether `uuid` is this GPU's, or that of one of its MIG devices.
    pub fn has(&self, uuid: &str) -> bool {
        self.uuid == uuid || self.mig_devices().iter().any(|device| device.uuid == uuid)
    }
}
