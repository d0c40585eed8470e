//! A relay to the API server that refuses some requests, as a busy API server does.

use std::{fs, path::PathBuf};

use anyhow::Result;
use http::{Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::{Client, client::Body};
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::Cluster;

/// Passes requests on with the master's account, until it is dropped.
pub struct Relay {
    pub kubeconfig: PathBuf,
    _server: AbortOnDropHandle<()>,
}

impl Relay {
    /// Each request has the chance `refused` to get a 429 with `Retry-After: 1`.
    pub async fn start(cluster: &Cluster, refused: f64) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let server = format!("http://{}", listener.local_addr()?);
        let config = json!({
            "current-context": "relay",
            "clusters": [{"name": "relay", "cluster": {"server": server}}],
            "contexts": [{"name": "relay", "context": {"cluster": "relay"}}],
        });
        let kubeconfig = cluster.path("relay.kubeconfig");
        fs::write(&kubeconfig, config.to_string())?;

        let upstream = cluster.as_master.0.clone();
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let upstream = upstream.clone();
                let service = service_fn(move |it| answer(upstream.clone(), it, refused));
                let _ = stream.set_nodelay(true);
                let stream = TokioIo::new(stream);
                connections.spawn(http1::Builder::new().serve_connection(stream, service));
            }
        });
        Ok(Self {
            kubeconfig,
            _server: AbortOnDropHandle::new(server),
        })
    }
}

async fn answer(
    upstream: Client,
    request: Request<Incoming>,
    refused: f64,
) -> Result<Response<Body>> {
    let (mut head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    if fastrand::f64() < refused {
        let refusal = Response::builder().status(StatusCode::TOO_MANY_REQUESTS);
        return Ok(refusal.header(header::RETRY_AFTER, 1).body(Body::empty())?);
    }
    head.headers.remove(header::HOST);
    // Only kubectl asks for gzip, which would cost the API server time that the master does not.
    head.headers.remove(header::ACCEPT_ENCODING);
    Ok(upstream
        .send(Request::from_parts(head, body.into()))
        .await?)
}
