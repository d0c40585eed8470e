//! Which pods hold which GPUs, so that each GPU has one owner.
//!
//! The scheduler counts each resource and DRA's devices apart, and does not know that they can be the
//! same hardware. So a GPU moves to another [`Route`] only once nothing holds it by its old one. The
//! worker reads the [`assignments`], [`owners`] decides, and [`restricted`] enforces it.

mod assignments;
mod owners;
mod restricted;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use self::{
    assignments::{
        Assignment, AssignmentFeed, AssignmentSender, Assignments, ClaimRef, ListedClaim,
        ListedDevice, PodRef,
    },
    owners::{GpuOwners, Usage},
};
use crate::files::state::StateFile;

/// One way in which a GPU, or a partition of it, is handed to pods.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    /// A device plugin's resource, or the name of a DRA driver.
    pub resource: String,
    /// The device's ID. With replicas, each one's number follows it.
    pub id: String,
    pub replicas: Option<u32>,
    /// One daemon serves all GPUs of the resource, and its clients end if those change.
    pub has_daemon: bool,
    #[serde(default)]
    pub is_dra: bool,
}

/// By the UUID of the GPU.
pub type Routes = BTreeMap<String, Vec<Route>>;

/// An assignment of a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub gpu: String,
    /// The GPU's UUID again, or that of one of its partitions.
    pub device: String,
    pub assignment: Assignment,
}

impl Route {
    pub fn dra(driver: &str, uuid: &str) -> Self {
        Self {
            resource: driver.into(),
            id: uuid.into(),
            replicas: None,
            has_daemon: false,
            is_dra: true,
        }
    }

    /// Whether this route gives out `id` of `resource`.
    fn covers(&self, resource: &str, id: &str) -> bool {
        let is_replica = |number: &str, count| number.parse::<u32>().is_ok_and(|it| it < count);
        let rest = id
            .strip_prefix(&self.id)
            .filter(|_| resource == self.resource);
        rest.is_some_and(|rest| {
            self.replicas
                .map_or(rest.is_empty(), |count| is_replica(rest, count))
        })
    }

    fn ids(&self) -> Vec<String> {
        match self.replicas {
            Some(count) => (0..count)
                .map(|number| format!("{}{number}", self.id))
                .collect(),
            None => vec![self.id.clone()],
        }
    }
}

/// The file in which one provider saves the routes that are in force.
pub struct RoutesFile(PathBuf);

impl RoutesFile {
    pub fn new(state_dir: &Path, provider: &str) -> Self {
        Self(state_dir.join(provider).join("routes.json"))
    }

    pub fn path(&self) -> PathBuf {
        self.0.clone()
    }

    pub async fn open(&self) -> (StateFile<Routes>, Routes) {
        StateFile::open(self.path()).await
    }
}
