//! Finds the changes to a node that would evict pods, which are those that the brake counts.

use std::sync::Arc;

use crate::{
    features::{Features, GPU_FEATURE_SET, Packed, names::in_feature_namespace},
    master::cache::daemon_sets::DaemonSetRow,
    rules::{
        filter::ItemKind,
        holds::{Eviction, ItemChange},
        node::NodeView,
    },
};

/// NVIDIA's GPU Operator recognizes a GPU node by any of these labels, in the feature namespace.
const GPU_NODE_LABELS: [&str; 3] = [
    "pci-10de.present",
    "pci-0302_10de.present",
    "pci-0300_10de.present",
];
/// The Operator chooses and places its pods on a GPU node by these labels, in the feature
/// namespace.
const DRIVER_LABELS: [&str; 6] = [
    "kernel-version.full",
    "system-os_release.ID",
    "system-os_release.VERSION_ID",
    "system-os_release.VERSION_ID.major",
    "system-os_release.OSTREE_VERSION",
    "pci-15b3.present",
];
/// The labels in NVIDIA's namespace that the Operator reads.
const GPU_LABELS: [&str; 3] = [
    "nvidia.com/mig.capable",
    "nvidia.com/gpu.product",
    "nvidia.com/vgpu.host-driver-version",
];

/// What is known of the pods that a node's changes may evict.
pub struct EvictionCheck<'a> {
    pub name: &'a str,
    pub node: &'a NodeView,
    pub has_nvidia_gpu: bool,
    pub daemon_sets: &'a [Arc<DaemonSetRow>],
    pub are_daemon_sets_listed: bool,
}

impl EvictionCheck<'_> {
    /// Those of the `due` changes that would evict pods if all were made, each with the reason.
    pub fn evictions<'c>(&self, due: &'c [ItemChange]) -> Vec<(&'c ItemChange, Eviction)> {
        let deselecting: Vec<_> = (self.daemon_sets.iter())
            .filter(|row| row.would_deselect(self.name, &self.node.labels, due))
            .collect();
        let eviction = |change: &ItemChange| {
            let removes_label = change.kind == ItemKind::Label && change.after.is_none();
            let selecting = deselecting.iter().find(|row| row.requires(change));
            match selecting.filter(|_| change.before.is_some()) {
                Some(row) => Some(Eviction::DaemonSet(row.key.to_string())),
                None if change.sets_no_execute() => Some(Eviction::NoExecuteTaint),
                None if !removes_label => None,
                None if self.has_nvidia_gpu && is_read_by_operator(&change.key) => {
                    Some(Eviction::GpuOperator)
                }
                None => (!self.are_daemon_sets_listed).then_some(Eviction::DaemonSetsUnknown),
            }
        };
        let counted = due.iter().filter_map(|it| Some((it, eviction(it)?)));
        counted.collect()
    }
}

fn is_read_by_operator(key: &str) -> bool {
    let is_listed = |name| GPU_NODE_LABELS.contains(&name) || DRIVER_LABELS.contains(&name);
    GPU_LABELS.contains(&key) || in_feature_namespace(key).is_some_and(is_listed)
}

/// Whether the node has an NVIDIA GPU. If its PCI devices are not reported, the Node's labels
/// decide, since the missing set may be the very mistake that the brake should catch.
pub fn has_nvidia_gpu(features: &Features, node: &NodeView) -> bool {
    let is_labelled = || {
        let mut names = node
            .labels
            .keys()
            .filter_map(|key| in_feature_namespace(key));
        names.any(|name| GPU_NODE_LABELS.contains(&name))
    };
    features.get(GPU_FEATURE_SET).is_some()
        || has_nvidia_gpu_on_bus(features).unwrap_or_else(is_labelled)
}

/// Whether an NVIDIA GPU is among the node's PCI devices; `None` if those are not reported.
pub fn has_nvidia_gpu_on_bus(features: &Features) -> Option<bool> {
    // A VGA or a 3D controller.
    let is_gpu =
        |it: &Packed| it.has("vendor", "10de") && matches!(it.get("class"), Some("0300" | "0302"));
    let devices = features.get("pci.device")?.instances.as_ref()?;
    Some(devices.iter().any(is_gpu))
}
