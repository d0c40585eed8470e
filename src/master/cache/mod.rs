//! Everything that an update reads. It is all in memory, so no write needs a read before it.
//!
//! Every replica keeps a [`Cache`] of the cluster's objects. The leader's [`Store`] adds what the
//! workers have reported in its term.

mod admission;
pub mod daemon_sets;
pub mod devices;
mod inputs;
mod node_object;
mod nodes;
mod objects;
mod reports;
pub mod retained;
mod sets;
mod table;
pub mod topology;
pub mod watch;
mod watch_handlers;

use std::sync::{Arc, Weak};

use parking_lot::RwLock;

pub use self::{
    admission::{ReportRejection, StoredReport, admit, bounded_gpus, showable},
    inputs::{GPU_RESOURCES, Inputs, Rules, Store, is_difference},
    node_object::NodeObject,
    nodes::{NfdMasterActivity, NodeChange, find_node},
    objects::{FeatureRow, GroupRow, NamespaceRow, RuleRow},
    reports::{NodeIdentity, StreamId, Superseded},
    sets::SetPool,
    table::{Edit, Row, Table, WatchUpdate},
    watch_handlers::CacheEvent,
};
use self::{
    daemon_sets::DaemonSets, nodes::NodeCache, retained::Retained, topology::Published,
    watch::Watches,
};
use super::{config::Settings, events::EventSubject};
use crate::rules::node::Tracking;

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
