//! The few fields of a Node that we use. A whole one, with its images and `managedFields`, is
//! several times the size.

use jiff::Timestamp;

use super::{
    pairs::Pairs,
    tracking::{self, Owned},
};
use crate::{api::nfd::Taint, rules::filter::Kind};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeView {
    pub uid: String,
    pub version: String,
    pub created: Option<Timestamp>,
    /// As the kubelet last reported it.
    pub boot_id: Option<String>,
    pub labels: Pairs,
    pub annotations: Pairs,
    pub taints: Vec<Taint>,
    pub capacity: Pairs,
    /// Of extended resources only.
    pub allocatable: Pairs,
    /// When NFD's master last set a field that is still its own.
    pub nfd_wrote: Option<Timestamp>,
    /// What was ours until someone edited it out of a tracking annotation. It is tracked again if
    /// it is still wanted, and never removed.
    pub disowned: Owned,
}

impl NodeView {
    pub fn value(&self, kind: Kind, key: &str) -> Option<&str> {
        tracking::value(self, kind, key)
    }

    /// The keys of all that it has of one kind, whoever set it.
    pub fn keys(&self, kind: Kind) -> Vec<String> {
        match kind {
            Kind::Label => self.labels.keys().cloned().collect(),
            Kind::Annotation => self.annotations.keys().cloned().collect(),
            Kind::Resource => self.capacity.keys().cloned().collect(),
            Kind::Taint => self.taints.iter().map(Taint::identity).collect(),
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
