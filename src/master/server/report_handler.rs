//! Puts the messages from workers into the leader's store, and queues the work that follows.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::watch;
use tracing::warn;

use super::health_events;

use crate::{
    api::{
        fpga::MODE_ANNOTATION,
        v1::{self, ack},
    },
    master::{
        cache::{self, ReportRejection, Store, StreamId, Superseded},
        controllers::{conditions::ConditionController, topology::TopologyController},
        events::Events,
        guards::{cordons::Cordons, forgotten::ForgottenWorkers, pause::Pause, startup_taint},
        jobs::{Job, Jobs},
        leader::HeldLease,
        metrics::MasterMetrics,
    },
    queue::Priority,
    rules::node::NodeView,
    text,
};

const CONFIG_LABEL: &str = "nvidia.com/device-plugin.config";

/// Handles the messages of all workers during one term as leader.
pub struct ReportHandler {
    pub store: Arc<Store>,
    pub jobs: Jobs,
    pub topology: Arc<TopologyController>,
    pub conditions: Arc<ConditionController>,
    pub cordons: Arc<Cordons>,
    pub pause: watch::Receiver<Option<Pause>>,
    pub forgotten: Arc<ForgottenWorkers>,
    pub events: Arc<Events>,
    pub metrics: Arc<MasterMetrics>,
    pub held_lease: HeldLease,
}

impl ReportHandler {
    /// Validates and stores a feature report, and returns the result to acknowledge it with.
    pub(super) fn handle_report(
        &self,
        node: &str,
        stream: StreamId,
        report: v1::Report,
        boot_id: Option<String>,
    ) -> Result<ack::Result, Superseded> {
        match cache::admit(report, boot_id, |digest| self.store.cache.sets.get(digest)) {
            Ok(report) => {
                if self.store.reports.accept(node, stream, report)? {
                    self.jobs.inputs_changed(node.into(), Priority::High);
                }
                self.count_report("accepted");
                Ok(ack::Result::Accepted(v1::Accepted {}))
            }
            Err(ReportRejection::Missing(digests)) => Ok(ack::Result::Missing(v1::Missing {
                digests: digests.into_iter().map(Vec::from).collect(),
            })),
            Err(ReportRejection::Refused(reason)) => {
                Ok(ack::Result::Refused(self.refuse(node, reason)))
            }
        }
    }

    /// Records for admins that a node's report was refused, and returns `reason`.
    pub(super) fn refuse(&self, node: &str, reason: String) -> String {
        self.count_report("refused");
        if self.store.reports.refuse(node, &reason) {
            warn!(node, reason, "refused a report; the last good one stays");
        }
        reason
    }

    fn count_report(&self, result: &'static str) {
        (self.metrics.reports.get_or_create(&[("result", result)])).inc();
    }

    pub(super) fn handle_topology(
        &self,
        node: &str,
        stream: StreamId,
        report: v1::TopologyReport,
    ) -> Result<(), Superseded> {
        let refusal = (self.store.reports).edit(node, stream, |it| it.topology.update(report))?;
        let result = refusal.map_or("accepted", |reason| {
            warn!(node, %reason, "refused a topology; the last good one stays");
            "refused"
        });
        (self.metrics.topologies.get_or_create(&[("result", result)])).inc();
        self.topology.queue_if_outdated(node, Priority::High);
        Ok(())
    }

    pub(super) fn handle_gpus(
        &self,
        node: &str,
        stream: StreamId,
        list: v1::GpuList,
    ) -> Result<(), Superseded> {
        let list = Arc::new(cache::bounded_gpus(list));
        (self.store.reports).edit(node, stream, |worker| worker.gpus = Some(list))?;
        if startup_taint::key(&self.store.inputs(node)).is_some() {
            self.jobs.add(Job::Node(node.into()), Priority::High);
        }
        Ok(())
    }

    /// Stores the health of a node's devices, and tells of each change in conditions and Events.
    pub(super) fn handle_health(
        &self,
        node: &str,
        stream: StreamId,
        health: v1::DeviceHealth,
    ) -> Result<(), Superseded> {
        let now = Timestamp::now();
        let (changes, pods) =
            (self.store.reports).edit(node, stream, |it| it.devices.update(health, now))?;
        self.conditions.queue_if_outdated(node, Priority::High);
        health_events::record(
            &self.events,
            &self.store.cache.node_subject(node),
            changes,
            pods,
        );
        Ok(())
    }

    /// Returns the settings for the Node's worker, which cannot read the Node itself.
    pub(super) fn settings(&self, name: &str, node: &NodeView) -> v1::NodeSettings {
        let fpga_mode = node.annotations.get(MODE_ANNOTATION);
        v1::NodeSettings {
            device_plugin_config: node.labels.get(CONFIG_LABEL).cloned().unwrap_or_default(),
            cordoned_gpus: self.cordons.on(name).into_keys().collect(),
            cordons_unknown: self.cordons.load_error().is_some(),
            paused: self.pause.borrow().is_some(),
            command: self.store.reports.command(name),
            node_uid: node.uid.clone(),
            // No valid mode is this long, so shortening the value loses nothing.
            fpga_mode: fpga_mode
                .map(|it| text::shorten(it, 63))
                .unwrap_or_default(),
        }
    }
}
