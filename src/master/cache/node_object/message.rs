//! The fields of a Node's protobuf message that nodemark reads, numbered as in `k8s.io/api`.
//!
//! Strings are `Bytes`, so that decoding copies none, and none that is not UTF-8 can make it fail.

use prost::{Message, bytes::Bytes};

use crate::api::protobuf::Time;

#[derive(Clone, Message)]
pub struct Node {
    #[prost(message, required, tag = 1)]
    pub metadata: Metadata,
    #[prost(message, required, tag = 2)]
    pub spec: Spec,
    #[prost(message, required, tag = 3)]
    pub status: Status,
}

#[derive(Clone, Message)]
pub struct Metadata {
    #[prost(bytes = "bytes", tag = 1)]
    pub name: Bytes,
    #[prost(bytes = "bytes", tag = 5)]
    pub uid: Bytes,
    #[prost(bytes = "bytes", tag = 6)]
    pub resource_version: Bytes,
    #[prost(message, required, tag = 8)]
    pub creation_timestamp: Time,
    #[prost(message, repeated, tag = 11)]
    pub labels: Vec<Entry>,
    #[prost(message, repeated, tag = 12)]
    pub annotations: Vec<Entry>,
    #[prost(message, repeated, tag = 17)]
    pub managed_fields: Vec<ManagedFields>,
}

/// One entry of a map of strings.
#[derive(Clone, Message)]
pub struct Entry {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub value: Bytes,
}

#[derive(Clone, Message)]
pub struct ManagedFields {
    #[prost(bytes = "bytes", tag = 1)]
    pub manager: Bytes,
    #[prost(message, required, tag = 4)]
    pub time: Time,
    #[prost(bytes = "bytes", tag = 8)]
    pub subresource: Bytes,
}

#[derive(Clone, Message)]
pub struct Spec {
    #[prost(message, repeated, tag = 5)]
    pub taints: Vec<Taint>,
}

#[derive(Clone, Message)]
pub struct Taint {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub value: Bytes,
    #[prost(bytes = "bytes", tag = 3)]
    pub effect: Bytes,
    #[prost(message, required, tag = 4)]
    pub time_added: Time,
}

#[derive(Clone, Message)]
pub struct Status {
    #[prost(message, repeated, tag = 1)]
    pub capacity: Vec<Resource>,
    #[prost(message, repeated, tag = 2)]
    pub allocatable: Vec<Resource>,
    #[prost(message, repeated, tag = 4)]
    pub conditions: Vec<Condition>,
    #[prost(message, required, tag = 7)]
    pub node_info: NodeInfo,
}

/// One entry of a map of quantities.
#[derive(Clone, Message)]
pub struct Resource {
    #[prost(bytes = "bytes", tag = 1)]
    pub name: Bytes,
    #[prost(message, required, tag = 2)]
    pub amount: Quantity,
}

#[derive(Clone, Message)]
pub struct Quantity {
    #[prost(bytes = "bytes", tag = 1)]
    pub text: Bytes,
}

#[derive(Clone, Message)]
pub struct Condition {
    #[prost(bytes = "bytes", tag = 1)]
    pub kind: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub status: Bytes,
    #[prost(message, required, tag = 4)]
    pub last_transition_time: Time,
    #[prost(bytes = "bytes", tag = 5)]
    pub reason: Bytes,
    #[prost(bytes = "bytes", tag = 6)]
    pub message: Bytes,
}

#[derive(Clone, Message)]
pub struct NodeInfo {
    #[prost(bytes = "bytes", tag = 3)]
    pub boot_id: Bytes,
}
