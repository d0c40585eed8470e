//! What the kubelet is offered: the plan's devices, with their IDs and their health.

mod grant;
mod routes;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

pub use self::routes::{holders, routes};
use self::{grant::AllocationConfig, routes::separator};
use super::{
    config::NvidiaConfig,
    dra,
    facts::{CONTROL_NODES, HostFacts, IMEX_NODE, MIG_MINORS, under},
    inventory::{Gpu, Inventory},
    plan::{GpuUnit, ResourcePlan, plan},
    prefer::{HardwareSlot, by_links, by_use},
};
use crate::{
    devices::{
        cordons::{GpuResource, GpuResources},
        health::UnhealthyReasons,
        resource::{Device, Grant, Resource},
    },
    text::escape,
};

pub struct OfferedResources {
    pub resources: GpuResources,
    /// Why devices are missing, or unhealthy for a reason that is not the hardware's.
    pub warnings: Vec<String>,
}

pub fn offer(
    inventory: &Arc<Inventory>,
    unhealthy: &UnhealthyReasons,
    config: &Arc<NvidiaConfig>,
    facts: &HostFacts,
) -> OfferedResources {
    let allocation = Arc::new(AllocationConfig::new(config, facts));
    let plan = plan_for_host(inventory, config, facts);
    let mut warnings = plan.warnings;
    if config.serves_dra() {
        warnings.extend(dra::units(inventory).1);
    }
    let is_ready = plan.resources.is_empty() || check_host(config, facts, &mut warnings);
    let mut resources = GpuResources::new();
    for (name, units) in plan.resources {
        let mut resource = NvidiaResource {
            name: name.clone(),
            devices: Vec::new(),
            slots: Vec::new(),
            members: Vec::new(),
            inventory: Arc::clone(inventory),
            allocation: Arc::clone(&allocation),
        };
        for unit in units {
            let nodes = nodes(&unit, config, facts).map_err(|lack| {
                warnings.push(format!("GPU {} is unhealthy: {lack}", unit.index()));
            });
            let healthy = is_ready && nodes.is_ok() && unit.why_unhealthy(unhealthy).is_none();
            resource.add(&unit, nodes.unwrap_or_default(), healthy);
        }
        resources.insert(name, Arc::new(resource));
    }
    OfferedResources {
        resources,
        warnings,
    }
}

fn plan_for_host<'a>(
    inventory: &'a Inventory,
    config: &NvidiaConfig,
    facts: &HostFacts,
) -> ResourcePlan<'a> {
    if config.gke && config.serves_plugin() {
        facts.gke.unwrap_or_default().plan(inventory)
    } else {
        plan(inventory, config)
    }
}

/// Whether the host has what no container can do without. Warns of all that it lacks.
fn check_host(config: &NvidiaConfig, facts: &HostFacts, warnings: &mut Vec<String>) -> bool {
    let mut is_ready = true;
    let mut lacks = |node, is_needed: bool| {
        let path = escape(&under(config.dev_root(), node));
        is_ready &= !is_needed;
        warnings.push(if is_needed {
            format!("all GPUs are unhealthy: the host has no {path}")
        } else {
            format!("containers do not get {path}: the host has none")
        });
    };
    if config.passes_nodes() {
        // NVIDIA's runtime makes these two if they are missing. On GKE nothing would.
        for node in CONTROL_NODES
            .into_iter()
            .take(if config.gke { 2 } else { 1 })
        {
            if !facts.control_nodes.iter().flatten().any(|&it| it == node) {
                lacks(node, config.gke);
            }
        }
    }
    if !config.gke && config.imex.is_wanted() && !facts.gives_imex(config) {
        lacks(IMEX_NODE, config.imex.required);
    }
    is_ready
}

/// The device nodes of `unit` itself, if the kubelet is to be given any.
fn nodes(unit: &GpuUnit, config: &NvidiaConfig, facts: &HostFacts) -> Result<Vec<String>, String> {
    if !config.passes_nodes() {
        return Ok(Vec::new());
    }
    let minor = (unit.gpu.minor).ok_or("NVML does not name its device node")?;
    let mut nodes = vec![format!("/dev/nvidia{minor}")];
    if let Some(mig) = unit.mig {
        let instance = format!("gpu{minor}/gi{}", mig.gpu_instance);
        let compute = format!("{instance}/ci{}", mig.compute_instance);
        for name in [instance, compute].map(|it| it + "/access") {
            let minor = facts.mig_minors.as_ref().and_then(|it| it.get(&name));
            let minor = minor.ok_or_else(|| format!("{MIG_MINORS} has no {name}"))?;
            nodes.push(format!("/dev/nvidia-caps/nvidia-cap{minor}"));
        }
    }
    Ok(nodes)
}

