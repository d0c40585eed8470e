//! A proxy between the masters and the API server, which makes chosen requests and watches fail.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Bytes, Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::TaskTracker;

use super::protobuf;
use crate::support::LEASE;

/// How long an interception waits for a request or event that matches.
const MATCH_TIMEOUT: Duration = Duration::from_mins(2);

/// An error breaks the connection.
type Answer = io::Result<Response<UnsyncBoxBody<Bytes, io::Error>>>;

/// What to intercept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    AnyRequest,
    /// Before the API server has it.
    NodeWrite,
    WriteTo(String),
    /// The PATCH to `nodes/status` that follows on one to `nodes`.
    SecondPatch,
    /// A renewal of the Lease, before the API server has it.
    LeaseWrite,
    /// The answer to a write that the API server has applied.
    Reply,
    /// An event in this master's watch of this resource.
    Event(usize, &'static str),
}

/// What the master gets in place of what was intercepted.
#[derive(Clone, Copy)]
pub enum Failure {
    /// This status, and `Retry-After`.
    Status(u16, Option<u8>),
    /// Nothing for this long, and then a broken connection.
    Silence(Duration),
    /// The event, and all after it, this much later.
    Lag(Duration),
    /// Nothing for this long, and then a 410.
    Expiry(Duration),
}

pub struct Gateway {
    upstream: Client,
    interceptions: Mutex<Vec<(Target, Failure, oneshot::Sender<usize>)>>,
    /// What the last PATCH to `nodes` returned, by name.
    replies: Mutex<HashMap<String, Bytes>>,
    /// The master that cannot reach the API server.
    pub cut_off: Mutex<Option<usize>>,
    /// For each master, the calls that the API server has yet to answer.
    pub calls: [TaskTracker; 2],
}

impl Gateway {
    pub fn new(upstream: Client) -> Arc<Self> {
        Arc::new(Self {
            upstream,
            interceptions: Mutex::default(),
            replies: Mutex::default(),
            cut_off: Mutex::default(),
            calls: Default::default(),
        })
    }

