//! The driver's socket in the kubelet's folder `plugins_registry`, and the calls on it.
//!
//! One socket has all services, so the kubelet needs no path on the host. Its name is never used
//! twice, so workers may overlap.

use std::{io, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream::BoxStream};
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use tokio::{net::UnixListener, sync::watch, task::JoinSet, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, service::Routes};
use tracing::{info, warn};

use super::{
    offer::{DeviceState, DraOffer},
    preparer::Preparer,
    wire::{
        dra::{
            self,
            dra_plugin_server::{DraPlugin, DraPluginServer},
        },
        health::{
            self,
            dra_resource_health_server::{DraResourceHealth, DraResourceHealthServer},
        },
        registration::{
            self,
            registration_server::{Registration, RegistrationServer},
        },
    },
};
use crate::{
    devices::{
        holders::ClaimRef,
        sockets::{self, MAX_CONNECTIONS, SocketDir, SocketFile},
    },
    text::{escape, shorten},
};

/// Where a message about a device's health is cut. The kubelet takes 1,024 bytes.
const MAX_MESSAGE_BYTES: usize = 1000;
/// To register a plugin, the kubelet sends the socket's path, percent-encoded, as HTTP/2's `:authority`.
/// `h2` refuses such a host name. With this suffix the path is the part before `@`, where it is valid.
const SOCKET_SUFFIX: &str = "@reg.sock";
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

/// What the kubelet has last said of our registration, if anything.
pub type RegistrationResult = Option<Result<(), String>>;

