//! Taints, as rules ask for them and as Nodes have them.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A taint, as in a Node's spec.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    /// The key, with its namespace.
    pub key: String,
    /// The value, if any.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub effect: String,
    /// When the taint was added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    pub time_added: Option<String>,
}

impl Taint {
    /// `key:Effect`. A Node has at most one taint of each.
    pub fn identity(&self) -> String {
        format!("{}:{}", self.key, self.effect)
    }

    /// Splits an [identity](Self::identity) into the taint's key and its effect, if that is valid.
    pub fn split_identity(identity: &str) -> (&str, Option<TaintEffect>) {
        match identity.rsplit_once(':') {
            Some((key, effect)) => (key, TaintEffect::from_name(effect)),
            None => (identity, None),
        }
    }

    /// The effect, if it is valid. The field is a string so that a misspelt effect does not stop a
    /// whole object from decoding.
    pub fn known_effect(&self) -> Option<TaintEffect> {
        TaintEffect::from_name(&self.effect)
    }
}

/// `key=value:Effect`, or `key:Effect`.
impl fmt::Display for Taint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(
            formatter,
            "{}{equals}{}:{}",
            self.key, self.value, self.effect
        )
    }
}

/// What a taint does to the pods that do not tolerate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl TaintEffect {
    /// The effect's name in the Kubernetes API.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }

    fn from_name(name: &str) -> Option<Self> {
        let all = [Self::NoSchedule, Self::PreferNoSchedule, Self::NoExecute];
        all.into_iter().find(|effect| effect.name() == name)
    }
}
