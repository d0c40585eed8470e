//! Keeps each node's NodeResourceTopology as its worker says.
//!
//! None of this reads a rule or writes a Node, and no label waits for it: its watch is not among
//! those that the master must have loaded.

mod action;
mod write;

use std::sync::Arc;

use jiff::Timestamp;
use kube::Client;
use tokio::sync::Notify;

use self::action::{Action, next_action};
pub use self::write::delete_request;
use crate::{
    master::{
        cache::Store,
        guards::gate::Gate,
        jobs::{Job, Jobs},
    },
    queue::Priority,
};

pub struct TopologyController {
    client: Client,
    store: Arc<Store>,
    gate: Arc<Gate>,
    jobs: Jobs,
    /// This installation's name on the objects.
    publisher: String,
    listed: Notify,
}

impl TopologyController {
    pub fn new(
        client: Client,
        store: Arc<Store>,
        gate: Arc<Gate>,
        jobs: Jobs,
        publisher: &str,
    ) -> Self {
        Self {
            client,
            store,
            gate,
            jobs,
            publisher: publisher.into(),
            listed: Notify::new(),
        }
    }

    /// The objects have been listed anew.
    pub fn listed(&self) {
        self.listed.notify_one();
    }

    /// Looks at all objects after each list, once the Nodes are known too. Runs for ever.
    pub async fn review_after_lists(&self) {
        let cache = &self.store.cache;
        loop {
            self.listed.notified().await;
            cache.topology_watch.loaded().await;
            cache.watches.loaded().await;
            self.review_all();
            self.queue_orphans(|_| true);
        }
    }

    /// Queues the node's object, if that needs a write. To be called after the store has the change.
    pub fn review(&self, node: &str, priority: Priority) {
        let job = Job::Topology(node.into());
        match self.action(node) {
            // Its Node may be on its way.
            None | Some(Action::Collect(_)) => self.jobs.queue.wake(&job),
            Some(_) => self.jobs.add(job, priority),
        }
    }

    pub fn review_all(&self) {
        for node in self.store.reports.names() {
            self.review(&node, Priority::Low);
        }
    }

    /// Queues the objects that have no Node. `is_due` is given an object's time of creation.
    pub fn queue_orphans(&self, is_due: impl Fn(Option<Timestamp>) -> bool) {
        for key in self.store.cache.topologies.keys() {
            self.queue_orphan(&key.name, &is_due);
        }
    }

    pub fn queue_orphan(&self, node: &str, is_due: impl Fn(Option<Timestamp>) -> bool) {
        if matches!(self.action(node), Some(Action::Collect(object)) if is_due(object.created)) {
            self.jobs.add(Job::Topology(node.into()), Priority::Low);
        }
    }

    /// `None` while the watch is not current. A new list ends that, and has all looked at again.
    fn action(&self, node: &str) -> Option<Action> {
        let cache = &self.store.cache;
        if !cache.topology_watch.loading().is_empty() || !cache.topology_watch.troubles().is_empty()
        {
            return None;
        }
        next_action(
            cache.nodes.get(node).as_ref().map(|it| it.uid.as_str()),
            self.store.worker(node).topology.desired,
            cache.topologies.get(&node.into()),
            &self.publisher,
        )
    }
}
