//! Works out what each zone has, and what is free. Pure.

use std::collections::{BTreeMap, BTreeSet};

use super::machine::MachineTopology;
use crate::{
    api::v1::{Amounts, Zone},
    worker::kubelet::{
        KubeletListing,
        api::{ContainerDevices, ContainerMemory, PodResources, TopologyInfo},
    },
};

const CPU: &str = "cpu";

/// The resources of each NUMA node. Devices and memory on a NUMA node that the machine does not
/// have are skipped.
type ZoneResources = BTreeMap<u32, BTreeMap<String, Amounts>>;

/// The result does not depend on the order in which the kubelet lists things, which is random.
pub fn zones(
    machine: &MachineTopology,
    listing: &KubeletListing,
    excludes: impl Fn(&str) -> bool,
) -> Vec<Zone> {
    let mut zone_resources: ZoneResources =
        (machine.nodes.keys().map(|&id| (id, BTreeMap::new()))).collect();
    count_devices(&mut zone_resources, listing);
    count_memory(&mut zone_resources, machine, listing);
    let allocatable = listing.allocatable.cpu_ids.iter().copied().collect();
    let pinned = pinned_cpus(machine, &allocatable, &listing.pods);

    let zones = machine.nodes.iter().zip(zone_resources.into_values());
    let zones = zones.map(|((&id, node), mut resources)| {
        let for_pods = &node.cpus & &allocatable;
        // To a scheduler, a resource that no zone lists is not tied to zones, while 0 means that
        // none is left. So CPUs that the kubelet does not pin are listed only if the zone has
        // nothing else.
        if !for_pods.is_empty() || resources.is_empty() {
            let cpus = Amounts {
                capacity: node.cpus.len() as u64,
                allocatable: for_pods.len() as u64,
                available: for_pods.difference(&pinned).count() as u64,
            };
            resources.insert(CPU.into(), cpus);
        }
        resources.retain(|name, _| !excludes(name));
        let costs = Some(node.distances.clone()).filter(|it| it.len() == machine.nodes.len());
        Zone {
            id,
            costs: costs.unwrap_or_default(),
            resources,
        }
    });
    zones.collect()
}

/// Since Kubernetes 1.23, a container is listed with only the CPUs that are its alone. Before, any
/// other was listed with the shared pool, which is known by having the reserved CPUs in it.
fn pinned_cpus(
    machine: &MachineTopology,
    allocatable: &BTreeSet<i64>,
    pods: &[PodResources],
) -> BTreeSet<i64> {
    let all = machine.nodes.values().flat_map(|node| &node.cpus);
    let reserved: Vec<_> = all.filter(|id| !allocatable.contains(id)).collect();
    let is_shared =
        |ids: &[i64]| !reserved.is_empty() && reserved.iter().all(|id| ids.contains(id));
    let lists = pods.iter().flat_map(|pod| {
        let of_containers = pod.containers.iter().map(|it| &it.cpu_ids);
        of_containers.chain([&pod.cpu_ids])
    });
    (lists.filter(|ids| !is_shared(ids)).flatten().copied()).collect()
}

/// A device on several nodes counts in each, and once allocated is free in none.
fn count_devices(zone_resources: &mut ZoneResources, listing: &KubeletListing) {
    let containers = listing.pods.iter().flat_map(|pod| &pod.containers);
    let allocated: BTreeSet<_> = containers
        .flat_map(|it| &it.devices)
        .flat_map(ids)
        .collect();
    let mut placed = BTreeSet::new();
    for devices in &listing.allocatable.devices {
        let nodes = numa_nodes(devices.topology.as_ref());
        for node in nodes
            .into_iter()
            .filter(|it| zone_resources.contains_key(it))
        {
            placed.extend(ids(devices).map(|device| (node, device)));
        }
    }
    for (node, device @ (name, _)) in placed {
        let resources = zone_resources.entry(node).or_default();
        let amounts = resources.entry(name.into()).or_default();
        amounts.capacity += 1;
        amounts.allocatable += 1;
        amounts.available += u64::from(!allocated.contains(&device));
    }
}

/// Each device, by its resource and its ID.
fn ids(devices: &ContainerDevices) -> impl Iterator<Item = (&str, &str)> {
    (devices.device_ids.iter()).map(|id| (devices.resource_name.as_str(), id.as_str()))
}

fn count_memory(
    zone_resources: &mut ZoneResources,
    machine: &MachineTopology,
    listing: &KubeletListing,
) {
    for block in &listing.allocatable.memory {
        let name = &block.memory_type;
        for id in numa_nodes(block.topology.as_ref()) {
            if let Some((node, resources)) = machine.nodes.get(&id).zip(zone_resources.get_mut(&id))
            {
                let amounts = resources.entry(name.clone()).or_default();
                amounts.allocatable = amounts.allocatable.saturating_add(block.size);
                amounts.available = amounts.allocatable;
                amounts.capacity = node.capacity(name).unwrap_or(amounts.allocatable);
            }
        }
    }

    // A block that spans several NUMA nodes is taken from each in turn, as the kubelet does. The
    // blocks that span the fewest nodes are subtracted first.
    let allocated = listing.pods.iter().flat_map(allocated_memory);
    let mut allocated: Vec<_> = allocated
        .map(|block| (numa_nodes(block.topology.as_ref()), block))
        .collect();
    allocated.sort_by_cached_key(|(nodes, _)| (nodes.len(), nodes.clone()));
    for (nodes, block) in allocated {
        let mut left = block.size;
        for id in nodes {
            let resources = zone_resources.get_mut(&id);
            if let Some(amounts) = resources.and_then(|it| it.get_mut(&block.memory_type)) {
                let taken = left.min(amounts.available);
                amounts.available -= taken;
                left -= taken;
            }
        }
    }
}

/// What a pod holds as a whole includes what its containers do.
fn allocated_memory(pod: &PodResources) -> impl Iterator<Item = &ContainerMemory> {
    let containers = pod.containers.iter().filter(|_| pod.memory.is_empty());
    containers.flat_map(|it| &it.memory).chain(&pod.memory)
}

/// Device plugins pass on the kernel's -1 for "none".
fn numa_nodes(topology: Option<&TopologyInfo>) -> Vec<u32> {
    let nodes = topology.into_iter().flat_map(|it| &it.nodes);
    nodes.filter_map(|node| node.id.try_into().ok()).collect()
}
