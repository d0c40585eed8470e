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

pub struct GarbageCollector {
    pub client: Client,
    pub store: Arc<Store>,
    pub gate: Arc<Gate>,
    pub jobs: Jobs,
}

impl GarbageCollector {
    /// Queues the NodeFeatures that have no Node. `is_due` is given an object's time of creation.
    pub fn queue_orphans(&self, is_due: impl Fn(Option<Timestamp>) -> bool) {
        let cache = &self.store.cache;
        for row in cache.features.rows.values() {
            let is_orphan = (row.node.as_ref()).is_some_and(|node| cache.nodes.get(node).is_none());
            if is_orphan && is_due(row.created) {
                (self.jobs).add(Job::Collect(row.subject.key.clone()), Priority::Low);
            }
        }
    }

    /// Drops the reports that have no Node. `is_due` is given the time of each.
    pub fn drop_orphaned_reports(&self, is_due: impl Fn(Option<Timestamp>) -> bool) {
        let store = &self.store;
        for name in store.reports.names() {
            if store.cache.nodes.get(&name).is_none() && is_due(store.worker(&name).reported_at) {
                store.reports.node_gone(&name);
            }
        }
    }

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
        // Only a name that a Node can have goes into a selector.
        let Some(node) = row.node.as_deref().filter(|node| names::is_dns_name(node)) else {
            return Ok(());
        };
        if cache.nodes.get(node).is_some() {
            return Ok(());
        }
        let permit = self
            .gate
            .permit(&Job::Collect(key.clone()), throttle)
            .await?;

        // A deletion cannot be undone, and no version ties it to the Node. So this one write does
        // not trust the cache, which may not have heard yet of a Node that is new.
        if find_node(&self.client, node).await?.is_some() {
            return Ok(());
        }
        // Its owner may have pointed it at another Node since.
        let this_one = Preconditions {
            uid: None,
            resource_version: Some(row.version.clone()),
        };
        let objects = Request::new(NodeFeature::url_path(&(), Some(&key.namespace)));
        let request = objects.delete(&key.name, &DeleteParams::default().preconditions(this_one));
        permit.write::<IgnoredAny>("nodefeatures", request).await?;
        info!(object = %key, node, "deleted a NodeFeature whose Node is gone");
        Ok(())
    }
}
