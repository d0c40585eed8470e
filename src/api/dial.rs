//! How workers and admins reach the master.

use std::{
    fmt, future, io,
    net::IpAddr,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use http::uri::Authority;
use hyper_util::rt::TokioIo;
use rustls::{NamedGroup, crypto::CryptoProvider};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::{
    Code, Request, Status,
    metadata::{Ascii, MetadataValue},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use crate::text;

/// The `User-Agent` of every request, to the master or to any other server.
pub const USER_AGENT: &str = concat!("nodemark/", env!("CARGO_PKG_VERSION"));
/// The audience that the master requires in every token.
pub const AUDIENCE: &str = "nodemark";
/// The name of the master's Service. The certificates that the master issues itself always have it.
pub const SERVICE_NAME: &str = "nodemark-master";
/// The ConfigMap that publishes the CA's certificate, and the Secret that holds its key.
pub const CA_OBJECT: &str = "nodemark-ca";
/// The certificate's key in that ConfigMap.
pub const CA_KEY: &str = "ca.crt";
/// The metadata key in which an admin's call names its user. The master cannot verify the name.
pub const USER_HEADER: &str = "nodemark-user-bin";
/// The metadata key in which a standby gives the leader's address, when it refuses a call as
/// UNAVAILABLE.
pub const LEADER_HEADER: &str = "nodemark-leader";
/// The metadata key in which a worker gives its machine's boot ID, when it opens its stream.
pub const BOOT_ID_HEADER: &str = "nodemark-boot-id";
/// The metadata key that a worker sets if it will exit once it has reported.
pub const ONESHOT_HEADER: &str = "nodemark-oneshot";
/// TCP keepalive starts after a connection has been idle for this long. It detects a dead machine
/// without waking either process.
pub const PROBE_AFTER: Duration = Duration::from_secs(20);
pub const PROBE_INTERVAL: Duration = Duration::from_secs(5);
pub const PROBES: u32 = 3;
/// The interval of HTTP/2 pings. Unlike TCP keepalive, they detect a master that is frozen, or dead
/// behind a proxy. They are rare because answering them is most of an idle master's work.
const PING_INTERVAL: Duration = Duration::from_mins(1);
pub const PING_DEADLINE: Duration = Duration::from_secs(20);
/// A tunnel has no TCP keepalive, so it is pinged more often. With [`PING_DEADLINE`], a dead one is
/// dropped within 30 s.
const TUNNEL_PING_INTERVAL: Duration = Duration::from_secs(5);
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

/// A master's address, as `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Authority);

impl Address {
    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or_default()
    }

    /// The name that the master's certificate must have: the host or, since pods' addresses change,
    /// [`SERVICE_NAME`] if the host is an IP address.
    pub fn server_name(&self) -> &str {
        let host = self.0.host();
        let is_ip = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_ip { SERVICE_NAME } else { host }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let authority = text.parse::<Authority>().ok();
        authority
            .filter(|it| it.port().is_some() && !it.host().is_empty() && !text.contains('@'))
            .map(Self)
            .ok_or("write it as HOST:PORT, such as localhost:8443")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Why a client could not connect to the master.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot read {}: {cause}", path.display())]
    File {
        path: PathBuf,
        cause: std::io::Error,
    },
    #[error("the token is empty, or is not one line of text")]
    Token,
    #[error("the CA holds no PEM certificate")]
    Ca,
    #[error("cannot reach the master at {address}: {cause}")]
    Connect { address: String, cause: String },
}

/// The TLS provider, with X25519 as the first key exchange. If a client offered another first, its
/// handshake with a master would need an extra round trip.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is the one TLS stack that kube and tonic share here"
)]
pub fn provider() -> CryptoProvider {
    let mut provider = rustls::crypto::ring::default_provider();
    (provider.kx_groups).sort_by_key(|group| group.name() != NamedGroup::X25519);
    provider
}

/// Makes [`provider`] the default for every TLS client that this process creates from now on.
pub fn prefer_x25519() {
    // This fails only if a provider is installed already, and that one works too.
    let _ = provider().install_default();
}

/// Reads a token or a CA.
pub async fn read(path: &Path) -> Result<String, DialError> {
    tokio::fs::read_to_string(path)
        .await
        .map_err(|cause| DialError::File {
            path: path.into(),
            cause,
        })
}

/// Connects over TLS. The certificate must be signed by `ca` and have `server_name`, which defaults
/// to [`Address::server_name`].
pub async fn dial(
    address: &Address,
    server_name: Option<&str>,
    ca: &str,
) -> Result<Channel, DialError> {
    let endpoint = endpoint(address, server_name, ca)?;
    let connected = endpoint.connect().await;
    connected.map_err(|error| unreachable(address, &error))
}

/// Like [`dial`], over a connection that is already open. The channel cannot reconnect when it
/// closes.
pub async fn dial_through(
    tunnel: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    address: &Address,
    server_name: Option<&str>,
    ca: &str,
) -> Result<Channel, DialError> {
    let mut tunnel = Some(TokioIo::new(tunnel));
    let once = tower::service_fn(move |_| {
        let closed = || io::Error::other("the tunnel has closed");
        future::ready(tunnel.take().ok_or_else(closed))
    });
    let endpoint = endpoint(address, server_name, ca)?;
    let endpoint = endpoint.http2_keep_alive_interval(TUNNEL_PING_INTERVAL);
    let connected = endpoint.connect_with_connector(once).await;
    connected.map_err(|error| unreachable(address, &error))
}

fn endpoint(address: &Address, server_name: Option<&str>, ca: &str) -> Result<Endpoint, DialError> {
    if !ca.contains("-----BEGIN CERTIFICATE-----") {
        return Err(DialError::Ca);
    }
    let tls = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(ca))
        .domain_name(server_name.unwrap_or(address.server_name()))
        .timeout(CONNECT_DEADLINE);
    Ok(Endpoint::from_shared(format!("https://{address}"))
        .and_then(|endpoint| endpoint.user_agent(USER_AGENT)?.tls_config(tls))
        .map_err(|error| unreachable(address, &error))?
        .connect_timeout(CONNECT_DEADLINE)
        .tcp_nodelay(true)
        .tcp_keepalive(Some(PROBE_AFTER))
        .tcp_keepalive_interval(Some(PROBE_INTERVAL))
        .tcp_keepalive_retries(Some(PROBES))
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_DEADLINE))
}

fn unreachable(address: &Address, error: &tonic::transport::Error) -> DialError {
    DialError::Connect {
        address: address.to_string(),
        cause: text::root_cause(error),
    }
}

/// The leader's address, if `refusal` comes from a standby that knows it.
pub fn leader_named_by(refusal: &Status) -> Option<Address> {
    let named = refusal.metadata().get(LEADER_HEADER)?.to_str().ok()?;
    (refusal.code() == Code::Unavailable).then(|| named.parse().ok())?
}

/// A bearer token. It has no `Debug`, so that it stays out of logs.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    text: String,
    header: MetadataValue<Ascii>,
}

impl Token {
    pub fn new(text: &str) -> Result<Self, DialError> {
        let text = text.trim();
        let header = format!("Bearer {text}")
            .parse()
            .ok()
            .filter(|_| !text.is_empty());
        let mut header: MetadataValue<Ascii> = header.ok_or(DialError::Token)?;
        header.set_sensitive(true);
        Ok(Self {
            text: text.into(),
            header,
        })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Wraps `message` in a request that carries this token.
    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("authorization", self.header.clone());
        request
    }
}

/// A gRPC status on one line.
pub fn describe(status: &Status) -> String {
    format!("{:?}: {}", status.code(), text::escape(status.message()))
}
