//! The Helm chart and its tools. `tests/kubelet` includes this file too.

use std::{env, sync::LazyLock};

use serde_json::{Value, json};
use tokio::process::Command;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/nodemark");

static PATH: LazyLock<String> = LazyLock::new(|| {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/tools");
    let found = std::process::Command::new(script).arg("--chart").output();
    let found = found.unwrap();
    assert!(found.status.success(), "{found:?}");
    let folders = String::from_utf8(found.stdout).unwrap();
    format!("{}:{}", folders.trim_end(), env::var("PATH").unwrap())
});

/// A command that runs `name`, with `helm` and `promtool` on its `PATH`.
pub fn tool(name: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", &*PATH).args(arguments);
    command
}

/// The chart's FPGA webhook, pointed at a master that runs outside a pod and listens on this port.
pub async fn fpga_webhook(port: u16) -> Value {
    let mut helm = tool("helm", &["template", CHART, "--kube-version=1.34.0"]);
    helm.args([
        "--set=fpga.webhook.enabled=true",
        "--show-only=templates/fpga-webhook.yaml",
    ]);
    let output = helm.output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut object: Value = serde_saphyr::from_slice(&output.stdout).unwrap();
    let client = &mut object["webhooks"][0]["clientConfig"];
    let path = client["service"]["path"].as_str().unwrap();
    *client = json!({"url": format!("https://127.0.0.1:{port}{path}")});
    object
}
