//! Finds out whether the container runtime ignores CDI devices. If it does, a pod with a claim
//! starts without its GPU, and nothing reports an error.

use std::{path::Path, time::Duration};

use serde::Deserialize;
use tokio::time::timeout;

use super::wire::cri::{
    StatusRequest, VersionRequest, runtime_service_client::RuntimeServiceClient,
};
use crate::{devices::sockets::SocketDir, files::root::Root, text::showable};

/// Each runtime's folder and socket. A host may have Docker's containerd beside the kubelet's
/// runtime, so that comes last.
const SOCKETS: [(&str, &str); 4] = [
    ("/run/crio", "crio.sock"),
    ("/run/k3s/containerd", "containerd.sock"),
    ("/run/k0s", "containerd.sock"),
    ("/run/containerd", "containerd.sock"),
];
const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct ContainerdConfig {
    /// Only containerd has this key.
    #[serde(rename = "containerd")]
    _runtimes: serde::de::IgnoredAny,
    #[serde(rename = "enableCDI")]
    enable_cdi: Option<bool>,
}

/// `None` if CDI is on, or if that cannot be told.
pub async fn why_cdi_is_off(host_root: &Path) -> Option<String> {
    let ask = async {
        let host = Root(host_root.to_owned());
        let (folder, name) = SOCKETS
            .into_iter()
            .find(|(folder, name)| host.has(&format!("{folder}/{name}")))?;
        let channel = SocketDir(host.locate(folder)).channel(name).await.ok()?;
        let mut client = RuntimeServiceClient::new(channel);
        let version = client.version(VersionRequest {}).await.ok()?.into_inner();
        let status = client
            .status(StatusRequest { verbose: true })
            .await
            .ok()?
            .into_inner();
        judge(&version.runtime_version, status.info.get("config")?)
    };
    timeout(DEADLINE, ask).await.ok().flatten()
}

fn judge(version: &str, config: &str) -> Option<String> {
    let advice = match serde_json::from_str::<ContainerdConfig>(config)
        .ok()?
        .enable_cdi
    {
        Some(false) => "set enable_cdi = true in its config",
        None if version.trim_start_matches('v').starts_with("1.") => "upgrade it to 1.7 or later",
        Some(true) | None => return None,
    };
    Some(format!(
        "containerd {} has CDI off, so a pod would start without its GPU; {advice}",
        showable(version, 64)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_containerd_that_is_known_to_lack_cdi_is_named() {
        for (version, config, advice) in [
            (
                "1.7.24",
                r#"{"containerd":{},"enableCDI":false}"#,
                Some("enable_cdi"),
            ),
            ("v1.6.20", r#"{"containerd":{}}"#, Some("upgrade")),
            ("1.7.24", r#"{"containerd":{},"enableCDI":true}"#, None),
            ("v2.3.0", r#"{"containerd":{}}"#, None),
            ("1.34.1", r#"{"sandboxImage":"of CRI-O"}"#, None),
        ] {
            let cause = judge(version, config);
            assert_eq!(cause.is_some(), advice.is_some(), "{version} {config}");
            assert!(
                cause
                    .unwrap_or_default()
                    .contains(advice.unwrap_or_default())
            );
        }
    }
}
