//! The token that an admin presents to the master, and the CA that verifies the master.

use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::ConfigMap};
use kube::{Api, Client, api::PostParams};
use tokio::{sync::OnceCell, time::timeout};

use super::{AccessFlags, account};
use crate::{
    api::{
        client::ClusterAccess,
        cluster,
        dial::{self, CA_KEY, CA_OBJECT, Token},
    },
    text,
};

/// How long to wait for the user's name. It is only for the record, and must not delay a `pause`.
const NAME_DEADLINE: Duration = Duration::from_secs(3);
const MAX_NAME_BYTES: usize = 256;

/// Gets the token and the CA, from files if the flags name them and otherwise from the cluster.
pub struct Credentials {
    pub access: AccessFlags,
    pub namespace: String,
    /// Connected on first use. With `--token-file` and `--ca-file` it may never be needed.
    cluster: OnceCell<(Client, ClusterAccess)>,
}

impl Credentials {
    pub fn new(access: AccessFlags) -> Self {
        Self {
            namespace: access.namespace.clone().resolve(),
            access,
            cluster: OnceCell::new(),
        }
    }

    pub async fn cluster(&self) -> anyhow::Result<Client> {
        let connect = || cluster::connect_with_access(&self.access.cluster);
        let (client, _) = self.cluster.get_or_try_init(connect).await?;
        Ok(client.clone())
    }

    pub async fn token(&self) -> anyhow::Result<Token> {
        if let Some(path) = &self.access.token_file {
            return Ok(Token::new(&dial::read(path).await?)?);
        }
        let chosen = self.access.service_account.as_deref();
        account::mint_token(self.cluster().await?, &self.namespace, chosen).await
    }

    pub async fn ca(&self) -> anyhow::Result<String> {
        if let Some(path) = &self.access.ca_file {
            return Ok(dial::read(path).await?);
        }
        let maps = Api::<ConfigMap>::namespaced(self.cluster().await?, &self.namespace);
        let map = cluster::call(maps.get(CA_OBJECT)).await.map_err(|error| {
            anyhow!("cannot read ConfigMap {}/{CA_OBJECT} ({error}); check that the master has started, or give --ca-file", self.namespace)
        })?;
        map.data
            .and_then(|mut data| data.remove(CA_KEY))
            .with_context(|| format!("ConfigMap {CA_OBJECT} has no {CA_KEY}; give --ca-file"))
    }

    /// The name of the user who mints the token. It is `None` if that is not known, or the token
    /// comes from a file.
    pub async fn user_name(&self) -> Option<String> {
        if self.access.token_file.is_some() {
            return None;
        }
        let (reviews, review) = (
            Api::all(self.cluster().await.ok()?),
            SelfSubjectReview::default(),
        );
        let from_review = async {
            let answer = reviews.create(&PostParams::default(), &review).await;
            answer.ok()?.status?.user_info?.username
        };
        let name = timeout(NAME_DEADLINE, from_review).await.ok().flatten();
        let (_, access) = self.cluster.get()?;
        let name = name.as_deref().or(access.user_name())?;
        Some(text::shorten(name, MAX_NAME_BYTES))
    }
}
