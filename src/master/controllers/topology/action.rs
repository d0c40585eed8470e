//! Decides which write, if any, a node's object needs. Pure.

use std::sync::Arc;

use crate::master::cache::topology::{CheckedTopology, DesiredTopology, Published};

#[derive(Debug, PartialEq)]
pub enum Action {
    Write {
        topology: Arc<CheckedTopology>,
        node_uid: String,
        over: Option<Arc<Published>>,
    },
    /// It is ours, and would go stale.
    Withdraw(Arc<Published>),
    /// Its Node is gone, whoever wrote it.
    Collect(Arc<Published>),
}

pub fn next_action(
    node_uid: Option<&str>,
    desired: DesiredTopology,
    object: Option<Arc<Published>>,
    publisher: &str,
) -> Option<Action> {
    let to_delete = object.clone().filter(|it| !it.is_terminating);
    let Some(node_uid) = node_uid else {
        return to_delete.map(Action::Collect);
    };
    match desired {
        DesiredTopology::Unknown => None,
        DesiredTopology::Withdraw => to_delete
            .filter(|it| it.publisher.as_deref() == Some(publisher))
            .map(Action::Withdraw),
        DesiredTopology::Publish(topology)
            if object
                .as_ref()
                .is_some_and(|it| it.shows(&topology, node_uid)) =>
        {
            None
        }
        DesiredTopology::Publish(topology) => Some(Action::Write {
            topology,
            node_uid: node_uid.into(),
            over: object,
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
        let object = Arc::new(Published {
            publisher: Some("first".into()),
            owner: Some("uid".into()),
            digest: Some(topology.digest),
            ..Published::default()
        });
        let of =
            |publisher, desired| next_action(Some("uid"), desired, Some(object.clone()), publisher);
        assert_eq!(of("second", DesiredTopology::Publish(topology)), None);
        assert_eq!(of("second", DesiredTopology::Withdraw), None);
        let withdrawal = Action::Withdraw(object.clone());
        assert_eq!(of("first", DesiredTopology::Withdraw), Some(withdrawal));
    }
}
