//! Which of a node's changes the brake does not count, because the node has no pods to lose: it has
//! just joined, or just booted. Pure.

use std::{cell::OnceCell, sync::Arc};

use jiff::SignedDuration;
use tokio::time::Instant;

use super::{
    context::Context,
    memory::{NodeMemory, Reboot},
};
use crate::{
    master::cache::{Inputs, StoredReport},
    rules::{
        desired::Desired,
        filter::ItemKind,
        holds::ItemChange,
        node::{Comparison, NodeView, ReportSource},
        provenance::Input,
    },
};

/// A Node that is older may run pods, even if nodemark has never labelled it.
const NEW_NODE_AGE: SignedDuration = SignedDuration::from_mins(30);
/// Only a reboot changes it.
const KERNEL_LABEL: &str = "feature.node.kubernetes.io/kernel-version.full";

/// The reboot that the node is in, given what was remembered of it and what is due now.
pub fn current_reboot(
    memory: &NodeMemory,
    inputs: &Inputs,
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
        .filter(|it| !it.has_settled || !memory.awaited.is_empty() || it.is_recent(now))
}

/// How a new leader, which knows no earlier boot ID, can tell a reboot.
fn has_new_kernel(inputs: &Inputs, due: &[ItemChange]) -> bool {
    let is_kernel = |it: &&ItemChange| it.key == KERNEL_LABEL && it.before.is_some();
    let Some(change) = due.iter().find(is_kernel) else {
        return false;
    };
    let features = inputs.features().unwrap_or_default();
    let running = (features.get("kernel.version")).and_then(|set| set.attribute("full"));
    running.is_some() && running == change.after.as_deref()
}

pub struct Exemptions<'a> {
    inputs: &'a Inputs,
    memory: &'a NodeMemory,
    context: &'a Context<'a>,
    is_young: bool,
    is_unlabelled: bool,
    /// What today's rules would make of the last report before the reboot.
    without_reboot: OnceCell<Desired>,
}

impl<'a> Exemptions<'a> {
    pub fn new(
        node: &NodeView,
        report_source: ReportSource,
        inputs: &'a Inputs,
        memory: &'a NodeMemory,
        context: &'a Context<'a>,
    ) -> Self {
        let is_young = |created| context.now.duration_since(created) < NEW_NODE_AGE;
        Self {
            inputs,
            memory,
            context,
            is_young: node.created.is_some_and(is_young),
            is_unlabelled: match report_source {
                ReportSource::Nobody => {
                    !memory.has_settled && !context.cache.tracking.lists_any(node)
                }
                _ => memory.settled_report.is_none() && !inputs.history.had_worker,
            },
            without_reboot: OnceCell::new(),
        }
    }

    pub fn covers(&self, change: &ItemChange, comparison: &Comparison) -> bool {
        self.is_first_labelling(change) || self.is_from_reboot(change, comparison)
    }

    /// That goes on until no source is unknown: a GPU's keys come only with its driver.
    fn is_first_labelling(&self, change: &ItemChange) -> bool {
        let is_late = change.before.is_none() && self.was_awaited(change);
        self.is_young && (self.is_unlabelled || is_late)
    }

    fn was_awaited(&self, change: &ItemChange) -> bool {
        (self.memory.awaited.iter()).any(|scope| scope.might_give(change.kind, &change.key))
    }

    fn is_from_reboot(&self, change: &ItemChange, comparison: &Comparison) -> bool {
        let Some(reboot) = &self.memory.reboot else {
            return false;
        };
        let giver = (comparison.target.desired.provenance).winner(change.kind, &change.key);
        let giver = giver.filter(|_| change.kind == ItemKind::Label && change.after.is_some());
        let is_in_boot = !reboot.has_settled || self.was_awaited(change);
        let is_late_file = matches!(giver, Some((_, Input::FeatureFile(_))))
            && reboot.is_recent(self.context.instant);
        match &reboot.before {
            _ if !is_in_boot && !is_late_file => false,
            Some(before) => {
                let compute = || self.inputs.desire_with(Some(before), self.context.rules);
                let desired = self.without_reboot.get_or_init(compute);
                is_late_file || desired.value(change.kind, &change.key) == change.before
            }
            // With nothing to compare, a removal or a taint may as well be somebody's mistake.
            None => giver.is_some_and(|(_, it)| it.is_in_worker() || self.reads_the_os(it)),
        }
    }

    fn reads_the_os(&self, giver: &Input) -> bool {
        let mut sets = (self.context.rules.rows.iter()).flat_map(|row| row.rules.sets());
        sets.any(|(set, reader)| {
            matches!(set, "kernel.version" | "system.osrelease")
                && matches!(giver, Input::Rule { object, rule }
                    if (object, rule) == (&reader.object, &reader.rule))
        })
    }
}
