//! Computes the next patch that brings a Node closer to its target.

use std::{
    borrow::Cow,
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
};

use serde_json::{Value, json};

use super::{
    tracking::{self, MARKED, Tracking},
    view::NodeView,
};
use crate::{
    api::nfd::Taint,
    features::names,
    rules::{
        desired::Desired,
        filter::{ItemKeys, ItemKind, Policy},
        holds::ItemChange,
        quantity::Quantity,
    },
};

/// The state that a Node should be patched to.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub desired: Desired,
    pub report_source: ReportSource,
    /// The keys that holds keep as they are.
    pub held: ItemKeys,
    /// The startup taints to remove. They are the only items that nodemark removes without owning
    /// them.
    pub startup_taints_to_remove: Vec<String>,
}

/// Which worker's report a target is based on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReportSource {
    /// There is no report, so only NodeFeatures and rules count.
    #[default]
    NoWorker,
    /// The NodeFeature of NFD's worker.
    NfdWorker,
    /// Our worker.
    Worker,
    /// Our worker, while an outdated NodeFeature of NFD's worker still exists.
    WorkerReplacingNfd,
}

/// Where a patch is sent. `nodes` silently ignores changes to capacity, and `nodes/status` ignores
/// changes to taints. Labels go to `nodes`, because that is what admission policies check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Node,
    Status,
}

/// A strategic merge patch. It carries the version that it was computed from, so the API server refuses
/// it if the Node has changed since.
#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub endpoint: Endpoint,
    pub body: Value,
    /// The items that it changes or, if `is_bookkeeping`, the annotations that it changes.
    pub changes: Vec<ItemChange>,
    /// The patch changes only the tracking annotations and markers.
    pub is_bookkeeping: bool,
}

/// Keys to set, and keys to remove (`None`).
type Changes = BTreeMap<String, Option<String>>;

/// The next patch, if `node` needs one. If both endpoints need a patch, call this again with the
/// Node that the first one returns. The tracking annotations are correct after each patch.
pub fn diff(node: &NodeView, target: &Target, tracking: &Tracking) -> Option<Patch> {
    [Endpoint::Node, Endpoint::Status]
        .into_iter()
        .find_map(|endpoint| patch(endpoint, node, target, tracking))
}

/// Like [`diff`], but removes everything that nodemark owns, and then the tracking annotations.
pub fn prune(node: &NodeView, tracking: &Tracking) -> Option<Patch> {
    let owned = ItemKind::ALL.into_iter().flat_map(|kind| {
        let keys = tracking.listed(node, kind).keys().into_iter();
        keys.map(move |key| (kind, key))
    });
    let target = Target {
        held: owned
            .filter(|(kind, key)| !is_prunable(*kind, key))
            .collect(),
        ..Target::default()
    };
    let removal = [Endpoint::Node, Endpoint::Status]
        .into_iter()
        .filter_map(|endpoint| patch(endpoint, node, &target, tracking))
        .find(|patch| !patch.is_bookkeeping);
    removal.or_else(|| {
        let left = (node.annotations.keys()).filter(|name| tracking.is_bookkeeping(name));
        let removals: Changes = left.map(|name| (name.clone(), None)).collect();
        (!removals.is_empty()).then(|| Patch {
            endpoint: Endpoint::Node,
            changes: bookkeeping(node, &removals),
            is_bookkeeping: true,
            body: json!({"metadata": {"resourceVersion": node.version, "annotations": removals}}),
        })
    })
}

/// Whether the master could have written this key under some config. `extraLabelNs` can allow any
/// label namespace, but `NodeRestriction`'s is excluded: admins use it to mark untrusted nodes.
pub fn is_prunable(kind: ItemKind, key: &str) -> bool {
    let namespace = names::split(key).0.unwrap_or_default();
    match kind {
        ItemKind::Label => !namespace.ends_with("node-restriction.kubernetes.io"),
        _ => Policy::default().permits(kind, key).is_ok(),
    }
}

