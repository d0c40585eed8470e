//! The gRPC service for workers.

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};
use tokio::sync::{Mutex, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Status, Streaming};
use tracing::debug;

use super::{
    LeaderServices, ReportHandler,
    auth::{AuthenticatedWorker, Authenticator},
    middleware::{extension, shutting_down},
};
use crate::{
    api::{
        dial::{BOOT_ID_HEADER, ONESHOT_HEADER},
        sets::MAX_REPORT_SETS,
        v1::{self, master_message, report_service_server::ReportService, worker_message},
    },
    master::{
        cache::{NodeIdentity, StreamId, Superseded},
        leader::Leadership,
        state::STATE_OBJECT,
    },
    ops::pre_auth::Connection,
    text,
};

/// An upload counts against its node's rate limit as one message for every this many bytes.
const BYTES_PER_MESSAGE: usize = 32 << 10;
/// An upload up to this size is decoded in place, since handing it to another thread would take
/// about as long.
const SMALL_UPLOAD_BYTES: usize = 16 << 10;

/// A message for a worker, or the status that ends its stream. It is boxed because a tokio channel
/// allocates room for 32 items however small its capacity is.
type Outgoing = Result<Box<master_message::Kind>, Status>;

fn into_message(outgoing: Outgoing) -> Result<v1::MasterMessage, Status> {
    outgoing.map(|kind| v1::MasterMessage { kind: Some(*kind) })
}

/// Implements `ReportService`.
pub struct ReportServer {
    pub leadership: Leadership,
    pub shutdown: CancellationToken,
    pub authenticator: Arc<Authenticator>,
    /// Held while a large upload is decoded. In a new cluster many workers upload the same sets at
    /// once, and all but the first then find them already in the pool.
    pub decoding: Arc<Mutex<()>>,
}

#[tonic::async_trait]
impl ReportService for ReportServer {
    type ConnectStream = BoxStream<'static, Result<v1::MasterMessage, Status>>;

    async fn connect(
        &self,
        request: Request<Streaming<v1::WorkerMessage>>,
    ) -> Result<Response<Self::ConnectStream>, Status> {
        let worker: Arc<AuthenticatedWorker> = extension(request.extensions())?;
        let authenticated =
            extension::<Connection>(request.extensions())?.begin_authenticated_call();
        let (sender, receiver) = mpsc::channel(2);
        // Reserve room for the final status, so that the stream can be ended even if the worker has
        // stopped reading.
        let final_status = sender
            .clone()
            .reserve_owned()
            .await
            .map_err(|_| shutting_down())?;
        let handler = extension::<LeaderServices>(request.extensions())?.reports;
        let boot_id = request.metadata().get(BOOT_ID_HEADER);
        let boot_id = boot_id.and_then(|id| Some(text::shorten(id.to_str().ok()?, 64)));
        let identity = Arc::new(bind_to_node(&handler, &worker, boot_id).await?);
        let (id, node_changes) = handler.store.reports.open(&worker.node, identity.clone());
        if request.metadata().contains_key(ONESHOT_HEADER) {
            handler.store.reports.mark_oneshot(&worker.node);
        }
        let mut stream = WorkerStream {
            handler: handler.clone(),
            authenticator: self.authenticator.clone(),
            identity: identity.clone(),
            worker,
            id,
        };

        let (leadership, shutdown) = (self.leadership.clone(), self.shutdown.clone());
        tokio::spawn(async move {
            let node = stream.worker.node.clone();
            let end = tokio::select! {
                // Polling in order ensures that a worker gets its settings before its first report
                // is acknowledged.
                biased;
                () = shutdown.cancelled() => Err(shutting_down()),
                () = handler.held_lease.ended() => Err(leadership.check().map_or_else(Status::from, |()| shutting_down())),
                status = relay_node_settings(&handler, &node, &identity, node_changes, sender.clone()) => Err(status),
                end = stream.run(request.into_inner(), sender) => end,
            };
            debug!(node, ?end, "a worker's stream ended");
            drop((stream, authenticated));
            if let Err(status) = end {
                final_status.send(Err(status));
            }
        });
        Ok(Response::new(
            ReceiverStream::new(receiver).map(into_message).boxed(),
        ))
    }

