//! HTTP and SOCKS proxies: which one a URL is reached through, and the tunnel through it.

use std::{env, fmt, future, io};

use anyhow::Context as _;
use http::{
    HeaderMap, HeaderValue, Uri,
    header::{self, PROXY_AUTHORIZATION},
};
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use tower::{BoxError, ServiceExt as _};

use super::url::{self, Login};
use crate::{api::dial::USER_AGENT, gocompat::no_proxy};

/// A proxy. It is shown without its login.
#[derive(Clone)]
pub struct Proxy {
    protocol: ProxyProtocol,
    /// Its scheme is `https` if the proxy itself is reached over TLS, and otherwise `http`.
    address: Uri,
    login: Option<Login>,
}

#[derive(Clone, Copy)]
enum ProxyProtocol {
    HttpConnect,
    Socks5,
}

/// What is wrong with a proxy's URL. No message quotes it, since it may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum ProxyUrlError {
    #[error("it is not a URL such as http://HOST:PORT")]
    Syntax,
    #[error("its scheme must be http, https or socks5")]
    Scheme,
}

impl Proxy {
    pub fn parse(text: &str) -> Result<Self, ProxyUrlError> {
        let (url, login) = url::parse(text, "http").ok_or(ProxyUrlError::Syntax)?;
        let (protocol, scheme) = match url.scheme_str() {
            Some(scheme @ ("http" | "https")) => (ProxyProtocol::HttpConnect, scheme),
            Some("socks5" | "socks5h") => (ProxyProtocol::Socks5, "http"),
            _ => return Err(ProxyUrlError::Scheme),
        };
        let (host, port) = (url.host().unwrap_or_default(), url::port(&url));
        let address = format!("{scheme}://{host}:{port}").parse();
        Ok(Self {
            protocol,
            address: address.map_err(|_| ProxyUrlError::Syntax)?,
            login,
        })
    }

    /// The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for `target`.
    pub fn from_environment(target: &Uri) -> anyhow::Result<Option<Self>> {
        let variable = |name: &str| {
            let names = [name.to_owned(), name.to_ascii_lowercase()];
            (names.into_iter()).find_map(|name| env::var(name).ok().filter(|it| !it.is_empty()))
        };
        let name = match target.scheme_str() {
            Some("https") => "HTTPS_PROXY",
            _ => "HTTP_PROXY",
        };
        let is_exempt = no_proxy::exempts(
            &variable("NO_PROXY").unwrap_or_default(),
            target.host().unwrap_or_default(),
            url::port(target),
        );
        let proxy = variable(name).filter(|_| !is_exempt);
        (proxy.map(|url| Self::parse(&url)).transpose()).context(name)
    }

    pub fn address(&self) -> &Uri {
        &self.address
    }

    /// Asks the proxy, to which `stream` is connected, to connect it to `target`. The proxy resolves
    /// the host's name.
    pub async fn tunnel<S>(&self, stream: S, target: Uri) -> Result<S, BoxError>
    where
        S: Read + Write + Send + Unpin + 'static,
    {
        let mut stream = Some(stream);
        let connected = tower::service_fn(move |_: Uri| {
            future::ready(
                stream
                    .take()
                    .ok_or(io::ErrorKind::NotConnected)
                    .map_err(io::Error::from),
            )
        });
        let address = self.address.clone();
        match self.protocol {
            ProxyProtocol::HttpConnect => {
                let mut headers = HeaderMap::new();
                headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
                if let Some(login) = &self.login {
                    headers.insert(PROXY_AUTHORIZATION, login.basic().try_into()?);
                }
                let tunnel = Tunnel::new(address, connected).with_headers(headers);
                Ok(tunnel.oneshot(target).await?)
            }
            ProxyProtocol::Socks5 => {
                let mut socks = SocksV5::new(address, connected);
                if let Some(login) = self.login.clone() {
                    socks = socks.with_auth(login.name, login.password);
                }
                Ok(socks.oneshot(target).await?)
            }
        }
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.protocol {
            ProxyProtocol::HttpConnect => "HTTP",
            ProxyProtocol::Socks5 => "SOCKS",
        };
        let host = self.address.host().unwrap_or_default();
        write!(
            formatter,
            "{kind} proxy {host}:{}",
            url::port(&self.address)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_has_its_schemes_port_and_is_shown_without_its_login() {
        for (url, shown) in [
            ("me:secret@corp", "HTTP proxy corp:80"),
            ("https://me:secret@corp/", "HTTP proxy corp:443"),
            ("socks5://me:secret@[fd00::1]", "SOCKS proxy [fd00::1]:1080"),
            ("socks5h://corp:9050", "SOCKS proxy corp:9050"),
        ] {
            assert_eq!(Proxy::parse(url).unwrap().to_string(), shown);
        }
    }
}
