//! Notices when files change.
//!
//! - The last change is never lost, and a burst is reported once.
//! - A watched path is followed by name: it may be missing, replaced, or reached through symbolic
//!   links that are swapped, as in a ConfigMap mount. So may the links directly inside a folder.
//! - Subfolders are not entered, and reading a file is not a change.
//! - Without inotify it polls, and goes back to inotify when it can.

mod pending;
mod routes;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    collections::BTreeSet,
    future, io,
    path::{Path, PathBuf},
    time::Duration,
};

use inotify::{EventMask, Inotify};
use parking_lot::Mutex;
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{Instant, sleep_until},
};

pub use self::writer::FileWriter;
use self::{pending::PendingChanges, routes::EventRoutes};
use crate::text::escape;

/// How often everything is reported as changed while inotify cannot be used.
const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// Polling cannot see a file being closed, so one modified this recently counts as being written.
const POLL_WRITE_WINDOW: Duration = Duration::from_millis(200);
/// The most reads of the kernel's queue before yielding, so that a flood of events cannot block the
/// thread.
const MAX_READS: usize = 256;

/// What changed since the last report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileChanges {
    /// These paths changed. Each is a path given to [`FileWatch::new`], or an entry of such a folder.
    Paths(BTreeSet<PathBuf>),
    /// Anything may have changed: a watched path was created or removed, events were lost, or this
    /// is a poll.
    Anything,
}

/// Watches folders, or single files. Create it before the first read, so that no change is missed.
pub struct FileWatch {
    state: Mutex<WatchState>,
}

impl FileWatch {
    /// Starts watching at once. Must be called inside a tokio runtime.
    pub fn new(folders: impl IntoIterator<Item = PathBuf>) -> Self {
        Self::with_opener(folders, Inotify::init)
    }

    fn with_opener(folders: impl IntoIterator<Item = PathBuf>, open: Opener) -> Self {
        let mut state = WatchState {
            roots: folders.into_iter().collect(),
            open,
            inotify: None,
            routes: EventRoutes::default(),
            pending: PendingChanges::default(),
            next_poll: None,
        };
        state.connect();
        state.rewatch();
        Self {
            state: Mutex::new(state),
        }
    }

    /// Waits for a change. Cancel-safe: what a dropped call had seen, the next one reports.
    pub async fn changed(&mut self) -> FileChanges {
        let state = self.state.get_mut();
        loop {
            let drained = state.drain();
            let now = Instant::now();
            if state.next_poll.is_some_and(|at| at <= now) {
                state.connect();
                state.rewatch();
                state.pending.record_anything(now);
            }
            if let Some(changes) = state.pending.take(now) {
                return changes;
            }
            if drained {
                state.wait().await;
            } else {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Marks `path` as being written, by a writer that opened it before the watch began.
    pub fn add_writer(&mut self, path: PathBuf, writer: &FileWriter) {
        let until = Instant::now() + writer.time_left;
        self.state.get_mut().pending.mark_open_until(path, until);
    }

    /// Whether a writer has created or modified `path` and not yet closed it. A writer that keeps
    /// the file open is given ten seconds from its last write. Either way [`Self::changed`] fires
    /// when this stops being true.
    pub fn is_being_written(&self, path: &Path) -> bool {
        let mut state = self.state.lock();
        state.drain();
        state.pending.is_being_written(path, Instant::now())
            || (state.next_poll.is_some() && is_recently_modified(path))
    }

    /// Whether what was just read from `path` may be half-written: the file is being written, or
    /// has changed since [`Self::changed`] last returned. If so, [`Self::changed`] will return
    /// again.
    ///
    /// Asking after the read also catches a writer that came and went during it.
    pub fn is_unsettled(&self, path: &Path) -> bool {
        self.is_being_written(path) || self.state.lock().pending.has_change_for(path)
    }
}

fn is_recently_modified(path: &Path) -> bool {
    path.metadata()
        .and_then(|metadata| metadata.modified())
        .is_ok_and(|at| at.elapsed().is_ok_and(|age| age < POLL_WRITE_WINDOW))
}

/// Opens an inotify instance. Tests replace it with one that fails.
type Opener = fn() -> io::Result<Inotify>;

struct WatchState {
    roots: Vec<PathBuf>,
    open: Opener,
    inotify: Option<AsyncFd<Inotify>>,
    routes: EventRoutes,
    pending: PendingChanges,
    /// Set while some path is not covered by inotify.
    next_poll: Option<Instant>,
}

impl WatchState {
    #[expect(
        deprecated,
        reason = "its successor is unsafe; sound here, as `Inotify` owns its descriptor"
    )]
    fn connect(&mut self) {
        if self.inotify.is_none() {
            match (self.open)().and_then(|fd| AsyncFd::with_interest(fd, Interest::READABLE)) {
                Ok(inotify) => self.inotify = Some(inotify),
                Err(error) => self.fall_back_to_polling(&error),
            }
        }
    }

    /// Moves the inotify watches to the inodes that the roots lead to now.
    fn rewatch(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        match self
            .routes
            .rebuild(inotify.get_ref().watches(), &self.roots)
        {
            Ok(()) => {
                if self.next_poll.take().is_some() {
                    self.pending.record_anything(Instant::now());
                }
            }
            Err(error) => self.fall_back_to_polling(&error),
        }
    }

    fn fall_back_to_polling(&mut self, error: &io::Error) {
        if self.next_poll.is_none() {
            tracing::warn!(
                paths = %escape(&format!("{:?}", self.roots)),
                %error,
                "cannot use inotify, so looking for changes every {POLL_INTERVAL:?}; check the \
                 folders' permissions and the sysctls fs.inotify.max_user_instances and \
                 fs.inotify.max_user_watches"
            );
        }
        let now = Instant::now();
        let waiting = self.next_poll.filter(|&at| at > now);
        self.next_poll = waiting.or(Some(now + POLL_INTERVAL));
    }

    /// Moves the kernel's events into `pending`. Returns false if some are left to read.
    fn drain(&mut self) -> bool {
        let mut buffer = [0; 4096];
        for _ in 0..MAX_READS {
            let Some(inotify) = &mut self.inotify else {
                return true;
            };
            let events = match inotify.get_mut().read_events(&mut buffer) {
                Ok(events) => events,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => {
                    self.disconnect(&error);
                    return true;
                }
            };
            let now = Instant::now();
            let mut rerouted = false;
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.pending.record_anything(now);
                    rerouted = true;
                } else {
                    rerouted |= self.routes.deliver(&event, &mut self.pending, now);
                }
            }
            if rerouted {
                self.rewatch();
            }
        }
        false
    }

    fn disconnect(&mut self, error: &io::Error) {
        self.inotify = None;
        self.routes = EventRoutes::default();
        self.fall_back_to_polling(error);
    }

    /// Waits for an inotify event, or until a report or a poll is due.
    async fn wait(&mut self) {
        let due = self.pending.due().into_iter().chain(self.next_poll).min();
        let timer = async {
            match due {
                Some(at) => sleep_until(at).await,
                None => future::pending().await,
            }
        };
        let readable = async {
            match &self.inotify {
                Some(inotify) => inotify.readable().await.map(|mut it| it.clear_ready()),
                None => future::pending().await,
            }
        };
        let result = tokio::select! {
            () = timer => Ok(()),
            result = readable => result,
        };
        if let Err(error) = result {
            self.disconnect(&error);
        }
    }
}
