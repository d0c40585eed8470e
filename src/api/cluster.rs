//! The Kubernetes API: how to reach it, and calls that have a deadline.

use std::{path::PathBuf, time::Duration};

use http::Request;
use http_body_util::BodyExt;
use kube::{
    Client,
    api::{ListParams, ObjectList},
    core::Status,
};
use prost::bytes::Bytes;
use serde::de::DeserializeOwned;
use tower::BoxError;

use super::{client::ClusterAccess, protobuf, read_retries};
use crate::text;

/// The timeout that the API server is given for each write.
const SERVER_DEADLINE: Duration = Duration::from_secs(15);
/// Our own timeout for each call. It is longer than the server's, so a write that has timed out
/// here can no longer take effect.
const DEADLINE: Duration = Duration::from_secs(17);

/// The name under which our changes show in `managedFields`.
pub const FIELD_MANAGER: &str = "nodemark";

/// Where to find the cluster, as kubectl does.
#[derive(Clone, Debug, clap::Args)]
pub struct KubeconfigFlags {
    /// Kubeconfig file [default: $KUBECONFIG, then ~/.kube/config, then the pod's own account]
    #[arg(long, value_name = "FILE", global = true)]
    pub kubeconfig: Option<PathBuf>,
    /// Context of the kubeconfig [default: its current one]
    #[arg(long, value_name = "NAME", global = true)]
    pub context: Option<String>,
}

/// Where nodemark is installed.
#[derive(Clone, Debug, clap::Args)]
pub struct OwnNamespace {
    /// The namespace that nodemark is installed in [default: the pod's own, else nodemark]
    #[arg(long, short, value_name = "NAME", global = true)]
    namespace: Option<String>,
}

impl OwnNamespace {
    /// Returns the namespace from the flag, else the pod's own, else `nodemark`.
    pub fn resolve(self) -> String {
        let from_pod = || {
            std::fs::read_to_string("/var/run/secrets/kubernetes.io/serviceaccount/namespace").ok()
        };
        self.namespace
            .or_else(from_pod)
            .map_or_else(|| "nodemark".into(), |name| name.trim().into())
    }
}

/// Why there is no client for the cluster. Each message says what to check.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("no usable kubeconfig ({0}); set --kubeconfig or KUBECONFIG to a valid one")]
    Config(String),
    #[error("cannot get a credential for the cluster at {url} ({cause})")]
    Credential { url: String, cause: String },
    #[error(
        "cannot reach the cluster at {url} ({cause}); check that it is up, and that --kubeconfig or KUBECONFIG names the right one"
    )]
    Unreachable { url: String, cause: CallError },
    #[error(
        "the cluster at {url} does not accept the credential ({cause}); renew it, or check that --kubeconfig or KUBECONFIG names the right one"
    )]
    Rejected { url: String, cause: CallError },
}

/// Builds a client, and checks that the API server answers and accepts the credential.
pub async fn connect(location: &KubeconfigFlags) -> Result<Client, ConnectError> {
    Ok(connect_with_access(location).await?.0)
}

/// As [`connect`], but also returns what the client was built from.
pub async fn connect_with_access(
    location: &KubeconfigFlags,
) -> Result<(Client, ClusterAccess), ConnectError> {
    let access = ClusterAccess::load(location.kubeconfig.as_deref(), location.context.as_deref())
        .map_err(|error| ConnectError::Config(text::causes(&*error)))?;
    let url = access.server().to_string();
    if let Err(error) = access.log_in().await {
        let cause = text::causes(&*error);
        return Err(ConnectError::Credential { url, cause });
    }
    let client = read_retries::retrying(access.client());
    match call(client.apiserver_version()).await {
        Ok(_) => Ok((client, access)),
        Err(cause) if matches!(cause.code, Some(401 | 403)) => {
            Err(ConnectError::Rejected { url, cause })
        }
        Err(cause) => Err(ConnectError::Unreachable { url, cause }),
    }
}

/// A call that was refused, or got no answer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    /// The delay that the server asked for in its `Retry-After` header.
    pub retry_after: Option<Duration>,
    /// Whether the status is about the stored object. A webhook or a proxy can answer 404 or 409
    /// too, and that says nothing about the object.
    is_from_storage: bool,
    message: String,
}

impl CallError {
    fn new(code: Option<u16>, message: &str) -> Self {
        Self {
            code,
            retry_after: None,
            is_from_storage: false,
            message: text::showable(message.trim(), 1024),
        }
    }

    fn of_status(code: u16, status: &Status) -> Self {
        let names_object = status
            .details
            .as_ref()
            .is_some_and(|it| !it.name.is_empty());
        Self {
            is_from_storage: names_object || status.reason == "Conflict",
            ..Self::new(Some(code), &status.message)
        }
    }

    /// A failure that is not the API server's answer.
    pub fn other(message: &str) -> Self {
        Self::new(None, message)
    }

    /// Whether the API server was busy or out of reach, so that the same call may work later.
    pub fn is_transient(&self) -> bool {
        matches!(self.code, None | Some(429 | 500..))
    }

