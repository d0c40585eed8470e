//! The Node conditions that nodemark writes, and the patch that brings them up to date.
//!
//! A condition has no field for its owner, so the message of ours ends in the installation's name.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    tracking::Tracking,
    view::{NodeCondition, NodeView},
};

/// The types of the conditions that this installation has on `node`.
pub fn owned_conditions<'a>(
    node: &'a NodeView,
    tracking: &'a Tracking,
) -> impl Iterator<Item = &'a str> {
    let ours = node
        .conditions
        .iter()
        .filter(|it| it.message.ends_with(&tracking.signature));
    ours.map(|it| it.kind.as_str())
}

/// The strategic merge patch that leaves `wanted` as our only conditions, if `node` needs one. It
/// names no other condition, so it cannot undo a write of the kubelet's and needs no version. A type
/// that another installation has written stays that one's.
pub fn condition_patch(
    node: &NodeView,
    wanted: &[NodeCondition],
    tracking: &Tracking,
    now: Timestamp,
) -> Option<Value> {
    let now = format!("{now:.0}");
    let unwanted =
        owned_conditions(node, tracking).filter(|&kind| wanted.iter().all(|it| it.kind != kind));
    let mut entries: Vec<_> = unwanted
        .map(|kind| json!({"type": kind, "$patch": "delete"}))
        .collect();
    for NodeCondition {
        kind,
        status,
        reason,
        message,
        ..
    } in wanted
    {
        let message = format!("{message}{}", tracking.signature);
        let present = node.conditions.iter().find(|it| it.kind == *kind);
        if present.is_some_and(|it| {
            (&it.status, &it.reason, &it.message) == (status, reason, &message)
                || !it.message.ends_with(&tracking.signature)
        }) {
            continue;
        }
        let since = present
            .filter(|it| it.status == *status)
            .and_then(|it| it.last_transition_time.as_ref());
        entries.push(json!({
            "type": kind,
            "status": status,
            "reason": reason,
            "message": message,
            "lastHeartbeatTime": now,
            "lastTransitionTime": since.unwrap_or(&now),
        }));
    }
    // The UID cannot be changed, so the patch is refused for a later Node of this name.
    (!entries.is_empty())
        .then(|| json!({"metadata": {"uid": node.uid}, "status": {"conditions": entries}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn condition(kind: &str, status: &str, message: &str) -> NodeCondition {
        NodeCondition {
            kind: kind.into(),
            status: status.into(),
            message: message.into(),
            last_transition_time: Some("earlier".into()),
            ..NodeCondition::default()
        }
    }

    #[test]
    fn a_patch_has_only_our_conditions_that_differ() {
        let node = NodeView {
            conditions: vec![
                condition("A", "True", "x (nodemark)"),
                condition("B", "True", "x (nodemark/other)"),
            ],
            ..NodeView::default()
        };
        let patch = |wanted: &[_]| {
            let patch = condition_patch(&node, wanted, &Tracking::new(None), Timestamp::UNIX_EPOCH);
            patch.map(|mut patch| patch["status"]["conditions"].take())
        };
        assert_eq!(
            patch(&[condition("A", "True", "x"), condition("B", "False", "y")]),
            None
        );
        assert_eq!(patch(&[]), Some(json!([{"type": "A", "$patch": "delete"}])));
        let since =
            |status| patch(&[condition("A", status, "y")]).unwrap()[0]["lastTransitionTime"].take();
        assert_eq!(
            [since("True"), since("False")],
            ["earlier", "1970-01-01T00:00:00Z"]
        );
    }
}
