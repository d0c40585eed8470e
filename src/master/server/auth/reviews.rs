//! Asks the API server who holds a token, and what they may do.

use std::fmt::Debug;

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

/// A bounded way to the API server. Each kind of caller has its own, so none waits behind another.
pub struct Desk {
    client: Client,
    running: Semaphore,
    present: Semaphore,
}

impl Desk {
    /// Runs `running` reviews at a time, and refuses callers past `present`.
    pub fn new(client: Client, running: usize, present: usize) -> Self {
        Self {
            client,
            running: Semaphore::new(running),
            present: Semaphore::new(present),
        }
    }

    pub async fn identify(&self, token: &str) -> Result<UserInfo, Status> {
        let _place = self.present.try_acquire().map_err(|_| busy())?;
        self.identify_invited(token).await
    }

    /// Waits however many are present. Whoever calls this must bound their number.
    pub async fn identify_invited(&self, token: &str) -> Result<UserInfo, Status> {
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
        // An authenticator that knows nothing of audiences vouches for the API server's own.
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

    pub async fn authorize(
        &self,
        user: UserInfo,
        verb: &str,
        namespace: &str,
    ) -> Result<(), Status> {
        let _place = self.present.try_acquire().map_err(|_| busy())?;
        let name = text::escape(user.username.as_deref().unwrap_or_default());
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            resource_attributes: Some(ResourceAttributes {
                group: Some("nodemark.io".into()),
                resource: Some("pool".into()),
                verb: Some(verb.into()),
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
        Err(Status::permission_denied(format!(
            "{name} may not {verb} resource pool in group nodemark.io, in namespace {namespace}"
        )))
    }

    async fn submit<Review>(&self, review: Review) -> Result<Review, Status>
    where
        Review: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let _turn = self.running.acquire().await.map_err(|_| busy())?;
        let api = Api::all(self.client.clone());
        cluster::call(api.create(&PostParams::default(), &review))
            .await
            .map_err(|error| {
                Status::unavailable(format!("the master cannot have the token checked: {error}"))
            })
    }
}

pub fn busy() -> Status {
    Status::resource_exhausted("too many tokens are waiting to be checked; try again shortly")
}
