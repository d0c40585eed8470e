//! URLs that may hold a password.

use data_encoding::BASE64;
use http::Uri;
use percent_encoding::percent_decode_str;

/// A user name and its password. It has no `Debug`, so that it stays out of logs.
#[derive(Clone)]
pub struct Login {
    pub name: String,
    pub password: String,
}

impl Login {
    /// The value of a header for HTTP's basic authentication.
    pub fn basic(&self) -> String {
        let pair = format!("{}:{}", self.name, self.password);
        format!("Basic {}", BASE64.encode(pair.as_bytes()))
    }
}

/// Splits `text` into a URL that is safe to show, and the login that it held. It is `None` if `text`
/// has no valid host and port.
pub fn parse(text: &str, default_scheme: &str) -> Option<(Uri, Option<Login>)> {
    let (scheme, rest) = (text.split_once("://"))
        .filter(|(scheme, _)| !scheme.contains(':'))
        .unwrap_or((default_scheme, text));
    // A password may hold an unescaped `/` or `#`, so the login ends only at the last `@`, unless
    // that is in the path of a URL that is valid without a login.
    let (login, rest) = match rest.rsplit_once('@') {
        Some((login, rest)) if !starts_with_host(login) => (Some(login), rest),
        _ => (None, rest),
    };
    let url: Uri = (format!("{}://{rest}", scheme.to_ascii_lowercase()).parse()).ok()?;
    let (host, authority) = (url.host()?, url.authority()?.as_str());
    if host.is_empty() || (url.port().is_none() && authority.trim_end_matches(':') != host) {
        return None;
    }
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let login = login.map(|login| {
        let (name, password) = login.split_once(':').unwrap_or((login, ""));
        Login {
            name: decode(name),
            password: decode(password),
        }
    });
    Some((url, login))
}

/// Whether `text` is `HOST/PATH` or `HOST:PORT/PATH`.
fn starts_with_host(text: &str) -> bool {
    text.split_once('/').is_some_and(|(authority, _)| {
        let port = authority.rsplit_once(':').map(|(_, port)| port);
        port.is_none_or(|port| port.parse::<u16>().is_ok())
    })
}

/// The port of `url`, or else the usual one for its scheme.
pub fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(match url.scheme_str() {
        Some("https") => 443,
        Some("socks5" | "socks5h") => 1080,
        _ => 80,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_taken_out_of_the_url_whatever_it_holds() {
        for (text, expected_url, expected_login) in [
            ("proxy:3128", "http://proxy:3128/", None),
            (
                "HTTPS://[fd00::1]/k8s/c-1",
                "https://[fd00::1]/k8s/c-1",
                None,
            ),
            ("https://a:6443/by/me@b", "https://a:6443/by/me@b", None),
            ("me@proxy", "http://proxy/", Some(("me", ""))),
            ("me:a://b@proxy", "http://proxy/", Some(("me", "a://b"))),
            ("socks5://me:p%40%3A@h", "socks5://h/", Some(("me", "p@:"))),
            (
                "http://me:a@b/c#d@h:1",
                "http://h:1/",
                Some(("me", "a@b/c#d")),
            ),
        ] {
            let (url, login) = parse(text, "http").unwrap();
            let login = login.as_ref().map(|it| (&*it.name, &*it.password));
            assert_eq!((&*url.to_string(), login), (expected_url, expected_login));
        }
        for text in ["", "http://", "two words", "http://me:secret", "h:99999"] {
            assert!(parse(text, "http").is_none(), "{text}");
        }
    }
}
