//! What one control daemon is to do.

use std::{collections::BTreeMap, path::Path};

use super::folders::MpsFolders;
use crate::devices::{
    holders::Routes,
    nvidia::{
        config::NvidiaConfig,
        inventory::Inventory,
        plan::{MpsResource, mps_resources, routed_mps_resources},
    },
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DaemonSpec {
    pub folders: MpsFolders,
    /// In the order in which the daemon numbers them.
    gpus: Vec<SharedGpu>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct SharedGpu {
    uuid: String,
    replicas: u32,
    memory_bytes: Option<u64>,
}

/// By resource. The worker's `routes` override `config`, since a change of that may have to wait for
/// pods or for the end of a pause. They are empty if no worker has seen a GPU.
pub fn daemon_specs(
    host_root: &Path,
    inventory: &Inventory,
    config: &NvidiaConfig,
    routes: &Routes,
) -> BTreeMap<String, DaemonSpec> {
    let spec = |MpsResource { name, gpus }| {
        let gpus = gpus.into_iter().map(|(gpu, replicas)| SharedGpu {
            uuid: gpu.uuid.clone(),
            replicas,
            memory_bytes: gpu.memory_bytes,
        });
        let spec = DaemonSpec {
            folders: MpsFolders::new(host_root, config, &name),
            gpus: gpus.collect(),
        };
        (name, spec)
    };
    let resources = if routes.is_empty() {
        mps_resources(inventory, config)
    } else {
        routed_mps_resources(inventory, routes)
    };
    resources.into_iter().map(spec).collect()
}

impl DaemonSpec {
    pub fn uuids(&self) -> impl Iterator<Item = &str> {
        self.gpus.iter().map(|gpu| gpu.uuid.as_str())
    }

    /// The commands that hold each client to its share.
    pub fn limits(&self) -> Vec<String> {
        // The daemon accepts a UUID here, but does not apply that limit.
        let memory = self.gpus.iter().enumerate().filter_map(|(index, gpu)| {
            let mib = gpu.memory_bytes?.checked_div(gpu.replicas.into())? >> 20;
            (mib > 0).then(|| format!("set_default_device_pinned_mem_limit {index} {mib}M"))
        });
        // The daemon has one thread limit for all its GPUs, so the GPU with the most replicas
        // decides it.
        let most = self.gpus.iter().map(|gpu| gpu.replicas).fold(1, u32::max);
        let threads = format!("set_default_active_thread_percentage {}", 100 / most);
        memory.chain([threads]).collect()
    }

    /// Whether `wanted` differs from this only by GPUs that `inventory` lacks.
    pub fn covers(&self, wanted: &Self, inventory: &Inventory) -> bool {
        self.restricted_to(inventory) == wanted.restricted_to(inventory)
    }

    /// This without the GPUs that `inventory` lacks.
    pub fn restricted_to(&self, inventory: &Inventory) -> Self {
        let mut spec = self.clone();
        spec.gpus.retain(|gpu| inventory.gpu(&gpu.uuid).is_some());
        spec
    }
}
