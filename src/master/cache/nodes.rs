//! The cache of Nodes, fed by the watch and by the replies to our own patches.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use kube::{Client, ResourceExt, api::ListParams};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{
    history::{self, History},
    node_object::NodeObject,
    reflector::Watched,
    table::WatchUpdate,
    taint_times::TaintTimes,
};
use crate::{
    api::cluster::{self, CallError},
    master::key::ObjectKey,
    rules::{
        filter::ItemKind,
        node::{NodeView, Tracking},
    },
};

/// How an update from the watch changed one Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeChange {
    Added,
    Changed,
    /// Only its `resourceVersion` differs, as after a kubelet's heartbeat.
    VersionOnly,
    /// It has changed from the version that one of our patches, which has no answer yet, is based on.
    /// So this is that patch, or else the API server refuses it.
    WhileWriting,
    Deleted,
}

/// The most recent signs that NFD's master writes to Nodes too.
#[derive(Clone, Default)]
pub struct NfdMasterActivity {
    /// NFD's field manager changed something that nodemark owns.
    pub last_change: Option<ObservedWrite>,
    /// Someone removed all our labels and their tracking annotation. A write that only removes
    /// fields leaves no field manager, so the writer is unknown.
    pub last_removal: Option<ObservedWrite>,
}

/// A write to a Node that the watch showed.
#[derive(Clone)]
pub struct ObservedWrite {
    pub node: String,
    pub seen_at: Instant,
    version: String,
}

/// Every Node, by name.
pub struct NodeCache {
    views: RwLock<HashMap<String, Arc<NodeView>>>,
    /// For each Node with a patch in flight, the version that the patch is based on.
    pending_writes: Mutex<HashMap<String, String>>,
    tracking: Tracking,
    nfd_master_activity: Mutex<NfdMasterActivity>,
    taint_times: Mutex<TaintTimes>,
    pub history: History,
}

/// The guard that [`NodeCache::begin_write`] returns.
pub struct PendingWrite<'a> {
    cache: &'a NodeCache,
    name: &'a str,
}

impl Drop for PendingWrite<'_> {
    fn drop(&mut self) {
        self.cache.pending_writes.lock().remove(self.name);
    }
}

impl NodeCache {
    pub fn new(tracking: Tracking) -> Self {
        Self {
            views: RwLock::default(),
            pending_writes: Mutex::default(),
            tracking,
            nfd_master_activity: Mutex::default(),
            taint_times: Mutex::default(),
            history: History::default(),
        }
    }

    pub fn get(&self, name: &str) -> Option<Arc<NodeView>> {
        self.views.read().get(name).cloned()
    }

    /// The view of a Node that has just arrived. It is not cached yet.
    pub fn view_of(&self, node: &NodeObject) -> NodeView {
        node.view_after(&self.get(&node.name_any()).unwrap_or_default())
    }

    pub fn names(&self) -> Vec<String> {
        self.views.read().keys().cloned().collect()
    }

    pub fn names_where(&self, is_wanted: impl Fn(&NodeView) -> bool) -> Vec<String> {
        let views = self.views.read();
        let wanted = views.iter().filter(|(_, view)| is_wanted(view));
        wanted.map(|(name, _)| name.clone()).collect()
    }

    /// The key of every label that some Node has.
    pub fn label_keys(&self) -> BTreeSet<String> {
        let views: Vec<_> = self.views.read().values().cloned().collect();
        let keys: HashSet<_> = views.iter().flat_map(|it| it.labels.keys()).collect();
        keys.into_iter().cloned().collect()
    }

    /// How many Nodes have this key, whoever set it.
    pub fn count_with(&self, kind: ItemKind, key: &str) -> usize {
        let views = self.views.read();
        (views
            .values()
            .filter(|view| view.value(kind, key).is_some()))
        .count()
    }