/// One resource.
struct NvidiaResource {
    name: String,
    devices: Vec<Device>,
    /// The hardware behind each of `devices`.
    slots: Vec<HardwareSlot>,
    members: Vec<ResourceMember>,
    inventory: Arc<Inventory>,
    allocation: Arc<AllocationConfig>,
}

/// A GPU or a MIG device, which has one ID, or one for each replica.
struct ResourceMember {
    /// Without a replica's number.
    id: String,
    runtime_id: String,
    is_shared: bool,
    memory_bytes: Option<u64>,
    nodes: Vec<String>,
}

impl NvidiaResource {
    fn separator(&self) -> &'static str {
        separator(&self.allocation.config)
    }

    fn add(&mut self, unit: &GpuUnit, nodes: Vec<String>, healthy: bool) {
        let id = routes::id(unit, &self.allocation.config);
        let separator = self.separator();
        let ids = match unit.replicas {
            Some(replicas) => (0..replicas)
                .map(|n| format!("{id}{separator}{n}"))
                .collect(),
            None => vec![id.clone()],
        };
        self.devices.extend(ids.into_iter().map(|id| Device {
            id,
            healthy,
            numa_node: unit.gpu.numa_node,
        }));
        let slot = HardwareSlot {
            gpu: unit.gpu.index,
            mig: unit.mig.map(|mig| mig.index),
        };
        self.slots.resize(self.devices.len(), slot);
        self.members.push(ResourceMember {
            id,
            runtime_id: unit.runtime_id(self.allocation.config.flags.plugin.device_id_strategy),
            is_shared: unit.replicas.is_some(),
            memory_bytes: unit.gpu.memory_bytes,
            nodes,
        });
    }

    /// The index in `members` of the one that `id` stands for.
    fn member_of(&self, id: &str) -> Option<usize> {
        let id = id.split_once(self.separator()).map_or(id, |(id, _)| id);
        self.members.iter().position(|member| member.id == id)
    }

    /// The GPU behind the device at `index`.
    fn gpu(&self, index: usize) -> Option<&Gpu> {
        let slot = self.slots.get(index)?;
        self.inventory.gpus.iter().find(|gpu| gpu.index == slot.gpu)
    }

    /// The best choice by links, if it is among whole GPUs that are not shared. All numbers but
    /// `size` are indexes into `devices`.
    fn closest(&self, available: &[usize], required: &[usize], size: usize) -> Option<Vec<usize>> {
        let others = available.iter().filter(|index| !required.contains(index));
        let (mut indexes, mut gpus) = (Vec::new(), Vec::new());
        for &index in required.iter().chain(others) {
            let slot = self.slots[index];
            if slot.mig.is_some() || self.devices[index].id.contains(self.separator()) {
                return None;
            }
            indexes.push(index);
            gpus.push(self.gpu(index)?);
        }
        let chosen = by_links(&gpus, &(0..required.len()).collect::<Vec<_>>(), size);
        Some(chosen.into_iter().map(|gpu| indexes[gpu]).collect())
    }
}

impl GpuResource for NvidiaResource {
    fn gpu_of(&self, index: usize) -> Option<&str> {
        Some(&self.gpu(index)?.uuid)
    }
}

impl Resource for NvidiaResource {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn allocate(&self, ids: &[String]) -> Result<Grant, String> {
        let mut seen = BTreeSet::new();
        let members: Vec<_> = (ids.iter().filter_map(|id| self.member_of(id)))
            .filter(|&index| seen.insert(index))
            .map(|index| &self.members[index])
            .collect();
        let only_one = match self.allocation.gke {
            Some(gke) => gke.allows_only_one(self.members.len()),
            None => self.allocation.config.sharing.allows_only_one(),
        };
        if only_one && ids.len() > 1 && members.iter().any(|member| member.is_shared) {
            return Err(format!(
                "{} is shared on this node, so a container may ask for 1, not {}",
                self.name,
                ids.len()
            ));
        }
        Ok(self.allocation.grant(&self.name, &members, ids.len()))
    }

    fn prefer(&self, available: &[String], required: &[String], size: usize) -> Vec<String> {
        let ids = self.devices.iter().map(|device| device.id.as_str());
        let indexes: HashMap<_, _> = ids.zip(0_usize..).collect();
        let [available, required] = [available, required].map(|ids| -> Vec<_> {
            (ids.iter()
                .filter_map(|id| indexes.get(id.as_str()).copied()))
            .collect()
        });
        let policy = self
            .allocation
            .config
            .flags
            .plugin
            .shared_devices_allocation_policy;
        let chosen = (self.closest(&available, &required, size))
            .unwrap_or_else(|| by_use(&self.slots, &available, &required, size, policy));
        (chosen
            .into_iter()
            .map(|index| self.devices[index].id.clone()))
        .collect()
    }
}
