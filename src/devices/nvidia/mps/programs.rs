//! Runs NVIDIA's MPS programs, which are found on `PATH`.

use std::{
    io::{self, Write},
    process::Stdio,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::unix::pipe,
    process::{Child, Command},
    time::timeout,
};
use tracing::{Instrument, debug, info};

use super::{DaemonError, spec::DaemonSpec};
use crate::text::{escape, shorten};

const CONTROL: &str = "nvidia-cuda-mps-control";
const SMI: &str = "nvidia-smi";
const PROBE: &str = "get_default_active_thread_percentage";
const CONTROL_DEADLINE: Duration = Duration::from_secs(5);
/// Without persistence mode it first has to wake the GPUs.
const SMI_DEADLINE: Duration = Duration::from_secs(30);
/// How long clients have to finish when their daemon is to end. A pod has 30 s in all.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer lines of the daemon's are logged in pieces.
const MAX_LINE_BYTES: u64 = 4096;

/// A control daemon. Dropping it kills it and its servers, which would otherwise keep the GPUs.
pub struct Daemon {
    child: Child,
    group: Option<Pid>,
}

impl Daemon {
    pub fn start(spec: &DaemonSpec) -> Result<Self, DaemonError> {
        let start = || {
            let (output, writer) = io::pipe()?;
            let output = pipe::Receiver::from_owned_fd(output.into())?;
            // In the foreground it stays our child, and its end is known at once.
            let child = control(spec)
                .arg("-f")
                .env(
                    "CUDA_VISIBLE_DEVICES",
                    spec.uuids().collect::<Vec<_>>().join(","),
                )
                .stdin(Stdio::null())
                .stdout(writer.try_clone()?)
                .stderr(writer)
                .process_group(0)
                .spawn()?;
            tokio::spawn(relay(output).in_current_span());
            let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
            Ok(Self { child, group })
        };
        start().map_err(|cause| DaemonError::Run(CONTROL, cause))
    }

    pub async fn ended(&mut self) -> DaemonError {
        match self.child.wait().await {
            Ok(status) => DaemonError::Ended(status),
            Err(cause) => DaemonError::Run(CONTROL, cause),
        }
    }

    pub async fn quit(mut self, spec: &DaemonSpec) {
        let (command, deadline) = (
            format!("quit -t {}", DRAIN_TIMEOUT.as_secs()),
            DRAIN_TIMEOUT + CONTROL_DEADLINE,
        );
        let quit = async {
            if run(CONTROL, &mut control(spec), &command, deadline)
                .await
                .is_ok()
            {
                self.ended().await;
            }
        };
        let _ = timeout(deadline, quit).await;
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Some(group) = self.group {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

pub async fn send_command(spec: &DaemonSpec, command: &str) -> Result<(), DaemonError> {
    run(CONTROL, &mut control(spec), command, CONTROL_DEADLINE).await
}

/// Checks that a daemon answers on the pipes of `spec`.
pub async fn probe(spec: &DaemonSpec) -> Result<(), DaemonError> {
    send_command(spec, PROBE).await
}

#[derive(Clone, Copy)]
pub enum ComputeMode {
    Default,
    /// Only one process, the MPS server, may use the GPU.
    ExclusiveProcess,
}

pub async fn set_compute_mode(uuid: &str, mode: ComputeMode) -> Result<(), DaemonError> {
    let mode = match mode {
        ComputeMode::Default => "DEFAULT",
        ComputeMode::ExclusiveProcess => "EXCLUSIVE_PROCESS",
    };
    let mut command = Command::new(SMI);
    run(
        SMI,
        command.args(["-i", uuid, "-c", mode]),
        "",
        SMI_DEADLINE,
    )
    .await
}

fn control(spec: &DaemonSpec) -> Command {
    let mut command = Command::new(CONTROL);
    command
        .env("CUDA_MPS_PIPE_DIRECTORY", spec.folders.pipe())
        .env("CUDA_MPS_LOG_DIRECTORY", spec.folders.log());
    command
}

async fn run(
    program: &'static str,
    command: &mut Command,
    line: &str,
    deadline: Duration,
) -> Result<(), DaemonError> {
    let output = async {
        let (input, mut writer) = io::pipe()?;
        writeln!(writer, "{line}")?;
        drop(writer);
        command.stdin(input).kill_on_drop(true).output().await
    };
    let output = timeout(deadline, output).await;
    let output = output.map_err(|_| DaemonError::Overdue(program, deadline))?;
    let output = output.map_err(|cause| DaemonError::Run(program, cause))?;
    if output.status.success() {
        return Ok(());
    }
    let text = [output.stdout, output.stderr].concat();
    let text = escape(&shorten(String::from_utf8_lossy(&text).trim(), 500));
    Err(DaemonError::Refused(program, output.status, text))
}

/// Passes on what the daemon and its servers log, apart from what each probe makes it say.
async fn relay(output: pipe::Receiver) {
    let (mut output, mut bytes) = (BufReader::new(output), Vec::new());
    while let Ok(1..) = (&mut output)
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut bytes)
        .await
    {
        let line = String::from_utf8_lossy(&bytes);
        let words = line
            .split_once("] ")
            .map_or(&*line, |(_, words)| words)
            .trim();
        let routine = ["Accepting connection...", "NEW UI", "UI closed"];
        if routine.contains(&words) || words.ends_with(PROBE) || words.parse::<f32>().is_ok() {
            debug!("{}", escape(line.trim()));
        } else {
            info!("{}", escape(line.trim()));
        }
        bytes.clear();
    }
}
