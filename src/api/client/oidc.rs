//! A kubeconfig's `auth-provider: oidc`, whose ID token is refreshed when it expires.
//!
//! An issuer may accept a refresh token only once. So the new tokens are written to the kubeconfig,
//! as kubectl does, or the user's next command could not log in.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, anyhow, bail};
use data_encoding::BASE64URL_NOPAD;
use http::{
    Request, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use http_body_util::{BodyExt as _, Limited};
use jiff::Timestamp;
use kube::config::AuthProviderConfig;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value};
use tower::BoxError;
use tracing::warn;

use super::{
    kubeconfig::{self, User, non_empty},
    proxy::Proxy,
    transport::{Connections, Route},
    url::{self, Login},
};
use crate::text;

const ID_TOKEN: &str = "id-token";
const REFRESH_TOKEN: &str = "refresh-token";
/// A token is refreshed this long before it expires, since clocks differ.
const MARGIN_SECONDS: f64 = 10.0;
const MAX_ANSWER_BYTES: usize = 1 << 20;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// The provider's `config` in the kubeconfig, with its tokens.
type ProviderSettings = HashMap<String, String>;

pub struct IdToken {
    pub text: String,
    pub renew_at: Timestamp,
}

impl IdToken {
    /// It is `None` if `text` is not a JWT with an expiry.
    fn parse(text: &str) -> Option<Self> {
        let claims = text.split('.').nth(1)?.trim_end_matches('=');
        let claims = BASE64URL_NOPAD.decode(claims.as_bytes()).ok()?;
        let expiry = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
        let since_epoch = jiff::SignedDuration::try_from_secs_f64(expiry - MARGIN_SECONDS).ok()?;
        Some(Self {
            text: text.into(),
            renew_at: Timestamp::from_duration(since_epoch).ok()?,
        })
    }

    fn of(settings: &ProviderSettings) -> Option<Self> {
        Self::parse(settings.get(ID_TOKEN)?)
    }
}

/// A user's tokens, and the issuer that refreshes them.
pub struct OidcSession {
    settings: ProviderSettings,
    user_name: String,
    file: PathBuf,
}

impl OidcSession {
    pub fn new(user: &User, provider: &AuthProviderConfig) -> Self {
        Self {
            settings: provider.config.clone(),
            user_name: user.name.clone().unwrap_or_default(),
            file: user.file.clone().unwrap_or_default(),
        }
    }

    /// Returns the ID token, after refreshing it if need be.
    pub async fn id_token(&mut self) -> anyhow::Result<IdToken> {
        self.adopt_newer_tokens();
        if let Some(token) = IdToken::of(&self.settings).filter(|it| Timestamp::now() < it.renew_at)
        {
            return Ok(token);
        }
        let answer = self.refresh().await?;
        // The new refresh token is kept even if the answer has no ID token.
        for (key, field) in [(ID_TOKEN, "id_token"), (REFRESH_TOKEN, "refresh_token")] {
            if let Some(token) = non_empty(answer[field].as_str()) {
                self.settings.insert(key.into(), token.into());
            }
        }
        if let Err(error) = self.save() {
            let (file, error) = (self.file.display(), text::causes(&*error));
            warn!(%file, error, "cannot save the refreshed OIDC tokens; you may have to log in again");
        }
        (answer["id_token"].as_str().and_then(IdToken::parse))
            .context("the issuer sent no valid ID token; log in again with the scope openid")
    }

    /// Takes the file's tokens if another program, such as kubectl, has refreshed them.
    fn adopt_newer_tokens(&mut self) {
        let renew_at =
            |settings: &ProviderSettings| IdToken::of(settings).map(|token| token.renew_at);
        if let Ok(mut config) = kubeconfig::read(&self.file)
            && let Some(saved) = self.settings_in(&mut config)
            && let Ok(saved) = serde_json::from_value(saved.clone().into())
            && renew_at(&saved) > renew_at(&self.settings)
        {
            self.settings = saved;
        }
    }

    fn setting(&self, key: &str) -> Option<&str> {
        non_empty(self.settings.get(key).map(String::as_str))
    }

