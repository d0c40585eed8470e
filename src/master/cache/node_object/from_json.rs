//! Turns a Node that a test has written as JSON into its protobuf message.

use prost::bytes::Bytes;
use serde_json::Value;

use super::message::{
    Entry, ManagedFields, Metadata, Node, NodeInfo, Quantity, Resource, Spec, Status, Taint,
};
use crate::api::protobuf::Time;

/// Conditions are left out.
pub fn message_of(node: &Value) -> Node {
    let (metadata, status) = (&node["metadata"], &node["status"]);
    let managed_fields = items(&metadata["managedFields"]).map(|it| ManagedFields {
        manager: text(&it["manager"]),
        time: time(&it["time"]),
        subresource: text(&it["subresource"]),
    });
    let taints = items(&node["spec"]["taints"]).map(|it| Taint {
        key: text(&it["key"]),
        value: text(&it["value"]),
        effect: text(&it["effect"]),
        time_added: time(&it["timeAdded"]),
    });
    let resource = |Entry { key, value }| Resource {
        name: key,
        amount: Quantity { text: value },
    };
    Node {
        metadata: Metadata {
            name: text(&metadata["name"]),
            uid: text(&metadata["uid"]),
            resource_version: text(&metadata["resourceVersion"]),
            creation_timestamp: time(&metadata["creationTimestamp"]),
            labels: entries(&metadata["labels"]).collect(),
            annotations: entries(&metadata["annotations"]).collect(),
            managed_fields: managed_fields.collect(),
        },
        spec: Spec {
            taints: taints.collect(),
        },
        status: Status {
            capacity: entries(&status["capacity"]).map(resource).collect(),
            allocatable: entries(&status["allocatable"]).map(resource).collect(),
            conditions: Vec::new(),
            node_info: NodeInfo {
                boot_id: text(&status["nodeInfo"]["bootID"]),
            },
        },
    }
}

fn text(value: &Value) -> Bytes {
    value.as_str().unwrap_or_default().to_owned().into()
}

fn time(value: &Value) -> Time {
    let time = value.as_str().and_then(|it| it.parse().ok());
    Time {
        seconds: time.map(jiff::Timestamp::as_second),
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entries(map: &Value) -> impl Iterator<Item = Entry> {
    (map.as_object().into_iter().flatten()).map(|(key, value)| Entry {
        key: key.clone().into(),
        value: text(value),
    })
}
