//! Answers the kubelet's calls for one resource.

use std::{sync::Arc, time::Duration};

use futures::stream::{self, BoxStream, StreamExt};
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::timeout,
};
use tonic::{Code, Request, Response, Status};
use tracing::{info, warn};

use super::{
    lifecycle::PluginEvent,
    metrics::ResourceMetrics,
    requests::{self, AllocateError},
    wire::{
        self, AllocateRequest, AllocateResponse, ContainerPreferredAllocationResponse,
        DevicePluginOptions, Empty, ListAndWatchResponse, PreStartContainerRequest,
        PreStartContainerResponse, PreferredAllocationRequest, PreferredAllocationResponse,
        device_plugin_server::DevicePlugin,
    },
};
use crate::{
    devices::resource::Resource,
    files::blocking,
    text::{escape, shorten},
};

/// The kubelet sets no deadline, and admits no other pod while it waits.
const ALLOCATE_DEADLINE: Duration = Duration::from_secs(5);
const PREFER_DEADLINE: Duration = Duration::from_secs(2);
/// The most threads for each of the two calls, so that code that hangs costs few.
const MAX_THREADS: usize = 4;

/// `None` once the resource has gone.
pub type CurrentResource = watch::Receiver<Option<Arc<dyn Resource>>>;

/// The state of a resource that is kept when its socket is replaced.
pub struct PluginState {
    pub name: String,
    pub series: ResourceMetrics,
    /// Every stream sends this whenever it is marked as changed. With `None`, each sends an empty
    /// list and ends.
    pub list: watch::Sender<Option<ListAndWatchResponse>>,
    current: CurrentResource,
    allocating: Arc<Semaphore>,
    preferring: Arc<Semaphore>,
}

impl PluginState {
    pub fn new(name: String, current: CurrentResource, series: ResourceMetrics) -> Self {
        Self {
            name,
            series,
            list: watch::Sender::new(None),
            current,
            allocating: Arc::new(Semaphore::new(MAX_THREADS)),
            preferring: Arc::new(Semaphore::new(MAX_THREADS)),
        }
    }

    /// Runs the resource's own code on a thread, where it can neither stall nor end anything else.
    async fn run_on_thread<T: Send + 'static>(
        &self,
        threads: &Arc<Semaphore>,
        deadline: Duration,
        job: impl FnOnce(&dyn Resource) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let resource = self.current.borrow().clone();
        let resource = resource
            .ok_or_else(|| Status::failed_precondition("the resource is no longer offered"))?;
        let answer = async {
            let thread = threads.clone().acquire_owned().await;
            blocking::run_to_end(move || {
                let _thread = thread;
                job(&*resource)
            })
            .await
        };
        timeout(deadline, answer)
            .await
            .map_err(|_| Status::deadline_exceeded(format!("no answer within {deadline:?}")))?
            .map_err(|error| Status::internal(error.to_string()))
    }
}

pub struct PluginService {
    pub shared: Arc<PluginState>,
    pub events: mpsc::UnboundedSender<PluginEvent>,
}

/// Reports the end of a stream, however it comes.
struct StreamEndGuard(u64, mpsc::UnboundedSender<PluginEvent>);

impl Drop for StreamEndGuard {
    fn drop(&mut self) {
        let _ = self.1.send(PluginEvent::StreamEnded(self.0));
    }
}

#[tonic::async_trait]
impl DevicePlugin for PluginService {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>, Status> {
        Ok(Response::new(wire::OPTIONS))
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let open = StreamEndGuard(fastrand::u64(..), self.events.clone());
        let _ = self.events.send(PluginEvent::StreamOpened(open.0));
        let mut lists = self.shared.list.subscribe();
        lists.mark_changed();
        let lists = stream::unfold((lists, open), async |(mut lists, open)| {
            lists.changed().await.ok()?;
            let list = lists.borrow_and_update().clone()?;
            Some((list, (lists, open)))
        });
        let last = stream::iter([ListAndWatchResponse::default()]);
        Ok(Response::new(lists.chain(last).map(Ok).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>, Status> {
        let shared = &self.shared;
        let containers = request.into_inner().container_requests;
        let required: Vec<_> = (containers.iter())
            .map(|container| container.must_include_device_i_ds.clone())
            .collect();
        let job = move |resource: &dyn Resource| {
            let prefer = |container| requests::prefer(resource, container);
            containers.iter().map(prefer).collect()
        };
        let choices = shared
            .run_on_thread(&shared.preferring, PREFER_DEADLINE, job)
            .await;
        let choices = choices.unwrap_or_else(|status| {
            let (resource, cause) = (&shared.name, status.message());
            warn!(
                resource,
                cause, "leaving the choice of devices to the kubelet"
            );
            required
        });
        let answer = |device_i_ds| ContainerPreferredAllocationResponse { device_i_ds };
        Ok(Response::new(PreferredAllocationResponse {
            container_responses: choices.into_iter().map(answer).collect(),
        }))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>, Status> {
        let (shared, resource) = (&self.shared, &self.shared.name);
        let containers = request.into_inner().container_requests;
        let ids: Vec<_> = containers.into_iter().map(|it| it.devices_ids).collect();
        let devices = escape(&shorten(&ids.concat().join(","), 1024));
        let job = move |resource: &dyn Resource| {
            if ids.is_empty() {
                return Err(AllocateError::Nothing);
            }
            let grant = |ids: &Vec<_>| requests::allocate(resource, ids).map(Into::into);
            ids.iter().map(grant).collect()
        };
        let grants = shared
            .run_on_thread(&shared.allocating, ALLOCATE_DEADLINE, job)
            .await;
        match grants.and_then(|grants| Ok(grants?)) {
            Ok(container_responses) => {
                shared.series.granted.inc();
                info!(resource, devices, "allocated");
                Ok(Response::new(AllocateResponse {
                    container_responses,
                }))
            }
            Err(status) => {
                shared.series.failed.inc();
                let cause = escape(status.message());
                warn!(resource, devices, cause, "cannot allocate");
                let message = format!("cannot allocate {resource}: {cause}");
                Err(Status::new(status.code(), message))
            }
        }
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>, Status> {
        Ok(Response::new(PreStartContainerResponse {}))
    }
}

impl From<AllocateError> for Status {
    fn from(refusal: AllocateError) -> Self {
        let code = match refusal {
            AllocateError::Nothing | AllocateError::Unknown(_) | AllocateError::Repeated(_) => {
                Code::InvalidArgument
            }
            AllocateError::Unhealthy(_) | AllocateError::ByResource(_) => Code::FailedPrecondition,
        };
        Self::new(code, refusal.to_string())
    }
}
