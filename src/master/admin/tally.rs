//! Sums up what would happen to each node, in memory that does not grow with their number.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::holds::HoldTally;
use crate::{
    api::v1::{self, NodeSample},
    master::{cache::daemon_sets::DaemonSetRow, guards::brake},
    rules::{
        RuleError,
        desired::Desired,
        filter::ItemKind,
        holds::{Eviction, HoldReason, ItemChange},
        node::{Comparison, NodeView},
    },
};

/// Pairs of values for one action on one key.
const MAX_VALUES: usize = 10;
/// A template can make up new ones for every node. All other keys are written in a rule or a Node.
const MAX_ADDED_LABELS: usize = 2000;
/// Of errors, and again of warnings.
const MAX_TROUBLES: usize = 100;

/// What is most likely to do harm comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Remove,
    Change,
    Add,
}

/// Before and after. Neither stands for all that are past [`MAX_VALUES`].
type Values = (Option<String>, Option<String>);

#[derive(Default)]
pub struct Tally {
    plan: v1::PlanResponse,
    daemon_sets: Vec<(Arc<DaemonSetRow>, Affected)>,
    holds: HoldTally,
    /// By key, and whether its value changes.
    braked: BTreeMap<(brake::Key, bool), (Eviction, usize)>,
    changed: NodeSample,
    silent: NodeSample,
    in_doubt: NodeSample,
    changes: BTreeMap<(Action, ItemKind, String), BTreeMap<Values, NodeSample>>,
    added_labels: usize,
    errors: BTreeMap<RuleError, NodeSample>,
    warnings: BTreeMap<String, NodeSample>,
    evictions: BTreeMap<String, NodeSample>,
    /// What has gone past a limit.
    cut: BTreeSet<&'static str>,
}

/// What would become of one DaemonSet.
#[derive(Default)]
struct Affected {
    labels: BTreeSet<String>,
    lost: NodeSample,
}

impl Tally {
    pub fn new(daemon_sets: Vec<Arc<DaemonSetRow>>) -> Self {
        Self {
            daemon_sets: (daemon_sets
                .into_iter()
                .map(|row| (row, Affected::default())))
            .collect(),
            ..Self::default()
        }
    }

    pub fn add(
        &mut self,
        name: &str,
        node: &NodeView,
        comparison: &Comparison,
        changes: Vec<ItemChange>,
    ) {
        self.plan.nodes += 1;
        self.holds.add(name, comparison.holds_with_counts());
        if comparison.is_silent() {
            return self.silent.add(name);
        }
        self.add_troubles(name, &comparison.target.desired);
        if comparison
            .holds()
            .iter()
            .any(|hold| hold.reason.is_unknown())
        {
            self.in_doubt.add(name);
        }
        for (change, hold) in comparison.held() {
            if let HoldReason::Brake { eviction, .. } = &hold.reason {
                let what = ((change.kind, change.key.clone()), change.after.is_some());
                self.braked.entry(what).or_insert((eviction.clone(), 0)).1 += 1;
            }
        }
        if !changes.is_empty() {
            self.changed.add(name);
            self.add_daemon_sets(name, node, &changes);
        }
        for change in changes {
            self.add_change(name, change);
        }
    }

    fn add_daemon_sets(&mut self, name: &str, node: &NodeView, changes: &[ItemChange]) {
        for (row, affected) in &mut self.daemon_sets {
            let is_lost = row.would_leave(name, &node.labels, changes);
            if is_lost {
                affected.lost.add(name);
            }
            let concerned =
                (changes.iter()).filter(|it| row.names(it) && (is_lost || it.after.is_none()));
            (affected.labels).extend(concerned.map(|change| change.key.clone()));
        }
    }

    fn add_troubles(&mut self, name: &str, desired: &Desired) {
        let mut errors: BTreeSet<_> = desired.errors.iter().cloned().collect();
        let mut warnings = BTreeSet::new();
        for dropped in &desired.dropped {
            match dropped.rule_error() {
                Some(error) => errors.insert(error),
                None => warnings.insert(dropped.to_string()),
            };
        }
        if !count(&mut self.errors, errors, name) {
            self.cut.insert("errors");
        }
        if !count(&mut self.warnings, warnings, name) {
            self.cut.insert("warnings");
        }
    }

    fn add_change(&mut self, name: &str, change: ItemChange) {
        if change.sets_no_execute() {
            self.evictions
                .entry(change.key.clone())
                .or_default()
                .add(name);
        }
        let ItemChange {
            kind,
            key,
            before,
            after,
            ..
        } = change;
        let action = match (&before, &after) {
            (_, None) => Action::Remove,
            (None, _) => Action::Add,
            _ => Action::Change,
        };
        let what = (action, kind, key);
        if (action, kind) == (Action::Add, ItemKind::Label) && !self.changes.contains_key(&what) {
            if self.added_labels == MAX_ADDED_LABELS {
                self.cut.insert("added labels");
                return;
            }
            self.added_labels += 1;
        }
        let (groups, mut values) = (self.changes.entry(what).or_default(), (before, after));
        if groups.len() >= MAX_VALUES && !groups.contains_key(&values) {
            values = (None, None);
        }
        groups.entry(values).or_default().add(name);
    }

