//! Decides which write, if any, a node's NodeResourceTopology needs.

use std::sync::Arc;

use crate::master::cache::topology::{CheckedTopology, DesiredTopology, PublishedTopology};

/// A write that a NodeResourceTopology needs.
#[derive(Debug, PartialEq)]
pub enum TopologyAction {
    /// Create the object, or patch the `existing` one.
    Write {
        topology: Arc<CheckedTopology>,
        node_uid: String,
        existing: Option<Arc<PublishedTopology>>,
    },
    /// Delete the object: it is ours, and no worker keeps it up to date.
    Withdraw(Arc<PublishedTopology>),
    /// Delete the object, whoever wrote it: its Node is gone.
    Collect(Arc<PublishedTopology>),
}

/// `node_uid` is `None` if there is no such Node. `publisher` names this installation.
pub fn next_action(
    node_uid: Option<&str>,
    desired: DesiredTopology,
    object: Option<Arc<PublishedTopology>>,
    publisher: &str,
) -> Option<TopologyAction> {
    let to_delete = object.clone().filter(|it| !it.is_terminating);
    let Some(node_uid) = node_uid else {
        return to_delete.map(TopologyAction::Collect);
    };
    match desired {
        DesiredTopology::Unknown => None,
        DesiredTopology::Withdraw => to_delete
            .filter(|it| it.publisher.as_deref() == Some(publisher))
            .map(TopologyAction::Withdraw),
        DesiredTopology::Publish(topology)
            if object
                .as_ref()
                .is_some_and(|it| it.is_up_to_date(&topology, node_uid)) =>
        {
            None
        }
        DesiredTopology::Publish(topology) => Some(TopologyAction::Write {
            topology,
            node_uid: node_uid.into(),
            existing: object,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::v1;

    #[test]
    fn two_installations_do_not_fight_over_an_object() {
        let topology = Arc::new(CheckedTopology::new(&v1::Topology::default()));
        let object = Arc::new(PublishedTopology {
            publisher: Some("first".into()),
            owner_uid: Some("uid".into()),
            digest: Some(topology.digest),
            ..PublishedTopology::default()
        });
        let of =
            |publisher, desired| next_action(Some("uid"), desired, Some(object.clone()), publisher);
        assert_eq!(of("second", DesiredTopology::Publish(topology)), None);
        assert_eq!(of("second", DesiredTopology::Withdraw), None);
        let withdrawal = TopologyAction::Withdraw(object.clone());
        assert_eq!(of("first", DesiredTopology::Withdraw), Some(withdrawal));
    }
}
