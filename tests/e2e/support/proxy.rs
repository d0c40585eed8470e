//! A proxy between the master and the real API server, which can hold requests or fail them.

use std::{collections::VecDeque, sync::Arc};

use http::{Method, Request, Response, request::Parts};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{net::TcpListener, sync::Semaphore, time::Instant};

use super::{Cluster, cluster::client, until};

pub struct Proxy {
    /// The path of a kubeconfig that points the master at this proxy.
    pub kubeconfig: String,
    shared: Arc<Shared>,
}

struct Shared {
    upstream: Client,
    state: Mutex<ProxyState>,
    /// Each permit releases one held request.
    gate: Semaphore,
}

/// Sees each request first. It may change the request, or answer in place of the API server.
type Hook = Box<dyn FnMut(&mut Parts) -> Option<Response<Body>> + Send>;

/// What the proxy is told to do, and what it has seen.
#[derive(Default)]
pub struct ProxyState {
    /// A request is held if its `METHOD URI` starts with this.
    pub hold: Option<String>,
    /// The status and `Retry-After` with which the proxy answers the next Node patches itself.
    pub refusals: VecDeque<(u16, Option<u32>)>,
    /// The statuses with which the proxy answers the next held requests itself, once they are
    /// released.
    pub held_refusals: VecDeque<u16>,
    /// The path of each Node patch that has not been answered yet.
    pub in_flight: Vec<String>,
    pub most_in_flight: usize,
    /// Whether two patches of the same Node have ever been in flight at once.
    pub two_for_one_node: bool,
    /// When each Node patch arrived.
    pub arrivals: Vec<Instant>,
    /// How many requests are held now.
    pub held: usize,
    pub hook: Option<Hook>,
}

impl Proxy {
    pub const NODE_PATCHES: &str = "PATCH /api/v1/nodes/";

    pub async fn start(cluster: &Cluster) -> Self {
        let upstream = client(cluster.kubeconfig_of("nodemark-master").await.as_ref());
        let shared = Arc::new(Shared {
            upstream,
            state: Mutex::default(),
            gate: Semaphore::new(0),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = json!({
            "current-context": "proxy",
            "clusters": [{"name": "proxy", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy"}}],
        });
        let serving = shared.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let shared = serving.clone();
                let service = service_fn(move |request| shared.clone().forward(request));
                stream.set_nodelay(true).unwrap();
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        Self {
            kubeconfig: cluster.file("proxy.kubeconfig", &config.to_string()),
            shared,
        }
    }

    pub fn state(&self) -> parking_lot::MutexGuard<'_, ProxyState> {
        self.shared.state.lock()
    }

    pub fn hold(&self, prefix: &str) {
        self.state().hold = Some(prefix.into());
    }

    pub async fn until_held(&self, count: usize) {
        until(&format!("{count} requests are held"), async || {
            self.state().held >= count
        })
        .await;
    }

    /// Releases the `count` requests that have been held the longest.
    pub fn release(&self, count: usize) {
        self.state().held -= count;
        self.shared.gate.add_permits(count);
    }

    /// Releases all held requests, and stops holding new ones.
    pub fn open(&self) {
        let mut state = self.state();
        state.hold = None;
        self.shared
            .gate
            .add_permits(std::mem::take(&mut state.held));
    }
}

impl Shared {
    async fn forward(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, kube::Error> {
        let (mut parts, body) = request.into_parts();
        parts.headers.remove("host");
        if let Some(answer) = (self.state.lock().hook.as_mut()).and_then(|hook| hook(&mut parts)) {
            return Ok(answer);
        }
        let path = parts.uri.path().trim_end_matches("/status").to_owned();
        let is_node_patch = parts.method == Method::PATCH && path.starts_with("/api/v1/nodes/");
        let (held, mut refusal) = {
            let state = &mut *self.state.lock();
            if is_node_patch {
                state.two_for_one_node |= state.in_flight.contains(&path);
                state.in_flight.push(path.clone());
                state.most_in_flight = state.most_in_flight.max(state.in_flight.len());
                state.arrivals.push(Instant::now());
            }
            let held = state.hold.as_ref().is_some_and(|prefix| {
                format!("{} {}", parts.method, parts.uri).starts_with(prefix)
            });
            state.held += usize::from(held);
            (
                held,
                is_node_patch.then(|| state.refusals.pop_front()).flatten(),
            )
        };
        let body = body
            .collect()
            .await
            .map_err(kube::Error::HyperError)?
            .to_bytes();
        if held {
            self.gate.acquire().await.unwrap().forget();
            let status = self.state.lock().held_refusals.pop_front();
            refusal = refusal.or(status.map(|status| (status, None)));
        }
        let response = match refusal {
            None => {
                self.upstream
                    .send(Request::from_parts(parts, body.into()))
                    .await
            }
            Some((status, retry_after)) => {
                let mut response = Response::builder().status(status);
                if let Some(seconds) = retry_after {
                    response = response.header("retry-after", seconds);
                }
                Ok(response
                    .body(b"refused by the test".to_vec().into())
                    .unwrap())
            }
        };
        if is_node_patch {
            self.state.lock().in_flight.retain(|other| *other != path);
        }
        response
    }
}
