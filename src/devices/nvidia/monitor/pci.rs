//! What the kernel says: which NVIDIA GPUs are on the PCI bus, and which boot this is.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs, io,
    os::unix::fs::DirEntryExt,
    path::Path,
};

use crate::{
    devices::{boot::boot_id, nvidia::inventory::Inventory},
    files::dir::{Dir, ReadError, optional},
};

const DEVICES: &str = "sys/bus/pci/devices";
const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: u32 = 0x03;

/// By bus ID.
pub type Cards = BTreeMap<String, Card>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub class: u32,
    /// Negative where there is none. `None` if it could not be read.
    pub numa_node: Option<i32>,
    pub driver: Option<String>,
    /// The PCI device ID, which names the model. Empty if it could not be read.
    pub model: String,
    /// Its root complex, as in `pci0000:00`.
    pub root: Option<String>,
    /// Changes if the card is removed and found again.
    pub inode: u64,
}

impl Card {
    /// Handed to a virtual machine, so out of NVML's reach on purpose.
    pub fn is_passed_through(&self) -> bool {
        self.driver
            .as_ref()
            .is_some_and(|name| name.contains("vfio") || name == "pci-stub")
    }
}

#[derive(Clone, Debug)]
pub struct PciScan {
    pub cards: Result<Cards, String>,
    /// The driver has a GPU, and the bus has none, as in a sandbox or on a Tegra.
    pub has_gpu_off_the_bus: bool,
    /// The bus has no GPU, and this is a kind of machine whose GPU would not be on it.
    pub platform: Option<&'static str>,
    pub boot_id: Option<String>,
    /// The devices that are not NVIDIA GPUs, by name and inode. There can be hundreds, so they are
    /// remembered and not read again.
    others: BTreeSet<(OsString, u64)>,
}

impl PciScan {
    pub fn unknown(reason: String) -> Self {
        Self {
            cards: Err(reason),
            has_gpu_off_the_bus: false,
            platform: None,
            boot_id: None,
            others: BTreeSet::new(),
        }
    }

    pub fn read_again(self, host_root: &Path) -> Self {
        let root = Dir::root(host_root);
        let mut others = BTreeSet::new();
        let cards = cards(&root, &self.others, &mut others).map_err(|error| error.to_string());
        let has_none = cards.as_ref().is_ok_and(Cards::is_empty);
        Self {
            has_gpu_off_the_bus: has_none && has_gpu_node(&root),
            platform: has_none.then(|| platform(&root)).flatten(),
            cards,
            boot_id: boot_id(host_root),
            others,
        }
    }

    /// How many GPUs NVML should find. `None` if the bus cannot be read.
    pub fn gpu_count(&self) -> Option<usize> {
        let cards = self.cards.as_ref().ok()?;
        Some(
            cards
                .values()
                .filter(|card| !card.is_passed_through())
                .count(),
        )
    }

    /// The addresses of the GPUs that NVML should find, given that it has found `inventory`. A card
    /// without a driver counts only beside others of its model, since the driver may be too new for
    /// an old card that only drives the console.
    pub fn expected_gpus(&self, inventory: &Inventory) -> Option<BTreeSet<&str>> {
        let cards = self.cards.as_ref().ok()?;
        let known = || {
            inventory
                .gpus
                .iter()
                .filter_map(|gpu| cards.get(&gpu.bus_id))
        };
        let is_expected = |id: &str, card: &Card| match card.driver.as_deref() {
            _ if inventory.gpus.iter().any(|gpu| gpu.bus_id == id) => true,
            Some(driver) => driver == "nvidia",
            None => known().any(|other| other.model == card.model),
        };
        let expected = cards.iter().filter(|(id, card)| is_expected(id, card));
        Some(expected.map(|(id, _)| id.as_str()).collect())
    }
}

fn platform(root: &Dir) -> Option<&'static str> {
    let is_tegra = root.has("etc/nv_tegra_release").unwrap_or(false)
        || root
            .text("sys/devices/soc0/family")
            .is_ok_and(|it| it.eq_ignore_ascii_case("tegra"));
    let is_wsl = || root.has("dev/dxg").unwrap_or(false);
    is_tegra
        .then_some("Tegra")
        .or_else(|| is_wsl().then_some("WSL"))
}

fn has_gpu_node(root: &Dir) -> bool {
    let is_gpu = |name: &String| {
        name.strip_prefix("nvidia")
            .is_some_and(|minor| minor.parse::<u8>().is_ok())
    };
    let names = || root.enter("dev")?.names();
    root.has("dev/nvidiactl").unwrap_or(false)
        && names().is_ok_and(|names| names.iter().any(is_gpu))
}

fn cards(
    root: &Dir,
    known: &BTreeSet<(OsString, u64)>,
    others: &mut BTreeSet<(OsString, u64)>,
) -> Result<Cards, ReadError> {
    let mut cards = Cards::new();
    // Some small virtual machines have no PCI at all.
    if !root.enter("sys/bus")?.has("pci")? {
        return Ok(cards);
    }
    let bus = root.enter(DEVICES)?;
    let entries = fs::read_dir(bus.path()).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    for entry in entries.map_err(|cause| ReadError::new(root.show(DEVICES), cause))? {
        let identity = (entry.file_name(), entry.ino());
        let name = identity.0.to_string_lossy().into_owned();
        let card = if known.contains(&identity) {
            Some(None)
        } else {
            optional(card(&bus, &name, entry.ino()))?
        };
        match card {
            Some(Some(card)) => drop(cards.insert(name, card)),
            Some(None) => drop(others.insert(identity)),
            // It is being unplugged.
            None => {}
        }
    }
    Ok(cards)
}

/// `None` for a device that is not an NVIDIA GPU.
fn card(bus: &Dir, name: &str, inode: u64) -> Result<Option<Card>, ReadError> {
    let device = bus.enter(name)?;
    if device.text("vendor")? != NVIDIA {
        return Ok(None);
    }
    let class = u32::from_str_radix(device.text("class")?.trim_start_matches("0x"), 16)
        .map_err(|error| ReadError::new(device.show("class"), io::Error::other(error)))?;
    let driver = fs::read_link(device.path().join("driver")).ok();
    Ok((class >> 16 == DISPLAY_CLASS).then(|| Card {
        class,
        numa_node: device
            .text("numa_node")
            .ok()
            .and_then(|node| node.parse().ok()),
        driver: driver.and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned())),
        model: device.text("device").unwrap_or_default(),
        root: fs::read_link(bus.path().join(name))
            .ok()
            .and_then(|it| pcie_root(&it)),
        inode,
    }))
}

/// `target` is that of a device's link, as in `../../../devices/pci0000:00/0000:00:01.0/0000:07:00.0`.
fn pcie_root(target: &Path) -> Option<String> {
    let root = target
        .iter()
        .skip_while(|part| *part != "devices")
        .nth(1)?
        .to_str()?;
    root.starts_with("pci").then(|| root.into())
}
