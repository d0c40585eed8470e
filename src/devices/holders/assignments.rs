//! The devices that the kubelet has given to pods, and the channel on which providers get them.

use std::{collections::BTreeSet, fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::text::escape;

/// A pod, of which either the name or the UID may be unknown, and so empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for PodRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => write!(formatter, "the pod with UID {}", self.uid),
            name => write!(formatter, "{}/{name}", self.namespace),
        }
    }
}

/// One device that one pod has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub pod: PodRef,
    pub resource: String,
    pub id: String,
}

/// A ResourceClaim. Its UID may be unknown, and so empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl ClaimRef {
    /// Whether both name the same claim, as far as is known.
    pub fn is(&self, other: &Self) -> bool {
        (&self.namespace, &self.name) == (&other.namespace, &other.name)
            && (self.uid == other.uid || self.uid.is_empty() || other.uid.is_empty())
    }
}

impl fmt::Display for ClaimRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}/{}",
            escape(&self.namespace),
            escape(&self.name)
        )
    }
}

/// One driver's part of a claim that the kubelet will unprepare when its pods have ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListedClaim {
    pub claim: ClaimRef,
    pub driver: String,
    pub pods: BTreeSet<PodRef>,
    /// Empty until the driver has prepared it.
    pub devices: Vec<ListedDevice>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListedDevice {
    pub name: String,
    pub cdi_names: Vec<String>,
}

/// What the kubelet has said at one moment.
#[derive(Debug)]
pub struct Assignments {
    /// When the question was asked.
    pub read_at: Instant,
    /// The error is why they are unknown.
    pub devices: Result<Vec<Assignment>, String>,
    /// `None` if they are unknown.
    pub claims: Option<Vec<ListedClaim>>,
}

/// The receiving end. The kubelet is asked only once a provider has a use for the answer.
#[derive(Clone)]
pub struct AssignmentFeed {
    requested: Arc<Notify>,
    newest: watch::Receiver<Option<Arc<Assignments>>>,
}

#[derive(Default)]
pub struct AssignmentSender {
    requested: Arc<Notify>,
    newest: watch::Sender<Option<Arc<Assignments>>>,
}

impl AssignmentFeed {
    /// Has the kubelet followed from now on. Returns whether there is an answer yet.
    pub fn request(&self) -> bool {
        self.requested.notify_one();
        self.newest.borrow().is_some()
    }

    pub fn newest(&self) -> Option<Arc<Assignments>> {
        self.newest.borrow().clone()
    }

    /// Cancel-safe.
    pub async fn changed(&mut self) {
        if self.newest.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

impl AssignmentSender {
    pub fn subscribe(&self) -> AssignmentFeed {
        AssignmentFeed {
            requested: self.requested.clone(),
            newest: self.newest.subscribe(),
        }
    }

    pub async fn requested(&self) {
        self.requested.notified().await;
    }

    pub fn send(&self, assignments: Assignments) {
        self.newest.send_replace(Some(Arc::new(assignments)));
    }
}
