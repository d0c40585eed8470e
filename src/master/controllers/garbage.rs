//! Deletes the NodeFeatures, and drops the reports, whose Node is gone.

use std::sync::Arc;

use jiff::Timestamp;
use kube::{
    Client, Resource,
    api::{DeleteParams, Preconditions},
    core::Request,
};
use serde::de::IgnoredAny;
use tracing::info;

use crate::{
    api::nfd::NodeFeature,
    features::names,
    master::{
        cache::{Store, find_node},
        guards::gate::Gate,
        jobs::{Job, Jobs},
        key::ObjectKey,
    },
    queue::{Priority, UpdateResult, WriteThrottle},
};

/// Cleans up after Nodes that have been deleted.
pub struct GarbageCollector {
    pub client: Client,
    pub store: Arc<Store>,
    pub gate: Arc<Gate>,
    pub jobs: Jobs,
}

impl GarbageCollector {
    /// Queues the NodeFeatures that have no Node. `is_old_enough` is given an object's creation
    /// time.
    pub fn queue_orphans(&self, is_old_enough: impl Fn(Option<Timestamp>) -> bool) {
        let cache = &self.store.cache;
        for row in cache.features.rows.values() {
            let is_orphan = (row.node.as_ref()).is_some_and(|node| cache.nodes.get(node).is_none());
            if is_orphan && is_old_enough(row.created) {
                (self.jobs).add(Job::CollectGarbage(row.subject.key.clone()), Priority::Low);
            }
        }
    }

    /// Drops the reports that have no Node. `is_old_enough` is given the time of each report.
    pub fn drop_orphaned_reports(&self, is_old_enough: impl Fn(Option<Timestamp>) -> bool) {
        let store = &self.store;
        for name in store.reports.names() {
            if store.cache.nodes.get(&name).is_none()
                && is_old_enough(store.worker(&name).reported_at)
            {
                store.reports.node_deleted(&name);
            }
        }
    }

    /// Deletes the NodeFeature `key` if its Node does not exist.
    pub async fn collect(
        &self,
        key: &ObjectKey,
        throttle: &WriteThrottle,
    ) -> Result<(), UpdateResult> {
        let cache = &self.store.cache;
        let Some(row) = cache
            .features
            .rows
            .get(key)
            .filter(|row| !row.is_terminating)
        else {
            return Ok(());
        };
        // The name goes into a field selector, so it must be a valid name for a Node.
        let Some(node) = row.node.as_deref().filter(|node| names::is_dns_name(node)) else {
            return Ok(());
        };
        if cache.nodes.get(node).is_some() {
            return Ok(());
        }
        let permit = self
            .gate
            .permit(&Job::CollectGarbage(key.clone()), throttle)
            .await?;

        // A deletion cannot be undone, and no `resourceVersion` ties it to the Node. So ask the API
        // server: the cache may not have seen a new Node yet.
        if find_node(&self.client, node).await?.is_some() {
            return Ok(());
        }
        // The object's owner may have pointed it at another Node since it was cached.
        let if_unchanged = Preconditions {
            uid: None,
            resource_version: Some(row.version.clone()),
        };
        let objects = Request::new(NodeFeature::url_path(&(), Some(&key.namespace)));
        let request = objects.delete(
            &key.name,
            &DeleteParams::default().preconditions(if_unchanged),
        );
        permit.write::<IgnoredAny>("nodefeatures", request).await?;
        info!(object = %key, node, "deleted a NodeFeature whose Node is gone");
        Ok(())
    }
}
