//! The channels on which a provider of GPUs tells the kubelet what is on offer, and the master
//! which GPUs there are and how healthy they are.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use tokio::sync::watch;
use tracing::info;

use super::{
    cordons::{self, CordonedGpus, GpuResources},
    faults::LastFault,
    health::{self, HealthHistory, Monitoring, Unhealthy, UnhealthyReasons},
    holders::Holder,
    provider::ProviderOutputs,
    resource::Resources,
};
use crate::{
    api::v1::{self, DeviceHealth, GpuList, GpuOwner, GpuState, Hardware, Repair},
    files::channel::send_if_changed,
    text::escape,
};

/// The most pods that are named for one GPU.
const MAX_HOLDERS: usize = 64;

/// What the GPU list needs to know of one GPU.
#[derive(Default)]
pub struct ListedGpu<'a> {
    /// Its PCI address, if it has no `index`.
    pub uuid: &'a str,
    /// `None` if the driver has never named it.
    pub index: Option<u32>,
    pub model: &'a str,
    /// The UUID of each partition, and its name in messages.
    pub partitions: Vec<(&'a str, String)>,
    pub last_fault: Option<&'a LastFault>,
}

/// What hands a GPU to pods.
#[derive(Clone, Copy, Default)]
pub struct Ownership {
    pub owner: GpuOwner,
    pub is_draining: bool,
}

#[derive(Default)]
pub struct Publisher {
    offer: watch::Sender<Resources>,
    health: watch::Sender<Option<DeviceHealth>>,
    list: watch::Sender<Option<GpuList>>,
    resources: GpuResources,
    unhealthy: UnhealthyReasons,
    cordons: CordonedGpus,
    holders: Vec<Holder>,
    /// By GPU.
    ownership: BTreeMap<String, Ownership>,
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

    /// Applies to later health messages and lists.
    pub fn set_holders(&mut self, holders: Vec<Holder>, ownership: BTreeMap<String, Ownership>) {
        (self.holders, self.ownership) = (holders, ownership);
    }

    pub fn publish_health(
        &mut self,
        unhealthy: UnhealthyReasons,
        monitoring: &Monitoring,
        now: Timestamp,
    ) {
        health::log_changes(&self.unhealthy, &unhealthy);
        let mut message = self
            .history
            .update((Hardware::Gpu, monitoring), &unhealthy, now);
        for device in message
            .devices
            .iter_mut()
            .filter(|it| it.repair() != Repair::None)
        {
            device.holders = self.pods_holding(&device.id);
        }
        send_if_changed(&self.health, Some(message));
        self.unhealthy = unhealthy;
    }

    /// Lists `gpus` with the offer, the health and the cordons that were given last. The other
    /// fields are those of `rest`.
    pub fn publish_list(&self, gpus: &[ListedGpu], rest: GpuList) {
        let count = |devices: usize| devices.try_into().unwrap_or(u32::MAX);
        let list = GpuList {
            gpus: gpus.iter().map(|gpu| self.state(gpu)).collect(),
            resources: (self.offer.borrow().iter())
                .map(|(name, resource)| (name.clone(), count(resource.devices().len())))
                .collect(),
            ..rest
        };
        send_if_changed(&self.list, Some(list));
    }

    /// Why the GPU, or else one of its partitions, is unhealthy.
    pub fn why_unhealthy(&self, gpu: &ListedGpu) -> Option<Unhealthy> {
        let of_partition = |(uuid, name): &(&str, String)| {
            let state = self.unhealthy.get(*uuid)?;
            Some(Unhealthy {
                reason: format!("{name}: {}", state.reason),
                ..*state
            })
        };
        (self.unhealthy.get(gpu.uuid).cloned())
            .or_else(|| gpu.partitions.iter().find_map(of_partition))
    }

    /// `uuid` is a GPU's, or a partition's.
    fn pods_holding(&self, uuid: &str) -> Vec<v1::Pod> {
        let holders = self
            .holders
            .iter()
            .filter(|it| it.gpu == uuid || it.device == uuid);
        let pods: BTreeSet<_> = holders
            .map(|it| &it.assignment.pod)
            .filter(|pod| !pod.name.is_empty())
            .collect();
        (pods.into_iter().take(MAX_HOLDERS).cloned())
            .map(|pod| v1::Pod {
                namespace: pod.namespace,
                name: pod.name,
                uid: pod.uid,
            })
            .collect()
    }

    fn state(&self, gpu: &ListedGpu) -> GpuState {
        let unhealthy = self.why_unhealthy(gpu).unwrap_or_default();
        let ownership = self.ownership.get(gpu.uuid).copied().unwrap_or_default();
        GpuState {
            owner: ownership.owner.into(),
            draining: ownership.is_draining,
            uuid: gpu.uuid.into(),
            index: gpu.index.unwrap_or_default(),
            unidentified: gpu.index.is_none(),
            model: gpu.model.into(),
            ailment: unhealthy.reason,
            repair: unhealthy.repair.into(),
            holders: self.pods_holding(gpu.uuid),
            last_fault: gpu
                .last_fault
                .map(|it| it.reason.clone())
                .unwrap_or_default(),
            last_fault_unix_ms: gpu.last_fault.map_or(0, |it| it.began.as_millisecond()),
            cordoned: self.cordons.contains(gpu.uuid),
        }
    }
}
