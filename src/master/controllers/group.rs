//! Keeps the list of nodes in each NodeFeatureGroup's status up to date.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kube::{
    Resource,
    api::{Patch, PatchParams},
    core::Request,
};
use serde::de::IgnoredAny;
use serde_json::json;
use tracing::info;

use crate::{
    api::{cluster::FIELD_MANAGER, nfd::NodeFeatureGroup},
    master::{
        cache::{Cache, GroupRow, Store},
        events::Events,
        guards::gate::Gate,
        jobs::{Job, Jobs},
        key::ObjectKey,
        metrics::MasterMetrics,
    },
    queue::{Priority, UpdateResult, WriteThrottle},
    rules::{self, GroupMatch, RuleSet},
};

/// The least time between two rounds of group updates. Every group is computed from every node, so
/// a burst of reports should cause only one round.
const GROUP_INTERVAL: Duration = Duration::from_secs(1);

/// Queues every group whenever a node's inputs have changed. Never returns.
pub async fn queue_outdated(cache: &Cache, jobs: &Jobs) {
    loop {
        jobs.groups_outdated.notified().await;
        for key in cache.groups.keys() {
            jobs.add(Job::Group(key), Priority::Low);
        }
        tokio::time::sleep(GROUP_INTERVAL).await;
    }
}

/// Computes the members of a NodeFeatureGroup, and writes them to its status.
pub struct GroupController {
    pub store: Arc<Store>,
    pub gate: Arc<Gate>,
    pub events: Arc<Events>,
    pub metrics: Arc<MasterMetrics>,
}

impl GroupController {
    pub async fn update(
        &self,
        key: &ObjectKey,
        throttle: &WriteThrottle,
    ) -> Result<(), UpdateResult> {
        let Some(group) = self.store.cache.groups.get(key) else {
            return Ok(());
        };
        let Ok(rules) = &group.rules else {
            return Ok(());
        };
        let mut members = BTreeSet::new();
        for name in self.store.cache.nodes.names() {
            if self.belongs(&name, &group, rules) {
                members.insert(name);
            }
            // Thousands of nodes take long enough to hold up other updates.
            tokio::task::consume_budget().await;
        }
        if members == group.members {
            return Ok(());
        }

        let nodes: Vec<_> = members.iter().map(|name| json!({"name": name})).collect();
        let body =
            json!({"metadata": {"resourceVersion": group.version}, "status": {"nodes": nodes}});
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

    /// Whether the node is a member of `group`. If too little is known of it, its membership stays
    /// as it is.
    fn belongs(&self, name: &str, group: &GroupRow, rules: &RuleSet) -> bool {
        let inputs = self.store.inputs(name);
        let was_member = group.members.contains(name);
        if inputs.report_source().is_none() {
            return was_member;
        }
        let is_incomplete =
            inputs.has_unreadable_object() || !self.store.cache.features.holds().is_empty();
        let Some(features) = inputs.features() else {
            return was_member && is_incomplete;
        };
        let membership = rules::membership(rules, &features);
        for error in &membership.errors {
            self.metrics.rule_errors.inc();
            self.events.warn_of_rule_error(&group.subject, error);
        }
        match membership.matched {
            GroupMatch::Yes => true,
            GroupMatch::No => was_member && is_incomplete,
            GroupMatch::Unknown => was_member,
        }
    }
}
