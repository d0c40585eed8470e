//! Builds the NodeFeatures that keep a node's labels while NFD takes over, and works out what the
//! node would lose without them. Pure.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;

use crate::{
    api::{
        nfd::{HAND_BACK_LABEL, NODE_NAME_LABEL, NodeFeature, NodeFeatureSpec},
        v1,
    },
    features::{FeatureSet, Features, GPU_FEATURE_SET, Packed, names},
    rules::{
        RuleSet,
        desired::{self, Contribution},
        filter::{ItemKind, Policy},
    },
};

/// What a NodeFeature is for in a hand-back: the value of its [`HAND_BACK_LABEL`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HandBackRole {
    /// See [`bridge`].
    Bridge,
    /// See [`stand_in`].
    StandIn,
}

impl HandBackRole {
    /// Returns `None` if `object` is not from a hand-back. An unknown value counts as a bridge.
    pub fn of(object: &impl ResourceExt) -> Option<Self> {
        let value = object.labels().get(HAND_BACK_LABEL)?;
        Some(if value == Self::StandIn.label_value() {
            Self::StandIn
        } else {
            Self::Bridge
        })
    }

    fn label_value(self) -> &'static str {
        match self {
            Self::Bridge => "bridge",
            Self::StandIn => "stand-in",
        }
    }
}

/// Builds the bridge, which holds the node's labels and the GPU set, the one set that NFD's worker
/// never publishes. NFD merges objects in the order of their names. This name sorts first, so NFD's
/// worker and GFD override it.
pub fn bridge(name: &str, node: &v1::NodeDetail) -> NodeFeature {
    object(
        &format!("0-nodemark-{name}"),
        HandBackRole::Bridge,
        name,
        node,
    )
}

/// Builds the stand-in, which holds our worker's other features so that rules go on matching. It
/// has the name that NFD's worker gives its own object, so that worker replaces it in one write. If
/// both objects existed, rules would see every device twice.
pub fn stand_in(name: &str, node: &v1::NodeDetail) -> NodeFeature {
    object(name, HandBackRole::StandIn, name, node)
}

fn object(name: &str, role: HandBackRole, node_name: &str, node: &v1::NodeDetail) -> NodeFeature {
    let features: Features = (node.features.iter())
        .filter(|(set, _)| (*set == GPU_FEATURE_SET) == (role == HandBackRole::Bridge))
        .map(|(set, found)| (set.clone(), FeatureSet::from(found.clone()).into()))
        .collect();
    let spec = NodeFeatureSpec {
        features: (&features).into(),
        // Under denyNodeFeatureLabels, NFD takes labels from the stand-in alone.
        labels: node.labels.clone(),
    };
    let mut object = NodeFeature::new(name, spec);
    object.metadata.labels = Some(BTreeMap::from([
        (NODE_NAME_LABEL.into(), node_name.into()),
        (HAND_BACK_LABEL.into(), role.label_value().into()),
    ]));
    object
}

/// Returns the keys that a node with these `objects` would lose if its bridge and stand-in were
/// deleted.
pub fn lost_without_hand_back(
    mut objects: Vec<NodeFeature>,
    rules: &[RuleSet],
) -> BTreeSet<(ItemKind, String)> {
    let is_ours = |object: &NodeFeature| HandBackRole::of(object).is_some();
    // The objects are sorted as NFD sorts them, with those of its own namespace first. That is
    // taken to be the namespace of the hand-back's objects.
    let nfd_namespace = objects.iter().find(|it| is_ours(it));
    let nfd_namespace = nfd_namespace.and_then(ResourceExt::namespace);
    objects.sort_by_cached_key(|it| {
        (
            it.namespace() != nfd_namespace,
            it.name_any(),
            it.namespace(),
        )
    });
    let before = desired_keys(&objects, rules);
    objects.retain(|object| !is_ours(object));
    &before - &desired_keys(&objects, rules)
}

/// Returns the keys that NFD's master would give a node with these `objects`.
fn desired_keys(objects: &[NodeFeature], rules: &[RuleSet]) -> BTreeSet<(ItemKind, String)> {
    let reports: Vec<(Features, Packed)> = (objects.iter().map(|object| &object.spec))
        .map(|spec| (spec.features.clone().into(), (&spec.labels).into()))
        .collect();
    let contributions: Vec<_> = (reports.iter())
        .map(|(features, labels)| Contribution::new(features, Some(labels)))
        .collect();
    // NFD's config is not known here, and may allow any namespace.
    let keys = objects.iter().flat_map(|object| object.spec.labels.keys());
    let namespaces: BTreeSet<_> = keys.filter_map(|key| names::split(key).0).collect();
    let policy = Policy {
        extra_label_namespaces: namespaces.into_iter().map(Into::into).collect(),
        ..Policy::default()
    };
    let desired = desired::compute(&contributions, rules, &policy, desired::NOTHING_PRESENT);
    let labels = desired.labels.into_keys().map(|key| (ItemKind::Label, key));
    let annotations = (desired.annotations.into_keys()).map(|key| (ItemKind::Annotation, key));
    let resources = (desired.resources.into_keys()).map(|key| (ItemKind::Resource, key));
    let taints = desired
        .taints
        .into_iter()
        .map(|it| (ItemKind::Taint, it.key));
    let all = labels.chain(annotations).chain(resources).chain(taints);
    all.collect()
}
