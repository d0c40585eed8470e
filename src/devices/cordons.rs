//! Takes cordoned GPUs out of scheduling, whoever their vendor is.
//!
//! A cordoned device is listed as unhealthy. That is the only way to keep new pods off it while
//! running pods keep it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::resource::{Device, Grant, Resource, Resources};

/// The UUIDs of the GPUs that an admin has taken out of scheduling.
pub type CordonedGpus = BTreeSet<String>;

/// A resource whose devices are GPUs, or partitions or replicas of them.
pub trait GpuResource: Resource {
    /// The UUID of the GPU behind the device at `index` of [`Resource::devices`].
    fn gpu_of(&self, index: usize) -> Option<&str>;
}

/// One provider's resources by name, before cordons.
pub type GpuResources = BTreeMap<String, Arc<dyn GpuResource>>;

/// Returns `resources`, in which each device of a cordoned GPU is unhealthy.
pub fn apply(resources: &GpuResources, cordons: &CordonedGpus) -> Resources {
    let cordoned = |resource: &Arc<dyn GpuResource>| -> Arc<dyn Resource> {
        if cordons.is_empty() {
            return resource.clone();
        }
        Arc::new(CordonedResource::new(resource.clone(), cordons))
    };
    (resources.iter())
        .map(|(name, resource)| (name.clone(), cordoned(resource)))
        .collect()
}

struct CordonedResource {
    inner: Arc<dyn GpuResource>,
    devices: Vec<Device>,
    cordoned: u32,
}

impl CordonedResource {
    fn new(inner: Arc<dyn GpuResource>, cordons: &CordonedGpus) -> Self {
        let (mut devices, mut cordoned) = (inner.devices().to_vec(), 0);
        for (index, device) in devices.iter_mut().enumerate() {
            if device.healthy && inner.gpu_of(index).is_some_and(|it| cordons.contains(it)) {
                device.healthy = false;
                cordoned += 1;
            }
        }
        Self {
            inner,
            devices,
            cordoned,
        }
    }
}

impl Resource for CordonedResource {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn cordoned(&self) -> u32 {
        self.cordoned
    }

    fn draining(&self) -> u32 {
        self.inner.draining()
    }

    fn allocate(&self, ids: &[String]) -> Result<Grant, String> {
        self.inner.allocate(ids)
    }

    fn prefer(&self, available: &[String], required: &[String], size: usize) -> Vec<String> {
        self.inner.prefer(available, required, size)
    }
}