    /// Whether the answer was 404, for any reason. A missing CRD gives that too.
    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// Whether the object itself has been deleted.
    pub fn is_gone(&self) -> bool {
        self.is_not_found() && self.is_from_storage
    }

    /// Whether the object has changed since it was read, or exists already.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409) && self.is_from_storage
    }
}

impl From<kube::Error> for CallError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::of_status(status.code, &status),
            other => Self::other(&text::root_cause(&other)),
        }
    }
}

/// Runs a `kube` call with our deadline, since `kube` has none of its own. The time that a read
/// waits because of `Retry-After` does not count.
pub fn call<T, E: Into<CallError>>(
    call: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<T, CallError>> {
    // A `kube` call's future is large, and each layer around it would reserve that space again.
    call_within(DEADLINE, Box::pin(call))
}

/// As [`call`], with another deadline.
pub async fn call_within<T, E: Into<CallError>>(
    deadline: Duration,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, CallError> {
    let result = read_retries::timeout_without_waits(deadline, call).await;
    result
        .ok_or_else(|| no_answer(deadline))?
        .map_err(Into::into)
}

/// As [`call`], but the time spent on `Retry-After` counts towards the deadline. Use it for a read
/// that can keep an admin's command waiting.
pub async fn call_promptly<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    let result = tokio::time::timeout(DEADLINE, call).await;
    Ok(result.map_err(|_| no_answer(DEADLINE))??)
}

fn no_answer(deadline: Duration) -> CallError {
    CallError::other(&format!("no answer from the API server in {deadline:?}"))
}

/// Lists a collection in pages of `page_size`, each with its own deadline, and returns what `keep`
/// makes of the objects. Only one page of whole objects is in memory at a time.
///
/// `list_page` is [`kube::Api::list`] or [`kube::Api::list_metadata`].
pub async fn list_all<K: Clone, T>(
    page_size: u32,
    list_page: impl AsyncFn(&ListParams) -> kube::Result<ObjectList<K>>,
    mut keep: impl FnMut(K) -> Option<T>,
) -> Result<Vec<T>, CallError> {
    let mut params = ListParams::default().limit(page_size);
    let mut kept = Vec::new();
    loop {
        let page = call(list_page(&params)).await?;
        kept.extend(page.items.into_iter().filter_map(&mut keep));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// A write request, as `kube::core::Request` builds it.
pub type WriteRequest = Result<Request<Vec<u8>>, kube::core::request::Error>;

/// The answer to a write.
pub trait Reply: Sized {
    fn decode(body: &Bytes) -> Result<Self, BoxError>;
}

impl<T: DeserializeOwned> Reply for T {
    fn decode(body: &Bytes) -> Result<Self, BoxError> {
        Ok(serde_json::from_slice(body)?)
    }
}

/// Sends a write from `kube::core::Request`. Unlike `kube::Api`, this passes our deadline on to the
/// server, and keeps the `Retry-After` header.
pub async fn write<T: Reply>(client: &Client, request: WriteRequest) -> Result<T, CallError> {
    let local_error = |error: &dyn std::error::Error| CallError::other(&error.to_string());
    let mut request = request.map_err(|error| local_error(&error))?;
    let separator = if request.uri().query().is_some() {
        '&'
    } else {
        '?'
    };
    let uri = format!(
        "{}{separator}timeout={}s",
        request.uri(),
        SERVER_DEADLINE.as_secs()
    );
    *request.uri_mut() = uri.parse().map_err(|error| local_error(&error))?;

    call(async {
        let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        if head.status.is_success() {
            return T::decode(&body).map_err(|error| local_error(&*error));
        }
        let code = head.status.as_u16();
        let error = match protobuf::status(&body) {
            Some(status) => CallError::of_status(code, &status),
            None => CallError::new(
                Some(code),
                &format!("{} {}", head.status, String::from_utf8_lossy(&body)),
            ),
        };
        Err(CallError {
            retry_after: read_retries::retry_after(&head.headers),
            ..error
        })
    })
    .await
}

/// A client whose every call fails, for a test that makes none.
#[cfg(test)]
pub fn unreachable() -> Client {
    let refuse = |_| async {
        Err::<http::Response<kube::client::Body>, _>(std::io::Error::other("no cluster"))
    };
    Client::new(tower::service_fn(refuse), "default")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_list_follows_continue_tokens_until_one_is_empty() {
        let list_page = async |params: &ListParams| {
            assert_eq!(params.limit, Some(2));
            let (items, next) = match params.continue_token.as_deref() {
                None => (vec![1, 2], "second"),
                Some("second") => (vec![], "third"),
                Some("third") => (vec![3], ""),
                Some(other) => panic!("no page has the token {other:?}"),
            };
            Ok(ObjectList {
                types: kube::core::TypeMeta::default(),
                metadata: kube::core::ListMeta {
                    continue_: Some(next.into()),
                    ..Default::default()
                },
                items,
            })
        };
        let odd = list_all(2, list_page, |n| (n % 2 == 1).then_some(n)).await;
        assert_eq!(odd.unwrap(), [1, 3]);
    }
}
