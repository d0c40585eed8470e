//! Runs the admin calls that evaluate rules, or read the features of every node.
//!
//! Nothing here writes, counts in a metric or records an Event. The work is done off the runtime's
//! threads, and few calls run at once, so that callers who may only read cannot hold up a write.

use std::{sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{
    explain::explain,
    fleet::{self, export::exported, outliers::outliers, query::query},
    history::history,
    nodes::NodeQueries,
    plan::plan,
};
use crate::{api::v1, features::NODE_LABEL_SET};

/// Limits a plan's request. It is more than the largest object that etcd stores by default.
pub const MAX_PLAN_BYTES: usize = 2 << 20;
/// How long a call waits for those before it.
const MAX_WAIT: Duration = Duration::from_secs(15);
/// How long a call may run.
const DEADLINE: Duration = Duration::from_secs(20);

/// Runs at most one call of each kind at a time.
pub struct Inspector {
    nodes: Arc<NodeQueries>,
    describing: Arc<Semaphore>,
    explaining: Arc<Semaphore>,
    planning: Arc<Semaphore>,
    /// For the questions about the fleet.
    asking: Arc<Semaphore>,
}

impl Inspector {
    pub fn new(nodes: Arc<NodeQueries>) -> Self {
        Self {
            nodes,
            describing: Arc::new(Semaphore::new(1)),
            explaining: Arc::new(Semaphore::new(1)),
            planning: Arc::new(Semaphore::new(1)),
            asking: Arc::new(Semaphore::new(1)),
        }
    }

    pub async fn detail(&self, name: String) -> Result<v1::NodeDetail, Status> {
        let (slot, nodes) = (take_slot(&self.describing).await?, self.nodes.clone());
        run_blocking(slot, move |_| Ok(nodes.detail(&name))).await
    }

    pub async fn explain(
        &self,
        request: v1::ExplainRequest,
    ) -> Result<v1::ExplainResponse, Status> {
        let (slot, nodes) = (take_slot(&self.explaining).await?, self.nodes.clone());
        run_blocking(slot, move |_| explain(&nodes, &request)).await
    }

    pub async fn plan(&self, request: v1::PlanRequest) -> Result<v1::PlanResponse, Status> {
        let (slot, nodes) = (take_slot(&self.planning).await?, self.nodes.clone());
        run_blocking(slot, move |cancel| plan(&nodes, &request, cancel)).await
    }

    pub async fn query(&self, request: v1::QueryRequest) -> Result<v1::QueryResponse, Status> {
        let with_labels = request.target.trim().starts_with(NODE_LABEL_SET);
        self.ask(move |nodes| {
            query(
                &fleet::snapshot(&nodes.store, &request.selector, with_labels)?,
                &request,
            )
        })
        .await
    }

    pub async fn outliers(
        &self,
        request: v1::OutliersRequest,
    ) -> Result<v1::OutliersResponse, Status> {
        self.ask(move |nodes| {
            outliers(
                &fleet::snapshot(&nodes.store, &request.selector, false)?,
                &request.by,
            )
        })
        .await
    }

    pub async fn history(
        &self,
        request: v1::HistoryRequest,
    ) -> Result<v1::HistoryResponse, Status> {
        self.ask(move |nodes| history(nodes, &request)).await
    }

    /// Each node is read only when the caller is ready for it, so a slow one holds no slot and little
    /// memory. Nor does it keep the term's state alive.
    pub async fn export(
        &self,
        request: &v1::ExportRequest,
    ) -> Result<BoxStream<'static, Result<v1::ExportedNode, Status>>, Status> {
        let selector = request.selector.clone();
        let names = self
            .ask(move |nodes| fleet::select(&nodes.store, &selector))
            .await?;
        let nodes = Arc::downgrade(&self.nodes);
        let export = move |name| {
            let nodes = nodes.clone();
            async move {
                let nodes = nodes
                    .upgrade()
                    .ok_or_else(|| Status::unavailable("the master no longer leads"))?;
                let node = tokio::task::spawn_blocking(move || exported(&nodes.store, name)).await;
                node.map_err(|error| Status::internal(format!("the work ended early: {error}")))
            }
        };
        Ok(stream::iter(names).then(export).boxed())
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&NodeQueries) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let (slot, nodes) = (take_slot(&self.asking).await?, self.nodes.clone());
        run_blocking(slot, move |_| question(&nodes)).await
    }
}

async fn take_slot(slots: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, Status> {
    let slot = timeout(MAX_WAIT, slots.clone().acquire_owned()).await;
    slot.ok().and_then(Result::ok).ok_or_else(|| {
        Status::resource_exhausted("the master is busy with other calls of this kind; try again")
    })
}

/// Runs `job` on a blocking thread, where it keeps `slot` until it ends. Its token is cancelled
/// when the deadline passes or the caller goes away.
async fn run_blocking<T: Send + 'static>(
    slot: OwnedSemaphorePermit,
    job: impl FnOnce(&CancellationToken) -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let cancel = CancellationToken::new();
    let _cancel = cancel.clone().drop_guard();
    let running = tokio::task::spawn_blocking(move || {
        let _slot = slot;
        job(&cancel)
    });
    let ended = timeout(DEADLINE, running).await.map_err(|_| too_slow())?;
    ended.map_err(|error| Status::internal(format!("the work ended early: {error}")))?
}

fn too_slow() -> Status {
    Status::deadline_exceeded(format!(
        "the rules take over {DEADLINE:?} to run; look for a slow template with `nodemark labels --rules`"
    ))
}
