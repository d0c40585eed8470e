//! Each node's worker: its streams, and the last report that was accepted.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use dashmap::DashMap;
use jiff::Timestamp;
use tokio::{
    sync::{oneshot, watch},
    time::Instant,
};

use super::{
    admission::StoredReport,
    connections::ConnectionHistory,
    devices::DeviceHealthStates,
    topology::{DesiredTopology, ReportedTopology},
};
use crate::{
    api::v1::{DeviceCommand, DeviceCommandResult, GpuList},
    features::FeatureSet,
    rules::node::NodeView,
    text,
};

/// Two workers overlap in a rollout, and a dead connection takes a while to be noticed. Past this
/// many, a node's oldest stream is ended.
const MAX_STREAMS: usize = 4;

/// Identifies a worker's stream. Later streams have higher numbers.
pub type StreamId = u64;

/// The Node object, and the boot of the machine, that a stream may report for.
#[derive(Clone, Debug, Default)]
pub struct NodeIdentity {
    /// The UID that the Node had when the stream's token was reviewed, and the UID in the token.
    pub node_uids: Vec<String>,
    pub boot_id: Option<String>,
}

impl NodeIdentity {
    /// Checks that the stream may report for `node`. The error says why not.
    pub fn check(&self, node: &NodeView) -> Result<(), String> {
        match (&self.boot_id, &node.boot_id) {
            (Some(ours), Some(theirs)) if ours != theirs => Err(format!(
                "the worker's boot ID is {}, and the Node's is {}; either the kubelet has yet to report a reboot, or another machine has taken this name",
                text::showable(ours, 64),
                text::showable(theirs, 64)
            )),
            _ if !self.node_uids.contains(&node.uid) => {
                Err("the Node has been recreated, so the worker must log in again".into())
            }
            _ => Ok(()),
        }
    }
}

/// What is known of a node's worker.
#[derive(Clone, Debug, Default)]
pub struct WorkerState {
    pub connected: bool,
    pub report: Option<Arc<StoredReport>>,
    pub reported_at: Option<Timestamp>,
    /// Why the worker's newest report was refused, if it was.
    pub refusal: Option<String>,
    /// An admin has run `forget` for this worker, and the Node does not show that yet.
    pub forgotten: bool,
    pub devices: DeviceHealthStates,
    /// The GPUs that the worker lists, with all text escaped.
    pub gpus: Option<Arc<GpuList>>,
    pub topology: ReportedTopology,
    /// The identity of the stream that sent the last accepted message.
    identity: Option<Arc<NodeIdentity>>,
}

impl WorkerState {
    /// Discards everything that was reported for an earlier Node of this name, or by another boot.
    fn discard_if_outdated(&mut self, node: &NodeView) {
        if (self.identity.as_ref()).is_some_and(|identity| identity.check(node).is_err()) {
            *self = Self {
                connected: self.connected,
                ..Self::default()
            };
        }
    }
}

struct OpenStream {
    id: StreamId,
    identity: Arc<NodeIdentity>,
    /// Notifies the stream of changes to the Node. Dropping it ends the stream.
    node_changed: watch::Sender<()>,
}

/// One node's worker and its open streams.
#[derive(Default)]
struct WorkerRecord {
    worker: WorkerState,
    /// Oldest first.
    streams: Vec<OpenStream>,
    connections: ConnectionHistory,
    /// The stream that sent the last accepted report.
    reported_by: StreamId,
    /// Keeps an upload in the pool until the report that names it comes.
    uploaded: Vec<Arc<FeatureSet>>,
    /// The watch has shown the Node's deletion, so the Node is really gone and not just missing
    /// from a cache that lags.
    node_was_deleted: bool,
    /// An admin's command for the worker, and where its result goes.
    command: Option<Box<(DeviceCommand, oneshot::Sender<DeviceCommandResult>)>>,
}

impl WorkerRecord {
    /// Makes `stream` the source of the worker's state, unless a newer open stream has reported.
    fn switch_to_stream(&mut self, stream: StreamId) -> Result<(), Superseded> {
        let find = |id| self.streams.iter().find(|stream| stream.id == id);
        if self.reported_by > stream && find(self.reported_by).is_some() {
            return Err(Superseded);
        }
        self.worker.identity = Some(find(stream).ok_or(Superseded)?.identity.clone());
        Ok(())
    }
}

