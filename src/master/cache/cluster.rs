//! The cluster's objects as the watches last showed them, and the settings that are in force.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
};

use parking_lot::RwLock;

use super::{
    daemon_sets::DaemonSets,
    nodes::{NodeCache, NodeChange},
    objects::{FeatureRow, GroupRow, NamespaceRow, RuleRow},
    retained::Retained,
    sets::SetPool,
    table::{Edit, Table},
    topology::Published,
    watch::Watches,
};
use crate::{
    master::{config::Settings, events::EventSubject},
    queue::Priority,
    rules::node::Tracking,
};

/// A change that the cache has taken in. Those that come with a whole list are in [`Priority::Low`].
pub enum CacheEvent {
    Node(String, NodeChange, Priority),
    NodeFeature(Edit<FeatureRow>, Priority),
    /// With the rows that are new.
    Rules(Vec<Arc<RuleRow>>),
    /// Objects have become unknown, or are known again. That bears on every node.
    UnknownObjects,
    Group(Edit<GroupRow>),
    /// The labels of these namespaces have changed.
    Namespaces(BTreeSet<String>),
    DaemonSets,
    Topology(String),
    TopologiesListed,
    Settings,
}

/// Hears of each change once the cache has it.
pub trait CacheListener: Send + Sync {
    fn changed(&self, event: CacheEvent);
}

pub struct Cache {
    /// The master's own.
    pub namespace: String,
    pub tracking: Tracking,
    pub sets: SetPool,
    pub nodes: NodeCache,
    pub features: Retained<FeatureRow>,
    pub rules: Retained<RuleRow>,
    pub groups: Table<GroupRow>,
    pub namespaces: Table<NamespaceRow>,
    pub daemon_sets: DaemonSets,
    pub watches: Watches,
    pub topologies: Table<Published>,
    /// No label waits for topology, so its watch is not among `watches`.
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
            features: Retained::default(),
            rules: Retained::default(),
            groups: Table::default(),
            namespaces: Table::default(),
            daemon_sets: DaemonSets::default(),
            watches: Watches::default(),
            topologies: Table::default(),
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

    pub fn configure(&self, settings: Settings) {
        if *self.settings() != settings {
            self.settings.send_replace(Arc::new(settings));
            self.notify(CacheEvent::Settings);
        }
    }

    /// `listener` hears of every change from now on, for as long as it lives.
    pub fn listen(&self, listener: Weak<dyn CacheListener>) {
        *self.listener.write() = Some(listener);
    }

    pub fn notify(&self, event: CacheEvent) {
        let listener = self.listener.read().as_ref().and_then(Weak::upgrade);
        if let Some(listener) = listener {
            listener.changed(event);
        }
    }

    /// The Node, as an Event names it.
    pub fn node_subject(&self, name: &str) -> EventSubject {
        EventSubject::of_node(name, self.nodes.get(name).map(|node| node.uid.clone()))
    }
}
