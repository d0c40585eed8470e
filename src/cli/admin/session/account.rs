//! Chooses the ServiceAccount that `nodemark admin` acts as, and mints its token.

use anyhow::anyhow;
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::{Api, Client, api::PostParams};

use crate::api::{
    cluster::{self, CallError},
    dial::{AUDIENCE, Token},
};

/// The account that may make every call.
const ADMIN: &str = "nodemark-admin";
/// The account that may only read.
const VIEWER: &str = "nodemark-viewer";
/// The shortest life that the API server gives a token.
const TOKEN_SECONDS: i64 = 600;

/// Mints a token for the `chosen` account. Without one, it is for the admins' account or, if the
/// user may not have that, the viewers'. The master decides which calls the token allows.
pub async fn mint_token(
    cluster: Client,
    namespace: &str,
    chosen: Option<&str>,
) -> anyhow::Result<Token> {
    let accounts = Api::namespaced(cluster, namespace);
    let mut account = chosen.unwrap_or(ADMIN);
    let mut minted = request_token(&accounts, account).await;
    if chosen.is_none() && minted.as_ref().is_err_and(|error| error.code == Some(403)) {
        account = VIEWER;
        minted = request_token(&accounts, account).await;
    }
    let token = minted.map_err(|error| {
        anyhow!(
            "cannot mint a token for {namespace}/{account} ({error}); check --namespace, and that you have role nodemark-admin-login, or nodemark-viewer-login to only read"
        )
    })?;
    Ok(Token::new(&token)?)
}

async fn request_token(accounts: &Api<ServiceAccount>, account: &str) -> Result<String, CallError> {
    let request = TokenRequest {
        spec: TokenRequestSpec {
            audiences: vec![AUDIENCE.into()],
            expiration_seconds: Some(TOKEN_SECONDS),
            bound_object_ref: None,
        },
        ..TokenRequest::default()
    };
    let parameters = PostParams::default();
    let minted = cluster::call(accounts.create_token_request(account, &parameters, &request));
    Ok(minted
        .await?
        .status
        .map(|status| status.token)
        .unwrap_or_default())
}
