//! The few fields of a Node that we use. A whole Node, with its images and `managedFields`, is
//! several times as large.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::shared_map::SharedMap;
use crate::{
    api::nfd::Taint,
    rules::filter::{ItemKeys, ItemKind},
};

/// How the end of a condition's message begins, whichever installation has written it.
pub(super) const SIGNATURE: &str = " (nodemark";

/// One condition, without its heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeCondition {
    pub kind: String,
    /// `True`, `False` or `Unknown`.
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Option<String>,
}

impl NodeCondition {
    /// Whether some installation of nodemark has written it.
    pub fn is_signed(&self) -> bool {
        self.message.ends_with(')') && self.message.contains(SIGNATURE)
    }
}

/// The cached part of a Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeView {
    pub uid: String,
    /// Its `resourceVersion`.
    pub version: String,
    pub created: Option<Timestamp>,
    /// The boot ID that the kubelet last reported.
    pub boot_id: Option<String>,
    pub labels: SharedMap,
    pub annotations: SharedMap,
    pub taints: Vec<Taint>,
    pub capacity: SharedMap,
    /// The allocatable amounts of extended resources only.
    pub allocatable: SharedMap,
    /// Only those that [`NodeCondition::is_signed`].
    pub conditions: Vec<NodeCondition>,
    /// When NFD's master last wrote a field that it still manages, according to `managedFields`.
    pub nfd_wrote_at: Option<Timestamp>,
    /// The other field managers of its metadata and spec, each with the time of its last write.
    pub other_writers: Vec<(String, Timestamp)>,
    /// Items that were ours until someone edited them out of a tracking annotation. They are
    /// tracked again if they are still desired, and are not removed otherwise.
    pub disowned: ItemKeys,
}

impl NodeView {
    /// The value of one item. A taint's `key` is `key:Effect`.
    pub fn value(&self, kind: ItemKind, key: &str) -> Option<&str> {
        self.value_near(kind, key, &mut 0)
    }

    /// Like [`Self::value`], but faster for many keys in sorted order. `next` must start at 0.
    pub(super) fn value_near(&self, kind: ItemKind, key: &str, next: &mut usize) -> Option<&str> {
        let value = match kind {
            ItemKind::Label => self.labels.get_near(key, next),
            ItemKind::Annotation => self.annotations.get_near(key, next),
            ItemKind::Resource => self.capacity.get_near(key, next),
            ItemKind::Taint => self
                .taints
                .iter()
                .find(|taint| taint.identity() == key)
                .map(|taint| &taint.value),
        };
        value.map(String::as_str)
    }

    /// The keys of all items of one kind on the Node, whoever set them.
    pub fn keys(&self, kind: ItemKind) -> Vec<String> {
        match kind {
            ItemKind::Label => self.labels.keys().cloned().collect(),
            ItemKind::Annotation => self.annotations.keys().cloned().collect(),
            ItemKind::Resource => self.capacity.keys().cloned().collect(),
            ItemKind::Taint => self.taints.iter().map(Taint::identity).collect(),
        }
    }

    /// The keys of one kind whose values are not the same in `other`.
    pub fn keys_that_differ(&self, other: &Self, kind: ItemKind) -> BTreeSet<String> {
        let (ours, theirs) = match kind {
            ItemKind::Label => (&self.labels, &other.labels),
            ItemKind::Annotation => (&self.annotations, &other.annotations),
            ItemKind::Resource => (&self.capacity, &other.capacity),
            ItemKind::Taint => {
                let keys = [self, other].into_iter().flat_map(|it| it.keys(kind));
                let differs = |key: &String| self.value(kind, key) != other.value(kind, key);
                return keys.filter(differs).collect();
            }
        };
        ours.keys_that_differ(theirs).cloned().collect()
    }

    /// Whether this is an earlier state of the same Node. Resource versions of one kind of object
    /// are increasing integers. If either is not an integer, the order is unknown and this returns
    /// false.
    pub fn is_older_than(&self, other: &Self) -> bool {
        let versions = (self.version.parse::<u128>(), other.version.parse::<u128>());
        self.uid == other.uid && matches!(versions, (Ok(ours), Ok(theirs)) if ours < theirs)
    }

    /// Whether the two differ in more than the version, which is all that a kubelet's heartbeat
    /// changes, and the conditions, which are written apart.
    pub fn differs_from(&self, other: &Self) -> bool {
        self.uid != other.uid
            || self.boot_id != other.boot_id
            || self.labels != other.labels
            || self.annotations != other.annotations
            || self.taints != other.taints
            || self.capacity != other.capacity
            || self.allocatable != other.allocatable
    }
}
