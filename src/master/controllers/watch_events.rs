//! Queues the work that follows from each change in the cache, and tells of mistakes in new objects.

use std::{collections::BTreeSet, sync::Arc};

use super::{garbage::GarbageCollector, topology::TopologyController};
use crate::{
    master::{
        cache::{CacheEvent, CacheListener, FeatureRow, GroupRow, NodeChange, RuleRow, Store},
        events::Events,
        guards::brake::Brake,
        jobs::{Job, Jobs},
    },
    queue::Priority,
};

pub struct WatchEvents {
    pub store: Arc<Store>,
    pub jobs: Jobs,
    pub brake: Arc<Brake>,
    pub garbage: Arc<GarbageCollector>,
    pub topology: Arc<TopologyController>,
    pub events: Arc<Events>,
}

impl CacheListener for WatchEvents {
    fn changed(&self, event: CacheEvent) {
        match event {
            CacheEvent::Node(name, change, priority) => self.on_node(name, change, priority),
            CacheEvent::NodeFeature(edit, priority) => {
                edit.after.iter().for_each(|row| self.check_features(row));
                for row in [edit.before, edit.after].into_iter().flatten() {
                    if let Some(node) = &row.node {
                        self.jobs.inputs_changed(node.clone(), priority);
                    }
                }
            }
            CacheEvent::Rules(rows) => {
                for row in rows {
                    self.check_rules(&row);
                }
                self.requeue_all();
            }
            CacheEvent::UnknownObjects => self.requeue_all(),
            CacheEvent::Group(edit) => {
                edit.after.iter().for_each(|row| self.check_group(row));
                self.jobs.add(Job::Group(edit.key), Priority::High);
            }
            CacheEvent::Namespaces(names) => self.on_namespaces(&names),
            CacheEvent::DaemonSets => self.brake.requeue_held(),
            CacheEvent::Topology(name) => self.topology.review(&name, Priority::High),
            CacheEvent::TopologiesListed => self.topology.listed(),
            CacheEvent::Settings => {
                self.requeue_all();
                self.topology.review_all();
            }
        }
    }
}

impl WatchEvents {
    /// Looks at everything once, as a term must: a standby queues nothing and records no Event.
    pub fn review_all(&self) {
        let cache = &self.store.cache;
        self.brake.counts.lock().expect(cache.nodes.names());
        self.requeue_all();
        self.jobs.groups_outdated.notify_one();
        // Their Nodes went while no master was leading.
        self.garbage.queue_orphans(|_| true);
        self.topology.listed();
        (cache.rules.rows.values().iter()).for_each(|row| self.check_rules(row));
        (cache.groups.values().iter()).for_each(|row| self.check_group(row));
        (cache.features.rows.values().iter()).for_each(|row| self.check_features(row));
    }

    fn requeue_all(&self) {
        self.jobs.all_changed(self.store.cache.nodes.names());
    }

    fn on_node(&self, name: String, change: NodeChange, priority: Priority) {
        let Store { cache, reports } = &*self.store;
        // Also when it is only touched: the reply to a patch of ours may have brought the change.
        reports.node_changed(&name, cache.nodes.get(&name).as_deref());
        if change == NodeChange::Deleted {
            reports.node_gone(&name);
            for (key, _) in cache.features.rows.about(&name) {
                self.jobs.add(Job::Collect(key), Priority::Low);
            }
            self.topology.queue_orphan(&name, |_| true);
        } else if change == NodeChange::Added || priority == Priority::Low {
            // In a list, a Node that has changed may be a new one of the same name.
            self.topology.review(&name, priority);
        }
        match change {
            NodeChange::Added | NodeChange::Deleted => self.jobs.inputs_changed(name, priority),
            NodeChange::Changed => self.jobs.add(Job::Node(name), priority),
            NodeChange::Touched => self.jobs.queue.wake(&Job::Node(name)),
        }
    }

    fn on_namespaces(&self, edited: &BTreeSet<String>) {
        let cache = &self.store.cache;
        if edited.is_empty() || cache.settings().feature_namespaces.is_none() {
            return;
        }
        let mut rows = cache.features.rows.values();
        rows.retain(|row| edited.contains(&row.subject.key.namespace));
        for node in rows.iter().filter_map(|row| row.node.clone()) {
            self.jobs.inputs_changed(node, Priority::Low);
        }
    }

    fn check_rules(&self, row: &RuleRow) {
        (self.events).warn_if_unreadable(&row.subject, row.error.as_ref());
        self.events.warn_of_problems(&row.subject, &row.rules);
    }

    fn check_features(&self, row: &FeatureRow) {
        (self.events).warn_if_unreadable(&row.subject, row.error.as_ref());
    }

    fn check_group(&self, row: &GroupRow) {
        match &row.rules {
            Ok(rules) => self.events.warn_of_problems(&row.subject, rules),
            Err(error) => self.events.warn_if_unreadable(&row.subject, Some(error)),
        }
    }
}
