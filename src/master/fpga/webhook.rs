//! The webhook's HTTPS server. It does not authenticate callers, so the memory and time that a call
//! can use are bounded.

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

/// Each review has its own connection, and by default an API server runs up to 600 requests at
/// once.
const MAX_CONNECTIONS: usize = 1024;
/// The API server accepts objects of up to 3 MiB, and the review adds its own fields.
const MAX_REVIEW_BYTES: usize = 4 << 20;
/// Only [`MAX_LARGE_REVIEWS`] reviews above this size run at once, so that they can neither fill
/// memory nor delay the small ones.
const LARGE_REVIEW_BYTES: u64 = 32 << 10;
const MAX_LARGE_REVIEWS: usize = 8;
/// How long a body may take to arrive. It is shorter than the API server's timeout, so that a
/// stalled caller frees its permit in time for a review that waits.
const BODY_DEADLINE: Duration = Duration::from_secs(3);

struct Webhook {
    mappings: Arc<Mappings>,
    watches: Watches,
    large_reviews: Semaphore,
}

/// Serves the webhook until the future is dropped.
pub fn serve(
    listener: Listener,
    tls: &ServerConfig,
    mappings: Arc<Mappings>,
    watches: Watches,
) -> impl Future<Output = ()> + use<> {
    // The clone shares the master's certificate resolver, so it picks up each new certificate.
    let mut tls = tls.clone();
    tls.alpn_protocols = vec![b"http/1.1".into()];
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let webhook = Webhook {
        mappings,
        watches,
        large_reviews: Semaphore::new(MAX_LARGE_REVIEWS),
    };
    let router = Router::new()
        .route("/pods", post(review_pod))
        .with_state(Arc::new(webhook));
    listener.serve(PreAuthLimiter::new(MAX_CONNECTIONS), move |stream, _| {
        serve_connection(stream, acceptor.clone(), router.clone())
    })
}

async fn serve_connection(mut stream: TcpStream, acceptor: TlsAcceptor, router: Router) {
    let Ok(secured) = acceptor.accept(&mut stream).await else {
        return;
    };
    // Keep-alive is off. These connections never authenticate, so the limiter closes each after a
    // fixed time, which could interrupt a later request on the same connection.
    let _ = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(16 << 10)
        .serve_connection(TokioIo::new(secured), TowerToHyperService::new(router))
        .await;
    // Drain the socket: closing it with unread bytes would reset the connection, and the caller
    // could lose an error response.
    let _ = io::copy(&mut stream, &mut io::sink()).await;
}

async fn review_pod(
    State(webhook): State<Arc<Webhook>>,
    body: Body,
) -> Result<impl IntoResponse, (StatusCode, String)> {
    // Before the watches have loaded, the webhook would deny aliases that exist.
    let loading = webhook.watches.loading();
    if !loading.is_empty() {
        let reason = format!("the master is still loading {}\n", loading.join(", "));
        return Err((StatusCode::SERVICE_UNAVAILABLE, reason));
    }
    let too_large = || {
        let reason = format!(
            "an AdmissionReview must arrive in full, and have at most {MAX_REVIEW_BYTES} bytes\n"
        );
        (StatusCode::PAYLOAD_TOO_LARGE, reason)
    };
    let _permit = match body.size_hint().exact() {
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
    let reply = review::respond(&body, &webhook.mappings)
        .map_err(|reason| (StatusCode::BAD_REQUEST, reason + "\n"))?;
    Ok(([(CONTENT_TYPE, "application/json")], reply.to_string()))
}
