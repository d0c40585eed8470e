//! Keeps each node's NodeResourceTopology in line with what its worker reports.
//!
//! None of this reads a rule or writes a Node, and no label waits for it: its watch is not among
//! those that the master must have loaded.

mod action;
mod write;

use std::sync::Arc;

use jiff::Timestamp;
use kube::Client;
use tokio::sync::Notify;

use self::action::{TopologyAction, next_action};
pub use self::write::delete_request;
use crate::{
    master::{
        cache::Store,
        guards::gate::Gate,
        jobs::{Job, Jobs},
    },
    queue::Priority,
};

/// Creates, patches and deletes NodeResourceTopology objects.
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

    /// Signals that the objects have been listed again.
    pub fn notify_listed(&self) {
        self.listed.notify_one();
    }

    /// Checks all objects after each list, once the Nodes are loaded too. Never returns.
    pub async fn resync_after_lists(&self) {
        let cache = &self.store.cache;
        loop {
            self.listed.notified().await;
            cache.topology_watch.loaded().await;
            cache.watches.loaded().await;
            self.queue_all_outdated();
            self.queue_orphans(|_| true);
        }
    }

    /// Queues the node's object, if that needs a write. To be called after the store has the change.
    pub fn queue_if_outdated(&self, node: &str, priority: Priority) {
        let job = Job::Topology(node.into());
        match self.action(node) {
            // The watch may show an object that we wrote only after the deletion of its Node.
            Some(TopologyAction::Collect(object))
                if object.publisher.as_ref() == Some(&self.publisher) =>
            {
                self.jobs.add(job, Priority::Low);
            }
            // Another program's object is not queued here, since its Node may be about to appear.
            None | Some(TopologyAction::Collect(_)) => self.jobs.queue.wake(&job),
            Some(_) => self.jobs.add(job, priority),
        }
    }

    pub fn queue_all_outdated(&self) {
        for node in self.store.reports.names() {
            self.queue_if_outdated(&node, Priority::Low);
        }
    }

    /// Queues the objects that have no Node. `is_old_enough` is given an object's creation time.
    pub fn queue_orphans(&self, is_old_enough: impl Fn(Option<Timestamp>) -> bool) {
        for key in self.store.cache.topologies.keys() {
            self.queue_orphan(&key.name, &is_old_enough);
        }
    }

    pub fn queue_orphan(&self, node: &str, is_old_enough: impl Fn(Option<Timestamp>) -> bool) {
        if matches!(self.action(node), Some(TopologyAction::Collect(object)) if is_old_enough(object.created))
        {
            self.jobs.add(Job::Topology(node.into()), Priority::Low);
        }
    }

    /// The write that the node's object needs. It is `None` while the watch is loading or failing;
    /// that ends with a new list, after which every object is checked again.
    fn action(&self, node: &str) -> Option<TopologyAction> {
        let cache = &self.store.cache;
        if !cache.topology_watch.loading().is_empty() || !cache.topology_watch.errors().is_empty() {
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
