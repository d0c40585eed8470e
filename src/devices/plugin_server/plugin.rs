//! Runs one resource: carries out its lifecycle's actions, and tells it what happens.

use std::{future, mem, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tracing::{debug, info, warn};

use super::{
    endpoint::{PluginSocket, ServeError},
    lifecycle::{Lifecycle, LifecycleStep, PluginEvent},
    metrics::ResourceMetrics,
    service::{CurrentResource, PluginState},
    wire,
};
use crate::devices::sockets::{self, KUBELET_SOCKET, SocketDir, Sockets};
use crate::{devices::resource::Device, text::escape};

/// How often the list is sent again while devices are draining. Each list makes the kubelet rewrite
/// its checkpoint, which otherwise goes on naming pods that have ended.
const RESEND_INTERVAL: Duration = Duration::from_secs(10);

pub struct Plugin {
    folder: SocketDir,
    shared: Arc<PluginState>,
    current: CurrentResource,
    lifecycle: Lifecycle,
    endpoint: Option<PluginSocket>,
    /// As last seen.
    sockets: Sockets,
    /// The last warning, so that a lasting failure is logged once.
    last_warning: String,
    /// Set while devices are draining.
    resend_at: Option<Instant>,
}

impl Plugin {
    pub fn new(
        name: String,
        current: CurrentResource,
        folder: SocketDir,
        series: ResourceMetrics,
    ) -> Self {
        Self {
            folder,
            shared: Arc::new(PluginState::new(name, current.clone(), series)),
            current,
            lifecycle: Lifecycle::new(Instant::now()),
            endpoint: None,
            sockets: Sockets::new(),
            last_warning: String::new(),
            resend_at: None,
        }
    }

    /// Runs until the resource has gone, and the kubelet has been told.
    ///
    /// Dropping this tells the kubelet nothing: an empty list would wipe out the next worker's.
    pub async fn run(mut self, mut sockets: watch::Receiver<Sockets>) {
        self.update_sockets(sockets.borrow_and_update().clone());
        if !self.sockets.contains_key(KUBELET_SOCKET) {
            self.warn_once(format!(
                "there is no {KUBELET_SOCKET} yet; if the kubelet runs, check --kubelet-dir and --device-plugin-dir"
            ));
        }
        let mut offered = self.publish();
        while offered {
            let until = self.act();
            let served = async {
                match &mut self.endpoint {
                    Some(endpoint) => endpoint.serve().await,
                    None => future::pending().await,
                }
            };
            tokio::select! {
                Ok(()) = self.current.changed() => offered = self.publish(),
                Ok(()) = sockets.changed() => self.update_sockets(sockets.borrow_and_update().clone()),
                outcome = served => match outcome {
                    Ok(event) => self.handle(event),
                    Err(error) => self.fail(error),
                },
                Some(()) = OptionFuture::from(until.map(sleep_until)) => {}
                Some(()) = OptionFuture::from(self.resend_at.map(sleep_until)) => {
                    self.resend_at = Some(Instant::now() + RESEND_INTERVAL);
                    self.shared.list.send_modify(|_| {});
                }
            }
        }
        info!(resource = self.shared.name, "withdrawn");
        self.shared.list.send_replace(None);
        OptionFuture::from(self.endpoint.map(PluginSocket::finish)).await;
    }

    /// Does all that is due, and returns when more will be.
    fn act(&mut self) -> Option<Instant> {
        loop {
            match self.lifecycle.next(Instant::now()) {
                LifecycleStep::Listen => {
                    match PluginSocket::listen(&self.folder, self.shared.clone()) {
                        Ok(endpoint) => self.endpoint = Some(endpoint),
                        Err(error) => {
                            self.fail(ServeError(
                                PluginEvent::SocketLost,
                                format!("cannot listen: {error}"),
                            ));
                        }
                    }
                }
                LifecycleStep::Register => match &mut self.endpoint {
                    // The kubelet would spend ten seconds dialling a socket that is not there.
                    Some(endpoint) if endpoint.file.is_in_place() => {
                        endpoint.register(self.folder.clone(), &self.shared.name);
                    }
                    _ => self.handle(PluginEvent::SocketLost),
                },
                LifecycleStep::Close => self.endpoint = None,
                LifecycleStep::Wait(until) => return until,
            }
        }
    }

    fn update_sockets(&mut self, sockets: Sockets) {
        let before = mem::replace(&mut self.sockets, sockets);
        if (self.endpoint.as_ref()).is_some_and(|endpoint| !endpoint.file.is_in_place()) {
            self.handle(PluginEvent::SocketLost);
        }
        match self.sockets.get(KUBELET_SOCKET) {
            now if now == before.get(KUBELET_SOCKET) => {}
            Some(_) => self.handle(PluginEvent::KubeletStarted),
            None => self.handle(PluginEvent::KubeletStopped),
        }
        // If two plugins serve one resource, the kubelet keeps the last list that it got, even
        // after its sender has left. So send ours again when another plugin's socket disappears.
        let mut gone = before.keys().filter(|it| !self.sockets.contains_key(*it));
        if gone.any(|socket| sockets::may_serve(socket, &self.shared.name)) {
            self.shared.list.send_modify(|_| {});
        }
    }

    fn handle(&mut self, event: PluginEvent) {
        let resource = &self.shared.name;
        debug!(resource, ?event, "device plugin event");
        let was_registered = self.lifecycle.is_registered();
        self.lifecycle.handle(event, Instant::now());
        let is_registered = self.lifecycle.is_registered();
        self.shared.series.registered.set(is_registered.into());
        if is_registered && !was_registered {
            info!(resource, "registered with the kubelet");
            self.last_warning.clear();
        } else if was_registered && !is_registered {
            let cause = match event {
                PluginEvent::SocketLost => "the socket has gone",
                PluginEvent::KubeletStarted => "there is a new kubelet",
                _ => "the kubelet hung up",
            };
            info!(resource, cause, "registering again");
        }
    }

    fn fail(&mut self, ServeError(event, cause): ServeError) {
        self.warn_once(cause);
        self.handle(event);
    }

    fn warn_once(&mut self, cause: String) {
        if cause != self.last_warning {
            let (resource, folder) = (&self.shared.name, self.folder.0.to_string_lossy());
            warn!(
                resource,
                folder = escape(&folder),
                cause,
                "not registered; still trying"
            );
            self.last_warning = cause;
        }
    }

    /// Sends the newest devices, if they differ. False if the resource has gone.
    fn publish(&mut self) -> bool {
        let Some(resource) = self.current.borrow_and_update().clone() else {
            return false;
        };
        let (all, list) = (resource.devices(), wire::list(resource.devices()));
        // The kubelet's list does not distinguish an unhealthy device from a cordoned one.
        let (listed, cordoned) = (&all[..list.devices.len()], i64::from(resource.cordoned()));
        let draining = i64::from(resource.draining());
        let (healthy, unhealthy) = (
            count(listed, true),
            (count(listed, false) - cordoned - draining).max(0),
        );
        self.shared.series.draining.set(draining);
        if draining == 0 || self.resend_at.is_none() {
            self.resend_at = (draining > 0).then(|| Instant::now() + RESEND_INTERVAL);
        }
        self.shared.series.healthy.set(healthy);
        self.shared.series.unhealthy.set(unhealthy);
        self.shared.series.cordoned.set(cordoned);
        if self.shared.list.borrow().as_ref() == Some(&list) {
            return true;
        }
        let resource = &self.shared.name;
        if listed.len() < all.len() {
            let left_out = all.len() - listed.len();
            warn!(
                resource,
                left_out, "more devices than the kubelet takes in one list"
            );
        }
        info!(resource, healthy, unhealthy, cordoned, draining, "offering");
        self.shared.list.send_replace(Some(list));
        true
    }
}

fn count(devices: &[Device], healthy: bool) -> i64 {
    (devices.iter().map(|it| i64::from(it.healthy == healthy))).sum()
}
