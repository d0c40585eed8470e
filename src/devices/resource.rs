//! The resources that a provider offers, and what a container gets with them.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::watch;

use crate::features::Attributes;

/// One provider's resources, by name, such as `example.com/gpu`. It sends a new map on every
/// change.
pub type Resources = BTreeMap<String, Arc<dyn Resource>>;
pub type Offer = watch::Receiver<Resources>;

/// One resource at one moment. No method may block or wait for hardware.
pub trait Resource: Send + Sync {
    fn devices(&self) -> &[Device];

    /// How many of them are given as unhealthy only because an admin has cordoned them.
    fn cordoned(&self) -> u32 {
        0
    }

    /// How many of them are given as unhealthy only until their holders end, and the GPU can be
    /// offered in another way.
    fn draining(&self) -> u32 {
        0
    }

    /// What a container that holds `ids` gets. They are known, healthy and distinct, and there is
    /// at least one. An error fails only that pod, and is the message that its owner sees.
    fn allocate(&self, ids: &[String]) -> Result<Grant, String>;

    /// The best `size` of `available`, `required` among them. It is advice: the kubelet fills up an
    /// answer that is short. The IDs are known and distinct.
    fn prefer(&self, _available: &[String], required: &[String], _size: usize) -> Vec<String> {
        required.to_vec()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub id: String,
    pub healthy: bool,
    pub numa_node: Option<u32>,
}

/// What the container runtime is to add to a container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub variables: Attributes,
    pub mounts: Vec<Mount>,
    pub nodes: Vec<DeviceNode>,
    pub annotations: Attributes,
    /// Each is `vendor/class=device`.
    pub cdi_devices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub container_path: String,
    pub host_path: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceNode {
    pub container_path: String,
    pub host_path: String,
    /// Letters of `rwm`.
    pub permissions: &'static str,
}
