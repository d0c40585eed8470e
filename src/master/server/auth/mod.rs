//! Who is calling: which node's worker, or an admin.

mod reviews;
pub mod token;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use dashmap::{DashMap, DashSet};
use jiff::Timestamp;
use kube::Client;
use parking_lot::RwLock;
use tokio::time::Instant;
use tonic::Status;
use tracing::warn;

use self::{
    reviews::Desk,
    token::{Jwt, Keys, Signature},
};
use crate::{
    api::{
        cluster,
        dial::AUDIENCE,
        sets::{self, Digest},
    },
    ops::pre_auth::Connection,
    queue::RateLimiter,
    text,
};

const NODE_NAME_EXTRA: &str = "authentication.kubernetes.io/node-name";
const NODE_UID_EXTRA: &str = "authentication.kubernetes.io/node-uid";
/// Calls and messages a second, for each node and for each admin. The rest wait.
const CALLER_RATE: u32 = 50;
/// Reviews a second of tokens that the cluster's keys did not sign. The rest are refused.
const STRANGER_RATE: u32 = 5;
/// The same when the keys cannot be had, so that every caller is a stranger.
const KEYLESS_RATE: u32 = 200;
/// How long a stream lasts on a token that names no end.
const LONGEST_STREAM: Duration = Duration::from_hours(24 * 366);

/// A worker whose token is good.
pub struct Worker {
    pub node: String,
    /// That of the Node when the token was made, if there was one.
    pub node_uid: Option<String>,
    pub expires: Instant,
    pub allowance: Arc<Allowance>,
}

/// What one node or admin may use. All its calls share it, so reconnecting gains nothing.
pub struct Allowance {
    pub rate: RateLimiter,
    /// One upload at a time.
    pub uploading: tokio::sync::Mutex<()>,
    /// One login at a time may wait for its review, however long the line is.
    in_line: tokio::sync::Mutex<()>,
}

pub struct Authenticator {
    client: Client,
    namespace: String,
    worker_user: String,
    keys: RwLock<Keys>,
    key_refreshes: RateLimiter,
    workers: Desk,
    admins: Desk,
    strangers: Desk,
    /// Users who have been let in as admins.
    known_admins: DashSet<String>,
    stranger_rate: RateLimiter,
    keyless_rate: RateLimiter,
    /// By node name or user name, of which only the latter have colons.
    allowances: DashMap<String, Arc<Allowance>>,
    /// By the digest of their token, for as long as a call holds them.
    in_use: DashMap<Digest, Weak<Worker>>,
}

impl Authenticator {
    pub async fn new(client: Client, namespace: &str, worker_account: &str) -> Self {
        let authenticator = Self {
            namespace: namespace.into(),
            worker_user: format!("system:serviceaccount:{namespace}:{worker_account}"),
            keys: RwLock::default(),
            key_refreshes: RateLimiter::per_second(1),
            workers: Desk::new(client.clone(), 16, 512),
            admins: Desk::new(client.clone(), 4, 64),
            strangers: Desk::new(client.clone(), 8, 256),
            stranger_rate: RateLimiter::per_second(STRANGER_RATE),
            keyless_rate: RateLimiter::per_second(KEYLESS_RATE),
            known_admins: DashSet::new(),
            allowances: DashMap::new(),
            in_use: DashMap::new(),
            client,
        };
        if let Err(error) = authenticator.refresh_keys().await {
            warn!(%error, "cannot read /openid/v1/jwks, so forged tokens compete with real ones for reviews");
        }
        authenticator
    }

    /// Reviews a worker's token. `guest` is its connection, if that is waiting to open a stream.
    pub async fn worker(
        &self,
        token: &str,
        connection: Option<&Connection>,
    ) -> Result<Arc<Worker>, Status> {
        let jwt = Jwt::parse(token)
            .ok_or_else(|| Status::unauthenticated("the token is not a ServiceAccount's"))?;
        let expires = Instant::now() + time_left(&jwt)?;
        let user = if self.is_signed(Some(&jwt)).await? {
            let allowance = self.allowance(self.node_of(&jwt.claims.sub, jwt.claims.node())?);
            allowance.rate.take().await;
            // When a whole fleet comes at once, each refusal would cost both sides a handshake.
            let place =
                connection.and_then(|it| Some((allowance.in_line.try_lock().ok()?, it.admit())));
            if place.is_some() {
                self.workers.identify_invited(token).await?
            } else {
                self.workers.identify(token).await?
            }
        } else {
            self.strangers.identify(token).await?
        };
        let extra = |key| user.extra.as_ref()?.get(key)?.first();
        let node = self.node_of(
            user.username.as_deref().unwrap_or_default(),
            extra(NODE_NAME_EXTRA).map(String::as_str),
        )?;
        let mut known = self
            .in_use
            .entry(sets::digest(token.as_bytes()))
            .or_default();
        Ok(known.upgrade().unwrap_or_else(|| {
            let worker = Arc::new(Worker {
                node: node.into(),
                node_uid: extra(NODE_UID_EXTRA).cloned(),
                expires,
                allowance: self.allowance(node),
            });
            *known = Arc::downgrade(&worker);
            worker
        }))
    }

