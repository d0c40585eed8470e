//! Which nodes each DaemonSet runs on, and which labels it selects them by.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Toleration},
};
use parking_lot::Mutex;

use super::table::{ObjectTable, Row, WatchUpdate};
use crate::{
    api::{
        dial::AUDIENCE,
        nfd::{Taint, TaintEffect},
    },
    features::Attributes,
    master::key::ObjectKey,
    rules::{
        filter::ItemKind,
        holds::ItemChange,
        node::{NodeView, SharedMap},
    },
};

/// The taints that the DaemonSet controller makes every pod tolerate, as `key:Effect`.
const ALWAYS_TOLERATED: [&str; 6] = [
    "node.kubernetes.io/not-ready:NoExecute",
    "node.kubernetes.io/unreachable:NoExecute",
    "node.kubernetes.io/disk-pressure:NoSchedule",
    "node.kubernetes.io/memory-pressure:NoSchedule",
    "node.kubernetes.io/pid-pressure:NoSchedule",
    "node.kubernetes.io/unschedulable:NoSchedule",
];
/// It adds this one for a pod with `hostNetwork`.
const TOLERATED_ON_HOST_NETWORK: &str = "node.kubernetes.io/network-unavailable:NoSchedule";

/// The cluster's DaemonSets. They tell the brake and `plan` what a change would evict, and `status`
/// which nodes should have a worker.
#[derive(Default)]
pub struct DaemonSets {
    rows: ObjectTable<DaemonSetRow>,
    list_error: Mutex<Option<String>>,
}

impl DaemonSets {
    /// Applies `change`. Returns whether any DaemonSet's placement has changed.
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
    tolerations: Vec<Toleration>,
    host_network: bool,
    /// The pods' ServiceAccount, if they get a token with which to log in to a master.
    logs_in_as: Option<String>,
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
        let has_token = has_token_for_master(&pod);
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
            tolerations: pod.tolerations.unwrap_or_default(),
            host_network: pod.host_network.unwrap_or_default(),
            logs_in_as: pod.service_account_name.filter(|_| has_token),
        }
    }

    /// Whether its pods are workers, whose ServiceAccount is `account` in `namespace`. The pods for
    /// MPS and NVML have that account too, but no token.
    pub fn runs_workers(&self, namespace: &str, account: &str) -> bool {
        self.key.namespace == namespace && self.logs_in_as.as_deref() == Some(account)
    }

    /// Whether the DaemonSet controller would start a pod on the Node `name`.
    pub fn schedules_on(&self, name: &str, node: &NodeView) -> bool {
        self.selects(name, |key| node.labels.get(key).map(String::as_str))
            && node.taints.iter().all(|taint| self.tolerates(taint))
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        let identity = taint.identity();
        taint.known_effect() == Some(TaintEffect::PreferNoSchedule)
            || ALWAYS_TOLERATED.contains(&identity.as_str())
            || (self.host_network && identity == TOLERATED_ON_HOST_NETWORK)
            || (self.tolerations.iter()).any(|toleration| toleration_matches(toleration, taint))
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

fn has_token_for_master(pod: &PodSpec) -> bool {
    (pod.volumes.iter().flatten())
        .filter_map(|volume| volume.projected.as_ref()?.sources.as_ref())
        .flatten()
        .filter_map(|source| source.service_account_token.as_ref())
        .any(|token| token.audience.as_deref() == Some(AUDIENCE))
}

fn toleration_matches(toleration: &Toleration, taint: &Taint) -> bool {
    let is_empty_or = |field: Option<&str>, value: &str| {
        field.is_none_or(|field| field.is_empty() || field == value)
    };
    is_empty_or(toleration.key.as_deref(), &taint.key)
        && is_empty_or(toleration.effect.as_deref(), &taint.effect)
        && match toleration.operator.as_deref().unwrap_or_default() {
            "Exists" => true,
            "Equal" | "" => toleration.value.as_deref().unwrap_or_default() == taint.value,
            _ => false,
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
