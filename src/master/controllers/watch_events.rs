//! Queues the work that follows from each change in the cache, and warns of mistakes in new
//! objects.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    conditions::ConditionController, garbage::GarbageCollector, topology::TopologyController,
};
use crate::{
    features::NODE_LABEL_SET,
    master::{
        cache::{CacheEvent, CacheListener, FeatureRow, GroupRow, NodeChange, RuleRow, Store},
        events::Events,
        guards::brake::Brake,
        jobs::{Job, Jobs},
    },
    queue::Priority,
};

/// The leader's listener on the cache.
pub struct WatchEvents {
    pub store: Arc<Store>,
    pub jobs: Jobs,
    pub brake: Arc<Brake>,
    pub garbage: Arc<GarbageCollector>,
    pub topology: Arc<TopologyController>,
    pub conditions: Arc<ConditionController>,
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
                match (&edit.before, &edit.after) {
                    // Only the status or the metadata has changed, so the last round still holds.
                    (Some(before), Some(after)) if before.runs_like(after) => {
                        self.jobs.add(Job::Group(edit.key), Priority::High);
                    }
                    _ => self.jobs.groups_outdated.notify_one(),
                }
            }
            CacheEvent::Namespaces(names) => self.on_namespaces(&names),
            CacheEvent::DaemonSets => self.brake.requeue_held(),
            CacheEvent::Topology(name) => self.topology.queue_if_outdated(&name, Priority::High),
            CacheEvent::TopologiesListed => self.topology.notify_listed(),
            CacheEvent::Settings => {
                self.requeue_all();
                self.topology.queue_all_outdated();
                self.conditions.queue_all_outdated();
            }
        }
    }
}

impl WatchEvents {
    /// Queues and checks everything once. Each term must begin with this, since a standby queues
    /// nothing and records no Event.
    pub fn resync(&self) {
        let cache = &self.store.cache;
        self.brake.counts.lock().set_unchecked(cache.nodes.names());
        self.requeue_all();
        self.jobs.groups_outdated.notify_one();
        // Nodes may have been deleted while no master was leading.
        self.garbage.queue_orphans(|_| true);
        self.topology.notify_listed();
        self.conditions.queue_all_outdated();
        (cache.rules.rows.values().iter()).for_each(|row| self.check_rules(row));
        (cache.groups.values().iter()).for_each(|row| self.check_group(row));
        (cache.features.rows.values().iter()).for_each(|row| self.check_features(row));
    }

    fn requeue_all(&self) {
        self.jobs.all_changed(self.store.cache.nodes.names());
    }

    fn on_node(&self, name: String, change: NodeChange, priority: Priority) {
        let Store { cache, reports } = &*self.store;
        // This is needed even if only the version is new, since the reply to one of our patches may
        // have put the real change in the cache first.
        reports.node_changed(&name, cache.nodes.get(&name).as_deref());
        if change == NodeChange::Deleted {
            reports.node_deleted(&name);
            for (key, _) in cache.features.rows.for_node(&name) {
                self.jobs.add(Job::CollectGarbage(key), Priority::Low);
            }
            self.topology.queue_orphan(&name, |_| true);
        } else if change == NodeChange::Added || priority == Priority::Low {
            // Low priority means a list, in which a changed Node may be a new one of the same name.
            self.topology.queue_if_outdated(&name, priority);
        }
        self.conditions.queue_if_outdated(&name, priority);
        match change {
            NodeChange::Added | NodeChange::Deleted => self.jobs.inputs_changed(name, priority),
            NodeChange::Changed | NodeChange::WhileWriting if self.has_group_of_labels() => {
                self.jobs.inputs_changed(name, priority);
            }
            NodeChange::Changed => self.jobs.add(Job::Node(name), priority),
            NodeChange::VersionOnly | NodeChange::WhileWriting => {
                self.jobs.queue.wake(&Job::Node(name));
            }
        }
    }

    /// Whether a Node's own labels can decide if it is in some NodeFeatureGroup.
    fn has_group_of_labels(&self) -> bool {
        let groups = self.store.cache.groups.values();
        groups
            .iter()
            .flat_map(|row| &row.rules)
            .any(|rules| rules.reads(NODE_LABEL_SET))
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
        self.events.warn_of_static_errors(&row.subject, &row.rules);
    }

    fn check_features(&self, row: &FeatureRow) {
        (self.events).warn_if_unreadable(&row.subject, row.error.as_ref());
    }

    fn check_group(&self, row: &GroupRow) {
        match &row.rules {
            Ok(rules) => self.events.warn_of_static_errors(&row.subject, rules),
            Err(error) => self.events.warn_if_unreadable(&row.subject, Some(error)),
        }
    }
}