/// A newer stream of the same node is open and has reported.
#[derive(Debug)]
pub struct Superseded;

/// The node's worker has a stream open.
#[derive(Debug)]
pub struct WorkerConnected;

/// Why a command cannot be sent to a node's worker.
#[derive(Debug)]
pub enum CommandRefusal {
    NotConnected,
    /// An admin is waiting for another.
    Busy,
}

/// The workers' reports, by node. A report is kept until both its stream and its Node are gone, or
/// until the Node is replaced by another of the same name.
#[derive(Default)]
pub struct Reports {
    records: DashMap<String, WorkerRecord>,
    streams_opened: AtomicU64,
}

impl Reports {
    /// The state of the worker of `name`. `node` is the cached Node of that name, if there is one.
    pub(super) fn worker(&self, name: &str, node: Option<&NodeView>) -> WorkerState {
        let mut worker = (self.records.get(name).map(|it| it.worker.clone())).unwrap_or_default();
        // The cache has a new Node a moment before `node_changed` is called.
        if let Some(node) = node {
            worker.discard_if_outdated(node);
        }
        worker
    }

    pub fn connections(&self, node: &str) -> ConnectionHistory {
        (self.records.get(node).map(|record| record.connections)).unwrap_or_default()
    }

    pub fn has(&self, node: &str) -> bool {
        self.records.contains_key(node)
    }

    pub fn names(&self) -> Vec<String> {
        self.records
            .iter()
            .map(|record| record.key().clone())
            .collect()
    }

    /// Registers a new stream. The receiver wakes when the Node may have changed, and is closed
    /// when the stream must end.
    pub fn open(&self, node: &str, identity: Arc<NodeIdentity>) -> (StreamId, watch::Receiver<()>) {
        let mut record = self.records.entry(node.into()).or_default();
        let id = self.streams_opened.fetch_add(1, Ordering::Relaxed) + 1;
        let (node_changed, ended) = watch::channel(());
        if record.streams.len() == MAX_STREAMS {
            record.streams.remove(0);
        }
        record.streams.push(OpenStream {
            id,
            identity,
            node_changed,
        });
        record.worker.connected = true;
        record.connections.connect(Instant::now());
        (id, ended)
    }

    /// Records that the worker of the node's newest stream will exit once it has reported.
    pub fn mark_oneshot(&self, node: &str) {
        if let Some(mut record) = self.records.get_mut(node) {
            record.connections.is_oneshot = true;
        }
    }

    /// Unregisters a stream. The worker's last report is kept, unless the Node is gone too.
    pub fn close(&self, node: &str, stream: StreamId, node_exists: bool) {
        self.records.remove_if_mut(node, |_, record| {
            // If this stream reported last, the reports of older streams were ignored. Ending those
            // streams makes their workers reconnect and report again.
            let reported_last = stream == record.reported_by;
            (record.streams).retain(|it| it.id > stream || (it.id < stream && !reported_last));
            record.worker.connected = !record.streams.is_empty();
            if record.worker.connected {
                return false;
            }
            record.connections.disconnect(Instant::now());
            record.uploaded.clear();
            record.node_was_deleted && !node_exists
        });
    }

    /// Keeps uploaded `sets` alive until the next report. Returns false if the node has no stream.
    pub fn retain_upload(&self, node: &str, sets: Vec<Arc<FeatureSet>>) -> bool {
        let record = self
            .records
            .get_mut(node)
            .filter(|record| record.worker.connected);
        record.map(|mut record| record.uploaded = sets).is_some()
    }

