//! Reads the RDMA ports in `/sys/class/infiniband`, which has those of Ethernet adapters too.

use std::{collections::BTreeSet, fs, io::Read, path::Path};

use crate::{
    devices::boot::boot_id,
    files::dir::{Dir, ReadError, optional},
    text::showable,
};

const CLASS: &str = "sys/class/infiniband";
/// Far above a machine with sixteen adapters of 128 virtual functions each.
pub const MAX_PORTS: usize = 4096;
/// The most bytes of a name or a value. The kernel's own limit on a device's name is 63.
const MAX_TEXT_BYTES: usize = 64;
/// In a guest, only the PCI IDs show that an adapter is one of Mellanox's virtual functions.
const MELLANOX: &str = "0x15b3";
const MELLANOX_VFS: [&str; 8] = [
    "0x1004", "0x1012", "0x1014", "0x1016", "0x1018", "0x101a", "0x101c", "0x101e",
];
/// It is `N` if a device can be moved into a pod's network namespace, and so out of our sight.
const SHARED_NETNS: &str = "sys/module/ib_core/parameters/netns_mode";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Port {
    /// As in `mlx5_0`.
    pub device: String,
    pub number: u32,
    /// The adapter's PCI address, which unlike its name stays when udev or a driver renames it.
    pub address: Option<String>,
    /// Also true of a device that is only software.
    pub is_virtual_function: bool,
    pub link_layer: Option<String>,
    /// As in `ACTIVE`. `None` if it cannot be read, or is not a state.
    pub state: Option<String>,
    /// In Gb/s, rounded down.
    pub rate: Option<u32>,
    /// How often the link has gone down, by the adapter's own count.
    pub link_downed: Option<u64>,
}

impl Port {
    /// As in `mlx5_0/1`.
    pub fn name(&self) -> String {
        format!("{}/{}", self.device, self.number)
    }

    /// What tells it from other ports, also after a reboot.
    pub fn key(&self) -> String {
        format!(
            "{}/{}",
            self.address.as_ref().unwrap_or(&self.device),
            self.number
        )
    }

    pub fn is_up(&self) -> Option<bool> {
        Some(self.state.as_ref()?.starts_with("ACTIVE"))
    }
}

pub struct PortScan {
    /// `None` if the kernel has no RDMA class, which says nothing of the hardware.
    pub ports: Result<Option<Vec<Port>>, String>,
    pub boot_id: Option<String>,
}

impl PortScan {
    /// Blocks, since the driver may ask the adapter's firmware.
    pub fn read(host_root: &Path) -> Self {
        Self {
            ports: ports(&Dir::root(host_root)).map_err(|error| error.to_string()),
            boot_id: boot_id(host_root),
        }
    }
}

/// Those of the ports with these [keys](Port::key) whose adapter a guest or a pod may have. Blocks.
pub fn handed_over(host_root: &Path, keys: Vec<String>) -> BTreeSet<String> {
    let is_exclusive = Dir::root(host_root)
        .text(SHARED_NETNS)
        .is_ok_and(|it| it == "N");
    let is_handed_over = |key: &String| {
        let address = key.split('/').next().unwrap_or_default();
        let link = fs::read_link(
            host_root
                .join("sys/bus/pci/devices")
                .join(address)
                .join("driver"),
        );
        link.is_ok_and(|driver| {
            is_exclusive
                || driver.to_string_lossy().contains("vfio")
                || driver.ends_with("pci-stub")
        })
    };
    keys.into_iter().filter(is_handed_over).collect()
}

fn ports(root: &Dir) -> Result<Option<Vec<Port>>, ReadError> {
    let Some(class) = optional(root.enter(CLASS))? else {
        return Ok(None);
    };
    let mut ports = Vec::new();
    for (device, adapter) in class.folders()? {
        let link = fs::read_link(adapter.path().join("device")).ok();
        let address = link.and_then(|it| Some(showable(it.file_name()?.to_str()?, MAX_TEXT_BYTES)));
        let id = |name| value(&adapter, name).unwrap_or_default();
        let is_virtual_function = adapter.has("device/physfn")?
            || adapter.has("parent")?
            || (id("device/vendor") == MELLANOX && MELLANOX_VFS.contains(&&*id("device/device")));
        let folders = optional(adapter.enter("ports").and_then(|it| it.folders()))?;
        for (number, port) in folders.unwrap_or_default() {
            let Ok(number) = number.parse() else { continue };
            if ports.len() == MAX_PORTS {
                let cause = std::io::Error::other(format!("it has more than {MAX_PORTS} ports"));
                return Err(ReadError::new(root.show(CLASS), cause));
            }
            let first_number = |text: String| text.split([' ', '.']).next()?.parse().ok();
            ports.push(Port {
                device: showable(&device, MAX_TEXT_BYTES),
                number,
                address: address.clone(),
                is_virtual_function,
                link_layer: value(&port, "link_layer"),
                state: value(&port, "state").and_then(|text| state(&text)),
                rate: value(&port, "rate").and_then(first_number),
                link_downed: (!is_virtual_function)
                    .then(|| value(&port, "counters/link_downed")?.parse().ok())
                    .flatten(),
            });
        }
    }
    Ok(Some(ports))
}

/// `None` if the file cannot be read, as `rate` cannot on some ports that are down.
fn value(port: &Dir, name: &str) -> Option<String> {
    let mut bytes = Vec::new();
    port.open(name)
        .ok()?
        .take(MAX_TEXT_BYTES as u64)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(showable(
        String::from_utf8_lossy(&bytes).trim(),
        MAX_TEXT_BYTES,
    ))
}

/// `ACTIVE`, of `4: ACTIVE`.
fn state(text: &str) -> Option<String> {
    let (_, name) = text.split_once(": ")?;
    ["DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"]
        .contains(&name)
        .then(|| name.into())
}
