//! Finds out which pods have which devices, for the providers that ask.
//!
//! Neither of the kubelet's two accounts is enough alone. Its pod-resources API has names, and only
//! pods that are active, but it leaves out ordinary init containers. Its checkpoint has every
//! container, but only UIDs, and it keeps pods that have ended until it is next written.

mod claims;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use tokio::time::Instant;

use super::{
    kubelet::{KubeletClient, api::PodResources},
    notifier::{CHECKPOINT, DRA_CHECKPOINT, Notifier, PODS},
};
use crate::{
    devices::holders::{Assignment, AssignmentSender, Assignments, PodRef},
    files::{blocking::BlockingTask, read::read_file},
};

/// The longest time between two reads. A pod that ends without being deleted changes no file.
const INTERVAL: Duration = Duration::from_secs(5);
/// The checkpoint lists every device too, and a node may have 61,000 replicas.
const MAX_CHECKPOINT_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: CheckpointData,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CheckpointData {
    pod_device_entries: Option<Vec<CheckpointEntry>>,
}

#[derive(Deserialize)]
struct CheckpointEntry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    #[serde(rename = "ResourceName")]
    resource: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    ids: BTreeMap<String, Vec<String>>,
}

/// Never returns. It does nothing until a provider has asked.
pub async fn follow(kubelet_dir: PathBuf, device_plugin_dir: PathBuf, sender: AssignmentSender) {
    sender.requested().await;
    let mut notifier = Notifier::new(&kubelet_dir, &device_plugin_dir, Some(INTERVAL));
    let (mut kubelet, mut task) = (KubeletClient::new(&kubelet_dir), BlockingTask::default());
    let mut pods = KnownPods::default();
    loop {
        notifier.next().await;
        let read_at = Instant::now();
        let (file, pods_dir) = (device_plugin_dir.join(CHECKPOINT), kubelet_dir.join(PODS));
        let claims_file = kubelet_dir.join(DRA_CHECKPOINT);
        task.discard_late();
        let saved = task.run(move || {
            (
                read_checkpoint(&file, &pods_dir),
                claims::read_checkpoint(&claims_file),
            )
        });
        let (saved, saved_claims) = saved
            .await
            .unwrap_or_else(|error| (Err(io::Error::other(error)), None));
        let listing = kubelet.ask().await;
        let claims = claims::merge(saved_claims, listing.as_ref().ok().map(|it| &it.pods[..]));
        // A kubelet that has never reached the API server lists no pod at all, though they run.
        let is_blank = listing.as_ref().is_ok_and(|it| it.pods.is_empty());
        let listed = listing.map(|listing| listed(&listing.pods));
        let devices = match (saved, listed) {
            (Err(unread), Err(unlisted)) => Err(format!(
                "{unlisted}, and its {CHECKPOINT} cannot be read: {unread}"
            )),
            (saved, listed) => Ok(pods.merge(
                saved.unwrap_or_default(),
                listed.as_deref().ok().filter(|_| !is_blank),
            )),
        };
        sender.send(Assignments {
            read_at,
            devices,
            claims,
        });
    }
}

/// Leaves out the pods whose folder the kubelet has removed.
fn read_checkpoint(file: &Path, pods_dir: &Path) -> io::Result<Vec<Assignment>> {
    let bytes = match read_file(file, MAX_CHECKPOINT_BYTES) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        bytes => bytes?,
    };
    let entries = serde_json::from_slice::<Checkpoint>(&bytes)?
        .data
        .pod_device_entries;
    let is_deleted =
        |uid: &str| pods_dir.is_dir() && matches!(pods_dir.join(uid).try_exists(), Ok(false));
    let mut assignments = Vec::new();
    for entry in entries
        .into_iter()
        .flatten()
        .filter(|it| !is_deleted(&it.pod_uid))
    {
        assignments.extend(entry.ids.into_values().flatten().map(|id| Assignment {
            pod: PodRef {
                uid: entry.pod_uid.clone(),
                ..PodRef::default()
            },
            resource: entry.resource.clone(),
            id,
        }));
    }
    Ok(assignments)
}

fn listed(pods: &[PodResources]) -> Vec<Assignment> {
    let mut assignments = Vec::new();
    for pod in pods {
        for devices in pod.containers.iter().flat_map(|it| &it.devices) {
            assignments.extend(devices.device_ids.iter().map(|id| Assignment {
                pod: PodRef {
                    namespace: pod.namespace.clone(),
                    name: pod.name.clone(),
                    uid: String::new(),
                },
                resource: devices.resource_name.clone(),
                id: id.clone(),
            }));
        }
    }
    assignments
}

