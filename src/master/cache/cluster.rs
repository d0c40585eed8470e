//! The cluster's objects as the watches last showed them, and the settings that are in force.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::{
    daemon_sets::DaemonSets,
    nodes::{NodeCache, NodeChange},
    objects::{FeatureRow, GroupRow, NamespaceRow, RuleRow},
    retained::RetainedTable,
    sets::SetPool,
    table::{ObjectTable, RowChange},
    topology::PublishedTopology,
    watch::Watches,
};
use crate::{
    master::{config::Settings, events::EventSubject},
    queue::Priority,
    rules::node::Tracking,
};

/// A change that the cache has applied. The priority is low if the change came with a whole list.
pub enum CacheEvent {
    Node(String, NodeChange, Priority),
    NodeFeature(RowChange<FeatureRow>, Priority),
    /// NodeFeatureRules have changed. These are the rows that were added or replaced.
    Rules(Vec<Arc<RuleRow>>),
    /// NodeFeatureRules or NodeFeatures have become unknown, or are known again. That affects every
    /// node.
    UnknownObjects,
    Group(RowChange<GroupRow>),
    /// The labels of these namespaces have changed.
    Namespaces(BTreeSet<String>),
    DaemonSets,
    Topology(String),
    TopologiesListed,
    Settings,
}

/// Is called after the cache has applied a change.
pub trait CacheListener: Send + Sync {
    fn changed(&self, event: CacheEvent);
}

/// What every replica knows of the cluster, whether it leads or not.
pub struct Cache {
    /// The namespace that the master runs in.
    pub namespace: String,
    pub tracking: Tracking,
    pub sets: SetPool,
    pub nodes: NodeCache,
    pub features: RetainedTable<FeatureRow>,
    pub rules: RetainedTable<RuleRow>,
    pub groups: ObjectTable<GroupRow>,
    /// Each is held while objects of that kind take their turns at its budget.
    pub(super) fitting_rules: Mutex<()>,
    pub(super) fitting_groups: Mutex<()>,
    /// Signals that a NodeFeatureRule has stopped counting, which may leave room for a refused one.
    pub(super) rule_removed: Notify,
    pub namespaces: ObjectTable<NamespaceRow>,
    pub daemon_sets: DaemonSets,
    pub watches: Watches,
    pub topologies: ObjectTable<PublishedTopology>,
    /// Labelling must not wait for topology, so this watch is kept apart from `watches`.
    pub topology_watch: Watches,
    settings: tokio::sync::watch::Sender<Arc<Settings>>,
    listener: RwLock<Option<Weak<dyn CacheListener>>>,
}

impl Cache {
    pub fn new(namespace: String, tracking: Tracking, settings: Settings) -> Self {
        Self {
            namespace,
            nodes: NodeCache::new(tracking.clone()),
            tracking,
            sets: SetPool::default(),
            features: RetainedTable::default(),
            rules: RetainedTable::default(),
            groups: ObjectTable::default(),
            fitting_rules: Mutex::default(),
            fitting_groups: Mutex::default(),
            rule_removed: Notify::new(),
            namespaces: ObjectTable::default(),
            daemon_sets: DaemonSets::default(),
            watches: Watches::default(),
            topologies: ObjectTable::default(),
            topology_watch: Watches::default(),
            settings: tokio::sync::watch::Sender::new(Arc::new(settings)),
            listener: RwLock::default(),
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    pub fn watch_settings(&self) -> tokio::sync::watch::Receiver<Arc<Settings>> {
        self.settings.subscribe()
    }

    /// Puts `settings` in force, and notifies the listener if they differ from the last.
    pub fn configure(&self, settings: Settings) {
        if *self.settings() != settings {
            self.settings.send_replace(Arc::new(settings));
            self.notify(CacheEvent::Settings);
        }
    }

    /// Replaces the listener. It is notified of every change until it is dropped.
    pub fn listen(&self, listener: Weak<dyn CacheListener>) {
        *self.listener.write() = Some(listener);
    }

    pub fn notify(&self, event: CacheEvent) {
        let listener = self.listener.read().as_ref().and_then(Weak::upgrade);
        if let Some(listener) = listener {
            listener.changed(event);
        }
    }

    /// The reference to the Node `name` that an Event about it needs.
    pub fn node_subject(&self, name: &str) -> EventSubject {
        EventSubject::of_node(name, self.nodes.get(name).map(|node| node.uid.clone()))
    }
}
