//! Feature sets on the wire: their encoding, their digest, and the limits of a report.

use std::sync::Arc;

use prost::Message;

use super::v1;
use crate::features::{FeatureSet, Packed};

/// The limit on the encoded size of all sets and labels of one report.
pub const MAX_REPORT_BYTES: usize = 4 << 20;
/// The limit on the number of flags, attributes and instances in one report. This bounds the memory
/// that a decoded report takes, which the limit on its size alone does not.
pub const MAX_REPORT_ELEMENTS: usize = 100_000;
pub const MAX_REPORT_LABELS: usize = 1000;
pub const MAX_REPORT_SETS: usize = 256;
/// A report keeps only this many warnings, and only [`MAX_WARNING_BYTES`] of each warning or
/// reason.
pub const MAX_WARNINGS: usize = 50;
pub const MAX_WARNING_BYTES: usize = 512;

/// The SHA-256 of a set's encoding, by which worker and master refer to the set.
pub type Digest = [u8; 32];

pub fn digest(bytes: &[u8]) -> Digest {
    let mut digest = Digest::default();
    digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    digest
}

/// Encodes `set` as a [`v1::FeatureSet`]. The generated maps are ordered, so equal sets always have
/// the same bytes, and hence the same digest.
pub fn encode(set: &FeatureSet) -> Vec<u8> {
    v1::FeatureSet::from(set).encode_to_vec()
}

pub fn decode(encoded: &[u8]) -> Result<FeatureSet, prost::DecodeError> {
    v1::FeatureSet::decode(encoded).map(FeatureSet::from)
}

/// Counts the elements that [`decode`] would allocate, without allocating them.
pub fn count_elements(encoded: &[u8]) -> Result<usize, prost::DecodeError> {
    let Outline {
        flags,
        attributes,
        instances,
    } = Outline::decode(encoded)?;
    let mut count =
        flags.unwrap_or_default().elements.len() + attributes.unwrap_or_default().elements.len();
    if let Some(instances) = instances {
        count += instances.elements.len();
        // Counting inside the instances allocates for each one, so skip that if the count is
        // already over the limit.
        if count <= MAX_REPORT_ELEMENTS {
            let inner = InstancesOutline::decode(encoded)?
                .instances
                .unwrap_or_default();
            count += inner
                .elements
                .iter()
                .map(|one| one.elements.len())
                .sum::<usize>();
        }
    }
    Ok(count)
}

/// A `FeatureSet` whose elements decode to `()`, which takes no memory.
#[derive(Message)]
struct Outline {
    #[prost(message, tag = 1)]
    flags: Option<ElementCounter>,
    #[prost(message, tag = 2)]
    attributes: Option<ElementCounter>,
    #[prost(message, tag = 3)]
    instances: Option<ElementCounter>,
}

/// A `FeatureSet` of which only the instances are decoded, each to the number of its attributes.
#[derive(Message)]
struct InstancesOutline {
    #[prost(message, tag = 3)]
    instances: Option<InstanceCounters>,
}

#[derive(Message)]
struct InstanceCounters {
    #[prost(message, repeated, tag = 1)]
    elements: Vec<ElementCounter>,
}

/// A `Flags`, `Attributes` or `Instances` message whose elements are only counted.
#[derive(Message)]
struct ElementCounter {
    #[prost(message, repeated, tag = 1)]
    elements: Vec<()>,
}

impl From<&FeatureSet> for v1::FeatureSet {
    fn from(set: &FeatureSet) -> Self {
        let flag = |name: &str| (name.into(), v1::Flag {});
        let unpack = |packed: &Packed| v1::Attributes {
            elements: packed.unpack(),
        };
        Self {
            flags: set.flags.as_ref().map(|flags| v1::Flags {
                elements: flags.iter().map(flag).collect(),
            }),
            attributes: set.attributes.as_ref().map(unpack),
            instances: set.instances.as_ref().map(|all| v1::Instances {
                elements: all.iter().map(unpack).collect(),
            }),
        }
    }
}

impl From<v1::FeatureSet> for FeatureSet {
    fn from(set: v1::FeatureSet) -> Self {
        let pack = |map: &v1::Attributes| Packed::from(&map.elements);
        Self {
            flags: set
                .flags
                .map(|flags| Arc::new(flags.elements.keys().collect())),
            attributes: set.attributes.as_ref().map(pack),
            instances: (set.instances).map(|all| all.elements.iter().map(pack).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::Attributes;

    /// Workers and masters of different releases must agree on the digest of a set.
    #[test]
    fn the_digest_of_a_set_never_changes() {
        let mut encoded = Vec::new();
        for length in (0..140).chain([16_370, 16_384, 70_000]) {
            let text = "x".repeat(length);
            let pairs = Attributes::from([(text.clone(), "é".into()), ("k".into(), text.clone())]);
            let set = FeatureSet {
                flags: Some(Arc::new([&text, "f"].into_iter().collect())),
                attributes: Some((&pairs).into()),
                instances: Some(vec![Packed::default(), pairs.into()]),
            };
            encoded.extend(encode(&set));
        }
        assert_eq!(
            data_encoding::HEXLOWER.encode(&digest(&encoded)),
            "42b3223ec2ff89028f5e09f53a10b576d2000764eb6cc474e033243fe1ff1d56"
        );
    }

    #[test]
    fn an_empty_kind_stays_apart_from_a_missing_one() {
        for set in [
            FeatureSet::default(),
            FeatureSet::of_instances(Vec::new()),
            FeatureSet::of_attributes(Attributes::new()),
        ] {
            assert_eq!(decode(&encode(&set)), Ok(set));
        }
    }

    #[test]
    fn elements_of_every_kind_are_counted() {
        let pairs = Attributes::from([("a".into(), "1".into()), (String::new(), String::new())]);
        let set = FeatureSet {
            flags: Some(Arc::new(["x"].into_iter().collect())),
            attributes: Some((&pairs).into()),
            instances: Some(vec![pairs.into(), Packed::default()]),
        };
        assert_eq!(count_elements(&encode(&set)), Ok(1 + 2 + 2 + 2));
        assert_eq!(decode(&encode(&set)), Ok(set));
    }
}
