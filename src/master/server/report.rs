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
    auth::{Authenticator, Worker},
    middleware::{attached, ending},
};
use crate::{
    api::{
        dial::BOOT_ID_HEADER,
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

/// An upload counts against its node's rate as one message for each this many bytes.
const BYTES_PER_MESSAGE: usize = 32 << 10;
/// To decode this much takes about as long as to hand it to another thread.
const SMALL_UPLOAD_BYTES: usize = 16 << 10;

/// Boxed, since a channel keeps room for 32 however few it may hold.
type Answer = Result<Box<master_message::Kind>, Status>;

fn message(answer: Answer) -> Result<v1::MasterMessage, Status> {
    answer.map(|kind| v1::MasterMessage { kind: Some(*kind) })
}

pub struct ReportServer {
    pub leadership: Leadership,
    pub ending: CancellationToken,
    pub authenticator: Arc<Authenticator>,
    /// Held while a large upload is decoded. In a new cluster many bring the same sets at once, and
    /// all but the first then find them in the pool.
    pub decoding: Arc<Mutex<()>>,
}

#[tonic::async_trait]
impl ReportService for ReportServer {
    type ConnectStream = BoxStream<'static, Result<v1::MasterMessage, Status>>;

    async fn connect(
        &self,
        request: Request<Streaming<v1::WorkerMessage>>,
    ) -> Result<Response<Self::ConnectStream>, Status> {
        let worker: Arc<Worker> = attached(request.extensions())?;
        let pass = attached::<Connection>(request.extensions())?.admit();
        let (answers, outgoing) = mpsc::channel(2);
        // Kept aside, so that the stream can be ended even if the worker has stopped reading.
        let last_word = answers
            .clone()
            .reserve_owned()
            .await
            .map_err(|_| ending())?;
        let handler = attached::<LeaderServices>(request.extensions())?.reports;
        let boot_id = request.metadata().get(BOOT_ID_HEADER);
        let boot_id = boot_id.and_then(|id| Some(text::shorten(id.to_str().ok()?, 64)));
        let identity = Arc::new(identify(&handler, &worker, boot_id).await?);
        let (id, node_changes) = handler.store.reports.open(&worker.node, identity.clone());
        let mut session = Session {
            handler: handler.clone(),
            authenticator: self.authenticator.clone(),
            identity: identity.clone(),
            worker,
            id,
        };

        let (leadership, is_ending) = (self.leadership.clone(), self.ending.clone());
        tokio::spawn(async move {
            let node = session.worker.node.clone();
            let end = tokio::select! {
                // So that a worker has its settings by the time that its first report is answered.
                biased;
                () = is_ending.cancelled() => Err(ending()),
                () = handler.held_lease.ended() => Err(leadership.check().map_or_else(Status::from, |()| ending())),
                status = follow_node(&handler, &node, &identity, node_changes, answers.clone()) => Err(status),
                end = session.run(request.into_inner(), answers) => end,
            };
            debug!(node, ?end, "a worker's stream ended");
            drop((session, pass));
            if let Err(status) = end {
                last_word.send(Err(status));
            }
        });
        Ok(Response::new(
            ReceiverStream::new(outgoing).map(message).boxed(),
        ))
    }

    async fn upload(
        &self,
        request: Request<v1::UploadRequest>,
    ) -> Result<Response<v1::UploadResponse>, Status> {
        let worker: Arc<Worker> = attached(request.extensions())?;
        let handler = attached::<LeaderServices>(request.extensions())?.reports;
        let encoded = request.into_inner().sets;
        let bytes = encoded.iter().map(Vec::len).sum::<usize>();
        for _ in 0..bytes / BYTES_PER_MESSAGE {
            worker.allowance.rate.take().await;
        }
        let refuse =
            |reason: String| Status::invalid_argument(handler.refuse(&worker.node, reason));
        // The labels are one more.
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
            let turn = self.decoding.clone().lock_owned().await;
            let decoding = tokio::task::spawn_blocking(move || (decode(), turn).0);
            decoding.await.map_err(|_| ending())?
        };
        let sets = decoded.map_err(|error| refuse(error.to_string()))?;
        if !handler.store.reports.hold_upload(&worker.node, sets) {
            return Err(Status::failed_precondition("the node has no stream open"));
        }
        Ok(Response::new(v1::UploadResponse {}))
    }
}

/// Ties a new stream to the Node as it is now, or refuses it.
async fn identify(
    handler: &ReportHandler,
    worker: &Worker,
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
    // Boxed, or every call would keep room for a write.
    Box::pin(handler.forgotten.clear(&worker.node)).await.map_err(|error| {
        Status::unavailable(format!(
            "an admin has said `forget`, and ConfigMap {STATE_OBJECT} cannot be written to undo that: {error}"
        ))
    })?;
    Ok(identity)
}

/// Relays the Node's settings, and returns why the stream must end. While there is no Node, or the
/// cordons are unknown, the worker keeps what it last heard.
async fn follow_node(
    handler: &ReportHandler,
    name: &str,
    identity: &NodeIdentity,
    mut node_changes: watch::Receiver<()>,
    answers: mpsc::Sender<Answer>,
) -> Status {
    let mut sent = None;
    loop {
        let unsent = {
            let node = handler.store.cache.nodes.get(name);
            if let Some(Err(reason)) = node.as_ref().map(|node| identity.check(node)) {
                return Status::failed_precondition(reason);
            }
            let settings = node.and_then(|node| handler.settings(name, &node));
            settings.filter(|settings| sent.as_ref() != Some(settings))
        };
        tokio::select! {
            biased;
            (Ok(slot), Some(settings)) = async { (answers.reserve().await, &unsent) }, if unsent.is_some() => {
                slot.send(Ok(master_message::Kind::NodeSettings(settings.clone()).into()));
                sent = Some(settings.clone());
            }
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
    Status::aborted("a newer stream has spoken for this node; is a second worker running on it?")
}

/// One open stream.
struct Session {
    handler: Arc<ReportHandler>,
    identity: Arc<NodeIdentity>,
    authenticator: Arc<Authenticator>,
    worker: Arc<Worker>,
    id: StreamId,
}

impl Drop for Session {
    fn drop(&mut self) {
        let (store, node) = (&self.handler.store, &self.worker.node);
        store
            .reports
            .close(node, self.id, store.cache.nodes.get(node).is_some());
    }
}

impl Session {
    async fn run(
        &mut self,
        mut incoming: Streaming<v1::WorkerMessage>,
        answers: mpsc::Sender<Answer>,
    ) -> Result<(), Status> {
        loop {
            let expires = self.worker.expires;
            let step = async {
                // Not reading is what slows down a worker that floods.
                self.worker.allowance.rate.take().await;
                let Some(message) = incoming.message().await? else {
                    return Ok(false);
                };
                match message.kind {
                    Some(worker_message::Kind::Report(report)) => {
                        let ack = Box::new(master_message::Kind::Ack(self.take(report)?));
                        return Ok(answers.send(Ok(ack)).await.is_ok());
                    }
                    Some(worker_message::Kind::Token(token)) => {
                        // Boxed, or every stream would keep room for a review.
                        Box::pin(self.renew(&token)).await?;
                    }
                    Some(worker_message::Kind::DeviceHealth(health)) => {
                        (self.handler).take_health(&self.worker.node, self.id, health)?;
                    }
                    Some(worker_message::Kind::Topology(report)) => {
                        (self.handler).take_topology(&self.worker.node, self.id, report)?;
                    }
                    Some(worker_message::Kind::Gpus(list)) => {
                        (self.handler).take_gpus(&self.worker.node, self.id, list)?;
                    }
                    // From a newer worker.
                    None => {}
                }
                Ok::<_, Status>(true)
            };
            let goes_on = tokio::time::timeout_at(expires, step).await;
            if !goes_on.map_err(|_| Status::unauthenticated("the token has expired"))?? {
                return Ok(());
            }
        }
    }

    fn take(&self, report: v1::Report) -> Result<v1::Ack, Status> {
        self.must_be_for(&report.node_name)?;
        let (sequence, boot_id) = (report.sequence, self.identity.boot_id.clone());
        let result = (self.handler).take_report(&self.worker.node, self.id, report, boot_id)?;
        Ok(v1::Ack {
            sequence,
            result: Some(result),
        })
    }

    async fn renew(&mut self, token: &str) -> Result<(), Status> {
        match self.authenticator.worker(token, None).await {
            Ok(worker) => {
                self.must_be_for(&worker.node)?;
                self.worker = worker;
                Ok(())
            }
            // The old token is still good. When it ends, the worker connects with the new one.
            Err(status) if matches!(status.code(), Code::Unavailable | Code::ResourceExhausted) => {
                Ok(())
            }
            Err(status) => Err(status),
        }
    }

    fn must_be_for(&self, node: &str) -> Result<(), Status> {
        if node == self.worker.node {
            return Ok(());
        }
        let (ours, theirs) = (&self.worker.node, text::escape(&text::shorten(node, 253)));
        Err(Status::permission_denied(format!(
            "the stream's token speaks for node {ours}, not for \"{theirs}\""
        )))
    }
}
