//! Authenticates callers: either the worker of one node, or an admin.
//!
//! A token's signature is first checked against the cluster's keys. That only sorts callers: a
//! token that passes goes to the API server for review under generous limits, and one that cannot
//! be checked is *unverified*, and is reviewed under strict ones.

mod reviews;
pub mod token;
mod unlisted_keys;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use dashmap::{DashMap, DashSet};
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::Client;
use parking_lot::RwLock;
use tokio::time::Instant;
use tonic::Status;
use tracing::warn;

pub use self::reviews::Verb;
use self::{
    reviews::ReviewLimiter,
    token::{JwkSet, Jwt, SignatureCheck},
    unlisted_keys::UnlistedKeys,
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
/// Calls and stream messages a second, for each node and for each admin. Any more are delayed.
const CALLER_RATE: u32 = 50;
/// Reviews a second of unverified tokens. Any more are refused.
const UNVERIFIED_RATE: u32 = 5;
/// Replaces [`UNVERIFIED_RATE`] while the cluster's keys are unusable, when even real tokens are
/// unverified.
const KEYLESS_RATE: u32 = 200;
/// The longest that a stream lasts on one token, even one with no expiry.
const MAX_STREAM_DURATION: Duration = Duration::from_hours(24 * 366);

/// A worker whose token has passed its TokenReview.
pub struct AuthenticatedWorker {
    pub node: String,
    /// The UID that the Node had when the token was issued, if the Node existed.
    pub node_uid: Option<String>,
    pub expires: Instant,
    pub limits: Arc<CallerLimits>,
}

/// The limits of one node or admin. All its calls share them, so reconnecting does not reset them.
pub struct CallerLimits {
    pub rate: RateLimiter,
    /// Held during an upload, so that a node runs one at a time.
    pub uploading: tokio::sync::Mutex<()>,
    /// Locked by a new stream while it waits for its TokenReview. One stream for each node may wait
    /// like this even when the review queue is full.
    awaiting_review: tokio::sync::Mutex<()>,
}

/// Checks tokens, and limits how much work each caller can cause.
pub struct Authenticator {
    client: Client,
    namespace: String,
    worker_user: String,
    keys: RwLock<JwkSet>,
    key_refreshes: RateLimiter,
    unlisted_keys: UnlistedKeys,
    worker_reviews: ReviewLimiter,
    admin_reviews: ReviewLimiter,
    unverified_reviews: ReviewLimiter,
    /// Users who have been authorized as admins before.
    known_admins: DashSet<String>,
    unverified_rate: RateLimiter,
    keyless_rate: RateLimiter,
    /// Keyed by node name or user name. These cannot collide, because only the user names have
    /// colons.
    caller_limits: DashMap<String, Arc<CallerLimits>>,
    /// The workers that have a call or a stream open, by the digest of their token.
    active_workers: DashMap<Digest, Weak<AuthenticatedWorker>>,
}

impl Authenticator {
    pub async fn new(client: Client, namespace: &str, worker_account: &str) -> Self {
        let authenticator = Self {
            namespace: namespace.into(),
            worker_user: format!("system:serviceaccount:{namespace}:{worker_account}"),
            keys: RwLock::default(),
            key_refreshes: RateLimiter::per_second(1),
            unlisted_keys: UnlistedKeys::default(),
            worker_reviews: ReviewLimiter::new(client.clone(), 16, 512),
            admin_reviews: ReviewLimiter::new(client.clone(), 4, 64),
            unverified_reviews: ReviewLimiter::new(client.clone(), 8, 256),
            unverified_rate: RateLimiter::per_second(UNVERIFIED_RATE),
            keyless_rate: RateLimiter::per_second(KEYLESS_RATE),
            known_admins: DashSet::new(),
            caller_limits: DashMap::new(),
            active_workers: DashMap::new(),
            client,
        };
        if let Err(error) = authenticator.refresh_keys().await {
            warn!(%error, "cannot read /openid/v1/jwks, so forged tokens compete with real ones for reviews");
        }
        authenticator
    }

    /// Authenticates a worker's token. Pass `connection` when the worker is opening a stream: it
    /// may then wait for its review even when many others are waiting.
    pub async fn worker(
        &self,
        token: &str,
        connection: Option<&Connection>,
    ) -> Result<Arc<AuthenticatedWorker>, Status> {
        let jwt = Jwt::parse(token)
            .ok_or_else(|| Status::unauthenticated("the token is not a ServiceAccount's"))?;
        let expires = Instant::now() + time_left(&jwt)?;
        let is_signed = self.is_signed(Some(&jwt)).await?;
        let user = if is_signed {
            let limits = self.limits_of(self.node_of(&jwt.claims.sub, jwt.claims.node())?);
            limits.rate.take().await;
            // When a whole fleet connects at once, each refusal would cost both sides another TLS
            // handshake. So one connection for each node may wait without limit, and is exempt from
            // eviction meanwhile.
            let reservation = connection.and_then(|it| {
                Some((
                    limits.awaiting_review.try_lock().ok()?,
                    it.begin_authenticated_call(),
                ))
            });
            if reservation.is_some() {
                self.worker_reviews.review_token_unbounded(token).await?
            } else {
                self.worker_reviews.review_token(token).await?
            }
        } else {
            // Without the box, every call's future would reserve space for this rare case.
            Box::pin(self.review_unverified_worker(token, &jwt, connection)).await?
        };
        let extra = |key| user.extra.as_ref()?.get(key)?.first();
        let node = self.node_of(
            user.username.as_deref().unwrap_or_default(),
            extra(NODE_NAME_EXTRA).map(String::as_str),
        )?;
        if !is_signed {
            self.unlisted_keys.learn(&jwt);
        }
        let mut known = self
            .active_workers
            .entry(sets::digest(token.as_bytes()))
            .or_default();
        Ok(known.upgrade().unwrap_or_else(|| {
            let worker = Arc::new(AuthenticatedWorker {
                node: node.into(),
                node_uid: extra(NODE_UID_EXTRA).cloned(),
                expires,
                limits: self.limits_of(node),
            });
            *known = Arc::downgrade(&worker);
            worker
        }))
    }

    /// Reviews a token that claims to be a worker's, and whose signature cannot be checked here.
    async fn review_unverified_worker(
        &self,
        token: &str,
        jwt: &Jwt<'_>,
        connection: Option<&Connection>,
    ) -> Result<UserInfo, Status> {
        // Refuse other accounts before the review. Their real tokens would pass it, and so would
        // escape the penalty that limits failed reviews.
        let node = self.node_of(&jwt.claims.sub, jwt.claims.node())?;
        let address = connection.map(Connection::address);
        let Some(slot) = self.unlisted_keys.slot(jwt, address).await else {
            self.admit_unverified()?;
            return self.unverified_reviews.review_token(token).await;
        };
        let user = self.worker_reviews.review_token(token).await?;
        // This comes after the review, or a forged token could use up a real node's rate.
        self.limits_of(node).rate.take().await;
        slot.passed();
        Ok(user)
    }

    /// As [`Self::worker`], but a token that has a stream open needs no second review.
    pub async fn connected_worker(&self, token: &str) -> Result<Arc<AuthenticatedWorker>, Status> {
        let known = self
            .active_workers
            .get(&sets::digest(token.as_bytes()))
            .and_then(|known| known.upgrade());
        match known.filter(|worker| worker.expires > Instant::now()) {
            Some(worker) => {
                worker.limits.rate.take().await;
                Ok(worker)
            }
            None => self.worker(token, None).await,
        }
    }

    /// Checks that the token's user may perform `verb` on the resource `pool`, and returns the
    /// user's name, escaped.
    pub async fn admin(&self, token: &str, verb: Verb) -> Result<String, Status> {
        let jwt = Jwt::parse(token);
        jwt.as_ref().map(time_left).transpose()?;
        let reviewer = match (self.is_signed(jwt.as_ref()).await?, &jwt) {
            (true, Some(jwt)) if self.is_likely_admin(&jwt.claims.sub) => {
                self.limits_of(&jwt.claims.sub).rate.take().await;
                &self.admin_reviews
            }
            // Any pod can get a signed token, so a user who is not known as an admin is limited
            // like an unverified one.
            (true, _) if !self.unverified_rate.try_take() => return Err(reviews::busy()),
            (true, _) => &self.unverified_reviews,
            (false, _) => {
                self.admit_unverified()?;
                &self.unverified_reviews
            }
        };
        let user = reviewer.review_token(token).await?;
        let name = user.username.clone().unwrap_or_default();
        reviewer.authorize(user, verb, &self.namespace).await?;
        self.known_admins.insert(name.clone());
        Ok(text::escape(&name))
    }

    /// Returns whether `user` has been an admin before, or is a ServiceAccount of the master's
    /// namespace other than the workers'. This picks the limits, and grants nothing.
    fn is_likely_admin(&self, user: &str) -> bool {
        let is_ours = user.starts_with(&format!("system:serviceaccount:{}:", self.namespace));
        (is_ours && user != self.worker_user) || self.known_admins.contains(user)
    }

    /// Drops the entries of callers that have no call open.
    pub fn sweep(&self) {
        self.unlisted_keys.sweep();
        self.active_workers
            .retain(|_, worker| worker.strong_count() > 0);
        // The map holds these strongly, so that a rate limit survives between a caller's calls.
        self.caller_limits
            .retain(|_, limits| Arc::strong_count(limits) > 1);
    }

    /// Returns true if the cluster signed the token for our audience, and false if the token is
    /// unverified. A forged token is refused.
    async fn is_signed(&self, jwt: Option<&Jwt<'_>>) -> Result<bool, Status> {
        let verify = || {
            jwt.map_or(SignatureCheck::Unchecked, |jwt| {
                self.keys.read().verify(jwt)
            })
        };
        let mut signature = verify();
        // The cluster may have a new key.
        if signature == SignatureCheck::Unchecked
            && jwt.is_some()
            && self.key_refreshes.try_take()
            && self.refresh_keys().await.is_ok()
        {
            signature = verify();
        }
        match signature {
            SignatureCheck::Good if jwt.is_some_and(|jwt| jwt.claims.is_for(AUDIENCE)) => Ok(true),
            SignatureCheck::Good => Err(Status::unauthenticated(format!(
                "the token is not valid for audience {AUDIENCE}"
            ))),
            SignatureCheck::Forged => {
                Err(Status::unauthenticated("the token's signature is wrong"))
            }
            SignatureCheck::Unchecked => Ok(false),
        }
    }

    /// Refuses an unverified token that is above the rate limit.
    fn admit_unverified(&self) -> Result<(), Status> {
        let rate = if self.keys.read().are_usable() {
            &self.unverified_rate
        } else {
            &self.keyless_rate
        };
        rate.try_take().then_some(()).ok_or_else(reviews::busy)
    }

    async fn refresh_keys(&self) -> Result<(), cluster::CallError> {
        let mut request = http::Request::new(Vec::new());
        *request.uri_mut() = http::Uri::from_static("/openid/v1/jwks");
        let keys = cluster::call_promptly(self.client.request(request)).await?;
        *self.keys.write() = keys;
        Ok(())
    }

    /// Returns the node that a token is bound to, if its `user` is the workers' ServiceAccount.
    fn node_of<'a>(&self, user: &str, node: Option<&'a str>) -> Result<&'a str, Status> {
        if user != self.worker_user {
            let (user, worker) = (text::escape(user), &self.worker_user);
            return Err(Status::permission_denied(format!(
                "the token is that of {user}, not of {worker}"
            )));
        }
        node.filter(|node| !node.is_empty()).ok_or_else(|| {
            Status::permission_denied(
                "the token names no node; bind it to a pod that has a node or, from Kubernetes 1.31, to a Node",
            )
        })
    }

    fn limits_of(&self, caller: &str) -> Arc<CallerLimits> {
        let create = || {
            Arc::new(CallerLimits {
                rate: RateLimiter::per_second(CALLER_RATE),
                uploading: ().into(),
                awaiting_review: ().into(),
            })
        };
        self.caller_limits
            .entry(caller.into())
            .or_insert_with(create)
            .clone()
    }
}

/// Returns how long the token is still valid. The API server accepts a token for a minute after it
/// expires. This does not, because a stream ends when its token does.
fn time_left(jwt: &Jwt<'_>) -> Result<Duration, Status> {
    let Some(end) = jwt.claims.exp else {
        return Ok(MAX_STREAM_DURATION);
    };
    match u64::try_from(end.saturating_sub(Timestamp::now().as_second())) {
        Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds).min(MAX_STREAM_DURATION)),
        _ => Err(Status::unauthenticated("the token has expired")),
    }
}
