//! One node's features, for `admin export`.

use crate::{api::v1, features::SetState, master::cache::Store};

pub fn exported(store: &Store, name: String) -> v1::ExportedNode {
    let inputs = store.inputs(&name);
    let features = inputs
        .features_with_labels()
        .filter(|_| inputs.report_source().is_some());
    let mut node = v1::ExportedNode {
        name,
        silent: features.is_none(),
        labels: inputs.asked_labels(),
        ..v1::ExportedNode::default()
    };
    for (set, state) in features.unwrap_or_default().iter() {
        match state {
            SetState::Found(found) => drop(node.features.insert(set.into(), found.as_ref().into())),
            SetState::Unknown(_) => node.unknown.push(set.into()),
            SetState::Absent => {}
        }
    }
    node
}
