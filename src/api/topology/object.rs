//! The custom resource of `topology.node.k8s.io/v1alpha2`.
//!
//! Its schema is the one that topology-aware schedulers ship, so their CRD can be the one installed.
//! Doc comments on these types are what `kubectl explain` prints.

use k8s_openapi::{ClusterResourceScope, apimachinery::pkg::api::resource::Quantity};
use kube::api::ObjectMeta;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// It has no `spec`, which `kube`'s derive would need.
#[derive(Clone, Debug, Deserialize)]
pub struct NodeResourceTopology {
    pub metadata: ObjectMeta,
    #[serde(flatten)]
    pub content: TopologyContent,
}

impl k8s_openapi::Resource for NodeResourceTopology {
    const API_VERSION: &str = "topology.node.k8s.io/v1alpha2";
    const GROUP: &str = "topology.node.k8s.io";
    const KIND: &str = "NodeResourceTopology";
    const VERSION: &str = "v1alpha2";
    const URL_PATH_SEGMENT: &str = "noderesourcetopologies";
    type Scope = ClusterResourceScope;
}

impl k8s_openapi::Metadata for NodeResourceTopology {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// What each NUMA zone of the Node of the same name has, and how much of that is free.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TopologyContent {
    /// The node's zones.
    pub zones: Vec<Zone>,
    /// Facts about the whole node, such as the topology manager's policy and scope.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<Attribute>,
    /// Policy and scope in one word. Deprecated in favour of the attributes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topology_policies: Vec<String>,
}

/// A part of the machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Zone {
    /// For a NUMA node, node- and its ID.
    pub name: String,
    /// For a NUMA node, Node.
    #[serde(rename = "type")]
    pub kind: String,
    /// The zone that this one is inside.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub parent: String,
    /// Facts about this zone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<Attribute>,
    /// How far it is to each zone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub costs: Vec<Cost>,
    /// What the kubelet can hand out from this zone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<ZoneResource>,
}

/// A name and its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attribute {
    pub name: String,
    pub value: String,
}

/// The distance to the zone of this name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    pub name: String,
    pub value: i64,
}

/// One resource in one zone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ZoneResource {
    /// The name by which pods ask for it.
    pub name: String,
    /// All that the zone has.
    #[schemars(schema_with = "quantity")]
    pub capacity: Quantity,
    /// The part that is for pods.
    #[schemars(schema_with = "quantity")]
    pub allocatable: Quantity,
    /// The part of that which no pod holds.
    #[schemars(schema_with = "quantity")]
    pub available: Quantity,
}

fn quantity(_: &mut SchemaGenerator) -> Schema {
    let number = r"(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))";
    json_schema!({
        "anyOf": [{"type": "integer"}, {"type": "string"}],
        "pattern": format!("^{number}(([KMGTPE]i)|[numkMGTPE]|([eE]{number}))?$"),
        "x-kubernetes-int-or-string": true,
    })
}