/// Dropping it removes the socket, which unregisters the driver.
pub struct DriverSocket {
    pub file: SocketFile,
    pub registration: watch::Receiver<RegistrationResult>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct DriverService {
    preparer: Arc<Preparer>,
    registration: watch::Sender<RegistrationResult>,
    failures: Counter,
}

impl DriverSocket {
    pub fn listen(folder: &SocketDir, preparer: Preparer, failures: Counter) -> io::Result<Self> {
        let (file, listener) = folder.listen(preparer.driver, SOCKET_SUFFIX)?;
        let service = DriverService {
            preparer: Arc::new(preparer),
            registration: watch::Sender::default(),
            failures,
        };
        Ok(Self {
            file,
            registration: service.registration.subscribe(),
            _task: AbortOnDropHandle::new(tokio::spawn(async move {
                tokio::join!(service.preparer.keep_verifying(), serve(listener, &service));
            })),
        })
    }
}

async fn serve(listener: UnixListener, service: &DriverService) {
    let routes = Routes::new(RegistrationServer::new(service.clone()))
        .add_service(DraPluginServer::new(service.clone()))
        .add_service(DraResourceHealthServer::new(service.clone()));
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(connections.spawn(sockets::serve(stream, routes.clone()))),
                Err(error) => {
                    warn!(%error, "cannot accept the kubelet's connection");
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

#[tonic::async_trait]
impl Registration for DriverService {
    async fn get_info(
        &self,
        _: Request<registration::InfoRequest>,
    ) -> Result<Response<registration::PluginInfo>, Status> {
        Ok(Response::new(registration::PluginInfo {
            r#type: "DRAPlugin".into(),
            name: self.preparer.driver.into(),
            endpoint: String::new(),
            supported_versions: vec!["v1.DRAPlugin".into(), "v1alpha1.DRAResourceHealth".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::RegistrationStatus>,
    ) -> Result<Response<registration::RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        let result = if status.plugin_registered {
            info!(driver = self.preparer.driver, "registered with the kubelet");
            Ok(())
        } else {
            Err(status.error)
        };
        self.registration.send_replace(Some(result));
        Ok(Response::new(registration::RegistrationStatusResponse {}))
    }
}

impl From<dra::Claim> for ClaimRef {
    fn from(
        dra::Claim {
            namespace,
            uid,
            name,
        }: dra::Claim,
    ) -> Self {
        Self {
            namespace,
            name,
            uid,
        }
    }
}

impl DriverService {
    async fn prepare(&self, claim: ClaimRef) -> (String, dra::PrepareResult) {
        let mut result = dra::PrepareResult::default();
        match self.preparer.prepare(&claim).await {
            Ok(devices) => {
                let names: Vec<_> = devices.iter().map(|it| it.name.as_str()).collect();
                info!(%claim, devices = names.join(","), "prepared");
                result
                    .devices
                    .extend(devices.into_iter().map(|it| dra::Device {
                        request_names: vec![it.request],
                        pool_name: self.preparer.node.clone(),
                        device_name: it.name,
                        cdi_device_ids: vec![it.cdi_name],
                    }));
            }
            Err(cause) => {
                warn!(%claim, cause = escape(&cause), "cannot prepare");
                self.failures.inc();
                result.error = cause;
            }
        }
        (claim.uid, result)
    }

    async fn unprepare(&self, claim: ClaimRef) -> (String, dra::UnprepareResult) {
        let result = self.preparer.unprepare(&claim).await;
        match &result {
            Ok(()) => info!(%claim, "unprepared"),
            Err(cause) => warn!(%claim, cause = escape(cause), "cannot unprepare"),
        }
        let error = result.err().unwrap_or_default();
        (claim.uid, dra::UnprepareResult { error })
    }
}

#[tonic::async_trait]
impl DraPlugin for DriverService {
    async fn node_prepare_resources(
        &self,
        request: Request<dra::ClaimsRequest>,
    ) -> Result<Response<dra::NodePrepareResourcesResponse>, Status> {
        let claims = request.into_inner().claims.into_iter();
        let results = join_all(claims.map(|claim| self.prepare(claim.into()))).await;
        let claims = results.into_iter().collect();
        Ok(Response::new(dra::NodePrepareResourcesResponse { claims }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<dra::ClaimsRequest>,
    ) -> Result<Response<dra::NodeUnprepareResourcesResponse>, Status> {
        let claims = request.into_inner().claims.into_iter();
        let results = join_all(claims.map(|claim| self.unprepare(claim.into()))).await;
        let claims = results.into_iter().collect();
        Ok(Response::new(dra::NodeUnprepareResourcesResponse {
            claims,
        }))
    }
}

#[tonic::async_trait]
impl DraResourceHealth for DriverService {
    type NodeWatchResourcesStream =
        BoxStream<'static, Result<health::NodeWatchResourcesResponse, Status>>;

    /// Sends a message for each offer. The provider makes one every few seconds.
    async fn node_watch_resources(
        &self,
        _: Request<health::NodeWatchResourcesRequest>,
    ) -> Result<Response<Self::NodeWatchResourcesStream>, Status> {
        let (mut offers, pool) = (self.preparer.offers.clone(), self.preparer.node.clone());
        offers.mark_changed();
        let offers = futures::stream::unfold(offers, |mut offers| async move {
            offers.changed().await.ok()?;
            let offer = offers.borrow_and_update().clone();
            Some((offer, offers))
        });
        let messages = offers
            .filter_map(move |offer| std::future::ready(offer.map(|it| Ok(health_of(&it, &pool)))));
        Ok(Response::new(messages.boxed()))
    }
}

fn health_of(offer: &DraOffer, pool: &str) -> health::NodeWatchResourcesResponse {
    let devices = offer.devices.iter().map(|device| {
        let (status, message) = match &device.state {
            DeviceState::Unhealthy(reason) => (health::HealthStatus::Unhealthy, reason.as_str()),
            _ => (health::HealthStatus::Healthy, ""),
        };
        health::DeviceHealth {
            device: Some(health::DeviceIdentifier {
                pool_name: pool.into(),
                device_name: device.spec.name.clone(),
            }),
            health: status.into(),
            last_updated_time: Timestamp::now().as_second(),
            message: shorten(message, MAX_MESSAGE_BYTES),
        }
    });
    health::NodeWatchResourcesResponse {
        devices: devices.collect(),
    }
}
