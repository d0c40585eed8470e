//! Applies the watches' updates to the cache, and notifies its listener of what has changed.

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
    json_object::JsonObject,
    node_object::NodeObject,
    nodes::NodeChange,
    objects::{FeatureRow, GroupRow, NamespaceRow, RuleRow},
    quota::{MeasuredRow, MemoryQuota, Quota, Unlimited},
    reflector::{self, Watched},
    retained::RetainedChange,
    table::{Row, WatchUpdate},
    topology::PublishedTopology,
    watch::{TolerateListError, Watches},
};
use crate::{
    api::{
        nfd::{NodeFeature, NodeFeatureGroup, NodeFeatureRule},
        topology::NodeResourceTopology,
    },
    master::blocking,
    queue::Priority,
    rules::node::NodeView,
};

impl Cache {
    /// Starts every watch. They count as loading from this call on.
    pub fn follow(self: &Arc<Self>, client: &Client, tasks: &mut JoinSet<()>) {
        let mut reflectors = Reflectors {
            cache: self,
            watches: &self.watches,
            client,
        };
        tasks.spawn(reflectors.follow(
            TolerateListError::Never,
            |cache, it: NodeObject| cache.nodes.view_of(&it),
            Unlimited,
            Self::on_nodes,
        ));
        tasks.spawn(reflectors.follow(
            TolerateListError::IfRefused,
            |cache, it: JsonObject<NodeFeature>| {
                FeatureRow::new(&it, &cache.namespace, &cache.sets)
            },
            MemoryQuota::new(FeatureRow::MEMORY_LIMIT),
            Self::on_features,
        ));
        // Compiling rules can take long.
        tasks.spawn(blocking::run_on_own_thread(reflectors.follow(
            TolerateListError::IfRefused,
            |_, it: JsonObject<NodeFeatureRule>| RuleRow::new(&it),
            MemoryQuota::new(RuleRow::MEMORY_LIMIT),
            Self::apply_rules,
        )));
        tasks.spawn(blocking::run_on_own_thread(reflectors.follow(
            TolerateListError::IfRefused,
            |_, it: JsonObject<NodeFeatureGroup>| GroupRow::new(&it),
            MemoryQuota::new(GroupRow::MEMORY_LIMIT),
            Self::apply_groups,
        )));
        tasks.spawn(reflectors.follow(
            TolerateListError::Never,
            |_, it: PartialObjectMeta<Namespace>| {
                NamespaceRow(it.metadata.labels.unwrap_or_default())
            },
            Unlimited,
            Self::on_namespaces,
        ));
        tasks.spawn(reflectors.follow(
            TolerateListError::Always,
            |_, it: DaemonSet| DaemonSetRow::new(it),
            Unlimited,
            Self::on_daemon_sets,
        ));
        reflectors.watches = &self.topology_watch;
        tasks.spawn(reflectors.follow(
            TolerateListError::IfNotInstalled,
            |_, it: DeserializeGuard<NodeResourceTopology>| PublishedTopology::new(&it),
            Unlimited,
            Self::on_topologies,
        ));

        let cache = self.clone();
        tasks.spawn(blocking::run_on_own_thread(async move {
            loop {
                cache.rule_removed.notified().await;
                cache.refit_rules();
            }
        }));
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
        let priority = priority_of(&change);
        for (name, change) in self.nodes.apply(change) {
            if change == NodeChange::Deleted {
                let rows = self.features.rows.for_node(&name).into_iter();
                let dropped = self
                    .features
                    .mark_deleted(&rows.map(|(key, _)| key).collect());
                self.features_changed(dropped, priority);
            }
            self.notify(CacheEvent::Node(name, change, priority));
        }
    }

    fn on_features(&self, change: WatchUpdate<FeatureRow>) {
        let priority = priority_of(&change);
        let has_node = |row: &FeatureRow| row.node().is_some_and(|it| self.nodes.get(it).is_some());
        self.features_changed(self.features.apply(change, has_node), priority);
    }

    /// Notifies the listener of a change to the NodeFeatures.
    pub fn features_changed(&self, applied: RetainedChange<FeatureRow>, priority: Priority) {
        for edit in applied.edits {
            self.notify(CacheEvent::NodeFeature(edit, priority));
        }
        if applied.holds_changed {
            self.notify(CacheEvent::UnknownObjects);
        }
    }

    /// Notifies the listener of a change to the NodeFeatureRules.
    pub fn rules_changed(&self, applied: RetainedChange<RuleRow>) {
        if applied.edits.iter().any(|edit| edit.after.is_none()) {
            self.rule_removed.notify_one();
        }
        if !applied.edits.is_empty() {
            let rows = applied.edits.into_iter().filter_map(|edit| edit.after);
            self.notify(CacheEvent::Rules(rows.collect()));
        } else if applied.holds_changed {
            self.notify(CacheEvent::UnknownObjects);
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

    fn on_topologies(&self, change: WatchUpdate<PublishedTopology>) {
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

/// Makes the reflectors that feed one cache.
struct Reflectors<'a> {
    cache: &'a Arc<Cache>,
    watches: &'a Watches,
    client: &'a Client,
}

impl Reflectors<'_> {
    fn follow<K: Watched, V, Q: Quota<V>>(
        &self,
        tolerate: TolerateListError,
        convert: fn(&Cache, K) -> V,
        quota: Q,
        apply: fn(&Cache, WatchUpdate<V>),
    ) -> impl Future<Output = ()> + use<K, V, Q> {
        let (converter, applier) = (self.cache.clone(), self.cache.clone());
        reflector::follow(
            self.watches,
            self.client.clone(),
            tolerate,
            move |object| convert(&converter, object),
            quota,
            move |change| apply(&applier, change),
        )
    }
}

fn priority_of<V>(change: &WatchUpdate<V>) -> Priority {
    if matches!(change, WatchUpdate::Replace(_)) {
        Priority::Low
    } else {
        Priority::High
    }
}
