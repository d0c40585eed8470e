//! The ways to the leader: the address that was given, the one that a standby names, or the Lease
//! and a port-forward to its holder.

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

/// A Lease that nobody has touched for this long is not being handed over. Generous, since it is
/// told by this machine's clock.
const ABANDONED: SignedDuration = SignedDuration::from_mins(2);
/// From outside the cluster, a pod's address often swallows packets and never refuses them. So it
/// gets only this long before a port-forward is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);
/// For the kubelet to say why a port-forward has closed.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// Why there is no connection.
pub enum Miss {
    /// As is usual during a handover.
    Passing(anyhow::Error),
    /// No master seems to be running.
    Absent(anyhow::Error),
    /// Someone has to change something.
    Lasting(anyhow::Error),
}

impl Miss {
    fn cause(&self) -> &anyhow::Error {
        let (Self::Passing(cause) | Self::Absent(cause) | Self::Lasting(cause)) = self;
        cause
    }
}

/// Connects to the leader that a standby has `named`, or else starts from the beginning.
pub async fn connect(credentials: &Credentials, named: Option<&Address>) -> Result<Channel, Miss> {
    let given = credentials.access.master.as_ref();
    let server_name = credentials.access.tls_server_name.as_deref();
    let route = Route {
        credentials,
        server_name: server_name.unwrap_or(given.map_or(SERVICE_NAME, Address::server_name)),
        // Read each time, as it may have been rotated.
        ca: credentials.ca().await.map_err(Miss::Absent)?,
    };
    match (given, named) {
        (Some(_), Some(leader)) => route.to_named(leader).await,
        (Some(given), None) => route.direct(given).await.map_err(|error| {
            Miss::Absent(anyhow!(
                "{error}; check --master, and that the master is running"
            ))
        }),
        (None, _) => route.to_holder(None).await,
    }
}

struct Route<'a> {
    credentials: &'a Credentials,
    server_name: &'a str,
    ca: String,
}

impl Route<'_> {
    async fn direct(&self, address: &Address) -> Result<Channel, dial::DialError> {
        dial::dial(address, Some(self.server_name), &self.ca).await
    }

    /// Whichever works first, of its address and a port-forward.
    async fn to_named(&self, leader: &Address) -> Result<Channel, Miss> {
        let mut direct = Box::pin(self.direct(leader));
        let forwarded = Box::pin(self.to_holder(Some(leader)));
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
            forwarded.map_err(|miss| {
                Miss::Passing(anyhow!(
                    "--master is a standby, and its leader is out of reach: {error}; and {}",
                    miss.cause()
                ))
            })
        })
    }

    /// Forwards to the holder of the Lease, who must have the `expected` address.
    async fn to_holder(&self, expected: Option<&Address>) -> Result<Channel, Miss> {
        let namespace = &self.credentials.namespace;
        let name = lease_name(self.credentials.access.instance.as_deref());
        let title = format!("Lease {namespace}/{name}");
        let cluster = self.credentials.cluster().await.map_err(Miss::Lasting)?;
        let leases = Api::<Lease>::namespaced(cluster.clone(), namespace);
        let lease = cluster::call(leases.get(&name)).await.map_err(|error| match error.code {
            Some(404) => Miss::Absent(anyhow!(
                "there is no {title}, so no master has led; check --namespace and --instance, and that the master is running"
            )),
            Some(401 | 403) => Miss::Lasting(anyhow!(
                "cannot read {title} ({error}); check that you have role nodemark-admin-login, or give --master"
            )),
            _ => Miss::Passing(anyhow!("cannot read {title} ({error})")),
        })?;

        let renewed = (lease.spec.as_ref()).and_then(|spec| spec.renew_time.as_ref());
        let is_alive = renewed.is_some_and(|at| Timestamp::now().duration_since(at.0) < ABANDONED);
        let away = |cause: String| {
            let cause = anyhow!("{cause}; see `kubectl -n {namespace} get pods`");
            if is_alive {
                Miss::Passing(cause)
            } else {
                Miss::Absent(cause)
            }
        };
        let holder =
            LeaseHolder::of(&lease).ok_or_else(|| away(format!("no master holds {title}")))?;
        let Some(address) = &holder.address else {
            return Err(away(format!(
                "{title} does not say where its holder listens"
            )));
        };
        // Installations in one namespace share a CA, so TLS would not tell them apart.
        if expected.is_some_and(|expected| expected != address) {
            return Err(Miss::Passing(anyhow!(
                "{title} names another leader; check --namespace and --instance"
            )));
        }

        let pod = text::escape(holder.pod());
        let gone = format!("pod {namespace}/{pod}, which holds {title}, is not there");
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
                return Err(Miss::Lasting(anyhow!(
                    "{}; check that you have role nodemark-admin-login, or give --master",
                    failed(&error)
                )));
            }
            Some(Err(error)) if !error.is_gone() => return Err(away(failed(&error))),
            _ if expected.is_some() => return Err(away(gone)),
            // A master need not run in a pod.
            _ => {
                let direct = self.direct(address).await;
                return direct.map_err(|error| away(format!("{gone}, and {error}")));
            }
        };
        let (Some(tunnel), Some(complaint)) = (forward.take_stream(port), forward.take_error(port))
        else {
            return Err(away(failed(&"the port was not opened")));
        };
        match dial::dial_through(tunnel, address, Some(self.server_name), &self.ca).await {
            Ok(channel) => Ok(channel),
            Err(error) => Err(away(match timeout(LAST_WORDS, complaint).await {
                Ok(Some(complaint)) => failed(&text::shorten(&complaint, 1024)),
                _ => failed(&error),
            })),
        }
    }
}
