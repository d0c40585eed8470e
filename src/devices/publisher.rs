//! The channels on which a provider of GPUs tells the kubelet what is on offer, and the master
//! which GPUs there are and how healthy they are.

use jiff::Timestamp;
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    cordons::{self, CordonedGpus, GpuResources},
    faults::LastFault,
    health::{HealthHistory, UnhealthyReasons},
    provider::ProviderOutputs,
    resource::Resources,
};
use crate::{
    api::v1::{DeviceHealth, GpuList, GpuState},
    files::channel::send_if_changed,
    text::escape,
};

/// What the GPU list needs to know of one GPU.
pub struct ListedGpu<'a> {
    pub uuid: &'a str,
    pub index: u32,
    pub model: &'a str,
    /// The UUID of each partition, and its name in messages.
    pub partitions: Vec<(&'a str, String)>,
    pub last_fault: Option<&'a LastFault>,
}

#[derive(Default)]
pub struct Publisher {
    offer: watch::Sender<Resources>,
    health: watch::Sender<Option<DeviceHealth>>,
    list: watch::Sender<Option<GpuList>>,
    resources: GpuResources,
    unhealthy: UnhealthyReasons,
    cordons: CordonedGpus,
    history: HealthHistory,
}

impl Publisher {
    /// The receiving ends.
    pub fn outputs(&self) -> ProviderOutputs {
        ProviderOutputs {
            offer: Some(self.offer.subscribe()),
            health: Some(self.health.subscribe()),
            gpu_list: Some(self.list.subscribe()),
            ..ProviderOutputs::default()
        }
    }

    /// Offers `resources`, less the GPUs that are cordoned.
    pub fn publish_offer(&mut self, resources: GpuResources) {
        self.resources = resources;
        self.send_offer();
    }

    /// Applies `cordons` to the present offer, and to later offers and lists.
    pub fn set_cordons(&mut self, cordons: CordonedGpus) {
        if cordons == self.cordons {
            return;
        }
        for gpu in cordons.difference(&self.cordons) {
            info!(gpu = escape(gpu), "cordoned");
        }
        for gpu in self.cordons.difference(&cordons) {
            info!(gpu = escape(gpu), "no longer cordoned");
        }
        self.cordons = cordons;
        self.send_offer();
    }

    fn send_offer(&self) {
        (self.offer).send_replace(cordons::apply(&self.resources, &self.cordons));
    }

    pub fn publish_health(&mut self, unhealthy: UnhealthyReasons, now: Timestamp) {
        for (device, reason) in &unhealthy {
            if self.unhealthy.get(device) != Some(reason) {
                warn!(device = escape(device), reason, "out of service");
            }
        }
        for device in self
            .unhealthy
            .keys()
            .filter(|&it| !unhealthy.contains_key(it))
        {
            info!(device = escape(device), "no longer out of service");
        }
        send_if_changed(&self.health, Some(self.history.update(&unhealthy, now)));
        self.unhealthy = unhealthy;
    }

    /// Lists `gpus` with the offer, the health and the cordons that were given last.
    pub fn publish_list(&self, gpus: &[ListedGpu]) {
        let count = |devices: usize| devices.try_into().unwrap_or(u32::MAX);
        let list = GpuList {
            gpus: gpus.iter().map(|gpu| self.state(gpu)).collect(),
            resources: (self.offer.borrow().iter())
                .map(|(name, resource)| (name.clone(), count(resource.devices().len())))
                .collect(),
        };
        send_if_changed(&self.list, Some(list));
    }

    fn state(&self, gpu: &ListedGpu) -> GpuState {
        let of_a_partition = || {
            let mut partitions = gpu.partitions.iter();
            partitions
                .find_map(|(uuid, name)| Some(format!("{name}: {}", self.unhealthy.get(*uuid)?)))
        };
        let reason = self
            .unhealthy
            .get(gpu.uuid)
            .cloned()
            .or_else(of_a_partition);
        GpuState {
            uuid: gpu.uuid.into(),
            index: gpu.index,
            model: gpu.model.into(),
            ailment: reason.unwrap_or_default(),
            last_fault: gpu
                .last_fault
                .map(|it| it.reason.clone())
                .unwrap_or_default(),
            last_fault_unix_ms: gpu.last_fault.map_or(0, |it| it.began.as_millisecond()),
            cordoned: self.cordons.contains(gpu.uuid),
        }
    }
}
