//! Sums up what a plan would do to each node, in memory that does not grow with the number of
//! nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::holds::HoldTotals;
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

/// How many pairs of values are listed for one action on one key.
const MAX_VALUES: usize = 10;
/// How many added labels are listed. Only added labels need a limit, since a template can generate
/// new keys for every node. All other keys appear literally in a rule or on a Node.
const MAX_ADDED_LABELS: usize = 2000;
/// How many errors are listed, and also how many warnings.
const MAX_PROBLEMS: usize = 100;

/// What a change does to its key. The most harmful sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ChangeAction {
    Remove,
    Change,
    Add,
}

impl ChangeAction {
    fn name(self) -> &'static str {
        match self {
            Self::Remove => "remove",
            Self::Change => "change",
            Self::Add => "add",
        }
    }
}

/// A list in the plan whose length is limited.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LimitedList {
    AddedLabels,
    Errors,
    Warnings,
}

impl LimitedList {
    fn name(self) -> &'static str {
        match self {
            Self::AddedLabels => "added labels",
            Self::Errors => "errors",
            Self::Warnings => "warnings",
        }
    }
}

/// A key's value before and after. `(None, None)` stands for all pairs past [`MAX_VALUES`].
type ValuePair = (Option<String>, Option<String>);

/// Builds the answer to a plan, one node at a time.
#[derive(Default)]
pub struct PlanSummary {
    plan: v1::PlanResponse,
    daemon_sets: Vec<(Arc<DaemonSetRow>, DaemonSetImpact)>,
    holds: HoldTotals,
    /// What the brake would hold, by key and by whether the value changes: why, and on how many
    /// nodes.
    brake_holds: BTreeMap<(brake::BrakeKey, bool), (Eviction, usize)>,
    changed: NodeSample,
    silent: NodeSample,
    with_unknown_inputs: NodeSample,
    changes: BTreeMap<(ChangeAction, ItemKind, String), BTreeMap<ValuePair, NodeSample>>,
    added_labels: usize,
    errors: BTreeMap<RuleError, NodeSample>,
    warnings: BTreeMap<String, NodeSample>,
    evictions: BTreeMap<String, NodeSample>,
    /// The lists that have reached their limit.
    truncated: BTreeSet<LimitedList>,
}

/// How the plan would affect one DaemonSet.
#[derive(Default)]
struct DaemonSetImpact {
    labels: BTreeSet<String>,
    lost: NodeSample,
}

impl PlanSummary {
    pub fn new(daemon_sets: Vec<Arc<DaemonSetRow>>) -> Self {
        Self {
            daemon_sets: (daemon_sets
                .into_iter()
                .map(|row| (row, DaemonSetImpact::default())))
            .collect(),
            ..Self::default()
        }
    }

