//! A machine with two NUMA nodes, and a kubelet for it that can be made to misbehave.

use std::{fs, future, path::PathBuf, sync::Arc};

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};

use self::api::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, ContainerResources,
    ListPodResourcesRequest, ListPodResourcesResponse, PodResources,
    pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer},
};
use crate::support::Host;

#[allow(
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated"
)]
pub mod api {
    tonic::include_proto!("v1");
}

/// What the fake kubelet answers, and how often it was asked.
#[derive(Default)]
pub struct KubeletState {
    pub allocatable: AllocatableResourcesResponse,
    pub pods: Vec<PodResources>,
    pub hangs: bool,
    /// How many times the kubelet has been asked to list its pods.
    pub lists: usize,
}

/// A fake kubelet that serves only the `PodResources` API.
pub struct Kubelet {
    pub state: Arc<Mutex<KubeletState>>,
    dir: PathBuf,
    server: Option<AbortOnDropHandle<()>>,
}

impl Kubelet {
    /// Starts the kubelet. CPUs 0 to 3 are on NUMA node 0, and 4 to 7 on NUMA node 8. CPU 0 is
    /// reserved.
    pub fn start(host: &Host) -> Self {
        for (id, cpus, distances) in [(0, "0-3", "10 21"), (8, "4-7", "21 10")] {
            let node = format!("sys/devices/system/node/node{id}");
            host.write(&format!("{node}/cpulist"), cpus);
            host.write(&format!("{node}/distance"), distances);
            host.write(&format!("{node}/meminfo"), "Node 0 MemTotal: 1000000 kB");
        }
        let config = "kind: KubeletConfiguration\ntopologyManagerPolicy: single-numa-node\n";
        host.write("var/lib/kubelet/config.yaml", config);
        let mut kubelet = Self {
            state: Arc::default(),
            dir: host.root.join("var/lib/kubelet"),
            server: None,
        };
        kubelet.state.lock().allocatable.cpu_ids = (1..8).collect();
        kubelet.serve();
        kubelet
    }

    pub fn serve(&mut self) {
        let socket = self.dir.join("pod-resources/kubelet.sock");
        fs::create_dir_all(socket.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(socket).unwrap();
        let service = PodResourcesListerServer::new(Lister(self.state.clone()));
        self.server = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let service = TowerToHyperService::new(service.clone());
                let server = http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
            }
        })));
    }

    pub fn stop(&mut self) {
        self.server = None;
    }

    /// Changes the kubelet's state, and rewrites a state file so that the worker notices.
    pub fn change(&self, change: impl FnOnce(&mut KubeletState)) {
        change(&mut self.state.lock());
        fs::write(self.dir.join("cpu_manager_state"), "{}").unwrap();
    }

    /// Replaces all pods with one that has these CPUs pinned.
    pub fn pin(&self, cpus: &[i64]) {
        self.change(|state| state.pods = vec![pod(cpus)]);
    }

    pub fn lists(&self) -> usize {
        self.state.lock().lists
    }
}

pub fn pod(cpus: &[i64]) -> PodResources {
    PodResources {
        name: "p".into(),
        namespace: "default".into(),
        containers: vec![ContainerResources {
            cpu_ids: cpus.into(),
            ..ContainerResources::default()
        }],
        ..PodResources::default()
    }
}

struct Lister(Arc<Mutex<KubeletState>>);

#[tonic::async_trait]
impl PodResourcesLister for Lister {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        if self.0.lock().hangs {
            future::pending::<()>().await;
        }
        let mut state = self.0.lock();
        state.lists += 1;
        // A real kubelet's order is random too.
        fastrand::shuffle(&mut state.pods);
        let pod_resources = state.pods.clone();
        Ok(Response::new(ListPodResourcesResponse { pod_resources }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        Ok(Response::new(self.0.lock().allocatable.clone()))
    }
}
