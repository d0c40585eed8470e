//! Watches the driver's ResourceSlices on this node, and keeps them as they should be.
//!
//! A kubelet deletes them each time that it starts, so the watch is what brings them back.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::resource::v1::{Device, ResourceSlice};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, PostParams},
    core::Request,
    runtime::watcher::{self, Event},
};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::slice::{DesiredSlice, SliceWrite, Slices, devices_in};
use crate::{
    api::{
        cluster::{self, CallError, FIELD_MANAGER},
        v1::NodeSettings,
    },
    files::channel::send_if_changed,
    queue::{Backoff, Retries},
    text,
};

/// Thousands of workers may fail together, and a missing permission does not come by itself.
const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30), 0.5);
/// A watch that has not failed for this long after a retry counts as working.
const RECOVERY_TIME: Duration = Duration::from_secs(5);
/// The least time between two writes, which bounds a fight with another writer.
const WRITE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SliceStatus {
    /// What the scheduler sees. `None` until the slices have been listed.
    pub devices: Option<Vec<Device>>,
    /// Why they cannot be read or written.
    pub error: Option<String>,
}

/// Dropping it leaves the slices as they are.
pub struct SliceWriter {
    /// With `None`, nothing is written.
    pub desired: watch::Sender<Option<Vec<Device>>>,
    pub status: watch::Receiver<SliceStatus>,
    _task: AbortOnDropHandle<()>,
}

struct SliceTask {
    client: Client,
    driver: &'static str,
    node: String,
    desired: watch::Receiver<Option<Vec<Device>>>,
    settings: watch::Receiver<Option<NodeSettings>>,
    status: watch::Sender<SliceStatus>,
    /// `None` until the first list has ended.
    present: Option<Slices>,
    listing: Slices,
    read_error: Option<String>,
    /// The devices that were last sent, and those that the server made of them. It may drop a field,
    /// or spell a quantity in another way.
    stored_as: (Vec<Device>, Vec<Device>),
}

impl SliceWriter {
    pub fn start(
        client: Client,
        driver: &'static str,
        node: String,
        settings: watch::Receiver<Option<NodeSettings>>,
    ) -> Self {
        let desired = watch::Sender::default();
        let task = SliceTask {
            client,
            driver,
            node,
            desired: desired.subscribe(),
            settings,
            status: watch::Sender::default(),
            present: None,
            listing: Slices::new(),
            read_error: None,
            stored_as: Default::default(),
        };
        Self {
            desired,
            status: task.status.subscribe(),
            _task: AbortOnDropHandle::new(tokio::spawn(task.run())),
        }
    }
}

impl SliceTask {
    async fn run(mut self) {
        let fields = format!("spec.nodeName={},spec.driver={}", self.node, self.driver);
        let api = Api::<ResourceSlice>::all(self.client.clone());
        let mut events = watcher::watcher(api, watcher::Config::default().fields(&fields)).boxed();
        let (mut reads, mut writes) = (Retries::new(RETRY), Retries::new(RETRY));
        loop {
            // Events that are waiting come first, so that no write is based on an old view.
            let event = match (events.next().now_or_never().flatten(), self.next_write()) {
                (Some(event), _) => event,
                (None, Some(write)) => {
                    match self.write(write).await {
                        Ok(()) => sleep(WRITE_INTERVAL).await,
                        Err(cause) => {
                            self.report(Some(cause));
                            writes.wait().await;
                        }
                    }
                    continue;
                }
                (None, None) => {
                    writes.reset();
                    self.report(self.read_error.clone());
                    tokio::select! {
                        Some(event) = events.next() => event,
                        Ok(()) = self.desired.changed() => continue,
                        Ok(()) = self.settings.changed() => continue,
                        // A watch that works again may have nothing to say.
                        () = sleep(RECOVERY_TIME), if self.read_error.is_some() => {
                            self.read_error = None;
                            continue;
                        }
                        else => return,
                    }
                }
            };
            let is_progress = matches!(event, Ok(Event::Apply(_) | Event::Delete(_)));
            if let Err(cause) = self.observe(event) {
                self.read_error = Some(cause.clone());
                self.report(Some(cause));
                reads.wait().await;
            } else if is_progress {
                self.read_error = None;
                reads.reset();
            }
        }
    }

