//! Questions about many nodes at once. Each is answered from a snapshot, by a pure function.

pub mod export;
mod facts;
pub mod outliers;
pub mod query;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tonic::Status;

use crate::{
    features::{FeatureSet, Features, SetState, names},
    master::{cache::Store, config::NodeSelector},
    rules::node::NodeView,
};

const COUNT_INTERVAL: Duration = Duration::from_secs(30);

/// How many nodes have fewer of some device than most of their pool.
#[derive(Default)]
pub struct LackingHardware(AtomicUsize);

impl LackingHardware {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Never returns.
    pub async fn keep_counting(&self, store: &Arc<Store>) {
        loop {
            tokio::time::sleep(COUNT_INTERVAL).await;
            let store = store.clone();
            let count =
                move || snapshot(&store, "", false).map(|it| outliers::count_lacking_hardware(&it));
            if let Ok(Ok(count)) = tokio::task::spawn_blocking(count).await {
                self.0.store(count, Ordering::Relaxed);
            }
        }
    }
}

pub struct FleetNode {
    pub name: String,
    pub view: Arc<NodeView>,
    /// `None` if the node is silent, or nothing has ever told of its features.
    pub features: Option<Features>,
    /// They are from nodemark's worker, so a set of devices that is absent has none.
    pub has_worker: bool,
}

/// The names of the Nodes that `selector` picks, in order. It fails if that is none because of a key
/// which seems misspelt.
pub fn select(store: &Store, selector: &str) -> Result<Vec<String>, Status> {
    let selector: NodeSelector = selector.parse().map_err(Status::invalid_argument)?;
    let nodes = &store.cache.nodes;
    let mut names = nodes.names_where(|node| selector.matches(&node.labels));
    names.sort_unstable();
    if names.is_empty() {
        let labels = nodes.label_keys();
        for key in selector.required_keys().filter(|&it| !labels.contains(it)) {
            let hint = names::hint(key, labels.iter().map(String::as_str));
            if !hint.is_empty() {
                return Err(Status::not_found(format!(
                    "no node has the label \"{key}\"{hint}"
                )));
            }
        }
    }
    Ok(names)
}

/// The set of the Nodes' own labels is made for each node anew, so it is there only `with_labels`.
pub fn snapshot(
    store: &Store,
    selector: &str,
    with_labels: bool,
) -> Result<Vec<FleetNode>, Status> {
    let node = |name: String| {
        let inputs = store.inputs(&name);
        let features = if with_labels {
            inputs.features_with_labels()
        } else {
            inputs.features()
        };
        Some(FleetNode {
            features: features.filter(|_| inputs.report_source().is_some()),
            has_worker: inputs.worker.report.is_some(),
            view: inputs.node?,
            name,
        })
    };
    Ok(select(store, selector)?
        .into_iter()
        .filter_map(node)
        .collect())
}

/// Each distinct copy of the set `name`, with the nodes that have it. Most nodes share their sets, so
/// this keeps the work from growing with the size of a set times the number of nodes.
fn copies_of<'a>(
    name: &str,
    nodes: impl Iterator<Item = &'a FleetNode>,
) -> Vec<(&'a FeatureSet, Vec<&'a str>)> {
    let (mut copies, mut positions) = (Vec::<(_, Vec<_>)>::new(), HashMap::new());
    for node in nodes {
        if let Some(SetState::Found(set)) = node.state_of(name) {
            let position = *positions.entry(Arc::as_ptr(set)).or_insert(copies.len());
            if position == copies.len() {
                copies.push((&**set, Vec::new()));
            }
            copies[position].1.push(node.name.as_str());
        }
    }
    copies
}

impl FleetNode {
    fn state_of(&self, set: &str) -> Option<&SetState> {
        Some(self.features.as_ref()?.state_of(set))
    }
}
