//! The GPUs that the fake library reports, and the failures injected into them.

use std::collections::BTreeMap;

/// A machine's driver and GPUs, as NVML shows them.
#[derive(Clone, Debug)]
pub struct Machine {
    pub driver_version: String,
    pub cuda_version: u32,
    pub gpus: Vec<Gpu>,
    /// Failures that affect every GPU, by call. A call is named as in `library.rs`, such as `Init`
    /// or `MemoryInfo`, and `*` means every call.
    pub failures: BTreeMap<&'static str, Failure>,
    /// Without privileges, NVML refuses to show a GPU's instances, and also its memory while MIG is
    /// on.
    pub privileged: bool,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    /// Determines the GPU's minor number and its handle.
    pub slot: u8,
    pub uuid: String,
    pub name: String,
    pub bus_id: String,
    pub pci_class: u32,
    pub numa_node: i32,
    /// The kernel driver that it is bound to.
    pub driver: &'static str,
    /// `None` makes the query unsupported.
    pub memory_mib: Option<u64>,
    pub compute_capability: (u32, u32),
    pub mig: Mig,
    /// The cluster's UUID and the clique's ID.
    pub fabric: Option<(u128, u32)>,
    /// The slot of the GPU at the far end of each link.
    pub nvlinks: Vec<u8>,
    /// `nvmlDeviceGpuRecoveryAction_t`: 0 is none, and 1 is a reset. Older drivers do not report
    /// it.
    pub recovery_action: Option<u32>,
    /// `None` makes these queries unsupported.
    pub health: Option<Health>,
    /// Like [`Machine::failures`], but only for this GPU.
    pub failures: BTreeMap<&'static str, Failure>,
}

/// The state of a GPU's hardware. The default is a healthy one.
#[derive(Clone, Debug, Default)]
pub struct Health {
    pub uncorrected_errors: u64,
    pub remap_failed: bool,
    pub sram_threshold_exceeded: bool,
    pub unrepairable_memory: bool,
    pub retired_pages: u32,
    /// The return code of the GPU's registration with its fabric.
    pub fabric_status: u32,
    pub fabric_health_mask: u32,
    /// A bit for each of [`Gpu::nvlinks`].
    pub links_down: u64,
    pub pcie_replays: u32,
    pub clock_events: u64,
}

#[derive(Clone, Debug)]
pub enum Mig {
    Unsupported,
    Disabled,
    /// The device at index `i` has GPU instance `i + 1` and compute instance 0.
    Enabled(Vec<Profile>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// `NVML_GPU_INSTANCE_PROFILE_*`.
    pub constant: u32,
    /// The profile's ID as `nvidia-smi mig -lgip` shows it, which differs from `constant`.
    pub id: u32,
    pub slices: u32,
    pub memory_mib: u64,
    pub decoders: u32,
    /// The number of JPEG engines, and also of optical flow engines.
    pub media_engines: u32,
}

/// How an NVML call fails.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    /// The call returns this code.
    Fail(u32),
    /// The call blocks until the failure is removed.
    Hang,
    /// The call never returns.
    HangForever,
    /// The call ends the process.
    Crash,
}

impl Failure {
    pub const NOT_SUPPORTED: Self = Self::Fail(3);
    pub const NO_DRIVER: Self = Self::Fail(9);
    pub const LOST: Self = Self::Fail(15);
    pub const UNKNOWN: Self = Self::Fail(999);
}

/// The profiles of an A100 with 40 GB.
impl Profile {
    pub const G1_5GB: Self = Self::new(0, 19, 1, 4864, (0, 0));
    pub const G1_5GB_ME: Self = Self::new(7, 20, 1, 4864, (1, 1));
    pub const G2_10GB: Self = Self::new(1, 14, 2, 9856, (1, 0));
    pub const G3_20GB: Self = Self::new(2, 9, 3, 19968, (2, 0));
    pub const G7_40GB: Self = Self::new(4, 0, 7, 40192, (5, 1));

    const fn new(
        constant: u32,
        id: u32,
        slices: u32,
        memory_mib: u64,
        engines: (u32, u32),
    ) -> Self {
        let (decoders, media_engines) = engines;
        Self {
            constant,
            id,
            slices,
            memory_mib,
            decoders,
            media_engines,
        }
    }
}

impl Machine {
    pub fn new(gpus: impl IntoIterator<Item = Gpu>) -> Self {
        Self {
            driver_version: "550.54.15".into(),
            cuda_version: 12040,
            gpus: gpus.into_iter().collect(),
            failures: BTreeMap::new(),
            privileged: true,
        }
    }

    pub fn health(&mut self, gpu: usize) -> &mut Health {
        self.gpus[gpu].health.get_or_insert_default()
    }

    /// A machine with `count` A100s. Slots 0 and 1 share a PCI switch and twelve links, as do 2
    /// and 3, and so on. Each group of four shares a NUMA node.
    pub fn a100s(count: u8) -> Self {
        Self::new((0..count).map(|slot| Gpu {
            nvlinks: vec![slot ^ 1; if slot ^ 1 < count { 12 } else { 0 }],
            ..Gpu::a100(slot)
        }))
    }
}

impl Gpu {
    /// An A100 with 40 GB. Slot 0 is at `0000:07:00.0`.
    pub fn a100(slot: u8) -> Self {
        Self {
            slot,
            uuid: format!("GPU-{slot:08x}-a100-4000-8000-000000000000"),
            name: "NVIDIA A100-SXM4-40GB".into(),
            bus_id: format!("0000:{:02x}:00.0", 7 + 4 * slot),
            pci_class: 0x03_02_00,
            numa_node: (slot / 4).into(),
            driver: "nvidia",
            memory_mib: Some(40960),
            compute_capability: (8, 0),
            mig: Mig::Disabled,
            fabric: None,
            nvlinks: Vec::new(),
            recovery_action: None,
            health: Some(Health::default()),
            failures: BTreeMap::new(),
        }
    }

    /// A graphics card that does not support MIG.
    pub fn titan(slot: u8) -> Self {
        Self {
            name: "NVIDIA TITAN X (Pascal)".into(),
            pci_class: 0x03_00_00,
            memory_mib: Some(12288),
            compute_capability: (6, 1),
            mig: Mig::Unsupported,
            health: None,
            ..Self::a100(slot)
        }
    }

    /// A GPU that shares the machine's memory, and so reports none of its own.
    pub fn gb10(slot: u8) -> Self {
        Self {
            name: "NVIDIA GB10".into(),
            memory_mib: None,
            compute_capability: (12, 1),
            ..Self::titan(slot)
        }
    }

    pub fn with_mig(self, profiles: &[Profile]) -> Self {
        Self {
            mig: Mig::Enabled(profiles.to_vec()),
            ..self
        }
    }

    pub fn mig_devices(&self) -> &[Profile] {
        match &self.mig {
            Mig::Enabled(profiles) => profiles,
            _ => &[],
        }
    }

    pub fn mig_uuid(&self, index: usize) -> String {
        let (slot, profile) = (self.slot, self.mig_devices()[index].id);
        format!("MIG-{slot:08x}-{index:04x}-5000-8000-{profile:012x}")
    }
}
