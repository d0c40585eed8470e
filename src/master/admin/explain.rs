//! Answers `admin explain`, by comparing the explanation of a node's desired state with its Node.

use tonic::Status;

use super::{format::rfc3339, nodes::NodeQueries};
use crate::{
    api::v1,
    master::{
        cache::history::KnownChanges,
        guards::startup_taint::{self, Awaited},
        jobs::Job,
    },
    rules::{
        FailedTerm,
        explain::{ExplainedItem, Explanation, ItemClaim, ItemState},
        filter::ItemKind,
        holds::{HoldReason, ItemChange},
        node::{self, Comparison, NodeView, Tracking},
    },
};

pub fn explain(
    nodes: &NodeQueries,
    request: &v1::ExplainRequest,
) -> Result<v1::ExplainResponse, Status> {
    let (store, name) = (&nodes.store, &request.node);
    let asked = Some(request.key.as_str()).filter(|key| !key.is_empty());
    let (inputs, rules, tracking) = (store.inputs(name), store.rules(), &store.cache.tracking);
    let mut explanation = inputs
        .explanation(store, name, &rules.rows)
        .unwrap_or_default();
    let decision = nodes.preview(name, &inputs, &rules);
    let mut remarks = Vec::new();
    if let (Some(node), Some(decision)) = (&inputs.node, &decision) {
        let comparison = &decision.comparison;
        fill_from_node(&mut explanation, node, tracking, asked.is_some());
        if inputs.settings.publish && !comparison.due.is_empty() {
            remarks
                .push("A write is due. If it stays so, `nodemark admin status` says why.".into());
        }
        explain_changes(
            &mut explanation,
            comparison,
            inputs.changes_to_show(comparison, tracking),
        );
        if let Some(key) = startup_taint::key(&inputs) {
            let awaited = (decision.awaited.clone()).unwrap_or_else(|| nodes.awaited_write(name));
            show_startup_taint(&mut explanation, node, key, &awaited);
        }
    } else {
        explanation.items.values_mut().for_each(|item| {
            if item.value.take().is_some() {
                item.state = ItemState::Pending;
            }
        });
        remarks.push("There is no Node of this name yet, only a worker.".into());
    }
    if let Some(asked) = asked {
        explain_removal(&mut explanation, store.cache.nodes.history.of(name), asked);
    }
    let being_deleted = store.cache.rules.being_deleted();
    if !being_deleted.is_empty() {
        remarks.push(format!(
            "These NodeFeatureRules have been deleted, and keep what they gave for a few seconds: {}.",
            crate::text::some_of(being_deleted.iter())
        ));
    }
    let failure = nodes.jobs.queue.key_status(&Job::Node(name.clone())).error;
    let failure = failure.map(|error| format!("the last update failed: {error}"));
    let items =
        (explanation.finish(asked)).map_err(|unknown| Status::not_found(unknown.to_string()))?;
    Ok(v1::ExplainResponse {
        node: name.clone(),
        items: items.into_iter().map(Into::into).collect(),
        warnings: failure
            .into_iter()
            .chain(nodes.warnings(name, &inputs, decision.as_ref()))
            .collect(),
        notes: remarks,
    })
}

/// Sets each item's value from `node`, and its state from whether nodemark owns it. With
/// `with_others`, also adds the Node's items that no input asks for.
fn fill_from_node(
    explanation: &mut Explanation<'_>,
    node: &NodeView,
    tracking: &Tracking,
    with_others: bool,
) {
    for kind in ItemKind::ALL.into_iter().filter(|_| with_others) {
        for key in node.keys(kind) {
            explanation.item(kind, &key);
        }
    }
    for ((kind, key), item) in &mut explanation.items {
        item.value = node.value(*kind, key).map(Into::into);
        item.state = if item.value.is_some() {
            ItemState::Foreign
        } else {
            ItemState::Absent
        };
    }
    for kind in ItemKind::ALL {
        for (key, value) in tracking.owned(node, kind) {
            let item = explanation.item(kind, &key);
            (item.state, item.value) = (ItemState::Set, Some(value));
        }
    }
}

