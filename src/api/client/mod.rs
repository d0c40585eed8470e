//! Builds the client for the API server, from a kubeconfig or from the pod's own account.
//!
//! A kubeconfig is read here by kubectl's rules. `kube` departs from those for unused entries,
//! proxies, exec plugins and OIDC, and cannot share one credential between two clients.

mod credential;
mod exec;
mod kubeconfig;
mod oidc;
mod proxy;
mod transport;
mod url;

use std::{env, path::Path, sync::Arc};

use anyhow::Context as _;
use http::{Request, StatusCode, Uri};
use kube::{
    Client, Config,
    client::{Body, ConfigExt as _, middleware::ExtraHeadersLayer},
    config::AuthInfo,
};
use tower::{BoxError, ServiceBuilder};

use self::{
    credential::CredentialCache,
    kubeconfig::{Selection, User, non_empty},
    transport::{Connections, Route},
};
pub use self::{proxy::Proxy, transport::AllowSlowAnswer};
use crate::text;

/// Where a cluster is, and how to log in to it. All clients that are made from one of these share a
/// credential, so an exec plugin runs once for all of them.
pub struct ClusterAccess {
    /// Holds no credential.
    config: Config,
    impersonation: ExtraHeadersLayer,
    route: Route,
    credentials: Arc<CredentialCache>,
    user_name: Option<String>,
}

impl ClusterAccess {
    /// Reads the kubeconfig. If the user has named none and the default one cannot be used, this
    /// takes the pod's own account.
    pub fn load(file: Option<&Path>, context: Option<&str>) -> anyhow::Result<Self> {
        let is_named = file.is_some()
            || context.is_some()
            || env::var_os(kubeconfig::VARIABLE).is_some_and(|paths| !paths.is_empty());
        match kubeconfig::select(file, context) {
            Ok(selection) => Self::of_kubeconfig(selection),
            Err(error) if is_named => Err(error),
            Err(error) => {
                let mut config = Config::incluster().map_err(|_| error)?;
                let user = User {
                    info: std::mem::take(&mut config.auth_info),
                    ..User::default()
                };
                // A pod reaches its own cluster directly, whatever proxy it has for other hosts.
                Self::new(config, None, user)
            }
        }
    }

    fn of_kubeconfig(selection: Selection) -> anyhow::Result<Self> {
        let Selection { cluster, mut user } = selection;
        let root_cert = kubeconfig::authorities(
            cluster.certificate_authority_data.as_deref(),
            cluster.certificate_authority.as_deref(),
        )
        .context("certificate-authority")?;
        let is_insecure = cluster.insecure_skip_tls_verify == Some(true);
        let server = non_empty(cluster.server.as_deref()).context("its cluster has no server")?;
        let (server, login) = url::parse(server, "http")
            .filter(|(url, _)| matches!(url.scheme_str(), Some("http" | "https")))
            .context("its server is not an http or https URL")?;
        // As in kubectl, the user's credential is never sent without TLS.
        if server.scheme_str() == Some("http") {
            user.info = AuthInfo::default();
        }
        if let Some(login) = login
            && user.info.username.is_none()
        {
            user.info.username = Some(login.name);
            user.info.password = Some(login.password.into());
        }
        if let Some(exec) = &mut user.info.exec
            && exec.provide_cluster_info
        {
            exec.cluster = Some((&cluster).try_into()?);
        }
        let proxy = match non_empty(cluster.proxy_url.as_deref()) {
            Some(url) => Some(Proxy::parse(url).context("proxy-url")?),
            None => Proxy::from_environment(&server)?,
        };
        let mut config = Config::new(server);
        // With no list at all, the system's authorities would be loaded, and it may have none.
        config.root_cert = root_cert.or(is_insecure.then(Vec::new));
        config.accept_invalid_certs = is_insecure;
        config.tls_server_name = cluster.tls_server_name.filter(|name| !name.is_empty());
        Self::new(config, proxy, user)
    }

    fn new(mut config: Config, proxy: Option<Proxy>, user: User) -> anyhow::Result<Self> {
        config.auth_info = AuthInfo {
            impersonate: user.info.impersonate.clone().filter(|it| !it.is_empty()),
            impersonate_uid: (user.info.impersonate_uid.clone()).filter(|it| !it.is_empty()),
            impersonate_groups: user.info.impersonate_groups.clone(),
            impersonate_user_extra: user.info.impersonate_user_extra.clone(),
            ..AuthInfo::default()
        };
        Ok(Self {
            impersonation: config.extra_headers_layer()?,
            route: Route::new(&config, proxy)?,
            user_name: user.name.clone(),
            credentials: Arc::new(CredentialCache::new(user)?),
            config,
        })
    }

    /// Access to a plain HTTP server that asks for no credential.
    #[cfg(test)]
    pub fn anonymous(server: Uri) -> Self {
        let mut config = Config::new(server);
        config.root_cert = Some(Vec::new());
        Self::new(config, None, User::default()).unwrap()
    }

    /// The API server's URL, without any password that the kubeconfig has in it.
    pub fn server(&self) -> &Uri {
        &self.config.cluster_url
    }

    /// The host that this process connects to: the proxy if there is one, or else the API server.
    pub fn first_hop(&self) -> &Uri {
        self.route.proxy().map_or(self.server(), Proxy::address)
    }

    /// What the kubeconfig calls the user of the context in use.
    pub fn user_name(&self) -> Option<&str> {
        self.user_name.as_deref()
    }

    /// Gets the credential now. The first request would do so too, but an exec plugin may wait for
    /// a person for longer than the request's deadline.
    pub async fn log_in(&self) -> anyhow::Result<()> {
        self.credentials.get().await.map(drop)
    }

    /// A client with connections of its own. It retries nothing.
    pub fn client(&self) -> Client {
        let connections = Arc::new(Connections::new(self.route.clone()));
        let credentials = self.credentials.clone();
        let send = move |request: Request<Body>| {
            let (connections, credentials) = (connections.clone(), credentials.clone());
            async move {
                let credential =
                    (credentials.get().await).map_err(|error| text::causes(&*error))?;
                let request = credential.authorize(request);
                let response = (connections.send(request, credential.certificate.as_ref())).await?;
                if response.status() == StatusCode::UNAUTHORIZED {
                    credential.mark_rejected();
                }
                Ok::<_, BoxError>(response)
            }
        };
        let service = ServiceBuilder::new()
            .layer(self.config.base_uri_layer())
            .layer(self.impersonation.clone())
            .service_fn(send);
        Client::new(service, &self.config.default_namespace)
    }
}
