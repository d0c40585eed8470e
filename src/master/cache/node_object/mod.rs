//! A Node on the wire: the few fields that nodemark reads, and the requests that it sends.

#[cfg(any(test, fuzzing))]
mod from_json;
mod message;

use futures::Stream;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Client, Resource,
    api::{
        ListParams, ObjectList, ObjectMeta, Patch, PatchParams, ValidationDirective, WatchEvent,
        WatchParams,
    },
    core::Request,
};
use prost::bytes::Bytes;
use serde_json::Value;
use tower::BoxError;

#[cfg(any(test, fuzzing))]
pub use self::from_json::message_of;
use super::reflector::Watched;
use crate::{
    api::{
        cluster::{FIELD_MANAGER, Reply, WriteRequest},
        nfd::Taint,
        protobuf::{self, ProtobufObject, Time, text},
    },
    rules::{
        filter::ItemKeys,
        node::{Endpoint, NodeCondition, NodeView, SharedMap},
    },
};

/// The field manager of NFD's master, which the API server derives from its user agent.
const NFD_MASTER: &str = "nfd-master";

/// A Node that becomes a [`NodeView`], in place of the much larger [`Node`]. It borrows from the answer
/// that it came in, and so should not be kept.
#[derive(Clone, Debug, Resource)]
#[resource(inherit = Node)]
pub struct NodeObject {
    metadata: ObjectMeta,
    message: message::Node,
}

impl NodeObject {
    pub fn view(&self) -> NodeView {
        self.view_after(&NodeView::default())
    }

    /// The same as [`Self::view`], but quicker if the Node has changed little since `earlier`.
    pub fn view_after(&self, earlier: &NodeView) -> NodeView {
        let message::Node {
            metadata,
            spec,
            status,
        } = &self.message;
        let managers = &metadata.managed_fields;
        let nfd = managers.iter().filter(|it| it.manager == NFD_MASTER);
        // Each heartbeat is a write to the status.
        let others = (managers.iter())
            .filter(|it| it.subresource.is_empty() && it.manager != FIELD_MANAGER)
            .filter(|it| !it.manager.is_empty());
        let extended = (status.allocatable.iter()).filter(|it| it.name.contains(&b'/'));
        let conditions = status.conditions.iter().map(condition);
        NodeView {
            uid: text(&metadata.uid),
            version: text(&metadata.resource_version),
            created: metadata.creation_timestamp.timestamp(),
            boot_id: Some(text(&status.node_info.boot_id)).filter(|id| !id.is_empty()),
            labels: strings(&metadata.labels, &earlier.labels),
            annotations: strings(&metadata.annotations, &earlier.annotations),
            taints: spec.taints.iter().map(taint).collect(),
            capacity: amounts(status.capacity.iter(), &earlier.capacity),
            allocatable: amounts(extended, &earlier.allocatable),
            conditions: conditions.filter(NodeCondition::is_signed).collect(),
            nfd_wrote_at: nfd.filter_map(|it| it.time.timestamp()).max(),
            other_writers: others
                .filter_map(|it| Some((text(&it.manager), it.time.timestamp()?)))
                .collect(),
            disowned: ItemKeys::default(),
        }
    }

    /// Returns the resource that `endpoint` is, and the request for a strategic merge patch of it. The
    /// reply is the patched Node.
    ///
    /// Such a patch costs the API server less than a JSON merge patch does. So does leaving out the search for
    /// unknown fields, of which nodemark sends none.
    pub fn patch_request(
        name: &str,
        endpoint: Endpoint,
        body: &Value,
    ) -> (&'static str, WriteRequest) {
        let params = PatchParams::apply(FIELD_MANAGER).validation(ValidationDirective::Ignore);
        let body = Patch::Strategic(body);
        let (resource, request) = match endpoint {
            Endpoint::Node => ("nodes", requests().patch(name, &params, &body)),
            Endpoint::Status => (
                "nodes/status",
                requests().patch_subresource("status", name, &params, &body),
            ),
        };
        (resource, request.map(protobuf::accepting))
    }
}

fn requests() -> Request {
    Request::new(NodeObject::url_path(&(), None))
}

impl Watched for NodeObject {
    async fn list(client: &Client, params: &ListParams) -> kube::Result<ObjectList<Self>> {
        let request = requests().list(params);
        protobuf::list(client, request.map_err(kube::Error::BuildRequest)?).await
    }

    async fn watch(
        client: &Client,
        version: &str,
    ) -> kube::Result<impl Stream<Item = kube::Result<WatchEvent<Self>>> + Send> {
        let request = requests().watch(&WatchParams::default(), version);
        protobuf::watch(client, request.map_err(kube::Error::BuildRequest)?).await
    }
}

impl Reply for NodeObject {
    fn decode(body: &Bytes) -> Result<Self, BoxError> {
        Ok(protobuf::decode(body)?)
    }
}

impl ProtobufObject for NodeObject {
    type Raw = message::Node;
}

impl From<message::Node> for NodeObject {
    fn from(message: message::Node) -> Self {
        let metadata = ObjectMeta {
            name: Some(text(&message.metadata.name)),
            resource_version: Some(text(&message.metadata.resource_version)),
            ..ObjectMeta::default()
        };
        Self { metadata, message }
    }
}

fn strings(entries: &[message::Entry], earlier: &SharedMap) -> SharedMap {
    SharedMap::of_bytes(entries.iter().map(|it| (&*it.key, &*it.value)), earlier)
}

fn amounts<'a>(
    resources: impl Iterator<Item = &'a message::Resource>,
    earlier: &SharedMap,
) -> SharedMap {
    SharedMap::of_bytes(resources.map(|it| (&*it.name, &*it.amount.text)), earlier)
}

fn taint(taint: &message::Taint) -> Taint {
    Taint {
        key: text(&taint.key),
        value: text(&taint.value),
        effect: text(&taint.effect),
        time_added: rfc3339(taint.time_added),
    }
}

fn condition(condition: &message::Condition) -> NodeCondition {
    NodeCondition {
        kind: text(&condition.kind),
        status: text(&condition.status),
        reason: text(&condition.reason),
        message: text(&condition.message),
        last_transition_time: rfc3339(condition.last_transition_time),
    }
}

fn rfc3339(time: Time) -> Option<String> {
    time.timestamp().map(|it| it.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_is_not_utf8_reads_as_it_does_in_json() {
        let mut node = message::Node::default();
        node.metadata.annotations.push(message::Entry {
            key: "note".into(),
            value: Bytes::from_static(b"caf\xe9"),
        });
        let decoded = NodeObject::decode(&protobuf::encode(&node).into()).unwrap();
        assert_eq!(
            decoded.view().annotations.get("note").unwrap(),
            "caf\u{fffd}"
        );
    }

    #[test]
    fn an_answer_in_json_is_an_error_that_names_the_likely_cause() {
        let error = NodeObject::decode(&"{}".into()).unwrap_err();
        assert!(error.to_string().contains("Accept header"), "{error}");
    }
}
