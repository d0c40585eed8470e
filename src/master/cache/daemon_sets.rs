//! Which labels each DaemonSet selects nodes by.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm},
};
use parking_lot::Mutex;

use super::table::{Row, Table, WatchUpdate};
use crate::{
    features::Attributes,
    master::key::ObjectKey,
    rules::{filter::ItemKind, holds::ItemChange, node::SharedMap},
};

#[derive(Default)]
pub struct DaemonSets {
    rows: Table<DaemonSetRow>,
    unlisted: Mutex<Option<String>>,
}

impl DaemonSets {
    /// Returns whether anything that decides evictions has changed.
    pub(super) fn apply(&self, change: WatchUpdate<DaemonSetRow>) -> bool {
        let was_listed = self.why_unlisted().is_none();
        match &change {
            WatchUpdate::Unlisted(cause) => *self.unlisted.lock() = Some(cause.clone()),
            WatchUpdate::Replace(_) => *self.unlisted.lock() = None,
            WatchUpdate::Put(..) | WatchUpdate::Delete(_) => {}
        }
        !self.rows.apply(change).is_empty() || was_listed != self.why_unlisted().is_none()
    }

    /// As last listed.
    pub fn all(&self) -> Vec<Arc<DaemonSetRow>> {
        self.rows.values()
    }

    pub fn why_unlisted(&self) -> Option<String> {
        self.unlisted.lock().clone()
    }
}

/// How one DaemonSet picks its nodes.
#[derive(Debug, PartialEq)]
pub struct DaemonSetRow {
    pub key: ObjectKey,
    labels: Attributes,
    /// One of them must hold.
    required: Option<Vec<NodeSelectorTerm>>,
    /// The labels that decide whether it selects a node.
    required_keys: BTreeSet<String>,
    preferred_keys: BTreeSet<String>,
}

impl Row for DaemonSetRow {}

fn keys<'a>(terms: impl Iterator<Item = &'a NodeSelectorTerm>) -> BTreeSet<String> {
    let tests = terms.flat_map(|term| term.match_expressions.iter().flatten());
    tests.map(|test| test.key.clone()).collect()
}

impl DaemonSetRow {
    pub fn new(object: DaemonSet) -> Self {
        let pod = (object.spec.and_then(|spec| spec.template.spec)).unwrap_or_default();
        let NodeAffinity {
            preferred_during_scheduling_ignored_during_execution: preferred,
            required_during_scheduling_ignored_during_execution: required,
        } = (pod.affinity.and_then(|all| all.node_affinity)).unwrap_or_default();
        let labels = pod.node_selector.unwrap_or_default();
        let required = required.map(|required| required.node_selector_terms);
        let mut required_keys = keys(required.iter().flatten());
        required_keys.extend(labels.keys().cloned());
        Self {
            key: (&object.metadata).into(),
            preferred_keys: keys(preferred.iter().flatten().map(|term| &term.preference)),
            labels,
            required,
            required_keys,
        }
    }

    /// Whether `change` is of a label that decides which nodes it selects.
    pub fn requires(&self, change: &ItemChange) -> bool {
        change.kind == ItemKind::Label && self.required_keys.contains(&change.key)
    }

    /// Whether `change` is of a label that it requires or prefers.
    pub fn names(&self, change: &ItemChange) -> bool {
        self.requires(change)
            || (change.kind == ItemKind::Label && self.preferred_keys.contains(&change.key))
    }

    /// Whether it selects a node that has `labels`, and would not after `changes`.
    pub fn would_leave(&self, node: &str, labels: &SharedMap, changes: &[ItemChange]) -> bool {
        let changes: Vec<_> = changes.iter().filter(|it| self.requires(it)).collect();
        let before = |key: &str| labels.get(key).map(String::as_str);
        let after = |key: &str| match changes.iter().find(|change| change.key == key) {
            Some(change) => change.after.as_deref(),
            None => before(key),
        };
        !changes.is_empty() && self.selects(node, before) && !self.selects(node, after)
    }

    /// As the DaemonSet controller decides, but for taints.
    fn selects<'a>(&self, node: &str, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let term_holds = |term: &NodeSelectorTerm| {
            let on_labels = term.match_expressions.as_deref().unwrap_or_default();
            // The only field that there is to select by is the name.
            let on_name = term.match_fields.as_deref().unwrap_or_default();
            !(on_labels.is_empty() && on_name.is_empty())
                && on_labels.iter().all(|test| holds(test, label(&test.key)))
                && on_name.iter().all(|test| holds(test, Some(node)))
        };
        (self.labels.iter()).all(|(key, value)| label(key) == Some(value.as_str()))
            && (self.required.as_ref()).is_none_or(|terms| terms.iter().any(term_holds))
    }
}

fn holds(test: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = test.values.as_deref().unwrap_or_default();
    let is_listed = values.iter().any(|listed| Some(listed.as_str()) == value);
    let numbers = || {
        Some((
            value?.parse::<i64>().ok()?,
            values.first()?.parse::<i64>().ok()?,
        ))
    };
    match test.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}
