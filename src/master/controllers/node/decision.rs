//! Decides a node's next write, and which changes must wait. The updaters, `explain` and `plan` all
//! call [`decide`]. It does no I/O, reads no clock, and changes only the counts that it is given.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    context::DecisionContext,
    exemptions::{Exemptions, current_reboot},
    memory::NodeMemory,
};
use crate::{
    master::{
        cache::{NodeInputs, is_difference},
        config::BrakeSettings,
        guards::{
            brake::{self, BrakeDecision, EvictionCheck, Revision},
            contention::ContestedKey,
            startup_taint::{self, Awaited},
        },
    },
    rules::{
        desired::Desired,
        filter::ItemKind,
        holds::{Eviction, HoldReason, ItemChange},
        node::{self, Comparison, NodeView, Patch, ReportSource, WriteConstraints},
    },
};

/// What should happen to one Node next.
pub struct Decision {
    pub comparison: Comparison,
    /// The next write, if one is due.
    pub patch: Option<Patch>,
    /// The brake's counts must be stored up to this revision before the patch is sent.
    pub brake_revision: Revision,
    /// What the node waits for, if it has the startup taint and must keep it for now.
    pub awaited: Option<Awaited>,
    /// The changes for which this node has tripped the brake.
    pub tripped: Vec<(ItemChange, Eviction)>,
    pub contested: Vec<ContestedKey>,
    memory: NodeMemory,
}

/// Compares `node` with its inputs, and then applies the holds of deleted objects, the backoff, the brake
/// and the startup taint.
pub fn decide(
    name: &str,
    node: &NodeView,
    inputs: &NodeInputs,
    memory: NodeMemory,
    context: &DecisionContext<'_>,
) -> Decision {
    let computed = inputs.compute(context.rules);
    decide_from(computed, name, node, inputs, memory, context)
}

/// As [`decide`], for a caller that has the result of [`NodeInputs::compute`] already.
pub fn decide_from(
    computed: Option<(Desired, ReportSource)>,
    name: &str,
    node: &NodeView,
    inputs: &NodeInputs,
    memory: NodeMemory,
    context: &DecisionContext<'_>,
) -> Decision {
    let (settings, tracking) = (&inputs.settings, &context.cache.tracking);
    let constraints = WriteConstraints {
        policy: &settings.policy,
        overwrite: settings.overwrite,
        past_provenance: &memory.past_provenance,
    };
    let comparison = match computed {
        Some((desired, report_source)) => {
            Comparison::new(node, desired, report_source, tracking, constraints)
        }
        None => Comparison::silent(),
    };
    let mut decision = Decision {
        comparison,
        patch: None,
        brake_revision: 0,
        awaited: None,
        tripped: Vec::new(),
        contested: Vec::new(),
        memory,
    };
    if !decision.comparison.is_silent() {
        let past_provenance = &decision.memory.past_provenance;
        inputs.hold_changes_of_deleted_objects(
            &mut decision.comparison,
            context.rules,
            past_provenance,
        );
        let due = &decision.comparison.due;
        decision.memory.reboot = current_reboot(&decision.memory, inputs, due, context.instant);
        decision.back_off(context.instant);
        if let Some(brake) = settings.brake.filter(|_| settings.publish) {
            decision.apply_brake(name, node, inputs, brake, context);
        }
        decision.patch = node::diff(node, &decision.comparison.target, tracking);
    }
    decision.back_off_bookkeeping(context.instant);
    if let Some(key) = startup_taint::key(inputs) {
        decision.remove_startup_taint(key, node, inputs, context);
    }
    decision
}

impl Decision {
    fn back_off(&mut self, now: Instant) {
        self.memory.writes.expire(now);
        let contested = self.memory.writes.contested(&self.comparison.due, now);
        self.hold_contested(contested);
    }

    /// Backs off a patch of only the tracking annotations, which another writer may also keep
    /// undoing.
    fn back_off_bookkeeping(&mut self, now: Instant) {
        if let Some(patch) = self.patch.as_ref().filter(|patch| patch.is_bookkeeping) {
            let mut contested = self.memory.writes.contested(&patch.changes, now);
            contested.retain(|it| it.must_wait);
            self.patch.take_if(|_| !contested.is_empty());
            self.hold_contested(contested);
        }
    }

    fn hold_contested(&mut self, contested: Vec<ContestedKey>) {
        for it in contested {
            let is_due = |change: &ItemChange| change.kind == it.kind && change.key == it.key;
            if it.must_wait || !self.comparison.due.iter().any(is_due) {
                (self.comparison).hold_key(it.kind, &it.key, it.reason.clone());
            }
            self.contested.push(it);
        }
    }