fn bookkeeping(node: &NodeView, annotations: &Changes) -> Vec<ItemChange> {
    let change = |(key, after): (&String, &Option<String>)| ItemChange {
        kind: ItemKind::Annotation,
        key: key.clone(),
        before: node.annotations.get(key).cloned(),
        after: after.clone(),
        is_owned: true,
    };
    annotations.iter().map(change).collect()
}

fn patch(
    endpoint: Endpoint,
    node: &NodeView,
    target: &Target,
    tracking: &Tracking,
) -> Option<Patch> {
    let kinds: &[ItemKind] = match endpoint {
        Endpoint::Node => &[ItemKind::Label, ItemKind::Annotation, ItemKind::Taint],
        Endpoint::Status => &[ItemKind::Resource],
    };
    let mut body = json!({"metadata": {"resourceVersion": node.version}});
    let mut annotations = Changes::new();
    let mut items = Vec::new();
    for &kind in kinds {
        let (mut of_kind, list) = reconcile(kind, node, target, tracking);
        annotate(&mut annotations, node, tracking.name(kind), list.as_deref());
        let after = |change: &ItemChange| (change.key.clone(), change.after.clone());
        let changes: Changes = of_kind.iter().map(after).collect();
        items.append(&mut of_kind);
        match kind {
            _ if changes.is_empty() => {}
            ItemKind::Label => body["metadata"]["labels"] = json!(changes),
            ItemKind::Annotation => annotations.extend(changes),
            // Taints have no merge key, so the patch replaces the whole list, which the version makes safe.
            ItemKind::Taint => {
                body["spec"] = json!({"taints": taints(node, &target.desired, &changes)});
            }
            ItemKind::Resource => {
                body["status"] = json!({"capacity": changes, "allocatable": changes});
            }
        }
    }

    let tracked = ItemKind::ALL
        .map(|kind| tracking.name(kind))
        .iter()
        .any(|&name| {
            annotations
                .get(name)
                .map_or(node.annotations.contains_key(name), Option::is_some)
        });
    // A marker gets a write of its own only if a restarted master would misread the Node without
    // it. Removing `taken_over` can wait for the next real change.
    mark(
        &mut annotations,
        node,
        &tracking.workerless,
        target.report_source == ReportSource::NoWorker && tracked,
    );
    let has_changes = !items.is_empty() || !annotations.is_empty();
    if has_changes || target.report_source != ReportSource::Worker {
        mark(
            &mut annotations,
            node,
            &tracking.taken_over,
            target.report_source == ReportSource::WorkerReplacingNfd,
        );
    }
    if !has_changes && annotations.is_empty() {
        return None;
    }
    for name in tracking.obsolete() {
        annotate(&mut annotations, node, &name, None);
    }
    if !annotations.is_empty() {
        body["metadata"]["annotations"] = json!(annotations);
    }
    Some(Patch {
        endpoint,
        body,
        is_bookkeeping: items.is_empty(),
        changes: if items.is_empty() {
            bookkeeping(node, &annotations)
        } else {
            items
        },
    })
}

