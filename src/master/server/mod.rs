//! The gRPC server: TLS, the checks that every call passes, and the services behind them.

mod admin;
pub mod auth;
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

/// Connections on which no authenticated call is running. Above the number of workers that may wait
/// for a review, so that those are refused before they are turned out.
const MAX_STRANGERS: usize = 1024;
const MAX_CALLS_PER_CONNECTION: u32 = 8;
/// Any message but an upload or a plan. The largest report, with its names and warnings, takes 250 kB.
const MAX_MESSAGE_BYTES: usize = 256 << 10;
const MAX_ANONYMOUS_MESSAGE_BYTES: usize = 4 << 10;
/// How much a peer may send ahead of our reading it.
const WINDOW_BYTES: u32 = 64 << 10;
/// For a worker that is frozen, or gone behind a proxy. Little depends on noticing that.
const PING_INTERVAL: Duration = Duration::from_mins(3);
const TLS_HANDSHAKE: u8 = 0x16;

const UPLOAD_PATH: &str = "/nodemark.v1.ReportService/Upload";
const PLAN_PATH: &str = "/nodemark.v1.AdminService/Plan";

/// What answers calls while this master leads.
#[derive(Clone)]
pub struct LeaderServices {
    pub admin: Arc<Admin>,
    pub reports: Arc<ReportHandler>,
}

pub struct Server {
    pub authenticator: Arc<Authenticator>,
    pub leadership: Leadership,
    /// Set from when a term has begun until it is over.
    pub services: RwLock<Option<LeaderServices>>,
    pub metrics: Arc<MasterMetrics>,
    /// A signal has come.
    pub ending: CancellationToken,
}

impl Server {
    pub fn leader_services(&self) -> Result<LeaderServices, Standby> {
        self.leadership.check()?;
        self.services.read().clone().ok_or_else(Standby::default)
    }
}

/// Serves until dropped. The health service waits for `watches` to load.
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
        ending: server.ending.clone(),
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
        .layer(from_fn_with_state(server, middleware::check))
        .with_state(());

    let acceptor = TlsAcceptor::from(tls);
    let serve = |stream, guest| connection(stream, guest, acceptor.clone(), app.clone());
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
    tokio::join!(
        listener.serve(PreAuthLimiter::new(MAX_STRANGERS), serve),
        report_health
    );
}

async fn connection(stream: TcpStream, guest: Connection, acceptor: TlsAcceptor, app: Router) {
    // This fails only on a connection that is gone already.
    let _ = probe_when_quiet(&stream);
    let mut first = [0];
    if stream
        .peek(&mut first)
        .await
        .is_ok_and(|_| first != [TLS_HANDSHAKE])
    {
        // Hanging up would leave whoever forgot TLS to guess.
        let refuse = async |_| {
            let status = Status::unauthenticated(
                "this port speaks only TLS; its CA is in ConfigMap nodemark-ca",
            );
            Ok::<_, Infallible>(status.into_http::<axum::body::Body>())
        };
        http2(
            stream,
            Router::new().fallback_service(tower::service_fn(refuse)),
            guest,
        )
        .await;
    // Boxed, or the task would keep room for the state of TLS several times over.
    } else if let Ok(stream) = Box::pin(acceptor.accept(stream)).await.map(Box::new) {
        http2(stream, app, guest).await;
    }
}

/// Later than a worker does, whose probes are then enough for both.
fn probe_when_quiet(stream: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_tcp_keepidle(stream, 2 * PROBE_AFTER)?;
    sockopt::set_tcp_keepintvl(stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(stream, PROBES)?;
    sockopt::set_socket_keepalive(stream, true)
}

async fn http2(stream: impl AsyncRead + AsyncWrite + Unpin, app: Router, guest: Connection) {
    let service = TowerToHyperService::new(Extension(guest).layer(app));
    // How a connection ended matters only to the calls on it, which have heard.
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