    /// Spends the refresh token, and returns the issuer's answer.
    async fn refresh(&self) -> anyhow::Result<Value> {
        let required = |key| {
            let missing = || format!("there is no valid id-token, and no {key} to refresh it with");
            self.setting(key).with_context(missing)
        };
        let (issuer, client_id) = (required("idp-issuer-url")?, required("client-id")?);
        let refresh_token = escape(required(REFRESH_TOKEN)?);
        let issuer = issuer.trim_end_matches('/');
        let discovery = format!("{issuer}/.well-known/openid-configuration");
        let (status, metadata) = self.fetch(&discovery, Request::new(Vec::new())).await?;
        let endpoint = metadata["token_endpoint"].as_str().with_context(|| {
            format!("the issuer names no token_endpoint ({status}); check idp-issuer-url")
        })?;

        let client = Login {
            name: escape(client_id),
            password: escape(self.setting("client-secret").unwrap_or_default()),
        };
        let form = format!("grant_type=refresh_token&refresh_token={refresh_token}");
        let mut form_with_client = format!("{form}&client_id={}", client.name);
        if !client.password.is_empty() {
            form_with_client = format!("{form_with_client}&client_secret={}", client.password);
        }
        let post = || Request::post("/").header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        // An issuer takes the client's name either in a header or in the form. Like kubectl, this
        // tries both.
        let with_header = post().header(AUTHORIZATION, client.basic());
        let (mut status, mut answer) = self.fetch(endpoint, with_header.body(form.into())?).await?;
        if !status.is_success() {
            (status, answer) =
                (self.fetch(endpoint, post().body(form_with_client.into())?)).await?;
        }
        if !status.is_success() {
            // The answer's description is left out, since it may quote the refresh token.
            let code = text::shorten(answer["error"].as_str().unwrap_or("no reason"), 32);
            bail!("the issuer refuses to refresh the ID token ({status}, {code}); log in again");
        }
        Ok(answer)
    }

    /// Sends `request` to `url`. The answer is null if it is not JSON.
    async fn fetch(
        &self,
        url: &str,
        mut request: Request<Vec<u8>>,
    ) -> anyhow::Result<(StatusCode, Value)> {
        let (url, _) = url::parse(url, "https").context("a URL of the issuer is not valid")?;
        let mut config = kube::Config::new(url.clone());
        config.root_cert = kubeconfig::authorities(
            self.setting("idp-certificate-authority-data"),
            self.setting("idp-certificate-authority"),
        )
        .context("idp-certificate-authority")?;
        let connections = Connections::new(Route::new(&config, Proxy::from_environment(&url)?)?);
        *request.uri_mut() = url.clone();
        let exchange = async {
            let (head, body) =
                (connections.send(request.map(Into::into), None).await?).into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await?;
            let answer = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
            Ok::<_, BoxError>((head.status, answer))
        };
        (exchange.await)
            .map_err(|error| anyhow!("cannot reach {url}: {}", text::root_cause(&*error)))
    }

    fn settings_in<'a>(&self, config: &'a mut Value) -> Option<&'a mut Map<String, Value>> {
        let mut users = config.get_mut("users")?.as_array_mut()?.iter_mut();
        let user = users.find(|it| it["name"] == self.user_name)?;
        (user.pointer_mut("/user/auth-provider/config"))?.as_object_mut()
    }

    /// Writes the tokens to the kubeconfig, under the lock that kubectl takes for that.
    fn save(&self) -> anyhow::Result<()> {
        let lock = self.file.with_added_extension("lock");
        File::create_new(&lock).with_context(|| format!("cannot create {}", lock.display()))?;
        let saved = kubeconfig::read(&self.file).and_then(|mut config| {
            let saved = self.settings_in(&mut config).context("its user is gone")?;
            for key in [ID_TOKEN, REFRESH_TOKEN] {
                saved.extend(self.setting(key).map(|token| (key.into(), token.into())));
            }
            overwrite(&self.file, &serde_saphyr::to_string(&config)?)
        });
        fs::remove_file(lock)?;
        saved
    }
}

/// Writes in place, so that the file keeps its owner, its mode, and any link or mount.
fn overwrite(path: &Path, content: &str) -> anyhow::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    file.write_all(content.as_bytes())?;
    file.set_len(content.len() as u64)?;
    Ok(file.sync_data()?)
}

/// Escapes a value of a form.
fn escape(value: &str) -> String {
    utf8_percent_encode(value, ESCAPED).to_string()
}
