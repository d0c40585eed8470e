//! Each node's worker: its streams, and the last report that was accepted.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use dashmap::DashMap;
use jiff::Timestamp;
use tokio::sync::watch;

use super::{
    admission::StoredReport,
    devices::Devices,
    topology::{DesiredTopology, ReportedTopology},
};
use crate::{api::v1::GpuList, features::FeatureSet, rules::node::NodeView, text};

/// Two workers overlap in a rollout, and a dead connection takes a while to be noticed. Past this
/// many, a node's oldest stream is ended.
const MAX_STREAMS: usize = 4;

/// Later streams have higher numbers.
pub type StreamId = u64;

/// Which Node object, and which boot of a machine, a stream speaks for.
#[derive(Clone, Debug, Default)]
pub struct NodeIdentity {
    /// That of the Node when the stream's token was reviewed, and the one in the token.
    pub node_uids: Vec<String>,
    pub boot_id: Option<String>,
}

impl NodeIdentity {
    /// The error says why the stream does not speak for `node`.
    pub fn check(&self, node: &NodeView) -> Result<(), String> {
        match (&self.boot_id, &node.boot_id) {
            (Some(ours), Some(theirs)) if ours != theirs => Err(format!(
                "the worker's boot ID is {}, and the Node's is {}; either the kubelet has yet to report a reboot, or another machine has taken this name",
                text::showable(ours, 64),
                text::showable(theirs, 64)
            )),
            _ if !self.node_uids.contains(&node.uid) => {
                Err("the Node has been made anew, so the worker must log in again".into())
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
    /// Why its newest report was not taken.
    pub refusal: Option<String>,
    /// An admin has said that it is gone for good, and the Node does not show that yet.
    pub forgotten: bool,
    pub devices: Devices,
    /// Its text is escaped.
    pub gpus: Option<Arc<GpuList>>,
    pub topology: ReportedTopology,
    /// Of the stream that spoke last.
    identity: Option<Arc<NodeIdentity>>,
}

impl WorkerState {
    /// Drops all that was said for an earlier Node of the name, or by another boot.
    fn drop_unless_for(&mut self, node: &NodeView) {
        if (self.identity.as_ref()).is_some_and(|identity| identity.check(node).is_err()) {
            *self = Self {
                connected: self.connected,
                ..Self::default()
            };
        }
    }
}

struct Stream {
    id: StreamId,
    identity: Arc<NodeIdentity>,
    /// Tells the stream of changes to the Node, and ends it when dropped.
    node_changed: watch::Sender<()>,
}

#[derive(Default)]
struct Record {
    worker: WorkerState,
    /// Oldest first.
    streams: Vec<Stream>,
    reported_by: StreamId,
    /// Keeps an upload in the pool until the report that names it comes.
    uploaded: Vec<Arc<FeatureSet>>,
    /// The Node was seen to go, so if there is none now, it is not just that the watch lags.
    node_was_deleted: bool,
}

impl Record {
    /// Lets `stream` speak, unless a newer one has.
    fn admit(&mut self, stream: StreamId) -> Result<(), Superseded> {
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
pub struct Connected;

/// A report is held until its stream and its Node are both gone, or the Node is another.
#[derive(Default)]
pub struct Reports {
    records: DashMap<String, Record>,
    streams_opened: AtomicU64,
}

impl Reports {
    /// `node` is the Node of this name, if there is one.
    pub(super) fn worker(&self, name: &str, node: Option<&NodeView>) -> WorkerState {
        let mut worker = (self.records.get(name).map(|it| it.worker.clone())).unwrap_or_default();
        // The cache has a new Node a moment before `node_changed` is called.
        if let Some(node) = node {
            worker.drop_unless_for(node);
        }
        worker
    }

    pub fn names(&self) -> Vec<String> {
        self.records
            .iter()
            .map(|record| record.key().clone())
            .collect()
    }

    /// The receiver wakes when the Node may have changed, and ends when the stream must.
    pub fn open(&self, node: &str, identity: Arc<NodeIdentity>) -> (StreamId, watch::Receiver<()>) {
        let mut record = self.records.entry(node.into()).or_default();
        let id = self.streams_opened.fetch_add(1, Ordering::Relaxed) + 1;
        let (node_changed, ended) = watch::channel(());
        if record.streams.len() == MAX_STREAMS {
            record.streams.remove(0);
        }
        record.streams.push(Stream {
            id,
            identity,
            node_changed,
        });
        record.worker.connected = true;
        (id, ended)
    }

    pub fn close(&self, node: &str, stream: StreamId, node_exists: bool) {
        self.records.remove_if_mut(node, |_, record| {
            // Older streams were overruled by this one. Ended, they come back and report again.
            let spoke_last = stream == record.reported_by;
            (record.streams).retain(|it| it.id > stream || (it.id < stream && !spoke_last));
            record.worker.connected = !record.streams.is_empty();
            if record.worker.connected {
                return false;
            }
            record.uploaded.clear();
            record.node_was_deleted && !node_exists
        });
    }

    /// Returns false if the node has no stream.
    pub fn hold_upload(&self, node: &str, sets: Vec<Arc<FeatureSet>>) -> bool {
        let record = self
            .records
            .get_mut(node)
            .filter(|record| record.worker.connected);
        record.map(|mut record| record.uploaded = sets).is_some()
    }

    /// Returns whether the node's labels may have changed.
    pub fn accept(
        &self,
        node: &str,
        stream: StreamId,
        report: StoredReport,
    ) -> Result<bool, Superseded> {
        let mut record = self.records.get_mut(node).ok_or(Superseded)?;
        record.admit(stream)?;
        let held = record.worker.report.as_ref();
        let changed = held.is_none_or(|held| !held.has_same_effect(&report));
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

    /// Takes what a stream says beside its reports.
    pub fn edit<T>(
        &self,
        node: &str,
        stream: StreamId,
        edit: impl FnOnce(&mut WorkerState) -> T,
    ) -> Result<T, Superseded> {
        let mut record = self.records.get_mut(node).ok_or(Superseded)?;
        record.admit(stream)?;
        Ok(edit(&mut record.worker))
    }

    /// Notes why a worker is not listened to. Returns whether that reason is new.
    pub fn refuse(&self, node: &str, reason: &str) -> bool {
        let mut record = self.records.entry(node.into()).or_default();
        record.worker.refusal.replace(reason.into()).as_deref() != Some(reason)
    }

    /// Drops what the worker has said, and counts it as gone for good from the Node of this UID.
    pub fn forget(&self, node: &str, uid: Option<&str>) -> Result<(), Connected> {
        let mut record = self.records.entry(node.into()).or_default();
        if record.worker.connected {
            return Err(Connected);
        }
        record.worker = WorkerState::default();
        record.worker.forgotten = true;
        record.worker.topology.desired = DesiredTopology::Withdraw;
        record.worker.identity = Some(Arc::new(NodeIdentity {
            node_uids: uid.into_iter().map(Into::into).collect(),
            boot_id: None,
        }));
        Ok(())
    }

    /// The Node now shows that its worker is forgotten.
    pub fn finish_forgetting(&self, node: &str) {
        if let Some(mut record) = self.records.get_mut(node) {
            record.worker.forgotten = false;
        }
    }

    /// Has the node's streams look at `node`, and at their settings, again.
    pub fn node_changed(&self, name: &str, node: Option<&NodeView>) {
        if let Some(mut record) = self.records.get_mut(name) {
            if let Some(node) = node {
                record.worker.drop_unless_for(node);
            }
            for stream in &record.streams {
                stream.node_changed.send_replace(());
            }
        }
    }

    pub fn node_gone(&self, node: &str) {
        self.records.remove_if_mut(node, |_, record| {
            record.node_was_deleted = true;
            !record.worker.connected
        });
    }
}
