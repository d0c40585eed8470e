//! What the scheduler has allocated to a ResourceClaim from one driver.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1::{DeviceAllocationConfiguration, ResourceClaim};
use kube::{Api, Client};

use super::offer::OpaqueConfig;
use crate::{
    api::cluster::{self, CallError},
    devices::holders::{ClaimRef, PodRef},
    features::names,
};

#[derive(Clone, Debug, Default)]
pub struct Allocation {
    pub claim: ClaimRef,
    /// The pods that the claim is reserved for.
    pub pods: BTreeSet<PodRef>,
    pub devices: Vec<AllocatedDevice>,
}

#[derive(Clone, Debug, Default)]
pub struct AllocatedDevice {
    pub request: String,
    pub pool: String,
    pub name: String,
    pub admin_access: bool,
    pub configs: Vec<OpaqueConfig>,
}

#[derive(Debug, thiserror::Error)]
pub enum AllocationError {
    #[error("the claim does not exist")]
    Missing,
    #[error("the claim has been deleted, and the one of that name has another UID")]
    Replaced,
    #[error("the claim is not allocated")]
    Unallocated,
    #[error("cannot read the claim: {0}")]
    Unreadable(CallError),
}

impl Allocation {
    pub async fn get(
        client: &Client,
        driver: &str,
        claim: &ClaimRef,
    ) -> Result<Self, AllocationError> {
        // Both become part of a URL.
        if !names::is_dns_name(&claim.namespace) || !names::is_dns_name(&claim.name) {
            return Err(AllocationError::Missing);
        }
        let api = Api::<ResourceClaim>::namespaced(client.clone(), &claim.namespace);
        match cluster::call_promptly(api.get(&claim.name)).await {
            Ok(object) => Self::of(object, driver, claim),
            Err(error) if error.is_gone() => Err(AllocationError::Missing),
            Err(error) => Err(AllocationError::Unreadable(error)),
        }
    }

    pub fn of(
        object: ResourceClaim,
        driver: &str,
        wanted: &ClaimRef,
    ) -> Result<Self, AllocationError> {
        let claim = ClaimRef {
            uid: object.metadata.uid.unwrap_or_default(),
            ..wanted.clone()
        };
        if !claim.is(wanted) {
            return Err(AllocationError::Replaced);
        }
        let status = object.status.unwrap_or_default();
        let allocated = status
            .allocation
            .and_then(|it| it.devices)
            .ok_or(AllocationError::Unallocated)?;
        let mut configs = allocated.config.unwrap_or_default();
        configs.sort_by_key(|config| config.source == "FromClaim");
        let results = allocated
            .results
            .into_iter()
            .flatten()
            .filter(|it| it.driver == driver);
        let devices = results.map(|result| AllocatedDevice {
            configs: configs
                .iter()
                .filter_map(|it| config_for(it, driver, &result.request))
                .collect(),
            request: result.request,
            pool: result.pool,
            name: result.device,
            admin_access: result.admin_access == Some(true),
        });
        let users = status.reserved_for.into_iter().flatten();
        let pods = users.filter(|it| it.resource == "pods").map(|it| PodRef {
            namespace: claim.namespace.clone(),
            name: it.name,
            uid: it.uid,
        });
        Ok(Self {
            pods: pods.collect(),
            devices: devices.collect(),
            claim,
        })
    }
}

/// `request` is `name`, or `name/alternative`. A config may have either form.
fn config_for(
    config: &DeviceAllocationConfiguration,
    driver: &str,
    request: &str,
) -> Option<OpaqueConfig> {
    let opaque = config.opaque.as_ref().filter(|it| it.driver == driver)?;
    let requests = config.requests.as_deref().unwrap_or_default();
    let names_request = requests
        .iter()
        .any(|it| it == request || request.split('/').next() == Some(it));
    (names_request || requests.is_empty()).then(|| OpaqueConfig {
        parameters: opaque.parameters.0.clone(),
        names_request,
    })
}
