//! The gRPC service for admins. It checks each request, and hands it to the leader's [`Admin`].

use std::sync::Arc;

use jiff::Timestamp;
use tonic::{Request, Response, Status};

use super::{
    LeaderServices,
    middleware::{AdminName, attached, ending},
};
use crate::{
    api::{
        dial::USER_HEADER,
        v1::{self, admin_service_server::AdminService},
    },
    master::{
        admin::{Admin, count},
        guards::cordons::Cordon,
    },
    text,
};

const MAX_REASON_BYTES: usize = 1024;
const MAX_USER_BYTES: usize = 256;

type Reply<T> = Result<Response<T>, Status>;

pub struct AdminServer;

/// One call.
struct Call<T> {
    admin: Arc<Admin>,
    /// The caller's name, escaped. Admins share an account, so each says who they are.
    by: String,
    request: T,
}

impl<T> Call<T> {
    fn open(request: Request<T>) -> Result<Self, Status> {
        let AdminName(account) = attached(request.extensions())?;
        let claimed = request.metadata().get_bin(USER_HEADER);
        let claimed = claimed.and_then(|name| name.to_bytes().ok());
        let name = (claimed.filter(|name| !name.is_empty()))
            .map_or(account, |name| String::from_utf8_lossy(&name).into());
        Ok(Self {
            admin: attached::<LeaderServices>(request.extensions())?.admin,
            by: text::showable(&name, MAX_USER_BYTES),
            request: request.into_inner(),
        })
    }

    /// Nothing can be said of a node before the cache has loaded.
    fn open_loaded(request: Request<T>) -> Result<Self, Status> {
        let call = Self::open(request)?;
        let loading = call.admin.nodes.store.cache.watches.why_not_loaded();
        loading.map_or(Ok(call), |reason| Err(Status::unavailable(reason)))
    }

    /// Runs a change of the stored state to its end, even if the caller hangs up half way.
    async fn change<R, F>(self, change: impl FnOnce(Self) -> F) -> Reply<R>
    where
        R: Send + 'static,
        F: Future<Output = Result<R, Status>> + Send + 'static,
    {
        let result = tokio::spawn(change(self)).await.map_err(|_| ending())?;
        result.map(Response::new)
    }
}

fn check_reason(reason: &str) -> Result<(), Status> {
    if reason.len() > MAX_REASON_BYTES {
        return Err(Status::invalid_argument(format!(
            "the reason is longer than {MAX_REASON_BYTES} bytes"
        )));
    }
    Ok(())
}

#[tonic::async_trait]
impl AdminService for AdminServer {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Reply<v1::Status> {
        Ok(Response::new(Call::open(request)?.admin.overview.status()))
    }

    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Reply<v1::ListNodesResponse> {
        let Call { admin, request, .. } = Call::open_loaded(request)?;
        admin.nodes.list(&request).map(Response::new)
    }

    async fn get_node(&self, request: Request<v1::GetNodeRequest>) -> Reply<v1::NodeDetail> {
        let Call { admin, request, .. } = Call::open_loaded(request)?;
        admin.nodes.must_exist(&request.name)?;
        let mut detail = admin.nodes.detail(&request.name);
        if request.report_only {
            detail.features = admin.nodes.reported_sets(&request.name);
        }
        Ok(Response::new(detail))
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Reply<v1::ExplainResponse> {
        let Call { admin, request, .. } = Call::open_loaded(request)?;
        admin.nodes.must_exist(&request.node)?;
        admin.inspector.explain(request).await.map(Response::new)
    }

    async fn plan(&self, request: Request<v1::PlanRequest>) -> Reply<v1::PlanResponse> {
        let Call { admin, request, .. } = Call::open_loaded(request)?;
        let mut plan = admin.inspector.plan(request).await?;
        if admin.overview.pause.paused().is_some() {
            let note = "The pool is paused, so nothing is written before `nodemark admin resume`.";
            plan.notes.push(note.into());
        }
        Ok(Response::new(plan))
    }

    async fn pause(&self, request: Request<v1::PauseRequest>) -> Reply<v1::Status> {
        check_reason(&request.get_ref().reason)?;
        let pause = |Call { admin, by, request }| async move {
            admin.commands.pause(by, request).await?;
            Ok(admin.overview.status())
        };
        Call::open(request)?.change(pause).await
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Reply<v1::Status> {
        let resume = |Call { admin, by, .. }| async move {
            admin.commands.resume(&by).await?;
            Ok(admin.overview.status())
        };
        Call::open(request)?.change(resume).await
    }

    async fn resize(&self, request: Request<v1::ResizeRequest>) -> Reply<v1::Status> {
        let resize = |Call { admin, by, request }: Call<v1::ResizeRequest>| async move {
            admin.commands.resize(&by, request.parallelism).await?;
            Ok(admin.overview.status())
        };
        Call::open(request)?.change(resize).await
    }

    async fn approve(&self, request: Request<v1::ApproveRequest>) -> Reply<v1::ApproveResponse> {
        let approve = |Call { admin, by, request }| async move {
            admin.commands.approve(&by, &request).await
        };
        Call::open_loaded(request)?.change(approve).await
    }

    async fn requeue(&self, request: Request<v1::RequeueRequest>) -> Reply<v1::RequeueResponse> {
        let Call { admin, by, request } = Call::open_loaded(request)?;
        let name = Some(request.name).filter(|name| !name.is_empty());
        name.iter()
            .try_for_each(|name| admin.nodes.must_exist(name))?;
        Ok(Response::new(v1::RequeueResponse {
            requeued: count(admin.commands.requeue(&by, name)),
        }))
    }

    async fn forget(&self, request: Request<v1::ForgetRequest>) -> Reply<v1::ForgetResponse> {
        let forget = |Call { admin, by, request }: Call<v1::ForgetRequest>| async move {
            admin.nodes.must_exist(&request.name)?;
            admin.commands.forget(&by, request.name).await?;
            Ok(v1::ForgetResponse {})
        };
        Call::open_loaded(request)?.change(forget).await
    }

    async fn list_gpus(
        &self,
        request: Request<v1::ListGpusRequest>,
    ) -> Reply<v1::ListGpusResponse> {
        let Call { admin, request, .. } = Call::open_loaded(request)?;
        let gpus = admin.gpus.list(&request.node)?;
        Ok(Response::new(v1::ListGpusResponse { gpus }))
    }

    async fn cordon_gpu(&self, request: Request<v1::CordonGpuRequest>) -> Reply<v1::Gpu> {
        check_reason(&request.get_ref().reason)?;
        let cordon = |Call { admin, by, request }: Call<v1::CordonGpuRequest>| async move {
            let cordon = Cordon {
                since: (Timestamp::now().round(jiff::Unit::Second)).unwrap_or_default(),
                by: by.clone(),
                reason: request.reason,
            };
            (admin
                .gpus
                .set_cordon(&by, &request.node, &request.uuid, Some(cordon)))
            .await
        };
        Call::open_loaded(request)?.change(cordon).await
    }

    async fn uncordon_gpu(&self, request: Request<v1::UncordonGpuRequest>) -> Reply<v1::Gpu> {
        let uncordon = |Call { admin, by, request }: Call<v1::UncordonGpuRequest>| async move {
            (admin
                .gpus
                .set_cordon(&by, &request.node, &request.uuid, None))
            .await
        };
        Call::open_loaded(request)?.change(uncordon).await
    }
}
