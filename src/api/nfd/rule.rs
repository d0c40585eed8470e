//! Rules as users write them.
//!
//! Nothing is checked while decoding, not even `op`: a mistake must cost one rule, not the object.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::taint::Taint;
use crate::features::Attributes;

/// What `op` may be.
pub const OPERATORS: [&str; 13] = [
    "In",
    "NotIn",
    "InRegexp",
    "Exists",
    "DoesNotExist",
    "Gt",
    "Ge",
    "Lt",
    "Le",
    "GtLt",
    "GeLe",
    "IsTrue",
    "IsFalse",
];

/// A condition on a node's features, and what the node gets if it holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    /// Names the rule in errors.
    pub name: String,
    /// Labels to set. A value `@domain.feature.element` stands for that attribute's value.
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    pub labels: Attributes,
    /// A Go template over what matched, which prints more labels: one `key=value` a line.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub labels_template: String,
    /// Annotations to set.
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    pub annotations: Attributes,
    /// Values that are not put on the Node. Later rules find them in the set `rule.matched`.
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    pub vars: Attributes,
    /// A Go template over what matched, which prints more vars: one `key=value` a line.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub vars_template: String,
    /// Taints to set, if the master has taints enabled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
    /// Extended resources to advertise. A value is a quantity or `@domain.feature.element`.
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    pub extended_resources: Attributes,
    /// Terms that must all hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_features: Vec<Term>,
    /// Alternatives, of which at least one must hold too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_any: Vec<Alternative>,
}

/// A condition on a node's features that puts the node in the group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupRule {
    /// Names the rule in errors.
    pub name: String,
    /// Values that the group's later rules find in the set `rule.matched`.
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    pub vars: Attributes,
    /// A Go template over what matched, which prints more vars: one `key=value` a line.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub vars_template: String,
    /// Terms that must all hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_features: Vec<Term>,
    /// Alternatives, of which at least one must hold too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_any: Vec<Alternative>,
}

impl From<GroupRule> for Rule {
    fn from(rule: GroupRule) -> Self {
        Self {
            name: rule.name,
            vars: rule.vars,
            vars_template: rule.vars_template,
            match_features: rule.match_features,
            match_any: rule.match_any,
            ..Self::default()
        }
    }
}

/// One way to match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Alternative {
    /// Terms that must all hold.
    pub match_features: Vec<Term>,
}

/// A condition on one feature set. It is false on a node that lacks the set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Term {
    /// The name of the set, such as `pci.device`.
    pub feature: String,
    /// Tests by element name, which must all hold: in a list of devices, for one and the same device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub match_expressions: Option<BTreeMap<String, Expression>>,
    /// A test that the name of at least one element must pass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub match_name: Option<Expression>,
}

/// A test of one element.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Expression {
    /// The operator.
    #[schemars(extend("enum" = OPERATORS))]
    pub op: String,
    /// The operands: one or more for `In`, `NotIn` and `InRegexp`; one for `Gt`, `Ge`, `Lt` and `Le`; two for `GtLt` and `GeLe`; none for the rest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub value: Vec<String>,
    /// Set to `version` to compare versions instead of integers.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub r#type: String,
}
