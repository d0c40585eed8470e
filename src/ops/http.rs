//! The HTTP server for `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use axum::{Router, extract::State, response::IntoResponse, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prometheus_client::{
    encoding::text::encode,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use super::{VERSION, listener::Listener, pre_auth::PreAuthLimiter};

const MAX_CONNECTIONS: usize = 64;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The source of a process's readiness and metrics.
pub trait HealthEndpoints: Send + Sync + 'static {
    /// Returns why the process is not ready, or `None` if it is ready.
    fn why_not_ready(&self) -> Option<String>;

    /// Brings the metrics up to date, and returns them.
    fn metrics(&self) -> &Registry;
}

/// Returns a registry that has only the metric `PREFIX_build_info`.
pub fn registry(prefix: &str) -> Registry {
    let mut registry = Registry::with_prefix(prefix);
    let build = Family::<[(&str, &str); 1], Gauge>::default();
    build.get_or_create(&[("version", VERSION)]).set(1);
    registry.register("build_info", "Always 1; the label tells the release", build);
    registry
}

/// Adds `metric` to `registry`, and returns a handle to it.
pub fn register<M>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M
where
    M: prometheus_client::registry::Metric + Clone,
{
    registry.register(name, help, metric.clone());
    metric
}

/// Serves the three endpoints until the future is dropped.
pub async fn serve(listener: Listener, probe: Arc<dyn HealthEndpoints>) {
    let router = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(probe);
    let serve = move |stream, _| {
        // Keep-alive is off. These connections never authenticate, so the limiter closes each after
        // a fixed time, which could interrupt a later request on the same connection.
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(
                TokioIo::new(stream),
                TowerToHyperService::new(router.clone()),
            );
        async { drop(connection.await) }
    };
    listener
        .serve(PreAuthLimiter::new(MAX_CONNECTIONS), serve)
        .await;
}

async fn ready(State(probe): State<Arc<dyn HealthEndpoints>>) -> impl IntoResponse {
    match probe.why_not_ready() {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
    }
}

async fn metrics(
    State(probe): State<Arc<dyn HealthEndpoints>>,
) -> Result<impl IntoResponse, StatusCode> {
    let mut body = String::new();
    encode(&mut body, probe.metrics()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], body))
}
