//! The topology manager's policy and scope, from the kubelet's config.
//!
//! They are read apart from the scans, so that a slow answer delays no scan.

use std::{
    net::{Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use http::{Request, Uri, uri::Scheme};
use http_body_util::{BodyExt, Limited};
use serde::Deserialize;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use crate::{
    api::{
        dial::{self, Token},
        topology::{POLICY, SCOPE},
    },
    features::{Attributes, names},
    files::{
        blocking::{BlockingTask, DEADLINE},
        channel::send_if_changed,
        yaml,
    },
    queue::{Backoff, Retries},
    text,
};

const MAX_BYTES: usize = 1 << 20;
const REFRESH: Duration = Duration::from_mins(1);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), REFRESH, 0.2);

/// Where the kubelet's config is, if not in its folder.
#[derive(Debug, clap::Args)]
#[expect(clippy::struct_field_names, reason = "they are the names of flags")]
#[expect(clippy::doc_markdown, reason = "this is help text")]
pub struct KubeletConfigFlags {
    /// Where to read the topology manager's policy and scope: https://HOST:10250/configz, or file:///PATH [default: config.yaml in --kubelet-dir]
    #[arg(long, value_name = "URI")]
    kubelet_config_uri: Option<KubeletConfigUri>,
    /// The token for an https URI; it needs `get` on nodes/configz
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    )]
    kubelet_token_file: PathBuf,
    /// The CA of the certificate at an https URI
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"
    )]
    kubelet_ca_file: PathBuf,
    /// Do not verify the certificate at an https URI
    #[arg(long)]
    kubelet_insecure_tls: bool,
}

#[derive(Clone, Debug)]
enum KubeletConfigUri {
    File(PathBuf),
    Https { server: Uri, path: String },
}

impl FromStr for KubeletConfigUri {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) = text.strip_prefix("file://").filter(|it| !it.is_empty()) {
            return Ok(Self::File(path.into()));
        }
        let bracketed = bracket_ipv6_host(text);
        let text = bracketed.as_deref().unwrap_or(text);
        let https = text.parse::<Uri>().ok().and_then(|uri| {
            let server = format!("https://{}", uri.authority()?).parse().ok()?;
            let path = uri.path_and_query()?.to_string();
            (uri.scheme() == Some(&Scheme::HTTPS)).then_some(Self::Https { server, path })
        });
        https.ok_or("write https://HOST:10250/configz, or file:///PATH")
    }
}

