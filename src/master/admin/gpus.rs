//! Lists the cluster's GPUs, cordons them, and has their workers clear and release them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use tokio::time::timeout;
use tonic::Status;

use super::{
    format::{quotable, rfc3339, suggestion},
    nodes::NodeQueries,
    states::GpuHealth,
};
use crate::{
    api::v1::{self, Repair, device_command::Kind as Command},
    master::{
        cache::{CommandRefusal, devices::MAX_HEALTH_REASON_BYTES},
        events::{Events, Severity},
        guards::cordons::{Cordon, Cordons},
    },
    text::showable,
};

/// How long a worker has for a command. It gives up on a driver that will not close sooner.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RELEASE_SECONDS: u32 = 24 * 3600;

/// Runs the `admin gpu` commands.
pub struct Gpus {
    pub nodes: Arc<NodeQueries>,
    pub cordons: Arc<Cordons>,
    pub events: Arc<Events>,
}

impl Gpus {
    pub fn list(&self, request: &v1::ListGpusRequest) -> Result<Vec<v1::Gpu>, Status> {
        let node = request.node.as_str();
        let mut names = self.nodes.store.node_names();
        names.extend(self.cordons.nodes());
        if !node.is_empty() {
            if !names.contains(node) {
                self.nodes.must_exist(node)?;
            }
            names = [node.into()].into();
        }
        let gpus = names.iter().flat_map(|name| self.on(name));
        Ok(gpus
            .filter(|gpu| !request.unhealthy || !gpu.ailment.is_empty())
            .collect())
    }

    /// Sets or lifts a cordon, and tells the worker.
    pub async fn set_cordon(
        &self,
        by: &str,
        node: &str,
        uuid: &str,
        cordon: Option<Cordon>,
    ) -> Result<v1::Gpu, Status> {
        let (gpus, uuid) = (self.on(node), &self.uuid_of(node, uuid));
        let Some(before) = gpus.iter().find(|gpu| gpu.uuid == *uuid).cloned() else {
            self.nodes.must_exist(node)?;
            let known: Vec<_> = gpus.into_iter().map(|gpu| gpu.uuid).collect();
            let why = match suggestion(uuid, &known) {
                _ if known.is_empty() => ", as its worker has reported none".into(),
                hint => hint,
            };
            let uuid = quotable(uuid);
            return Err(Status::not_found(format!(
                "{node} has no GPU \"{uuid}\"{why}"
            )));
        };
        let (reason, done) = match &cordon {
            Some(it) if it.reason.is_empty() => ("GPUCordoned", "cordoned".into()),
            Some(it) => (
                "GPUCordoned",
                format!("cordoned ({})", showable(&it.reason, 512)),
            ),
            None => ("GPUUncordoned", "uncordoned".to_owned()),
        };
        let is_change = cordon.is_some() || before.cordon.is_some();
        self.cordons.set(node, uuid, cordon).await?;
        self.nodes.store.reports.node_changed(node, None);
        if is_change {
            self.record(node, reason, &format!("{uuid} is {done} by {by}"));
        }
        let after = self.on(node).into_iter().find(|gpu| gpu.uuid == *uuid);
        Ok(after.unwrap_or(v1::Gpu {
            cordon: None,
            ..before
        }))
    }

    pub async fn clear(
        &self,
        by: &str,
        request: &v1::ClearGpuRequest,
    ) -> Result<v1::ClearGpuResponse, Status> {
        let (node, device) = (&request.node, self.uuid_of(&request.node, &request.device));
        let mut cleared = self.run_on_worker(node, Command::Clear(device)).await?;
        for fault in &mut cleared {
            for text in [&mut fault.device, &mut fault.reason] {
                *text = showable(text, MAX_HEALTH_REASON_BYTES);
            }
        }
        if !cleared.is_empty() {
            let faults: Vec<_> = cleared
                .iter()
                .map(|it| format!("{} ({})", it.device, it.reason))
                .collect();
            self.record(
                node,
                "FaultsCleared",
                &format!("{by} has cleared {}", faults.join(", ")),
            );
        }
        Ok(v1::ClearGpuResponse { cleared })
    }