    /// Removes the startup taint if the node is ready. That is a write of its own, made only once
    /// the Node shows all other changes.
    fn remove_startup_taint(
        &mut self,
        key: &str,
        node: &NodeView,
        inputs: &NodeInputs,
        context: &DecisionContext<'_>,
    ) {
        self.awaited = startup_taint::awaited(inputs, self.comparison.holds().iter());
        if self.awaited.is_some() {
            return;
        }
        self.comparison
            .remove_startup_taint(node, key, self.patch.is_none());
        if self.patch.is_none() {
            let mut contested =
                (self.memory.writes).contested(&self.comparison.due, context.instant);
            contested.retain(|it| it.must_wait);
            self.hold_contested(contested);
            let patch = node::diff(node, &self.comparison.target, &context.cache.tracking);
            self.patch = patch.filter(|patch| !patch.is_bookkeeping);
        }
    }

    fn apply_brake(
        &mut self,
        name: &str,
        node: &NodeView,
        inputs: &NodeInputs,
        brake: BrakeSettings,
        context: &DecisionContext<'_>,
    ) {
        let undecided = &self.comparison.target.held;
        if self.comparison.due.is_empty() {
            return context.counts.lock().reset_node(name, undecided);
        }
        let cache = context.cache;
        let eviction_check = EvictionCheck {
            name,
            node,
            has_nvidia_gpu: brake::has_nvidia_gpu(&inputs.features().unwrap_or_default(), node),
            daemon_sets: &cache.daemon_sets.all(),
            are_daemon_sets_listed: cache.daemon_sets.list_error().is_none(),
        };
        let report_source = self.comparison.target.report_source;
        let exemptions = Exemptions::new(node, report_source, inputs, &self.memory, context);

        let mut counts = context.counts.lock();
        counts.reset_node(name, undecided);
        // Holding one change can make another evict, as when a DaemonSet takes either of two labels.
        loop {
            let mut counted = eviction_check.evictions(&self.comparison.due);
            counted.retain(|(change, _)| {
                (brake.counts_every_removal && is_always_counted(change))
                    || !exemptions.covers(change, &self.comparison)
            });
            if brake.counts_every_removal {
                let is_left = |it: &&ItemChange| !counted.iter().any(|(other, _)| other == it);
                let rest = self
                    .comparison
                    .due
                    .iter()
                    .filter(|it| is_always_counted(it));
                let rest: Vec<_> = rest.filter(is_left).collect();
                counted.extend(rest.into_iter().map(|it| (it, Eviction::MaxRemovals)));
            }
            let mut held = Vec::new();
            for (change, eviction) in counted {
                let nodes_with_key = || cache.nodes.count_with(change.kind, &change.key);
                match counts.admit(
                    name,
                    (change, &eviction),
                    brake.max,
                    nodes_with_key,
                    context.now,
                ) {
                    BrakeDecision::Admitted(revision) => {
                        self.brake_revision = self.brake_revision.max(revision);
                    }
                    BrakeDecision::Held { is_first } => {
                        held.push((change.clone(), eviction, is_first));
                    }
                }
            }
            if held.is_empty() {
                return;
            }
            for (change, eviction, is_first) in held {
                let reason = HoldReason::Brake {
                    key: change.key.clone(),
                    eviction: eviction.clone(),
                };
                self.comparison.hold_key(change.kind, &change.key, reason);
                self.tripped.extend(is_first.then_some((change, eviction)));
            }
        }
    }

    /// The memory to pass to the node's next decision.
    pub fn take_memory(&mut self, inputs: &NodeInputs) -> NodeMemory {
        let (comparison, mut memory) = (&self.comparison, std::mem::take(&mut self.memory));
        let holds = comparison.holds_with_counts();
        memory.holds = (holds.map(|(hold, count)| (Arc::new(hold.clone()), count))).collect();
        memory.has_differences = comparison.due.iter().any(is_difference);
        if !comparison.is_silent() {
            memory.past_provenance =
                Arc::new(comparison.updated_provenance(&memory.past_provenance));
            if self.patch.is_none() {
                memory.settle(comparison, inputs.worker.report.clone());
            }
        }
        memory
    }
}

/// Whether `change` counts when `maxRemovals` is set, even if it would evict no pod.
fn is_always_counted(change: &ItemChange) -> bool {
    let is_removal =
        change.after.is_none() && matches!(change.kind, ItemKind::Label | ItemKind::Resource);
    is_removal || change.sets_no_execute()
}
