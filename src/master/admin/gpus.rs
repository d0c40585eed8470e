//! Lists the cluster's GPUs, and cordons them.

use std::sync::Arc;

use jiff::Timestamp;
use tonic::Status;
use tracing::info;

use super::{
    format::{quotable, rfc3339, suggestion},
    nodes::NodeQueries,
    states::GpuHealth,
};
use crate::{
    api::v1,
    master::guards::cordons::{Cordon, Cordons},
};

/// Runs the `admin gpu` commands.
pub struct Gpus {
    pub nodes: Arc<NodeQueries>,
    pub cordons: Arc<Cordons>,
}

impl Gpus {
    /// The GPUs of `node`, or of all nodes if that is empty.
    pub fn list(&self, node: &str) -> Result<Vec<v1::Gpu>, Status> {
        let mut names = self.nodes.store.node_names();
        names.extend(self.cordons.nodes());
        if !node.is_empty() {
            if !names.contains(node) {
                self.nodes.must_exist(node)?;
            }
            names = [node.into()].into();
        }
        Ok(names.iter().flat_map(|name| self.on(name)).collect())
    }

    /// Sets or lifts a cordon, and tells the worker.
    pub async fn set_cordon(
        &self,
        by: &str,
        node: &str,
        uuid: &str,
        cordon: Option<Cordon>,
    ) -> Result<v1::Gpu, Status> {
        let gpus = self.on(node);
        let Some(before) = gpus.iter().find(|gpu| gpu.uuid == uuid).cloned() else {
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
        let done = if cordon.is_some() {
            "cordoned"
        } else {
            "uncordoned"
        };
        self.cordons.set(node, uuid, cordon).await?;
        self.nodes.store.reports.node_changed(node, None);
        info!(by, node, gpu = uuid, "{done}");
        let after = self.on(node).into_iter().find(|gpu| gpu.uuid == uuid);
        Ok(after.unwrap_or(v1::Gpu {
            cordon: None,
            ..before
        }))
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
        let listed = worker.gpus.iter().flat_map(|list| &list.gpus);
        let mut gpus: Vec<_> = listed
            .map(|gpu| v1::Gpu {
                node: node.into(),
                uuid: gpu.uuid.clone(),
                index: Some(gpu.index),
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