    /// When this master first saw the Node with a taint of this key. Most taints do not say when
    /// they were set.
    pub fn tainted_since(&self, name: &str, key: &str) -> Option<Instant> {
        self.taint_times.lock().since(name, key)
    }

    pub fn nfd_master_activity(&self) -> NfdMasterActivity {
        self.nfd_master_activity.lock().clone()
    }

    /// Applies an update from the watch, and returns how it changed each Node.
    pub fn apply(&self, change: WatchUpdate<NodeView>) -> Vec<(String, NodeChange)> {
        let mut views = self.views.write();
        let mut changes = Vec::new();
        let put = |views: &mut HashMap<_, _>, name: &str, before: Option<&NodeView>, mut view| {
            let change = self.compare(name, before, &mut view);
            views.insert(name.to_owned(), Arc::new(view));
            change
        };
        match change {
            WatchUpdate::Put(ObjectKey { name, .. }, view) => {
                let before = views.get(&name).cloned();
                let before = before.as_deref();
                // The watch may lag behind the reply to a patch.
                if before.is_some_and(|before| view.is_older_than(before)) {
                    return changes;
                }
                let change = match put(&mut views, &name, before, view) {
                    NodeChange::Changed if self.is_being_written(&name, before) => {
                        NodeChange::WhileWriting
                    }
                    change => change,
                };
                changes.push((name, change));
            }
            WatchUpdate::Delete(key) => changes.extend(
                views
                    .remove(&key.name)
                    .map(|_| (key.name, NodeChange::Deleted)),
            ),
            WatchUpdate::Unlisted(_) => {}
            // A list replaces the cache even where it is older, as after a restore of etcd. A patch
            // from a version that is too old is refused only until the watch catches up, but one
            // from a version that is too new would always be refused.
            WatchUpdate::Replace(listed) => {
                self.history.listed(Timestamp::now());
                let mut earlier = std::mem::take(&mut *views);
                for (key, view) in listed {
                    let before = earlier.remove(&key.name);
                    let change = put(&mut views, &key.name, before.as_deref(), view);
                    changes.push((key.name, change));
                }
                changes.extend(earlier.into_keys().map(|name| (name, NodeChange::Deleted)));
            }
        }
        let mut taint_times = self.taint_times.lock();
        for (name, change) in &changes {
            if *change == NodeChange::Deleted {
                self.history.remove(name, Timestamp::now());
            }
            taint_times.update(name, views.get(name).map(Arc::as_ref));
        }
        changes
    }

    /// Notes, until the guard is dropped, that a patch of this `version` of the Node is in flight. The
    /// caller must update the Node again if that patch fails.
    pub fn begin_write<'a>(&'a self, name: &'a str, version: &str) -> PendingWrite<'a> {
        (self.pending_writes.lock()).insert(name.into(), version.into());
        PendingWrite { cache: self, name }
    }

    fn is_being_written(&self, name: &str, view: Option<&NodeView>) -> bool {
        view.is_some_and(|view| self.pending_writes.lock().get(name) == Some(&view.version))
    }

    /// Caches the Node that a patch returned, unless the watch has already brought a later version
    /// or a deletion. Either way, returns that Node.
    pub fn apply_patch_reply(&self, name: &str, mut view: NodeView) -> Arc<NodeView> {
        let mut views = self.views.write();
        (self.nfd_master_activity.lock().last_removal)
            .take_if(|write| write.version == view.version);
        let Some(cached) = views
            .get_mut(name)
            .filter(|cached| cached.is_older_than(&view))
        else {
            return Arc::new(view);
        };
        view.disowned = self.tracking.disowned(cached, &view);
        self.record_history(name, cached, &view);
        *cached = Arc::new(view);
        cached.clone()
    }

    fn compare(&self, name: &str, before: Option<&NodeView>, after: &mut NodeView) -> NodeChange {
        let Some(before) = before else {
            self.history.begin(name);
            return NodeChange::Added;
        };
        self.record_history(name, before, after);
        after.disowned = self.tracking.disowned(before, after);
        self.detect_nfd_master(name, before, after);
        if after.differs_from(before) {
            NodeChange::Changed
        } else {
            NodeChange::VersionOnly
        }
    }