    /// Stores `report`. Returns whether the node's labels may have changed.
    pub fn accept(
        &self,
        node: &str,
        stream: StreamId,
        report: StoredReport,
    ) -> Result<bool, Superseded> {
        let mut record = self.records.get_mut(node).ok_or(Superseded)?;
        record.switch_to_stream(stream)?;
        let previous = record.worker.report.as_ref();
        let changed = previous.is_none_or(|it| !it.has_same_effect(&report));
        record.worker = WorkerState {
            connected: true,
            report: Some(Arc::new(report)),
            reported_at: Some(Timestamp::now()),
            refusal: None,
            forgotten: false,
            ..std::mem::take(&mut record.worker)
        };
        record.reported_by = stream;
        record.uploaded = Vec::new();
        Ok(changed)
    }

    /// Applies a message of `stream` that is not a report, such as its topology or its GPUs.
    pub fn edit<T>(
        &self,
        node: &str,
        stream: StreamId,
        edit: impl FnOnce(&mut WorkerState) -> T,
    ) -> Result<T, Superseded> {
        let mut record = self.records.get_mut(node).ok_or(Superseded)?;
        record.switch_to_stream(stream)?;
        Ok(edit(&mut record.worker))
    }

    /// Puts `command` among the worker's settings, for as long as the receiver waits for its result.
    pub fn send_command(
        &self,
        node: &str,
        command: DeviceCommand,
    ) -> Result<oneshot::Receiver<DeviceCommandResult>, CommandRefusal> {
        let record = self.records.get_mut(node).filter(|it| it.worker.connected);
        let mut record = record.ok_or(CommandRefusal::NotConnected)?;
        if record.command.as_ref().is_some_and(|it| !it.1.is_closed()) {
            return Err(CommandRefusal::Busy);
        }
        let (sender, result) = oneshot::channel();
        record.command = Some(Box::new((command, sender)));
        drop(record);
        self.node_changed(node, None);
        Ok(result)
    }

    /// The command that an admin is waiting for, if there is one.
    pub fn command(&self, node: &str) -> Option<DeviceCommand> {
        let record = self.records.get(node)?;
        let (command, result) = record.command.as_deref()?;
        (!result.is_closed()).then(|| command.clone())
    }

    pub fn finish_command(&self, node: &str, result: DeviceCommandResult) {
        let record = self.records.get_mut(node);
        if let Some(waiting) =
            record.and_then(|mut it| it.command.take_if(|it| it.0.id == result.id))
        {
            let _ = waiting.1.send(result);
        }
    }

    /// Records why a worker's report was refused. Returns whether that reason is new.
    pub fn refuse(&self, node: &str, reason: &str) -> bool {
        let mut record = self.records.entry(node.into()).or_default();
        record.worker.refusal.replace(reason.into()).as_deref() != Some(reason)
    }

    /// Discards the worker's state, and marks it as permanently gone from the Node with this UID.
    pub fn forget(&self, node: &str, uid: Option<&str>) -> Result<(), WorkerConnected> {
        let mut record = self.records.entry(node.into()).or_default();
        if record.worker.connected {
            return Err(WorkerConnected);
        }
        record.worker = WorkerState::default();
        record.connections = ConnectionHistory::default();
        record.worker.forgotten = true;
        record.worker.devices = DeviceHealthStates::without_hardware();
        record.worker.topology.desired = DesiredTopology::Withdraw;
        record.worker.identity = Some(Arc::new(NodeIdentity {
            node_uids: uid.into_iter().map(Into::into).collect(),
            boot_id: None,
        }));
        Ok(())
    }

    /// Clears the `forgotten` mark, once the Node has been updated to show it.
    pub fn finish_forgetting(&self, node: &str) {
        if let Some(mut record) = self.records.get_mut(node) {
            record.worker.forgotten = false;
        }
    }

    /// Makes the node's streams check their identity against `node`, and reread their settings.
    pub fn node_changed(&self, name: &str, node: Option<&NodeView>) {
        if let Some(mut record) = self.records.get_mut(name) {
            if let Some(node) = node {
                record.worker.discard_if_outdated(node);
            }
            for stream in &record.streams {
                stream.node_changed.send_replace(());
            }
        }
    }

    /// Drops the node's report. If its worker is still connected, that happens when it disconnects.
    pub fn node_deleted(&self, node: &str) {
        self.records.remove_if_mut(node, |_, record| {
            record.node_was_deleted = true;
            !record.worker.connected
        });
    }
}
