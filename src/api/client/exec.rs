//! Runs a kubeconfig's exec plugin, which prints a credential.
//!
//! No error quotes the plugin's arguments, variables or output, since each may hold a secret.

use std::{
    io::{self, IsTerminal as _},
    process::Stdio,
};

use anyhow::{Context as _, anyhow, ensure};
use jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;
use tokio::{io::AsyncReadExt as _, process::Command};

use super::kubeconfig::non_empty;

const MAX_OUTPUT_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecCredentialStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExecCredentialStatus {
    pub token: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    pub expiration_timestamp: Option<Timestamp>,
}

/// Runs the plugin to its end. It shares our standard error, on which it may prompt the user.
pub async fn run(plugin: &ExecConfig) -> anyhow::Result<ExecCredentialStatus> {
    let mut child = command(plugin)?.spawn().map_err(|error| {
        let hint = non_empty(plugin.install_hint.as_deref());
        let words = hint.map(|hint| hint.split_whitespace().collect::<Vec<_>>());
        let hint = words.map_or_else(String::new, |words| format!("; {}", words.join(" ")));
        anyhow!("it cannot be run: {error}{hint}")
    })?;
    let stdout = child.stdout.take().context("it has no output")?;
    let mut output = Vec::new();
    (stdout
        .take(MAX_OUTPUT_BYTES as u64 + 1)
        .read_to_end(&mut output))
    .await?;
    ensure!(output.len() <= MAX_OUTPUT_BYTES, "it printed over 1 MiB");
    let status = child.wait().await?;
    ensure!(status.success(), "it failed with {status}");
    // kubectl takes YAML as well as JSON.
    let printed: Option<ExecCredential> = serde_saphyr::from_slice(&output).ok();
    let printed = printed.context("what it printed is not an ExecCredential with a status")?;
    Ok(printed.status)
}

fn command(plugin: &ExecConfig) -> anyhow::Result<Command> {
    let program = non_empty(plugin.command.as_deref()).context("it has no command")?;
    let mode = plugin.interactive_mode.as_ref();
    let is_interactive = mode != Some(&ExecInteractiveMode::Never) && io::stdin().is_terminal();
    ensure!(
        is_interactive || mode != Some(&ExecInteractiveMode::Always),
        "its interactiveMode is Always, but standard input is not a terminal"
    );
    let mut spec = json!({"interactive": is_interactive});
    if let Some(cluster) = &plugin.cluster {
        spec["cluster"] = serde_json::to_value(cluster)?;
    }
    let info = json!({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec});
    let variables = (plugin.env.iter().flatten())
        .filter_map(|it| Some((it.get("name")?, it.get("value").map_or("", String::as_str))));
    // Standard input that is no terminal may hold the command's own input, such as rules to plan.
    let stdin = if is_interactive {
        Stdio::inherit()
    } else {
        Stdio::null()
    };
    let mut command = Command::new(program);
    command
        .args(plugin.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(stdin)
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    Ok(command)
}
