//! The ResourceClaims that the kubelet has prepared, from its checkpoint for DRA and from its API.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde::Deserialize;

use super::MAX_CHECKPOINT_BYTES;
use crate::{
    devices::holders::{ClaimRef, ListedClaim, ListedDevice, PodRef},
    files::read::read_file,
    worker::kubelet::api::PodResources,
};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    /// A [`CheckpointData`], as JSON.
    data: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CheckpointData {
    #[serde(rename = "apiVersion")]
    api_version: String,
    claim_info_state_list: Option<Vec<SavedClaim>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedClaim {
    #[serde(rename = "ClaimUID")]
    claim_uid: String,
    claim_name: String,
    namespace: String,
    #[serde(rename = "PodUIDs")]
    pod_uids: Option<BTreeMap<String, serde_json::Value>>,
    driver_state: BTreeMap<String, SavedDriver>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedDriver {
    devices: Option<Vec<SavedDevice>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedDevice {
    device_name: String,
    #[serde(rename = "CDIDeviceIDs")]
    cdi_names: Option<Vec<String>>,
}

/// `None` if the file is missing or damaged, or of a format that Kubernetes 1.34 does not have.
pub fn read_checkpoint(file: &Path) -> Option<Vec<ListedClaim>> {
    let checkpoint: Checkpoint =
        serde_json::from_slice(&read_file(file, MAX_CHECKPOINT_BYTES).ok()?).ok()?;
    let data: CheckpointData = serde_json::from_str(&checkpoint.data).ok()?;
    if data.api_version != "checkpoint.dra.kubelet.k8s.io/v1" {
        return None;
    }
    let mut claims = Vec::new();
    for saved in data.claim_info_state_list.into_iter().flatten() {
        let claim = ClaimRef {
            namespace: saved.namespace,
            name: saved.claim_name,
            uid: saved.claim_uid,
        };
        let uids = saved.pod_uids.unwrap_or_default().into_keys();
        let pods: BTreeSet<_> = uids
            .map(|uid| PodRef {
                uid,
                ..PodRef::default()
            })
            .collect();
        let device = |it: SavedDevice| ListedDevice {
            name: it.device_name,
            cdi_names: it.cdi_names.unwrap_or_default(),
        };
        claims.extend(
            saved
                .driver_state
                .into_iter()
                .map(|(driver, state)| ListedClaim {
                    claim: claim.clone(),
                    driver,
                    pods: pods.clone(),
                    devices: state.devices.into_iter().flatten().map(device).collect(),
                }),
        );
    }
    Some(claims)
}

/// The claims of either account, with the pods' names where the API has them. `None` if there is
/// neither.
pub fn merge(
    saved: Option<Vec<ListedClaim>>,
    listed: Option<&[PodResources]>,
) -> Option<Vec<ListedClaim>> {
    let Some(pods) = listed else {
        return saved;
    };
    let mut claims = saved.unwrap_or_default();
    for pod in pods {
        for used in pod.containers.iter().flat_map(|it| &it.dynamic_resources) {
            let claim = ClaimRef {
                namespace: used.claim_namespace.clone(),
                name: used.claim_name.clone(),
                uid: String::new(),
            };
            for resource in &used.claim_resources {
                let known = claims
                    .extract_if(.., |it| {
                        it.driver == resource.driver_name && it.claim.is(&claim)
                    })
                    .next();
                let mut entry = known.unwrap_or_else(|| ListedClaim {
                    claim: claim.clone(),
                    driver: resource.driver_name.clone(),
                    ..ListedClaim::default()
                });
                entry.pods.retain(|it| !it.name.is_empty());
                entry.pods.insert(PodRef {
                    namespace: pod.namespace.clone(),
                    name: pod.name.clone(),
                    uid: String::new(),
                });
                if entry
                    .devices
                    .iter()
                    .all(|it| it.name != resource.device_name)
                {
                    entry.devices.push(ListedDevice {
                        name: resource.device_name.clone(),
                        cdi_names: resource
                            .cdi_devices
                            .iter()
                            .map(|it| it.name.clone())
                            .collect(),
                    });
                }
                claims.push(entry);
            }
        }
    }
    Some(claims)
}
