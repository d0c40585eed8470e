//! What is measured: the binary that ships, and its baselines.

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::process::Command;

use crate::{ROOT, process};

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
    cargo.current_dir(Path::new(ROOT)).stderr(Stdio::inherit());
    let messages = process::output(&mut cargo).await?;
    let executable = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    (messages.lines().find_map(executable)).context("cargo has built no executable")
}
