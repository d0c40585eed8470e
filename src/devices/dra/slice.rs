//! The ResourceSlice that a node should have, and the next write that leads there. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use xxhash_rust::xxh64::xxh64;

use crate::{api::v1::SliceDifference, text::some_of};

/// The most devices in a slice. Sixteen GPUs have 112 MIG devices, so one slice is enough.
pub const MAX_DEVICES: usize = 128;
/// The most of a node's name that goes into its slice's, which may have 253 bytes.
const MAX_NODE_BYTES: usize = 160;

/// By name.
pub type Slices = BTreeMap<String, ResourceSlice>;

pub struct DesiredSlice<'a> {
    pub driver: &'a str,
    pub node: &'a str,
    /// Empty while it is not known. The slice then keeps the owner that it has.
    pub node_uid: &'a str,
    /// With none, there should be no slice.
    pub devices: &'a [Device],
}

#[derive(Debug, PartialEq)]
pub enum SliceWrite {
    Create(ResourceSlice),
    Replace(ResourceSlice),
    Delete(String),
}

impl DesiredSlice<'_> {
    /// `present` are the driver's slices on this node. Ours is written first, with a generation
    /// that outranks those that another driver has left, which are deleted next.
    pub fn next_write(&self, present: &Slices) -> Option<SliceWrite> {
        let name = self.name();
        if self.devices.is_empty() {
            return present.keys().next().cloned().map(SliceWrite::Delete);
        }
        let newest = present.values().map(|it| it.spec.pool.generation).max();
        let next = newest.unwrap_or_default().saturating_add(1);
        let Some(own) = present.get(&name) else {
            let metadata = ObjectMeta {
                name: Some(name),
                ..ObjectMeta::default()
            };
            return Some(SliceWrite::Create(self.object(metadata, next)));
        };
        if self.object(own.metadata.clone(), own.spec.pool.generation) != *own {
            return Some(SliceWrite::Replace(self.object(own.metadata.clone(), next)));
        }
        present
            .keys()
            .find(|it| **it != name)
            .cloned()
            .map(SliceWrite::Delete)
    }

    /// It is the same for every worker of the node, so that two cannot each make a slice.
    fn name(&self) -> String {
        let start =
            self.node[..self.node.floor_char_boundary(MAX_NODE_BYTES)].trim_end_matches(['.', '-']);
        let hash = xxh64(self.node.as_bytes(), 0) >> 32;
        format!("{start}-{}-{hash:08x}", self.driver)
    }

    fn object(&self, mut metadata: ObjectMeta, generation: i64) -> ResourceSlice {
        if !self.node_uid.is_empty() {
            metadata.owner_references = Some(vec![OwnerReference {
                api_version: "v1".into(),
                kind: "Node".into(),
                name: self.node.into(),
                uid: self.node_uid.into(),
                controller: Some(true),
                block_owner_deletion: None,
            }]);
        }
        let spec = ResourceSliceSpec {
            driver: self.driver.into(),
            node_name: Some(self.node.into()),
            pool: ResourcePool {
                name: self.node.into(),
                generation,
                resource_slice_count: 1,
            },
            devices: Some(self.devices.to_vec()),
            ..ResourceSliceSpec::default()
        };
        ResourceSlice { metadata, spec }
    }
}

/// The devices that the scheduler sees: those of the newest generation.
pub fn devices_in(slices: &Slices) -> Vec<Device> {
    let newest = slices.values().map(|it| it.spec.pool.generation).max();
    let current = slices
        .values()
        .filter(|it| Some(it.spec.pool.generation) == newest);
    current
        .flat_map(|it| it.spec.devices.clone().unwrap_or_default())
        .collect()
}

/// How `ours` differ from the `present` devices, for a shadow. An attribute that only ours have breaks
/// no claim, and is no difference.
pub fn differences(present: &[Device], ours: &[Device]) -> Vec<SliceDifference> {
    let [present, ours] = [present, ours].map(|devices| -> BTreeMap<_, _> {
        devices
            .iter()
            .map(|it| (it.name.clone(), fields(it)))
            .collect()
    });
    let difference = |name: &String| {
        let describe = |this: Option<&BTreeSet<String>>, other| match (this, other) {
            (None, _) => String::new(),
            (Some(_), None) => "offered".into(),
            (Some(this), Some(other)) => {
                let own: Vec<_> = this.difference(other).collect();
                if own.is_empty() {
                    "offered".into()
                } else {
                    format!("offered with {}", some_of(own.iter()))
                }
            }
        };
        let (before, after) = (present.get(name), ours.get(name));
        let is_kept = before
            .zip(after)
            .is_some_and(|(before, after)| before.is_subset(after));
        (!is_kept).then(|| SliceDifference {
            device: name.clone(),
            before: describe(before, after),
            after: describe(after, before),
        })
    };
    let names: BTreeSet<_> = present.keys().chain(ours.keys()).collect();
    names.into_iter().filter_map(difference).collect()
}

/// Each attribute and capacity, as `name=value`.
fn fields(device: &Device) -> BTreeSet<String> {
    let attributes = device.attributes.iter().flatten().map(|(name, it)| {
        let other = it
            .int
            .map(|it| it.to_string())
            .or(it.bool.map(|it| it.to_string()));
        let value = it.string.clone().or(it.version.clone()).or(other);
        format!("{name}={}", value.unwrap_or_default())
    });
    let capacities = device
        .capacity
        .iter()
        .flatten()
        .map(|(name, it)| format!("{name}={}", it.value.0));
    attributes.chain(capacities).collect()
}
