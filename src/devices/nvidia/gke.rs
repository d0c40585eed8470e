//! Offers GPUs as GKE's device plugin does, for nodes with no NVIDIA runtime: with its config, its
//! device IDs and its mounts.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    config::{GKE_DRIVER_ROOT, MAX_REPLICAS, MigStrategy, SharingStrategy},
    inventory::Inventory,
    plan::{GpuUnit, ResourcePlan},
};
use crate::{
    devices::resource::{Grant, Mount},
    files::{
        dir::{Dir, optional},
        yaml,
    },
    text::escape,
};

const CONFIG_FILE: &str = "etc/nvidia/gpu_config.json";
/// On the host, and in the container.
const DRIVER_MOUNTS: [(&str, &str); 2] = [
    (GKE_DRIVER_ROOT, "/usr/local/nvidia"),
    (
        "/home/kubernetes/bin/nvidia/vulkan/icd.d",
        "/etc/vulkan/icd.d",
    ),
];
/// Where GKE's own MPS daemon listens.
const MPS_PIPES: &str = "/tmp/nvidia-mps";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "GpuConfigFile", into = "GpuConfigFile")]
pub struct GkeConfig {
    /// Whether MIG devices are offered in place of GPUs.
    pub is_partitioned: bool,
    /// With the number of replicas.
    pub sharing: Option<(SharingStrategy, u32)>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct GpuConfigFile {
    #[serde(rename = "GPUPartitionSize")]
    partition_size: String,
    /// The old way to ask for time-sharing, which overrides the new.
    #[serde(rename = "MaxTimeSharedClientsPerGPU")]
    time_shared_clients: u32,
    #[serde(rename = "GPUSharingConfig")]
    sharing: SharingSection,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SharingSection {
    #[serde(rename = "GPUSharingStrategy")]
    strategy: String,
    #[serde(rename = "MaxSharedClientsPerGPU")]
    clients: u32,
}

impl TryFrom<GpuConfigFile> for GkeConfig {
    type Error = String;

    fn try_from(written: GpuConfigFile) -> Result<Self, String> {
        let asked = match written.time_shared_clients {
            0 => (written.sharing.strategy.as_str(), written.sharing.clients),
            clients => ("time-sharing", clients),
        };
        let sharing = match asked {
            ("", 0) => None,
            ("time-sharing", n @ 1..=MAX_REPLICAS) => Some((SharingStrategy::TimeSlicing, n)),
            ("mps", n @ 1..=MAX_REPLICAS) => Some((SharingStrategy::Mps, n)),
            (strategy, clients) => {
                return Err(format!(
                    "GPUSharingConfig: expected the GPUSharingStrategy time-sharing or mps, and 1 to \
                     {MAX_REPLICAS} as MaxSharedClientsPerGPU, found \"{strategy}\" and {clients}"
                ));
            }
        };
        Ok(Self {
            is_partitioned: !written.partition_size.is_empty(),
            sharing,
        })
    }
}

/// The form in which the last good config is saved.
impl From<GkeConfig> for GpuConfigFile {
    fn from(config: GkeConfig) -> Self {
        let (strategy, clients) = match config.sharing {
            None => ("", 0),
            Some((SharingStrategy::TimeSlicing, clients)) => ("time-sharing", clients),
            Some((SharingStrategy::Mps, clients)) => ("mps", clients),
        };
        let strategy = strategy.into();
        Self {
            // It only matters whether there is a size.
            partition_size: if config.is_partitioned { "any" } else { "" }.into(),
            time_shared_clients: 0,
            sharing: SharingSection { strategy, clients },
        }
    }
}

impl GkeConfig {
    /// The file is GKE's and not the user's, so a key that we do not know is not remarked on.
    pub fn read(host: &Dir) -> Result<Self, String> {
        let text = optional(host.text(CONFIG_FILE)).map_err(|it| escape(&it.to_string()))?;
        let name = host.show(CONFIG_FILE);
        let decode = |text: String| -> Result<Self, yaml::Error> {
            match yaml::parse(&name.to_string_lossy(), text.as_bytes())?.first() {
                Some(document) => Ok(document.decode()?.value),
                None => Ok(Self::default()),
            }
        };
        decode(text.unwrap_or_default()).map_err(|error| error.to_string())
    }

    pub fn plan(self, inventory: &Inventory) -> ResourcePlan<'_> {
        let strategy = if self.is_partitioned {
            MigStrategy::Single
        } else {
            MigStrategy::None
        };
        let mut plan = ResourcePlan::unshared(inventory, strategy);
        for units in plan.resources.values_mut() {
            if self.is_partitioned && units.iter().any(|unit| unit.mig.is_none()) {
                units.clear();
                let warning = "no GPU is offered: GPUPartitionSize is set, but MIG is off";
                plan.warnings.push(warning.into());
            }
            // An ID stands for a whole GPU instance.
            let mut ids = BTreeSet::new();
            units.retain(|unit| ids.insert(id(unit)));
            for unit in units {
                unit.replicas = self.sharing.map(|(_, replicas)| replicas);
            }
        }
        plan.bounded()
    }

    /// Whether a container may hold only one replica, on a node with so many `units`.
    pub fn allows_only_one(self, units: usize) -> bool {
        self.sharing
            .is_some_and(|(strategy, _)| strategy == SharingStrategy::TimeSlicing || units > 1)
    }

    /// Adds the mounts and variables of a container that holds `count` IDs, on a GPU that has
    /// `memory_bytes`.
    pub fn add_to(self, grant: &mut Grant, count: usize, memory_bytes: Option<u64>) {
        let mount = |(host, container): (&str, &str), read_only| Mount {
            container_path: container.into(),
            host_path: host.into(),
            read_only,
        };
        grant.mounts.extend(DRIVER_MOUNTS.map(|it| mount(it, true)));
        if let Some((SharingStrategy::Mps, replicas)) = self.sharing {
            grant.mounts.push(mount((MPS_PIPES, MPS_PIPES), false));
            let part = |whole: u64| count as u128 * u128::from(whole) / u128::from(replicas);
            let mut set = |name: &str, value| grant.variables.insert(name.into(), value);
            set("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", part(100).to_string());
            if let Some(bytes) = memory_bytes {
                let limit = format!("0={}M", part(bytes) >> 20);
                set("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", limit);
            }
        }
    }
}

/// As in `nvidia0`, or `nvidia0/gi1` for a MIG device. A GPU without a minor has no device node
/// and is never healthy, but it is counted.
pub fn id(unit: &GpuUnit) -> String {
    match (unit.gpu.minor, unit.mig) {
        (Some(minor), Some(mig)) => format!("nvidia{minor}/gi{}", mig.gpu_instance),
        (Some(minor), None) => format!("nvidia{minor}"),
        (None, _) => unit.uuid().to_owned(),
    }
}
