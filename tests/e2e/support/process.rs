//! Runs the binary.

use std::{path::Path, process::Stdio, time::Duration};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, getrlimit, kill_process, prlimit,
    setrlimit, waitid,
};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use super::until;

pub const BINARY: &str = env!("CARGO_BIN_EXE_nodemark");

/// A command that runs the binary with an empty environment, so that the variables of whoever runs
/// the tests have no effect.
pub fn nodemark(arguments: &[&str]) -> Command {
    nodemark_at(BINARY.as_ref(), arguments)
}

/// Like [`nodemark`], but runs another build.
pub fn nodemark_at(binary: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(binary);
    command
        .args(arguments)
        .env_clear()
        .stdin(Stdio::null())
        .kill_on_drop(true);
    command
}

/// The result of a finished command. `code` is -1 if a signal ended it.
#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` to its end.
pub async fn run(command: &mut Command) -> Output {
    let output = tokio::time::timeout(Duration::from_secs(90), command.output()).await;
    let output = output
        .expect("the command ends")
        .expect("the command starts");
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output {
        code: output.status.code().unwrap_or(-1),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

impl Output {
    /// Asserts that the command succeeded, and returns its stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Asserts that the command exited with `code`, and that the last line of its stderr contains
    /// all of `expected_text`.
    #[track_caller]
    pub fn fails(&self, code: i32, expected_text: &[&str]) {
        let last = self.stderr.lines().last().unwrap_or_default();
        assert!(
            self.code == code && expected_text.iter().all(|text| last.contains(text)),
            "expected {expected_text:?}: {self:?}"
        );
    }
}

/// A master or a worker. It is killed when dropped, and its log is shown if the test has failed.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        Self {
            child: command.stderr(log.reopen().unwrap()).spawn().unwrap(),
            log,
        }
    }

    /// Raises the test process's limit on open files, so that it can hold thousands of connections.
    pub fn allow_many_files() {
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).unwrap();
    }

    /// Limits the process to `headroom` bytes more memory than it has now, so that it aborts if it
    /// needs more. The limit is relative because thread stacks count, and the number of threads
    /// depends on the machine.
    pub fn cap_memory(&self, headroom: u64) {
        let cap = Some(self.status_bytes("VmData:") + headroom);
        let limit = Rlimit {
            current: cap,
            maximum: cap,
        };
        prlimit(Some(self.pid()), Resource::Data, limit).unwrap();
    }

    /// The most memory that the process has had resident, in bytes.
    pub fn peak_memory(&self) -> u64 {
        self.status_bytes("VmHWM:")
    }

    fn status_bytes(&self, field: &str) -> u64 {
        let status = format!("/proc/{}/status", self.child.id().unwrap());
        let status = std::fs::read_to_string(status).unwrap();
        let mut fields = status.split_whitespace().skip_while(|&it| it != field);
        fields.nth(1).unwrap().parse::<u64>().unwrap() << 10
    }

    /// The CPU time that the process has spent in user mode, in hundredths of a second.
    pub fn cpu_ticks(&self) -> u64 {
        let stat = format!("/proc/{}/stat", self.child.id().unwrap());
        let stat = std::fs::read_to_string(stat).unwrap();
        stat.split(' ').nth(13).unwrap().parse().unwrap()
    }

    pub fn log(&self) -> String {
        whole_lines(self.log.path())
    }

    pub async fn until_logged(&self, text: &str) {
        let ended = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        until(&format!("the log says {text:?}"), async || {
            let running = matches!(waitid(WaitId::Pid(self.pid()), ended), Ok(None));
            let logged = self.log().contains(text);
            assert!(
                logged || running,
                "the process ended without logging {text:?}"
            );
            logged
        })
        .await;
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap().try_into().unwrap()).unwrap()
    }

    /// The port on which the process listens for `flag`, read from its log, which must be JSON.
    pub async fn port(&self, flag: &str) -> u16 {
        self.until_logged(&format!(r#""flag":"{flag}""#)).await;
        let log = self.log();
        let mut lines = log
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        let line = lines.find(|line| line["flag"] == flag).unwrap();
        line["address"]
            .as_str()
            .unwrap()
            .rsplit(':')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        until("the process has ended", async || !self.is_running()).await;
        self.child.wait().await.unwrap().code()
    }

    /// Sends SIGKILL, and waits for the process to end.
    pub async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- log of a nodemark process\n{}", self.log());
        }
    }
}

/// Reads a file that is being appended to, without its last line if that is incomplete.
pub fn whole_lines(path: &Path) -> String {
    let mut text = String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned();
    text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
    text
}
