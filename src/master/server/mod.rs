//! The gRPC server: TLS, the checks that every call passes, and the services behind them.

mod admin;
pub mod auth;
mod health_events;
mod middleware;
mod report;
mod report_handler;
mod stall;
mod stream_codec;
pub mod tls;

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{Extension, Router, extract::Request, middleware::from_fn_with_state, routing::post};
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use parking_lot::RwLock;
use rustix::net::sockopt;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::{Status, service::Routes};
use tonic_health::{ServingStatus, server::health_reporter};
use tower::Layer;

pub use self::report_handler::ReportHandler;
use self::{admin::AdminServer, auth::Authenticator, report::ReportServer};
use super::{
    admin::{Admin, inspector::MAX_PLAN_BYTES},
    cache::watch::Watches,
    leader::{Leadership, Standby},
    metrics::MasterMetrics,
};
use crate::{
    api::{
        dial::{PING_DEADLINE, PROBE_AFTER, PROBE_INTERVAL, PROBES},
        sets::MAX_REPORT_BYTES,
        v1::{
            self, admin_service_server::AdminServiceServer,
            report_service_server::ReportServiceServer,
        },
    },
    ops::{
        listener::Listener,
        pre_auth::{Connection, PreAuthLimiter},
    },
};

/// The limit on connections on which no authenticated call is running. It is above the number of
/// workers that may wait for a review, so that surplus workers get a refusal instead of having
/// their connections closed.
const MAX_UNAUTHENTICATED_CONNECTIONS: usize = 1024;
/// How long a further connection waits. It is half of a worker's deadline to connect.
const MAX_SLOT_WAIT: Duration = Duration::from_secs(5);
const MAX_CALLS_PER_CONNECTION: u32 = 8;
/// The limit on any message except an upload or a plan. The largest report, with its names and
/// warnings, takes 250 kB.
const MAX_MESSAGE_BYTES: usize = 256 << 10;
const MAX_ANONYMOUS_MESSAGE_BYTES: usize = 4 << 10;
/// The HTTP/2 flow control window: how much a peer may send before it is read.
const WINDOW_BYTES: u32 = 64 << 10;
/// HTTP/2 pings detect a worker that is frozen, or that has vanished behind a proxy. They are rare
/// because little depends on detecting that.
const PING_INTERVAL: Duration = Duration::from_mins(3);
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

const UPLOAD_PATH: &str = "/nodemark.v1.ReportService/Upload";
const PLAN_PATH: &str = "/nodemark.v1.AdminService/Plan";

/// The services that answer calls while this master leads.
#[derive(Clone)]
pub struct LeaderServices {
    pub admin: Arc<Admin>,
    pub reports: Arc<ReportHandler>,
}

/// The state that all calls share, whether or not this master leads.
pub struct Server {
    pub authenticator: Arc<Authenticator>,
    pub leadership: Leadership,
    /// The services of the current term as leader, if one has begun.
    pub services: RwLock<Option<LeaderServices>>,
    pub metrics: Arc<MasterMetrics>,
    /// Cancelled when the master starts to shut down.
    pub shutdown: CancellationToken,
}

impl Server {
    /// Returns the services of the current term, or what a standby knows about the leader.
    pub fn leader_services(&self) -> Result<LeaderServices, Standby> {
        self.leadership.check()?;
        self.services.read().clone().ok_or_else(Standby::default)
    }
}

