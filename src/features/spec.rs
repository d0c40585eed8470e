//! Features in the shape of a NodeFeature's `spec.features`, which is also how they are printed.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Attributes, FeatureSet, Features, Packed, SetState};

/// Feature sets by kind, then by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FeaturesSpec {
    /// Sets of names that have no value.
    #[serde(default)]
    #[expect(clippy::zero_sized_map_values, reason = "flags are written as a map")]
    pub flags: BTreeMap<String, Elements<BTreeMap<String, Flag>>>,
    /// Sets of names with a value each.
    #[serde(default)]
    pub attributes: BTreeMap<String, Elements<Attributes>>,
    /// Lists of things, such as devices, that each have attributes.
    #[serde(default)]
    pub instances: BTreeMap<String, Elements<Vec<Instance>>>,
}

/// One set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Elements<T> {
    /// What the set holds.
    pub elements: T,
}

/// A flag has no value: write `{}`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Flag {}

/// One thing in a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Instance {
    /// Its attributes, by name.
    pub attributes: Attributes,
}

impl From<&Features> for FeaturesSpec {
    /// A spec cannot express that a set is absent or unknown, so such sets are left out.
    fn from(features: &Features) -> Self {
        let mut spec = Self::default();
        for (name, state) in features.iter() {
            let SetState::Found(set) = state else {
                continue;
            };
            let FeatureSet {
                flags,
                attributes,
                instances,
            } = FeatureSet::clone(set);
            if let Some(flags) = flags {
                let elements = flags.iter().map(|flag| (flag.into(), Flag {})).collect();
                spec.flags.insert(name.into(), Elements { elements });
            }
            if let Some(attributes) = attributes {
                let elements = attributes.unpack();
                spec.attributes.insert(name.into(), Elements { elements });
            }
            if let Some(instances) = instances {
                let elements = instances
                    .iter()
                    .map(Packed::unpack)
                    .map(|attributes| Instance { attributes })
                    .collect();
                spec.instances.insert(name.into(), Elements { elements });
            }
        }
        spec
    }
}

impl From<FeaturesSpec> for Features {
    fn from(spec: FeaturesSpec) -> Self {
        let mut sets = BTreeMap::<String, FeatureSet>::new();
        for (name, set) in spec.flags {
            sets.entry(name).or_default().flags =
                Some(std::sync::Arc::new(set.elements.keys().collect()));
        }
        for (name, set) in spec.attributes {
            sets.entry(name).or_default().attributes = Some(set.elements.into());
        }
        for (name, set) in spec.instances {
            let instances = set.elements.into_iter().map(|it| it.attributes.into());
            sets.entry(name).or_default().instances = Some(instances.collect());
        }
        sets.into_iter()
            .map(|(name, set)| (name, set.into()))
            .collect()
    }
}
