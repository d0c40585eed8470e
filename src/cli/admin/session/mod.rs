//! Sends an admin's calls to the leader. The user's own credential goes only to the API server.

mod account;
mod credentials;
mod route;

use std::{path::PathBuf, time::Duration};

use anyhow::anyhow;
use tokio::time::{Instant, timeout};
use tonic::{Code, Request, Response, Status, metadata::MetadataValue, transport::Channel};

use self::{credentials::Credentials, route::LeaderUnreachable};
use crate::{
    api::{
        cluster::{self, KubeconfigFlags, OwnNamespace},
        dial::{self, Address, Token, USER_HEADER},
        v1::{self, admin_service_client::AdminServiceClient},
    },
    cli::output,
    features::names,
    queue::{Backoff, Retries},
};

/// A token that is older than this is minted again before the next call.
const RENEW_AFTER: Duration = Duration::from_mins(5);
/// The deadline for one call. It is longer than the master's own, so that the master's error, which
/// gives the cause, arrives first.
const DEADLINE: Duration = Duration::from_mins(1);
/// How long to look for a leader. One that was killed is replaced within 20 s.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(25);
/// After retrying for this long, the command prints why it is waiting.
const WARN_AFTER: Duration = Duration::from_secs(3);
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1), 0.2);
const MAX_REPLY_BYTES: usize = 64 << 20;

type AdminClient = AdminServiceClient<Channel>;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Reaching the master")]
pub struct AccessFlags {
    /// Any replica of the master, or a port-forward to one [default: forward to the leader's pod]
    #[arg(long, value_name = "HOST:PORT", global = true)]
    master: Option<Address>,
    /// The account to mint a token for [default: nodemark-admin if you may, else nodemark-viewer]
    #[arg(long, value_name = "NAME", global = true)]
    service_account: Option<String>,
    /// A token with audience nodemark, instead of minting one
    #[arg(long, value_name = "FILE", global = true)]
    token_file: Option<PathBuf>,
    /// The CA of the master's certificate, instead of reading it from the cluster
    #[arg(long, value_name = "FILE", global = true)]
    ca_file: Option<PathBuf>,
    /// The name that the certificate must have [default: the host of --master if that is no IP address, else nodemark-master]
    #[arg(long, value_name = "NAME", global = true)]
    tls_server_name: Option<String>,
    /// The master's --instance, which names its Lease
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_name, global = true)]
    instance: Option<String>,
    #[command(flatten)]
    namespace: OwnNamespace,
    #[command(flatten)]
    cluster: KubeconfigFlags,
}

impl AccessFlags {
    /// Connects to the API server, for a command that needs no master.
    pub async fn connect(&self) -> anyhow::Result<kube::Client> {
        Ok(cluster::connect(&self.cluster).await?)
    }
}

/// The error status with which the master answered a call.
#[derive(Debug, thiserror::Error)]
#[error("{}", dial::describe(.0))]
pub struct MasterRefusal(pub Status);

/// A connection to the leader, which is made on first use and again after a handover.
pub struct Session {
    credentials: Credentials,
    user_name: Option<String>,
    token: Token,
    minted_at: Instant,
    /// The connection on which the last call was answered.
    leader: Option<Channel>,
    /// Whether any master has been reached. Until then, a failure to connect is more likely a typo
    /// than a restart, and is not retried.
    has_connected: bool,
}

/// For how long a call is retried, and after which errors.
#[derive(Clone, Copy)]
struct RetryPolicy {
    time_limit: Duration,
    /// Whether the call changes nothing. Only then is it sent again after a broken connection,
    /// since the master may already have carried it out.
    is_read_only: bool,
}

impl Session {
    pub async fn open(access: AccessFlags) -> anyhow::Result<Self> {
        let credentials = Credentials::new(access);
        let (token, user_name) = tokio::try_join!(credentials.token(), async {
            Ok(credentials.user_name().await)
        })?;
        Ok(Self {
            credentials,
            user_name,
            token,
            minted_at: Instant::now(),
            leader: None,
            has_connected: false,
        })
    }

    /// The name of the kubeconfig's user, if it is known. It is sent with every call.
    pub fn user_name(&self) -> Option<&str> {
        self.user_name.as_deref()
    }

    /// A client for the API server, with the kubeconfig's credential.
    pub async fn cluster(&self) -> anyhow::Result<kube::Client> {
        self.credentials.cluster().await
    }