/// Returns the changes to items of one kind, and the new value of that kind's tracking annotation.
pub(super) fn reconcile(
    kind: ItemKind,
    node: &NodeView,
    target: &Target,
    tracking: &Tracking,
) -> (Vec<ItemChange>, Option<String>) {
    let listed = tracking.listed(node, kind);
    let claimable = tracking::claimable(node, kind);
    let wanted = wanted(kind, &target.desired);
    let mut changes = Vec::new();
    let mut change = |key: &str, before: Option<&str>, after: Option<&str>, is_owned| {
        changes.push(ItemChange {
            kind,
            key: key.into(),
            before: before.map(Into::into),
            after: after.map(Into::into),
            is_owned,
        });
    };
    let mut owned = Vec::new();
    let is_held = |key: &str| !target.held.is_empty() && target.held.contains(&(kind, key.into()));

    let (mut unwanted, mut next, mut next_listed) = (listed.len(), 0, 0);
    for (key, value) in &wanted {
        let (key, value) = (&**key, &**value);
        let is_listed = listed.contains_near(key, &mut next_listed);
        unwanted = unwanted.saturating_sub(is_listed.into());
        let ours = is_listed || claimable.contains(key);
        match node.value_near(kind, key, &mut next) {
            Some(present) if values_equal(kind, present, value) || is_held(key) => {
                // A key that someone else has set stays theirs, even if we want the same value.
                owned.extend(ours.then_some((key, present)));
            }
            None if is_held(key) => {}
            present => {
                change(key, present, Some(value), ours);
                owned.push((key, value));
            }
        }
    }

    let wanted: LazyCell<BTreeSet<&str>, _> =
        LazyCell::new(|| wanted.iter().map(|(key, _)| &**key).collect());
    let candidates = (unwanted > 0).then(|| listed.keys());
    let unwanted = (candidates.iter().flatten())
        .filter(|key| !wanted.contains(key.as_str()))
        .take(unwanted);
    for key in unwanted {
        match node.value(kind, key) {
            None => {}
            Some(present) if is_held(key) => owned.push((key, present)),
            present => change(key, present, None, true),
        }
    }
    for key in (target.startup_taints_to_remove.iter())
        .filter(|key| kind == ItemKind::Taint && !is_held(key))
    {
        if let present @ Some(_) = node.value(kind, key) {
            change(key, present, None, false);
        }
    }

    // NFD lists a taint twice if two rules set it, and holds change the order of the list. Neither
    // is worth a write, so a list with the same keys is kept as it is.
    let unchanged = changes.is_empty()
        && owned.len() == listed.len()
        && (owned.iter()).all(|(key, _)| listed.contains_near(key, &mut next_listed));
    let list = match node.annotations.get(tracking.name(kind)) {
        Some(list) if unchanged && !owned.is_empty() => Some(list.clone()),
        _ => tracking::format_list(kind, &owned),
    };
    (changes, list)
}

/// The desired keys and values of one kind. The keys are unique.
fn wanted(kind: ItemKind, desired: &Desired) -> Vec<(Cow<'_, str>, Cow<'_, str>)> {
    let texts = match kind {
        ItemKind::Label => &desired.labels,
        ItemKind::Annotation => &desired.annotations,
        ItemKind::Resource => {
            let all = desired.resources.iter();
            return all
                .map(|(key, amount)| (key.into(), amount.to_string().into()))
                .collect();
        }
        ItemKind::Taint => {
            let all = desired.taints.iter();
            return all
                .map(|taint| (taint.identity().into(), (&taint.value).into()))
                .collect();
        }
    };
    texts
        .iter()
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

/// Whether two values are equal. Resources are compared by amount, so `1Gi` equals `1024Mi`.
pub fn values_equal(kind: ItemKind, present: &str, wanted: &str) -> bool {
    present == wanted || kind == ItemKind::Resource && present.parse::<Quantity>() == wanted.parse()
}

/// The Node's taints after `changes`. Taints that others own are kept.
fn taints<'a>(node: &'a NodeView, desired: &'a Desired, changes: &Changes) -> Vec<&'a Taint> {
    let kept = node
        .taints
        .iter()
        .filter(|taint| !changes.contains_key(&taint.identity()));
    kept.chain(
        desired
            .taints
            .iter()
            .filter(|taint| changes.contains_key(&taint.identity())),
    )
    .collect()
}

fn annotate(annotations: &mut Changes, node: &NodeView, name: &str, value: Option<&str>) {
    if node.annotations.get(name).map(String::as_str) != value {
        annotations.insert(name.into(), value.map(Into::into));
    }
}

fn mark(annotations: &mut Changes, node: &NodeView, name: &str, marked: bool) {
    if node.annotations.contains_key(name) != marked {
        annotations.insert(name.into(), marked.then(|| MARKED.into()));
    }
}