    fn record_history(&self, name: &str, before: &NodeView, after: &NodeView) {
        if before.uid == after.uid {
            let changes = history::changes_between(before, after, &self.tracking);
            self.history
                .record(name, &after.version, changes, Timestamp::now());
        } else {
            self.history.remove(name, Timestamp::now());
            self.history.begin(name);
        }
    }

    fn detect_nfd_master(&self, name: &str, before: &NodeView, after: &NodeView) {
        let owned = |view, kind| self.tracking.owned(view, kind);
        let write = || ObservedWrite {
            node: name.into(),
            seen_at: Instant::now(),
            version: after.version.clone(),
        };
        // An NFD with another `--instance` owns other keys, so only a change to our keys counts.
        let differs = |kind| owned(before, kind) != owned(after, kind);
        if after.nfd_wrote_at > before.nfd_wrote_at && ItemKind::ALL.into_iter().any(differs) {
            self.nfd_master_activity.lock().last_change = Some(write());
        } else if before.is_older_than(after)
            && self.tracking.tracks_labels(before)
            && !self.tracking.tracks_labels(after)
            && (owned(before, ItemKind::Label).iter())
                .all(|(key, _)| !after.labels.contains_key(key))
        {
            self.nfd_master_activity.lock().last_removal = Some(write());
        }
    }
}

/// Reads the Node from the API server. This is a list, since the master's role may not get a Node.
pub async fn find_node(client: &Client, name: &str) -> Result<Option<NodeView>, CallError> {
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let listed = cluster::call_promptly(NodeObject::list(client, &named)).await?;
    Ok(listed.items.first().map(NodeObject::view))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(version: u32) -> NodeView {
        NodeView {
            uid: "u".into(),
            version: version.to_string(),
            ..NodeView::default()
        }
    }

    #[test]
    fn only_the_first_change_after_the_version_of_a_pending_write_is_taken_for_it() {
        let nodes = NodeCache::new(Tracking::new(None));
        let watch = |version: u32| {
            let boot_id = Some(version.to_string());
            let changed = NodeView {
                boot_id,
                ..view(version)
            };
            nodes.apply(WatchUpdate::Put("n".into(), changed))[0].1
        };
        watch(1);
        let pending = nodes.begin_write("n", "1");
        assert_eq!(
            [2, 3].map(watch),
            [NodeChange::WhileWriting, NodeChange::Changed]
        );
        drop(pending);
        drop(nodes.begin_write("n", "3"));
        assert_eq!(watch(4), NodeChange::Changed);
    }

    #[test]
    fn the_cache_moves_back_only_for_a_list() {
        let nodes = NodeCache::new(Tracking::new(None));
        let key = || ObjectKey {
            name: "n".into(),
            ..ObjectKey::default()
        };
        let watch = |version| {
            nodes
                .apply(WatchUpdate::Put(key(), view(version)))
                .pop()
                .map(|(_, changes)| changes)
        };
        let version = || nodes.get("n").map(|view| view.version.clone());
        assert_eq!(watch(9), Some(NodeChange::Added));
        nodes.apply_patch_reply("n", view(11));
        assert_eq!(watch(10), None);
        assert_eq!(watch(12), Some(NodeChange::VersionOnly));
        nodes.apply_patch_reply("n", view(11));
        assert_eq!(version().as_deref(), Some("12"));

        nodes.apply(WatchUpdate::Replace(vec![(key(), view(3))]));
        assert_eq!(version().as_deref(), Some("3"));
        assert_eq!(
            nodes.apply(WatchUpdate::Replace(Vec::new())),
            [("n".into(), NodeChange::Deleted)]
        );
        nodes.apply_patch_reply("n", view(13));
        assert_eq!(version(), None);
    }
}