    /// As [`Self::worker`], but a token that has a stream open needs no second review.
    pub async fn connected_worker(&self, token: &str) -> Result<Arc<Worker>, Status> {
        let known = self
            .in_use
            .get(&sets::digest(token.as_bytes()))
            .and_then(|known| known.upgrade());
        match known.filter(|worker| worker.expires > Instant::now()) {
            Some(worker) => {
                worker.allowance.rate.take().await;
                Ok(worker)
            }
            None => self.worker(token, None).await,
        }
    }

    /// Checks that the token's user may `verb` the pool, and returns the user's name.
    pub async fn admin(&self, token: &str, verb: &str) -> Result<String, Status> {
        let jwt = Jwt::parse(token);
        jwt.as_ref().map(time_left).transpose()?;
        let desk = match (self.is_signed(jwt.as_ref()).await?, &jwt) {
            (true, Some(jwt)) if self.is_likely_admin(&jwt.claims.sub) => {
                self.allowance(&jwt.claims.sub).rate.take().await;
                &self.admins
            }
            // Any pod can have a token signed.
            (true, _) if !self.stranger_rate.try_take() => return Err(reviews::busy()),
            _ => &self.strangers,
        };
        let user = desk.identify(token).await?;
        let name = user.username.clone().unwrap_or_default();
        desk.authorize(user, verb, &self.namespace).await?;
        self.known_admins.insert(name.clone());
        Ok(text::escape(&name))
    }

    fn is_likely_admin(&self, user: &str) -> bool {
        let is_ours = user.starts_with(&format!("system:serviceaccount:{}:", self.namespace));
        (is_ours && user != self.worker_user) || self.known_admins.contains(user)
    }

    /// Forgets callers who have left.
    pub fn sweep(&self) {
        self.in_use.retain(|_, worker| worker.strong_count() > 0);
        self.allowances
            .retain(|_, allowance| Arc::strong_count(allowance) > 1);
    }

    /// Whether the cluster signed the token. If that cannot be told, the caller is a stranger, and
    /// is refused when too many have come.
    async fn is_signed(&self, jwt: Option<&Jwt<'_>>) -> Result<bool, Status> {
        let verify = || jwt.map_or(Signature::Unchecked, |jwt| self.keys.read().verify(jwt));
        let mut signature = verify();
        // The cluster may have a new key.
        if signature == Signature::Unchecked
            && jwt.is_some()
            && self.key_refreshes.try_take()
            && self.refresh_keys().await.is_ok()
        {
            signature = verify();
        }
        let allowance = if self.keys.read().are_usable() {
            &self.stranger_rate
        } else {
            &self.keyless_rate
        };
        match signature {
            Signature::Good if jwt.is_some_and(|jwt| jwt.claims.is_for(AUDIENCE)) => Ok(true),
            Signature::Good => Err(Status::unauthenticated(format!(
                "the token is not valid for audience {AUDIENCE}"
            ))),
            Signature::Forged => Err(Status::unauthenticated("the token's signature is wrong")),
            Signature::Unchecked if allowance.try_take() => Ok(false),
            Signature::Unchecked => Err(reviews::busy()),
        }
    }

    async fn refresh_keys(&self) -> Result<(), cluster::CallError> {
        let mut request = http::Request::new(Vec::new());
        *request.uri_mut() = http::Uri::from_static("/openid/v1/jwks");
        let keys = cluster::call(self.client.request(request)).await?;
        *self.keys.write() = keys;
        Ok(())
    }

    fn node_of<'a>(&self, user: &str, node: Option<&'a str>) -> Result<&'a str, Status> {
        if user != self.worker_user {
            let (user, worker) = (text::escape(user), &self.worker_user);
            return Err(Status::permission_denied(format!(
                "the token is that of {user}, not of {worker}"
            )));
        }
        node.filter(|node| !node.is_empty()).ok_or_else(|| {
            Status::permission_denied(
                "the token names no node; bind it to a pod or a Node, on Kubernetes 1.30 or later",
            )
        })
    }

    fn allowance(&self, caller: &str) -> Arc<Allowance> {
        let fresh = || {
            Arc::new(Allowance {
                rate: RateLimiter::per_second(CALLER_RATE),
                uploading: ().into(),
                in_line: ().into(),
            })
        };
        self.allowances
            .entry(caller.into())
            .or_insert_with(fresh)
            .clone()
    }
}

/// The API server allows a minute past the end; we do not, as a stream ends with its token.
fn time_left(jwt: &Jwt<'_>) -> Result<Duration, Status> {
    let Some(end) = jwt.claims.exp else {
        return Ok(LONGEST_STREAM);
    };
    match u64::try_from(end.saturating_sub(Timestamp::now().as_second())) {
        Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds).min(LONGEST_STREAM)),
        _ => Err(Status::unauthenticated("the token has expired")),
    }
}
