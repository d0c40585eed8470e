//! Which labels each DaemonSet selects nodes by.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm},
};
use parking_lot::Mutex;

use super::table::{ObjectTable, Row, WatchUpdate};
use crate::{
    features::Attributes,
    master::key::ObjectKey,
    rules::{filter::ItemKind, holds::ItemChange, node::SharedMap},
};

/// The cluster's DaemonSets, from which the brake and `plan` tell what a change would evict.
#[derive(Default)]
pub struct DaemonSets {
    rows: ObjectTable<DaemonSetRow>,
    list_error: Mutex<Option<String>>,
}

impl DaemonSets {
    /// Applies `change`. Returns whether anything that decides evictions has changed.
    pub fn apply(&self, change: WatchUpdate<DaemonSetRow>) -> bool {
        let was_listed = self.list_error().is_none();
        match &change {
            WatchUpdate::Unlisted(cause) => *self.list_error.lock() = Some(cause.clone()),
            WatchUpdate::Replace(_) => *self.list_error.lock() = None,
            WatchUpdate::Put(..) | WatchUpdate::Delete(_) => {}
        }
        !self.rows.apply(change).is_empty() || was_listed != self.list_error().is_none()
    }

    /// The DaemonSets as they were last seen, even if they cannot be listed now.
    pub fn all(&self) -> Vec<Arc<DaemonSetRow>> {
        self.rows.values()
    }

    /// Why DaemonSets cannot be listed, if they cannot.
    pub fn list_error(&self) -> Option<String> {
        self.list_error.lock().clone()
    }
}

/// How one DaemonSet picks its nodes.
#[derive(Debug, PartialEq)]
pub struct DaemonSetRow {
    pub key: ObjectKey,
    /// The pods' `nodeSelector`.
    labels: Attributes,
    /// The terms of the pods' required node affinity. At least one must match.
    required: Option<Vec<NodeSelectorTerm>>,
    /// The labels that decide whether it selects a node.
    required_keys: BTreeSet<String>,
    preferred_keys: BTreeSet<String>,
}

impl Row for DaemonSetRow {}

fn label_keys<'a>(terms: impl Iterator<Item = &'a NodeSelectorTerm>) -> BTreeSet<String> {
    let requirements = terms.flat_map(|term| term.match_expressions.iter().flatten());
    requirements
        .map(|requirement| requirement.key.clone())
        .collect()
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
        let mut required_keys = label_keys(required.iter().flatten());
        required_keys.extend(labels.keys().cloned());
        Self {
            key: (&object.metadata).into(),
            preferred_keys: label_keys(preferred.iter().flatten().map(|term| &term.preference)),
            labels,
            required,
            required_keys,
        }
    }

    /// Whether `change` affects a label that decides which nodes this DaemonSet selects.
    pub fn requires(&self, change: &ItemChange) -> bool {
        change.kind == ItemKind::Label && self.required_keys.contains(&change.key)
    }

    /// Whether `change` affects a label that this DaemonSet requires or prefers.
    pub fn requires_or_prefers(&self, change: &ItemChange) -> bool {
        self.requires(change)
            || (change.kind == ItemKind::Label && self.preferred_keys.contains(&change.key))
    }

    /// Whether this DaemonSet selects a node that has `labels`, and would not after `changes`.
    pub fn would_deselect(&self, node: &str, labels: &SharedMap, changes: &[ItemChange]) -> bool {
        let changes: Vec<_> = changes.iter().filter(|it| self.requires(it)).collect();
        let before = |key: &str| labels.get(key).map(String::as_str);
        let after = |key: &str| match changes.iter().find(|change| change.key == key) {
            Some(change) => change.after.as_deref(),
            None => before(key),
        };
        !changes.is_empty() && self.selects(node, before) && !self.selects(node, after)
    }

    /// Matches a node as the DaemonSet controller does, except that taints are ignored.
    fn selects<'a>(&self, node: &str, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let term_matches = |term: &NodeSelectorTerm| {
            let on_labels = term.match_expressions.as_deref().unwrap_or_default();
            // The node's name is the only field that `matchFields` supports.
            let on_name = term.match_fields.as_deref().unwrap_or_default();
            !(on_labels.is_empty() && on_name.is_empty())
                && on_labels
                    .iter()
                    .all(|requirement| requirement_matches(requirement, label(&requirement.key)))
                && on_name
                    .iter()
                    .all(|requirement| requirement_matches(requirement, Some(node)))
        };
        (self.labels.iter()).all(|(key, value)| label(key) == Some(value.as_str()))
            && (self.required.as_ref()).is_none_or(|terms| terms.iter().any(term_matches))
    }
}

fn requirement_matches(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = values.iter().any(|listed| Some(listed.as_str()) == value);
    let numbers = || {
        Some((
            value?.parse::<i64>().ok()?,
            values.first()?.parse::<i64>().ok()?,
        ))
    };
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}