    /// Makes a call on the leader, waiting for one through a handover.
    pub async fn call<In: Clone, Out>(
        &mut self,
        message: In,
        method: impl AsyncFn(&mut AdminClient, Request<In>) -> Result<Response<Out>, Status>,
    ) -> anyhow::Result<Out> {
        let policy = RetryPolicy {
            time_limit: HANDOVER_TIMEOUT,
            is_read_only: false,
        };
        self.call_with_retries(policy, message, method).await
    }

    /// As [`Self::call`], for a call that changes nothing.
    pub async fn read<In: Clone, Out>(
        &mut self,
        message: In,
        method: impl AsyncFn(&mut AdminClient, Request<In>) -> Result<Response<Out>, Status>,
    ) -> anyhow::Result<Out> {
        let policy = RetryPolicy {
            time_limit: HANDOVER_TIMEOUT,
            is_read_only: true,
        };
        self.call_with_retries(policy, message, method).await
    }

    pub async fn status(&mut self) -> anyhow::Result<v1::Status> {
        self.status_within(HANDOVER_TIMEOUT).await
    }

    /// Gets the status from a master that may be unreachable for up to `time_limit`.
    pub async fn status_within(&mut self, time_limit: Duration) -> anyhow::Result<v1::Status> {
        let policy = RetryPolicy {
            time_limit,
            is_read_only: true,
        };
        self.call_with_retries(policy, v1::GetStatusRequest {}, async |client, request| {
            client.get_status(request).await
        })
        .await
    }

    async fn call_with_retries<In: Clone, Out>(
        &mut self,
        policy: RetryPolicy,
        message: In,
        method: impl AsyncFn(&mut AdminClient, Request<In>) -> Result<Response<Out>, Status>,
    ) -> anyhow::Result<Out> {
        if self.minted_at.elapsed() > RENEW_AFTER {
            (self.token, self.minted_at) = (self.credentials.token().await?, Instant::now());
        }
        let (started, mut retries, mut has_warned) = (Instant::now(), Retries::new(RETRY), false);
        // Each attempt follows at most one redirect from a standby, so two masters that name each
        // other cause no busy loop.
        let mut redirect = None;
        loop {
            let was_redirected = redirect.is_some();
            let cause = match self.connect(redirect.take()).await {
                Ok(channel) => {
                    let mut client = AdminClient::new(channel.clone())
                        .max_decoding_message_size(MAX_REPLY_BYTES);
                    let reply =
                        timeout(DEADLINE, method(&mut client, self.request(message.clone())))
                            .await
                            .map_err(|_| anyhow!("no answer from the master in {DEADLINE:?}"))?;
                    let status = match reply {
                        Ok(reply) => {
                            self.leader = Some(channel);
                            return Ok(reply.into_inner());
                        }
                        Err(status) if is_retryable(&status, policy) => status,
                        Err(status) => return Err(MasterRefusal(status).into()),
                    };
                    redirect = dial::leader_named_by(&status).filter(|_| !was_redirected);
                    if redirect.is_some() {
                        continue;
                    }
                    MasterRefusal(status).into()
                }
                Err(LeaderUnreachable::Transient(cause)) => cause,
                Err(LeaderUnreachable::NoMaster(cause)) if self.has_connected => cause,
                Err(LeaderUnreachable::NoMaster(cause) | LeaderUnreachable::Permanent(cause)) => {
                    return Err(cause);
                }
            };
            if started.elapsed() > policy.time_limit {
                return Err(cause);
            }
            if started.elapsed() > WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
                output::warn(format_args!("{cause}; trying again"));
            }
            retries.wait().await;
        }
    }

    /// Reuses the connection to the leader, or else makes one, to `redirect` if that is given.
    async fn connect(&mut self, redirect: Option<Address>) -> Result<Channel, LeaderUnreachable> {
        if let Some(channel) = self.leader.take() {
            return Ok(channel);
        }
        let channel = Box::pin(route::connect(&self.credentials, redirect.as_ref())).await?;
        self.has_connected = true;
        Ok(channel)
    }

    fn request<In>(&self, message: In) -> Request<In> {
        let mut request = self.token.request(message);
        if let Some(name) = self.user_name() {
            let name = MetadataValue::from_bytes(name.as_bytes());
            request.metadata_mut().insert_bin(USER_HEADER, name);
        }
        request
    }
}

/// Whether the error is temporary, and the call is safe to send again.
fn is_retryable(status: &Status, policy: RetryPolicy) -> bool {
    // A status has a source only if tonic made it locally, from a connection error.
    let is_connection_error = std::error::Error::source(status).is_some();
    status.code() == Code::Unavailable || (policy.is_read_only && is_connection_error)
}
