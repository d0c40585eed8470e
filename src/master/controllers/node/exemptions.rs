//! Finds the changes that the brake does not count, because the node has no pods to lose: it has
//! just joined the cluster, or just booted.

use std::sync::Arc;

use jiff::SignedDuration;
use tokio::time::Instant;

use super::{
    context::DecisionContext,
    memory::{NodeMemory, Reboot},
};
use crate::{
    master::cache::{NodeInputs, StoredReport},
    rules::{
        desired::Desired,
        filter::ItemKind,
        holds::ItemChange,
        node::{Comparison, NodeView, ReportSource},
        provenance::Input,
    },
};

/// A Node older than this may run pods, even if nodemark has never labelled it.
const NEW_NODE_AGE: SignedDuration = SignedDuration::from_mins(30);
/// Only a reboot changes the value of this label.
const KERNEL_LABEL: &str = "feature.node.kubernetes.io/kernel-version.full";

/// Detects a reboot of the node, or returns the one in `memory` if its changes are still reaching
/// the Node.
pub fn current_reboot(
    memory: &NodeMemory,
    inputs: &NodeInputs,
    due: &[ItemChange],
    now: Instant,
) -> Option<Reboot> {
    let boot_id = |report: &Option<Arc<StoredReport>>| report.as_ref()?.boot_id.clone();
    let before = memory.settled_report.clone();
    let has_rebooted = match (boot_id(&before), boot_id(&inputs.worker.report)) {
        (Some(earlier), Some(current)) => earlier != current,
        _ => !memory.has_settled && has_new_kernel(inputs, due),
    };
    if has_rebooted {
        return Some(Reboot {
            before,
            noticed: now,
            has_settled: false,
        });
    }
    (memory.reboot.clone())
        .filter(|it| !it.has_settled || !memory.awaited_outputs.is_empty() || it.is_recent(now))
}

/// Whether the node runs another kernel than its label says. This is how a new leader, which knows
/// no earlier boot ID, detects a reboot.
fn has_new_kernel(inputs: &NodeInputs, due: &[ItemChange]) -> bool {
    let is_kernel = |it: &&ItemChange| it.key == KERNEL_LABEL && it.before.is_some();
    let Some(change) = due.iter().find(is_kernel) else {
        return false;
    };
    let features = inputs.features().unwrap_or_default();
    let running = (features.get("kernel.version")).and_then(|set| set.attribute("full"));
    running.is_some() && running == change.after.as_deref()
}

/// Tells which of one node's changes are exempt from the brake.
pub struct Exemptions<'a> {
    memory: &'a NodeMemory,
    context: &'a DecisionContext<'a>,
    is_young: bool,
    is_unlabelled: bool,
    /// What the current rules would make of the last report before the reboot. It is computed in
    /// advance, so that no rule runs while the brake's counts are locked.
    without_reboot: Option<Desired>,
}

impl<'a> Exemptions<'a> {
    pub fn new(
        node: &NodeView,
        report_source: ReportSource,
        inputs: &NodeInputs,
        memory: &'a NodeMemory,
        context: &'a DecisionContext<'a>,
    ) -> Self {
        let is_young = |created| context.now.duration_since(created) < NEW_NODE_AGE;
        let before = memory.reboot.as_ref().and_then(|it| it.before.as_deref());
        Self {
            memory,
            context,
            is_young: node.created.is_some_and(is_young),
            is_unlabelled: match report_source {
                ReportSource::NoWorker => {
                    !memory.has_settled && !context.cache.tracking.tracks_any(node)
                }
                _ => memory.settled_report.is_none() && !inputs.history.had_worker,
            },
            without_reboot: before.map(|it| inputs.desired_with(Some(it), context.rules)),
        }
    }

    /// Whether `change` is exempt.
    pub fn covers(&self, change: &ItemChange, comparison: &Comparison) -> bool {
        self.is_first_labelling(change) || self.is_from_reboot(change, comparison)
    }

    /// Whether `change` is part of a new node's first labelling. That lasts until no source is
    /// unknown, since a GPU's keys come only once its driver is loaded.
    fn is_first_labelling(&self, change: &ItemChange) -> bool {
        let is_late = change.before.is_none() && self.was_awaited(change);
        self.is_young && (self.is_unlabelled || is_late)
    }

    fn was_awaited(&self, change: &ItemChange) -> bool {
        (self.memory.awaited_outputs.iter())
            .any(|scope| scope.could_produce(change.kind, &change.key))
    }

    /// Whether `change` is caused by the machine's reboot, and not by a rule or a setting that
    /// changed at the same time.
    fn is_from_reboot(&self, change: &ItemChange, comparison: &Comparison) -> bool {
        let Some(reboot) = &self.memory.reboot else {
            return false;
        };
        let source = (comparison.target.desired.provenance).winner(change.kind, &change.key);
        let source = source.filter(|_| change.kind == ItemKind::Label && change.after.is_some());
        let is_in_boot = !reboot.has_settled || self.was_awaited(change);
        let is_late_file = matches!(source, Some((_, Input::FeatureFile(_))))
            && reboot.is_recent(self.context.instant);
        match &self.without_reboot {
            _ if !is_in_boot && !is_late_file => false,
            Some(desired) => {
                is_late_file || desired.value(change.kind, &change.key) == change.before
            }
            // With no earlier report to compare, a removal or a taint could just as well be
            // someone's mistake. So only a label's new value is exempt, if it comes from the worker
            // or from a rule that reads the kernel's or the OS's version.
            None => source.is_some_and(|(_, it)| it.is_in_worker() || self.reads_the_os(it)),
        }
    }

    fn reads_the_os(&self, source: &Input) -> bool {
        let mut sets = (self.context.rules.rows.iter()).flat_map(|row| row.rules.sets());
        sets.any(|(set, reader)| {
            matches!(set, "kernel.version" | "system.osrelease")
                && matches!(source, Input::Rule { object, rule }
                    if (object, rule) == (&reader.object, &reader.rule))
        })
    }
}
