//! Decides when a new node is ready for pods, so that its startup taint can be removed.

use std::fmt;

use super::brake::has_nvidia_gpu_on_bus;
use crate::{
    api::v1::Hardware,
    features::{GPU_FEATURE_SET, SetState},
    master::cache::{GPU_RESOURCES, NodeInputs},
    rules::{
        filter::ItemKind,
        holds::{Hold, HoldReason, HoldScope},
        node::{NodeView, ReportSource},
    },
};

/// What a node with the startup taint still lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Awaited {
    Worker,
    Gpus(String),
    Labels(String),
}

impl Awaited {
    /// Every value of [`Self::name`].
    pub const NAMES: [&str; 3] = ["worker", "gpus", "labels"];

    /// The name in `admin status` and in the metrics.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Gpus(_) => "gpus",
            Self::Labels(_) => "labels",
        }
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Worker => write!(formatter, "its worker to report"),
            Self::Gpus(why) => write!(formatter, "its GPUs: {why}"),
            Self::Labels(why) => write!(formatter, "its labels: {why}"),
        }
    }
}

/// The key of the startup taint, if the Node has it.
pub fn key(inputs: &NodeInputs) -> Option<&str> {
    let key = inputs.settings.startup_taint.as_deref()?;
    let mut taints = inputs.node.as_ref()?.taints.iter();
    taints.any(|taint| taint.key == key).then_some(key)
}

/// What the node still lacks, not counting any write that is due; `None` if it is ready.
pub fn awaited<'a>(
    inputs: &NodeInputs,
    mut holds: impl Iterator<Item = &'a Hold>,
) -> Option<Awaited> {
    let (Some(node), Some(ReportSource::Worker | ReportSource::NfdWorker)) =
        (&inputs.node, inputs.report_source())
    else {
        return Some(Awaited::Worker);
    };
    let labels = holds.find_map(|hold| match &hold.reason {
        HoldReason::Brake { key, .. } if hold.scope == HoldScope::one_key(ItemKind::Taint, key) => {
            Some(format!("taint {key}: {}", hold.reason))
        }
        reason => reason.awaits_input().then(|| reason.to_string()),
    });
    let unmet = || {
        Some(format!(
            "they must match {}",
            inputs.settings.startup_selector.first_unmet(&node.labels)?
        ))
    };
    let labels = labels.or_else(unmet);
    (why_gpus_not_ready(inputs, node).map(Awaited::Gpus)).or(labels.map(Awaited::Labels))
}

/// Why the node's GPUs are not ready, if it has any. One allocatable GPU is enough, so that a
/// single unhealthy GPU does not keep a node out of service.
fn why_gpus_not_ready(inputs: &NodeInputs, node: &NodeView) -> Option<String> {
    let (features, list) = (inputs.features()?, inputs.worker.gpus.as_ref());
    let has_gpus = match (features.state_of(GPU_FEATURE_SET), list) {
        (SetState::Unknown(reason), _) => return Some(reason.clone()),
        // What another program offers cannot be waited for.
        (_, Some(list)) => !list.gpus.is_empty() && !list.labels_only,
        (SetState::Found(_), None) => true,
        (SetState::Absent, None) => has_nvidia_gpu_on_bus(&features)?,
    };
    if !has_gpus {
        return None;
    }
    let is_nonzero = |amount: Option<&String>| amount.is_some_and(|amount| amount != "0");
    let mut offered = list.iter().flat_map(|list| &list.resources);
    let uncounted =
        offered.find(|&(name, &count)| count > 0 && !is_nonzero(node.capacity.get(name)));
    // Beside NFD's worker, NVIDIA's own plugin offers the GPUs.
    let is_gpu = |name: &String| {
        list.is_some_and(|list| list.resources.contains_key(name))
            || name.starts_with(GPU_RESOURCES)
    };
    let is_allocatable = |name: &String| is_gpu(name) && is_nonzero(node.allocatable.get(name));
    let dra = list.and_then(|list| list.dra.as_ref());
    if dra.map_or_else(
        || uncounted.is_none() && node.allocatable.keys().any(is_allocatable),
        |it| it.published > 0,
    ) {
        return None;
    }
    Some(
        match (
            inputs.worker.devices.unhealthy(Hardware::Gpu).next(),
            uncounted,
        ) {
            (Some((_, reason, _)), _) => format!("none is allocatable: {reason}"),
            (None, _) if dra.is_some() => "no ResourceSlice has one yet".into(),
            (None, Some((name, _))) => format!("the kubelet does not count {name} yet"),
            (None, None) => "no GPU resource is allocatable".into(),
        },
    )
}
