//! The custom resources of `nfd.k8s-sigs.io/v1alpha1`.
//!
//! Their schemas are Node Feature Discovery's, so either program's CRDs can be the ones installed.
//! Doc comments on these types are what `kubectl explain` prints.

mod rule;
mod taint;
#[cfg(test)]
mod tests;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use rule::{Alternative, Expression, GroupRule, OPERATORS, Rule, Term};
pub use taint::{Taint, TaintEffect};

use crate::features::{Attributes, FeaturesSpec};

/// The label by which a NodeFeature names its node.
pub const NODE_NAME_LABEL: &str = "nfd.node.kubernetes.io/node-name";
/// NFD's worker puts this on the NodeFeature that it publishes.
pub const WORKER_VERSION_ANNOTATION: &str = "nfd.node.kubernetes.io/worker.version";
/// GFD's NodeFeature is named this, and then its node.
pub const GFD_PREFIX: &str = "nvidia-features-for-";
/// Marks a NodeFeature that `admin hand-back` has written for NFD's master. Our master ignores it.
pub const HAND_BACK_LABEL: &str = "nodemark.io/hand-back";

/// What to add to the node.
#[derive(
    CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema,
)]
#[kube(
    group = "nfd.k8s-sigs.io",
    version = "v1alpha1",
    kind = "NodeFeature",
    namespaced,
    derive = "PartialEq",
    doc = "Features and labels for the node that this object's label nfd.node.kubernetes.io/node-name names."
)]
pub struct NodeFeatureSpec {
    /// Features for rules to match.
    #[serde(default)]
    pub features: FeaturesSpec,
    /// Labels to put on the Node.
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    pub labels: Attributes,
}

/// The rules.
#[derive(
    CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema,
)]
#[kube(
    group = "nfd.k8s-sigs.io",
    version = "v1alpha1",
    kind = "NodeFeatureRule",
    shortname = "nfr",
    derive = "PartialEq",
    doc = "Rules that turn each node's features into labels, annotations, taints and extended resources."
)]
pub struct NodeFeatureRuleSpec {
    /// Rules run in this order, and objects in the order of their names. Later output wins.
    pub rules: Vec<Rule>,
}

/// Which nodes belong to the group.
#[derive(
    CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema,
)]
#[kube(
    group = "nfd.k8s-sigs.io",
    version = "v1alpha1",
    kind = "NodeFeatureGroup",
    shortname = "nfg",
    namespaced,
    status = "NodeFeatureGroupStatus",
    derive = "PartialEq",
    doc = "A list of the nodes whose features match, kept up to date in the status."
)]
#[serde(rename_all = "camelCase")]
pub struct NodeFeatureGroupSpec {
    /// A node belongs if any one of these matches.
    pub feature_group_rules: Vec<GroupRule>,
}

/// The group as last computed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeFeatureGroupStatus {
    /// The nodes that belong.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub nodes: Vec<GroupNode>,
}

/// One member of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GroupNode {
    /// The name of the Node.
    pub name: String,
}
