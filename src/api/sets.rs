//! Feature sets on the wire: their encoding, their digest, and the limits of a report.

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

/// The bytes of its [`v1::FeatureSet`], without making one: that would copy thousands of strings for
/// every report.
pub fn encode(set: &FeatureSet) -> Vec<u8> {
    let mut out = Vec::new();
    if let Some(flags) = &set.flags {
        field(&mut out, 1, |out| {
            for flag in flags {
                entry(out, flag, "");
            }
        });
    }
    if let Some(attributes) = &set.attributes {
        field(&mut out, 2, |out| entries(out, attributes));
    }
    if let Some(instances) = &set.instances {
        field(&mut out, 3, |out| {
            for instance in instances {
                field(out, 1, |out| entries(out, instance));
            }
        });
    }
    out
}

fn entries(out: &mut Vec<u8>, attributes: &Packed) {
    for (key, value) in attributes.iter() {
        entry(out, key, value);
    }
}

/// An entry of a map that is field 1. What is empty is left out.
fn entry(out: &mut Vec<u8>, key: &str, value: &str) {
    field(out, 1, |out| {
        for (number, text) in [(1, key), (2, value)] {
            if !text.is_empty() {
                field(out, number, |out| out.extend_from_slice(text.as_bytes()));
            }
        }
    });
}

/// A length-delimited field. Its length is filled in afterwards, and nearly always takes one byte.
fn field(out: &mut Vec<u8>, number: u8, write: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[number << 3 | 2, 0]);
    let start = out.len();
    write(out);
    let length = out.len() - start;
    if let Ok(short @ ..0x80) = u8::try_from(length) {
        out[start - 1] = short;
    } else {
        let mut long = Vec::new();
        // A `Vec` never lacks room.
        let _ = prost::encode_length_delimiter(length, &mut long);
        out.splice(start - 1..start, long);
    }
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
    flags: Option<Tally>,
    #[prost(message, tag = 2)]
    attributes: Option<Tally>,
    #[prost(message, tag = 3)]
    instances: Option<Tally>,
}

/// A `FeatureSet` of which only the instances are decoded, each to the number of its attributes.
#[derive(Message)]
struct InstancesOutline {
    #[prost(message, tag = 3)]
    instances: Option<Tallies>,
}

#[derive(Message)]
struct Tallies {
    #[prost(message, repeated, tag = 1)]
    elements: Vec<Tally>,
}

/// A `Flags`, `Attributes` or `Instances` message whose elements are only counted.
#[derive(Message)]
struct Tally {
    #[prost(message, repeated, tag = 1)]
    elements: Vec<()>,
}

impl From<&FeatureSet> for v1::FeatureSet {
    fn from(set: &FeatureSet) -> Self {
        let FeatureSet {
            flags,
            attributes,
            instances,
        } = set.clone();
        let wrap = |packed: Packed| v1::Attributes {
            elements: packed.unpack(),
        };
        Self {
            flags: flags.map(|flags| v1::Flags {
                elements: flags.into_iter().map(|flag| (flag, v1::Flag {})).collect(),
            }),
            attributes: attributes.map(wrap),
            instances: instances.map(|all| v1::Instances {
                elements: all.into_iter().map(wrap).collect(),
            }),
        }
    }
}

impl From<v1::FeatureSet> for FeatureSet {
    fn from(set: v1::FeatureSet) -> Self {
        let pack = |map: &v1::Attributes| Packed::from(&map.elements);
        Self {
            flags: set.flags.map(|flags| flags.elements.into_keys().collect()),
            attributes: set.attributes.as_ref().map(pack),
            instances: (set.instances).map(|all| all.elements.iter().map(pack).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::Attributes;

    #[test]
    fn sets_are_encoded_as_the_generated_code_would() {
        for length in (0..140).chain([16_370, 16_384, 70_000]) {
            let text = "x".repeat(length);
            let pairs = Attributes::from([(text.clone(), "é".into()), ("k".into(), text.clone())]);
            let set = FeatureSet {
                flags: Some([text, "f".into()].into()),
                attributes: Some((&pairs).into()),
                instances: Some(vec![Packed::default(), pairs.into()]),
            };
            let generated = v1::FeatureSet::from(&set).encode_to_vec();
            assert!(encode(&set) == generated, "{length}");
        }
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
            flags: Some(["x".into()].into()),
            attributes: Some((&pairs).into()),
            instances: Some(vec![pairs.into(), Packed::default()]),
        };
        assert_eq!(count_elements(&encode(&set)), Ok(1 + 2 + 2 + 2));
        assert_eq!(decode(&encode(&set)), Ok(set));
    }
}
