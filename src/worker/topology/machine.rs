//! The machine's NUMA nodes, as sysfs has them.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
};

use crate::{
    features::Attributes,
    files::dir::{Dir, ReadError, optional},
    rules::quantity::Quantity,
};

/// The distance from a node to itself.
const LOCAL: u32 = 10;

#[derive(Debug, Default)]
pub struct MachineTopology {
    /// By ID. There may be gaps.
    pub nodes: BTreeMap<u32, NumaNode>,
    /// On a hybrid processor, the CPUs of each kind: `cpu_core` and `cpu_atom`.
    pub core_kinds: Attributes,
}

#[derive(Debug, Default)]
pub struct NumaNode {
    pub cpus: BTreeSet<i64>,
    /// To each node, in the order of their IDs.
    pub distances: Vec<u32>,
    /// In bytes.
    pub memory: Option<u64>,
    /// The size of a page, and the bytes in all pages of that size.
    pub huge_pages: Vec<(Quantity, u64)>,
}

impl NumaNode {
    /// The bytes of `memory`, or of a resource such as `hugepages-2Mi`.
    pub fn capacity(&self, resource: &str) -> Option<u64> {
        let Some(size) = resource.strip_prefix("hugepages-") else {
            return self.memory.filter(|_| resource == "memory");
        };
        let size: Quantity = size.parse().ok()?;
        let pages = self.huge_pages.iter().find(|(other, _)| *other == size);
        pages.map(|&(_, bytes)| bytes)
    }
}

pub fn read(root: &Path) -> Result<MachineTopology, ReadError> {
    let devices = Dir::root(root).enter("sys/devices")?;
    let mut machine = MachineTopology::default();
    if let Some(nodes) = optional(devices.enter("system/node"))? {
        for name in nodes.names()? {
            if let Some(id) = name.strip_prefix("node").and_then(|id| id.parse().ok()) {
                machine.nodes.insert(id, numa_node(&nodes.enter(&name)?)?);
            }
        }
    } else {
        // A kernel built without NUMA. To the kubelet, too, all of it is node 0.
        let whole = NumaNode {
            cpus: parsed(&devices, "system/cpu/online", cpu_list)?,
            distances: vec![LOCAL],
            ..NumaNode::default()
        };
        machine.nodes.insert(0, whole);
    }
    for kind in ["cpu_atom", "cpu_core"] {
        let cpus = optional(devices.text(&format!("{kind}/cpus")))?;
        machine.core_kinds.extend(cpus.map(|it| (kind.into(), it)));
    }
    Ok(machine)
}

fn numa_node(dir: &Dir) -> Result<NumaNode, ReadError> {
    let numbers = |text: &str| text.split_whitespace().map(|it| it.parse().ok()).collect();
    let mut node = NumaNode {
        cpus: parsed(dir, "cpulist", cpu_list)?,
        distances: optional(parsed(dir, "distance", numbers))?.unwrap_or_default(),
        memory: optional(parsed(dir, "meminfo", total_memory))?,
        huge_pages: Vec::new(),
    };
    let sizes = optional(dir.enter("hugepages").and_then(|it| it.folders()))?;
    for (name, pages) in sizes.unwrap_or_default() {
        let size = name.strip_prefix("hugepages-").and_then(kilobytes);
        if let Some((size, Ok(quantity))) = size.map(|it| (it, it.to_string().parse())) {
            let bytes = |count: &str| size.checked_mul(count.parse().ok()?);
            let bytes = parsed(&pages, "nr_hugepages", bytes)?;
            node.huge_pages.push((quantity, bytes));
        }
    }
    Ok(node)
}

fn parsed<T>(dir: &Dir, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, ReadError> {
    let garbled = || io::Error::other("it is not in the kernel's format");
    parse(&dir.text(name)?).ok_or_else(|| ReadError::new(dir.show(name), garbled()))
}

/// `0-3,8`. A node without CPUs has an empty list.
fn cpu_list(text: &str) -> Option<BTreeSet<i64>> {
    let mut cpus = BTreeSet::new();
    for range in text.split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(i64::from));
    }
    Some(cpus)
}

/// From the line `Node 0 MemTotal:  1024 kB`.
fn total_memory(meminfo: &str) -> Option<u64> {
    kilobytes(meminfo.split_once("MemTotal:")?.1.lines().next()?)
}

/// `2048kB`, in bytes.
fn kilobytes(text: &str) -> Option<u64> {
    let number = text.strip_suffix("kB")?.trim().parse::<u64>();
    number.ok()?.checked_mul(1024)
}
