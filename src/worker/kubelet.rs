//! Asks the kubelet's pod-resources API what is allocatable, and what is allocated.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tokio::time::timeout;
use tonic::transport::Endpoint;

use self::api::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, ListPodResourcesRequest,
    PodResources, pod_resources_lister_client::PodResourcesListerClient,
};
use crate::{api::dial, text, worker::notifier::POD_RESOURCES_SOCKET};

/// Generated from `proto/kubelet/v1`.
#[allow(
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated"
)]
pub mod api {
    tonic::include_proto!("v1");
}

/// The deadline for both calls together.
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// A kubelet answers before it has loaded its pods, and before its device plugins are back. For
/// this long after its restart, a listing that has shrunk is ignored.
const WARM_UP: Duration = Duration::from_secs(10);
/// A kubelet that cannot reach the API server lists no pod at all, though they run. That is ignored
/// for this long.
const MAX_API_OUTAGE: Duration = Duration::from_mins(10);

#[derive(Debug, thiserror::Error)]
pub enum KubeletError {
    #[error("cannot reach the kubelet at {} ({cause}); check --kubelet-dir", socket.display())]
    Connect { socket: PathBuf, cause: String },
    #[error("the kubelet answered {}", dial::describe(.0))]
    Status(#[from] tonic::Status),
    #[error("the kubelet did not answer within {DEADLINE:?}")]
    Slow,
    #[error("the kubelet listed {0}")]
    Invalid(&'static str),
    #[error("the kubelet has just started, and lists less than it should")]
    WarmingUp,
}

#[derive(Clone, Debug, Default)]
pub struct KubeletListing {
    pub allocatable: AllocatableResourcesResponse,
    pub pods: Vec<PodResources>,
}

impl KubeletListing {
    fn check(&self) -> Result<(), KubeletError> {
        let containers = self.pods.iter().flat_map(|pod| &pod.containers);
        let mut cpus = (containers.flat_map(|it| &it.cpu_ids)).chain(&self.allocatable.cpu_ids);
        if cpus.any(|&id| id < 0) {
            return Err(KubeletError::Invalid("a CPU with a negative ID"));
        }
        if self.pods.iter().any(|pod| pod.name.is_empty()) {
            return Err(KubeletError::Invalid("a pod without a name"));
        }
        Ok(())
    }

    fn counts(&self) -> [usize; 4] {
        let AllocatableResourcesResponse {
            devices,
            cpu_ids,
            memory,
        } = &self.allocatable;
        [self.pods.len(), devices.len(), cpu_ids.len(), memory.len()]
    }
}

/// Whether a kubelet that started `age` ago has yet to load all that it had. `then` and `now` are
/// from [`KubeletListing::counts`], and `folders` is how many pods it has on disk.
fn is_loading(age: Duration, then: [usize; 4], now: [usize; 4], folders: usize) -> bool {
    let has_shrunk = then.into_iter().zip(now).any(|(then, now)| now < then);
    let lost_every_pod = then[0] > 0 && now[0] == 0 && folders > 0;
    (age < WARM_UP && (has_shrunk || now[0] < folders)) || (age < MAX_API_OUTAGE && lost_every_pod)
}

pub struct KubeletClient {
    socket: PathBuf,
    pods_dir: PathBuf,
    /// For the last answer that was accepted: when its kubelet started, and how much it listed.
    trusted: (Option<SystemTime>, [usize; 4]),
}

impl KubeletClient {
    pub fn new(kubelet_dir: &Path) -> Self {
        Self {
            socket: kubelet_dir.join(POD_RESOURCES_SOCKET),
            pods_dir: kubelet_dir.join("pods"),
            trusted: Default::default(),
        }
    }

    /// When the kubelet started, which is when it created its socket.
    pub fn started(&self) -> Option<SystemTime> {
        self.socket.metadata().and_then(|it| it.modified()).ok()
    }

    pub async fn ask(&mut self) -> Result<KubeletListing, KubeletError> {
        let listing = timeout(DEADLINE, call(&self.socket)).await;
        let listing = listing.map_err(|_| KubeletError::Slow)??;
        listing.check()?;

        let (started, counts) = (self.started(), listing.counts());
        let age = started.and_then(|at| at.elapsed().ok());
        let folders = || fs::read_dir(&self.pods_dir).map_or(0, Iterator::count);
        if started != self.trusted.0
            && age.is_some_and(|age| is_loading(age, self.trusted.1, counts, folders()))
        {
            return Err(KubeletError::WarmingUp);
        }
        self.trusted = (started, counts);
        Ok(listing)
    }
}

/// Each scan has a connection of its own, so that none is left over from a kubelet that has gone.
async fn call(socket: &Path) -> Result<KubeletListing, KubeletError> {
    let address = format!("unix:{}", socket.display());
    let connect = async { Endpoint::from_shared(address)?.connect().await };
    let channel = connect.await.map_err(|error| KubeletError::Connect {
        socket: socket.to_owned(),
        cause: text::root_cause(&error),
    })?;
    let mut client =
        PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
    let allocatable = client.get_allocatable_resources(AllocatableResourcesRequest {});
    let allocatable = allocatable.await?.into_inner();
    let listed = client.list(ListPodResourcesRequest {}).await?.into_inner();
    Ok(KubeletListing {
        allocatable,
        pods: listed.pod_resources,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_kubelet_is_trusted_once_it_has_loaded_its_pods() {
        // Its age in seconds, the pods that it listed before and lists now, and their folders.
        let cases = [
            ((1, 2, 2, 2), false),
            ((1, 2, 1, 1), true),
            // The worker is new too.
            ((1, 0, 0, 2), true),
            ((1, 0, 0, 0), false),
            // A finished pod keeps its folder.
            ((11, 0, 0, 1), false),
            ((11, 2, 1, 2), false),
            // The API server is away.
            ((60, 2, 0, 2), true),
            ((60, 2, 0, 0), false),
            ((601, 2, 0, 2), false),
        ];
        for (case @ (age, then, now, folders), expected) in cases {
            let age = Duration::from_secs(age);
            let loading = is_loading(age, [then, 1, 1, 1], [now, 1, 1, 1], folders);
            assert_eq!(loading, expected, "{case:?}");
        }
    }
}
