//! A process that is killed and started again, with one log for all its runs.

use std::{
    cell::{Cell, RefCell},
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

/// Points `link` at `binary`. The daemons run through links, so that an upgrade can replace their binary.
pub fn link_binary(link: &Path, binary: &Path) {
    let draft = link.with_extension("new");
    symlink(fs::canonicalize(binary).unwrap(), &draft).unwrap();
    fs::rename(draft, link).unwrap();
}

/// Workers run at a low priority. In a real cluster they would not share a CPU with the servers.
pub fn nodemark(binary: &Path, arguments: &[&str]) -> Command {
    let niceness = if arguments[0] == "worker" { "15" } else { "0" };
    let mut command = Command::new("nice");
    command.args(["-n", niceness]).arg(binary);
    command.args(arguments).env_clear().kill_on_drop(true);
    command
}

pub struct Daemon {
    pub log: PathBuf,
    command: RefCell<Command>,
    /// `None` while it is meant to be down.
    child: RefCell<Option<Child>>,
    /// Where in the log the current run starts.
    log_start: Cell<usize>,
}

impl Daemon {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = File::options().create(true).append(true).open(&log);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(file.unwrap()).kill_on_drop(true);
        let daemon = Self {
            log,
            command: command.into(),
            child: RefCell::default(),
            log_start: Cell::default(),
        };
        daemon.start_again();
        daemon
    }

    pub fn start_again(&self) {
        let length = fs::metadata(&self.log).unwrap().len();
        self.log_start.set(length.try_into().unwrap());
        let child = self.command.borrow_mut().spawn().unwrap();
        self.child.replace(Some(child));
    }

    /// Returns when it has ended.
    pub async fn end(&self, signal: Signal) {
        let mut child = self.child.take().expect("it is meant to be up");
        if let Some(id) = child.id() {
            kill_process(Pid::from_raw(id.try_into().unwrap()).unwrap(), signal).unwrap();
        }
        child.wait().await.unwrap();
    }

    /// Its exit status, if it has ended by itself.
    pub fn exit(&self) -> Option<ExitStatus> {
        self.child.borrow_mut().as_mut()?.try_wait().unwrap()
    }

    /// Fails if it has ended by itself.
    pub fn assert_running(&self) {
        if let Some(status) = self.exit() {
            let log = fs::read_to_string(&self.log).unwrap();
            let (path, last) = (self.log.display(), log.lines().last().unwrap_or_default());
            panic!("a process has ended with {status}; {path} ends with: {last}");
        }
    }

    /// How often the current run has logged `text`.
    pub fn logged(&self, text: &str) -> usize {
        let log = fs::read(&self.log).unwrap();
        let run = String::from_utf8_lossy(&log[self.log_start.get()..]);
        run.matches(text).count()
    }
}
