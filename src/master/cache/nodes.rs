//! The cache of Nodes, fed by the watch and by the replies to our own patches.

use std::{collections::HashMap, sync::Arc};

use kube::{Api, Client, api::ListParams};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{node_object::NodeObject, table::WatchUpdate};
use crate::{
    api::cluster::{self, CallError},
    rules::{
        filter::ItemKind,
        node::{NodeView, Tracking},
    },
};

/// What a change from the watch came to for one Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeChange {
    Added,
    Changed,
    /// Only its version is new.
    Touched,
    Deleted,
}

/// The last signs that NFD's master is writing too.
#[derive(Clone, Default)]
pub struct NfdMasterActivity {
    /// It changed something of ours.
    pub named: Option<Write>,
    /// Someone took all our labels, and their record. A write that only removes leaves no name.
    pub strip: Option<Write>,
}

#[derive(Clone)]
pub struct Write {
    pub node: String,
    pub seen: Instant,
    version: String,
}

pub struct NodeCache {
    views: RwLock<HashMap<String, Arc<NodeView>>>,
    tracking: Tracking,
    nfd_master_activity: Mutex<NfdMasterActivity>,
}

impl NodeCache {
    pub fn new(tracking: Tracking) -> Self {
        Self {
            views: RwLock::default(),
            tracking,
            nfd_master_activity: Mutex::default(),
        }
    }

    pub fn get(&self, name: &str) -> Option<Arc<NodeView>> {
        self.views.read().get(name).cloned()
    }

    pub fn names(&self) -> Vec<String> {
        self.views.read().keys().cloned().collect()
    }

    /// How many Nodes have this key, whoever set it.
    pub fn count_with(&self, kind: ItemKind, key: &str) -> usize {
        let views = self.views.read();
        (views
            .values()
            .filter(|view| view.value(kind, key).is_some()))
        .count()
    }

    pub fn nfd_master_activity(&self) -> NfdMasterActivity {
        self.nfd_master_activity.lock().clone()
    }

    pub fn apply(&self, change: WatchUpdate<NodeView>) -> Vec<(String, NodeChange)> {
        let mut views = self.views.write();
        let mut changes = Vec::new();
        let mut put = |views: &mut HashMap<_, _>,
                       name: String,
                       before: Option<Arc<NodeView>>,
                       mut view: NodeView| {
            changes.push((
                name.clone(),
                self.compare(&name, before.as_deref(), &mut view),
            ));
            views.insert(name, Arc::new(view));
        };
        match change {
            WatchUpdate::Put(key, view) => {
                // The watch may lag behind the reply to a patch.
                let before = views.get(&key.name).cloned();
                if !before
                    .as_ref()
                    .is_some_and(|before| view.is_older_than(before))
                {
                    put(&mut views, key.name, before, view);
                }
            }
            WatchUpdate::Delete(key) => changes.extend(
                views
                    .remove(&key.name)
                    .map(|_| (key.name, NodeChange::Deleted)),
            ),
            WatchUpdate::Unlisted(_) => {}
            // A list wins even where it is older, as after a restore of etcd. A patch from a view
            // that is too old is refused once; one from a view too new would be refused for ever.
            WatchUpdate::Replace(listed) => {
                let mut earlier = std::mem::take(&mut *views);
                for (key, view) in listed {
                    let before = earlier.remove(&key.name);
                    put(&mut views, key.name, before, view);
                }
                changes.extend(earlier.into_keys().map(|name| (name, NodeChange::Deleted)));
            }
        }
        changes
    }

    /// Takes the reply to a patch, unless the watch has brought something later, a deletion too.
    pub fn advance(&self, name: &str, mut view: NodeView) -> Arc<NodeView> {
        let mut views = self.views.write();
        (self.nfd_master_activity.lock().strip).take_if(|write| write.version == view.version);
        let Some(cached) = views
            .get_mut(name)
            .filter(|cached| cached.is_older_than(&view))
        else {
            return Arc::new(view);
        };
        view.disowned = self.tracking.disowned(cached, &view);
        *cached = Arc::new(view);
        cached.clone()
    }

    fn compare(&self, name: &str, before: Option<&NodeView>, after: &mut NodeView) -> NodeChange {
        let Some(before) = before else {
            return NodeChange::Added;
        };
        after.disowned = self.tracking.disowned(before, after);
        self.look_for_rival(name, before, after);
        if after.differs_from(before) {
            NodeChange::Changed
        } else {
            NodeChange::Touched
        }
    }

    fn look_for_rival(&self, name: &str, before: &NodeView, after: &NodeView) {
        let owned = |view, kind| self.tracking.owned(view, kind);
        let write = || Write {
            node: name.into(),
            seen: Instant::now(),
            version: after.version.clone(),
        };
        // An NFD of another instance has items of its own, and is no rival.
        let differs = |kind| owned(before, kind) != owned(after, kind);
        if after.nfd_wrote > before.nfd_wrote && ItemKind::ALL.into_iter().any(differs) {
            self.nfd_master_activity.lock().named = Some(write());
        } else if before.is_older_than(after)
            && self.tracking.lists_labels(before)
            && !self.tracking.lists_labels(after)
            && (owned(before, ItemKind::Label).iter())
                .all(|(key, _)| !after.labels.contains_key(key))
        {
            self.nfd_master_activity.lock().strip = Some(write());
        }
    }
}

/// The Node as the API server has it now. The master's role may list Nodes, but not get one.
pub async fn find_node(client: &Client, name: &str) -> Result<Option<NodeView>, CallError> {
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let mut listed = cluster::call(Api::<NodeObject>::all(client.clone()).list(&named)).await?;
    Ok(listed.items.pop().map(NodeObject::into_view))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::master::key::ObjectKey;

    fn view(version: u32) -> NodeView {
        NodeView {
            uid: "u".into(),
            version: version.to_string(),
            ..NodeView::default()
        }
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
        nodes.advance("n", view(11));
        assert_eq!(watch(10), None);
        assert_eq!(watch(12), Some(NodeChange::Touched));
        nodes.advance("n", view(11));
        assert_eq!(version().as_deref(), Some("12"));

        nodes.apply(WatchUpdate::Replace(vec![(key(), view(3))]));
        assert_eq!(version().as_deref(), Some("3"));
        assert_eq!(
            nodes.apply(WatchUpdate::Replace(Vec::new())),
            [("n".into(), NodeChange::Deleted)]
        );
        nodes.advance("n", view(13));
        assert_eq!(version(), None);
    }
}
