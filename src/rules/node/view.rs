//! The few fields of a Node that we use. A whole one, with its images and `managedFields`, is
//! several times the size.

use jiff::Timestamp;

use super::{
    pairs::SharedMap,
    tracking::{self, Owned},
};
use crate::{api::nfd::Taint, rules::filter::ItemKind};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeView {
    pub uid: String,
    pub version: String,
    pub created: Option<Timestamp>,
    /// As the kubelet last reported it.
    pub boot_id: Option<String>,
    pub labels: SharedMap,
    pub annotations: SharedMap,
    pub taints: Vec<Taint>,
    pub capacity: SharedMap,
    /// Of extended resources only.
    pub allocatable: SharedMap,
    /// When NFD's master last set a field that is still its own.
    pub nfd_wrote: Option<Timestamp>,
    /// What was ours until someone edited it out of a tracking annotation. It is tracked again if
    /// it is still wanted, and never removed.
    pub disowned: Owned,
}

impl NodeView {
    pub fn value(&self, kind: ItemKind, key: &str) -> Option<&str> {
        tracking::value(self, kind, key)
    }

    /// The keys of all that it has of one kind, whoever set it.
    pub fn keys(&self, kind: ItemKind) -> Vec<String> {
        match kind {
            ItemKind::Label => self.labels.keys().cloned().collect(),
            ItemKind::Annotation => self.annotations.keys().cloned().collect(),
            ItemKind::Resource => self.capacity.keys().cloned().collect(),
            ItemKind::Taint => self.taints.iter().map(Taint::identity).collect(),
        }
    }

    /// Whether this is an earlier state of the same Node. The versions of one kind of object are
    /// integers that grow; of any that are not, neither is known to be older.
    pub fn is_older_than(&self, other: &Self) -> bool {
        let versions = (self.version.parse::<u128>(), other.version.parse::<u128>());
        self.uid == other.uid && matches!(versions, (Ok(ours), Ok(theirs)) if ours < theirs)
    }

    /// Whether the two differ in more than the version, as they do not after a kubelet's heartbeat.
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
