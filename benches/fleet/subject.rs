//! What is measured: the binary that ships, and its baselines.

use std::{env, fmt, path::PathBuf, process::Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::process::Command;

use crate::ROOT;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Subject {
    Current,
    /// A build of an earlier commit.
    Old,
    /// A client that only sends or reads what a master must.
    Bare,
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Current => "current",
            Self::Old => "old",
            Self::Bare => "bare",
        })
    }
}

/// Builds the binary that ships. The one that `cargo bench` builds has the features that the tests
/// turn on in dependencies.
pub async fn build_release() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--locked", "--bin", "nodemark"]);
    cargo.arg("--message-format=json-render-diagnostics");
    // `cargo bench` sets these for this process. With them, `ring` and all that uses it would be rebuilt.
    for (name, _) in env::vars_os() {
        let prefixes = ["CARGO_MANIFEST_", "CARGO_PKG_", "OUT_DIR"];
        if prefixes
            .iter()
            .any(|it| name.to_string_lossy().starts_with(it))
        {
            cargo.env_remove(name);
        }
    }
    // `Command::output` would hide the progress of the build, which takes minutes.
    let build = cargo.current_dir(ROOT).stdout(Stdio::piped()).spawn()?;
    let output = build.wait_with_output().await?;
    ensure!(output.status.success(), "the release build failed");
    let messages = String::from_utf8(output.stdout)?;
    let executable = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    (messages.lines().find_map(executable)).context("cargo has built no executable")
}
