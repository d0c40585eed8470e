//! Checks the kubelet's requests, so that a [`Resource`] sees only valid IDs. Pure.

use std::collections::{HashMap, HashSet};

use super::wire::ContainerPreferredAllocationRequest;
use crate::{
    devices::resource::{Grant, Resource},
    text::shorten,
};

const MAX_SHOWN_ID_BYTES: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum AllocateError {
    #[error("no device was asked for")]
    Nothing,
    #[error("there is no device {0:?}")]
    Unknown(String),
    #[error("device {0:?} was asked for twice")]
    Repeated(String),
    #[error("device {0:?} is unhealthy")]
    Unhealthy(String),
    #[error("{0}")]
    ByResource(String),
}

pub fn allocate(resource: &dyn Resource, ids: &[String]) -> Result<Grant, AllocateError> {
    if ids.is_empty() {
        return Err(AllocateError::Nothing);
    }
    let health: HashMap<_, _> = (resource.devices().iter())
        .map(|device| (&device.id, device.healthy))
        .collect();
    let mut seen = HashSet::new();
    for id in ids {
        let refusal = match health.get(id) {
            None => AllocateError::Unknown,
            Some(false) => AllocateError::Unhealthy,
            Some(true) if !seen.insert(id) => AllocateError::Repeated,
            Some(true) => continue,
        };
        return Err(refusal(shorten(id, MAX_SHOWN_ID_BYTES)));
    }
    resource.allocate(ids).map_err(AllocateError::ByResource)
}

/// What makes no sense in `request` is left out, since the kubelet's list may be older than ours.
pub fn prefer(
    resource: &dyn Resource,
    request: &ContainerPreferredAllocationRequest,
) -> Vec<String> {
    let mut unseen: HashSet<_> = (resource.devices().iter())
        .filter(|device| device.healthy)
        .map(|device| &device.id)
        .collect();
    let mut required = request.must_include_device_i_ds.clone();
    required.retain(|id| unseen.remove(id));
    let mut available = request.available_device_i_ds.clone();
    available.retain(|id| unseen.remove(id));
    available.extend_from_slice(&required);
    let size = usize::try_from(request.allocation_size).unwrap_or(0);
    let size = size.clamp(required.len(), available.len());
    resource.prefer(&available, &required, size)
}
