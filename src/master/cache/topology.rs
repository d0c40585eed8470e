//! The topology that each worker has reported, and the NodeResourceTopology objects in the cluster.

use std::sync::Arc;

use jiff::Timestamp;
use kube::{Resource, ResourceExt, core::DeserializeGuard};
use prost::Message;

use super::{admission::showable, table::Row};
use crate::api::{
    sets::{self, Digest, MAX_WARNINGS},
    topology::{self, InvalidTopology, NodeResourceTopology, TopologyContent},
    v1::{self, topology_report::State},
};

/// The annotation on each object that nodemark has written. Its value tells installations apart.
pub const PUBLISHER: &str = "nodemark.io/publisher";

/// The value of [`PUBLISHER`] for an `--instance`.
pub fn publisher(instance: Option<&str>) -> &str {
    instance.unwrap_or("nodemark")
}

/// What one worker has reported of its node's topology.
#[derive(Clone, Debug, Default)]
pub struct ReportedTopology {
    pub desired: DesiredTopology,
    pub warnings: Arc<[String]>,
}

impl ReportedTopology {
    /// Applies `report`. An invalid topology is refused with the returned error, and the last valid
    /// one stays.
    pub fn update(&mut self, report: v1::TopologyReport) -> Option<InvalidTopology> {
        let mut refusal = None;
        match report.state {
            Some(State::Found(found)) => match topology::check(&found) {
                Ok(()) => {
                    self.desired = DesiredTopology::Publish(Arc::new(CheckedTopology::new(&found)));
                }
                Err(invalid) => refusal = Some(invalid),
            },
            Some(State::Off(_)) => self.desired = DesiredTopology::Withdraw,
            None => {}
        }
        let refused = (refusal.iter()).map(|it| format!("the newest was refused: {it}"));
        let warnings = refused.chain(report.warnings).take(MAX_WARNINGS);
        let warnings = warnings.map(|line| format!("topology: {}", showable(&line)));
        self.warnings = warnings.collect();
        refusal
    }

    pub fn is_published(&self) -> bool {
        matches!(self.desired, DesiredTopology::Publish(_))
    }

    pub fn zones(&self) -> Option<v1::Topology> {
        match &self.desired {
            DesiredTopology::Publish(checked) => Some(checked.topology()),
            DesiredTopology::Unknown | DesiredTopology::Withdraw => None,
        }
    }
}

fn digest(content: &TopologyContent) -> Digest {
    sets::digest(&serde_json::to_vec(content).unwrap_or_default())
}

/// A topology that has passed its check. It is kept encoded, to save memory.
#[derive(Debug, PartialEq)]
pub struct CheckedTopology {
    encoded: Box<[u8]>,
    /// The digest of the content that its NodeResourceTopology should have.
    pub digest: Digest,
}

impl CheckedTopology {
    pub fn new(topology: &v1::Topology) -> Self {
        Self {
            encoded: topology.encode_to_vec().into(),
            digest: digest(&topology.into()),
        }
    }

    pub fn topology(&self) -> v1::Topology {
        v1::Topology::decode(&*self.encoded).unwrap_or_default()
    }
}

/// What a node's NodeResourceTopology should be.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum DesiredTopology {
    /// The worker has not reported a topology, so the object stays as it is.
    #[default]
    Unknown,
    Publish(Arc<CheckedTopology>),
    /// No worker keeps the object up to date any more, so it should be deleted.
    Withdraw,
}

/// A NodeResourceTopology in the cluster, with only a digest of its content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PublishedTopology {
    pub version: String,
    pub created: Option<Timestamp>,
    /// It is deleted, and waits for someone's finalizer.
    pub is_terminating: bool,
    pub publisher: Option<String>,
    /// The UID of its owner, if it has just one.
    pub owner_uid: Option<String>,
    /// The digest of its content; `None` if that cannot be decoded.
    pub digest: Option<Digest>,
}

impl Row for PublishedTopology {}

impl PublishedTopology {
    pub fn new(object: &DeserializeGuard<NodeResourceTopology>) -> Self {
        Self {
            version: object.resource_version().unwrap_or_default(),
            created: object.creation_timestamp().map(|time| time.0),
            is_terminating: object.meta().deletion_timestamp.is_some(),
            publisher: object.annotations().get(PUBLISHER).cloned(),
            owner_uid: match object.owner_references() {
                [only] => Some(only.uid.clone()),
                _ => None,
            },
            digest: object.0.as_ref().ok().map(|it| digest(&it.content)),
        }
    }

    /// Whether the object already has `topology` and belongs to this Node. Any installation may be
    /// its publisher, or two of them would keep overwriting each other.
    pub fn is_up_to_date(&self, topology: &CheckedTopology, node_uid: &str) -> bool {
        self.digest == Some(topology.digest)
            && self.owner_uid.as_deref() == Some(node_uid)
            && self.publisher.is_some()
    }
}
