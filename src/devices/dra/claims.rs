//! Which claims hold which devices, and whether one more may be prepared. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    allocation::{AllocatedDevice, Allocation},
    offer::{DeviceState, DraDevice, DraOffer, HardwareId},
};
use crate::{
    devices::holders::{Assignment, ClaimRef, Holder, ListedClaim, ListedDevice, PodRef},
    text::escape,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PreparedClaims {
    /// It has been compared with the kubelet's claims. A new or damaged record has not, so it says
    /// nothing of what is free.
    is_complete: bool,
    claims: Vec<PreparedClaim>,
    /// By UUID, the setting of each device that may not have the default one.
    settings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PreparedClaim {
    claim: ClaimRef,
    pods: BTreeSet<PodRef>,
    devices: Vec<PreparedDevice>,
    /// Only the kubelet has told of it: another driver has prepared it, or the record was lost.
    is_adopted: bool,
    /// The kubelet had it when it was last asked.
    is_listed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PreparedDevice {
    name: String,
    #[serde(flatten)]
    hardware: HardwareId,
    /// The claim uses the device without reserving it.
    admin_access: bool,
}

/// A device that a claim may have.
#[derive(Debug, PartialEq, Eq)]
pub struct GrantedDevice {
    pub request: String,
    pub name: String,
    pub cdi_name: String,
}

/// Devices by UUID, each with the setting to give it. `None` is the default.
pub type SettingChanges = BTreeMap<String, Option<String>>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it is not yet known which claims hold the node's GPUs")]
    UnknownHolders,
    #[error("the claim is allocated on {}, and not on this node", escape(.0))]
    OtherPool(String),
    #[error(
        "this node does not offer {} through DRA (nodemark makes no MIG device on demand, and has none for VFIO); delete the pod to have it scheduled anew",
        escape(.0)
    )]
    UnknownDevice(String),
    #[error(
        "{0} was {1} when the claim was first prepared, and is now other hardware; delete the pod"
    )]
    Replaced(String, String),
    #[error("{0} is unhealthy: {1}")]
    Unhealthy(String, String),
    #[error("{0} is cordoned")]
    Cordoned(String),
    #[error("{0} is held by the claim {1}")]
    Held(String, ClaimRef),
    #[error("{0} is held by {pod}, through a device plugin", pod = escape(&.1.to_string()))]
    HeldByPlugin(String, PodRef),
    #[error("the config for {0} cannot be used: {1}")]
    Config(String, String),
}

impl Refusal {
    /// Whether it may come only from a view of the node that is a few seconds old.
    pub fn may_end_soon(&self) -> bool {
        matches!(
            self,
            Self::UnknownHolders | Self::Held(..) | Self::HeldByPlugin(..)
        )
    }
}

impl PreparedClaims {
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn count(&self) -> usize {
        self.claims.len()
    }

    /// The UUID behind each device name that is in use. Such a name must not move to other hardware.
    pub fn bound_names(&self) -> BTreeMap<String, String> {
        let devices = self.claims.iter().flat_map(|it| &it.devices);
        devices
            .map(|it| (it.name.clone(), it.hardware.uuid.clone()))
            .collect()
    }

    pub fn holders(&self, driver: &str) -> Vec<Holder> {
        let mut holders = Vec::new();
        for claim in &self.claims {
            let unnamed = claim.pods.is_empty().then(PodRef::default);
            for pod in claim.pods.iter().cloned().chain(unnamed) {
                holders.extend(claim.reserved().map(|device| Holder {
                    gpu: device.gpu.clone(),
                    device: device.uuid.clone(),
                    assignment: Assignment {
                        pod: pod.clone(),
                        resource: driver.into(),
                        id: device.uuid.clone(),
                    },
                }));
            }
        }
        holders
    }

