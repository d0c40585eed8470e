//! Waits until the Nodes show what the machines have.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    TIMEOUT,
    checker::{MARK, MARKER_NODE},
    oracle, retry,
    world::World,
};

/// How long a removal may take once all faults are over and the master is idle. A worker delays one
/// for at most 30 s, and so does a master that backs off.
const REMOVAL_TIME: Duration = Duration::from_mins(1);

impl World {
    /// Returns when the checker has seen all that is stored now.
    pub async fn until_seen(&self) {
        let marker = self.api.update_node(MARKER_NODE, |_| json!({})).await;
        let mark = &marker["metadata"]["annotations"][MARK];
        retry("the watch has caught up", async || {
            (mark == self.checker.lock().annotation(MARKER_NODE, MARK)?).then_some(())
        })
        .await;
    }

    /// Changes a machine, and returns when its Node shows that. The master has then decided on the
    /// whole Node, under the rules and configs that it has at that time.
    pub async fn until_updated(&self, number: usize) {
        let generation = {
            let _guard = self.nodes[number].busy.lock().await;
            self.change(number)
        };
        self.until_shows(number, generation).await;
    }

    pub async fn until_shows(&self, number: usize, generation: u32) {
        let name = oracle::name(number);
        let shows = async || (self.checker.lock().generation(&name) >= generation).then_some(());
        retry(&format!("{name} shows generation {generation}"), shows).await;
    }

    pub fn wrong_nodes(&self) -> Vec<String> {
        let (checker, nodes) = (self.checker.lock(), self.nodes.iter().enumerate());
        nodes
            .filter_map(|(n, node)| checker.wrong(n, node.generation.get(), self.rollout.get()))
            .collect()
    }

    /// Tells the checker that every removal has had its time.
    pub fn require_removals(&self) {
        let mut checker = self.checker.lock();
        for (number, node) in self.nodes.iter().enumerate() {
            checker.require_removals(number, node.generation.get());
        }
    }

    /// Returns when every worker is connected and every Node is right.
    pub async fn until_right(&self) {
        self.until_seen().await;
        let (deadline, mut idle_since) = (Instant::now() + TIMEOUT, Instant::now());
        loop {
            let (status, wrong) = (self.status().await, self.wrong_nodes());
            let is_idle = ["queued", "updating", "failed"].map(|key| &status[key]) == [0; 3];
            if !is_idle || status["connected"] != self.nodes.len() {
                idle_since = Instant::now();
            } else if wrong.is_empty() {
                return self.checker.lock().end_mistakes();
            } else if idle_since.elapsed() > REMOVAL_TIME {
                self.require_removals();
                self.assert_no_breach();
            }
            assert!(Instant::now() < deadline, "{status:#}\n{wrong:#?}");
            // This queues the failed nodes and no others. The sweep would, within a minute.
            if status["failed"] != 0 {
                self.admin(&["resume"]).await;
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Fails unless the master takes a source for unknown on just the nodes that are meant to have one.
    pub async fn assert_sources_are_unknown(&self) {
        for number in [oracle::UNKNOWN_SOURCE_NODE, oracle::UNKNOWN_SOURCE_NODE + 1] {
            let node = self.admin(&["node", &oracle::name(number)]).await;
            let is_unknown = node["warnings"].to_string().contains("usb.device");
            assert_eq!(is_unknown, oracle::has_unknown_source(number), "{node:#}");
        }
    }
}