    pub async fn release(
        &self,
        by: &str,
        request: &v1::ReleaseGpusRequest,
    ) -> Result<v1::ReleaseGpusResponse, Status> {
        let (node, seconds) = (&request.node, request.seconds);
        if seconds > MAX_RELEASE_SECONDS {
            return Err(Status::invalid_argument("a release lasts at most 24h"));
        }
        self.nodes.must_exist(node)?;
        let (worker, gpus) = (self.nodes.store.worker(node), self.on(node));
        if worker.gpus.is_some() && gpus.is_empty() && seconds > 0 {
            return Err(Status::failed_precondition(format!(
                "the worker of {node} has found no GPU"
            )));
        }
        self.run_on_worker(node, Command::ReleaseSeconds(seconds))
            .await?;
        let until = Timestamp::now().checked_add(SignedDuration::from_secs(seconds.into()));
        let until = rfc3339(until.ok().filter(|_| seconds > 0));
        let message = match seconds {
            0 => format!("{by} has ended the release of the GPUs"),
            _ => format!("{by} has released the GPUs until {until}"),
        };
        self.record(node, "GPUsReleased", &message);
        let holders: BTreeSet<_> = gpus.into_iter().flat_map(|gpu| gpu.holders).collect();
        Ok(v1::ReleaseGpusResponse {
            until,
            holders: holders.into_iter().collect(),
        })
    }

    async fn run_on_worker(
        &self,
        node: &str,
        kind: Command,
    ) -> Result<Vec<v1::ClearedFault>, Status> {
        self.nodes.must_exist(node)?;
        let command = v1::DeviceCommand {
            id: fastrand::u64(..),
            kind: Some(kind),
        };
        let result = self
            .nodes
            .store
            .reports
            .send_command(node, command)
            .map_err(|refusal| {
                Status::failed_precondition(match refusal {
                    CommandRefusal::NotConnected => {
                        format!("the worker of {node} is not connected")
                    }
                    CommandRefusal::Busy => {
                        format!("the worker of {node} is running another command; try again")
                    }
                })
            })?;
        let Ok(Ok(result)) = timeout(COMMAND_TIMEOUT, result).await else {
            return Err(Status::failed_precondition(format!(
                "the worker of {node} has not answered in {COMMAND_TIMEOUT:?}; it may be of an older release"
            )));
        };
        match result.error.as_str() {
            "" => Ok(result.cleared),
            error => Err(Status::failed_precondition(format!(
                "{node}: {}",
                showable(error, 1024)
            ))),
        }
    }

    /// Logs what an admin has done, and records it as an Event on the Node.
    fn record(&self, node: &str, reason: &str, message: &str) {
        let (subject, now) = (self.nodes.store.cache.node_subject(node), Timestamp::now());
        (self.events).record_once(
            &subject,
            Severity::Normal,
            reason,
            &now.to_string(),
            message,
        );
    }

    /// The UUID of the GPU whose index is `name`, or else `name` itself.
    fn uuid_of(&self, node: &str, name: &str) -> String {
        let mut gpus = self.on(node).into_iter();
        let indexed = gpus.find(|gpu| gpu.index.is_some_and(|index| index.to_string() == name));
        indexed.map_or_else(|| name.into(), |gpu| gpu.uuid)
    }

    /// The GPUs of `node` that its worker lists, then any others that are cordoned.
    fn on(&self, node: &str) -> Vec<v1::Gpu> {
        let (worker, mut cordons) = (self.nodes.store.worker(node), self.cordons.on(node));
        let to_message = |cordon: Cordon, in_force| v1::GpuCordon {
            since: rfc3339(Some(cordon.since)),
            by: cordon.by,
            reason: cordon.reason,
            in_force,
        };
        let labels_only = worker.gpus.as_ref().is_some_and(|list| list.labels_only);
        let listed = worker.gpus.iter().flat_map(|list| &list.gpus);
        let mut gpus: Vec<_> = listed
            .map(|gpu| v1::Gpu {
                node: node.into(),
                uuid: gpu.uuid.clone(),
                index: (!gpu.unidentified).then_some(gpu.index),
                repair: match Repair::from_wire(gpu.repair) {
                    Repair::None => String::new(),
                    repair => repair.name().into(),
                },
                holders: gpu.holders.iter().map(ToString::to_string).collect(),
                labels_only,
                owner: gpu.owner().name().into(),
                draining: gpu.draining,
                model: gpu.model.clone(),
                health: match (worker.connected, gpu.ailment.is_empty()) {
                    (false, _) => GpuHealth::Unknown,
                    (true, true) => GpuHealth::Healthy,
                    (true, false) => GpuHealth::Unhealthy,
                }
                .name()
                .into(),
                ailment: gpu.ailment.clone(),
                last_fault: gpu.last_fault.clone(),
                last_fault_at: rfc3339(
                    Timestamp::from_millisecond(gpu.last_fault_unix_ms)
                        .ok()
                        .filter(|_| !gpu.last_fault.is_empty()),
                ),
                cordon: (cordons.remove(&gpu.uuid)).map(|cordon| to_message(cordon, gpu.cordoned)),
            })
            .collect();
        gpus.extend(cordons.into_iter().map(|(uuid, cordon)| v1::Gpu {
            node: node.into(),
            uuid,
            health: GpuHealth::Unknown.name().into(),
            cordon: Some(to_message(cordon, false)),
            ..v1::Gpu::default()
        }));
        gpus
    }
}
