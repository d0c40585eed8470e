//! Keeps the list of nodes in each NodeFeatureGroup's status up to date.
//!
//! Any namespace may create groups. So they are evaluated on one thread of their own, and the pool
//! only writes the results: no group can occupy an updater that a Node needs.

mod round;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kube::{
    Resource,
    api::{Patch, PatchParams},
    core::Request,
};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::info;

use self::round::Members;
use crate::{
    api::{cluster::FIELD_MANAGER, nfd::NodeFeatureGroup},
    master::{
        blocking,
        cache::Store,
        events::Events,
        guards::gate::Gate,
        jobs::{Job, Jobs},
        key::ObjectKey,
        metrics::MasterMetrics,
    },
    queue::{Priority, UpdateResult, WriteThrottle},
};

/// The least time between two rounds of group updates. Every group is computed from every node, so
/// a burst of reports should cause only one round.
const GROUP_INTERVAL: Duration = Duration::from_secs(1);

/// Computes the members of each NodeFeatureGroup, and writes them to its status.
pub struct GroupController {
    pub store: Arc<Store>,
    pub gate: Arc<Gate>,
    pub jobs: Jobs,
    pub events: Arc<Events>,
    pub metrics: Arc<MasterMetrics>,
    /// The result of the last round.
    pub members: Mutex<BTreeMap<ObjectKey, Members>>,
}

impl GroupController {
    /// Runs a round whenever the groups are outdated. Call this once the cache has loaded. Never
    /// returns.
    pub async fn keep_computing(self: &Arc<Self>) {
        let term_ended = CancellationToken::new();
        let _cancel_on_drop = term_ended.clone().drop_guard();
        loop {
            self.jobs.groups_outdated.notified().await;
            let (controller, term_ended) = (self.clone(), term_ended.clone());
            blocking::run(move || controller.run_round(&term_ended)).await;
            tokio::time::sleep(GROUP_INTERVAL).await;
        }
    }

    /// Computes every group on this thread, and queues those whose status must change.
    pub(super) fn run_round(&self, cancel: &CancellationToken) {
        let computed = round::compute(&self.store, cancel, |group, error| {
            self.metrics.rule_errors.inc();
            self.events.warn_of_rule_error(&group.subject, error);
        });
        if cancel.is_cancelled() {
            return;
        }
        let keys: Vec<_> = computed.keys().cloned().collect();
        *self.members.lock() = computed;
        for key in keys.into_iter().filter(|key| self.due(key).is_some()) {
            self.jobs.add(Job::Group(key), Priority::Low);
        }
    }

    /// The group's `resourceVersion` and the nodes that it should list, if it lists others.
    pub(super) fn due(&self, key: &ObjectKey) -> Option<(String, Vec<Arc<str>>)> {
        let (group, all) = (self.store.cache.groups.get(key)?, self.members.lock());
        let members = all.get(key).filter(|members| members.are_due_on(&group))?;
        Some((group.version.clone(), members.nodes.clone()))
    }

    /// Writes the members that the last round found, unless the group has them already.
    pub async fn update(
        &self,
        key: &ObjectKey,
        throttle: &WriteThrottle,
    ) -> Result<(), UpdateResult> {
        let Some((version, members)) = self.due(key) else {
            return Ok(());
        };
        let nodes: Vec<_> = members.iter().map(|it| json!({"name": &**it})).collect();
        let body = json!({"metadata": {"resourceVersion": version}, "status": {"nodes": nodes}});
        let groups = Request::new(NodeFeatureGroup::url_path(&(), Some(&key.namespace)));
        let request = groups.patch_subresource(
            "status",
            &key.name,
            &PatchParams::apply(FIELD_MANAGER),
            &Patch::Merge(body),
        );
        let permit = self.gate.permit(&Job::Group(key.clone()), throttle).await?;
        permit
            .write::<IgnoredAny>("nodefeaturegroups/status", request)
            .await?;
        info!(group = %key, nodes = members.len(), "updated");
        Ok(())
    }
}
