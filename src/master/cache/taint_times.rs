//! When each taint of each Node was first seen.

use std::collections::HashMap;

use tokio::time::Instant;

use crate::rules::node::NodeView;

/// Has an entry for each Node that is tainted.
#[derive(Default)]
pub struct TaintTimes(HashMap<String, TaintedNode>);

struct TaintedNode {
    uid: String,
    /// Each taint's key, and when it was first seen.
    taints: Vec<(String, Instant)>,
}

impl TaintTimes {
    pub fn since(&self, name: &str, key: &str) -> Option<Instant> {
        self.0.get(name)?.since(key)
    }

    /// Records the taints that the Node `name` has now. `node` is `None` if it has been deleted.
    pub fn update(&mut self, name: &str, node: Option<&NodeView>) {
        let earlier = self.0.remove(name);
        let Some(node) = node.filter(|node| !node.taints.is_empty()) else {
            return;
        };
        let earlier = earlier.filter(|earlier| earlier.uid == node.uid);
        let taints = node.taints.iter().map(|taint| {
            let since = earlier.as_ref().and_then(|it| it.since(&taint.key));
            (taint.key.clone(), since.unwrap_or_else(Instant::now))
        });
        let tainted = TaintedNode {
            uid: node.uid.clone(),
            taints: taints.collect(),
        };
        self.0.insert(name.into(), tainted);
    }
}

impl TaintedNode {
    fn since(&self, key: &str) -> Option<Instant> {
        let (_, since) = self.taints.iter().find(|(other, _)| other == key)?;
        Some(*since)
    }
}
