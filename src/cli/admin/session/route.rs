//! Connects to the leader: at the address in `--master`, at the one that a standby redirects to, or
//! through a port-forward to the pod that holds the Lease.

use std::time::Duration;

use anyhow::anyhow;
use futures::future::{Either, select};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::Api;
use tokio::time::timeout;
use tonic::transport::Channel;

use super::credentials::Credentials;
use crate::{
    api::{
        cluster,
        dial::{self, Address, SERVICE_NAME},
        leader::{LeaseHolder, lease_name},
    },
    features::names,
    text,
};

/// A Lease that has not been renewed for this long has no master, and is not in a handover. The
/// margin is generous, since the age is measured by this machine's clock.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_mins(2);
/// From outside the cluster, packets to a pod's address are often dropped and not refused. So a
/// direct connection gets only this long before a port-forward is tried in parallel.
const HEAD_START: Duration = Duration::from_millis(300);
/// How long to wait for the kubelet to say why a port-forward has closed.
const FORWARD_ERROR_TIMEOUT: Duration = Duration::from_millis(500);

/// Why there is no connection to the leader, which decides whether to try again.
pub enum LeaderUnreachable {
    /// A failure that is usual during a handover, and soon ends.
    Transient(anyhow::Error),
    /// No master seems to be running.
    NoMaster(anyhow::Error),
    /// Retrying will not help until someone changes a flag or a permission.
    Permanent(anyhow::Error),
}

impl LeaderUnreachable {
    fn cause(&self) -> &anyhow::Error {
        let (Self::Transient(cause) | Self::NoMaster(cause) | Self::Permanent(cause)) = self;
        cause
    }
}

/// Connects to the leader. `redirect` is its address, if a standby has given one.
pub async fn connect(
    credentials: &Credentials,
    redirect: Option<&Address>,
) -> Result<Channel, LeaderUnreachable> {
    let given = credentials.access.master.as_ref();
    let server_name = credentials.access.tls_server_name.as_deref();
    let connector = Connector {
        credentials,
        server_name: server_name.unwrap_or(given.map_or(SERVICE_NAME, Address::server_name)),
        // The CA is read for each connection, since it may have been rotated.
        ca: credentials
            .ca()
            .await
            .map_err(LeaderUnreachable::NoMaster)?,
    };
    match (given, redirect) {
        (Some(_), Some(leader)) => connector.follow_redirect(leader).await,
        (Some(given), None) => connector.direct(given).await.map_err(|error| {
            LeaderUnreachable::NoMaster(anyhow!(
                "{error}; check --master, and that the master is running"
            ))
        }),
        (None, _) => connector.forward_to_lease_holder(None).await,
    }
}

/// What each way of connecting needs.
struct Connector<'a> {
    credentials: &'a Credentials,
    server_name: &'a str,
    ca: String,
}