    /// Records the claim, if it may have all its devices. The settings are recorded before they
    /// are applied, so that a crash leaves none unknown.
    pub fn prepare(
        &mut self,
        allocation: &Allocation,
        node: &str,
        offer: &DraOffer,
    ) -> Result<(Vec<GrantedDevice>, SettingChanges), Refusal> {
        if !self.is_complete {
            return Err(Refusal::UnknownHolders);
        }
        let (mut granted, mut devices, mut changes) =
            (Vec::new(), Vec::new(), SettingChanges::new());
        for wanted in &allocation.devices {
            if wanted.pool != node {
                return Err(Refusal::OtherPool(wanted.pool.clone()));
            }
            let device = offer.devices.iter().find(|it| it.spec.name == wanted.name);
            let device = device.ok_or_else(|| Refusal::UnknownDevice(wanted.name.clone()))?;
            let setting = offer.configs.setting(&wanted.configs, &device.hardware);
            let setting = setting.map_err(|cause| Refusal::Config(wanted.name.clone(), cause))?;
            self.check(&allocation.claim, wanted, device)?;
            let uuid = &device.hardware.uuid;
            if !wanted.admin_access && (setting.is_some() || self.settings.contains_key(uuid)) {
                changes.insert(uuid.clone(), setting);
            }
            devices.push(PreparedDevice {
                name: wanted.name.clone(),
                hardware: device.hardware.clone(),
                admin_access: wanted.admin_access,
            });
            granted.push(GrantedDevice {
                request: wanted.request.clone(),
                name: wanted.name.clone(),
                cdi_name: device.cdi_name.clone(),
            });
        }
        let set = changes
            .iter()
            .filter_map(|(uuid, setting)| Some((uuid.clone(), setting.clone()?)));
        self.settings.extend(set);
        self.remove(&allocation.claim);
        self.claims.push(PreparedClaim {
            claim: allocation.claim.clone(),
            pods: allocation.pods.clone(),
            devices,
            is_adopted: false,
            is_listed: true,
        });
        Ok((granted, changes))
    }

    fn check(
        &self,
        claim: &ClaimRef,
        wanted: &AllocatedDevice,
        device: &DraDevice,
    ) -> Result<(), Refusal> {
        let name = wanted.name.clone();
        let (own, others): (Vec<_>, Vec<_>) = self.claims.iter().partition(|it| it.claim.is(claim));
        let before = own
            .iter()
            .flat_map(|it| &it.devices)
            .find(|it| it.name == name);
        if let Some(before) = before.filter(|it| it.hardware != device.hardware) {
            return Err(Refusal::Replaced(name, before.hardware.uuid.clone()));
        }
        if wanted.admin_access {
            return Ok(());
        }
        let holds = |other: &&PreparedClaim| other.reserved().any(|it| *it == device.hardware);
        match (&device.state, others.into_iter().find(holds)) {
            (DeviceState::Unhealthy(reason), _) => Err(Refusal::Unhealthy(name, reason.clone())),
            (DeviceState::HeldByPlugin(pod), _) => Err(Refusal::HeldByPlugin(name, pod.clone())),
            (DeviceState::Cordoned, _) if before.is_none() => Err(Refusal::Cordoned(name)),
            (_, Some(other)) => Err(Refusal::Held(name, other.claim.clone())),
            (_, None) => Ok(()),
        }
    }

    /// What must be undone before `claim` is removed.
    pub fn resets_for(&self, claim: &ClaimRef) -> SettingChanges {
        let own = self.claims.iter().filter(|it| it.claim.is(claim));
        let changed = own
            .flat_map(PreparedClaim::reserved)
            .filter(|it| self.settings.contains_key(&it.uuid));
        changed.map(|it| (it.uuid.clone(), None)).collect()
    }

    /// Notes that the device has the default setting again.
    pub fn forget_setting(&mut self, uuid: &str) {
        self.settings.remove(uuid);
    }

    pub fn remove(&mut self, claim: &ClaimRef) {
        self.claims.retain(|it| !it.claim.is(claim));
    }

