//! The helper as a pod of its own. This process never loads NVML: each connection gets a child that
//! does, so a call that hangs costs that child, and the worker gets another by calling again.

use std::{
    fs::{self, DirBuilder, Permissions},
    future, io,
    os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncBufRead, AsyncWrite, BufReader},
    net::{UnixListener, UnixStream},
    sync::{Semaphore, watch},
    task::{JoinHandle, JoinSet},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    Helper, HelperFlags, HelperSource, Library,
    protocol::{HelperMessage, VERSION},
    wire,
};
use crate::{
    devices::nvidia::operator::{self, Readiness},
    files::root::check_host_root,
    ops,
    text::escape,
};

/// The most child processes. A worker needs at most two, and two workers overlap in a rollout.
const MAX_CHILDREN: usize = 8;
/// The most open connections, counting those that are about to be refused. Further ones wait in the
/// kernel.
const MAX_CONNECTIONS: usize = 4 * MAX_CHILDREN;
/// The process exits when this many children cannot be killed. Until then it goes on serving the
/// GPUs that answer.
const MAX_STUCK: usize = 4;
const HELLO_DEADLINE: Duration = Duration::from_secs(5);
const KILL_DEADLINE: Duration = Duration::from_secs(10);

struct HelperServer {
    flags: HelperFlags,
    readiness: Option<watch::Receiver<Readiness>>,
    children: Arc<Semaphore>,
    stop: CancellationToken,
}

/// How a connection ended.
struct ClosedConnection {
    reason: String,
    /// Its child, if that was killed and is still there.
    stuck: Option<JoinHandle<()>>,
}

/// Serves until `stop`, and returns when no child is left.
pub async fn listen(flags: HelperFlags, socket: &Path, stop: CancellationToken) -> io::Result<()> {
    check_host_root(&flags.library.host_root).map_err(io::Error::other)?;
    let shown = escape(&socket.to_string_lossy());
    let listener = bind(socket)
        .map_err(|error| io::Error::other(format!("cannot listen on {shown}: {error}")))?;
    info!(version = ops::VERSION, socket = shown, "listening");
    let server = Arc::new(HelperServer {
        readiness: (flags.gpu_operator).then(|| operator::follow(flags.library.host_root.clone())),
        flags,
        children: Arc::new(Semaphore::new(MAX_CHILDREN)),
        stop: stop.clone(),
    });
    let (mut connections, mut closed) = (JoinSet::new(), ClosedConnections::default());
    loop {
        tokio::select! {
            () = stop.cancelled() => break,
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(connections.spawn(server.clone().supervise(stream))),
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_secs(1)).await;
                }
            },
            Some(ended) = connections.join_next() => closed.record(ended?)?,
        }
    }
    drop(listener);
    connections.join_all().await;
    Ok(())
}

/// The socket is renamed into place, which atomically replaces that of any other helper. So it is
/// never removed: by then it may be another helper's.
fn bind(socket: &Path) -> io::Result<UnixListener> {
    if (socket.symlink_metadata()).is_ok_and(|there| !there.file_type().is_socket()) {
        return Err(io::Error::other("something other than a socket is there"));
    }
    let temporary = socket.with_file_name(format!(".{:06x}", fastrand::u32(..1 << 24)));
    if let Some(folder) = socket.parent() {
        (DirBuilder::new().recursive(true).mode(0o750)).create(folder)?;
    }
    let listener = UnixListener::bind(&temporary)?;
    fs::set_permissions(&temporary, Permissions::from_mode(0o660))
        .and_then(|()| fs::rename(&temporary, socket))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))?;
    Ok(listener)
}

#[derive(Default)]
struct ClosedConnections {
    last_reason: String,
    stuck: Vec<JoinHandle<()>>,
}

impl ClosedConnections {
    /// An error ends the process, so that the kubelet starts it again and someone sees that.
    fn record(&mut self, closed: ClosedConnection) -> io::Result<()> {
        // A worker calls every few seconds for as long as the driver is away.
        if closed.reason != self.last_reason {
            info!(reason = escape(&closed.reason), "a connection has ended");
            self.last_reason = closed.reason;
        }
        self.stuck.extend(closed.stuck);
        self.stuck.retain(|child| !child.is_finished());
        if self.stuck.len() < MAX_STUCK {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "{MAX_STUCK} processes are stuck in the driver and cannot be killed; reboot the node"
        )))
    }
}

