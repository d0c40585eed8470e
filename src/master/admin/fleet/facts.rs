//! What the nodes of a pool are compared in. It leaves out what differs by nature.

use std::{collections::BTreeMap, fmt::Display};

use crate::features::{FeatureSet, GPU_FEATURE_SET, NODE_LABEL_SET, Packed, RDMA_FEATURE_SET};

/// Names are unique, modules follow the workload, the config follows the kernel's version, `local.label`
/// repeats `local.feature`, and the other devices here come and go with pods, volumes and remote consoles.
const IGNORED_SETS: [&str; 9] = [
    "kernel.config",
    "kernel.enabledmodule",
    "kernel.loadedmodule",
    "local.label",
    "network.virtual",
    NODE_LABEL_SET,
    "storage.block",
    "system.name",
    "usb.device",
];
/// An attribute whose name has one of these identifies a machine.
const IDENTIFIERS: [&str; 3] = ["asset_tag", "serial", "uuid"];
/// The class and vendor of the disks and interfaces that clouds attach for pods: EBS, ENA and virtio.
const ATTACHED_FOR_PODS: [(&str, &str); 3] = [("0108", "1d0f"), ("0200", "1d0f"), ("0100", "1af4")];
/// For each set of devices, the attributes in which its devices are compared.
const DEVICE_ATTRIBUTES: [(&str, &[&str]); 3] = [
    ("network.device", &["speed"]),
    (GPU_FEATURE_SET, &["product", "memory", "health"]),
    (RDMA_FEATURE_SET, &["state", "rate"]),
];
/// The sets that a node without such hardware does not have at all.
pub const OPTIONAL_HARDWARE: [&str; 2] = [GPU_FEATURE_SET, RDMA_FEATURE_SET];
/// The labels that say what no set does.
pub const LABELS: [&str; 1] = ["nvidia.com/cuda.driver-version.full"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FactKind {
    /// How many of some device a node has.
    Count,
    /// An amount that the firmware or the kernel may change a little.
    Size,
    Value,
    /// The values of one attribute of all devices. It says nothing new of a node that lacks some.
    DeviceValues,
}

/// By kind and name.
pub type Facts = BTreeMap<(FactKind, String), String>;

pub fn is_compared(set: &str) -> bool {
    !IGNORED_SETS.contains(&set)
}

/// The devices of `set` that are hardware of the node's own.
pub fn devices(set: &FeatureSet) -> impl Iterator<Item = &Packed> {
    let is_own = |it: &&Packed| {
        !it.has("virtual_function", "true")
            && !ATTACHED_FOR_PODS
                .iter()
                .any(|(class, vendor)| it.has("class", class) && it.has("vendor", vendor))
    };
    set.instances.iter().flatten().filter(is_own)
}

pub fn of_set(name: &str, set: &FeatureSet) -> Facts {
    let mut facts = Facts::new();
    for flag in set.flag_names() {
        facts.insert((FactKind::Value, format!("{name}.{flag}")), "true".into());
    }
    let attributes = set.attributes.iter().flat_map(Packed::iter);
    for (key, value) in attributes.filter(|(key, _)| !IDENTIFIERS.iter().any(|it| key.contains(it)))
    {
        let kind = if name == "memory.info" {
            FactKind::Size
        } else {
            FactKind::Value
        };
        facts.insert((kind, format!("{name}.{key}")), value.into());
    }
    if name == "pci.device" {
        facts.extend(of_pci_devices(set));
    // Pods take interfaces into their own namespaces, and the adapters are on the PCI bus too.
    } else if name != "network.device"
        && let count @ 1.. = devices(set).count()
    {
        facts.insert((FactKind::Count, name.into()), count.to_string());
    }
    for key in DEVICE_ATTRIBUTES
        .iter()
        .filter(|(of, _)| *of == name)
        .flat_map(|(_, keys)| *keys)
    {
        let values = summary(devices(set).filter_map(|it| it.get(key)));
        facts.insert((FactKind::DeviceValues, format!("{name}.{key}")), values);
    }
    facts
}

/// Counts by class, so that a node with another model of a disk or an adapter lacks nothing.
fn of_pci_devices(set: &FeatureSet) -> Facts {
    let mut by_class = BTreeMap::<_, Vec<_>>::new();
    for device in devices(set) {
        let [class, vendor, model] =
            ["class", "vendor", "device"].map(|it| device.get(it).unwrap_or_default());
        by_class
            .entry(class)
            .or_default()
            .push(format!("{vendor}_{model}"));
    }
    let facts_of = |(class, models): (_, Vec<_>)| {
        let name = format!("pci.device class {class}");
        [
            ((FactKind::Count, name.clone()), models.len().to_string()),
            (
                (FactKind::DeviceValues, format!("{name} models")),
                summary(models.into_iter()),
            ),
        ]
    };
    by_class.into_iter().flat_map(facts_of).collect()
}

/// As in `1 × 200, 7 × 400`.
fn summary<T: Ord + Display>(values: impl Iterator<Item = T>) -> String {
    let counts = tally(values)
        .into_iter()
        .map(|(value, count)| format!("{count} × {value}"));
    counts.collect::<Vec<_>>().join(", ")
}

fn tally<T: Ord>(items: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    for item in items {
        *counts.entry(item).or_default() += 1;
    }
    counts
}
