//! A compact string map. A master holds several sets for each node, and as `BTreeMap`s they would take
//! four times the memory.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    Attributes,
    name_set::{NameSet, StringList},
};

/// An immutable, compact equivalent of [`Attributes`].
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Packed {
    /// Maps that differ only in their values, as those of a node's devices do, can share these.
    pub(super) names: Arc<NameSet>,
    /// In the order of the names.
    values: StringList,
}

impl Packed {
    /// A shared empty map.
    pub fn none() -> &'static Self {
        static NONE: std::sync::LazyLock<Packed> = std::sync::LazyLock::new(Packed::default);
        &NONE
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    /// With its names, even if they are shared.
    pub fn heap_bytes(&self) -> usize {
        self.names.heap_bytes() + self.values.heap_bytes()
    }

    pub fn names(&self) -> &NameSet {
        &self.names
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        Some(self.values.at(self.names.position(name)?))
    }

    /// Whether `name` has `value`.
    pub fn has(&self, name: &str, value: &str) -> bool {
        self.get(name) == Some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        self.names.iter().zip(self.values.iter())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.names.iter()
    }

    pub fn unpack(&self) -> Attributes {
        let owned = |(name, value): (&str, &str)| (name.into(), value.into());
        self.iter().map(owned).collect()
    }

    /// Merges the two maps. Where both have a name, the value from `later` is kept.
    #[must_use]
    pub fn and(&self, later: &Self) -> Self {
        let mut all: Vec<_> = later.iter().chain(self.iter()).collect();
        // The sort is stable, so `dedup_by_key` keeps the entry from `later`.
        all.sort_by_key(|&(name, _)| name);
        all.dedup_by_key(|&mut (name, _)| name);
        Self::of_sorted(all.iter().copied())
    }

    fn of_sorted<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> Self {
        Self {
            names: Arc::new(NameSet::of_sorted(pairs.clone().map(|(name, _)| name))),
            values: StringList::new(pairs.map(|(_, value)| value)),
        }
    }
}

impl From<&Attributes> for Packed {
    fn from(map: &Attributes) -> Self {
        Self::of_sorted(map.iter().map(|(name, value)| (&**name, &**value)))
    }
}

impl From<Attributes> for Packed {
    fn from(map: Attributes) -> Self {
        Self::from(&map)
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Packed {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Attributes::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_merges_and_is_written_as_a_map_is() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut word = || -> String {
            let letters = (0..rng.usize(..3)).map(|_| rng.choice(['a', 'b', 'é', '\0']).unwrap());
            letters.collect()
        };
        for size in (0..12).cycle().take(300) {
            let [mut map, later] =
                [(); 2].map(|()| (0..size).map(|_| (word(), word())).collect::<Attributes>());
            let packed = Packed::from(&map);
            assert_eq!(packed.unpack(), map);
            assert_eq!(serde_json::json!(packed), serde_json::json!(map));
            for name in later.keys().chain(map.keys()) {
                assert_eq!(packed.get(name), map.get(name).map(String::as_str));
            }
            let both = packed.and(&Packed::from(&later));
            map.extend(later);
            assert_eq!(both, Packed::from(map));
        }
    }
}
