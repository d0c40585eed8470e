//! Asks the API server who holds a token (TokenReview), and what they may do (SubjectAccessReview).

use std::fmt::{self, Debug};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, Resource, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::{
    api::{cluster, dial::AUDIENCE},
    text,
};

/// The RBAC verb that an admin call needs on the resource `pool`.
#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Get,
    Update,
}

impl fmt::Display for Verb {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Get => "get",
            Self::Update => "update",
        })
    }
}

/// Sends reviews to the API server, and limits how many run and wait. Each kind of caller has its
/// own limiter, so that none waits behind another kind.
pub struct ReviewLimiter {
    client: Client,
    running: Semaphore,
    pending: Semaphore,
}

impl ReviewLimiter {
    /// Runs up to `running` reviews at a time, and refuses callers once `pending` reviews are
    /// running or waiting.
    pub fn new(client: Client, running: usize, pending: usize) -> Self {
        Self {
            client,
            running: Semaphore::new(running),
            pending: Semaphore::new(pending),
        }
    }

    /// Returns the user who holds `token`, if it is valid for our audience.
    pub async fn review_token(&self, token: &str) -> Result<UserInfo, Status> {
        let _pending = self.pending.try_acquire().map_err(|_| busy())?;
        self.review_token_unbounded(token).await
    }

    /// As [`Self::review_token`], but waits however many reviews are pending. The caller must bound
    /// the number of such calls.
    pub async fn review_token_unbounded(&self, token: &str) -> Result<UserInfo, Status> {
        let spec = TokenReviewSpec {
            token: Some(token.into()),
            audiences: Some(vec![AUDIENCE.into()]),
        };
        let review = self
            .submit(TokenReview {
                spec,
                ..TokenReview::default()
            })
            .await?;
        let status = review.status.unwrap_or_default();
        // An authenticator that does not support audiences returns those of the API server, so the
        // reply's audiences must be checked.
        let for_us = status
            .audiences
            .is_some_and(|audiences| audiences.iter().any(|it| it == AUDIENCE));
        match status.user {
            Some(user) if for_us && status.authenticated == Some(true) => Ok(user),
            _ => {
                let cause = status
                    .error
                    .map(|error| format!(": {}", text::escape(&error)))
                    .unwrap_or_default();
                Err(Status::unauthenticated(format!(
                    "the token is not valid for audience {AUDIENCE}{cause}"
                )))
            }
        }
    }

    /// Checks that `user` may perform `verb` on the resource `pool` in `namespace`.
    pub async fn authorize(
        &self,
        user: UserInfo,
        verb: Verb,
        namespace: &str,
    ) -> Result<(), Status> {
        let _pending = self.pending.try_acquire().map_err(|_| busy())?;
        let name = text::escape(user.username.as_deref().unwrap_or_default());
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            resource_attributes: Some(ResourceAttributes {
                group: Some("nodemark.io".into()),
                resource: Some("pool".into()),
                verb: Some(verb.to_string()),
                namespace: Some(namespace.into()),
                ..ResourceAttributes::default()
            }),
            non_resource_attributes: None,
        };
        let review = self
            .submit(SubjectAccessReview {
                spec,
                ..SubjectAccessReview::default()
            })
            .await?;
        if review.status.is_some_and(|status| status.allowed) {
            return Ok(());
        }
        let advice = match verb {
            Verb::Get => "to read, `nodemark admin` needs role nodemark-viewer-login",
            Verb::Update => "to change anything, `nodemark admin` needs role nodemark-admin-login",
        };
        Err(Status::permission_denied(format!(
            "{name} may not {verb} resource pool in group nodemark.io, in namespace {namespace}; {advice}"
        )))
    }

    async fn submit<Review>(&self, review: Review) -> Result<Review, Status>
    where
        Review: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let _running = self.running.acquire().await.map_err(|_| busy())?;
        let api = Api::all(self.client.clone());
        cluster::call(api.create(&PostParams::default(), &review))
            .await
            .map_err(|error| {
                Status::unavailable(format!("the master cannot have the token checked: {error}"))
            })
    }
}

/// The status for a caller who is refused because too many reviews are pending.
pub fn busy() -> Status {
    Status::resource_exhausted("too many tokens are waiting to be checked; try again shortly")
}