    /// Takes over the claims that only the kubelet knows of. A claim that was prepared here stays
    /// even if the kubelet has forgotten it, since its pod may still run: see [`Self::to_verify`].
    pub fn reconcile<'a>(
        &mut self,
        listed: impl Iterator<Item = &'a ListedClaim>,
        identify: impl Fn(&ListedDevice) -> Option<HardwareId>,
    ) {
        let mut unlisted = std::mem::take(&mut self.claims);
        let device = |it: &ListedDevice| {
            Some(PreparedDevice {
                name: it.name.clone(),
                hardware: identify(it)?,
                admin_access: false,
            })
        };
        for listed in listed {
            let known = unlisted
                .extract_if(.., |it| it.claim.is(&listed.claim))
                .next();
            let mut claim = known.unwrap_or_else(|| PreparedClaim {
                claim: listed.claim.clone(),
                is_adopted: true,
                ..PreparedClaim::default()
            });
            if claim.devices.is_empty() {
                claim.devices = listed.devices.iter().filter_map(device).collect();
            }
            // Pods that only their UIDs name are less use than those that the record has.
            if claim.pods.is_empty() || listed.pods.iter().any(|pod| !pod.name.is_empty()) {
                claim.pods = with_uids(&listed.pods, &claim.pods);
            }
            claim.is_listed = true;
            self.claims.push(claim);
        }
        let kept = unlisted.into_iter().filter(|it| !it.is_adopted);
        self.claims.extend(kept.map(|it| PreparedClaim {
            is_listed: false,
            ..it
        }));
        self.is_complete = true;
    }

    /// The claims about which the API server knows more: whether they still exist, which devices
    /// they have with admin access, or the UIDs of their pods.
    pub fn to_verify(&self) -> Vec<ClaimRef> {
        let has_doubt = |it: &&PreparedClaim| {
            !it.is_listed
                || (!it.devices.is_empty()
                    && (it.is_adopted || it.pods.iter().any(|pod| pod.uid.is_empty())))
        };
        self.claims
            .iter()
            .filter(has_doubt)
            .map(|it| it.claim.clone())
            .collect()
    }

    /// Applies what the API server says of `claim`: `None` if it is gone, or not allocated on this node.
    pub fn verify(&mut self, claim: &ClaimRef, allocation: Option<&Allocation>) {
        let is_allocated = |device: &PreparedDevice| {
            allocation
                .iter()
                .flat_map(|it| &it.devices)
                .any(|it| it.name == device.name)
        };
        (self.claims).retain(|it| {
            it.is_listed || !it.claim.is(claim) || it.devices.iter().any(is_allocated)
        });
        let Some(allocation) = allocation else {
            return;
        };
        for own in self
            .claims
            .iter_mut()
            .filter(|it| it.claim.is(&allocation.claim))
        {
            for device in &mut own.devices {
                let mut results = allocation
                    .devices
                    .iter()
                    .filter(|it| it.name == device.name)
                    .peekable();
                device.admin_access = results.peek().is_some() && results.all(|it| it.admin_access);
            }
            own.pods = with_uids(&own.pods, &allocation.pods);
            (own.claim, own.is_adopted) = (allocation.claim.clone(), false);
        }
    }
}

impl PreparedClaim {
    /// The devices that no other claim may have.
    fn reserved(&self) -> impl Iterator<Item = &HardwareId> {
        self.devices
            .iter()
            .filter(|it| !it.admin_access)
            .map(|it| &it.hardware)
    }
}

/// `pods`, each as `known` has it, if it does.
fn with_uids(pods: &BTreeSet<PodRef>, known: &BTreeSet<PodRef>) -> BTreeSet<PodRef> {
    let complete = |pod: &PodRef| {
        let is_same = |it: &&PodRef| {
            if pod.name.is_empty() {
                it.uid == pod.uid
            } else {
                it.name == pod.name
            }
        };
        known.iter().find(is_same).unwrap_or(pod).clone()
    };
    pods.iter().map(complete).collect()
}