    /// Adds one node. Nodes must be added in name order.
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
        self.add_problems(name, &comparison.target.desired);
        if comparison
            .holds()
            .iter()
            .any(|hold| hold.reason.is_unknown())
        {
            self.with_unknown_inputs.add(name);
        }
        for (change, hold) in comparison.held() {
            if let HoldReason::Brake { eviction, .. } = &hold.reason {
                let what = ((change.kind, change.key.clone()), change.after.is_some());
                self.brake_holds
                    .entry(what)
                    .or_insert((eviction.clone(), 0))
                    .1 += 1;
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
        for (row, impact) in &mut self.daemon_sets {
            let is_lost = row.would_deselect(name, &node.labels, changes);
            if is_lost {
                impact.lost.add(name);
            }
            let concerned = (changes.iter())
                .filter(|it| row.requires_or_prefers(it) && (is_lost || it.after.is_none()));
            (impact.labels).extend(concerned.map(|change| change.key.clone()));
        }
    }

    fn add_problems(&mut self, name: &str, desired: &Desired) {
        let mut errors: BTreeSet<_> = desired.errors.iter().cloned().collect();
        let mut warnings = BTreeSet::new();
        for dropped in &desired.dropped {
            match dropped.rule_error() {
                Some(error) => errors.insert(error),
                None => warnings.insert(dropped.to_string()),
            };
        }
        if !add_node(&mut self.errors, errors, name) {
            self.truncated.insert(LimitedList::Errors);
        }
        if !add_node(&mut self.warnings, warnings, name) {
            self.truncated.insert(LimitedList::Warnings);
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
            (_, None) => ChangeAction::Remove,
            (None, _) => ChangeAction::Add,
            _ => ChangeAction::Change,
        };
        let what = (action, kind, key);
        if (action, kind) == (ChangeAction::Add, ItemKind::Label)
            && !self.changes.contains_key(&what)
        {
            if self.added_labels == MAX_ADDED_LABELS {
                self.truncated.insert(LimitedList::AddedLabels);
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

    /// Builds the answer. `problems` are the mistakes in the rules that do not depend on any node.
    pub fn finish(mut self, problems: impl Iterator<Item = RuleError>) -> v1::PlanResponse {
        let brake_holds = self.brake_warnings();
        let mut plan = self.plan;
        for ((action, kind, key), groups) in self.changes {
            let mut groups = Vec::from_iter(groups);
            groups.sort_by_key(|(values, nodes)| {
                (*values == (None, None), std::cmp::Reverse(nodes.count))
            });
            let change = |((before, after), nodes)| v1::PlannedChange {
                action: action.name().into(),
                kind: kind.name().into(),
                key: key.clone(),
                before,
                after,
                nodes: Some(nodes),
            };
            plan.changes.extend(groups.into_iter().map(change));
        }
        for problem in problems.take(MAX_PROBLEMS) {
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
        let truncated = self
            .truncated
            .iter()
            .map(|list| format!("there are more {} than are listed", list.name()));
        let is_listed = |reason: &HoldReason, changes| match reason {
            HoldReason::Silent | HoldReason::Foreign | HoldReason::Brake { .. } => false,
            // The rule is already among the plan's errors, so it is listed only if it holds a
            // change.
            HoldReason::BrokenRule(_) => changes > 0,
            _ => true,
        };
        let held = self.holds.lines(is_listed);
        plan.warnings.extend(
            evictions
                .chain(brake_holds)
                .chain(held)
                .chain(warnings)
                .chain(truncated),
        );
        plan.held = self.holds.summaries();
        self.daemon_sets
            .retain(|(_, impact)| !impact.labels.is_empty());
        let describe =
            |(row, impact): (Arc<DaemonSetRow>, DaemonSetImpact)| v1::AffectedDaemonSet {
                namespace: row.key.namespace.clone(),
                name: row.key.name.clone(),
                labels: impact.labels.into_iter().collect(),
                lost: Some(impact.lost),
            };
        plan.daemon_sets = self.daemon_sets.into_iter().map(describe).collect();
        plan.daemon_sets
            .sort_by(|a, b| a.namespace.cmp(&b.namespace));
        (plan.changed, plan.silent) = (Some(self.changed), Some(self.silent));
        plan.in_doubt = Some(self.with_unknown_inputs);
        plan
    }

    fn brake_warnings(&self) -> Vec<String> {
        let warning = |((key, changes_value), (eviction, held)): (
            &(brake::BrakeKey, bool),
            &(Eviction, usize),
        )| {
            let actions: &[_] = if *changes_value {
                &[ChangeAction::Change, ChangeAction::Add]
            } else {
                &[ChangeAction::Remove]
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
        self.brake_holds.iter().map(warning).collect()
    }
}

/// Counts the node under each of `keys`. Returns false if there was no room for one.
fn add_node<K: Ord>(counts: &mut BTreeMap<K, NodeSample>, keys: BTreeSet<K>, name: &str) -> bool {
    let mut complete = true;
    for key in keys {
        if counts.len() < MAX_PROBLEMS || counts.contains_key(&key) {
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
        let mut summary = PlanSummary::default();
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
            summary.add(&name, &NodeView::default(), &Comparison::default(), changes);
        }
        let plan = summary.finish(std::iter::empty());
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
