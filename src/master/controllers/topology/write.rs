//! Brings one node's NodeResourceTopology up to date.
//!
//! A write carries the version that it was computed from, so one from a stale cache is refused, and
//! runs again when the watch has caught up.

use kube::{
    Resource,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    core::{DeserializeGuard, Request},
};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tracing::{debug, info};

use super::{TopologyAction, TopologyController};
use crate::{
    api::{
        cluster::{FIELD_MANAGER, WriteRequest},
        topology::{NodeResourceTopology, TopologyContent},
    },
    master::{
        cache::{
            find_node,
            topology::{CheckedTopology, PUBLISHER, PublishedTopology},
        },
        guards::gate::WritePermit,
        jobs::Job,
    },
    queue::{UpdateResult, WriteThrottle},
};

const RESOURCE: &str = "noderesourcetopologies";

fn objects() -> Request {
    Request::new(NodeResourceTopology::url_path(&(), None))
}

impl TopologyController {
    /// Makes the write that the object `name` needs, if any.
    pub async fn update(&self, name: &str, throttle: &WriteThrottle) -> Result<(), UpdateResult> {
        if self.action(name).is_none() {
            return Ok(());
        }
        let permit = self
            .gate
            .permit(&Job::Topology(name.into()), throttle)
            .await?;
        // Decide again, so that a report which came during the wait is the one that is written.
        let (object, why) = match self.action(name) {
            Some(TopologyAction::Write {
                topology,
                node_uid,
                existing,
            }) => {
                return self
                    .publish(permit, name, &topology, &node_uid, existing.as_deref())
                    .await;
            }
            Some(TopologyAction::Withdraw(object)) => (object, "no worker keeps it up to date"),
            // Ask the API server, since the cache may not have seen a new Node yet.
            Some(TopologyAction::Collect(object))
                if find_node(&self.client, name).await?.is_none() =>
            {
                (object, "its Node is gone")
            }
            Some(TopologyAction::Collect(_)) | None => return Ok(()),
        };
        permit
            .write::<IgnoredAny>(RESOURCE, delete_request(name, &object.version))
            .await?;
        info!(node = name, "deleted a NodeResourceTopology: {why}");
        Ok(())
    }

    async fn publish(
        &self,
        permit: WritePermit<'_>,
        name: &str,
        checked: &CheckedTopology,
        node_uid: &str,
        existing: Option<&PublishedTopology>,
    ) -> Result<(), UpdateResult> {
        let content = TopologyContent::from(&checked.topology());
        let unless_empty = |list: Value| Some(list).filter(|it| *it != json!([]));
        // In a merge patch a list replaces the one that is there, and null removes it. So nothing is
        // left of what another program wrote, as it would be after a server-side apply.
        let body = json!({
            "apiVersion": NodeResourceTopology::api_version(&()),
            "kind": NodeResourceTopology::kind(&()),
            "metadata": {
                "name": name,
                "resourceVersion": existing.map(|it| &it.version),
                "annotations": {PUBLISHER: self.publisher},
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}],
            },
            "zones": content.zones,
            "attributes": unless_empty(json!(content.attributes)),
            "topologyPolicies": unless_empty(json!(content.topology_policies)),
        });
        let request = if existing.is_some() {
            let params = PatchParams::apply(FIELD_MANAGER);
            objects().patch(name, &params, &Patch::Merge(body))
        } else {
            let params = PostParams {
                field_manager: Some(FIELD_MANAGER.into()),
                dry_run: false,
            };
            objects().create(&params, body.to_string().into_bytes())
        };
        let written: DeserializeGuard<_> = match permit.write(RESOURCE, request).await {
            Err(error) if error.is_not_found() && existing.is_none() => {
                return Err(UpdateResult::error(
                    "the CRD is not installed; apply deploy/crds",
                ));
            }
            written => written?,
        };
        // Any pod that starts or ends can cause this write, so at a higher level it would flood the
        // log.
        debug!(node = name, "updated the NodeResourceTopology");
        if PublishedTopology::new(&written).is_up_to_date(checked, node_uid) {
            Ok(())
        } else {
            Err(UpdateResult::error(
                "an admission webhook, a policy or the CRD's schema changed what was written",
            ))
        }
    }
}

/// A request to delete the object `name`, which is refused if that has changed since `version`.
pub fn delete_request(name: &str, version: &str) -> WriteRequest {
    let if_unchanged = DeleteParams::default().preconditions(Preconditions {
        uid: None,
        resource_version: Some(version.into()),
    });
    objects().delete(name, &if_unchanged)
}
