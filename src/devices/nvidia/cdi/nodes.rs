//! Finds device nodes. A container cannot start if its spec names one that is not there.

use std::collections::BTreeMap;

use crate::{
    devices::nvidia::{
        facts::{CONTROL_NODES, ExtraKind, MIG_MINORS, parse_mig_minors},
        inventory::{Gpu, Inventory},
        plan::{GpuUnit, has_mig_on},
    },
    files::root::Root,
};

/// The `NVML_GPU_INSTANCE_PROFILE_*` constants of MIG devices that can draw.
const GRAPHICS_PROFILES: [u32; 4] = [10, 11, 12, 17];

#[derive(Debug, Default)]
pub struct DriverNodes {
    pub control: Vec<String>,
    /// By the UUID of a GPU or a MIG device. It lacks those whose nodes are unknown.
    pub devices: BTreeMap<String, DeviceNodes>,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceNodes {
    pub paths: Vec<String>,
    /// The target of each link in `/dev/dri/by-path`.
    pub links: BTreeMap<String, String>,
}

impl DriverNodes {
    /// A device's own nodes are listed without checking that they exist. An error from the runtime
    /// is better than a container that starts without its GPU.
    pub fn find(dev: &Root, host: &Root, inventory: &Inventory) -> Self {
        let has_mig = inventory.gpus.iter().any(has_mig_on);
        let minors = if has_mig {
            parse_mig_minors(&host.text(MIG_MINORS))
        } else {
            BTreeMap::new()
        };
        let capability = |name: String| {
            let minor = minors.get(&name)?;
            Some(format!("/dev/nvidia-caps/nvidia-cap{minor}"))
        };
        let mut devices = BTreeMap::new();
        for gpu in &inventory.gpus {
            let Some(minor) = gpu.minor else { continue };
            let graphics = graphics(dev, host, gpu);
            let nodes = |unit: GpuUnit| {
                let draws = unit
                    .mig
                    .is_none_or(|mig| GRAPHICS_PROFILES.contains(&mig.profile_constant));
                let mut nodes = if draws {
                    graphics.clone()
                } else {
                    DeviceNodes::default()
                };
                nodes.paths.insert(0, format!("/dev/nvidia{minor}"));
                if let Some(mig) = unit.mig {
                    let instance = format!("gpu{minor}/gi{}", mig.gpu_instance);
                    nodes.paths.extend([
                        capability(format!("{instance}/access"))?,
                        capability(format!("{instance}/ci{}/access", mig.compute_instance))?,
                    ]);
                }
                Some((unit.uuid().to_owned(), nodes))
            };
            devices.extend(units(gpu).filter_map(nodes));
        }
        let control = CONTROL_NODES.into_iter().filter(|node| dev.has(node));
        Self {
            control: control.map(Into::into).collect(),
            devices,
        }
    }

    /// Why a container could not use a device, by its UUID.
    pub fn unusable(&self, dev: &Root, inventory: &Inventory) -> BTreeMap<String, String> {
        let [control, uvm, ..] = CONTROL_NODES;
        let why = |unit: GpuUnit| {
            let Some(own) = self.devices.get(unit.uuid()) else {
                return Some("the driver does not say which device nodes it has".to_owned());
            };
            let mut needed = own.paths.iter().map(String::as_str).chain([control, uvm]);
            let missing = needed.find(|path| !dev.has(path))?;
            let advice = if missing == uvm {
                "run nvidia-modprobe -u -c 0 on the host"
            } else {
                "check nvidiaDevRoot"
            };
            Some(format!("the host has no {missing}; {advice}"))
        };
        (inventory.gpus.iter().flat_map(units))
            .filter_map(|unit| Some((unit.uuid().to_owned(), why(unit)?)))
            .collect()
    }
}

/// The GPU itself, and its MIG devices. The GPU is included even with MIG on, since the MIG
/// strategy `none` hands it out whole.
pub fn units(gpu: &Gpu) -> impl Iterator<Item = GpuUnit<'_>> {
    [GpuUnit::whole(gpu)].into_iter().chain(GpuUnit::parts(gpu))
}

fn graphics(dev: &Root, host: &Root, gpu: &Gpu) -> DeviceNodes {
    let names = host.names(&format!("/sys/bus/pci/devices/{}/drm", gpu.bus_id));
    let paths = names.iter().map(|name| format!("/dev/dri/{name}"));
    let paths: Vec<_> = paths.filter(|path| dev.has(path)).collect();
    let link = |kind| {
        let link = format!("/dev/dri/by-path/pci-{}-{kind}", gpu.bus_id);
        let node = dev.resolve(&link).filter(|node| paths.contains(node))?;
        Some((link, node.replacen("/dev/dri", "..", 1)))
    };
    let links = ["card", "render"].into_iter().filter_map(link).collect();
    DeviceNodes { paths, links }
}

/// What a class such as `gds` adds to a container.
#[derive(Debug)]
pub struct ExtraFiles {
    pub kind: ExtraKind,
    pub nodes: Vec<String>,
    /// In the driver's root, by the path that a container has them at.
    pub files: BTreeMap<String, String>,
}

impl ExtraFiles {
    pub fn find(kind: ExtraKind, dev: &Root, driver: &Root) -> Self {
        let (folder, starts, files): (_, &[_], &[_]) = match kind {
            ExtraKind::Gds => ("/dev", &["nvidia-fs"], &["/run/udev", "/etc/cufile.json"]),
            ExtraKind::Mofed => ("/dev/infiniband", &["uverbs", "rdma_cm"], &[]),
            ExtraKind::Gdrcopy => ("/dev", &["gdrdrv"], &[]),
        };
        let mut nodes = dev.names(folder);
        nodes.retain(|name| starts.iter().any(|start| name.starts_with(start)));
        let files = files.iter().filter(|_| !nodes.is_empty());
        Self {
            kind,
            files: files
                .filter_map(|&file| Some((file.into(), driver.resolve(file)?)))
                .collect(),
            nodes: nodes
                .iter()
                .map(|name| format!("{folder}/{name}"))
                .collect(),
        }
    }
}
