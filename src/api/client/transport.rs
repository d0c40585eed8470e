//! Connections to an HTTP server, which are dropped within 30 s if they go dead.
//!
//! A load balancer or a firewall can lose a connection and tell neither end. TCP keepalive misses
//! that where a relay answers the probes, and HTTP/1.1 has no ping. So no connection may be silent
//! for long: an unused one is closed after [`POOL_IDLE`], a request fails after [`MAX_SILENCE`]
//! without a byte, and the API server is asked to end each watch before that. A watch that ends
//! goes on from its last `resourceVersion`, with no new list.

use std::{io, sync::Arc, time::Duration};

use futures::stream;
use http::{HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt as _, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Bytes, Incoming};
use hyper_rustls::{
    FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream,
};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    Config,
    client::{Body, ConfigExt as _},
};
use parking_lot::Mutex;
use rustls::{
    ClientConfig,
    client::Resumption,
    pki_types::ServerName,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{net::TcpStream, time::timeout};
use tower::{BoxError, ServiceExt as _, util::BoxCloneSyncService};

use super::proxy::Proxy;
use crate::{api::dial::USER_AGENT, text};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// How long an unused connection stays open. It is longer than the interval between Lease renewals,
/// so they reuse their connection. It is shorter than a renewal's deadline, so the retry after a
/// timeout never picks up a dead connection.
const POOL_IDLE: Duration = Duration::from_secs(3);
const MAX_SILENCE: Duration = Duration::from_secs(25);
/// The API server gives up on a request after a minute.
const MAX_SLOW_ANSWER: Duration = Duration::from_secs(65);
const MAX_WATCH_SECONDS: u32 = 20;

/// A request with this extension may wait for its answer for as long as the API server may take.
/// It is for the second try of a request that got none, so that a slow server is not taken for a
/// dead connection every time.
#[derive(Clone, Copy)]
pub struct AllowSlowAnswer;

/// A connection to the first hop, which is the server or its proxy.
type HopStream = MaybeHttpsStream<TokioIo<TcpStream>>;
type ConnectionPool = Client<BoxCloneSyncService<Uri, MaybeHttpsStream<HopStream>, BoxError>, Body>;
pub type ResponseBody = UnsyncBoxBody<Bytes, io::Error>;

/// How a server is reached and verified. As in kubectl, an `https` proxy is verified the same way.
#[derive(Clone)]
pub struct Route {
    proxy: Option<Proxy>,
    tls: ClientConfig,
    server_name: Option<ServerName<'static>>,
}

impl Route {
    /// Takes the authorities and the server's name from `config`.
    pub fn new(config: &Config, proxy: Option<Proxy>) -> anyhow::Result<Self> {
        let server_name = config.tls_server_name.clone().map(ServerName::try_from);
        Ok(Self {
            proxy,
            tls: config.rustls_client_config()?,
            server_name: (server_name.transpose())
                .map_err(|_| anyhow::anyhow!("tls-server-name is not a host's name"))?,
        })
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.proxy.as_ref()
    }

    /// A pool of connections that present `certificate`.
    fn pool(&self, certificate: Option<&Arc<CertifiedKey>>) -> ConnectionPool {
        let mut route = self.clone();
        if let Some(certificate) = certificate {
            let resolver = SingleCertAndKey::from(certificate.clone());
            route.tls.client_auth_cert_resolver = Arc::new(resolver);
            // A resumed session would keep the certificate that it began with.
            route.tls.resumption = Resumption::default();
        }
        let route = Arc::new(route);
        let connector = tower::service_fn(move |server| route.clone().connect(server));
        Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(POOL_IDLE)
            .build(BoxCloneSyncService::new(connector))
    }

    async fn connect(
        self: Arc<Self>,
        server: Uri,
    ) -> Result<MaybeHttpsStream<HopStream>, BoxError> {
        let route = self.clone();
        let open = tower::service_fn(move |server| route.clone().open(server));
        let connecting = timeout(CONNECT_DEADLINE, self.with_tls(open).oneshot(server));
        connecting.await.map_err(|_| {
            let through = self.proxy.as_ref().map(|it| format!(" through the {it}"));
            let through = through.unwrap_or_default();
            format!("no connection{through} in {CONNECT_DEADLINE:?}")
        })?
    }

    /// Opens a stream that leads to `server`, without the server's own TLS.
    async fn open(self: Arc<Self>, server: Uri) -> Result<HopStream, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let Some(proxy) = &self.proxy else {
            return Ok(MaybeHttpsStream::Http(tcp.oneshot(server).await?));
        };
        let tunnel = async {
            let stream = self.with_tls(tcp).oneshot(proxy.address().clone()).await?;
            proxy.tunnel(stream, server).await
        };
        (tunnel.await).map_err(|error| format!("{proxy}: {}", text::root_cause(&*error)).into())
    }

    /// Adds TLS to `connector`, for URLs whose scheme is `https`.
    fn with_tls<C>(&self, connector: C) -> HttpsConnector<C> {
        let builder = HttpsConnectorBuilder::new().with_tls_config(self.tls.clone());
        let mut builder = builder.https_or_http();
        if let Some(name) = self.server_name.clone() {
            builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        builder.enable_http1().wrap_connector(connector)
    }
}

/// The connections of one client.
pub struct Connections {
    route: Route,
    /// The pool, and the client certificate that its connections present.
    pool: Mutex<(ConnectionPool, Option<Arc<CertifiedKey>>)>,
}

impl Connections {
    pub fn new(route: Route) -> Self {
        Self {
            pool: Mutex::new((route.pool(None), None)),
            route,
        }
    }

    /// Sends `request`, whose URL must be absolute, on a connection that presents `certificate`.
    pub async fn send(
        &self,
        mut request: Request<Body>,
        certificate: Option<&Arc<CertifiedKey>>,
    ) -> Result<Response<ResponseBody>, BoxError> {
        let agent = HeaderValue::from_static(USER_AGENT);
        request.headers_mut().insert(header::USER_AGENT, agent);
        if let Some(shortened) = shorten_watch(request.uri()) {
            *request.uri_mut() = shortened;
        }
        let limit = match request.extensions().get() {
            Some(AllowSlowAnswer) => MAX_SLOW_ANSWER,
            None => MAX_SILENCE,
        };
        let response = self.pool_for(certificate).request(request);
        Ok(unless_silent(limit, response).await??.map(fail_when_silent))
    }

    /// Replaces the pool if the certificate has been renewed.
    fn pool_for(&self, certificate: Option<&Arc<CertifiedKey>>) -> ConnectionPool {
        let (pool, presented) = &mut *self.pool.lock();
        if presented.as_ref().map(|it| &it.cert) != certificate.map(|it| &it.cert) {
            (*pool, *presented) = (self.route.pool(certificate), certificate.cloned());
        }
        pool.clone()
    }
}

async fn unless_silent<T>(limit: Duration, read: impl Future<Output = T>) -> io::Result<T> {
    let silent = |_| {
        let message = format!("the connection has been silent for {limit:?}");
        io::Error::new(io::ErrorKind::TimedOut, message)
    };
    timeout(limit, read).await.map_err(silent)
}

/// The error drops `body`, which closes its connection.
fn fail_when_silent(body: Incoming) -> ResponseBody {
    let frames = stream::try_unfold(body, |mut body| async move {
        let frame = unless_silent(MAX_SILENCE, body.frame()).await?.transpose();
        Ok(frame.map_err(io::Error::other)?.map(|frame| (frame, body)))
    });
    StreamBody::new(frames).boxed_unsync()
}

/// If `uri` asks for a watch, returns it with a timeout of at most [`MAX_WATCH_SECONDS`].
fn shorten_watch(uri: &Uri) -> Option<Uri> {
    uri.query()?.split('&').find(|it| *it == "watch=true")?;
    let uri = uri.to_string();
    let (base, query) = uri.split_once('?')?;
    let (mut seconds, mut others) = (MAX_WATCH_SECONDS, Vec::new());
    for parameter in query.split('&') {
        match parameter.strip_prefix("timeoutSeconds=") {
            Some(asked) => seconds = seconds.min(asked.parse().unwrap_or(seconds)),
            None => others.push(parameter),
        }
    }
    let others = others.join("&");
    (format!("{base}?{others}&timeoutSeconds={seconds}").parse()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_watch_gets_a_timeout_and_a_shorter_one_stays() {
        for (query, expected) in [
            ("limit=1&timeoutSeconds=290", None),
            ("watch=true", Some("watch=true&timeoutSeconds=20")),
            (
                "timeoutSeconds=290&watch=true&a=b",
                Some("watch=true&a=b&timeoutSeconds=20"),
            ),
            (
                "watch=true&timeoutSeconds=5",
                Some("watch=true&timeoutSeconds=5"),
            ),
        ] {
            let shortened = shorten_watch(&format!("https://a/b?{query}").parse().unwrap());
            assert_eq!(shortened.as_ref().and_then(Uri::query), expected);
        }
    }
}
