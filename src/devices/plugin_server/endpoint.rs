//! One socket: its connections, and the call that tells the kubelet of it.

use std::{io, sync::Arc, time::Duration};

use futures::future::{BoxFuture, Fuse, FutureExt};
use tokio::{net::UnixListener, sync::mpsc, task::JoinSet, time::timeout};
use tonic::service::Routes;

use super::{
    lifecycle::PluginEvent,
    service::{PluginService, PluginState},
    wire::{
        self, RegisterRequest, device_plugin_server::DevicePluginServer,
        registration_client::RegistrationClient,
    },
};
use crate::{
    api::dial,
    devices::sockets::{self, KUBELET_SOCKET, MAX_CONNECTIONS, SocketDir, SocketFile},
    text,
};

/// The kubelet allows itself ten seconds to dial back.
const REGISTER_DEADLINE: Duration = Duration::from_secs(15);
/// How long the kubelet has to read the final, empty list and close the connection.
const HANG_UP_DEADLINE: Duration = Duration::from_secs(1);

/// A failure: the event for the lifecycle, and the cause for the log.
pub struct ServeError(pub PluginEvent, pub String);

/// Dropping it removes the socket, and cuts every connection and call.
pub struct PluginSocket {
    pub file: SocketFile,
    listener: UnixListener,
    routes: Routes,
    events: mpsc::UnboundedReceiver<PluginEvent>,
    connections: JoinSet<()>,
    registration: Fuse<BoxFuture<'static, Result<PluginEvent, ServeError>>>,
}

impl PluginSocket {
    pub fn listen(folder: &SocketDir, shared: Arc<PluginState>) -> io::Result<Self> {
        let (file, listener) = folder.listen(&shared.name, ".sock")?;
        let (sender, events) = mpsc::unbounded_channel();
        Ok(Self {
            file,
            listener,
            routes: Routes::new(DevicePluginServer::new(PluginService {
                shared,
                events: sender,
            })),
            events,
            connections: JoinSet::new(),
            registration: Fuse::terminated(),
        })
    }

    /// Starts a call to `Register`. [`Self::serve`] returns its result.
    pub fn register(&mut self, folder: SocketDir, resource: &str) {
        let request = RegisterRequest {
            version: wire::VERSION.into(),
            endpoint: self.file.name.clone(),
            resource_name: resource.into(),
            options: Some(wire::OPTIONS),
        };
        self.registration = register(folder, request).boxed().fuse();
    }

    /// Serves until something happens. Cancel-safe.
    pub async fn serve(&mut self) -> Result<PluginEvent, ServeError> {
        loop {
            tokio::select! {
                Some(event) = self.events.recv() => return Ok(event),
                outcome = &mut self.registration => return outcome,
                Some(_) = self.connections.join_next() => {}
                accepted = self.listener.accept(), if self.connections.len() < MAX_CONNECTIONS => {
                    let (stream, _) = accepted.map_err(|error| {
                        ServeError(PluginEvent::SocketLost, format!("cannot accept a connection: {error}"))
                    })?;
                    self.connections.spawn(sockets::serve(stream, self.routes.clone()));
                }
            }
        }
    }

    /// Waits for the kubelet to hang up, as it does once it has read a stream to its end.
    pub async fn finish(mut self) {
        let hung_up = async { while self.connections.join_next().await.is_some() {} };
        let _ = timeout(HANG_UP_DEADLINE, hung_up).await;
    }
}

async fn register(folder: SocketDir, request: RegisterRequest) -> Result<PluginEvent, ServeError> {
    let call = async {
        let channel = folder.channel(KUBELET_SOCKET).await.map_err(|error| {
            let cause = text::root_cause(&error);
            ServeError(
                PluginEvent::Unreachable,
                format!("cannot reach the kubelet: {cause}"),
            )
        })?;
        let reply = RegistrationClient::new(channel).register(request).await;
        reply.map(|_| PluginEvent::Accepted).map_err(|status| {
            let cause = dial::describe(&status);
            ServeError(
                PluginEvent::Refused,
                format!("the kubelet answered {cause}"),
            )
        })
    };
    timeout(REGISTER_DEADLINE, call).await.map_err(|_| {
        let cause = format!("the kubelet did not answer within {REGISTER_DEADLINE:?}");
        ServeError(PluginEvent::Refused, cause)
    })?
}
