//! The webhook's server. Anyone may call it, so what a call can hold is bounded.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, HttpBody, to_bytes},
    extract::State,
    response::IntoResponse,
    routing::post,
};
use http::{StatusCode, header::CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use rustls::ServerConfig;
use tokio::{io, net::TcpStream, sync::Semaphore, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{mappings::Mappings, review};
use crate::{
    master::cache::watch::Watches,
    ops::{listener::Listener, pre_auth::PreAuthLimiter},
};

/// Each review has its own, and by default an API server runs up to 600 requests at once.
const MAX_CONNECTIONS: usize = 1024;
/// The API server takes a request of 3 MiB, and wraps it.
const MAX_REVIEW_BYTES: usize = 4 << 20;
/// Reviews above this size take turns, so that they can neither fill memory nor hold up the others.
const LARGE_REVIEW_BYTES: u64 = 32 << 10;
const MAX_LARGE_REVIEWS: usize = 8;
/// So that a caller who stalls does not keep a turn for as long as the API server waits for one.
const BODY_DEADLINE: Duration = Duration::from_secs(3);

struct Webhook {
    mappings: Arc<Mappings>,
    watches: Watches,
    large_reviews: Semaphore,
}

/// Serves until dropped.
pub fn serve(
    listener: Listener,
    tls: &ServerConfig,
    mappings: Arc<Mappings>,
    watches: Watches,
) -> impl Future<Output = ()> + use<> {
    // It shares the master's certificate, whichever that becomes.
    let mut tls = tls.clone();
    tls.alpn_protocols = vec![b"http/1.1".into()];
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let webhook = Webhook {
        mappings,
        watches,
        large_reviews: Semaphore::new(MAX_LARGE_REVIEWS),
    };
    let router = Router::new()
        .route("/pods", post(pods))
        .with_state(Arc::new(webhook));
    listener.serve(PreAuthLimiter::new(MAX_CONNECTIONS), move |stream, _| {
        connection(stream, acceptor.clone(), router.clone())
    })
}

async fn connection(mut stream: TcpStream, acceptor: TlsAcceptor, router: Router) {
    let Ok(secured) = acceptor.accept(&mut stream).await else {
        return;
    };
    // One request a connection, so that the lobby's time limit never cuts a later one short.
    let _ = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(16 << 10)
        .serve_connection(TokioIo::new(secured), TowerToHyperService::new(router))
        .await;
    // Closing on bytes that are unread would reset the connection, and lose a refusal.
    let _ = io::copy(&mut stream, &mut io::sink()).await;
}

async fn pods(
    State(webhook): State<Arc<Webhook>>,
    body: Body,
) -> Result<impl IntoResponse, (StatusCode, String)> {
    // With half a table, it would deny aliases that exist.
    let loading = webhook.watches.loading();
    if !loading.is_empty() {
        let reason = format!("the master is still loading {}\n", loading.join(", "));
        return Err((StatusCode::SERVICE_UNAVAILABLE, reason));
    }
    let too_large = || {
        let reason = format!("a review must be whole, and at most {MAX_REVIEW_BYTES} bytes\n");
        (StatusCode::PAYLOAD_TOO_LARGE, reason)
    };
    let _turn = match body.size_hint().exact() {
        Some(..=LARGE_REVIEW_BYTES) => None,
        Some(size) if size > MAX_REVIEW_BYTES as u64 => return Err(too_large()),
        _ => webhook.large_reviews.acquire().await.ok(),
    };
    let body = timeout(BODY_DEADLINE, to_bytes(body, MAX_REVIEW_BYTES)).await;
    let body = body.map_err(|_| {
        let reason = format!("a review must arrive within {BODY_DEADLINE:?}\n");
        (StatusCode::REQUEST_TIMEOUT, reason)
    })?;
    let body = body.map_err(|_| too_large())?;
    let reply = review::answer(&body, &webhook.mappings)
        .map_err(|reason| (StatusCode::BAD_REQUEST, reason + "\n"))?;
    Ok(([(CONTENT_TYPE, "application/json")], reply.to_string()))
}
