//! Brings one node's object up to date.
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

use super::{Action, TopologyController};
use crate::{
    api::{
        cluster::{FIELD_MANAGER, WriteRequest},
        topology::{Content, NodeResourceTopology},
    },
    master::{
        cache::{
            find_node,
            topology::{CheckedTopology, PUBLISHER, Published},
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
    pub async fn update(&self, name: &str, throttle: &WriteThrottle) -> Result<(), UpdateResult> {
        if self.action(name).is_none() {
            return Ok(());
        }
        let permit = self
            .gate
            .permit(&Job::Topology(name.into()), throttle)
            .await?;
        // Figures that came during the wait are the ones to write.
        let (object, why) = match self.action(name) {
            Some(Action::Write {
                topology,
                node_uid,
                over,
            }) => {
                return self
                    .publish(permit, name, &topology, &node_uid, over.as_deref())
                    .await;
            }
            Some(Action::Withdraw(object)) => (object, "no worker keeps it true"),
            // The cache may not have heard yet of a Node that is new.
            Some(Action::Collect(object)) if find_node(&self.client, name).await?.is_none() => {
                (object, "its Node is gone")
            }
            Some(Action::Collect(_)) | None => return Ok(()),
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
        over: Option<&Published>,
    ) -> Result<(), UpdateResult> {
        let content = Content::from(&checked.topology());
        let unless_empty = |list: Value| Some(list).filter(|it| *it != json!([]));
        // In a merge patch a list replaces the one that is there, and null removes it. So nothing is
        // left of what another program wrote, as it would be after a server-side apply.
        let body = json!({
            "apiVersion": NodeResourceTopology::api_version(&()),
            "kind": NodeResourceTopology::kind(&()),
            "metadata": {
                "name": name,
                "resourceVersion": over.map(|it| &it.version),
                "annotations": {PUBLISHER: self.publisher},
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}],
            },
            "zones": content.zones,
            "attributes": unless_empty(json!(content.attributes)),
            "topologyPolicies": unless_empty(json!(content.topology_policies)),
        });
        let request = if over.is_some() {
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
            Err(error) if error.is_not_found() && over.is_none() => {
                return Err(UpdateResult::error(
                    "the CRD is not installed; apply deploy/crds",
                ));
            }
            written => written?,
        };
        // One for every pod in the cluster would bury the log.
        debug!(node = name, "updated the NodeResourceTopology");
        if Published::new(&written).shows(checked, node_uid) {
            Ok(())
        } else {
            Err(UpdateResult::error(
                "an admission webhook, a policy or the CRD's schema changed what was written",
            ))
        }
    }
}

/// It is refused if the object has changed since `version`.
pub fn delete_request(name: &str, version: &str) -> WriteRequest {
    let this_one = DeleteParams::default().preconditions(Preconditions {
        uid: None,
        resource_version: Some(version.into()),
    });
    objects().delete(name, &this_one)
}