impl Connector<'_> {
    async fn direct(&self, address: &Address) -> Result<Channel, dial::DialError> {
        dial::dial(address, Some(self.server_name), &self.ca).await
    }

    /// Connects to `leader` directly or through a port-forward, whichever works first.
    async fn follow_redirect(&self, leader: &Address) -> Result<Channel, LeaderUnreachable> {
        let mut direct = Box::pin(self.direct(leader));
        let forwarded = Box::pin(self.forward_to_lease_holder(Some(leader)));
        let first = match timeout(HEAD_START, &mut direct).await {
            Ok(result) => Either::Left((result, forwarded)),
            Err(_) => select(direct, forwarded).await,
        };
        let (direct, forwarded) = match first {
            Either::Left((Ok(channel), _)) | Either::Right((Ok(channel), _)) => return Ok(channel),
            Either::Left((direct, forwarded)) => (direct, forwarded.await),
            Either::Right((forwarded, direct)) => (direct.await, forwarded),
        };
        direct.or_else(|error| {
            forwarded.map_err(|failure| {
                LeaderUnreachable::Transient(anyhow!(
                    "--master is a standby, and its leader is out of reach: {error}; and {}",
                    failure.cause()
                ))
            })
        })
    }

    /// Connects through a port-forward to the holder of the Lease, which must have the `expected`
    /// address if one is given.
    async fn forward_to_lease_holder(
        &self,
        expected: Option<&Address>,
    ) -> Result<Channel, LeaderUnreachable> {
        let namespace = &self.credentials.namespace;
        let name = lease_name(self.credentials.access.instance.as_deref());
        let lease_title = format!("Lease {namespace}/{name}");
        let cluster = self
            .credentials
            .cluster()
            .await
            .map_err(LeaderUnreachable::Permanent)?;
        let leases = Api::<Lease>::namespaced(cluster.clone(), namespace);
        let lease = cluster::call(leases.get(&name)).await.map_err(|error| match error.code {
            Some(404) => LeaderUnreachable::NoMaster(anyhow!(
                "there is no {lease_title}, so no master has led; check --namespace and --instance, and that the master is running"
            )),
            Some(401 | 403) => LeaderUnreachable::Permanent(anyhow!(
                "cannot read {lease_title} ({error}); check that you have role nodemark-admin-login or nodemark-viewer-login, or give --master"
            )),
            _ => LeaderUnreachable::Transient(anyhow!("cannot read {lease_title} ({error})")),
        })?;

        let renewed = (lease.spec.as_ref()).and_then(|spec| spec.renew_time.as_ref());
        let is_alive =
            renewed.is_some_and(|at| Timestamp::now().duration_since(at.0) < ABANDONED_AFTER);
        let unreachable = |cause: String| {
            let cause = anyhow!("{cause}; see `kubectl -n {namespace} get pods`");
            if is_alive {
                LeaderUnreachable::Transient(cause)
            } else {
                LeaderUnreachable::NoMaster(cause)
            }
        };
        let holder = LeaseHolder::of(&lease)
            .ok_or_else(|| unreachable(format!("no master holds {lease_title}")))?;
        let Some(address) = &holder.address else {
            return Err(unreachable(format!(
                "{lease_title} does not say where its holder listens"
            )));
        };
        // Installations in one namespace share a CA, so TLS would not tell them apart.
        if expected.is_some_and(|expected| expected != address) {
            return Err(LeaderUnreachable::Transient(anyhow!(
                "{lease_title} names another leader; check --namespace and --instance"
            )));
        }

        let pod = text::escape(holder.pod());
        let gone = format!("pod {namespace}/{pod}, which holds {lease_title}, is not there");
        let (pods, port) = (Api::<Pod>::namespaced(cluster, namespace), address.port());
        let forward = match names::parse_dns_name(&pod) {
            Ok(pod) => Some(cluster::call(pods.portforward(&pod, &[port])).await),
            Err(_) => None,
        };
        let failed = |cause: &dyn std::fmt::Display| {
            format!("cannot forward a port to the leader, pod {namespace}/{pod} ({cause})")
        };
        let mut forward = match forward {
            Some(Ok(forward)) => forward,
            Some(Err(error)) if matches!(error.code, Some(401 | 403)) => {
                return Err(LeaderUnreachable::Permanent(anyhow!(
                    "{}; check that you have role nodemark-admin-login or nodemark-viewer-login, or give --master",
                    failed(&error)
                )));
            }
            Some(Err(error)) if !error.is_gone() => return Err(unreachable(failed(&error))),
            _ if expected.is_some() => return Err(unreachable(gone)),
            // There is no such pod. A master need not run in one, so its address is tried directly.
            _ => {
                let direct = self.direct(address).await;
                return direct.map_err(|error| unreachable(format!("{gone}, and {error}")));
            }
        };
        let (Some(tunnel), Some(forward_error)) =
            (forward.take_stream(port), forward.take_error(port))
        else {
            return Err(unreachable(failed(&"the port was not opened")));
        };
        match dial::dial_through(tunnel, address, Some(self.server_name), &self.ca).await {
            Ok(channel) => Ok(channel),
            Err(error) => Err(unreachable(
                match timeout(FORWARD_ERROR_TIMEOUT, forward_error).await {
                    Ok(Some(forward_error)) => failed(&text::shorten(&forward_error, 1024)),
                    _ => failed(&error),
                },
            )),
        }
    }
}