    /// Returns the text of a kubeconfig for one master.
    pub async fn open(self: &Arc<Self>, master: usize) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        let gateway = self.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let gateway = gateway.clone();
                let service = service_fn(move |request| gateway.clone().forward(master, request));
                let _ = stream.set_nodelay(true);
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        let config = json!({
            "current-context": "gateway",
            "clusters": [{"name": "gateway", "cluster": {"server": server}}],
            "contexts": [{"name": "gateway", "context": {"cluster": "gateway"}}],
        });
        config.to_string()
    }

    /// Intercepts the next match, starting now. The future gives the master that was affected, if any.
    pub fn intercept(
        &self,
        target: Target,
        failure: Failure,
    ) -> impl Future<Output = Option<usize>> + use<> {
        let (matched, affected) = oneshot::channel();
        self.interceptions.lock().push((target, failure, matched));
        async { timeout(MATCH_TIMEOUT, affected).await.ok()?.ok() }
    }

    fn take_failure(&self, master: usize, fits: impl Fn(&Target) -> bool) -> Option<Failure> {
        let mut interceptions = self.interceptions.lock();
        interceptions.retain(|(.., matched)| !matched.is_closed());
        let place = interceptions.iter().position(|(target, ..)| fits(target))?;
        let (_, failure, matched) = interceptions.remove(place);
        matched.send(master).ok().map(|()| failure)
    }

    fn reachable(&self, master: usize) -> io::Result<()> {
        if *self.cut_off.lock() == Some(master) {
            return Err(io::ErrorKind::NetworkUnreachable.into());
        }
        Ok(())
    }

    async fn forward(self: Arc<Self>, master: usize, request: Request<Incoming>) -> Answer {
        let (mut head, body) = request.into_parts();
        head.headers.remove("host");
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let uri = head.uri.clone();
        let written = (uri.path().strip_prefix("/api/v1/nodes/"))
            .filter(|_| head.method == Method::PATCH)
            .map(|rest| rest.split_once('/').unwrap_or((rest, "")));

        self.reachable(master)?;
        let failure = self.take_failure(master, |target| match (target, written) {
            (Target::AnyRequest, _) | (Target::NodeWrite, Some(_)) => true,
            (Target::LeaseWrite, _) => head.method == Method::PUT && uri.path() == LEASE,
            (Target::WriteTo(name), Some((node, _))) => name == node,
            (Target::SecondPatch, Some((node, "status"))) => {
                let replies = self.replies.lock();
                (replies.get(node)).is_some_and(|first| version(&body) == protobuf::version(first))
            }
            _ => false,
        });
        if let Some(failure) = failure {
            return failure.answer().await;
        }

        // A request that has been sent completes even if its master is killed, as on a real network.
        let upstream = self.upstream.clone();
        let request = Request::from_parts(head, body.into());
        let call = self.calls[master].spawn(async move { upstream.send(request).await });
        let (head, body) = call.await?.map_err(io::Error::other)?.into_parts();
        if head.status.is_success() && uri.query().is_some_and(|it| it.contains("watch=true")) {
            let (events, relayed) = mpsc::channel(1);
            let resource = uri.path().rsplit('/').next().unwrap().to_owned();
            let is_protobuf = head.headers["content-type"] != "application/json";
            tokio::spawn(async move {
                tokio::select! {
                    () = events.closed() => {}
                    end = self.relay(master, &resource, is_protobuf, body, &events) => if let Err(error) = end {
                        let _ = events.send(Err(error)).await;
                    }
                }
            });
            let body = StreamBody::new(ReceiverStream::new(relayed));
            return Ok(Response::from_parts(head, body.boxed_unsync()));
        }

        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        if let Some((node, part)) = written.filter(|_| head.status.is_success()) {
            if part.is_empty() {
                self.replies.lock().insert(node.into(), body.clone());
            }
            if let Some(failure) = self.take_failure(master, |target| *target == Target::Reply) {
                return failure.answer().await;
            }
        }
        Ok(Response::from_parts(head, whole(body)))
    }

    /// Passes on a watch, in whole events.
    async fn relay(
        &self,
        master: usize,
        resource: &str,
        is_protobuf: bool,
        mut watch: kube::client::Body,
        events: &mpsc::Sender<io::Result<Frame<Bytes>>>,
    ) -> io::Result<()> {
        let send = async |bytes: Vec<u8>| {
            let _ = events.send(Ok(Frame::data(bytes.into()))).await;
        };
        let mut pending = Vec::new();
        while let Some(frame) = watch.frame().await {
            let frame = frame.map_err(io::Error::other)?;
            pending.extend_from_slice(&frame.into_data().unwrap_or_default());
            let end = if is_protobuf {
                protobuf::whole_events(&pending)
            } else {
                (pending.iter().rposition(|&byte| byte == b'\n')).map_or(0, |at| at + 1)
            };
            if end == 0 {
                continue;
            }
            self.reachable(master)?;
            let fits = |target: &Target| matches!(*target, Target::Event(by, of) if (by, of) == (master, resource));
            match self.take_failure(master, fits) {
                Some(Failure::Lag(time)) => sleep(time).await,
                Some(Failure::Expiry(time)) => {
                    sleep(time).await;
                    let error = json!({"type": "ERROR", "object": status(410, "Expired")});
                    let line = || format!("{error}\n").into();
                    send(if is_protobuf {
                        protobuf::error_event(410)
                    } else {
                        line()
                    })
                    .await;
                    break;
                }
                _ => {}
            }
            let rest = pending.split_off(end);
            send(std::mem::replace(&mut pending, rest)).await;
        }
        Ok(())
    }
}

impl Failure {
    async fn answer(self) -> Answer {
        match self {
            Self::Status(code, retry_after) => {
                let mut response = Response::builder().status(code);
                if let Some(seconds) = retry_after {
                    response = response.header("retry-after", u16::from(seconds));
                }
                let body = status(code, "").to_string();
                Ok(response.body(whole(body.into())).unwrap())
            }
            Self::Silence(time) | Self::Lag(time) | Self::Expiry(time) => {
                sleep(time).await;
                Err(io::ErrorKind::ConnectionReset.into())
            }
        }
    }
}

fn status(code: u16, reason: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "code": code, "reason": reason, "message": "injected by the test",
    })
}

fn version(object: &[u8]) -> Value {
    serde_json::from_slice::<Value>(object).unwrap()["metadata"]["resourceVersion"].take()
}

fn whole(body: Bytes) -> UnsyncBoxBody<Bytes, io::Error> {
    Full::new(body).map_err(io::Error::other).boxed_unsync()
}
