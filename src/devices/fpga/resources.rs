//! What the FPGAs are offered as in each mode, and what a pod gets. Pure.

use std::{collections::BTreeMap, sync::Arc};

use super::{hook, sysfs::Board};
use crate::{
    api::fpga::{Mode, RESOURCE_PREFIX, function_resource, region_resource},
    devices::resource::{Device, DeviceNode, Grant, Resource, Resources},
};

/// What the driver reads from a board whose firmware has crashed.
const CRASHED: &str = "ffffffffffffffffffffffffffffffff";
/// A port cannot be read while it is being programmed, which takes a scan or two.
const MAX_FAILED_SCANS: u8 = 2;
const CONTAINER_MODE_ANNOTATION: &str = "com.intel.fpga.mode";

/// One device: a port in mode `af`, and otherwise a region.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FpgaDevice {
    pub resource: String,
    pub device: Device,
    pub grant: Result<Grant, String>,
}

pub fn fpga_devices<'a>(boards: impl Iterator<Item = &'a Board>, mode: Mode) -> Vec<FpgaDevice> {
    if mode == Mode::Af {
        return boards.flat_map(functions).collect();
    }
    let mut by_fme = BTreeMap::<_, (_, Vec<_>)>::new();
    for board in boards {
        let (_, ports) = by_fme.entry(&board.fme).or_insert((board, Vec::new()));
        ports.extend(board.ports.iter().map(|port| node(&port.name)));
    }
    let regions = by_fme.into_values();
    (regions.map(|(board, ports)| region(board, ports, mode))).collect()
}

fn functions(board: &Board) -> impl Iterator<Item = FpgaDevice> {
    board.ports.iter().filter_map(|port| {
        let afu_id = port.afu_id.as_deref()?;
        Some(FpgaDevice {
            resource: function_resource(&board.interface_id, afu_id)?,
            device: Device {
                id: port.name.clone(),
                healthy: afu_id != CRASHED && board.failed_scans <= MAX_FAILED_SCANS,
                numa_node: board.numa_node,
            },
            grant: Ok(Grant {
                nodes: vec![node(&port.name)],
                ..Grant::default()
            }),
        })
    })
}

fn region(board: &Board, ports: Vec<DeviceNode>, mode: Mode) -> FpgaDevice {
    let mut grant = Grant {
        nodes: ports,
        ..Grant::default()
    };
    if mode == Mode::Region {
        let value = format!("{RESOURCE_PREFIX}{mode}");
        grant
            .annotations
            .insert(CONTAINER_MODE_ANNOTATION.into(), value);
        grant.cdi_devices.push(hook::device(&board.fme));
    } else {
        grant.nodes.push(node(&board.fme));
    }
    FpgaDevice {
        resource: region_resource(&board.interface_id),
        device: Device {
            id: board.fme.clone(),
            healthy: board.interface_id != CRASHED && board.failed_scans <= MAX_FAILED_SCANS,
            numa_node: board.numa_node,
        },
        grant: Ok(grant),
    }
}

fn node(name: &str) -> DeviceNode {
    DeviceNode {
        container_path: format!("/dev/{name}"),
        host_path: format!("/dev/{name}"),
        permissions: "rw",
    }
}

pub fn group(fpga_devices: &[FpgaDevice]) -> Resources {
    let mut by_name = BTreeMap::<_, Fpgas>::new();
    for fpga in fpga_devices {
        let fpgas = by_name.entry(fpga.resource.clone()).or_default();
        fpgas.devices.push(fpga.device.clone());
        (fpgas.grants).insert(fpga.device.id.clone(), fpga.grant.clone());
    }
    let share = |(name, fpgas)| (name, Arc::new(fpgas) as Arc<dyn Resource>);
    by_name.into_iter().map(share).collect()
}

#[derive(Default)]
struct Fpgas {
    devices: Vec<Device>,
    /// By ID.
    grants: BTreeMap<String, Result<Grant, String>>,
}

impl Resource for Fpgas {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn allocate(&self, ids: &[String]) -> Result<Grant, String> {
        let mut all = Grant::default();
        for grant in ids.iter().filter_map(|id| self.grants.get(id)) {
            let grant = grant.clone()?;
            all.nodes.extend(grant.nodes);
            all.annotations.extend(grant.annotations);
            all.cdi_devices.extend(grant.cdi_devices);
        }
        Ok(all)
    }
}