/// The pods of the checkpoint that the API has listed, by UID. `None` for one that it no longer
/// lists, and so has ended.
#[derive(Default)]
struct KnownPods(BTreeMap<String, Option<PodRef>>);

impl KnownPods {
    /// Joins the two accounts by device. A pod that only the checkpoint has ever had counts as
    /// running, since it may hold its devices in an init container.
    fn merge(&mut self, saved: Vec<Assignment>, listed: Option<&[Assignment]>) -> Vec<Assignment> {
        let device = |it: &Assignment| (it.resource.clone(), it.id.clone());
        let uids: BTreeSet<_> = saved.iter().map(|it| &it.pod.uid).collect();
        self.0.retain(|uid, _| uids.contains(uid));
        let mut merged: BTreeMap<_, _> = listed
            .into_iter()
            .flatten()
            .map(|it| (device(it), it.clone()))
            .collect();
        if listed.is_some() {
            self.0.values_mut().for_each(|pod| *pod = None);
            for entry in &saved {
                if let Some(Assignment { pod, .. }) = merged.get(&device(entry)) {
                    let uid = entry.pod.uid.clone();
                    self.0
                        .insert(uid.clone(), Some(PodRef { uid, ..pod.clone() }));
                }
            }
        }
        for mut entry in saved {
            match self.0.get(&entry.pod.uid) {
                Some(None) => continue,
                Some(Some(pod)) => entry.pod = pod.clone(),
                None => {}
            }
            merged.insert(device(&entry), entry);
        }
        merged.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Each word is a pod's UID or name, and a device.
    fn assignments(words: &str) -> Vec<Assignment> {
        let assignment = |word: &str| {
            let (pod, id) = word.split_once('=').unwrap();
            let (uid, name) = if pod.starts_with("uid") {
                (pod, "")
            } else {
                ("", pod)
            };
            Assignment {
                pod: PodRef {
                    namespace: "ns".into(),
                    name: name.into(),
                    uid: uid.into(),
                },
                resource: "gpu".into(),
                id: id.into(),
            }
        };
        words.split_whitespace().map(assignment).collect()
    }

    #[test]
    fn a_pod_holds_its_devices_until_one_account_shows_that_it_has_ended() {
        let mut pods = KnownPods::default();
        let mut merge = |saved, listed: Option<&str>| {
            let merged = pods
                .merge(assignments(saved), listed.map(assignments).as_deref())
                .into_iter();
            merged
                .map(|it| format!("{}{}={}", it.pod.name, it.pod.uid, it.id))
                .collect::<Vec<_>>()
                .join(" ")
        };
        // Only init containers have devices 1 and 2.
        let saved = "uid1=0 uid1=1 uid2=2";
        assert_eq!(merge(saved, Some("a=0 b=3")), "auid1=0 auid1=1 uid2=2 b=3");
        assert_eq!(merge(saved, None), "auid1=0 auid1=1 uid2=2");
        assert_eq!(merge(saved, Some("")), "uid2=2");
        assert_eq!(merge(saved, None), "uid2=2");
        assert_eq!(merge("", Some("")), "");
    }

    #[test]
    fn the_checkpoint_is_read_without_deleted_pods_and_a_damaged_one_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let (file, pods) = (folder.path().join(CHECKPOINT), folder.path().join(PODS));
        assert_eq!(read_checkpoint(&file, &pods).unwrap(), []);
        let entry = |uid| {
            format!(
                r#"{{"PodUID":"{uid}","ContainerName":"c","ResourceName":"r","DeviceIDs":{{"-1":["x"]}},"AllocResp":""}}"#
            )
        };
        let text = format!(
            r#"{{"Data":{{"PodDeviceEntries":[{},{}],"RegisteredDevices":{{}}}},"Checksum":1}}"#,
            entry("a"),
            entry("b")
        );
        fs::write(&file, text).unwrap();
        assert_eq!(read_checkpoint(&file, &pods).unwrap().len(), 2);
        fs::create_dir_all(pods.join("b")).unwrap();
        let read = read_checkpoint(&file, &pods).unwrap();
        assert_eq!(read.iter().map(|it| &it.pod.uid).collect::<Vec<_>>(), ["b"]);
        fs::write(&file, "{").unwrap();
        assert!(read_checkpoint(&file, &pods).is_err());
    }
}
