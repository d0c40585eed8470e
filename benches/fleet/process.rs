//! Runs commands, and reads a process's CPU time and memory from `/proc`.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use tokio::process::Command;

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    /// User and system time of all its threads.
    pub fn cpu_seconds(self) -> Result<f64> {
        let ticks = self.stat(14)? + self.stat(15)?;
        Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
    }

    /// The process's peak resident memory, including file-backed pages.
    pub fn peak_mib(self) -> Result<f64> {
        self.status_mib("VmHWM:")
    }

    /// The resident memory that no file backs, and so no other process shares.
    pub fn anonymous_mib(self) -> Result<f64> {
        self.status_mib("RssAnon:")
    }

    fn status_mib(self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let kib = line.and_then(|line| line.split_whitespace().next());
        Ok(kib.context("the process has ended")?.parse::<f64>()? / 1024.0)
    }

    pub fn children(self) -> Result<Vec<Self>> {
        let all = fs::read_dir("/proc")?;
        let all = all.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_child = |other: &Self| other.stat(4).ok() == Some(self.0.into());
        Ok(all.map(Self).filter(is_child).collect())
    }

    /// A field of `/proc/PID/stat`, numbered as in proc(5). Field 2, the name, may contain spaces.
    fn stat(self, field: usize) -> Result<u64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0))?;
        let rest = stat.rsplit_once(") ").map(|(_, rest)| rest);
        let value = rest.and_then(|rest| rest.split(' ').nth(field - 3));
        Ok(value.context("cannot read a process's stat")?.parse()?)
    }
}

/// A command with an empty environment, so that it inherits no settings and no proxy. It is killed
/// when dropped.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().kill_on_drop(true);
    command
}

/// Runs `command`, and returns what it printed.
pub async fn output(command: &mut Command) -> Result<String> {
    let output = command.output().await;
    let output = output.with_context(|| format!("cannot run {:?}", command.as_std()))?;
    anyhow::ensure!(
        output.status.success(),
        "{:?} failed: {}",
        command.as_std(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
