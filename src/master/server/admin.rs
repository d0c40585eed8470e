//! The gRPC service for admins. It checks each request, and hands it to the leader's [`Admin`].

use std::sync::Arc;

use futures::stream::BoxStream;
use jiff::Timestamp;
use tonic::{Request, Response, Status};

use super::{
    LeaderServices,
    middleware::{AdminName, extension, shutting_down},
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
const MAX_DEVICE_BYTES: usize = 256;

type Reply<T> = Result<Response<T>, Status>;

/// Implements `AdminService`. It has no state, since the middleware attaches to each request the
/// services of the current term.
pub struct AdminServer;

/// An authorized admin request, with what is needed to answer it.
struct AdminCall<T> {
    admin: Arc<Admin>,
    /// The caller's name, escaped. Admins share one ServiceAccount, so each sends their own name in
    /// a header. The account's name is the fallback.
    user: String,
    request: T,
}

impl<T> AdminCall<T> {
    fn new(request: Request<T>) -> Result<Self, Status> {
        let AdminName(account) = extension(request.extensions())?;
        let claimed = request.metadata().get_bin(USER_HEADER);
        let claimed = claimed.and_then(|name| name.to_bytes().ok());
        let name = (claimed.filter(|name| !name.is_empty()))
            .map_or(account, |name| String::from_utf8_lossy(&name).into());
        Ok(Self {
            admin: extension::<LeaderServices>(request.extensions())?.admin,
            user: text::showable(&name, MAX_USER_BYTES),
            request: request.into_inner(),
        })
    }

    /// As [`Self::new`], but refuses the call until the cache has loaded, since answers about nodes
    /// would be wrong before that.
    fn when_loaded(request: Request<T>) -> Result<Self, Status> {
        let call = Self::new(request)?;
        let loading = call.admin.nodes.store.cache.watches.why_not_loaded();
        loading.map_or(Ok(call), |reason| Err(Status::unavailable(reason)))
    }

    /// Runs a change of the stored state in a task of its own, so that it completes even if the
    /// caller disconnects.
    async fn run_detached<R, F>(self, change: impl FnOnce(Self) -> F) -> Reply<R>
    where
        R: Send + 'static,
        F: Future<Output = Result<R, Status>> + Send + 'static,
    {
        let result = tokio::spawn(change(self))
            .await
            .map_err(|_| shutting_down())?;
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
        Ok(Response::new(
            AdminCall::new(request)?.admin.status_builder.status(),
        ))
    }

    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Reply<v1::ListNodesResponse> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        admin.nodes.list(&request).map(Response::new)
    }

    async fn get_node(&self, request: Request<v1::GetNodeRequest>) -> Reply<v1::NodeDetail> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        admin.nodes.must_exist(&request.name)?;
        let mut detail = admin.inspector.detail(request.name.clone()).await?;
        if request.report_only {
            detail.features = admin.nodes.reported_sets(&request.name);
        }
        Ok(Response::new(detail))
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Reply<v1::ExplainResponse> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        admin.nodes.must_exist(&request.node)?;
        admin.inspector.explain(request).await.map(Response::new)
    }

    async fn plan(&self, request: Request<v1::PlanRequest>) -> Reply<v1::PlanResponse> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        let mut plan = admin.inspector.plan(request).await?;
        if let Some(pause) = admin.status_builder.pause.paused() {
            let written = if pause.allow_new_nodes {
                "only new nodes are"
            } else {
                "nothing is"
            };
            plan.notes.push(format!(
                "The pool is paused, so {written} written before `nodemark admin resume`."
            ));
        }
        Ok(Response::new(plan))
    }

    async fn query(&self, request: Request<v1::QueryRequest>) -> Reply<v1::QueryResponse> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        admin.inspector.query(request).await.map(Response::new)
    }

    async fn outliers(&self, request: Request<v1::OutliersRequest>) -> Reply<v1::OutliersResponse> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        admin.inspector.outliers(request).await.map(Response::new)
    }

    async fn history(&self, request: Request<v1::HistoryRequest>) -> Reply<v1::HistoryResponse> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        admin.inspector.history(request).await.map(Response::new)
    }

    type ExportStream = BoxStream<'static, Result<v1::ExportedNode, Status>>;

    async fn export(&self, request: Request<v1::ExportRequest>) -> Reply<Self::ExportStream> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        admin.inspector.export(&request).await.map(Response::new)
    }

    async fn pause(&self, request: Request<v1::PauseRequest>) -> Reply<v1::Status> {
        check_reason(&request.get_ref().reason)?;
        let pause = |call: AdminCall<v1::PauseRequest>| async move {
            call.admin.commands.pause(call.user, call.request).await?;
            Ok(call.admin.status_builder.status())
        };
        AdminCall::new(request)?.run_detached(pause).await
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Reply<v1::Status> {
        let resume = |call: AdminCall<v1::ResumeRequest>| async move {
            call.admin.commands.resume(&call.user).await?;
            Ok(call.admin.status_builder.status())
        };
        AdminCall::new(request)?.run_detached(resume).await
    }

    async fn resize(&self, request: Request<v1::ResizeRequest>) -> Reply<v1::Status> {
        let resize = |call: AdminCall<v1::ResizeRequest>| async move {
            call.admin
                .commands
                .resize(&call.user, call.request.parallelism)
                .await?;
            Ok(call.admin.status_builder.status())
        };
        AdminCall::new(request)?.run_detached(resize).await
    }

    async fn approve(&self, request: Request<v1::ApproveRequest>) -> Reply<v1::ApproveResponse> {
        let approve = |call: AdminCall<v1::ApproveRequest>| async move {
            call.admin.commands.approve(&call.user, &call.request).await
        };
        AdminCall::when_loaded(request)?.run_detached(approve).await
    }

    async fn requeue(&self, request: Request<v1::RequeueRequest>) -> Reply<v1::RequeueResponse> {
        let call = AdminCall::when_loaded(request)?;
        let (admin, user) = (call.admin, call.user);
        let name = Some(call.request.name).filter(|name| !name.is_empty());
        name.iter()
            .try_for_each(|name| admin.nodes.must_exist(name))?;
        Ok(Response::new(v1::RequeueResponse {
            requeued: count(admin.commands.requeue(&user, name)),
        }))
    }

    async fn forget(&self, request: Request<v1::ForgetRequest>) -> Reply<v1::ForgetResponse> {
        let forget = |call: AdminCall<v1::ForgetRequest>| async move {
            call.admin.nodes.must_exist(&call.request.name)?;
            call.admin
                .commands
                .forget(&call.user, call.request.name)
                .await?;
            Ok(v1::ForgetResponse {})
        };
        AdminCall::when_loaded(request)?.run_detached(forget).await
    }

    async fn list_gpus(
        &self,
        request: Request<v1::ListGpusRequest>,
    ) -> Reply<v1::ListGpusResponse> {
        let AdminCall { admin, request, .. } = AdminCall::when_loaded(request)?;
        let gpus = admin.gpus.list(&request)?;
        Ok(Response::new(v1::ListGpusResponse { gpus }))
    }

    async fn cordon_gpu(&self, request: Request<v1::CordonGpuRequest>) -> Reply<v1::Gpu> {
        check_reason(&request.get_ref().reason)?;
        let cordon = |call: AdminCall<v1::CordonGpuRequest>| async move {
            let cordon = Cordon {
                since: (Timestamp::now().round(jiff::Unit::Second)).unwrap_or_default(),
                by: call.user.clone(),
                reason: call.request.reason,
            };
            let (node, uuid) = (&call.request.node, &call.request.uuid);
            call.admin
                .gpus
                .set_cordon(&call.user, node, uuid, Some(cordon))
                .await
        };
        AdminCall::when_loaded(request)?.run_detached(cordon).await
    }

    async fn uncordon_gpu(&self, request: Request<v1::UncordonGpuRequest>) -> Reply<v1::Gpu> {
        let uncordon = |call: AdminCall<v1::UncordonGpuRequest>| async move {
            let (node, uuid) = (&call.request.node, &call.request.uuid);
            call.admin
                .gpus
                .set_cordon(&call.user, node, uuid, None)
                .await
        };
        AdminCall::when_loaded(request)?
            .run_detached(uncordon)
            .await
    }

    async fn clear_gpu(
        &self,
        request: Request<v1::ClearGpuRequest>,
    ) -> Reply<v1::ClearGpuResponse> {
        if request.get_ref().device.len() > MAX_DEVICE_BYTES {
            return Err(Status::invalid_argument(
                "that is too long for a device's name",
            ));
        }
        let clear = |call: AdminCall<v1::ClearGpuRequest>| async move {
            call.admin.gpus.clear(&call.user, &call.request).await
        };
        AdminCall::when_loaded(request)?.run_detached(clear).await
    }

    async fn release_gpus(
        &self,
        request: Request<v1::ReleaseGpusRequest>,
    ) -> Reply<v1::ReleaseGpusResponse> {
        let release = |call: AdminCall<v1::ReleaseGpusRequest>| async move {
            call.admin.gpus.release(&call.user, &call.request).await
        };
        AdminCall::when_loaded(request)?.run_detached(release).await
    }
}
