//! Gets an admin's calls to the leader. The user's own credential goes only to the API server.

mod credentials;
mod route;

use std::{path::PathBuf, time::Duration};

use anyhow::anyhow;
use tokio::time::{Instant, timeout};
use tonic::{Code, Request, Response, Status, metadata::MetadataValue, transport::Channel};

use self::{credentials::Credentials, route::Miss};
use crate::{
    api::{
        cluster::{self, Location, OwnNamespace},
        dial::{self, Address, Token, USER_HEADER},
        v1::{self, admin_service_client::AdminServiceClient},
    },
    cli::output,
    features::names,
    queue::{Backoff, Retries},
};

const RENEW_AFTER: Duration = Duration::from_mins(5);
/// Longer than the master's own, so that its answer, which says why, comes first.
const DEADLINE: Duration = Duration::from_mins(1);
/// How long to look for a leader. One that was killed is replaced within 20 s.
const HANDOVER: Duration = Duration::from_secs(25);
/// A wait that is longer than this is explained.
const SILENCE: Duration = Duration::from_secs(3);
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1), 0.2);
const MAX_REPLY_BYTES: usize = 64 << 20;

type Client = AdminServiceClient<Channel>;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Reaching the master")]
pub struct Access {
    /// Any replica of the master, or a port-forward to one [default: forward to the leader's pod]
    #[arg(long, value_name = "HOST:PORT", global = true)]
    master: Option<Address>,
    /// The account to mint a token for
    #[arg(
        long,
        value_name = "NAME",
        default_value = "nodemark-admin",
        global = true
    )]
    service_account: String,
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
    cluster: Location,
}

impl Access {
    /// The API server, for a command that needs no master.
    pub async fn connect(&self) -> anyhow::Result<kube::Client> {
        Ok(cluster::connect(&self.cluster).await?)
    }
}

/// The master's refusal of a call.
#[derive(Debug, thiserror::Error)]
#[error("{}", dial::describe(.0))]
pub struct Refusal(pub Status);

pub struct Session {
    credentials: Credentials,
    user_name: Option<String>,
    token: Token,
    minted: Instant,
    /// The connection on which the last call was answered.
    leader: Option<Channel>,
    /// Until a master has been reached, a failure to reach one is more likely a typo than a restart.
    has_connected: bool,
}

/// How hard to try a call.
#[derive(Clone, Copy)]
struct Effort {
    patience: Duration,
    /// It may be sent again even if the connection broke under it, and so it may have been done.
    is_read: bool,
}

impl Session {
    pub async fn open(access: Access) -> anyhow::Result<Self> {
        let credentials = Credentials::new(access);
        let (token, user_name) = tokio::try_join!(credentials.token(), async {
            Ok(credentials.user_name().await)
        })?;
        Ok(Self {
            credentials,
            user_name,
            token,
            minted: Instant::now(),
            leader: None,
            has_connected: false,
        })
    }

    /// The kubeconfig's user, as far as that can be told. It goes with every call.
    pub fn user_name(&self) -> Option<&str> {
        self.user_name.as_deref()
    }

    /// The API server, as the kubeconfig's user.
    pub async fn cluster(&self) -> anyhow::Result<kube::Client> {
        self.credentials.cluster().await
    }

    /// Makes a call on the leader, waiting for one through a handover.
    pub async fn call<In: Clone, Out>(
        &mut self,
        message: In,
        method: impl AsyncFn(&mut Client, Request<In>) -> Result<Response<Out>, Status>,
    ) -> anyhow::Result<Out> {
        let effort = Effort {
            patience: HANDOVER,
            is_read: false,
        };
        self.persist(effort, message, method).await
    }

    pub async fn status(&mut self) -> anyhow::Result<v1::Status> {
        self.status_within(HANDOVER).await
    }

    /// The status, from a master that may be away for up to `patience`.
    pub async fn status_within(&mut self, patience: Duration) -> anyhow::Result<v1::Status> {
        let effort = Effort {
            patience,
            is_read: true,
        };
        self.persist(effort, v1::GetStatusRequest {}, async |client, request| {
            client.get_status(request).await
        })
        .await
    }

    async fn persist<In: Clone, Out>(
        &mut self,
        effort: Effort,
        message: In,
        method: impl AsyncFn(&mut Client, Request<In>) -> Result<Response<Out>, Status>,
    ) -> anyhow::Result<Out> {
        if self.minted.elapsed() > RENEW_AFTER {
            (self.token, self.minted) = (self.credentials.token().await?, Instant::now());
        }
        let (started, mut retries, mut has_warned) = (Instant::now(), Retries::new(RETRY), false);
        // A try follows one standby's word at most, so masters that name each other cause no spin.
        let mut named = None;
        loop {
            let was_sent_on = named.is_some();
            let cause = match self.connect(named.take()).await {
                Ok(channel) => {
                    let mut client =
                        Client::new(channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES);
                    let reply =
                        timeout(DEADLINE, method(&mut client, self.request(message.clone())))
                            .await
                            .map_err(|_| anyhow!("no answer from the master in {DEADLINE:?}"))?;
                    let refusal = match reply {
                        Ok(reply) => {
                            self.leader = Some(channel);
                            return Ok(reply.into_inner());
                        }
                        Err(refusal) if may_pass(&refusal, effort) => refusal,
                        Err(refusal) => return Err(Refusal(refusal).into()),
                    };
                    named = dial::leader_named_by(&refusal).filter(|_| !was_sent_on);
                    if named.is_some() {
                        continue;
                    }
                    Refusal(refusal).into()
                }
                Err(Miss::Passing(cause)) => cause,
                Err(Miss::Absent(cause)) if self.has_connected => cause,
                Err(Miss::Absent(cause) | Miss::Lasting(cause)) => return Err(cause),
            };
            if started.elapsed() > effort.patience {
                return Err(cause);
            }
            if started.elapsed() > SILENCE && !std::mem::replace(&mut has_warned, true) {
                output::warn(format_args!("{cause}; trying again"));
            }
            retries.wait().await;
        }
    }

    async fn connect(&mut self, named: Option<Address>) -> Result<Channel, Miss> {
        if let Some(channel) = self.leader.take() {
            return Ok(channel);
        }
        let channel = Box::pin(route::connect(&self.credentials, named.as_ref())).await?;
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

fn may_pass(refusal: &Status, effort: Effort) -> bool {
    // A status has a source only if it was made here, of a connection's error.
    let has_broken = std::error::Error::source(refusal).is_some();
    refusal.code() == Code::Unavailable || (effort.is_read && has_broken)
}
