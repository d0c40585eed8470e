//! Which of a node's changes the brake counts. Pure.

use std::sync::Arc;

use crate::{
    features::{Features, GPU_SET, Packed, names::FEATURE_NAMESPACE},
    master::cache::daemon_sets::DaemonSetRow,
    rules::{
        filter::ItemKind,
        holds::{Eviction, ItemChange},
        node::NodeView,
    },
};

/// By any of these, in the default namespace, NVIDIA's GPU Operator knows a GPU node.
const GPU_NODE_LABELS: [&str; 3] = [
    "pci-10de.present",
    "pci-0302_10de.present",
    "pci-0300_10de.present",
];
/// By these it chooses and places its pods on one.
const DRIVER_LABELS: [&str; 6] = [
    "kernel-version.full",
    "system-os_release.ID",
    "system-os_release.VERSION_ID",
    "system-os_release.VERSION_ID.major",
    "system-os_release.OSTREE_VERSION",
    "pci-15b3.present",
];
const GPU_LABELS: [&str; 3] = [
    "nvidia.com/mig.capable",
    "nvidia.com/gpu.product",
    "nvidia.com/vgpu.host-driver-version",
];

/// What is known of the pods that a node's changes may evict.
pub struct Workloads<'a> {
    pub name: &'a str,
    pub node: &'a NodeView,
    pub has_nvidia_gpu: bool,
    pub daemon_sets: &'a [Arc<DaemonSetRow>],
    pub are_daemon_sets_listed: bool,
}

impl Workloads<'_> {
    /// Those of the `due` changes that would evict pods if all were made, each with the reason.
    pub fn evictions<'c>(&self, due: &'c [ItemChange]) -> Vec<(&'c ItemChange, Eviction)> {
        let leaving: Vec<_> = (self.daemon_sets.iter())
            .filter(|row| row.would_leave(self.name, &self.node.labels, due))
            .collect();
        let eviction = |change: &ItemChange| {
            let removes_label = change.kind == ItemKind::Label && change.after.is_none();
            let selecting = leaving.iter().find(|row| row.requires(change));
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

fn in_default_namespace(key: &str) -> Option<&str> {
    key.strip_prefix(FEATURE_NAMESPACE)?.strip_prefix('/')
}

fn is_read_by_operator(key: &str) -> bool {
    let is_listed = |name| GPU_NODE_LABELS.contains(&name) || DRIVER_LABELS.contains(&name);
    GPU_LABELS.contains(&key) || in_default_namespace(key).is_some_and(is_listed)
}

/// The Node's labels decide where the bus is not reported, since that may be the very mistake.
pub fn has_nvidia_gpu(features: &Features, node: &NodeView) -> bool {
    let is_labelled = || {
        let mut names = node
            .labels
            .keys()
            .filter_map(|key| in_default_namespace(key));
        names.any(|name| GPU_NODE_LABELS.contains(&name))
    };
    features.get(GPU_SET).is_some() || has_nvidia_gpu_on_bus(features).unwrap_or_else(is_labelled)
}

/// `None` if the bus is not reported.
pub fn has_nvidia_gpu_on_bus(features: &Features) -> Option<bool> {
    // A VGA or a 3D controller.
    let is_gpu =
        |it: &Packed| it.has("vendor", "10de") && matches!(it.get("class"), Some("0300" | "0302"));
    let devices = features.get("pci.device")?.instances.as_ref()?;
    Some(devices.iter().any(is_gpu))
}
