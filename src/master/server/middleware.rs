//! Lets a call in or refuses it, before any of its body is read.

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

use super::{Server, UPLOAD_PATH, stall};
use crate::{api::dial::LEADER_HEADER, master::leader::Standby, ops::pre_auth::Connection};

/// For any call but the report stream, which lasts as long as its token. A pause may take two of the
/// API server's deadlines: one to be stored, and one for the writes in flight.
const CALL_DEADLINE: Duration = Duration::from_secs(45);
/// Admin calls that change nothing. Any other, one added later too, needs `update`.
const READS: [&str; 6] = [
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

pub async fn check(
    State(server): State<Arc<Server>>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let passed = tokio::time::timeout(CALL_DEADLINE, server.pass(&connection, request, next)).await;
    let passed = passed.unwrap_or_else(|_| {
        Err(Status::deadline_exceeded(format!(
            "the call took over {CALL_DEADLINE:?}"
        )))
    });
    passed.unwrap_or_else(|status| {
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
        // Strangers do not get to fill the log. The caller is told why, and logs that.
        debug!(cause, message = status.message(), "refused a call");
        status.into_http()
    })
}

impl Server {
    async fn pass(
        &self,
        connection: &Connection,
        mut request: Request,
        next: Next,
    ) -> Result<Response, Status> {
        let path = request.uri().path().to_owned();
        if path.starts_with("/grpc.health.") || path.starts_with("/grpc.reflection.") {
            if !connection.may_be_served() {
                let cause = "too many callers without a token; try again shortly";
                return Err(Status::resource_exhausted(cause));
            }
            return Ok(next.run(request.map(stall::bound_stream)).await);
        }
        if self.ending.is_cancelled() {
            return Err(ending());
        }
        request.extensions_mut().insert(self.leader_services()?);
        let token = bearer_token(&request)?;
        if let Some(method) = path.strip_prefix("/nodemark.v1.AdminService/") {
            let verb = if READS.contains(&method) {
                "get"
            } else {
                "update"
            };
            let name = self.authenticator.admin(&token, verb).await?;
            request.extensions_mut().insert(AdminName(name));
            let _pass = connection.admit();
            Ok(next.run(request.map(stall::bound_call)).await)
        } else if path == UPLOAD_PATH {
            let worker = self.authenticator.connected_worker(&token).await?;
            let _alone = worker.allowance.uploading.lock().await;
            request.extensions_mut().insert(worker.clone());
            let _pass = connection.admit();
            Ok(next.run(request.map(stall::bound_call)).await)
        } else {
            // The stream takes its own pass.
            request
                .extensions_mut()
                .insert(self.authenticator.worker(&token, Some(connection)).await?);
            Ok(next.run(request.map(stall::bound_stream)).await)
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

/// What [`check`] has attached to a call.
pub fn attached<T: Clone + Send + Sync + 'static>(
    extensions: &http::Extensions,
) -> Result<T, Status> {
    extensions
        .get()
        .cloned()
        .ok_or_else(|| Status::internal("the call was not authenticated"))
}

pub fn ending() -> Status {
    Status::unavailable("the master is shutting down")
}