    async fn upload(
        &self,
        request: Request<v1::UploadRequest>,
    ) -> Result<Response<v1::UploadResponse>, Status> {
        let worker: Arc<AuthenticatedWorker> = extension(request.extensions())?;
        let handler = extension::<LeaderServices>(request.extensions())?.reports;
        let encoded = request.into_inner().sets;
        let bytes = encoded.iter().map(Vec::len).sum::<usize>();
        for _ in 0..bytes / BYTES_PER_MESSAGE {
            worker.limits.rate.take().await;
        }
        let refuse =
            |reason: String| Status::invalid_argument(handler.refuse(&worker.node, reason));
        // The labels travel as one extra set.
        if encoded.len() > MAX_REPORT_SETS + 1 {
            return Err(refuse(format!(
                "the upload has {} sets; the limit is {MAX_REPORT_SETS}",
                encoded.len()
            )));
        }
        let cache = handler.store.cache.clone();
        let decode = move || cache.sets.insert(&encoded);
        let decoded = if bytes <= SMALL_UPLOAD_BYTES {
            decode()
        } else {
            let guard = self.decoding.clone().lock_owned().await;
            let decoding = tokio::task::spawn_blocking(move || (decode(), guard).0);
            decoding.await.map_err(|_| shutting_down())?
        };
        let sets = decoded.map_err(|error| refuse(error.to_string()))?;
        if !handler.store.reports.retain_upload(&worker.node, sets) {
            return Err(Status::failed_precondition("the node has no stream open"));
        }
        Ok(Response::new(v1::UploadResponse {}))
    }
}

/// Binds a new stream to the current Node object, or refuses it if the worker belongs to another.
async fn bind_to_node(
    handler: &ReportHandler,
    worker: &AuthenticatedWorker,
    boot_id: Option<String>,
) -> Result<NodeIdentity, Status> {
    let node = handler.store.cache.nodes.get(&worker.node);
    let uids = [
        node.as_ref().map(|node| node.uid.clone()),
        worker.node_uid.clone(),
    ];
    let identity = NodeIdentity {
        node_uids: uids.into_iter().flatten().collect(),
        boot_id: boot_id.filter(|id| !id.is_empty()),
    };
    if let Some(Err(reason)) = node.map(|node| identity.check(&node)) {
        return Err(Status::failed_precondition(
            handler.refuse(&worker.node, reason),
        ));
    }
    // Without the box, every call's future would reserve space for an API write.
    Box::pin(handler.forgotten.clear(&worker.node)).await.map_err(|error| {
        Status::unavailable(format!(
            "an admin has run `forget` for this node, and ConfigMap {STATE_OBJECT} cannot be written to undo that: {error}"
        ))
    })?;
    Ok(identity)
}

/// Sends the worker its Node's settings whenever they change, and returns the reason when the
/// stream must end. While there is no Node, or the cordons are unknown, it sends nothing, and the
/// worker keeps its last settings.
async fn relay_node_settings(
    handler: &ReportHandler,
    name: &str,
    identity: &NodeIdentity,
    mut node_changes: watch::Receiver<()>,
    sender: mpsc::Sender<Outgoing>,
) -> Status {
    let (mut sent, mut pause) = (None, handler.pause.clone());
    loop {
        let unsent = {
            let node = handler.store.cache.nodes.get(name);
            if let Some(Err(reason)) = node.as_ref().map(|node| identity.check(node)) {
                return Status::failed_precondition(reason);
            }
            let settings = node.map(|node| handler.settings(name, &node));
            settings.filter(|settings| sent.as_ref() != Some(settings))
        };
        tokio::select! {
            biased;
            (Ok(slot), Some(settings)) = async { (sender.reserve().await, &unsent) }, if unsent.is_some() => {
                let kind = if settings.cordons_unknown {
                    master_message::Kind::PartialNodeSettings
                } else {
                    master_message::Kind::NodeSettings
                };
                slot.send(Ok(kind(settings.clone()).into()));
                sent = Some(settings.clone());
            }
            Ok(()) = pause.changed() => {}
            result = node_changes.changed() => if result.is_err() {
                return superseded();
            }
        }
    }
}