    fn report(&self, error: Option<String>) {
        let devices = self.present.as_ref().map(devices_in);
        send_if_changed(&self.status, SliceStatus { devices, error });
    }

    fn observe(&mut self, event: watcher::Result<Event<ResourceSlice>>) -> Result<(), String> {
        match (
            event.map_err(|error| why_unreadable(&error)),
            &mut self.present,
        ) {
            (Ok(Event::Init), _) => self.listing.clear(),
            (Ok(Event::InitApply(slice)), _) => drop(self.listing.insert(slice.name_any(), slice)),
            (Ok(Event::InitDone), present) => *present = Some(std::mem::take(&mut self.listing)),
            (Ok(Event::Apply(slice)), Some(present)) => {
                present.insert(slice.name_any(), slice);
            }
            (Ok(Event::Delete(slice)), Some(present)) => drop(present.remove(&slice.name_any())),
            (Ok(_), None) => {}
            (Err(cause), _) => return Err(cause),
        }
        Ok(())
    }

    fn next_write(&mut self) -> Option<SliceWrite> {
        let (desired, settings) = (
            self.desired.borrow_and_update(),
            self.settings.borrow_and_update(),
        );
        let (sent, stored) = &self.stored_as;
        let slice = DesiredSlice {
            driver: self.driver,
            node: &self.node,
            node_uid: settings.as_ref().map_or("", |it| &it.node_uid),
            devices: desired
                .as_ref()
                .map(|it| if it == sent { stored } else { it })?,
        };
        slice.next_write(self.present.as_ref()?)
    }

    async fn write(&mut self, write: SliceWrite) -> Result<(), String> {
        let requests = Request::new(ResourceSlice::url_path(&(), None));
        let params = PostParams {
            field_manager: Some(FIELD_MANAGER.into()),
            dry_run: false,
        };
        let body = |slice| serde_json::to_vec(slice).map_err(|error| error.to_string());
        let desired = self.desired.borrow().clone().unwrap_or_default();
        let (name, request) = match &write {
            SliceWrite::Create(slice) => (slice.name_any(), requests.create(&params, body(slice)?)),
            SliceWrite::Replace(slice) => (
                slice.name_any(),
                requests.replace(&slice.name_any(), &params, body(slice)?),
            ),
            SliceWrite::Delete(name) => (
                name.clone(),
                requests.delete(name, &DeleteParams::default()),
            ),
        };
        #[expect(clippy::disallowed_methods, reason = "a worker has no gate")]
        let result = cluster::write::<ResourceSlice>(&self.client, request).await;
        let present = self.present.get_or_insert_default();
        match (result, write) {
            (Ok(_), SliceWrite::Delete(_)) => {
                info!(slice = name, "deleted");
                present.remove(&name);
            }
            (Ok(slice), _) => {
                let stored = slice.spec.devices.clone().unwrap_or_default();
                info!(slice = name, devices = stored.len(), "published");
                self.stored_as = (desired, stored);
                present.insert(name, slice);
            }
            (Err(error), _) if error.is_gone() => drop(present.remove(&name)),
            (Err(error), _) => {
                return Err(format!(
                    "cannot write the ResourceSlice: {}",
                    with_advice(&error)
                ));
            }
        }
        self.report(self.read_error.clone());
        Ok(())
    }
}

fn why_unreadable(error: &watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status)) => {
            let error = CallError::from(kube::Error::Api(status.clone()));
            if error.is_not_found() {
                return "the cluster does not serve resource.k8s.io/v1, which Kubernetes has since 1.34".into();
            }
            format!("cannot read ResourceSlices: {}", with_advice(&error))
        }
        other => format!("cannot read ResourceSlices: {}", text::root_cause(other)),
    }
}

fn with_advice(error: &CallError) -> String {
    match error.code {
        Some(401 | 403) => format!("{error}; check that the chart has nvidia.dra.enabled"),
        _ => error.to_string(),
    }
}
