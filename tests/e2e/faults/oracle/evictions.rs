//! The DaemonSets, and the mistakes that would evict pods from a pool of nodes. Each mistake is a
//! valid input, so nodemark must apply it, but to no more than 10% of the pool (promise 9).

use serde_json::{Value, json};

use super::Items;
use crate::support::{Object, feature, yaml};

/// What the right rules give each node of the pool.
pub const POOL_ITEMS: [(&str, &str); 4] = [
    ("label example.com/pool", "a"),
    ("label example.com/pool-owner", "ops"),
    ("label example.com/tier", "fast"),
    ("label example.com/tier-note", "first"),
];

pub fn is_in_pool(node: usize) -> bool {
    node.is_multiple_of(3)
}

pub fn pool(nodes: usize) -> impl Iterator<Item = usize> {
    (0..nodes).filter(|&node| is_in_pool(node))
}

/// They select the pool by `nodeSelector` and by affinity, and all nodes by their GPU.
pub fn daemon_sets() -> [Value; 3] {
    let affinity = "
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [matchExpressions: [{key: example.com/tier, operator: In, values: [fast]}]]
";
    let gpu = json!({"example.com/gpu": "nvidia", feature("pci-10de.present"): "true"});
    [
        ("pool", json!({"nodeSelector": {"example.com/pool": "a"}})),
        ("tier", yaml(affinity)),
        ("gpu", json!({"nodeSelector": gpu})),
    ]
    .map(|(name, mut pod)| {
        pod["containers"] = json!([{"name": name, "image": name}]);
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
        let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
        json!({"metadata": {"name": name}, "spec": spec})
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mistake {
    /// The rule whose label a DaemonSet selects is deleted.
    RuleDeleted,
    /// Such a label gets another value.
    ValueMisspelt,
    /// A new rule sets a `NoExecute` taint.
    TaintAdded,
}

/// An item gets this value, or with `None` is removed.
#[derive(Clone, Copy)]
pub struct Change {
    pub key: &'static str,
    pub value: Option<&'static str>,
}

impl Change {
    pub fn is_in(self, items: &Items) -> bool {
        // A taint's value is followed by the time at which it was added.
        let value = items.get(self.key).and_then(|it| it.split(' ').next());
        value == self.value
    }
}

impl Mistake {
    pub const ALL: [Self; 3] = [Self::RuleDeleted, Self::ValueMisspelt, Self::TaintAdded];

    pub fn right_rules(self) -> Option<Object> {
        self.rules(match self {
            Self::RuleDeleted => "labels: {example.com/pool: a, example.com/pool-owner: ops}",
            Self::ValueMisspelt => "labels: {example.com/tier: fast, example.com/tier-note: first}",
            Self::TaintAdded => return None,
        })
    }

    pub fn wrong_rules(self) -> Option<Object> {
        self.rules(match self {
            Self::RuleDeleted => return None,
            Self::ValueMisspelt => "labels: {example.com/tier: fsat, example.com/tier-note: next}",
            Self::TaintAdded => {
                r#"labels: {example.com/draining: "true"},
                   taints: [{key: example.com/drain, value: now, effect: NoExecute}]"#
            }
        })
    }

    /// What the mistake does to a node of the pool that evicts its pods.
    pub fn evicting_change(self) -> Change {
        let (key, value) = match self {
            Self::RuleDeleted => ("label example.com/pool", None),
            Self::ValueMisspelt => ("label example.com/tier", Some("fsat")),
            Self::TaintAdded => ("taint example.com/drain:NoExecute", Some("now")),
        };
        Change { key, value }
    }

    /// What it does to a label that nothing selects. This may reach the whole pool.
    pub fn harmless_change(self) -> Change {
        let (key, value) = match self {
            Self::RuleDeleted => ("label example.com/pool-owner", None),
            Self::ValueMisspelt => ("label example.com/tier-note", Some("next")),
            Self::TaintAdded => ("label example.com/draining", Some("true")),
        };
        Change { key, value }
    }

    pub fn changes(self) -> [Change; 2] {
        [self.evicting_change(), self.harmless_change()]
    }

    #[expect(clippy::unnecessary_wraps, reason = "both callers return an Option")]
    fn rules(self, outputs: &str) -> Option<Object> {
        let name = match self {
            Self::RuleDeleted => "pool",
            Self::ValueMisspelt => "tier",
            Self::TaintAdded => "drain",
        };
        let is_in_pool = "{feature: local.label, matchExpressions: {pool: {op: Exists}}}";
        let rules = format!("[{{name: {name}, matchFeatures: [{is_in_pool}], {outputs}}}]");
        Some(Object::rules(name, &rules))
    }
}