/// Puts brackets around the host of `https://ADDRESS:PORT/PATH`, if that is a bare IPv6 address.
/// Kubernetes expands `$(NODE_IP)` to one, and a manifest must serve both address families.
fn bracket_ipv6_host(uri: &str) -> Option<String> {
    let (authority, path) = uri.strip_prefix("https://")?.split_once('/')?;
    let (host, port) = authority.rsplit_once(':')?;
    let address = SocketAddr::from((host.parse::<Ipv6Addr>().ok()?, port.parse().ok()?));
    Some(format!("https://{address}/{path}"))
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ManagerPolicy {
    /// The last that could be read; empty if none could.
    pub attributes: Attributes,
    pub warning: Option<String>,
}

/// A handle on the task that reads the policy.
pub struct PolicyWatch {
    /// `None` until the first try is over.
    pub newest: watch::Receiver<Option<ManagerPolicy>>,
    again: Arc<Notify>,
    is_file: bool,
}

impl PolicyWatch {
    /// Asks for another read. A file is always read again, since that is cheap. A URI is read again
    /// only if the kubelet has restarted, since a running kubelet's answer does not change.
    pub fn refresh(&self, kubelet_restarted: bool) {
        if self.is_file || kubelet_restarted {
            self.again.notify_one();
        }
    }
}

/// Keeps reading the policy until the result is dropped. `default_file` is used if no URI is given,
/// or until the URI has answered once.
pub fn follow(flags: KubeletConfigFlags, default_file: PathBuf) -> PolicyWatch {
    let (sender, newest) = watch::channel(None);
    let again = Arc::new(Notify::new());
    let policies = PolicyWatch {
        newest,
        again: again.clone(),
        is_file: !matches!(
            flags.kubelet_config_uri,
            Some(KubeletConfigUri::Https { .. })
        ),
    };
    tokio::spawn(async move {
        let mut tasks = [BlockingTask::default(), BlockingTask::default()];
        let (mut last_good, mut retries) = (None, Retries::new(RETRY));
        while !sender.is_closed() {
            let [for_uri, for_default] = &mut tasks;
            let read = match &flags.kubelet_config_uri {
                Some(KubeletConfigUri::Https { server, path }) => flags.fetch(server, path).await,
                Some(KubeletConfigUri::File(path)) => read_file(for_uri, path).await,
                None => read_file(for_default, &default_file).await,
            };
            last_good = read.clone().ok().or(last_good);
            let mut attributes = last_good.clone();
            if attributes.is_none() && flags.kubelet_config_uri.is_some() {
                attributes = read_file(for_default, &default_file).await.ok();
            }
            let pause = if read.is_ok() {
                retries.reset();
                REFRESH
            } else {
                retries.next_delay()
            };
            let effect = match (&last_good, &attributes) {
                (Some(_), _) => "the last policy and scope that were read stand",
                (None, Some(_)) => "policy and scope come from config.yaml",
                (None, None) => "policy and scope are left out",
            };
            let policy = Some(ManagerPolicy {
                attributes: attributes.unwrap_or_default(),
                warning: (read.err())
                    .map(|cause| format!("{effect}; check --kubelet-config-uri: {cause}")),
            });
            send_if_changed(&sender, policy);
            let _ = timeout(pause, again.notified()).await;
        }
    });
    policies
}

/// The error is a line for admins.
type PolicyResult = Result<Attributes, String>;

async fn read_file(task: &mut BlockingTask<PolicyResult>, path: &Path) -> PolicyResult {
    let (name, path) = (path.display().to_string(), path.to_owned());
    let read = task.run(move || {
        let bytes = yaml::read_bytes(&path, MAX_BYTES).map_err(|error| error.to_string())?;
        parse(&path.to_string_lossy(), &bytes)
    });
    read.await.map_err(|error| format!("{name}: {error}"))?
}

impl KubeletConfigFlags {
    async fn fetch(&self, server: &Uri, path: &str) -> PolicyResult {
        let mut config = kube::Config::new(server.clone());
        config.default_retry = false;
        config.root_cert = Some(Vec::new());
        config.root_cert_file = Some(self.kubelet_ca_file.clone());
        config.accept_invalid_certs = self.kubelet_insecure_tls;
        let get = async {
            let token = Token::new(&dial::read(&self.kubelet_token_file).await?)?;
            config.auth_info.token = Some(token.text().into());
            let request = Request::get(path).header("user-agent", dial::USER_AGENT);
            let request = request.body(Vec::new().into())?;
            let (head, body) = (kube::Client::try_from(config)?.send(request).await?).into_parts();
            if !head.status.is_success() {
                return Err(format!("the answer is {}", head.status).into());
            }
            Ok::<_, tower::BoxError>(Limited::new(body, MAX_BYTES).collect().await?.to_bytes())
        };
        let name = format!("{}{path}", server.to_string().trim_end_matches('/'));
        match timeout(DEADLINE, get).await {
            Ok(Ok(body)) => parse(&name, &body),
            Ok(Err(error)) => Err(format!("{name}: {}", text::causes(&*error))),
            Err(_) => Err(format!("{name}: no answer within {DEADLINE:?}")),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct KubeletConfig {
    kind: String,
    topology_manager_policy: String,
    topology_manager_scope: String,
    /// `/configz` wraps the config in this.
    kubeletconfig: Option<Box<KubeletConfig>>,
}

pub fn parse(name: &str, bytes: &[u8]) -> PolicyResult {
    let documents = yaml::parse(name, bytes).map_err(|error| error.to_string())?;
    let decoded = documents
        .first()
        .map(yaml::Document::decode::<KubeletConfig>);
    let decoded = decoded.transpose().map_err(|error| error.to_string())?;
    let config = decoded.map(|it| it.value).unwrap_or_default();
    let is_config =
        config.kind == "KubeletConfiguration" || !config.topology_manager_policy.is_empty();
    let config = match config.kubeletconfig {
        Some(wrapped) => *wrapped,
        None if is_config => config,
        None => return Err(format!("{name}: this is not a KubeletConfiguration")),
    };
    let settings = [
        (POLICY, config.topology_manager_policy, "none"),
        (SCOPE, config.topology_manager_scope, "container"),
    ];
    let setting = |(key, value, default): (&str, String, &str)| {
        names::check_value(&value).map_err(|error| format!("{name}: {key}: {error}"))?;
        let value = if value.is_empty() { default } else { &value };
        Ok((key.into(), value.into()))
    };
    settings.into_iter().map(setting).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_address_of_either_family_makes_a_uri() {
        let server = |authority: &str| match format!("https://{authority}/configz").parse() {
            Ok(KubeletConfigUri::Https { server, .. }) => Some(server.authority()?.to_string()),
            _ => None,
        };
        for (authority, expected) in [
            ("10.0.0.1:10250", Some("10.0.0.1:10250")),
            ("[fd00::1]:10250", Some("[fd00::1]:10250")),
            ("fd00::1:10250", Some("[fd00::1]:10250")),
            ("fd00::1:443", Some("[fd00::1]:443")),
            ("fd00:::10250", Some("[fd00::]:10250")),
            ("1:2:3:4:5:6:7:8:10250", Some("[1:2:3:4:5:6:7:8]:10250")),
            ("fd00::1:99999", None),
            ("fd00::g:10250", None),
        ] {
            assert_eq!(server(authority).as_deref(), expected, "{authority}");
        }
    }
}
