//! The changes that `plan` and `explain` show, including those that no patch makes: the GPUs that a
//! shadow worker would offer, or a worker will after a pause.

use std::collections::BTreeSet;

use super::NodeInputs;
use crate::rules::{
    filter::ItemKind,
    holds::ItemChange,
    node::{self, Comparison, Tracking},
};

/// The prefix of every resource name that GPUs are offered under.
pub const GPU_RESOURCES: &str = "nvidia.com/";
/// GFD gives this label a new value at each start, so no two programs agree on it, and nothing
/// selects by it.
const GFD_TIMESTAMP: &str = "nvidia.com/gfd.timestamp";

/// Whether shadow mode counts `change` as a difference from the programs that run now.
pub fn is_difference(change: &ItemChange) -> bool {
    change.key != GFD_TIMESTAMP || change.before.is_none() || change.after.is_none()
}

impl NodeInputs {
    /// What `plan` and `explain` show as changes: those that are due, and those that only wait for an
    /// approval or a backoff.
    pub fn changes_to_show(&self, comparison: &Comparison, tracking: &Tracking) -> Vec<ItemChange> {
        let delayed = comparison.held().filter(|(_, hold)| hold.reason.is_delay());
        let mut changes = comparison.due.clone();
        changes.extend(delayed.map(|(change, _)| change.clone()));
        if self.settings.shadow && !comparison.is_silent() {
            changes.retain(is_difference);
            changes.extend(self.gpu_differences(tracking));
        }
        changes.extend(self.held_gpu_changes());
        changes
    }

    /// How the GPUs on offer will change once a pause no longer holds back the worker's config.
    fn held_gpu_changes(&self) -> Vec<ItemChange> {
        let list = self.worker.gpus.as_deref();
        let Some((list, held)) =
            list.and_then(|it| Some((it, &it.held_config.as_ref()?.resources)))
        else {
            return Vec::new();
        };
        let mut now = list.resources.clone();
        now.extend(list.dra.iter().map(|it| (it.driver.clone(), it.published)));
        let names: BTreeSet<_> = now.keys().chain(held.keys()).collect();
        let change = |name: &String| ItemChange {
            kind: ItemKind::Resource,
            key: name.clone(),
            before: now.get(name).map(u32::to_string),
            after: held.get(name).map(u32::to_string),
            is_owned: false,
        };
        names
            .into_iter()
            .map(change)
            .filter(|it| it.before != it.after)
            .collect()
    }

    /// How the GPUs that the worker would offer differ from those that the kubelet counts, and from
    /// those in the node's slices.
    pub fn gpu_differences(&self, tracking: &Tracking) -> Vec<ItemChange> {
        let (Some(node), Some(list)) = (&self.node, &self.worker.gpus) else {
            return Vec::new();
        };
        // A worker that offers nothing either leaves the GPUs to the other plugin, or has already
        // sent a warning that says why.
        if list.resources.is_empty() && list.dra.is_none() {
            return Vec::new();
        }
        let from_rules = tracking.owned(node, ItemKind::Resource);
        let counted = node.capacity.keys().filter(|name| {
            name.starts_with(GPU_RESOURCES) && !from_rules.iter().any(|(key, _)| key == *name)
        });
        let names: BTreeSet<_> = counted.chain(list.resources.keys()).collect();
        let difference = |name: &String| {
            // The kubelet leaves a resource at 0 when its plugin goes.
            let before = node.capacity.get(name).filter(|&it| it != "0").cloned();
            let after = list.resources.get(name).filter(|&&it| it > 0);
            let after = after.map(u32::to_string);
            let is_same = match (&before, &after) {
                (Some(before), Some(after)) => {
                    node::values_equal(ItemKind::Resource, before, after)
                }
                (before, after) => before == after,
            };
            (!is_same).then(|| ItemChange {
                kind: ItemKind::Resource,
                key: name.clone(),
                before,
                after,
                is_owned: false,
            })
        };
        let in_slices = list.dra.iter().flat_map(|dra| {
            dra.differences.iter().map(|it| ItemChange {
                kind: ItemKind::Resource,
                key: format!("{}/{}", dra.driver, it.device),
                before: Some(it.before.clone()).filter(|it| !it.is_empty()),
                after: Some(it.after.clone()).filter(|it| !it.is_empty()),
                is_owned: false,
            })
        });
        names
            .into_iter()
            .filter_map(difference)
            .chain(in_slices)
            .collect()
    }
}
