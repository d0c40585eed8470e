//! Puts what the watches bring into the cache, and tells the leader what has changed.

use std::sync::Arc;

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Namespace};
use kube::{
    Client,
    core::{DeserializeGuard, PartialObjectMeta},
};
use tokio::task::JoinSet;

use super::{
    cluster::{Cache, CacheEvent},
    daemon_sets::DaemonSetRow,
    node_object::NodeObject,
    nodes::NodeChange,
    objects::{FeatureRow, GroupRow, NamespaceRow, RuleRow},
    retained::Applied,
    table::{Row, WatchUpdate},
    topology::Published,
    watch::{Optional, Watched, Watches},
};
use crate::{
    api::{
        nfd::{NodeFeature, NodeFeatureGroup, NodeFeatureRule},
        topology::NodeResourceTopology,
    },
    queue::Priority,
    rules::node::NodeView,
};

impl Cache {
    /// Starts every watch. They count as loading from this call on.
    pub fn follow(self: &Arc<Self>, client: &Client, tasks: &mut JoinSet<()>) {
        let mut watcher = Watcher {
            cache: self,
            watches: &self.watches,
            client,
            tasks,
        };
        watcher.spawn(
            Optional::No,
            |_, it: NodeObject| it.into_view(),
            Self::on_nodes,
        );
        watcher.spawn(
            Optional::IfRefused,
            |cache, it: DeserializeGuard<NodeFeature>| {
                FeatureRow::new(it, &cache.namespace, &cache.sets)
            },
            Self::on_features,
        );
        watcher.spawn(
            Optional::IfRefused,
            |_, it: DeserializeGuard<NodeFeatureRule>| RuleRow::new(&it),
            Self::on_rules,
        );
        watcher.spawn(
            Optional::IfRefused,
            |_, it: DeserializeGuard<NodeFeatureGroup>| GroupRow::new(&it),
            Self::on_groups,
        );
        watcher.spawn(
            Optional::No,
            |_, it: PartialObjectMeta<Namespace>| {
                NamespaceRow(it.metadata.labels.unwrap_or_default())
            },
            Self::on_namespaces,
        );
        watcher.spawn(
            Optional::Yes,
            |_, it: DaemonSet| DaemonSetRow::new(it),
            Self::on_daemon_sets,
        );
        watcher.watches = &self.topology_watch;
        watcher.spawn(
            Optional::IfNotInstalled,
            |_, it: DeserializeGuard<NodeResourceTopology>| Published::new(&it),
            Self::on_topologies,
        );

        let (cache, client) = (self.clone(), client.clone());
        tasks.spawn(async move {
            tokio::join!(
                (cache.rules).follow_crd(&client, &cache.watches, |it| cache.rules_changed(it)),
                (cache.features).follow_crd(&client, &cache.watches, |it| {
                    cache.features_changed(it, Priority::High);
                }),
            );
        });
    }

    fn on_nodes(&self, change: WatchUpdate<NodeView>) {
        let priority = lane_of(&change);
        for (name, change) in self.nodes.apply(change) {
            if change == NodeChange::Deleted {
                let about = self.features.rows.about(&name).into_iter();
                let dropped = self.features.give_up(&about.map(|(key, _)| key).collect());
                self.features_changed(dropped, priority);
            }
            self.notify(CacheEvent::Node(name, change, priority));
        }
    }

    fn on_features(&self, change: WatchUpdate<FeatureRow>) {
        let priority = lane_of(&change);
        let has_node = |row: &FeatureRow| row.node().is_some_and(|it| self.nodes.get(it).is_some());
        self.features_changed(self.features.apply(change, has_node), priority);
    }

    pub fn features_changed(&self, applied: Applied<FeatureRow>, priority: Priority) {
        for edit in applied.edits {
            self.notify(CacheEvent::NodeFeature(edit, priority));
        }
        if applied.holds_changed {
            self.notify(CacheEvent::UnknownObjects);
        }
    }

    fn on_rules(&self, change: WatchUpdate<RuleRow>) {
        self.rules_changed(self.rules.apply(change, |_| true));
    }

    pub fn rules_changed(&self, applied: Applied<RuleRow>) {
        if !applied.edits.is_empty() {
            let rows = applied.edits.into_iter().filter_map(|edit| edit.after);
            self.notify(CacheEvent::Rules(rows.collect()));
        } else if applied.holds_changed {
            self.notify(CacheEvent::UnknownObjects);
        }
    }

    fn on_groups(&self, change: WatchUpdate<GroupRow>) {
        for edit in self.groups.apply(change) {
            self.notify(CacheEvent::Group(edit));
        }
    }

    fn on_namespaces(&self, change: WatchUpdate<NamespaceRow>) {
        let edits = self.namespaces.apply(change).into_iter();
        self.notify(CacheEvent::Namespaces(
            edits.map(|edit| edit.key.name).collect(),
        ));
    }

    fn on_daemon_sets(&self, change: WatchUpdate<DaemonSetRow>) {
        if self.daemon_sets.apply(change) {
            self.notify(CacheEvent::DaemonSets);
        }
    }

    fn on_topologies(&self, change: WatchUpdate<Published>) {
        let is_list = matches!(change, WatchUpdate::Replace(_));
        let edits = self.topologies.apply(change);
        if is_list {
            return self.notify(CacheEvent::TopologiesListed);
        }
        for edit in edits {
            self.notify(CacheEvent::Topology(edit.key.name));
        }
    }
}

struct Watcher<'a> {
    cache: &'a Arc<Cache>,
    watches: &'a Watches,
    client: &'a Client,
    tasks: &'a mut JoinSet<()>,
}

impl Watcher<'_> {
    fn spawn<K: Watched, V: Send + 'static>(
        &mut self,
        optional: Optional,
        convert: fn(&Cache, K) -> V,
        apply: fn(&Cache, WatchUpdate<V>),
    ) {
        let (converter, applier) = (self.cache.clone(), self.cache.clone());
        self.tasks.spawn(self.watches.follow(
            self.client.clone(),
            optional,
            move |object| convert(&converter, object),
            move |change| apply(&applier, change),
        ));
    }
}

fn lane_of<V>(change: &WatchUpdate<V>) -> Priority {
    if matches!(change, WatchUpdate::Replace(_)) {
        Priority::Low
    } else {
        Priority::High
    }
}
