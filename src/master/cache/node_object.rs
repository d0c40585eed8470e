//! A Node on the wire: the few fields that nodemark reads, and the requests that it sends.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Resource,
    api::{self, ObjectMeta, PatchParams},
    core::Request,
};
use serde::Deserialize;

use crate::{
    api::{
        cluster::{FIELD_MANAGER, WriteRequest},
        nfd::Taint,
    },
    rules::node::{Endpoint, ItemKeys, NodeCondition, NodeView, Patch, SharedMap},
};

/// The field manager of NFD's master, which the API server derives from its user agent.
const NFD_MASTER: &str = "nfd-master";

/// A Node that is decoded straight into a [`NodeView`], in place of the much larger [`Node`].
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Node)]
#[serde(from = "RawNode")]
pub struct NodeObject {
    metadata: ObjectMeta,
    view: NodeView,
}

#[derive(Deserialize)]
struct RawNode {
    metadata: RawMetadata,
    #[serde(default)]
    spec: RawSpec,
    #[serde(default)]
    status: RawStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawMetadata {
    name: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    creation_timestamp: Option<Timestamp>,
    labels: Option<SharedMap>,
    annotations: Option<SharedMap>,
    managed_fields: Option<Vec<RawManagedFields>>,
}

#[derive(Deserialize)]
struct RawManagedFields {
    manager: Option<String>,
    time: Option<String>,
    subresource: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct RawSpec {
    #[serde(default)]
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RawStatus {
    capacity: SharedMap,
    allocatable: SharedMap,
    conditions: Vec<NodeCondition>,
    node_info: RawNodeInfo,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct RawNodeInfo {
    #[serde(default, rename = "bootID")]
    boot_id: String,
}

impl From<RawNode> for NodeObject {
    fn from(raw: RawNode) -> Self {
        let RawNode {
            metadata,
            spec,
            status,
        } = raw;
        let managers = metadata.managed_fields.unwrap_or_default();
        let nfd = managers
            .iter()
            .filter(|entry| entry.manager.as_deref() == Some(NFD_MASTER));
        // Each heartbeat is a write to the status.
        let others = managers
            .iter()
            .filter(|it| it.subresource.is_none() && it.manager.as_deref() != Some(FIELD_MANAGER));
        Self {
            view: NodeView {
                uid: metadata.uid.unwrap_or_default(),
                version: metadata.resource_version.clone().unwrap_or_default(),
                created: metadata.creation_timestamp,
                boot_id: Some(status.node_info.boot_id).filter(|id| !id.is_empty()),
                labels: metadata.labels.unwrap_or_default(),
                annotations: metadata.annotations.unwrap_or_default(),
                taints: spec.taints,
                capacity: status.capacity,
                allocatable: status.allocatable.filter_keys(|name| name.contains('/')),
                conditions: status
                    .conditions
                    .iter()
                    .filter(|it| it.is_signed())
                    .cloned()
                    .collect(),
                nfd_wrote_at: nfd
                    .filter_map(|entry| entry.time.as_ref()?.parse().ok())
                    .max(),
                other_writers: others
                    .filter_map(|it| Some((it.manager.clone()?, it.time.as_ref()?.parse().ok()?)))
                    .collect(),
                disowned: ItemKeys::default(),
            },
            metadata: ObjectMeta {
                name: metadata.name,
                resource_version: metadata.resource_version,
                ..ObjectMeta::default()
            },
        }
    }
}

impl NodeObject {
    pub fn into_view(self) -> NodeView {
        self.view
    }

    /// The request for a patch of the Node's conditions. The reply is the patched Node.
    pub fn condition_request(name: &str, body: &serde_json::Value) -> WriteRequest {
        let (params, body) = (
            PatchParams::apply(FIELD_MANAGER),
            api::Patch::Strategic(body),
        );
        Request::new(Self::url_path(&(), None)).patch_subresource("status", name, &params, &body)
    }

    /// Returns the resource that `patch` goes to, and the request. The reply is the patched Node.
    pub fn patch_request(name: &str, patch: &Patch) -> (&'static str, WriteRequest) {
        let nodes = Request::new(Self::url_path(&(), None));
        let (params, body) = (
            PatchParams::apply(FIELD_MANAGER),
            api::Patch::Merge(&patch.body),
        );
        match patch.endpoint {
            Endpoint::Node => ("nodes", nodes.patch(name, &params, &body)),
            Endpoint::Status => (
                "nodes/status",
                nodes.patch_subresource("status", name, &params, &body),
            ),
        }
    }
}
