//! The IDs under which the kubelet knows each device, and back from those to the hardware.

use super::plan_for_host;
use crate::devices::{
    holders::{Assignment, Holder, Route, Routes},
    nvidia::{
        config::NvidiaConfig, dra, facts::HostFacts, gke, inventory::Inventory, plan::GpuUnit,
    },
};

const SEPARATOR: &str = "::";
const GKE_SEPARATOR: &str = "/vgpu";

/// A device's ID, without a replica's number.
pub fn id(unit: &GpuUnit, config: &NvidiaConfig) -> String {
    if config.gke {
        gke::id(unit)
    } else {
        unit.uuid().to_owned()
    }
}

/// What stands between a device's ID and a replica's number.
pub fn separator(config: &NvidiaConfig) -> &'static str {
    if config.gke { GKE_SEPARATOR } else { SEPARATOR }
}

/// How `config` hands each GPU to pods.
pub fn routes(inventory: &Inventory, config: &NvidiaConfig, facts: &HostFacts) -> Routes {
    if config.serves_dra() {
        return dra::routes(inventory);
    }
    let mut routes = Routes::new();
    for (resource, units) in plan_for_host(inventory, config, facts).resources {
        for unit in units {
            let separator = unit.replicas.map_or("", |_| separator(config));
            routes
                .entry(unit.gpu.uuid.clone())
                .or_default()
                .push(Route {
                    resource: resource.clone(),
                    id: id(&unit, config) + separator,
                    replicas: unit.replicas,
                    has_daemon: unit.replicas.is_some() && config.sharing.is_mps() && !config.gke,
                    is_dra: false,
                });
        }
    }
    routes
}

/// Those of the kubelet's `assignments` that are of these GPUs, under any config.
pub fn holders(inventory: &Inventory, assignments: &[Assignment]) -> Vec<Holder> {
    let gpus = inventory.gpus.iter();
    let units = gpus.flat_map(|gpu| GpuUnit::parts(gpu).chain([GpuUnit::whole(gpu)]));
    let units: Vec<_> = units.map(|unit| (unit, gke::id(&unit))).collect();
    let holder = |assignment: &Assignment| {
        let id = assignment
            .id
            .split(SEPARATOR)
            .next()?
            .split(GKE_SEPARATOR)
            .next()?;
        // Other plugins may use an ID such as GKE's `nvidia0` too.
        let is_ours = assignment.resource.starts_with("nvidia.com/");
        let (unit, _) = units
            .iter()
            .find(|(unit, gke_id)| unit.uuid() == id || (is_ours && gke_id == id))?;
        Some(Holder {
            gpu: unit.gpu.uuid.clone(),
            device: unit.uuid().into(),
            assignment: assignment.clone(),
        })
    };
    assignments.iter().filter_map(holder).collect()
}