impl HelperServer {
    async fn supervise(self: Arc<Self>, stream: UnixStream) -> ClosedConnection {
        let (reader, mut writer) = stream.into_split();
        let (mut reader, mut helper) = (BufReader::new(reader), None);
        let serve = self.serve(&mut reader, &mut writer, &mut helper);
        let reason = match self.stop.run_until_cancelled(serve).await {
            None => "the helper's pod is ending".to_owned(),
            Some(Ok(reason)) => reason,
            Some(Err(error)) => error.to_string(),
        };
        let mut child = helper.map(Helper::kill);
        let last_message = HelperMessage::Failed(reason.clone());
        let _ = timeout(HELLO_DEADLINE, wire::write(&mut writer, &last_message)).await;
        drop((reader, writer));
        if let Some(exit) = &mut child {
            let _ = timeout(KILL_DEADLINE, exit).await;
        }
        let stuck = child.filter(|child| !child.is_finished());
        ClosedConnection { reason, stuck }
    }

    /// Serves one connection, and returns why it ended. The child process is left in `helper`, for
    /// the caller to kill.
    async fn serve(
        &self,
        reader: &mut (impl AsyncBufRead + Unpin),
        writer: &mut (impl AsyncWrite + Unpin),
        helper: &mut Option<Helper>,
    ) -> io::Result<String> {
        // Every worker speaks version 1, which is all that this release has to offer.
        let Ok(Ok(Some(HelperMessage::Hello { .. }))) =
            timeout(HELLO_DEADLINE, wire::read(reader)).await
        else {
            return Ok("the caller did not send a worker's hello".into());
        };
        wire::write(writer, &HelperMessage::Hello { version: VERSION }).await?;
        let (library, outdated) = match self.library() {
            Ok(found) => found,
            Err(reason) => return Ok(reason),
        };
        let Ok(permit) = self.children.clone().try_acquire_owned() else {
            return Ok(format!("the helper runs {MAX_CHILDREN} processes already"));
        };
        let helper = helper.insert(Helper::start(&HelperSource::Child(library), permit));
        let mut sink = tokio::io::sink();
        tokio::select! {
            reason = forward_messages(helper, writer) => reason,
            _ = tokio::io::copy(reader, &mut sink) => Ok("the worker hung up".into()),
            () = outdated => Ok("the GPU Operator's driver has changed".into()),
        }
    }

    /// The library to load, and a future that ends when the operator names another.
    fn library(&self) -> Result<(Library, impl Future<Output = ()>), String> {
        let mut library = self.flags.library.clone();
        let mut followed = None;
        if let Some(readiness) = self.readiness.clone() {
            let roots = readiness.borrow().driver.clone()?;
            (library.driver_root, library.host_driver_root) = (None, Some(roots.driver.clone()));
            followed = Some((readiness, Ok(roots)));
        }
        Ok((library, async move {
            match followed {
                Some((mut now, then)) => drop(now.wait_for(|now| now.driver != then).await),
                None => future::pending().await,
            }
        }))
    }
}

/// Returns why the child has ended.
async fn forward_messages(
    helper: &mut Helper,
    writer: &mut (impl AsyncWrite + Unpin),
) -> io::Result<String> {
    while let Some(message) = helper.next().await {
        match &message {
            HelperMessage::Failed(reason) => return Ok(reason.clone()),
            HelperMessage::Opened(driver) => {
                let (driver, gpus) = (escape(&driver.version), driver.gpu_count);
                info!(driver, gpus, "NVML is open");
            }
            _ => {}
        }
        wire::write(writer, &message).await?;
    }
    Ok("the helper ended".into())
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn the_process_ends_when_four_children_are_stuck_at_once() {
        let mut closed = ClosedConnections::default();
        let mut record = |child| {
            let (reason, stuck) = (String::new(), Some(child));
            closed.record(ClosedConnection { reason, stuck })
        };
        let (free, freed) = oneshot::channel::<()>();
        record(tokio::spawn(async { drop(freed.await) })).unwrap();
        drop(free);
        tokio::task::yield_now().await;
        for _ in 0..3 {
            record(tokio::spawn(future::pending())).unwrap();
        }
        let error = record(tokio::spawn(future::pending())).unwrap_err();
        assert!(error.to_string().ends_with("reboot the node"));
    }
}