/// Sets the state and reason of each item that is pending, held, kept or foreign.
fn explain_changes(
    explanation: &mut Explanation<'_>,
    comparison: &Comparison,
    changes: Vec<ItemChange>,
) {
    for change in changes {
        let item = explanation.item(change.kind, &change.key);
        item.reason = match (&change.before, &change.after) {
            (None, _) => "it is to be added",
            (_, None) => "it is to be removed, since nothing gives it any more",
            _ if item.state == ItemState::Foreign => "someone else's value is to be replaced",
            _ => "it is to be changed",
        }
        .into();
        item.state = ItemState::Pending;
    }
    for (change, hold) in comparison.held() {
        let item = explanation.item(change.kind, &change.key);
        if hold.reason.is_delay() {
            item.state = ItemState::Held;
            item.reason = format!("{}, but {}", item.reason, hold.reason);
        } else {
            item.reason = match hold.reason {
                HoldReason::Foreign => hold.reason.to_string(),
                _ => format!("it stays as it is, since {}", hold.reason),
            };
            if item.state == ItemState::Set {
                item.state = ItemState::Kept;
            }
        }
    }
    for ((kind, _), item) in explanation
        .items
        .iter_mut()
        .filter(|(_, it)| it.reason.is_empty())
    {
        let is_right =
            |wanted| (item.value.as_ref()).is_some_and(|it| node::values_equal(*kind, it, wanted));
        item.reason = match (item.state, &item.wanted) {
            (ItemState::Set, _) if comparison.is_silent() => {
                item.state = ItemState::Kept;
                HoldReason::Silent.to_string()
            }
            (ItemState::Foreign, None) if !comparison.is_silent() => {
                "nodemark does not own it, and so leaves it alone".into()
            }
            (ItemState::Foreign, Some(wanted)) if is_right(wanted) => {
                "someone else has set the same value, so nodemark does not own it".into()
            }
            _ => continue,
        };
    }
}

/// Says when and why the key that was `asked` for has gone, if that is its last change.
fn explain_removal(explanation: &mut Explanation<'_>, history: KnownChanges, asked: &str) {
    let last = history
        .changes
        .into_iter()
        .rfind(|(_, it)| Explanation::refers_to(it.kind, &it.key, asked));
    if let Some((time, change)) = last.filter(|(_, it)| it.after.is_none()) {
        let item = explanation.item(change.kind, &change.key);
        if item.value.is_none() && item.reason.is_empty() {
            item.reason = format!(
                "it was removed at {}: {}",
                rfc3339(Some(time)),
                change.cause
            );
        }
    }
}

fn show_startup_taint(
    explanation: &mut Explanation<'_>,
    node: &NodeView,
    key: &str,
    awaited: &Awaited,
) {
    for taint in node.taints.iter().filter(|taint| taint.key == key) {
        let item = explanation.item(ItemKind::Taint, &taint.identity());
        if item.wanted.is_none() {
            (item.state, item.value) = (ItemState::Foreign, Some(taint.value.clone()));
            item.reason = format!("it is the startup taint, and the node waits for {awaited}");
        }
    }
}

/// `nodemark labels --explain` uses this too, so that it prints what `admin explain` does.
impl From<ExplainedItem> for v1::ExplainedItem {
    fn from(item: ExplainedItem) -> Self {
        Self {
            kind: item.kind.name().into(),
            key: item.key,
            state: item.state.name().into(),
            value: item.value,
            wanted: item.wanted,
            source: item.source,
            reason: item.reason,
            claims: item.claims.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<ItemClaim> for v1::Claim {
    fn from(claim: ItemClaim) -> Self {
        Self {
            source: claim.source,
            value: claim.value,
            outcome: claim.outcome.name().into(),
            reason: claim.reason,
            terms: claim.terms.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<FailedTerm> for v1::FailedTerm {
    fn from(term: FailedTerm) -> Self {
        Self {
            feature: term.feature,
            element: term.element,
            expected: term.expected,
            actual: term.actual,
        }
    }
}
