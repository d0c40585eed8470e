//! The middleware that authenticates each call, or refuses it, before any of its body is read.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::header::AUTHORIZATION;
use tonic::{Code, Status};
use tracing::debug;

use super::{Server, UPLOAD_PATH, auth::Verb, stall};
use crate::{api::dial::LEADER_HEADER, master::leader::Standby, ops::pre_auth::Connection};

/// The deadline of every call except the report stream, which lasts as long as its token. It allows
/// for `Pause`, which may wait out two deadlines of the API server: one to store the pause, and one
/// for the writes in flight.
const CALL_DEADLINE: Duration = Duration::from_secs(45);
/// The admin methods that need only [`Verb::Get`]. Every other method, including any that is added
/// later, needs [`Verb::Update`].
const READ_ONLY_METHODS: [&str; 10] = [
    "Query",
    "Outliers",
    "History",
    "Export",
    "GetStatus",
    "ListNodes",
    "GetNode",
    "Explain",
    "Plan",
    "ListGpus",
];

/// The user behind an admin call, for the log.
#[derive(Clone)]
pub struct AdminName(pub String);

/// Runs a call under its deadline if the caller is allowed to make it, and counts refusals.
pub async fn authenticate(
    State(server): State<Arc<Server>>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let result = tokio::time::timeout(
        CALL_DEADLINE,
        server.check_and_run(&connection, request, next),
    )
    .await;
    let result = result.unwrap_or_else(|_| {
        Err(Status::deadline_exceeded(format!(
            "the call took over {CALL_DEADLINE:?}"
        )))
    });
    result.unwrap_or_else(|status| {
        let cause = match status.code() {
            _ if server.leader_services().is_err() => "standby",
            Code::Unauthenticated => "unauthenticated",
            Code::PermissionDenied => "permission_denied",
            Code::ResourceExhausted => "busy",
            _ => "unavailable",
        };
        server
            .metrics
            .refused_calls
            .get_or_create(&[("cause", cause)])
            .inc();
        // This is logged at debug level so that unauthenticated callers cannot fill the log. The
        // caller gets the reason, and logs it on its side.
        debug!(cause, message = status.message(), "refused a call");
        status.into_http()
    })
}

impl Server {
    /// Applies the checks for the request's kind of call, attaches the caller's identity and the
    /// leader's services, and runs the call.
    async fn check_and_run(
        &self,
        connection: &Connection,
        mut request: Request,
        next: Next,
    ) -> Result<Response, Status> {
        let path = request.uri().path().to_owned();
        if path.starts_with("/grpc.health.") || path.starts_with("/grpc.reflection.") {
            if !connection.allows_anonymous_call() {
                let cause = "too many callers without a token; try again shortly";
                return Err(Status::resource_exhausted(cause));
            }
            return Ok(next.run(request.map(stall::timeout_streaming)).await);
        }
        if self.shutdown.is_cancelled() {
            return Err(shutting_down());
        }
        request.extensions_mut().insert(self.leader_services()?);
        let token = bearer_token(&request)?;
        if let Some(method) = path.strip_prefix("/nodemark.v1.AdminService/") {
            let verb = if READ_ONLY_METHODS.contains(&method) {
                Verb::Get
            } else {
                Verb::Update
            };
            let name = self.authenticator.admin(&token, verb).await?;
            request.extensions_mut().insert(AdminName(name));
            let _authenticated = connection.begin_authenticated_call();
            Ok(next.run(request.map(stall::timeout_unary)).await)
        } else if path == UPLOAD_PATH {
            let worker = self.authenticator.connected_worker(&token).await?;
            let _only_upload = worker.limits.uploading.lock().await;
            request.extensions_mut().insert(worker.clone());
            let _authenticated = connection.begin_authenticated_call();
            Ok(next.run(request.map(stall::timeout_unary)).await)
        } else {
            // The report stream outlives this function, so it marks the connection as authenticated
            // itself.
            request
                .extensions_mut()
                .insert(self.authenticator.worker(&token, Some(connection)).await?);
            Ok(next.run(request.map(stall::timeout_streaming)).await)
        }
    }
}

impl From<Standby> for Status {
    fn from(Standby { leader }: Standby) -> Self {
        let Some(leader) = leader else {
            return Self::unavailable("this master is a standby, and knows of no leader yet");
        };
        let mut status = Self::unavailable(format!(
            "this master is a standby; the leader is at {leader}"
        ));
        if let Ok(leader) = leader.to_string().parse() {
            status.metadata_mut().insert(LEADER_HEADER, leader);
        }
        status
    }
}

fn bearer_token(request: &Request) -> Result<String, Status> {
    let header = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    match header {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim().into()),
        _ => Err(Status::unauthenticated(
            "send the header `authorization: Bearer TOKEN`, with a token for audience nodemark",
        )),
    }
}

/// Returns a value that [`authenticate`] has attached to the request.
pub fn extension<T: Clone + Send + Sync + 'static>(
    extensions: &http::Extensions,
) -> Result<T, Status> {
    extensions
        .get()
        .cloned()
        .ok_or_else(|| Status::internal("the call was not authenticated"))
}

/// The status for a call that is refused or ended because the master is shutting down.
pub fn shutting_down() -> Status {
    Status::unavailable("the master is shutting down")
}