/// Serves gRPC until the future is dropped. The health service reports `SERVING` once `watches`
/// have loaded.
pub async fn serve(
    listener: Listener,
    tls: Arc<rustls::ServerConfig>,
    server: Arc<Server>,
    watches: Watches,
) {
    let (health, health_service) = health_reporter();
    health
        .set_service_status("", ServingStatus::NotServing)
        .await;

    let reports = Arc::new(ReportServer {
        leadership: server.leadership.clone(),
        shutdown: server.shutdown.clone(),
        authenticator: server.authenticator.clone(),
        decoding: Arc::default(),
    });
    let admin = AdminServiceServer::new(AdminServer);
    let plans = admin.clone().max_decoding_message_size(MAX_PLAN_BYTES);
    // Each set of an upload adds a few bytes of framing.
    let uploads = ReportServiceServer::from_arc(reports.clone())
        .max_decoding_message_size(MAX_REPORT_BYTES + 4096);
    let connect = move |request: Request| stream_codec::connect(reports.clone(), request);
    let mut routes = Routes::new(uploads)
        .add_service(admin.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(health_service.max_decoding_message_size(MAX_ANONYMOUS_MESSAGE_BYTES));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    // Building fails only on descriptors that do not parse, and these are compiled in.
    if let (Ok(current), Ok(older)) = (reflection().build_v1(), reflection().build_v1alpha()) {
        routes = routes
            .add_service(current.max_decoding_message_size(MAX_ANONYMOUS_MESSAGE_BYTES))
            .add_service(older.max_decoding_message_size(MAX_ANONYMOUS_MESSAGE_BYTES));
    }
    let app = (routes.into_axum_router())
        .route(stream_codec::PATH, post(connect))
        .route_service(PLAN_PATH, plans)
        .layer(from_fn_with_state(server, middleware::authenticate))
        .with_state(());

    let acceptor = TlsAcceptor::from(tls);
    let serve = move |stream, connection| {
        serve_connection(stream, connection, acceptor.clone(), app.clone())
    };
    let report_health = async {
        watches.loaded().await;
        for service in [
            "",
            v1::report_service_server::SERVICE_NAME,
            v1::admin_service_server::SERVICE_NAME,
        ] {
            health
                .set_service_status(service, ServingStatus::Serving)
                .await;
        }
    };
    let pre_auth = PreAuthLimiter::with_wait(MAX_UNAUTHENTICATED_CONNECTIONS, Some(MAX_SLOT_WAIT));
    tokio::join!(listener.serve(pre_auth, serve), report_health);
}

async fn serve_connection(
    stream: TcpStream,
    connection: Connection,
    acceptor: TlsAcceptor,
    app: Router,
) {
    // This fails only if the connection is already closed.
    let _ = enable_keepalive(&stream);
    let mut first = [0];
    if stream
        .peek(&mut first)
        .await
        .is_ok_and(|_| first != [TLS_HANDSHAKE])
    {
        // Answer a plaintext client with an error. Just closing the connection would leave someone
        // who forgot TLS guessing.
        let refuse = async |_| {
            let status = Status::unauthenticated(
                "this port speaks only TLS; its CA is in ConfigMap nodemark-ca",
            );
            Ok::<_, Infallible>(status.into_http::<axum::body::Body>())
        };
        serve_http2(
            stream,
            Router::new().fallback_service(tower::service_fn(refuse)),
            connection,
        )
        .await;
    // Without the boxes, the task would reserve space for the TLS state several times over.
    } else if let Ok(stream) = Box::pin(acceptor.accept(stream)).await.map(Box::new) {
        serve_http2(stream, app, connection).await;
    }
}

/// Turns on TCP keepalive. The master waits twice as long as a worker before it probes, so normally
/// the worker's probes serve both ends.
fn enable_keepalive(stream: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_tcp_keepidle(stream, 2 * PROBE_AFTER)?;
    sockopt::set_tcp_keepintvl(stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(stream, PROBES)?;
    sockopt::set_socket_keepalive(stream, true)
}

async fn serve_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    app: Router,
    connection: Connection,
) {
    let service = TowerToHyperService::new(Extension(connection).layer(app));
    // How the connection ended matters only to its calls, and each of them has seen the error.
    let _ = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_DEADLINE)
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(2 * WINDOW_BYTES)
        .max_send_buf_size(WINDOW_BYTES as usize)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