impl From<Superseded> for Status {
    fn from(Superseded: Superseded) -> Self {
        superseded()
    }
}

fn superseded() -> Status {
    Status::aborted(
        "a newer stream has taken over for this node; is a second worker running on it?",
    )
}

/// One worker's open stream. Dropping it marks the worker as disconnected.
struct WorkerStream {
    handler: Arc<ReportHandler>,
    identity: Arc<NodeIdentity>,
    authenticator: Arc<Authenticator>,
    worker: Arc<AuthenticatedWorker>,
    id: StreamId,
}

impl Drop for WorkerStream {
    fn drop(&mut self) {
        let (store, node) = (&self.handler.store, &self.worker.node);
        store
            .reports
            .close(node, self.id, store.cache.nodes.get(node).is_some());
    }
}

impl WorkerStream {
    /// Handles the worker's messages until it closes the stream, breaks a rule, or its token
    /// expires.
    async fn run(
        &mut self,
        mut incoming: Streaming<v1::WorkerMessage>,
        sender: mpsc::Sender<Outgoing>,
    ) -> Result<(), Status> {
        loop {
            let expires = self.worker.expires;
            let step = async {
                // Waiting before each read applies backpressure to a worker that sends too much.
                self.worker.limits.rate.take().await;
                let Some(message) = incoming.message().await? else {
                    return Ok(false);
                };
                match message.kind {
                    Some(worker_message::Kind::Report(report)) => {
                        let ack = Box::new(master_message::Kind::Ack(self.acknowledge(report)?));
                        return Ok(sender.send(Ok(ack)).await.is_ok());
                    }
                    Some(worker_message::Kind::Token(token)) => {
                        // Without the box, every stream would reserve space for a review.
                        Box::pin(self.renew_token(&token)).await?;
                    }
                    Some(worker_message::Kind::DeviceHealth(health)) => {
                        (self.handler).handle_health(&self.worker.node, self.id, health)?;
                    }
                    Some(worker_message::Kind::Topology(report)) => {
                        (self.handler).handle_topology(&self.worker.node, self.id, report)?;
                    }
                    Some(worker_message::Kind::Gpus(list)) => {
                        (self.handler).handle_gpus(&self.worker.node, self.id, list)?;
                    }
                    Some(worker_message::Kind::CommandResult(result)) => {
                        (self.handler.store.reports).finish_command(&self.worker.node, result);
                    }
                    // A newer worker has sent a kind of message that this master does not know.
                    None => {}
                }
                Ok::<_, Status>(true)
            };
            let is_open = tokio::time::timeout_at(expires, step).await;
            if !is_open.map_err(|_| Status::unauthenticated("the token has expired"))?? {
                return Ok(());
            }
        }
    }

    fn acknowledge(&self, report: v1::Report) -> Result<v1::Ack, Status> {
        self.check_node(&report.node_name)?;
        let (sequence, boot_id) = (report.sequence, self.identity.boot_id.clone());
        let result = (self.handler).handle_report(&self.worker.node, self.id, report, boot_id)?;
        Ok(v1::Ack {
            sequence,
            result: Some(result),
        })
    }

    /// Switches the stream to a new token for the same node.
    async fn renew_token(&mut self, token: &str) -> Result<(), Status> {
        match self.authenticator.worker(token, None).await {
            Ok(worker) => {
                self.check_node(&worker.node)?;
                self.worker = worker;
                Ok(())
            }
            // The old token is still valid. When it expires, the worker reconnects with the new
            // one.
            Err(status) if matches!(status.code(), Code::Unavailable | Code::ResourceExhausted) => {
                Ok(())
            }
            Err(status) => Err(status),
        }
    }

    fn check_node(&self, node: &str) -> Result<(), Status> {
        if node == self.worker.node {
            return Ok(());
        }
        let (ours, theirs) = (&self.worker.node, text::escape(&text::shorten(node, 253)));
        Err(Status::permission_denied(format!(
            "the stream's token speaks for node {ours}, not for \"{theirs}\""
        )))
    }
}