    /// `problems` are the mistakes that rules have whatever the node.
    pub fn finish(mut self, problems: impl Iterator<Item = RuleError>) -> v1::PlanResponse {
        let braked = self.brake_warnings();
        let mut plan = self.plan;
        for ((action, kind, key), groups) in self.changes {
            let mut groups = Vec::from_iter(groups);
            groups.sort_by_key(|(values, nodes)| {
                (*values == (None, None), std::cmp::Reverse(nodes.count))
            });
            let action = match action {
                Action::Remove => "remove",
                Action::Change => "change",
                Action::Add => "add",
            };
            let change = |((before, after), nodes)| v1::PlannedChange {
                action: action.into(),
                kind: kind.name().into(),
                key: key.clone(),
                before,
                after,
                nodes: Some(nodes),
            };
            plan.changes.extend(groups.into_iter().map(change));
        }
        for problem in problems.take(MAX_TROUBLES) {
            self.errors.entry(problem).or_default();
        }
        let error = |(
            RuleError {
                object,
                rule,
                cause,
            },
            nodes,
        )| v1::PlannedError {
            object,
            rule,
            cause,
            nodes: Some(nodes),
        };
        plan.errors = self.errors.into_iter().map(error).collect();
        let evictions = self.evictions.iter().map(|(taint, nodes)| {
            format!("taint {taint} evicts every pod that does not tolerate it from {nodes}")
        });
        let warnings = self
            .warnings
            .iter()
            .map(|(warning, nodes)| format!("on {nodes}: {warning}"));
        let cut = self
            .cut
            .iter()
            .map(|what| format!("there are more {what} than are listed"));
        let is_listed = |reason: &HoldReason, changes| match reason {
            HoldReason::Silent | HoldReason::Foreign | HoldReason::Brake { .. } => false,
            // It is among the plan's errors already.
            HoldReason::BrokenRule(_) => changes > 0,
            _ => true,
        };
        let held = self.holds.lines(is_listed);
        plan.warnings.extend(
            evictions
                .chain(braked)
                .chain(held)
                .chain(warnings)
                .chain(cut),
        );
        plan.held = self.holds.summaries();
        self.daemon_sets
            .retain(|(_, affected)| !affected.labels.is_empty());
        let describe = |(row, affected): (Arc<DaemonSetRow>, Affected)| v1::AffectedDaemonSet {
            namespace: row.key.namespace.clone(),
            name: row.key.name.clone(),
            labels: affected.labels.into_iter().collect(),
            lost: Some(affected.lost),
        };
        plan.daemon_sets = self.daemon_sets.into_iter().map(describe).collect();
        plan.daemon_sets
            .sort_by(|a, b| a.namespace.cmp(&b.namespace));
        (plan.changed, plan.silent) = (Some(self.changed), Some(self.silent));
        plan.in_doubt = Some(self.in_doubt);
        plan
    }

    fn brake_warnings(&self) -> Vec<String> {
        let warning = |((key, changes_value), (eviction, held)): (
            &(brake::Key, bool),
            &(Eviction, usize),
        )| {
            let actions: &[_] = if *changes_value {
                &[Action::Change, Action::Add]
            } else {
                &[Action::Remove]
            };
            let groups =
                (actions.iter()).filter_map(|&it| self.changes.get(&(it, key.0, key.1.clone())));
            let all: u32 = groups.flat_map(BTreeMap::values).map(|it| it.count).sum();
            format!(
                "the brake would hold {} on {held} of these {all} nodes, {eviction}; `nodemark admin approve {}` then lets it go",
                brake::describe(key, *changes_value),
                key.1
            )
        };
        self.braked.iter().map(warning).collect()
    }
}

/// Counts the node under each of `keys`. Returns false if there was no room for one.
fn count<Key: Ord>(
    counts: &mut BTreeMap<Key, NodeSample>,
    keys: BTreeSet<Key>,
    name: &str,
) -> bool {
    let mut complete = true;
    for key in keys {
        if counts.len() < MAX_TROUBLES || counts.contains_key(&key) {
            counts.entry(key).or_default().add(name);
        } else {
            complete = false;
        }
    }
    complete
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_and_keys_that_differ_on_every_node_are_bounded_and_still_counted() {
        let mut tally = Tally::default();
        let add = |key: &str, value: &str| ItemChange {
            kind: ItemKind::Label,
            key: key.into(),
            before: None,
            after: Some(value.into()),
            is_owned: false,
        };
        for node in 0..3000 {
            let name = format!("n{node:04}");
            let changes = vec![add("a-serial", &name), add(&name, "true")];
            tally.add(&name, &NodeView::default(), &Comparison::default(), changes);
        }
        let plan = tally.finish(std::iter::empty());
        assert_eq!(plan.changes.len(), MAX_VALUES + MAX_ADDED_LABELS);
        let rest = &plan.changes[MAX_VALUES];
        assert_eq!(
            (&rest.after, rest.nodes.as_ref().unwrap().count),
            (&None, 2990)
        );
        assert_eq!(
            plan.warnings,
            ["there are more added labels than are listed"]
        );
        let changed = plan.changed.unwrap().to_string();
        assert_eq!(
            changed,
            "3000 nodes (n0000, n0001, n0002, n0003, n0004, ...)"
        );
    }
}
