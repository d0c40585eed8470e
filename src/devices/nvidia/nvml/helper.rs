//! The worker's end: a helper that is its child, or one in another pod.

use std::{
    env, io,
    os::{fd::OwnedFd, unix::net},
    path::Path,
    process::Stdio,
    time::Duration,
};

use tokio::{
    net::UnixStream,
    process::{Child, Command},
    sync::{OwnedSemaphorePermit, mpsc},
    task::JoinHandle,
    time::timeout,
};

use super::{
    HelperSource, Library, SUBCOMMAND,
    protocol::{HelperMessage, VERSION},
    wire,
};

/// The process that has NVML open is killed when this is dropped.
pub struct Helper {
    messages: mpsc::Receiver<HelperMessage>,
    task: JoinHandle<()>,
}

impl Helper {
    /// `permit` is held until a child is gone, which for one stuck in the driver may be never.
    pub fn start(source: &HelperSource, permit: OwnedSemaphorePermit) -> Self {
        let (sender, messages) = mpsc::channel(256);
        let source = source.clone();
        let task = tokio::spawn(async move {
            match source {
                HelperSource::Child(library) => supervise(&library, &sender).await,
                HelperSource::Socket(socket) => tokio::select! {
                    reason = call(&socket, &sender) => fail(&sender, reason).await,
                    () = sender.closed() => {}
                },
            }
            drop(permit);
        });
        Self { messages, task }
    }

    /// Cancel-safe. The last message is always `Failed`.
    pub async fn next(&mut self) -> Option<HelperMessage> {
        self.messages.recv().await
    }

    /// Kills the child. The returned task ends once that process is gone.
    pub(super) fn kill(self) -> JoinHandle<()> {
        self.task
    }
}

async fn fail(sender: &mpsc::Sender<HelperMessage>, reason: String) {
    let _ = sender.send(HelperMessage::Failed(reason)).await;
}

/// Relays the messages of the helper that listens on `socket`, and returns why the connection
/// ended.
async fn call(socket: &Path, sender: &mpsc::Sender<HelperMessage>) -> String {
    let connect = async {
        let mut stream = UnixStream::connect(socket).await?;
        wire::write(&mut stream, &HelperMessage::Hello { version: VERSION }).await?;
        io::Result::Ok(stream)
    };
    let socket = socket.display();
    match connect.await {
        Err(error) => format!("cannot reach `nodemark {SUBCOMMAND}` at {socket}: {error}"),
        Ok(stream) => match wire::relay(stream, sender).await {
            Ok(()) => format!("the helper at {socket} hung up"),
            Err(error) => format!("cannot understand the helper at {socket}: {error}"),
        },
    }
}

fn spawn(library: &Library) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    // This names the running program even if its file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("nodemark").arg(SUBCOMMAND);
    for (flag, path) in [
        ("--host-root", Some(library.host_root.as_path())),
        ("--nvml-library", library.nvml_library.as_deref()),
        ("--driver-root", library.driver_root.as_deref()),
        (
            "--host-driver-root",
            library.host_driver_root.as_ref().map(Path::new),
        ),
    ] {
        if let Some(path) = path.filter(|it| !it.as_os_str().is_empty()) {
            command.arg(flag).arg(path);
        }
    }
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"NODEMARK_") {
            command.env_remove(name);
        }
    }
    // A helper that cannot be killed must not hold the pipe of whoever reads our output.
    let child = command
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    Ok((child, UnixStream::from_std(ours)?))
}

async fn supervise(library: &Library, sender: &mpsc::Sender<HelperMessage>) {
    let (mut child, socket) = match spawn(library) {
        Ok(spawned) => spawned,
        Err(error) => return fail(sender, format!("cannot start the helper: {error}")).await,
    };
    let ended = tokio::select! {
        ended = wire::relay(socket, sender) => ended,
        () = sender.closed() => Ok(()),
    };
    let _ = child.start_kill();
    let reason = match (ended, timeout(Duration::from_secs(1), child.wait()).await) {
        (Err(error), _) => format!("cannot understand the helper: {error}"),
        (Ok(()), Ok(Ok(status))) => format!("the helper ended with {status}"),
        (Ok(()), _) => "the helper ended".to_owned(),
    };
    fail(sender, reason).await;
    let _ = child.wait().await;
}
